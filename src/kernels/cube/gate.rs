//! The gated activation. One unit takes one value.
//!
//! Both activations are `x * sigmoid(inner(x))`, so neither needs tanh, which some GPUs turn into
//! NaN for a large value.

use burn::tensor::Tensor;
use burn_cubecl::cubecl;
use cubecl::prelude::*;

use super::Cube;
use super::bridge::Buffer;
use super::units::{cube_dim, units};
use crate::kernels::cpu::rows::GeluTanh;
use crate::kernels::fused::{Activation, Gates};

const LINEAR: f32 = GeluTanh::LINEAR;
const CUBIC: f32 = GeluTanh::CUBIC;

/// `sigmoid(inner(x))`, and 1 less that, which a subtraction would round badly.
#[cube]
fn opening(x: f32, #[comptime] activation: Activation) -> (f32, f32) {
    let inner = match activation {
        Activation::Silu => x,
        Activation::GeluTanh => x * (x * x * CUBIC + LINEAR),
    };
    // The floor keeps the power finite.
    let power = (-max(inner, -80.0f32)).exp();
    (1.0f32 / (1.0f32 + power), power / (1.0f32 + power))
}

#[cube]
fn inner_slope(x: f32, #[comptime] activation: Activation) -> f32 {
    match activation {
        Activation::Silu => 1.0f32.runtime(),
        Activation::GeluTanh => x * x * CUBIC * 3.0 + LINEAR,
    }
}

#[cube(launch)]
fn gate_values<F: Float>(
    gate: &[F],
    up: &[F],
    out: &mut [F],
    len: usize,
    #[comptime] activation: Activation,
    #[define(F)] _element: ElemType,
) {
    let at = ABSOLUTE_POS;
    if at < len {
        let x = f32::cast_from(gate[at]);
        let (open, _closed) = opening(x, activation);
        out[at] = F::cast_from(x * open * f32::cast_from(up[at]));
    }
}

#[cube(launch)]
fn gate_values_backward<F: Float>(
    gate: &[F],
    up: &[F],
    grad: &[F],
    grad_gate: &mut [F],
    grad_up: &mut [F],
    len: usize,
    #[comptime] activation: Activation,
    #[define(F)] _element: ElemType,
) {
    let at = ABSOLUTE_POS;
    if at < len {
        let x = f32::cast_from(gate[at]);
        let grad_out = f32::cast_from(grad[at]);
        let (open, closed) = opening(x, activation);
        let slope = open + x * open * closed * inner_slope(x, activation);
        grad_gate[at] = F::cast_from(grad_out * f32::cast_from(up[at]) * slope);
        grad_up[at] = F::cast_from(grad_out * x * open);
    }
}

impl Gates for Cube {
    fn gated(&self, activation: Activation, gate: Tensor<2>, up: Tensor<2>) -> Tensor<2> {
        let [rows, width] = gate.dims();
        let dtype = gate.dtype();
        let [gate, up] = [gate, up].map(Buffer::new);
        let out = gate.empty([rows, width], dtype);
        gate_values::launch(
            out.client(),
            units(&out, rows * width),
            cube_dim(),
            gate.arg(),
            up.arg(),
            out.arg(),
            rows * width,
            activation,
            out.element(),
        );
        out.into_tensor()
    }

    fn gated_backward(
        &self,
        activation: Activation,
        inputs: [Tensor<2>; 2],
        grad: Tensor<2>,
    ) -> [Tensor<2>; 2] {
        let [rows, width] = grad.dims();
        let dtype = grad.dtype();
        let [gate, up] = inputs.map(Buffer::new);
        let grad = Buffer::new(grad);
        let grad_gate = grad.empty([rows, width], dtype);
        let grad_up = grad.empty([rows, width], dtype);
        gate_values_backward::launch(
            grad.client(),
            units(&grad, rows * width),
            cube_dim(),
            gate.arg(),
            up.arg(),
            grad.arg(),
            grad_gate.arg(),
            grad_up.arg(),
            rows * width,
            activation,
            grad.element(),
        );
        [grad_gate, grad_up].map(Buffer::into_tensor)
    }
}
