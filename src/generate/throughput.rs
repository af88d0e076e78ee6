//! Tokens per second, for the prompts and for the answers.

use std::time::Instant;

pub(super) struct Throughput {
    /// When the current phase, prefill or decoding, began.
    since: Instant,
    prefill: Option<f64>,
    decoded: usize,
}

impl Throughput {
    pub(super) fn start() -> Self {
        Self {
            since: Instant::now(),
            prefill: None,
            decoded: 0,
        }
    }

    /// The first pass is the prefill of `fed` tokens. Each later one decodes a token for each of
    /// `rows`.
    pub(super) fn record_pass(&mut self, fed: usize, rows: usize) {
        if self.prefill.is_some() {
            self.decoded += rows;
            return;
        }
        self.prefill = Some(self.per_second(fed));
        self.since = Instant::now();
    }

    pub(super) fn prefill(&self) -> f64 {
        self.prefill.unwrap_or(0.0)
    }

    pub(super) fn decode(&self) -> f64 {
        self.per_second(self.decoded)
    }

    fn per_second(&self, tokens: usize) -> f64 {
        tokens as f64 / self.since.elapsed().as_secs_f64().max(1e-9)
    }
}
