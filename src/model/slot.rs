//! The places of a decoder's tensors.

use crate::nn::Part;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Slot {
    Embedding,
    Block(usize, Part),
    FinalNorm,
    Head,
}

/// A linear layer of a block, which LoRA can adapt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Site {
    pub(crate) block: usize,
    pub(crate) part: Part,
    pub(crate) outputs: usize,
    pub(crate) inputs: usize,
}
