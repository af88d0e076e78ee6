//! Dynamic loss scaling, for a run that computes in f16.
//!
//! Small gradients vanish in f16, so the loss is multiplied by a power of two before the backward
//! pass, and the gradients are divided by it after. Where they overflow instead, the step is taken
//! again at half the scale, so that no data is skipped.

use serde::{Deserialize, Serialize};

/// The loss is a sum over tokens, so this is PyTorch's first scale for a mean over 256.
const FIRST: f64 = 256.0;
/// A logit's gradient can be as large as the scale, and f16 ends at 65,504.
const LARGEST: f64 = 32_768.0;
/// A gradient that overflows at this scale is not finite at any.
const SMALLEST: f64 = 1.0 / 65_536.0;
/// The steps with no overflow after which the scale doubles.
const GROWTH_INTERVAL: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct LossScale {
    pub(super) scale: f64,
    /// Since the scale last changed.
    good_steps: usize,
}

impl Default for LossScale {
    fn default() -> Self {
        Self::at(FIRST)
    }
}

impl LossScale {
    fn at(scale: f64) -> Self {
        Self {
            scale,
            good_steps: 0,
        }
    }

    /// The scale to try next, if there is one.
    pub(super) fn after_overflow(self) -> Option<Self> {
        (self.scale > SMALLEST).then(|| Self::at(self.scale / 2.0))
    }

    pub(super) fn after_good_step(self) -> Self {
        let good_steps = self.good_steps + 1;
        if good_steps < GROWTH_INTERVAL {
            Self { good_steps, ..self }
        } else {
            Self::at(LARGEST.min(2.0 * self.scale))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter::successors;

    use super::*;

    #[test]
    fn the_scale_doubles_after_good_steps_up_to_a_limit() {
        let scales = || {
            successors(Some(LossScale::default()), |last| {
                Some(last.after_good_step())
            })
        };
        let after = |steps| scales().nth(steps).unwrap().scale;
        assert_eq!(
            [499, 500, 1000, 9999].map(after),
            [256.0, 512.0, 1024.0, 32_768.0]
        );
    }

    #[test]
    fn an_overflow_halves_the_scale_and_restarts_the_count_until_it_gives_up() {
        let start = LossScale::default().after_good_step();
        assert_eq!(start.after_overflow(), Some(LossScale::at(128.0)));
        assert_eq!(
            successors(Some(start), |last| last.after_overflow()).count(),
            25
        );
    }
}
