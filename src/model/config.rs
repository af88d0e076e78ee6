//! The settings of a decoder, and what they mean for each block.

use burn::config::Config;
use serde::{Deserialize, Serialize};

use super::slot::{Site, Slot};
use crate::error::ensure;
use crate::nn::{
    Activation, BlockConfig, Kind, KvSharing, MultiHeadAttentionConfig, NormPlacement,
    RecurrentMixerConfig, Spec, positive, within,
};
use crate::ops::DeltaHeads;
#[cfg(feature = "text")]
use crate::ops::{CacheDtype, ComputeDtype};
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
    /// What the logits are squashed to, as `cap * tanh(logit / cap)`, if anything.
    pub logit_cap: Option<f64>,
    /// Whether gate and up share one matrix, if not as `fused` says.
    pub fused_feed_forward: Option<bool>,
    /// The mixer that the `recurrent_layers` have in place of attention.
    pub recurrent_mixer: Option<RecurrentMixerConfig>,
    /// The blocks that have the `recurrent_mixer`.
    pub recurrent_layers: Option<Vec<usize>>,
    /// The size of a head in the blocks that have a window, if not the attention's, as in Gemma 4.
    pub window_head_dim: Option<usize>,
    /// How many of the last blocks have no keys and values of their own, as in Gemma 4. Each attends to
    /// those of the last block before them that has the same window.
    pub kv_shared_layers: Option<usize>,
    /// The inner size of the feed-forward network in those blocks, if not as in the others.
    pub kv_shared_feed_forward_width: Option<usize>,
    /// The size of a further embedding that each token has for each block, as in Gemma 4.
    pub layer_embedding_size: Option<usize>,
    /// Whether each block's output is multiplied by a stored number, as in Gemma 4.
    pub scaled_outputs: Option<bool>,
    /// The blocks whose mixer [`Decoder::set_mixer`](crate::Decoder::set_mixer) has replaced.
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
        if let Some(head_dim) = self.window_head_dim.filter(|_| self.has_window(index)) {
            let mut rope = attention.rope_config();
            rope.head_dim = head_dim;
            attention.rope = Some(rope);
            attention.head_dim = Some(head_dim);
        }
        attention.kv_sharing = self.kv_sharing(index);
        let own_width = self
            .kv_shared_feed_forward_width
            .filter(|_| !attention.has_own_keys());
        let recurrent_mixer = self.recurrent_mixer.clone();
        BlockConfig::new(attention, own_width.unwrap_or(self.feed_forward_width))
            .with_activation(self.activation.unwrap_or_default())
            .with_feed_forward_bias(self.feed_forward_bias)
            .with_fused(self.fused)
            .with_fused_feed_forward(self.fused_feed_forward)
            .with_norm_placement(self.norm_placement.unwrap_or_default())
            .with_norm_epsilon(self.norm_epsilon)
            .with_norm_offset(self.norm_offset.unwrap_or(0.0))
            .with_residual_scale(self.residual_scale.unwrap_or(1.0))
            .with_recurrent_mixer(recurrent_mixer.filter(|_| self.is_recurrent(index)))
            .with_layer_embedding_size(self.layer_embedding_size)
            .with_scaled_output(self.scaled_outputs)
    }

    pub(crate) fn is_recurrent(&self, index: usize) -> bool {
        self.recurrent_layers
            .iter()
            .any(|layers| layers.contains(&index))
    }

    /// The heads of the recurrent mixer, if that is a gated delta net.
    pub(crate) fn delta_heads(&self) -> Option<DeltaHeads> {
        match &self.recurrent_mixer {
            Some(RecurrentMixerConfig::GatedDeltaNet(net)) => Some(net.heads()),
            _ => None,
        }
    }

    fn has_custom_mixer(&self, index: usize) -> bool {
        self.custom_mixer_layers
            .iter()
            .any(|layers| layers.contains(&index))
    }

    fn has_attention(&self, index: usize) -> bool {
        !self.is_recurrent(index) && !self.has_custom_mixer(index)
    }

    pub(crate) fn has_window(&self, index: usize) -> bool {
        self.attention.window.is_some() && !self.unwindowed_layers.contains(&index)
    }

    fn own_rope_base(&self, index: usize) -> Option<f64> {
        self.window_rope_base.filter(|_| self.has_window(index))
    }

    /// The first block that has no keys and values of its own, or else the number of blocks.
    pub(crate) fn first_kv_shared(&self) -> usize {
        self.layers
            .saturating_sub(self.kv_shared_layers.unwrap_or(0))
    }

    /// The block whose keys and values a block from [`DecoderConfig::first_kv_shared`] on attends to.
    pub(crate) fn kv_source(&self, index: usize) -> Option<usize> {
        (0..self.first_kv_shared()).rfind(|&own| self.has_window(own) == self.has_window(index))
    }

    fn kv_sharing(&self, index: usize) -> Option<KvSharing> {
        let first = self.first_kv_shared();
        if index >= first {
            return Some(KvSharing::Reuse);
        }
        let is_source = first < self.layers && self.kv_source(index) == Some(index);
        is_source.then_some(KvSharing::Source)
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

    /// The bytes that the KV cache takes for each token.
    #[cfg(feature = "text")]
    pub(crate) fn cache_bytes_per_token(
        &self,
        cache_dtype: CacheDtype,
        compute_dtype: ComputeDtype,
    ) -> usize {
        let layers = (0..self.first_kv_shared()).filter(|&index| self.has_attention(index));
        let head_sizes = layers.map(|index| self.block(index).attention.head_size());
        let words = head_sizes.map(|dim| {
            cache_dtype
                .format(compute_dtype.for_floats(), dim)
                .words(dim)
        });
        2 * 4 * self.attention.key_head_count() * words.sum::<usize>()
    }

    /// The bytes of one sequence's state in all recurrent layers, whatever its length.
    #[cfg(feature = "text")]
    pub(crate) fn state_bytes(&self) -> usize {
        let is_counted = |&index: &usize| self.is_recurrent(index) && !self.has_custom_mixer(index);
        let layers = (0..self.layers).filter(is_counted).count();
        let mixer = self.recurrent_mixer.as_ref();
        4 * layers * mixer.map_or(0, RecurrentMixerConfig::state_len)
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
        positive("the cap on the logits", self.logit_cap.unwrap_or(1.0))?;
        self.attention.check()?;
        let recurrent = self.recurrent_layers.as_deref().unwrap_or_default();
        ensure!(
            self.recurrent_mixer.is_some() == self.recurrent_layers.is_some()
                && recurrent.iter().all(|&index| index < self.layers),
            "`recurrent_mixer` needs `recurrent_layers` and the reverse, with blocks below {}",
            self.layers
        );
        self.check_kv_sharing()?;
        (0..self.layers).try_for_each(|index| self.block(index).check())
    }

    fn check_kv_sharing(&self) -> crate::Result<()> {
        for index in self.first_kv_shared()..self.layers {
            let is_alike = |source: usize| {
                let [own, other] = [index, source].map(|at| self.block(at).attention.rotary);
                own == other && !self.is_recurrent(source) && !self.is_recurrent(index)
            };
            ensure!(
                self.kv_source(index).is_some_and(is_alike),
                "block {index} shares keys and values, but no block before the shared ones has attention like its own"
            );
        }
        Ok(())
    }

    /// Every tensor, in the order of the forward pass.
    pub(crate) fn specs(&self) -> Vec<Spec<Slot>> {
        let width = self.attention.width;
        let mut specs = Spec::linear(Slot::Embedding, [self.vocab_size, width], false);
        if let Some(size) = self.layer_embedding_size {
            let all = self.layers * size;
            specs.extend(Spec::linear(
                Slot::LayerTable,
                [self.vocab_size, all],
                false,
            ));
            specs.extend(Spec::linear(Slot::LayerProjection, [all, width], false));
            specs.push(Spec::gain(Slot::LayerNorm, size, 0.0));
        }
        for index in 0..self.layers {
            let block = self.block(index);
            let own = if self.has_custom_mixer(index) {
                block.specs_around(Vec::new())
            } else {
                block.specs()
            };
            specs.extend(
                own.iter()
                    .map(|spec| spec.at(Slot::Block(index, spec.place))),
            );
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

    /// The linear layers, in the order of the forward pass.
    pub(crate) fn sites(&self) -> Vec<Site> {
        let mut sites = Vec::new();
        for spec in self.specs() {
            if let (Slot::Block(..) | Slot::LayerProjection, Kind::Matrix) = (spec.place, spec.kind)
            {
                sites.push(Site {
                    place: spec.place,
                    outputs: spec.shape[0],
                    inputs: spec.shape[1],
                });
            }
        }
        sites
    }
}
