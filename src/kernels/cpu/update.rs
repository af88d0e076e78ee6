//! The optimizer's passes over a parameter.

use super::pool::{self, Shared};
use super::rows::dot;
use super::simd::{Simd, each_vector, simd};

/// The numbers of one AdamW step, with the bias corrections folded in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AdamStep {
    /// What the gradient is multiplied by first: clipping and averaging.
    pub(crate) grad_scale: f32,
    pub(crate) beta1: f64,
    pub(crate) beta2: f64,
    pub(crate) epsilon: f32,
    /// `1 - rate * weight_decay`.
    pub(crate) keep: f32,
    /// `rate / (1 - beta1^t)`.
    pub(crate) step_size: f32,
    /// `1 / sqrt(1 - beta2^t)`.
    pub(crate) correction: f32,
}

pub(crate) fn adamw(
    weight: &mut [f32],
    mean: &mut [f32],
    variance: &mut [f32],
    grad: &[f32],
    step: AdamStep,
) {
    let [beta1, rest1, beta2, rest2] =
        [step.beta1, 1.0 - step.beta1, step.beta2, 1.0 - step.beta2].map(|x| x as f32);
    pool::for_blocks(
        [weight, mean, variance],
        1,
        |range, [weight, mean, variance]| {
            let grad = &grad[range];
            simd!(s => each_vector!(at in grad.len() => {
                let g = s.mul(s.load_some(&grad[at()], 0.0), s.splat(step.grad_scale));
                let m = s.fma(s.load_some(&mean[at()], 0.0), s.splat(beta1), s.mul(g, s.splat(rest1)));
                let v = s.fma(s.load_some(&variance[at()], 0.0), s.splat(beta2), s.mul(s.mul(g, g), s.splat(rest2)));
                let direction = s.div(m, s.fma(s.sqrt(v), s.splat(step.correction), s.splat(step.epsilon)));
                let kept = s.mul(s.load_some(&weight[at()], 0.0), s.splat(step.keep));
                s.store_some(&mut weight[at()], s.fma(direction, s.splat(-step.step_size), kept));
                s.store_some(&mut mean[at()], m);
                s.store_some(&mut variance[at()], v);
            }));
        },
    );
}

pub(crate) fn sum_of_squares(values: &[f32]) -> f32 {
    let block = pool::rows_per_task(1);
    let mut sums = vec![0.0; values.len().div_ceil(block)];
    let shared = Shared::new(&mut sums);
    pool::run(values.len().div_ceil(block), |task| {
        let part = &values[task * block..values.len().min((task + 1) * block)];
        // SAFETY: each task has its own sum.
        let sum = unsafe { shared.slice(task, 1) };
        sum[0] = simd!(s => dot(s, part, part));
    });
    sums.into_iter().map(f64::from).sum::<f64>() as f32
}
