//! The settings of a block, and building one.

use burn::config::Config;
use burn::tensor::Device;
use serde::{Deserialize, Serialize};

use super::Block;
use crate::error::ensure;
use crate::nn::checks::{positive, within};
use crate::nn::norm::check_norm;
use crate::nn::spec::{BlockSlot, Kind, Spec};
use crate::nn::state_dict::StateDict;
use crate::nn::{
    FeedForward, FeedForwardConfig, LayerEmbeddingGate, Mixer, MultiHeadAttentionConfig,
    RecurrentMixerConfig, RmsNormConfig, TokenMixer,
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

/// Settings for a [`Block`].
// A new field must be an `Option`, or configs that were saved without it stop loading.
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
    /// A mixer that takes the place of the attention.
    pub recurrent_mixer: Option<RecurrentMixerConfig>,
    /// Whether gate and up share one matrix, if not as `fused` says.
    pub fused_feed_forward: Option<bool>,
    /// The size of the block's per-layer embedding, if it takes one. It then runs only in a decoder.
    pub layer_embedding_size: Option<usize>,
    /// Whether the block's output is multiplied by a stored number, which gets no gradient.
    pub scaled_output: Option<bool>,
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
        if let Some(mixer) = &self.recurrent_mixer {
            mixer.check()?;
            let (own, width) = (mixer.width(), self.attention.width);
            ensure!(
                own == width,
                "the recurrent mixer has a width of {own}, but the block has {width}"
            );
        }
        within(
            "the size of a per-layer embedding",
            self.layer_embedding_size.unwrap_or(1),
            1 << 12,
        )?;
        check_norm(self.norm_epsilon, self.norm_offset)?;
        positive("the residual scale", self.residual_scale)
    }

    /// Every tensor, in the order of the forward pass.
    pub(crate) fn specs(&self) -> Vec<Spec> {
        self.specs_around(match &self.recurrent_mixer {
            Some(mixer) => mixer.specs(),
            None => self.attention.specs(self.fused),
        })
    }

    /// [`BlockConfig::specs`] with these as the mixer's.
    pub(crate) fn specs_around(&self, mixer: Vec<Spec>) -> Vec<Spec> {
        let width = self.attention.width;
        let gain = |slot| Spec::gain(slot, width, self.norm_offset);
        let before = self.norm_placement != NormPlacement::After;
        let after = self.norm_placement != NormPlacement::Before;
        let is_fused = self.fused_feed_forward.unwrap_or(self.fused);
        let mut specs = Vec::new();
        specs.extend(before.then(|| gain(BlockSlot::AttentionNorm)));
        specs.extend(mixer);
        specs.extend(after.then(|| gain(BlockSlot::AttentionOutputNorm)));
        specs.extend(before.then(|| gain(BlockSlot::FeedForwardNorm)));
        specs.extend(self.feed_forward().specs(is_fused));
        specs.extend(after.then(|| gain(BlockSlot::FeedForwardOutputNorm)));
        if let Some(size) = self.layer_embedding_size {
            specs.extend(LayerEmbeddingGate::specs(width, size));
        }
        if self.scaled_output == Some(true) {
            specs.push(Spec::new(BlockSlot::OutputScale, Kind::Vector, &[1], 1.0));
        }
        specs
    }

    pub(crate) fn assemble(&self, tensors: &mut StateDict, rope: Option<RotaryEncoding>) -> Block {
        let mixer = match &self.recurrent_mixer {
            Some(mixer) => mixer.assemble(tensors),
            None => self.attention.assemble(tensors, rope).into(),
        };
        let mut norm = |slot| tensors.norm(slot, self.norm_epsilon, self.norm_offset);
        Block {
            mixer_norm: norm(BlockSlot::AttentionNorm),
            mixer,
            mixer_output_norm: norm(BlockSlot::AttentionOutputNorm),
            feed_forward_norm: norm(BlockSlot::FeedForwardNorm),
            feed_forward_output_norm: norm(BlockSlot::FeedForwardOutputNorm),
            feed_forward: self.feed_forward().assemble(tensors),
            residual_scale: self.residual_scale as f32,
            embedding_gate: LayerEmbeddingGate::assemble(
                tensors,
                self.activation,
                self.norm_epsilon,
            ),
            output_scale: tensors.vector(BlockSlot::OutputScale),
        }
    }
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
            embedding_gate: None,
            output_scale: None,
        })
    }
}
