//! What one block hands to the next.

use std::collections::VecDeque;

use burn::tensor::Tensor;

use super::attention::SharedKeys;

/// In most families, this is the residual stream alone. Gemma 4 has the other two parts.
#[derive(Clone)]
pub(crate) struct Activations {
    /// The residual stream, `[tokens, width]`.
    pub(crate) x: Tensor<2>,
    /// The per-layer embedding of each block that is still to come.
    pub(super) layer_embeddings: VecDeque<Tensor<2>>,
    /// The keys and values that later blocks attend to in place of their own.
    pub(super) shared_keys: SharedKeys,
}

impl Activations {
    pub(crate) fn new(x: Tensor<2>, layer_embeddings: Vec<Tensor<2>>) -> Self {
        Self {
            x,
            layer_embeddings: layer_embeddings.into(),
            shared_keys: SharedKeys::default(),
        }
    }

    /// Changes each tensor, always in the same order and the residual stream first.
    #[cfg(feature = "text")]
    pub(crate) fn map(self, mut change: impl FnMut(Tensor<2>) -> Tensor<2>) -> Self {
        Self {
            x: change(self.x),
            layer_embeddings: self.layer_embeddings.into_iter().map(&mut change).collect(),
            shared_keys: self.shared_keys.map(change),
        }
    }

    /// The tensors, in the order of [`Activations::map`].
    #[cfg(feature = "text")]
    pub(crate) fn tensors(self) -> Vec<Tensor<2>> {
        let mut all = Vec::new();
        self.map(|tensor| {
            all.push(tensor.clone());
            tensor
        });
        all
    }
}
