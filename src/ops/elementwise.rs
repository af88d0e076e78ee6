//! RMS norm, the gated activations, the soft cap and the residual sum, on `[tokens, width]`.

use burn::tensor::Tensor;
use burn::tensor::activation::silu;
use itertools::Itertools;

use super::autodiff::{Link, record, record_outputs, record_tensors};
use super::dispatch::fused_kernels;
use super::fused;
use super::host::{Host, has_kernels, to_f32, upload};
use super::saved::Saved;
use crate::kernels::cpu::gemm::ComputeDtype;
use crate::kernels::cpu::rows::{self, Gate, GeluTanh, Silu};
use crate::kernels::cpu::softmax;
use crate::kernels::fused::{Activation, Norm};

/// Scales each row to a root mean square of 1, then each column by its gain. The result is in f32.
pub(crate) fn rms_norm(x: Tensor<2>, norm: Norm) -> Tensor<2> {
    assert_eq!(
        x.dims()[1],
        norm.gain.dims()[0],
        "the input's width must be the norm's"
    );
    let device = x.device();
    if let Some(kernels) = fused_kernels(&device) {
        return fused::rows::rms_norm(kernels, to_f32(x), norm);
    }
    if has_kernels(&device) {
        rms_norm_kernel(x, norm)
    } else {
        rms_norm_reference(x, norm)
    }
}

/// `x + y`, and its [`rms_norm`].
pub(crate) fn add_and_norm(x: Tensor<2>, y: Tensor<2>, norm: Norm) -> [Tensor<2>; 2] {
    if let Some(kernels) = fused_kernels(&x.device()) {
        return fused::rows::add_and_norm(kernels, x, y, norm);
    }
    keep_and_norm(add(x, y), norm)
}

/// `x`, and its [`rms_norm`].
pub(crate) fn keep_and_norm(x: Tensor<2>, norm: Norm) -> [Tensor<2>; 2] {
    let [x, input] = fork(x, 2).collect_array().expect("there are two");
    [x, rms_norm(input, norm)]
}

/// Clones of `x`, whose gradients the CPU kernels add up. Burn would do that on one thread.
pub(super) fn fork(x: Tensor<2>, count: usize) -> impl Iterator<Item = Tensor<2>> {
    if count == 1 || !x.is_tracked() || !has_kernels(&x.device()) {
        return vec![x; count].into_iter();
    }
    let (link, clones) = (Link::to(&x), vec![x.without_autodiff(); count]);
    record_outputs(vec![link], clones, |grads| {
        vec![grads.into_iter().reduce(add)]
    })
    .into_iter()
}

/// `x`, plus the [`rms_norm`] of `y`.
pub(crate) fn norm_and_add(x: Tensor<2>, y: Tensor<2>, norm: Norm) -> Tensor<2> {
    match fused_kernels(&x.device()) {
        Some(kernels) => fused::rows::norm_and_add(kernels, x, y, norm),
        None => add(x, rms_norm(y, norm)),
    }
}

pub(super) fn rms_norm_reference(x: Tensor<2>, norm: Norm) -> Tensor<2> {
    let rms = ((x.clone() * x.clone()).mean_dim(1) + norm.epsilon).sqrt();
    x / rms * norm.factors().unsqueeze()
}

fn rms_norm_kernel(x: Tensor<2>, norm: Norm) -> Tensor<2> {
    let epsilon = norm.epsilon;
    let gain = norm.factors();
    let links = [Link::to(&x), Link::to(&gain)];
    let shape = x.dims();
    let device = x.device();
    let x = Host::take(x);
    let gain = Host::take(gain);
    let out = upload(rows::rms_norm(&x, &gain, epsilon), shape, &device);
    record(links, out, move |grad| {
        let (grad_x, grad_gain) = rows::rms_norm_backward(&x, &gain, epsilon, grad);
        vec![Some(grad_x), Some(grad_gain)]
    })
}

