//! One layer of the decoder.

use burn::module::Module;
use burn::tensor::Tensor;

use super::MultiHeadAttention;
use super::cache::KvCache;
use super::layers::{FeedForward, Projection, RmsNorm};
use super::layout::Pass;
use super::parts::Part;
use crate::ops;

#[derive(Module, Debug)]
pub(crate) struct Block {
    pub(super) attention_norm: RmsNorm,
    pub(super) attention: MultiHeadAttention,
    pub(super) feed_forward_norm: RmsNorm,
    pub(super) feed_forward: FeedForward,
}

/// The projection for a part, borrowed as `self` is.
macro_rules! projection {
    ($block:expr, $part:expr, $($borrow:tt)+) => {
        match $part {
            Part::Query | Part::Qkv => $($borrow)+ $block.attention.inputs[0],
            Part::Key => $($borrow)+ $block.attention.inputs[1],
            Part::Value => $($borrow)+ $block.attention.inputs[2],
            Part::Output => $($borrow)+ $block.attention.output,
            Part::Gate | Part::GateUp => $($borrow)+ $block.feed_forward.gate_up[0],
            Part::Up => $($borrow)+ $block.feed_forward.gate_up[1],
            Part::Down => $($borrow)+ $block.feed_forward.down,
            norm => unreachable!("{norm:?} is not a projection"),
        }
    };
}

impl Block {
    /// `[tokens, width]` to the same.
    pub(crate) fn forward(
        &self,
        x: Tensor<2>,
        pass: &Pass,
        cache: Option<&mut KvCache>,
    ) -> Tensor<2> {
        let (attended, _) =
            self.attention
                .attend(self.attention_norm.forward(x.clone()), pass, cache, false);
        let x = ops::add(x, attended);
        let fed = self
            .feed_forward
            .forward(self.feed_forward_norm.forward(x.clone()));
        ops::add(x, fed)
    }

    pub(crate) fn projection(&self, part: Part) -> &Projection {
        projection!(self, part, &)
    }

    pub(crate) fn projection_mut(&mut self, part: Part) -> &mut Projection {
        projection!(self, part, &mut)
    }

    pub(super) fn norm(&self, part: Part) -> &RmsNorm {
        let found = match part {
            Part::AttentionNorm => Some(&self.attention_norm),
            Part::FeedForwardNorm => Some(&self.feed_forward_norm),
            Part::QueryNorm => self.attention.query_norm.as_ref(),
            Part::KeyNorm => self.attention.key_norm.as_ref(),
            _ => None,
        };
        found.expect("the config lists it as a norm")
    }
}
