//! Operations that take each row by itself: the norm, the gate, RoPE and the loss.

use tch::{Kind, Tensor};

use super::bridge::{Operand, rows_at_a_time};
use crate::kernels::fused::{Gate, Norm, Turn};

fn gain(norm: &Norm) -> Operand {
    let gain = norm.gain.clone();
    Operand::new(if norm.offset == 0.0 {
        gain
    } else {
        gain + norm.offset
    })
}

pub(super) fn rms_norm(x: &Tensor, norm: &Norm) -> Tensor {
    let width = x.size()[1];
    x.rms_norm([width], Some(&*gain(norm)), f64::from(norm.epsilon))
}

pub(super) fn rms_norm_backward(
    x: &Tensor,
    norm: &Norm,
    grad: &Tensor,
    wants_gain: bool,
) -> (Tensor, Option<Tensor>) {
    let width = x.size()[1] as f64;
    let mean_square = x.norm_scalaropt_dim(2, [1], true).square() / width;
    let inverse_rms = (mean_square + f64::from(norm.epsilon)).rsqrt();
    let unit = x * &inverse_rms;
    let gain = gain(norm);

    let mut terms = grad * &unit;
    let grad_gain = wants_gain.then(|| terms.sum_dim_intlist(0, false, Kind::Float));
    terms *= &*gain;
    let along_unit = terms.sum_dim_intlist(1, true, Kind::Float) / -width;
    let mut grad_x = grad.mul_out(&terms, &gain).addcmul_(&unit, &along_unit);
    grad_x *= inverse_rms;
    (grad_x, grad_gain)
}

fn activate(activation: Gate, gate: &Tensor) -> Tensor {
    match activation {
        Gate::Silu => gate.silu(),
        Gate::GeluTanh => gate.gelu("tanh"),
    }
}

pub(super) fn gated(activation: Gate, gate: &Tensor, up: &Tensor) -> Tensor {
    activate(activation, gate).g_mul_(up)
}

pub(super) fn gated_backward(
    activation: Gate,
    gate: &Tensor,
    up: &Tensor,
    grad: &Tensor,
) -> [Tensor; 2] {
    let grad_activated = grad * up;
    let grad_gate = match activation {
        Gate::Silu => gate.silu_backward_grad_input(&grad_activated, &grad_activated),
        Gate::GeluTanh => gate.gelu_backward_grad_input(&grad_activated, &grad_activated, "tanh"),
    };
    [grad_gate, gated(activation, gate, grad)]
}

pub(super) fn rotate(x: &Tensor, turn: &Turn) -> Tensor {
    let [cos, sin] = [&turn.cos, &turn.sin].map(|table| Operand::new(table.clone()));
    let dim = x.size()[3];
    let rotary_dim = cos.size()[2];
    let head_axis = if turn.heads_first { 1 } else { 2 };
    let head = x.narrow(3, 0, rotary_dim).to_kind(Kind::Float);
    let partner = if turn.interleaved {
        head.unflatten(3, [-1, 2]).flip([4]).flatten(3, 4)
    } else {
        head.roll([rotary_dim / 2], [3])
    };
    let sin = if turn.backward {
        sin.neg()
    } else {
        sin.shallow_clone()
    };
    let mut turned = head * cos.unsqueeze(head_axis);
    let turned = turned.addcmul_(&partner, &sin.unsqueeze(head_axis));
    let turned = turned.to_kind(x.kind());
    if rotary_dim < dim {
        Tensor::cat(&[turned, x.narrow(3, rotary_dim, dim - rotary_dim)], 3)
    } else {
        turned
    }
}

/// With `weights`, the logits are overwritten by their gradient.
pub(super) fn log_probs(logits: &Tensor, targets: &Tensor, weights: Option<&Tensor>) -> Tensor {
    let step = rows_at_a_time(logits);
    let mut chosen = Vec::new();
    for (index, mut rows) in logits.split(step, 0).into_iter().enumerate() {
        let count = rows.size()[0];
        let as_column = |all: &Tensor| all.narrow(0, index as i64 * step, count).unsqueeze(1);
        let targets = as_column(targets);
        let mut all = rows.log_softmax(1, Kind::Float);
        chosen.push(all.gather(1, &targets, false));
        if let Some(weights) = weights.map(as_column) {
            let mut grad = all.exp_().g_mul_(&weights.neg());
            rows.copy_(&grad.scatter_add_(1, &targets, &weights));
        }
    }
    Tensor::cat(&chosen, 0).squeeze_dim(1)
}
