//! Operations that take each row by itself: the norm, the gate, RoPE and the loss.

use burn::tensor::{DType, Int, Tensor};
use tch::Kind;

use super::Torch;
use super::bridge::{Operand, ids, kind, rows_at_a_time, wrap};
use crate::kernels::fused::{Activation, DeviceRotation, Gates, Losses, Norm, Norms};

impl Norms for Torch {
    fn rms_norm(&self, x: Tensor<2>, norm: &Norm) -> Tensor<2> {
        let x = Operand::new(x);
        let gain = Operand::new(norm.clone().factors());
        wrap(x.rms_norm([x.size()[1]], Some(&*gain), f64::from(norm.epsilon)))
    }

    fn add_and_norm(&self, x: Tensor<2>, y: Tensor<2>, norm: &Norm) -> [Tensor<2>; 2] {
        let sum = x + y;
        [sum.clone(), self.rms_norm(sum, norm)]
    }

    fn norm_and_add(&self, x: Tensor<2>, y: Tensor<2>, norm: &Norm) -> Tensor<2> {
        self.rms_norm(y, norm) + x
    }

    fn rms_norm_backward(
        &self,
        x: Tensor<2>,
        norm: &Norm,
        grad: Tensor<2>,
        wants_gain: bool,
    ) -> (Tensor<2>, Option<Tensor<1>>) {
        let [x, grad] = [x, grad].map(Operand::new);
        let width = x.size()[1] as f64;
        let mean_square = x.norm_scalaropt_dim(2, [1], true).square() / width;
        let inverse_rms = (mean_square + f64::from(norm.epsilon)).rsqrt();
        let unit = &*x * &inverse_rms;
        let gain = Operand::new(norm.clone().factors());

        let mut terms = &*grad * &unit;
        let grad_gain = wants_gain.then(|| terms.sum_dim_intlist(0, false, Kind::Float));
        terms *= &*gain;
        let along_unit = terms.sum_dim_intlist(1, true, Kind::Float) / -width;
        let mut grad_x = grad.mul_out(&terms, &gain).addcmul_(&unit, &along_unit);
        grad_x *= inverse_rms;
        (wrap(grad_x), grad_gain.map(wrap))
    }
}

fn gated(activation: Activation, gate: &tch::Tensor, up: &tch::Tensor) -> tch::Tensor {
    let mut activated = match activation {
        Activation::Silu => gate.silu(),
        Activation::GeluTanh => gate.gelu("tanh"),
    };
    activated.g_mul_(up)
}

impl Gates for Torch {
    fn gated(&self, activation: Activation, gate: Tensor<2>, up: Tensor<2>) -> Tensor<2> {
        wrap(gated(activation, &Operand::new(gate), &Operand::new(up)))
    }

    fn gated_backward(
        &self,
        activation: Activation,
        inputs: [Tensor<2>; 2],
        grad: Tensor<2>,
    ) -> [Tensor<2>; 2] {
        let [gate, up] = inputs.map(Operand::new);
        let grad = Operand::new(grad);
        let grad_activated = &*grad * &*up;
        let grad_gate = match activation {
            Activation::Silu => gate.silu_backward_grad_input(&grad_activated, &grad_activated),
            Activation::GeluTanh => {
                gate.gelu_backward_grad_input(&grad_activated, &grad_activated, "tanh")
            }
        };
        [grad_gate, gated(activation, &gate, &grad)].map(wrap)
    }
}

pub(super) fn rotate(x: &tch::Tensor, rotation: &DeviceRotation) -> tch::Tensor {
    let [cos, sin] = [&rotation.cos, &rotation.sin].map(|table| Operand::new(table.clone()));
    let dim = x.size()[3];
    let rotary_dim = cos.size()[2];
    let head_axis = if rotation.heads_first { 1 } else { 2 };
    let head = x.narrow(3, 0, rotary_dim).to_kind(Kind::Float);
    let partner = if rotation.interleaved {
        head.unflatten(3, [-1, 2]).flip([4]).flatten(3, 4)
    } else {
        head.roll([rotary_dim / 2], [3])
    };
    let sin = if rotation.backward {
        sin.neg()
    } else {
        sin.shallow_clone()
    };
    let mut rotated = head * cos.unsqueeze(head_axis);
    let rotated = rotated.addcmul_(&partner, &sin.unsqueeze(head_axis));
    let rotated = rotated.to_kind(x.kind());
    if rotary_dim < dim {
        tch::Tensor::cat(&[rotated, x.narrow(3, rotary_dim, dim - rotary_dim)], 3)
    } else {
        rotated
    }
}

/// With `weights`, the logits are overwritten by their gradient.
fn log_probs(
    logits: &tch::Tensor,
    targets: &tch::Tensor,
    weights: Option<&tch::Tensor>,
) -> tch::Tensor {
    let step = rows_at_a_time(logits);
    let mut chosen = Vec::new();
    for (index, mut rows) in logits.split(step, 0).into_iter().enumerate() {
        let count = rows.size()[0];
        let as_column = |all: &tch::Tensor| all.narrow(0, index as i64 * step, count).unsqueeze(1);
        let targets = as_column(targets);
        let mut all = rows.log_softmax(1, Kind::Float);
        chosen.push(all.gather(1, &targets, false));
        if let Some(weights) = weights.map(as_column) {
            let mut grad = all.exp_().g_mul_(&weights.neg());
            rows.copy_(&grad.scatter_add_(1, &targets, &weights));
        }
    }
    tch::Tensor::cat(&chosen, 0).squeeze_dim(1)
}

impl Losses for Torch {
    fn log_probs(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        wrap(log_probs(&Operand::new(logits), &ids(targets), None))
    }

    fn log_probs_and_gradient(
        &self,
        logits: Tensor<2>,
        targets: Tensor<1, Int>,
        weights: Tensor<1>,
        dtype: DType,
    ) -> (Tensor<1>, Tensor<2>) {
        let logits = Operand::new(logits).into_unshared();
        let chosen = log_probs(&logits, &ids(targets), Some(&Operand::new(weights)));
        (wrap(chosen), wrap(logits.to_kind(kind(dtype))))
    }

    fn sum(&self, x: Tensor<1>) -> Tensor<1> {
        x.sum()
    }
}
