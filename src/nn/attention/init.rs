//! Building an attention layer, from random weights or from given ones.

use burn::module::Param;
use burn::nn::DropoutConfig;
use burn::tensor::{Device, Tensor};

use super::{MultiHeadAttention, MultiHeadAttentionConfig};
use crate::error::{Result, ensure};
use crate::nn::spec::BlockSlot;
use crate::nn::state_dict::StateDict;
use crate::ops::{self, Weight};
use crate::rope::RotaryEncoding;

/// Given weights for [`MultiHeadAttentionConfig::init_with`]. Matrices are `[out, in]`, as PyTorch
/// keeps them.
#[derive(Clone, Debug)]
pub struct AttentionTensors {
    matrices: [Tensor<2>; 4],
    vectors: Vec<(BlockSlot, Tensor<1>)>,
}

const MATRICES: [BlockSlot; 4] = [
    BlockSlot::Query,
    BlockSlot::Key,
    BlockSlot::Value,
    BlockSlot::Output,
];

impl AttentionTensors {
    /// The four projections.
    pub fn new(query: Tensor<2>, key: Tensor<2>, value: Tensor<2>, output: Tensor<2>) -> Self {
        Self {
            matrices: [query, key, value, output],
            vectors: Vec::new(),
        }
    }

    /// The biases that `qkv_bias` calls for.
    pub fn with_qkv_bias(mut self, query: Tensor<1>, key: Tensor<1>, value: Tensor<1>) -> Self {
        self.vectors
            .extend(MATRICES.into_iter().zip([query, key, value]));
        self
    }

    /// The bias that `output_bias` calls for.
    pub fn with_output_bias(mut self, bias: Tensor<1>) -> Self {
        self.vectors.push((BlockSlot::Output, bias));
        self
    }

    /// The gains that `qk_norm` calls for.
    pub fn with_qk_norm(mut self, query: Tensor<1>, key: Tensor<1>) -> Self {
        self.vectors
            .extend([(BlockSlot::QueryNorm, query), (BlockSlot::KeyNorm, key)]);
        self
    }
}

impl MultiHeadAttentionConfig {
    /// A trainable layer with random weights from the device's generator, uniform within
    /// `1 / sqrt(inputs)`.
    pub fn init(&self, device: &Device) -> Result<MultiHeadAttention> {
        self.check()?;
        let mut tensors = StateDict::random(&self.specs(false), device);
        Ok(self.assemble(&mut tensors, self.init_rope()?))
    }

    /// A trainable layer with the given weights, which must be those that the settings call for.
    pub fn init_with(&self, weights: AttentionTensors) -> Result<MultiHeadAttention> {
        self.check()?;
        let mut tensors = StateDict::new();
        let mut given = Vec::new();
        for (slot, matrix) in MATRICES.into_iter().zip(weights.matrices) {
            given.push(format!("{slot:?} {:?}", matrix.dims()));
            tensors.matrices.insert(slot, Weight::from_tensor(matrix));
        }
        for (slot, vector) in weights.vectors {
            given.push(format!("{slot:?} {:?}", vector.dims()));
            tensors
                .vectors
                .insert(slot, Param::from_tensor(ops::to_f32(vector).detach()));
        }
        let mut needed = Vec::new();
        for spec in self.specs(false) {
            needed.push(format!("{:?} {:?}", spec.place, spec.shape));
        }
        let missing = only_in(&needed, &given);
        let unused = only_in(&given, &needed);
        ensure!(
            missing.is_empty() && unused.is_empty(),
            "the weights do not fit the settings: needed ({missing}), given instead ({unused})"
        );
        Ok(self.assemble(&mut tensors, self.init_rope()?))
    }

    pub(in crate::nn) fn init_rope(&self) -> Result<Option<RotaryEncoding>> {
        self.rotary.then(|| self.rope_config().init()).transpose()
    }

    /// `rope` is passed in so that the layers of a model can share one table.
    pub(in crate::nn) fn assemble(
        &self,
        tensors: &mut StateDict,
        rope: Option<RotaryEncoding>,
    ) -> MultiHeadAttention {
        let offset = self.qk_norm_offset.unwrap_or(0.0);
        let dropout = self.dropout.filter(|&share| share > 0.0);
        MultiHeadAttention {
            cache_dtype: Default::default(),
            inputs: tensors.linears(&[
                BlockSlot::Qkv,
                BlockSlot::Query,
                BlockSlot::Key,
                BlockSlot::Value,
            ]),
            output: tensors
                .linear(BlockSlot::Output)
                .expect("the specs list it"),
            query_norm: self
                .qk_norm
                .and_then(|epsilon| tensors.norm(BlockSlot::QueryNorm, epsilon, offset)),
            key_norm: self
                .qk_norm
                .and_then(|epsilon| tensors.norm(BlockSlot::KeyNorm, epsilon, offset)),
            rope,
            dropout: dropout.map(|share| DropoutConfig::new(share).init()),
            config: self.clone(),
        }
    }
}

/// Those of `these` that are not among `those`, as a list in words.
fn only_in(these: &[String], those: &[String]) -> String {
    let extra = these.iter().filter(|entry| !those.contains(entry));
    Vec::from_iter(extra.cloned()).join(", ")
}
