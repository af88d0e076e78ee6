//! The settings of an attention layer.

use burn::config::Config;
use serde::{Deserialize, Serialize};

use crate::error::ensure;
use crate::nn::checks::{MAX_WIDTH, positive, within};
use crate::nn::norm::check_norm;
use crate::nn::spec::{BlockSlot, Spec};
use crate::ops::Reach;
use crate::rope::{RotaryEncodingConfig, SelfExtend};

/// What the norm on queries and keys takes as one vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum NormScope {
    /// Each head, as in Qwen3 and Gemma 3.
    #[default]
    EachHead,
    /// All heads of a token together, as in OLMo 2.
    AllHeads,
}

/// A layer's part in KV sharing, as in Gemma 4. [`DecoderConfig::kv_shared_layers`] sets it up.
///
/// [`DecoderConfig::kv_shared_layers`]: crate::DecoderConfig::kv_shared_layers
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum KvSharing {
    /// Later layers with the same window attend to this one's keys and values.
    Source,
    /// The layer has no keys, values or KV cache of its own, so it runs only inside its decoder.
    Reuse,
}

/// Sharpens attention at far positions, as in Ministral 3: a query is multiplied by
/// `1 + beta * ln(1 + floor(position / length))`.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct QueryScaling {
    /// How fast the factor grows.
    pub beta: f64,
    /// The trained length, within which the factor is 1.
    pub length: usize,
}

impl QueryScaling {
    pub(super) fn factor(&self, position: usize) -> f32 {
        (1.0 + self.beta * ((position / self.length) as f64).ln_1p()) as f32
    }
}

/// Settings for a [`MultiHeadAttention`](crate::MultiHeadAttention).
// A new field must be an `Option`, or configs that were saved without it stop loading.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct MultiHeadAttentionConfig {
    /// The size of each input and output vector.
    pub width: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads, if fewer than `heads`. That is grouped-query attention (GQA),
    /// or multi-query attention if it is 1.
    pub key_heads: Option<usize>,
    /// The size of one head, if not `width / heads`.
    pub head_dim: Option<usize>,
    /// Whether the query, key and value projections have biases.
    #[config(default = false)]
    pub qkv_bias: bool,
    /// Whether the output projection has a bias.
    #[config(default = false)]
    pub output_bias: bool,
    /// The epsilon of an RMS norm on the queries and the keys, if there is one.
    pub qk_norm: Option<f64>,
    /// False lets every token see the tokens after it, as in an encoder.
    #[config(default = true)]
    pub causal: bool,
    /// The size of a sliding window: a token sees only those that are less than this far away.
    pub window: Option<usize>,
    /// False leaves queries and keys unrotated.
    #[config(default = true)]
    pub rotary: bool,
    /// The rotation, if not the default one for this head size.
    pub rope: Option<RotaryEncodingConfig>,
    /// What the scores are multiplied by, if not `1 / sqrt(head_dim)`.
    pub scale: Option<f64>,
    /// The share of attention weights that is dropped while autodiff is on. Memory is then
    /// quadratic in length.
    pub dropout: Option<f64>,
    /// What `qk_norm` takes as one vector, if not each head.
    pub qk_norm_scope: Option<NormScope>,
    /// The [offset](crate::nn::RmsNormConfig::offset) of `qk_norm`, if not 0.
    pub qk_norm_offset: Option<f64>,
    /// Remaps the positions of far keys, to read past the trained length. The attention must be
    /// causal, and have RoPE.
    pub self_extend: Option<SelfExtend>,
    /// For [cross-attention](crate::MultiHeadAttention::forward_cross), the size of the vectors that
    /// keys and values are projected from, if not `width`.
    pub memory_width: Option<usize>,
    /// Whether each head's output is multiplied by a sigmoid gate, as in Qwen3.5. The query projection
    /// is then twice as wide, and gives each head's query followed by its gate.
    pub output_gate: Option<bool>,
    /// The epsilon of an RMS norm on each head of the values, if there is one. It has no gain.
    pub value_norm: Option<f64>,
    /// Scales each query by its position.
    pub query_scaling: Option<QueryScaling>,
    /// The layer's part in KV sharing, if it has one.
    pub kv_sharing: Option<KvSharing>,
}

impl MultiHeadAttentionConfig {
    pub(crate) fn key_head_count(&self) -> usize {
        self.key_heads.unwrap_or(self.heads)
    }

