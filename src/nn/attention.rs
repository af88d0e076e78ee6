//! Multi-head attention with RoPE.

mod config;
mod cross;
mod init;
mod kv_cache;
mod plan;
mod self_extend;
mod standalone;

use burn::module::Module;
use burn::nn::Dropout;
use burn::tensor::Tensor;

pub use config::{MultiHeadAttentionConfig, NormScope};
pub use cross::Memory;
pub use init::AttentionTensors;
pub use kv_cache::KvCache;
pub(super) use plan::AttentionPlan;

use super::linear::{Linear, project_all};
use super::mixer::{LayerState, TokenMixer};
use super::norm::RmsNorm;
use super::plan::{BatchPlan, SequenceGroup};
use crate::error::Result;
use crate::ops::{self, ComputeDtype, KeyLayout, Keys};
use crate::rope::RotaryEncoding;

/// Multi-head, grouped-query (GQA) or multi-query attention, with queries and keys rotated by RoPE.
///
/// [`forward`](Self::forward) is self-attention, and [`forward_cross`](Self::forward_cross) is
/// cross-attention.
#[derive(Module, Debug)]
pub struct MultiHeadAttention {
    /// The query, key and value projections, or one fused matrix for all three.
    pub inputs: Vec<Linear>,
    /// The output projection.
    pub output: Linear,
    /// The norm on the queries, in models that have QK-norm.
    pub query_norm: Option<RmsNorm>,
    /// The norm on the keys, in models that have QK-norm.
    pub key_norm: Option<RmsNorm>,
    pub(crate) rope: Option<RotaryEncoding>,
    dropout: Option<Dropout>,
    #[module(skip)]
    pub(crate) config: MultiHeadAttentionConfig,
}

impl TokenMixer for MultiHeadAttention {
    fn mix(&self, x: Tensor<2>, plan: &BatchPlan, states: &mut [&mut LayerState]) -> Tensor<2> {
        // All tokens go through the projections together. Then each group attends alone, where a group
        // is the sequences that share a cache: a caller's batch, or one request of an engine.
        let qkv = self.project(x, &plan.first_tokens);
        let mixed = plan.map_groups(qkv, states, |qkv, group, state| {
            self.attend(qkv, group, state.map(|state| &mut state.kv))
        });
        self.output.forward_rows(mixed, &plan.first_tokens)
    }

    fn prepare(&self, plan: &mut BatchPlan, states: &[&mut LayerState]) -> Result<()> {
        for (index, group) in plan.groups.iter_mut().enumerate() {
            group.plan_attention(self, states.get(index).map(|state| &state.kv))?;
        }
        Ok(())
    }
}

impl MultiHeadAttention {
    /// Projects `[tokens, width]` to the queries, the keys and the values.
    fn project(&self, x: Tensor<2>, first_tokens: &[usize]) -> [Tensor<2>; 3] {
        let query_width = self.config.heads * self.config.head_size();
        let key_width = self.config.key_head_count() * self.config.head_size();
        project_all(
            &self.inputs,
            x,
            [query_width, key_width, key_width],
            first_tokens,
        )
    }

    /// Computes `softmax(q k^T / sqrt(dim)) v` for one group. The result is `[tokens, heads * dim]`.
    fn attend(
        &self,
        qkv: [Tensor<2>; 3],
        group: &SequenceGroup,
        mut cache: Option<&mut KvCache>,
    ) -> Tensor<2> {
        let is_first = cache.as_ref().is_none_or(|own| own.len() == group.cached);
        assert!(
            is_first,
            "a block has one KV cache, so its mixer can attend only once"
        );
        let plan = group.attention_plan(self, cache.as_deref());
        let (queries, keys) = self.rotate_and_cache(qkv, &plan, cache.as_deref_mut());
        let (mixed, keys) = plan.attend(queries, keys, self);
        // The cache lent its tensors out, because self-extend re-rotates far keys in place.
        if let Some(cache) = cache {
            cache.take_back(keys, plan.rerotated_keys());
        }
        mixed.reshape([group.row_count(), self.output.inputs()])
    }

    /// Applies QK-norm and RoPE, and adds the new keys and values to the KV cache. Returns the
    /// queries, `[batch, seq, heads, dim]`, and the keys and values of all tokens so far.
    fn rotate_and_cache(
        &self,
        [queries, keys, values]: [Tensor<2>; 3],
        plan: &AttentionPlan,
        cache: Option<&mut KvCache>,
    ) -> (Tensor<4>, Keys) {
        let mut queries = self.split_heads(queries, plan.shape, self.query_norm.as_ref());
        let mut keys = self.split_heads(keys, plan.shape, self.key_norm.as_ref());
        let values = self.split_heads(values, plan.shape, None);
        if let Some(angles) = &plan.angles {
            [queries, keys] = ops::rotate_each([queries, keys], angles, false);
        }
        let queries = ops::scale(queries, self.config.query_scale());
        let keys = match cache {
            Some(cache) => cache.extend(keys, values, self.compute_dtype()),
            None => Keys {
                keys,
                values,
                layout: KeyLayout::Projected,
            },
        };
        (queries, keys)
    }

    /// Reshapes `[tokens, heads * dim]` to `[batch, seq, heads, dim]`, after an optional norm.
    fn split_heads(
        &self,
        mut x: Tensor<2>,
        [batch, seq]: [usize; 2],
        norm: Option<&RmsNorm>,
    ) -> Tensor<4> {
        let dim = self.config.head_size();
        let heads = x.dims()[1] / dim;
        if let Some(norm) = norm {
            let width = self.config.norm_width(heads);
            x = norm.forward_rows(x.reshape([batch * seq * heads * dim / width, width]));
        }
        x.reshape([batch, seq, heads, dim])
    }

    /// Attention runs in the float type that goes with its projections' compute dtype.
    fn compute_dtype(&self) -> ComputeDtype {
        self.output.weight.compute_dtype().for_floats()
    }
}
