//! The norm, the gated activation and RoPE. Their backward passes keep only their inputs.

use burn::tensor::Tensor;

use crate::kernels::fused::{Activation, DeviceRotation, Fused, Norm, cast};
use crate::ops::autodiff::{Link, record_any_rank, record_tensors};

pub(in crate::ops) fn rms_norm(kernels: &'static dyn Fused, x: Tensor<2>, norm: Norm) -> Tensor<2> {
    let out = kernels.rms_norm(x.clone().without_autodiff(), &outside_graph(&norm));
    record_norm(kernels, x, norm, out)
}

/// `x + y`, and its norm.
pub(in crate::ops) fn add_and_norm(
    kernels: &'static dyn Fused,
    x: Tensor<2>,
    y: Tensor<2>,
    norm: Norm,
) -> [Tensor<2>; 2] {
    let links = [Link::to(&x), Link::to(&y)];
    let [x, y] = [x, y].map(Tensor::without_autodiff);
    let [sum, out] = kernels.add_and_norm(x, y, &outside_graph(&norm));
    let sum = record_sum(links, sum);
    [sum.clone(), record_norm(kernels, sum, norm, out)]
}

/// `x`, plus the norm of `y`.
pub(in crate::ops) fn norm_and_add(
    kernels: &'static dyn Fused,
    x: Tensor<2>,
    y: Tensor<2>,
    norm: Norm,
) -> Tensor<2> {
    let x_link = Link::to(&x);
    let plain_y = y.clone().without_autodiff();
    let out = kernels.norm_and_add(x.without_autodiff(), plain_y, &outside_graph(&norm));
    // To the graph this is a norm and then a sum, whose backward passes read neither's result.
    let normed = record_norm(kernels, y, norm, out.clone());
    record_sum([x_link, Link::to(&normed)], out)
}

/// Makes `out` the sum of the two.
fn record_sum(terms: [Link; 2], out: Tensor<2>) -> Tensor<2> {
    record_tensors(terms.into(), out, |grad| vec![Some(grad); 2])
}

fn outside_graph(norm: &Norm) -> Norm {
    Norm {
        gain: norm.gain.clone().without_autodiff(),
        ..*norm
    }
}

/// Makes `out` the norm of `x`.
fn record_norm(kernels: &'static dyn Fused, x: Tensor<2>, norm: Norm, out: Tensor<2>) -> Tensor<2> {
    let links = vec![Link::to(&x), Link::to(&norm.gain)];
    let wants_gain = norm.gain.is_tracked();
    let x = x.without_autodiff();
    let norm = outside_graph(&norm);
    record_any_rank(links, out, move |grad| {
        let (grad_x, grad_gain) = kernels.rms_norm_backward(x, &norm, grad, wants_gain);
        vec![
            Some(grad_x.into_dispatch()),
            grad_gain.map(Tensor::into_dispatch),
        ]
    })
}

pub(in crate::ops) fn gated(
    kernels: &'static dyn Fused,
    activation: Activation,
    gate: Tensor<2>,
    up: Tensor<2>,
) -> Tensor<2> {
    let up = cast(up, gate.dtype());
    let links = vec![Link::to(&gate), Link::to(&up)];
    let [gate, up] = [gate, up].map(Tensor::without_autodiff);
    let out = kernels.gated(activation, gate.clone(), up.clone());
    record_tensors(links, out, move |grad| {
        let grads = kernels.gated_backward(activation, [gate, up], grad);
        grads.map(Some).into()
    })
}

/// The tensors have one type.
pub(in crate::ops) fn rotate(
    kernels: &'static dyn Fused,
    tensors: Vec<Tensor<4>>,
    rotation: DeviceRotation,
) -> Vec<Tensor<4>> {
    let links = Vec::from_iter(tensors.iter().map(Link::to));
    let tensors = tensors.into_iter().map(Tensor::without_autodiff).collect();
    let mut outputs = Vec::new();
    for (link, out) in links.into_iter().zip(kernels.rotate(tensors, &rotation)) {
        let back = DeviceRotation {
            backward: true,
            ..rotation.clone()
        };
        outputs.push(record_tensors(vec![link], out, move |grad| {
            vec![kernels.rotate(vec![grad], &back).pop()]
        }));
    }
    outputs
}