    pub(crate) fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.width / self.heads.max(1))
    }

    /// The outputs of the query projection.
    pub(crate) fn query_outputs(&self) -> usize {
        let parts = if self.output_gate == Some(true) { 2 } else { 1 };
        parts * self.heads * self.head_size()
    }

    pub(crate) fn has_own_keys(&self) -> bool {
        self.kv_sharing != Some(KvSharing::Reuse)
    }

    pub(super) fn check_own_keys(&self) -> crate::Result<()> {
        ensure!(
            self.has_own_keys(),
            "this attention reuses the keys and values of an earlier layer, so it runs only inside its decoder, and \
             only while that layer is there"
        );
        Ok(())
    }

    pub(crate) fn rope_config(&self) -> RotaryEncodingConfig {
        self.rope
            .clone()
            .unwrap_or_else(|| RotaryEncodingConfig::new(self.head_size()))
    }

    /// What the scores are multiplied by.
    pub(crate) fn score_scale(&self) -> f64 {
        self.scale
            .unwrap_or((self.head_size() as f64).sqrt().recip())
    }

    /// The attention ops scale by `1 / sqrt(dim)`, so the queries carry the rest of any other scale.
    pub(super) fn query_scale(&self) -> f32 {
        (self.score_scale() * (self.head_size() as f64).sqrt()) as f32
    }

    pub(super) fn reach(&self) -> Reach {
        Reach {
            causal: self.causal,
            window: self.window,
        }
    }

    pub(in crate::nn) fn check_self_attention(&self) -> crate::Result<()> {
        ensure!(
            self.memory_width.is_none_or(|own| own == self.width),
            "a layer whose `memory_width` is not its width can only do cross-attention"
        );
        Ok(())
    }

    pub(crate) fn check(&self) -> crate::Result<()> {
        let width = self.width;
        let heads = self.heads;
        let key_heads = self.key_head_count();
        let dim = self.head_size();
        within("the width", width, MAX_WIDTH)?;
        let memory_width = self.memory_width.unwrap_or(width);
        within("the memory's width", memory_width, MAX_WIDTH)?;
        within("the number of heads", heads, 1 << 12)?;
        ensure!(
            self.head_dim.is_some() || width.is_multiple_of(heads),
            "a width of {width} does not divide into {heads} heads; give the head size"
        );
        within("the head size", dim, 1 << 12)?;
        ensure!(
            heads.is_multiple_of(key_heads),
            "{heads} query heads do not divide into {key_heads} key heads"
        );
        ensure!(
            self.window != Some(0),
            "a sliding window must hold at least one token"
        );
        if let Some(epsilon) = self.qk_norm {
            check_norm(epsilon, self.qk_norm_offset.unwrap_or(0.0))?;
        }
        check_norm(self.value_norm.unwrap_or(1.0), 0.0)?;
        if let Some(QueryScaling { beta, length }) = self.query_scaling {
            ensure!(
                beta.is_finite() && length > 0,
                "the scaling of queries needs a finite beta and a length above 0, not {beta} and {length}"
            );
        }
        positive("the attention's scale", self.score_scale())?;
        let dropout = self.dropout.unwrap_or(0.0);
        ensure!(
            (0.0..1.0).contains(&dropout),
            "dropout must be at least 0 and below 1, not {dropout}"
        );
        let rope = self.rope_config();
        ensure!(
            rope.head_dim == dim,
            "RoPE is set for heads of {}, but the heads have size {dim}",
            rope.head_dim
        );
        if self.rotary {
            rope.check()?;
        }
        self.check_self_extend()
    }

    fn check_self_extend(&self) -> crate::Result<()> {
        let Some(rule) = self.self_extend else {
            return Ok(());
        };
        rule.check()?;
        ensure!(
            self.causal && self.rotary,
            "self-extend needs causal attention with RoPE"
        );
        let rope = self.rope_config();
        ensure!(
            rope.multi_axis.is_none(),
            "self-extend needs RoPE over one axis"
        );
        let scaling = rope.scaling;
        ensure!(
            scaling.is_settled_past(rule.trained_length),
            "self-extend needs frequencies that stay the same past {} tokens, and those of {scaling} do not",
            rule.trained_length
        );
        Ok(())
    }

    /// The tensors of this layer. `fused` puts queries, keys and values in one matrix.
    pub(in crate::nn) fn specs(&self, fused: bool) -> Vec<Spec> {
        let dim = self.head_size();
        let queries = self.query_outputs();
        let keys = self.key_head_count() * dim;
        let input = |slot, shape| Spec::linear(slot, shape, self.qkv_bias);
        let memory_width = self.memory_width.unwrap_or(self.width);
        let mut specs = Vec::new();
        if !self.has_own_keys() {
            specs.extend(input(BlockSlot::Query, [queries, self.width]));
        } else if fused {
            specs.extend(input(BlockSlot::Qkv, [queries + 2 * keys, self.width]));
        } else {
            specs.extend(input(BlockSlot::Query, [queries, self.width]));
            specs.extend(input(BlockSlot::Key, [keys, memory_width]));
            specs.extend(input(BlockSlot::Value, [keys, memory_width]));
        }
        specs.extend(Spec::linear(
            BlockSlot::Output,
            [self.width, self.heads * dim],
            self.output_bias,
        ));
        if self.qk_norm.is_some() {
            let offset = self.qk_norm_offset.unwrap_or(0.0);
            let gain = |slot, heads| Spec::gain(slot, self.norm_width(heads), offset);
            specs.push(gain(BlockSlot::QueryNorm, self.heads));
            if self.has_own_keys() {
                specs.push(gain(BlockSlot::KeyNorm, self.key_head_count()));
            }
        }
        specs
    }

    /// The size of what `qk_norm` takes as one vector, among `heads` heads.
    pub(super) fn norm_width(&self, heads: usize) -> usize {
        match self.qk_norm_scope.unwrap_or_default() {
            NormScope::EachHead => self.head_size(),
            NormScope::AllHeads => heads * self.head_size(),
        }
    }
}
