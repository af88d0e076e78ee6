//! The places of a decoder's tensors.

use crate::nn::BlockSlot;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Slot {
    Embedding,
    Block(usize, BlockSlot),
    FinalNorm,
    Head,
}

/// A linear layer of a block, which LoRA can adapt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Site {
    pub(crate) block: usize,
    pub(crate) part: BlockSlot,
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
}
