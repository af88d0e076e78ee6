//! The small layers: a projection with optional LoRA, RMS norm, and the feed-forward network.

use burn::module::{Module, Param};
use burn::tensor::Tensor;

use crate::ops::{self, LowRank, Weight};

#[derive(Module, Debug)]
pub(crate) struct Projection {
    pub(crate) weight: Weight,
    pub(crate) bias: Option<Param<Tensor<1>>>,
    pub(crate) lora: Option<Lora>,
}

/// Stands for `scale * up * down`, added to a weight.
#[derive(Module, Debug)]
pub(crate) struct Lora {
    pub(crate) down: Param<Tensor<2>>,
    pub(crate) up: Param<Tensor<2>>,
    pub(crate) scale: f32,
}

impl Projection {
    pub(super) fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let lora = self.lora.as_ref().map(|l| LowRank {
            down: l.down.val(),
            up: l.up.val(),
            scale: l.scale,
        });
        let out = ops::project(x, &self.weight, lora);
        match &self.bias {
            Some(bias) => out + bias.val().unsqueeze(),
            None => out,
        }
    }

    /// The weight with its LoRA added in.
    pub(super) fn merged(&self) -> Vec<f32> {
        let mut weight = self.weight.to_f32();
        if let Some(lora) = &self.lora {
            let [down, up] = [&lora.down, &lora.up].map(|factor| factor.val().without_autodiff());
            let change = ops::Host::take((up * lora.scale).matmul(down));
            weight
                .iter_mut()
                .zip(change.iter())
                .for_each(|(value, change)| *value += change);
        }
        weight
    }
}

/// `N` outputs of the given widths, from `N` projections or from one that holds them all.
pub(super) fn project_all<const N: usize>(
    layers: &[Projection],
    x: Tensor<2>,
    widths: [usize; N],
) -> [Tensor<2>; N] {
    let [fused] = layers else {
        return std::array::from_fn(|i| layers[i].forward(x.clone()));
    };
    let all = fused.forward(x);
    std::array::from_fn(|i| all.clone().narrow(1, widths[..i].iter().sum(), widths[i]))
}

#[derive(Module, Debug)]
pub(super) struct RmsNorm {
    pub(super) gain: Param<Tensor<1>>,
    pub(super) epsilon: f32,
}

impl RmsNorm {
    pub(super) fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        ops::rms_norm(x, self.gain.val(), self.epsilon)
    }
}

#[derive(Module, Debug)]
pub(super) struct FeedForward {
    pub(super) gate_up: Vec<Projection>,
    pub(super) down: Projection,
}

impl FeedForward {
    pub(super) fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let [gate, up] = project_all(&self.gate_up, x, [self.down.weight.shape()[1]; 2]);
        self.down.forward(ops::swiglu(gate, up))
    }
}
