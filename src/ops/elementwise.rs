//! RMS norm, SwiGLU and the residual sum, on `[tokens, width]`.

use burn::tensor::Tensor;
use burn::tensor::activation::silu;

use super::autodiff::{Link, record};
use super::host::{Host, has_kernels, upload};
use crate::kernels::cpu::rows;

/// Scales each row to a root mean square of 1, then each column by `gain`.
pub(crate) fn rms_norm(x: Tensor<2>, gain: Tensor<1>, epsilon: f32) -> Tensor<2> {
    assert_eq!(
        x.dims()[1],
        gain.dims()[0],
        "the input's width must be the norm's"
    );
    if has_kernels(&x.device()) {
        tuned_rms_norm(x, gain, epsilon)
    } else {
        portable_rms_norm(x, gain, epsilon)
    }
}

pub(super) fn portable_rms_norm(x: Tensor<2>, gain: Tensor<1>, epsilon: f32) -> Tensor<2> {
    let rms = ((x.clone() * x.clone()).mean_dim(1) + epsilon).sqrt();
    x / rms * gain.unsqueeze()
}

pub(super) fn tuned_rms_norm(x: Tensor<2>, gain: Tensor<1>, epsilon: f32) -> Tensor<2> {
    let links = [Link::to(&x), Link::to(&gain)];
    let shape = x.dims();
    let device = x.device();
    let x = Host::take(x);
    let gain = Host::take(gain);
    record(
        links,
        upload(rows::rms_norm(&x, &gain, epsilon), shape, &device),
        move |grad| {
            let (grad_x, grad_gain) = rows::rms_norm_backward(&x, &gain, epsilon, grad);
            vec![Some(grad_x), Some(grad_gain)]
        },
    )
}

/// `silu(gate) * up`.
pub(crate) fn swiglu(gate: Tensor<2>, up: Tensor<2>) -> Tensor<2> {
    if has_kernels(&gate.device()) {
        tuned_swiglu(gate, up)
    } else {
        portable_swiglu(gate, up)
    }
}

pub(super) fn portable_swiglu(gate: Tensor<2>, up: Tensor<2>) -> Tensor<2> {
    silu(gate) * up
}

pub(super) fn tuned_swiglu(gate: Tensor<2>, up: Tensor<2>) -> Tensor<2> {
    let links = [Link::to(&gate), Link::to(&up)];
    let shape = gate.dims();
    let device = gate.device();
    let gate = Host::take(gate);
    let up = Host::take(up);
    record(
        links,
        upload(rows::swiglu(&gate, &up), shape, &device),
        move |grad| rows::swiglu_backward(&gate, &up, grad).map(Some).into(),
    )
}

/// `x + y`, in `x`'s memory where nothing else holds it.
pub(crate) fn add<const D: usize>(x: Tensor<D>, y: Tensor<D>) -> Tensor<D> {
    assert_eq!(x.dims(), y.dims());
    if !has_kernels(&x.device()) || x.is_autodiff() || y.is_autodiff() {
        return x + y;
    }
    let mut total = Host::take(x);
    rows::add(total.make_mut(), &Host::take(y));
    total.into_tensor()
}
