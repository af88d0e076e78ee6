//! Softmax over long rows: logits, and the scores of a decoded token.

use super::pool::{self, Shared};
use super::rows::sigmoid;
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

/// Replaces each logit with `cap * tanh(logit / cap)`.
pub(crate) fn soft_cap(logits: &mut [f32], cap: f32) {
    simd!(s => each_vector!(at in logits.len() => {
        let doubled = s.mul(s.load_some(&logits[at()], 0.0), s.splat(2.0 / cap));
        s.store_some(&mut logits[at()], s.fma(sigmoid(s, doubled), s.splat(2.0 * cap), s.splat(-cap)));
    }));
}

/// Returns each row's log-probability of its target, after any [`soft_cap`]. With `gradient`, it leaves
/// the gradient of the negated sum in `logits`; otherwise it leaves nothing of use there.
pub(crate) fn score_targets(
    logits: &mut [f32],
    targets: &[u32],
    cap: Option<f32>,
    gradient: bool,
) -> Vec<f32> {
    let width = logits.len() / targets.len();
    let mut log_probs = vec![0.0; targets.len()];
    let shared = Shared::new(&mut log_probs);
    pool::for_blocks([logits], width, |range, [logits]| {
        for (index, row) in (range.start / width..).zip(logits.chunks_exact_mut(width)) {
            let target = targets[index] as usize;
            let log_prob = under_cap(row, cap, |row| score_row(row, target, gradient));
            // SAFETY: this is the result of one of this task's own rows.
            unsafe { shared.slice(index, 1)[0] = log_prob };
        }
    });
    log_probs
}

fn score_row(row: &mut [f32], target: usize, gradient: bool) -> f32 {
    let top = largest(row);
    let chosen = row[target];
    let total = exponentiate(row, top, 1.0);
    if gradient {
        simd!(s => each_vector!(at in row.len() => {
            let probability = s.mul(s.load_some(&row[at()], 0.0), s.splat(total.recip()));
            s.store_some(&mut row[at()], probability);
        }));
        row[target] -= 1.0;
    }
    chosen - top - total.ln()
}

/// Runs `score` on the capped logits, and takes the gradient that it leaves back through the cap.
pub(super) fn under_cap(
    row: &mut [f32],
    cap: Option<f32>,
    score: impl FnOnce(&mut [f32]) -> f32,
) -> f32 {
    let Some(cap) = cap else {
        return score(row);
    };
    soft_cap(row, cap);
    let capped = row.to_vec();
    let result = score(row);
    simd!(s => each_vector!(at in row.len() => {
        let tanh = s.mul(s.load_some(&capped[at()], 0.0), s.splat(cap.recip()));
        let slope = s.sub(s.splat(1.0), s.mul(tanh, tanh));
        let grad = s.mul(s.load_some(&row[at()], 0.0), slope);
        s.store_some(&mut row[at()], grad);
    }));
    result
}