/// `activation(gate) * up`, in the gate's type. `compute_dtype` decides only how the CPU kernels keep
/// the two for the backward pass.
pub(crate) fn gated(
    activation: Activation,
    gate: Tensor<2>,
    up: Tensor<2>,
    compute_dtype: ComputeDtype,
) -> Tensor<2> {
    if let Some(kernels) = fused_kernels(&gate.device()) {
        fused::rows::gated(kernels, activation, gate, up)
    } else if has_kernels(&gate.device()) {
        match activation {
            Activation::Silu => gated_kernel::<Silu>(gate, up, compute_dtype),
            Activation::GeluTanh => gated_kernel::<GeluTanh>(gate, up, compute_dtype),
        }
    } else {
        gated_reference(activation, gate, up)
    }
}

pub(super) fn gated_reference(activation: Activation, gate: Tensor<2>, up: Tensor<2>) -> Tensor<2> {
    let activated = match activation {
        Activation::Silu => silu(gate),
        Activation::GeluTanh => {
            let factor = gate.clone() * gate.clone() * GeluTanh::CUBIC + GeluTanh::LINEAR;
            // Some GPUs give NaN for the tanh of a large value, and by 10 it is 1 in f32.
            let inner = (gate.clone() * factor * 0.5).clamp(-10.0, 10.0);
            gate * (inner.tanh() + 1.0) * 0.5
        }
    };
    activated * up
}

fn gated_kernel<G: Gate>(gate: Tensor<2>, up: Tensor<2>, compute_dtype: ComputeDtype) -> Tensor<2> {
    let links = [Link::to(&gate), Link::to(&up)];
    let shape = gate.dims();
    let device = gate.device();
    let gate = Host::take(gate);
    let up = Host::take(up);
    let out = upload(rows::gated::<G>(&gate, &up), shape, &device);
    let saved = links
        .iter()
        .any(Link::is_tracked)
        .then(|| [gate, up].map(|input| Saved::new(input, shape[1], compute_dtype.for_floats())));
    record(links, out, move |grad| {
        let [gate, up] = saved.expect("a result with no tracked input has no backward pass");
        rows::gated_backward::<G>(gate.matrix(), up.matrix(), grad)
            .map(Some)
            .into()
    })
}

/// `cap * tanh(x / cap)`, if there is a cap.
pub(super) fn soft_cap(x: Tensor<2>, cap: Option<f32>) -> Tensor<2> {
    match cap {
        None => x,
        Some(cap) if has_kernels(&x.device()) && !x.is_autodiff() => {
            let mut x = Host::take(x);
            softmax::soft_cap(x.make_mut(), cap);
            x.into_tensor()
        }
        // Some GPUs give NaN for the tanh of a large value, and by 10 it is 1 in f32.
        Some(cap) => (to_f32(x) / cap).clamp(-10.0, 10.0).tanh() * cap,
    }
}

/// `x * factor`, which costs nothing where the factor is 1.
pub(crate) fn scale<const D: usize>(x: Tensor<D>, factor: f32) -> Tensor<D> {
    if factor == 1.0 { x } else { x * factor }
}

/// `x + y`, in `x`'s memory where nothing else holds it.
pub(crate) fn add<const D: usize>(x: Tensor<D>, y: Tensor<D>) -> Tensor<D> {
    let (shape, device) = (x.dims(), x.device());
    assert_eq!(shape, y.dims());
    if !has_kernels(&device) {
        return x + y;
    }
    let links = vec![Link::to(&x), Link::to(&y)];
    let (mut x, y) = (Host::take(x), Host::take(y));
    let total = if x.is_shared() {
        upload(rows::sum(&x, &y), shape, &device)
    } else {
        rows::add(x.make_mut(), &y);
        x.into_tensor()
    };
    record_tensors(links, total, |grad| vec![Some(grad.clone()), Some(grad)])
}
