//! Gemma 4's per-layer embeddings. Beside the usual embedding, a token has a small one for each block,
//! which that block gates into the residual stream.

use std::f32::consts::FRAC_1_SQRT_2;

use burn::module::Module;
use burn::tensor::Tensor;

use super::linear::Linear;
use super::norm::RmsNorm;
use super::spec::{BlockSlot, Spec};
use super::state_dict::StateDict;
use crate::ops::{self, Activation, Weight};

/// The decoder's part, which makes the embeddings for all blocks.
#[derive(Module, Debug)]
pub(crate) struct LayerEmbeddings {
    /// `[vocab, layers * size]`.
    pub(crate) table: Weight,
    /// From the usual embedding to `layers * size`.
    pub(crate) projection: Linear,
    pub(crate) norm: RmsNorm,
}

impl LayerEmbeddings {
    /// One `[tokens, size]` for each block, from the tokens and their usual embeddings.
    pub(crate) fn forward(&self, ids: &[u32], embedded: Tensor<2>) -> Vec<Tensor<2>> {
        let [tokens, width] = embedded.dims();
        let [size] = self.norm.gain.dims();
        let layers = self.projection.outputs() / size;
        let projected = self
            .projection
            .forward_rows(embedded / (width as f32).sqrt(), &[]);
        let normed = self
            .norm
            .forward_rows(projected.reshape([tokens * layers, size]));
        let looked_up = ops::embed(&self.table, ids) * (size as f32).sqrt();
        let sum = ops::add(normed.reshape([tokens, layers * size]), looked_up);
        ops::split_columns(sum * FRAC_1_SQRT_2, &vec![size; layers])
    }
}

/// A block's part of Gemma 4's per-layer embeddings. It adds
/// `norm(output(activation(gate(x)) * embedding))` to the residual stream `x`.
#[derive(Module, Debug)]
pub struct LayerEmbeddingGate {
    /// The projection to the size of the block's embedding.
    pub gate: Linear,
    /// The projection back to the width.
    pub output: Linear,
    /// The norm on the result.
    pub norm: RmsNorm,
    #[module(skip)]
    activation: Activation,
}

impl LayerEmbeddingGate {
    pub(super) fn specs(width: usize, size: usize) -> Vec<Spec> {
        let parts = [
            Spec::linear(BlockSlot::EmbeddingGate, [size, width], false),
            Spec::linear(BlockSlot::EmbeddingOutput, [width, size], false),
            vec![Spec::gain(BlockSlot::EmbeddingNorm, width, 0.0)],
        ];
        parts.concat()
    }

    /// The layer, if the specs had it.
    pub(super) fn assemble(
        tensors: &mut StateDict,
        activation: Activation,
        epsilon: f64,
    ) -> Option<Self> {
        Some(Self {
            gate: tensors.linear(BlockSlot::EmbeddingGate)?,
            output: tensors.linear(BlockSlot::EmbeddingOutput)?,
            norm: tensors.norm(BlockSlot::EmbeddingNorm, epsilon, 0.0)?,
            activation,
        })
    }

    pub(super) fn forward_rows(
        &self,
        x: Tensor<2>,
        embedding: Tensor<2>,
        first_tokens: &[usize],
    ) -> Tensor<2> {
        let gate = self.gate.forward_rows(x.clone(), first_tokens);
        let gated = ops::gated(
            self.activation,
            gate,
            embedding,
            self.output.weight.compute_dtype(),
        );
        ops::norm_and_add(
            x,
            self.output.forward_rows(gated, first_tokens),
            self.norm.settings(),
        )
    }
}
