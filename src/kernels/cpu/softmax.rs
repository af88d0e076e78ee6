//! Softmax over long rows: logits, and the scores of a decoded token.

use super::pool::{self, Shared};
use super::simd::{Simd, each_vector, simd};

/// The largest value of a row, passing over NaN.
pub(crate) fn largest(row: &[f32]) -> f32 {
    simd!(s => {
        let mut best = s.splat(f32::NEG_INFINITY);
        each_vector!(at in row.len() => best = s.max(s.load_some(&row[at()], f32::NEG_INFINITY), best));
        s.lanes(best).into_iter().fold(f32::NEG_INFINITY, f32::max)
    })
}

/// Replaces each value with `exp((value - shift) * sharpness)`, and returns their sum.
pub(crate) fn exponentiate(row: &mut [f32], shift: f32, sharpness: f32) -> f32 {
    // Summing by blocks keeps the rounding error of a large vocabulary small.
    let sum_block = |block: &mut [f32]| {
        simd!(s => {
            let mut sum = s.splat(0.0);
            each_vector!(at in block.len() => {
                let shifted = s.sub(s.load_some(&block[at()], f32::NEG_INFINITY), s.splat(shift));
                let power = s.exp(s.mul(shifted, s.splat(sharpness)));
                s.store_some(&mut block[at()], power);
                sum = s.add(sum, power);
            });
            f64::from(s.sum(sum))
        })
    };
    row.chunks_mut(2048).map(sum_block).sum::<f64>() as f32
}

/// Returns each row's log-probability of its target. With `gradient`, it leaves the gradient of the
/// negated sum in `logits`; otherwise it leaves nothing of use there.
pub(crate) fn score_targets(logits: &mut [f32], targets: &[u32], gradient: bool) -> Vec<f32> {
    let width = logits.len() / targets.len();
    let mut log_probs = vec![0.0; targets.len()];
    let shared = Shared::new(&mut log_probs);
    pool::for_blocks([logits], width, |range, [logits]| {
        let first = range.start / width;
        // SAFETY: these are the results of this task's own rows.
        let log_probs = unsafe { shared.slice(first, logits.len() / width) };
        for ((row, &target), log_prob) in logits
            .chunks_exact_mut(width)
            .zip(&targets[first..])
            .zip(log_probs)
        {
            let top = largest(row);
            let chosen = row[target as usize];
            let total = exponentiate(row, top, 1.0);
            *log_prob = chosen - top - total.ln();
            if gradient {
                simd!(s => each_vector!(at in width => {
                    let probability = s.mul(s.load_some(&row[at()], 0.0), s.splat(total.recip()));
                    s.store_some(&mut row[at()], probability);
                }));
                row[target as usize] -= 1.0;
            }
        }
    });
    log_probs
}
