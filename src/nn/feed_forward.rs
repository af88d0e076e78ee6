//! The gated feed-forward network.

use burn::config::Config;
use burn::module::Module;
use burn::tensor::{Device, Tensor};

use super::checks::{MAX_WIDTH, within};
use super::linear::{Linear, on_rows, project_all};
use super::spec::{BlockSlot, Spec};
use super::state_dict::StateDict;
use crate::ops::{self, Activation};

/// Settings for a [`FeedForward`] network.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct FeedForwardConfig {
    /// The size of each input and output vector.
    pub width: usize,
    /// The size of the gate.
    pub inner_width: usize,
    /// What is applied to the gate.
    #[config(default = "Activation::Silu")]
    pub activation: Activation,
    /// Whether the three projections have biases.
    #[config(default = false)]
    pub bias: bool,
}

impl FeedForwardConfig {
    /// A trainable network with random weights from the device's generator, uniform within
    /// `1 / sqrt(inputs)`.
    pub fn init(&self, device: &Device) -> crate::Result<FeedForward> {
        self.check()?;
        Ok(self.assemble(&mut StateDict::random(&self.specs(false), device)))
    }

    pub(super) fn check(&self) -> crate::Result<()> {
        within("the width", self.width, MAX_WIDTH)?;
        within("the feed-forward width", self.inner_width, 1 << 20)
    }

    pub(super) fn specs(&self, fused: bool) -> Vec<Spec> {
        let width = self.width;
        let inner = self.inner_width;
        let mut specs = Vec::new();
        if fused {
            specs.extend(Spec::linear(
                BlockSlot::GateUp,
                [2 * inner, width],
                self.bias,
            ));
        } else {
            specs.extend(Spec::linear(BlockSlot::Gate, [inner, width], self.bias));
            specs.extend(Spec::linear(BlockSlot::Up, [inner, width], self.bias));
        }
        specs.extend(Spec::linear(BlockSlot::Down, [width, inner], self.bias));
        specs
    }

    pub(super) fn assemble(&self, tensors: &mut StateDict) -> FeedForward {
        FeedForward {
            gate_up: tensors.linears(&[BlockSlot::GateUp, BlockSlot::Gate, BlockSlot::Up]),
            down: tensors.linear(BlockSlot::Down).expect("the specs list it"),
            activation: self.activation,
        }
    }
}

/// `down(activation(gate(x)) * up(x))`: SwiGLU by default.
///
/// ```
/// use burn::tensor::Tensor;
/// use rotary_lm::Backend;
/// use rotary_lm::nn::{Activation, FeedForwardConfig};
///
/// let device = Backend::Auto.open()?.device;
/// let config = FeedForwardConfig::new(8, 24).with_activation(Activation::GeluTanh);
/// let out = config.init(&device)?.forward(Tensor::<3>::ones([2, 5, 8], &device));
/// assert_eq!(out.dims(), [2, 5, 8]);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct FeedForward {
    /// The gate and the up projection, or one fused matrix for both.
    pub gate_up: Vec<Linear>,
    /// The projection back to the width of the input.
    pub down: Linear,
    #[module(skip)]
    activation: Activation,
}

impl FeedForward {
    /// Applies the network to the last axis.
    ///
    /// # Shapes
    /// `x` and the result are `[..., width]`.
    ///
    /// # Panics
    /// If `x` is empty, or its last axis has another size.
    pub fn forward<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        on_rows(x, |rows| self.forward_rows(rows, &[]))
    }

    pub(super) fn forward_rows(&self, x: Tensor<2>, first_tokens: &[usize]) -> Tensor<2> {
        let inner = self.down.inputs();
        let [gate, up] = project_all(&self.gate_up, x, [inner, inner], first_tokens);
        let gated = ops::gated(self.activation, gate, up, self.down.weight.compute_dtype());
        self.down.forward_rows(gated, first_tokens)
    }
}
