//! One AdamW step on one parameter, and the size of a gradient.

use burn::tensor::Tensor;

use super::dispatch::fused_kernels;
use super::host::{Host, has_kernels, upload};
use crate::kernels::cpu::update;
pub(crate) use crate::kernels::cpu::update::AdamStep;

/// Takes and returns the weight, the gradient's running mean and its running mean square, all
/// outside the graph.
pub(crate) fn adamw(state: [Tensor<1>; 3], grad: Tensor<1>, step: AdamStep) -> [Tensor<1>; 3] {
    if let Some(kernels) = fused_kernels(&grad.device()) {
        kernels.adamw(state, grad, step)
    } else if has_kernels(&grad.device()) {
        kernel(state, grad, step)
    } else {
        reference(state, grad, step)
    }
}

pub(super) fn reference(state: [Tensor<1>; 3], grad: Tensor<1>, step: AdamStep) -> [Tensor<1>; 3] {
    let [weight, mean, variance] = state;
    let grad = grad * step.grad_scale;
    let mean = mean * step.beta1 + grad.clone() * (1.0 - step.beta1);
    let variance = variance * step.beta2 + grad.clone() * grad * (1.0 - step.beta2);
    let direction = mean.clone() / (variance.clone().sqrt() * step.correction + step.epsilon);
    [
        weight * step.keep - direction * step.step_size,
        mean,
        variance,
    ]
}

fn kernel(state: [Tensor<1>; 3], grad: Tensor<1>, step: AdamStep) -> [Tensor<1>; 3] {
    let mut state = state.map(Host::take);
    let [weight, mean, variance] = state.each_mut().map(Host::make_mut);
    update::adamw(weight, mean, variance, &Host::take(grad), step);
    state.map(Host::into_tensor)
}

/// The sum of squares, as one or a few values that add up to it. They stay on the device, so that a
/// global norm costs one read-back.
pub(crate) fn sum_of_squares(x: &Tensor<1>) -> Tensor<1> {
    if let Some(kernels) = fused_kernels(&x.device()) {
        kernels.partial_squares(x.clone())
    } else if has_kernels(&x.device()) {
        let sum = update::sum_of_squares(&Host::read(x));
        upload(vec![sum], [1], &x.device())
    } else {
        sum_of_squares_reference(x)
    }
}

/// Sums in two stages, so that no loop on the device is long enough to lose precision or to be cut
/// short.
pub(super) fn sum_of_squares_reference(x: &Tensor<1>) -> Tensor<1> {
    const ROW: usize = 1024;
    let len = x.dims()[0];
    let squares = x.clone() * x.clone();
    let rows = (len - 1) / ROW;
    let rest = squares
        .clone()
        .narrow(0, rows * ROW, len - rows * ROW)
        .sum();
    if rows == 0 {
        rest
    } else {
        rest + squares
            .narrow(0, 0, rows * ROW)
            .reshape([rows, ROW])
            .sum_dim(1)
            .sum()
    }
}
