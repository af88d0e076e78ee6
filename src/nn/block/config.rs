//! Building a block, and finding its layers by their slots.

use burn::config::Config;
use burn::tensor::Device;
use serde::{Deserialize, Serialize};

use super::Block;
use crate::nn::checks::positive;
use crate::nn::norm::check_norm;
use crate::nn::spec::{BlockSlot, Spec};
use crate::nn::state_dict::StateDict;
use crate::nn::{
    FeedForward, FeedForwardConfig, Linear, Mixer, MultiHeadAttention, MultiHeadAttentionConfig,
    RmsNorm, RmsNormConfig, TokenMixer,
};
use crate::ops::Activation;
use crate::rope::RotaryEncoding;

/// Where a block's norms stand, around its attention and around its feed-forward network.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum NormPlacement {
    /// `x + layer(norm(x))`, as in LLaMA.
    #[default]
    Before,
    /// `x + norm(layer(x))`, as in OLMo 2.
    After,
    /// `x + norm(layer(norm(x)))`, as in Gemma 3.
    Both,
}

/// Settings for a [`Block`] with attention.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct BlockConfig {
    /// The attention. Its width is the block's.
    pub attention: MultiHeadAttentionConfig,
    /// The inner size of the feed-forward network.
    pub feed_forward_width: usize,
    /// The activation of the feed-forward network.
    #[config(default = "Activation::Silu")]
    pub activation: Activation,
    /// Whether the feed-forward projections have biases.
    #[config(default = false)]
    pub feed_forward_bias: bool,
    /// Whether queries, keys and values share one matrix, and gate and up another.
    #[config(default = false)]
    pub fused: bool,
    /// Where the norms stand.
    #[config(default = "NormPlacement::Before")]
    pub norm_placement: NormPlacement,
    /// The epsilon of the norms.
    #[config(default = 1e-5)]
    pub norm_epsilon: f64,
    /// The [offset](RmsNormConfig::offset) of the norms.
    #[config(default = 0.0)]
    pub norm_offset: f64,
    /// What each layer's output is multiplied by, before it is added to the residual stream.
    #[config(default = 1.0)]
    pub residual_scale: f64,
}

impl BlockConfig {
    /// A trainable block with random weights from the device's generator, uniform within
    /// `1 / sqrt(inputs)`.
    pub fn init(&self, device: &Device) -> crate::Result<Block> {
        self.check()?;
        let mut tensors = StateDict::random(&self.specs(), device);
        Ok(self.assemble(&mut tensors, self.attention.init_rope()?))
    }

    fn feed_forward(&self) -> FeedForwardConfig {
        FeedForwardConfig::new(self.attention.width, self.feed_forward_width)
            .with_activation(self.activation)
            .with_bias(self.feed_forward_bias)
    }

    pub(crate) fn check(&self) -> crate::Result<()> {
        self.attention.check()?;
        self.attention.check_self_attention()?;
        self.feed_forward().check()?;
        check_norm(self.norm_epsilon, self.norm_offset)?;
        positive("the residual scale", self.residual_scale)
    }

    /// Every tensor, in the order of the forward pass.
    pub(crate) fn specs(&self) -> Vec<Spec> {
        let gain = |slot| Spec::gain(slot, self.attention.width, self.norm_offset);
        let before = self.norm_placement != NormPlacement::After;
        let after = self.norm_placement != NormPlacement::Before;
        let mut specs = Vec::new();
        specs.extend(before.then(|| gain(BlockSlot::AttentionNorm)));
        specs.extend(self.attention.specs(self.fused));
        specs.extend(after.then(|| gain(BlockSlot::AttentionOutputNorm)));
        specs.extend(before.then(|| gain(BlockSlot::FeedForwardNorm)));
        specs.extend(self.feed_forward().specs(self.fused));
        specs.extend(after.then(|| gain(BlockSlot::FeedForwardOutputNorm)));
        specs
    }

    pub(crate) fn assemble(&self, tensors: &mut StateDict, rope: Option<RotaryEncoding>) -> Block {
        let attention = self.attention.assemble(tensors, rope);
        let feed_forward = self.feed_forward().assemble(tensors);
        let mut norm = |slot| tensors.norm(slot, self.norm_epsilon, self.norm_offset);
        Block {
            mixer_norm: norm(BlockSlot::AttentionNorm),
            mixer: attention.into(),
            mixer_output_norm: norm(BlockSlot::AttentionOutputNorm),
            feed_forward_norm: norm(BlockSlot::FeedForwardNorm),
            feed_forward,
            feed_forward_output_norm: norm(BlockSlot::FeedForwardOutputNorm),
            residual_scale: self.residual_scale as f32,
        }
    }
}

/// The linear layer in a slot, borrowed as the block is.
macro_rules! linear {
    ($block:expr, $slot:expr, $attention:ident, $($borrow:tt)+) => {
        match $slot {
            BlockSlot::Query | BlockSlot::Qkv => $($borrow)+ $block.$attention().inputs[0],
            BlockSlot::Key => $($borrow)+ $block.$attention().inputs[1],
            BlockSlot::Value => $($borrow)+ $block.$attention().inputs[2],
            BlockSlot::Output => $($borrow)+ $block.$attention().output,
            BlockSlot::Gate | BlockSlot::GateUp => $($borrow)+ $block.feed_forward.gate_up[0],
            BlockSlot::Up => $($borrow)+ $block.feed_forward.gate_up[1],
            BlockSlot::Down => $($borrow)+ $block.feed_forward.down,
            norm => unreachable!("{norm:?} is not a linear layer"),
        }
    };
}

impl Block {
    /// A block around any token mixer, with a new RMS norm before each of its halves, as in LLaMA. To
    /// place the norms otherwise, set the block's fields.
    pub fn new(mixer: impl TokenMixer, feed_forward: FeedForward) -> crate::Result<Self> {
        let down = &feed_forward.down;
        let norm = || RmsNormConfig::new(down.outputs()).init(&down.weight.device());
        Ok(Self {
            mixer_norm: Some(norm()?),
            mixer: Mixer::new(mixer)?,
            mixer_output_norm: None,
            feed_forward_norm: Some(norm()?),
            feed_forward,
            feed_forward_output_norm: None,
            residual_scale: 1.0,
        })
    }

    pub(crate) fn linear(&self, slot: BlockSlot) -> &Linear {
        linear!(self, slot, attention, &)
    }

    pub(crate) fn linear_mut(&mut self, slot: BlockSlot) -> &mut Linear {
        linear!(self, slot, attention_mut, &mut)
    }

    pub(crate) fn norm(&self, slot: BlockSlot) -> Option<&RmsNorm> {
        match slot {
            BlockSlot::AttentionNorm => self.mixer_norm.as_ref(),
            BlockSlot::QueryNorm => self.attention().query_norm.as_ref(),
            BlockSlot::KeyNorm => self.attention().key_norm.as_ref(),
            BlockSlot::AttentionOutputNorm => self.mixer_output_norm.as_ref(),
            BlockSlot::FeedForwardNorm => self.feed_forward_norm.as_ref(),
            BlockSlot::FeedForwardOutputNorm => self.feed_forward_output_norm.as_ref(),
            _ => None,
        }
    }

    fn attention(&self) -> &MultiHeadAttention {
        self.mixer.downcast_ref().expect(HAS_ATTENTION)
    }

    fn attention_mut(&mut self) -> &mut MultiHeadAttention {
        self.mixer.attention_mut().expect(HAS_ATTENTION)
    }
}

const HAS_ATTENTION: &str = "a config lists attention's slots only for blocks that have attention";
