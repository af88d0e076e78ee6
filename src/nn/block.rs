//! One layer of a transformer: attention and a feed-forward network, each added to the residual
//! stream.

use burn::config::Config;
use burn::module::Module;
use burn::tensor::{Device, Tensor};
use serde::{Deserialize, Serialize};

use super::attention::{Member, MultiHeadAttention};
use super::attention_config::MultiHeadAttentionConfig;
use super::cache::KvCache;
use super::checks::positive;
use super::context::Context;
use super::feed_forward::{FeedForward, FeedForwardConfig};
use super::layout::TokenLayout;
use super::linear::{Linear, on_rows};
use super::norm::{RmsNorm, check_norm};
use super::parts::Parts;
use super::spec::{Part, Spec};
use crate::ops::{self, Activation};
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
    /// The [offset](super::RmsNormConfig::offset) of the norms.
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
        let mut parts = Parts::random(&self.specs(), device);
        Ok(self.assemble(&mut parts, self.attention.init_rope()?))
    }

    fn feed_forward(&self) -> FeedForwardConfig {
        FeedForwardConfig::new(self.attention.width, self.feed_forward_width)
            .with_activation(self.activation)
            .with_bias(self.feed_forward_bias)
    }

    pub(crate) fn check(&self) -> crate::Result<()> {
        self.attention.check()?;
        self.feed_forward().check()?;
        check_norm(self.norm_epsilon, self.norm_offset)?;
        positive("the residual scale", self.residual_scale)
    }

    /// Every tensor, in the order of the forward pass.
    pub(crate) fn specs(&self) -> Vec<Spec> {
        let gain = |part| Spec::gain(part, self.attention.width, self.norm_offset);
        let before = self.norm_placement != NormPlacement::After;
        let after = self.norm_placement != NormPlacement::Before;
        let mut specs = Vec::new();
        specs.extend(before.then(|| gain(Part::AttentionNorm)));
        specs.extend(self.attention.specs(self.fused));
        specs.extend(after.then(|| gain(Part::AttentionOutputNorm)));
        specs.extend(before.then(|| gain(Part::FeedForwardNorm)));
        specs.extend(self.feed_forward().specs(self.fused));
        specs.extend(after.then(|| gain(Part::FeedForwardOutputNorm)));
        specs
    }

    pub(crate) fn assemble(&self, parts: &mut Parts, rope: Option<RotaryEncoding>) -> Block {
        let attention = self.attention.assemble(parts, rope);
        let feed_forward = self.feed_forward().assemble(parts);
        let mut norm = |part| parts.norm(part, self.norm_epsilon, self.norm_offset);
        Block {
            attention_norm: norm(Part::AttentionNorm),
            attention,
            attention_output_norm: norm(Part::AttentionOutputNorm),
            feed_forward_norm: norm(Part::FeedForwardNorm),
            feed_forward,
            feed_forward_output_norm: norm(Part::FeedForwardOutputNorm),
            residual_scale: self.residual_scale as f32,
        }
    }
}

/// Attention with RoPE and a gated feed-forward network, each with its norms and its residual
/// connection.
///
/// The [module's documentation](super) builds a model from one.
// The fields' names are the keys of users' records, and their order is that of a run's saved state.
#[derive(Module, Debug)]
pub struct Block {
    attention_norm: Option<RmsNorm>,
    pub(crate) attention: MultiHeadAttention,
    attention_output_norm: Option<RmsNorm>,
    feed_forward_norm: Option<RmsNorm>,
    feed_forward: FeedForward,
    feed_forward_output_norm: Option<RmsNorm>,
    residual_scale: f32,
}

/// The linear layer for a part, borrowed as `self` is.
macro_rules! linear {
    ($block:expr, $part:expr, $($borrow:tt)+) => {
        match $part {
            Part::Query | Part::Qkv => $($borrow)+ $block.attention.inputs[0],
            Part::Key => $($borrow)+ $block.attention.inputs[1],
            Part::Value => $($borrow)+ $block.attention.inputs[2],
            Part::Output => $($borrow)+ $block.attention.output,
            Part::Gate | Part::GateUp => $($borrow)+ $block.feed_forward.gate_up[0],
            Part::Up => $($borrow)+ $block.feed_forward.gate_up[1],
            Part::Down => $($borrow)+ $block.feed_forward.down,
            norm => unreachable!("{norm:?} is not a linear layer"),
        }
    };
}

impl Block {
    /// Runs the block over `x`, which goes on from the tokens in `cache`. An error leaves the cache
    /// as it was.
    ///
    /// # Shapes
    /// `x` and the result are `[batch, seq, width]`.
    pub fn forward(
        &self,
        x: Tensor<3>,
        layout: &TokenLayout,
        cache: Option<&mut KvCache>,
    ) -> crate::Result<Tensor<3>> {
        let context = self.attention.context(&x, layout, cache.as_deref())?;
        Ok(on_rows(x, |rows| self.forward_rows(rows, &context, cache)))
    }

    /// The block's attention.
    pub fn attention(&self) -> &MultiHeadAttention {
        &self.attention
    }

    /// The block's feed-forward network.
    pub fn feed_forward(&self) -> &FeedForward {
        &self.feed_forward
    }

    /// `[tokens, width]` to the same.
    pub(crate) fn forward_rows(
        &self,
        x: Tensor<2>,
        context: &Context,
        cache: Option<&mut KvCache>,
    ) -> Tensor<2> {
        let attended = self.attend(x.clone(), vec![Member { context, cache }]);
        self.finish(x, attended)
    }

    /// The first half of [`Block::forward_rows`]: what attention adds to `x`.
    pub(crate) fn attend(&self, x: Tensor<2>, members: Vec<Member>) -> Tensor<2> {
        let input = normed(&self.attention_norm, x);
        let output = self.attention.forward_rows(input, members);
        let output = normed(&self.attention_output_norm, output);
        ops::scale(output, self.residual_scale)
    }

    /// The second half, which takes each token by itself.
    pub(crate) fn finish(&self, x: Tensor<2>, attended: Tensor<2>) -> Tensor<2> {
        let [x, input] = match &self.feed_forward_norm {
            Some(norm) => ops::add_and_norm(x, attended, norm.settings()),
            None => {
                let sum = ops::add(x, attended);
                [sum.clone(), sum]
            }
        };
        let output = self.feed_forward.forward_rows(input);
        match &self.feed_forward_output_norm {
            Some(norm) if self.residual_scale == 1.0 => {
                ops::norm_and_add(x, output, norm.settings())
            }
            norm => ops::add(x, ops::scale(normed(norm, output), self.residual_scale)),
        }
    }

    pub(crate) fn linear(&self, part: Part) -> &Linear {
        linear!(self, part, &)
    }

    pub(crate) fn linear_mut(&mut self, part: Part) -> &mut Linear {
        linear!(self, part, &mut)
    }

    pub(crate) fn norm(&self, part: Part) -> Option<&RmsNorm> {
        match part {
            Part::AttentionNorm => self.attention_norm.as_ref(),
            Part::QueryNorm => self.attention.query_norm.as_ref(),
            Part::KeyNorm => self.attention.key_norm.as_ref(),
            Part::AttentionOutputNorm => self.attention_output_norm.as_ref(),
            Part::FeedForwardNorm => self.feed_forward_norm.as_ref(),
            Part::FeedForwardOutputNorm => self.feed_forward_output_norm.as_ref(),
            _ => None,
        }
    }
}

fn normed(norm: &Option<RmsNorm>, x: Tensor<2>) -> Tensor<2> {
    match norm {
        Some(norm) => norm.forward_rows(x),
        None => x,
    }
}
