//! The optimizer's passes over a parameter. tch does not reach libtorch's fused AdamW.

use tch::Tensor;

use super::bridge::rows_at_a_time;
use crate::kernels::cpu::update::AdamStep;

/// Works in place, and uses the gradient's memory for its intermediate values.
pub(super) fn adamw(state: &[Tensor; 3], grad: &Tensor, step: AdamStep) {
    let len = grad.size()[0];
    let piece = rows_at_a_time(grad);
    for first in (0..len).step_by(piece as usize) {
        let part = |all: &Tensor| all.narrow(0, first, piece.min(len - first));
        let [mut weight, mut mean, mut variance] = state.each_ref().map(part);
        let mut grad = part(grad);
        grad *= f64::from(step.grad_scale);
        let _ = mean.lerp_(&grad, 1.0 - step.beta1);
        let _ = variance.lerp_(&grad.square_(), 1.0 - step.beta2);
        if step.keep != 1.0 {
            weight *= f64::from(step.keep);
        }
        if step.step_size > 0.0 {
            // tch's `addcdiv_` takes no factor, so the step's size goes into the divisor.
            let mut divisor = variance.sqrt_out(&grad);
            divisor += f64::from(step.epsilon / step.correction);
            divisor *= -f64::from(step.correction) / f64::from(step.step_size);
            let _ = weight.addcdiv_(&mean, &divisor);
        }
    }
}

/// Sums short runs, since one long sum in f32 would lose precision.
pub(super) fn partial_squares(x: &Tensor) -> Tensor {
    const RUN: i64 = 4096;
    let len = x.size()[0];
    let whole = len / RUN * RUN;
    let runs = x.narrow(0, 0, whole).reshape([len / RUN, RUN]);
    let rest = x.narrow(0, whole, len - whole);
    let norms = [
        runs.norm_scalaropt_dim(2, [1], false),
        rest.norm_scalaropt_dim(2, [0], true),
    ];
    Tensor::cat(&norms, 0).square_()
}
