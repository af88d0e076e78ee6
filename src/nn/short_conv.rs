//! LFM2's token mixer: a short convolution between two gates.

use burn::config::Config;
use burn::module::Module;
use burn::tensor::{Device, Tensor};

use super::checks::{MAX_WIDTH, within};
use super::conv::CausalConv;
use super::linear::Linear;
use super::mixer::{LayerState, TokenMixer};
use super::plan::BatchPlan;
use super::spec::{BlockSlot, Spec};
use super::state_dict::StateDict;
use crate::ops;

/// Settings for a [`ShortConv`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct ShortConvConfig {
    /// The size of each input and output vector.
    pub width: usize,
    /// How many tokens the convolution sees, the current one included.
    #[config(default = 3)]
    pub kernel_size: usize,
    /// Whether the two projections and the convolution have biases.
    #[config(default = false)]
    pub bias: bool,
}

/// A gated, causal, depthwise convolution, as in LFM2. It projects each token to `B`, `C` and `x`, and
/// returns `output(C * conv(B * x))`. Its state is the convolution's last few inputs.
///
/// ```
/// use burn::tensor::Tensor;
/// use rotary_lm::nn::{Block, FeedForwardConfig, ShortConvConfig};
/// use rotary_lm::{Backend, TokenLayout};
///
/// let device = Backend::Auto.open()?.device;
/// let mixer = ShortConvConfig::new(16).init(&device)?;
/// let block = Block::new(mixer, FeedForwardConfig::new(16, 48).init(&device)?)?;
/// let out = block.forward(Tensor::ones([2, 5, 16], &device), &TokenLayout::default(), None)?;
/// assert_eq!(out.dims(), [2, 5, 16]);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct ShortConv {
    /// The projection to `B`, `C` and `x`, side by side.
    pub input: Linear,
    pub(super) conv: CausalConv,
    /// The output projection.
    pub output: Linear,
}

impl TokenMixer for ShortConv {
    fn mix(&self, x: Tensor<2>, plan: &BatchPlan, states: &mut [&mut LayerState]) -> Tensor<2> {
        let projected = self.input.forward_rows(x, &plan.first_tokens);
        let [b, c, x] = ops::split_into(projected, [self.output.inputs(); 3]);
        let compute_dtype = self.output.weight.compute_dtype();
        let convolved = plan.scan([b * x], states, |[x], state| {
            self.conv.forward(x, state, false, compute_dtype)
        });
        self.output.forward_rows(c * convolved, &plan.first_tokens)
    }
}

impl ShortConvConfig {
    /// A trainable layer with random weights from the device's generator, uniform within
    /// `1 / sqrt(inputs)`.
    pub fn init(&self, device: &Device) -> crate::Result<ShortConv> {
        self.check()?;
        Ok(self.assemble(&mut StateDict::random(&self.specs(), device)))
    }

    pub(super) fn check(&self) -> crate::Result<()> {
        within("the width", self.width, MAX_WIDTH)?;
        CausalConv::check(self.kernel_size)
    }

    pub(super) fn specs(&self) -> Vec<Spec> {
        let (width, bias) = (self.width, self.bias);
        let parts = [
            Spec::linear(BlockSlot::ConvInput, [3 * width, width], bias),
            CausalConv::specs(BlockSlot::Conv, width, self.kernel_size, bias),
            Spec::linear(BlockSlot::ConvOutput, [width, width], bias),
        ];
        parts.concat()
    }

    pub(super) fn assemble(&self, tensors: &mut StateDict) -> ShortConv {
        let mut linear = |slot| tensors.linear(slot).expect("the specs list it");
        ShortConv {
            input: linear(BlockSlot::ConvInput),
            output: linear(BlockSlot::ConvOutput),
            conv: CausalConv::assemble(tensors, BlockSlot::Conv),
        }
    }

    /// The values in the state of one sequence.
    #[cfg(feature = "text")]
    pub(super) fn state_len(&self) -> usize {
        (self.kernel_size - 1) * self.width
    }
}
