//! The settings of a decoder, and what they mean for each block.

use burn::config::Config;
use serde::{Deserialize, Serialize};

use super::slot::{Site, Slot};
use crate::error::ensure;
use crate::nn::{
    Activation, BlockConfig, Kind, MultiHeadAttentionConfig, NormPlacement, Spec, positive, within,
};
use crate::rope::{RopeScaling, RotaryEncodingConfig, SelfExtend};

/// Settings for a [`Decoder`](crate::Decoder). Every supported model family is one choice of these.
// A new field must be an `Option`, or configs that were saved without it stop loading.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct DecoderConfig {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The inner size of the feed-forward network.
    pub feed_forward_width: usize,
    /// The attention of each block. Its width is the model's.
    pub attention: MultiHeadAttentionConfig,
    /// The longest sequence that the model is meant for. Nothing is allocated for it, and nothing
    /// enforces it.
    #[config(default = 2048)]
    pub max_length: usize,
    /// The epsilon of the RMS norms.
    #[config(default = 1e-5)]
    pub norm_epsilon: f64,
    /// Whether the head is the embedding matrix.
    #[config(default = true)]
    pub tied: bool,
    /// Whether the feed-forward projections have biases.
    #[config(default = false)]
    pub feed_forward_bias: bool,
    /// Whether queries, keys and values share one matrix, and gate and up another.
    #[config(default = false)]
    pub fused: bool,
    /// Blocks that ignore the attention's window.
    #[config(default = "Vec::new()")]
    pub unwindowed_layers: Vec<usize>,
    /// Blocks without RoPE.
    #[config(default = "Vec::new()")]
    pub unrotated_layers: Vec<usize>,
    /// The standard deviation of random weights.
    #[config(default = 0.02)]
    pub init_std: f64,
    /// The activation of the feed-forward network, if not SiLU.
    pub activation: Option<Activation>,
    /// Where a block's norms stand, if not before its layers.
    pub norm_placement: Option<NormPlacement>,
    /// The [offset](crate::nn::RmsNormConfig::offset) of the blocks' norms and the final one, if
    /// not 0.
    pub norm_offset: Option<f64>,
    /// A RoPE base for the blocks that have a window, as in Gemma 3. They then take neither the
    /// attention's base nor its scaling, since they never look far.
    pub window_rope_base: Option<f64>,
    /// What the embeddings are multiplied by, if not 1.
    pub embedding_scale: Option<f64>,
    /// What each layer's output is multiplied by before it is added to the residual stream, if not 1.
    pub residual_scale: Option<f64>,
    /// What the logits are multiplied by, if not 1.
    pub logit_scale: Option<f64>,
    /// The blocks whose attention [`Decoder::set_mixer`](crate::Decoder::set_mixer) has replaced.
    pub custom_mixer_layers: Option<Vec<usize>>,
}

/// The part of a config that can change while the weights stay.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RopeSettings {
    pub(crate) encoding: RotaryEncodingConfig,
    pub(crate) max_length: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) self_extend: Option<SelfExtend>,
}

impl DecoderConfig {
    /// The settings of the block at `index`, counted from 0.
    pub fn block(&self, index: usize) -> BlockConfig {
        let mut attention = self.attention.clone();
        if self.unrotated_layers.contains(&index) {
            attention.rotary = false;
            attention.self_extend = None;
        }
        if self.unwindowed_layers.contains(&index) {
            attention.window = None;
        }
        if let Some(base) = self.own_rope_base(index) {
            let rope = attention.rope_config().with_base(base);
            attention.rope = Some(rope.with_scaling(RopeScaling::None));
            attention.self_extend = None;
        }
        BlockConfig::new(attention, self.feed_forward_width)
            .with_activation(self.activation.unwrap_or_default())
            .with_feed_forward_bias(self.feed_forward_bias)
            .with_fused(self.fused)
            .with_norm_placement(self.norm_placement.unwrap_or_default())
            .with_norm_epsilon(self.norm_epsilon)
            .with_norm_offset(self.norm_offset.unwrap_or(0.0))
            .with_residual_scale(self.residual_scale.unwrap_or(1.0))
    }

