//! Finding a block's layers and tensors by their slots.

use burn::tensor::Tensor;

use super::Block;
use crate::nn::spec::{BlockSlot, Kind};
use crate::nn::{GatedDeltaNet, Linear, MultiHeadAttention, RmsNorm, ShortConv};

const LISTED: &str = "a config lists only the slots that its block has";

/// The linear layer in a slot, borrowed as the block is.
macro_rules! linear {
    ($block:expr, $slot:expr, $downcast:ident, $as_ref:ident, $($borrow:tt)+) => {{
        use BlockSlot::*;
        macro_rules! mixer {
            ($kind:ty) => {
                $block.mixer.$downcast::<$kind>().expect(LISTED)
            };
        }
        match $slot {
            Query | Qkv => $($borrow)+ mixer!(MultiHeadAttention).inputs[0],
            Key => $($borrow)+ mixer!(MultiHeadAttention).inputs[1],
            Value => $($borrow)+ mixer!(MultiHeadAttention).inputs[2],
            Output => $($borrow)+ mixer!(MultiHeadAttention).output,
            ConvInput => $($borrow)+ mixer!(ShortConv).input,
            ConvOutput => $($borrow)+ mixer!(ShortConv).output,
            DeltaQkv => $($borrow)+ mixer!(GatedDeltaNet).inputs[0],
            DeltaGate => $($borrow)+ mixer!(GatedDeltaNet).inputs[1],
            DeltaBeta => $($borrow)+ mixer!(GatedDeltaNet).inputs[2],
            DeltaStep => $($borrow)+ mixer!(GatedDeltaNet).inputs[3],
            DeltaOutput => $($borrow)+ mixer!(GatedDeltaNet).output,
            Gate | GateUp => $($borrow)+ $block.feed_forward.gate_up[0],
            Up => $($borrow)+ $block.feed_forward.gate_up[1],
            Down => $($borrow)+ $block.feed_forward.down,
            EmbeddingGate => $($borrow)+ $block.embedding_gate.$as_ref().expect(LISTED).gate,
            EmbeddingOutput => $($borrow)+ $block.embedding_gate.$as_ref().expect(LISTED).output,
            other => unreachable!("{other:?} is not a linear layer"),
        }
    }};
}

impl Block {
    pub(crate) fn linear(&self, slot: BlockSlot) -> &Linear {
        linear!(self, slot, downcast_ref, as_ref, &)
    }

    pub(crate) fn linear_mut(&mut self, slot: BlockSlot) -> &mut Linear {
        linear!(self, slot, downcast_mut, as_mut, &mut)
    }

    /// A tensor that is not a matrix, flat.
    pub(crate) fn vector(&self, slot: BlockSlot, kind: Kind) -> Option<Tensor<1>> {
        let delta_net = self.mixer.downcast_ref::<GatedDeltaNet>();
        match slot {
            _ if kind == Kind::Gain => Some(self.norm(slot)?.gain.val()),
            BlockSlot::Conv => self.mixer.downcast_ref::<ShortConv>()?.conv.tensor(kind),
            BlockSlot::DeltaConv => delta_net?.conv.tensor(kind),
            BlockSlot::DeltaLogRate => Some(delta_net?.log_rate.val()),
            BlockSlot::DeltaStepBias => Some(delta_net?.step_bias.val()),
            BlockSlot::OutputScale => Some(self.output_scale.as_ref()?.val()),
            _ => Some(self.linear(slot).bias.as_ref()?.val()),
        }
    }

    fn norm(&self, slot: BlockSlot) -> Option<&RmsNorm> {
        let attention = self.mixer.downcast_ref::<MultiHeadAttention>();
        match slot {
            BlockSlot::AttentionNorm => self.mixer_norm.as_ref(),
            BlockSlot::QueryNorm => attention?.query_norm.as_ref(),
            BlockSlot::KeyNorm => attention?.key_norm.as_ref(),
            BlockSlot::DeltaNorm => Some(&self.mixer.downcast_ref::<GatedDeltaNet>()?.norm),
            BlockSlot::AttentionOutputNorm => self.mixer_output_norm.as_ref(),
            BlockSlot::FeedForwardNorm => self.feed_forward_norm.as_ref(),
            BlockSlot::FeedForwardOutputNorm => self.feed_forward_output_norm.as_ref(),
            BlockSlot::EmbeddingNorm => Some(&self.embedding_gate.as_ref()?.norm),
            _ => None,
        }
    }
}
