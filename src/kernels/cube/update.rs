//! The AdamW step.

use burn::tensor::Tensor;
use burn_cubecl::cubecl;
use cubecl::prelude::*;

use super::bridge::Buffer;
use super::units::{cube_dim, units};
use crate::kernels::cpu::update::AdamStep;

/// An [`AdamStep`], with `1 - beta` rounded from f64.
#[derive(CubeLaunch, CubeType)]
struct Step {
    grad_scale: f32,
    rest1: f32,
    rest2: f32,
    epsilon: f32,
    keep: f32,
    step_size: f32,
    correction: f32,
}

/// One unit for each value.
#[cube(launch)]
fn adamw_values(
    weights: &mut [f32],
    means: &mut [f32],
    variances: &mut [f32],
    grads: &[f32],
    step: &Step,
    len: usize,
) {
    let at = ABSOLUTE_POS;
    if at < len {
        let grad = grads[at] * step.grad_scale;
        let mean = means[at] + (grad - means[at]) * step.rest1;
        let variance = variances[at] + (grad * grad - variances[at]) * step.rest2;
        let direction = mean / (variance.sqrt() * step.correction + step.epsilon);
        weights[at] = weights[at] * step.keep - direction * step.step_size;
        means[at] = mean;
        variances[at] = variance;
    }
}

pub(super) fn adamw(state: [Tensor<1>; 3], grad: Tensor<1>, step: AdamStep) -> [Tensor<1>; 3] {
    let [len] = grad.dims();
    let [weights, means, variances] = state.map(Buffer::unshared);
    let step = StepLaunch::new(
        step.grad_scale,
        (1.0 - step.beta1) as f32,
        (1.0 - step.beta2) as f32,
        step.epsilon,
        step.keep,
        step.step_size,
        step.correction,
    );
    adamw_values::launch(
        weights.client(),
        units(&weights, len),
        cube_dim(),
        weights.arg(),
        means.arg(),
        variances.arg(),
        Buffer::new(grad).arg(),
        step,
        len,
    );
    [weights, means, variances].map(Buffer::into_tensor)
}
