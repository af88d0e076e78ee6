//! The places of a decoder's tensors.

use crate::nn::BlockSlot;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Slot {
    Embedding,
    /// These three make the per-layer embeddings.
    LayerTable,
    LayerProjection,
    LayerNorm,
    Block(usize, BlockSlot),
    FinalNorm,
    Head,
}

/// A linear layer, which LoRA can adapt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Site {
    pub(crate) place: Slot,
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
}
