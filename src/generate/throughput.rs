//! Tokens per second, for the prompts and for the answers.

use std::time::{Duration, Instant};

/// The work that an engine has done so far.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Throughput {
    pub(super) prefill: Meter,
    pub(super) decode: Meter,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Meter {
    tokens: usize,
    time: Duration,
}

impl Meter {
    pub(super) fn record(&mut self, tokens: usize, began: Instant) {
        if tokens > 0 {
            self.tokens += tokens;
            self.time += began.elapsed();
        }
    }

    /// Tokens per second, since the meter stood at `earlier`.
    pub(super) fn rate_since(&self, earlier: &Self) -> f64 {
        let seconds = (self.time - earlier.time).as_secs_f64();
        (self.tokens - earlier.tokens) as f64 / seconds.max(1e-9)
    }
}