    fn has_attention(&self, index: usize) -> bool {
        let mut custom = self.custom_mixer_layers.iter().flatten();
        custom.all(|&own| own != index)
    }

    fn own_rope_base(&self, index: usize) -> Option<f64> {
        let windowed = self.attention.window.is_some() && !self.unwindowed_layers.contains(&index);
        self.window_rope_base.filter(|_| windowed)
    }

    /// The blocks that take the attention's RoPE, and so follow a
    /// [`RopeOverride`](crate::RopeOverride). The others have no RoPE, or keep
    /// [`DecoderConfig::window_rope_base`].
    pub fn rope_layers(&self) -> Vec<usize> {
        let follows = |&index: &usize| {
            self.has_attention(index)
                && self.block(index).attention.rotary
                && self.own_rope_base(index).is_none()
        };
        (0..self.layers).filter(follows).collect()
    }

    /// Whether, in sequences of up to `length`, a token's values follow from the tokens before it
    /// alone. Some scalings make them depend on the length of the whole.
    #[cfg(feature = "text")]
    pub(crate) fn is_causal_up_to(&self, length: usize) -> bool {
        self.attention.causal && self.attention.rope_config().scaling.regime(length) == 0
    }

    /// The number of parameters. A tied head counts once, and mixers of your own do not count.
    pub fn parameters(&self) -> usize {
        self.specs().iter().map(Spec::len).sum()
    }

    /// The bytes that the KV cache takes for each token, in f32.
    #[cfg(feature = "text")]
    pub(crate) fn cache_bytes_per_token(&self) -> usize {
        let layers = (0..self.layers).filter(|&index| self.has_attention(index));
        2 * 4 * layers.count() * self.attention.key_head_count() * self.attention.head_size()
    }

    pub(crate) fn rope_settings(&self) -> RopeSettings {
        RopeSettings {
            encoding: self.attention.rope_config(),
            max_length: self.max_length,
            self_extend: self.attention.self_extend,
        }
    }

    pub(crate) fn with_rope_settings(mut self, rope: &RopeSettings) -> Self {
        self.attention.rope = Some(rope.encoding.clone());
        self.attention.self_extend = rope.self_extend;
        self.max_length = rope.max_length;
        self
    }

    pub(crate) fn check(&self) -> crate::Result<()> {
        within("the vocabulary size", self.vocab_size, 1 << 24)?;
        within("the number of layers", self.layers, 1 << 10)?;
        within("the maximum length", self.max_length, 1 << 30)?;
        positive("the deviation of random weights", self.init_std)?;
        positive("the embedding scale", self.embedding_scale.unwrap_or(1.0))?;
        positive("the logit scale", self.logit_scale.unwrap_or(1.0))?;
        ensure!(
            self.attention.causal,
            "a decoder's attention must be causal"
        );
        self.attention.check()?;
        (0..self.layers).try_for_each(|index| self.block(index).check())
    }

    /// Every tensor, in the order of the forward pass.
    pub(crate) fn specs(&self) -> Vec<Spec<Slot>> {
        let width = self.attention.width;
        let mut specs = Spec::linear(Slot::Embedding, [self.vocab_size, width], false);
        for index in 0..self.layers {
            for spec in self.block(index).specs() {
                if self.has_attention(index) || !spec.place.is_inside_attention() {
                    specs.push(spec.at(Slot::Block(index, spec.place)));
                }
            }
        }
        specs.push(Spec::gain(
            Slot::FinalNorm,
            width,
            self.norm_offset.unwrap_or(0.0),
        ));
        if !self.tied {
            specs.extend(Spec::linear(Slot::Head, [self.vocab_size, width], false));
        }
        specs
    }

    /// The linear layers of the blocks, in the order of the forward pass.
    pub(crate) fn sites(&self) -> Vec<Site> {
        let mut sites = Vec::new();
        for spec in self.specs() {
            if let (Slot::Block(block, part), Kind::Matrix) = (spec.place, spec.kind) {
                sites.push(Site {
                    block,
                    part,
                    outputs: spec.shape[0],
                    inputs: spec.shape[1],
                });
            }
        }
        sites
    }
}
