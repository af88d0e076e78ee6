//! The optimizer's passes over a parameter. tch does not reach libtorch's fused AdamW.

use burn::tensor::Tensor;

use super::Torch;
use super::bridge::{Operand, rows_at_a_time, wrap};
use crate::kernels::cpu::update::AdamStep;
use crate::kernels::fused::Updates;

impl Updates for Torch {
    /// Works in place, and uses the gradient's memory for its intermediate values.
    fn adamw(&self, state: [Tensor<1>; 3], grad: Tensor<1>, step: AdamStep) -> [Tensor<1>; 3] {
        let state = state.map(|tensor| Operand::new(tensor).into_unshared());
        let grad = Operand::new(grad).into_unshared();
        let len = grad.size()[0];
        let piece = rows_at_a_time(&grad);
        for first in (0..len).step_by(piece as usize) {
            let part = |all: &tch::Tensor| all.narrow(0, first, piece.min(len - first));
            let [mut weight, mut mean, mut variance] = state.each_ref().map(part);
            let mut grad = part(&grad);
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
        state.map(wrap)
    }

    /// Sums short runs, since one long sum in f32 would lose precision.
    fn partial_squares(&self, x: Tensor<1>) -> Tensor<1> {
        const RUN: i64 = 4096;
        let x = Operand::new(x);
        let len = x.size()[0];
        let whole = len / RUN * RUN;
        let runs = x.narrow(0, 0, whole).reshape([len / RUN, RUN]);
        let rest = x.narrow(0, whole, len - whole);
        let norms = [
            runs.norm_scalaropt_dim(2, [1], false),
            rest.norm_scalaropt_dim(2, [0], true),
        ];
        wrap(tch::Tensor::cat(&norms, 0).square_())
    }
}
