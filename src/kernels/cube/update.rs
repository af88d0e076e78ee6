//! The optimizer's passes over a parameter.

use burn::tensor::{DType, Tensor};
use burn_cubecl::cubecl;
use cubecl::prelude::*;

use super::Cube;
use super::bridge::Buffer;
use super::units::{UNITS, cube_dim, cubes, sum_over_cube, units};
use crate::kernels::cpu::update::AdamStep;
use crate::kernels::fused::Updates;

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

/// The values that one cube squares and adds.
const RUN: usize = 128 * UNITS;

#[cube(launch)]
fn square_runs(x: &[f32], sums: &mut [f32], len: usize) {
    let first = CUBE_POS * RUN;
    if first >= len {
        terminate!();
    }
    let mut own = 0.0f32;
    for at in range_stepped(first + UNIT_POS as usize, min(first + RUN, len), UNITS) {
        own += x[at] * x[at];
    }
    let sum = sum_over_cube(own);
    if UNIT_POS == 0 {
        sums[CUBE_POS] = sum;
    }
}

impl Updates for Cube {
    fn adamw(&self, state: [Tensor<1>; 3], grad: Tensor<1>, step: AdamStep) -> [Tensor<1>; 3] {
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

    fn partial_squares(&self, x: Tensor<1>) -> Tensor<1> {
        let [len] = x.dims();
        let x = Buffer::new(x);
        let runs = len.div_ceil(RUN);
        let sums = x.empty([runs], DType::F32);
        square_runs::launch(
            x.client(),
            cubes(&x, runs),
            cube_dim(),
            x.arg(),
            sums.arg(),
            len,
        );
        sums.into_tensor()
    }
}
