//! Multi-head attention with RoPE.

mod config;
mod cross;
mod init;
mod joint;
mod kv_cache;
mod plan;
mod self_extend;
mod shared_keys;
mod standalone;

use burn::module::Module;
use burn::nn::Dropout;
use burn::tensor::Tensor;
use burn::tensor::activation::sigmoid;

pub use config::{KvSharing, MultiHeadAttentionConfig, NormScope, QueryScaling};
pub use cross::Memory;
pub use init::AttentionTensors;
pub use kv_cache::KvCache;
pub(super) use plan::AttentionPlan;
use shared_keys::GroupKeys;
pub(crate) use shared_keys::SharedKeys;

use super::linear::{Linear, project_all};
use super::mixer::{LayerState, TokenMixer};
use super::norm::RmsNorm;
use super::plan::{BatchPlan, SequenceGroup};
use crate::error::Result;
use crate::ops::{self, CacheDtype, ComputeDtype, KeyLayout, Keys, Norm};
use crate::rope::RotaryEncoding;

/// Multi-head, grouped-query (GQA) or multi-query attention, with queries and keys rotated by RoPE.
///
/// [`forward`](Self::forward) is self-attention, and [`forward_cross`](Self::forward_cross) is
/// cross-attention.
#[derive(Module, Debug)]
pub struct MultiHeadAttention {
    /// The query, key and value projections, or one fused matrix for all three. A layer that
    /// [reuses](KvSharing::Reuse) keys and values has only the first.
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
    /// The number type of the layer's KV cache.
    #[module(skip)]
    pub cache_dtype: CacheDtype,
}

impl TokenMixer for MultiHeadAttention {
    fn mix(&self, x: Tensor<2>, plan: &BatchPlan, states: &mut [&mut LayerState]) -> Tensor<2> {
        self.mix_sharing(x, plan, states, &mut SharedKeys::default())
    }

    fn prepare(&self, plan: &mut BatchPlan, states: &[&mut LayerState]) -> Result<()> {
        for (index, group) in plan.groups.iter_mut().enumerate() {
            group.plan_attention(self, states.get(index).map(|state| &state.kv))?;
        }
        // Angles and masks go to the device now, so that no layer waits for an upload.
        let device = self.device();
        if let Some(joint) = self.joint_plan(plan, states) {
            joint.upload(&device);
        } else {
            let plans = plan.groups.iter().flat_map(|group| &group.attention_plans);
            plans.for_each(|own| own.upload(&device));
        }
        Ok(())
    }
}

impl MultiHeadAttention {
    /// [`TokenMixer::mix`] in a decoder, whose layers may share keys and values.
    pub(super) fn mix_sharing(
        &self,
        x: Tensor<2>,
        plan: &BatchPlan,
        states: &mut [&mut LayerState],
        shared: &mut SharedKeys,
    ) -> Tensor<2> {
        let first_tokens = &plan.first_tokens;
        if self.config.kv_sharing == Some(KvSharing::Reuse) {
            let (queries, gate) = self.take_gate(self.inputs[0].forward_rows(x, first_tokens));
            let mixed = self.attend_to_shared(queries, plan, shared);
            return self.project_back(mixed, gate, first_tokens);
        }
        // All tokens go through the projections together. Then each group attends to its own keys, where
        // a group is the sequences that share a cache: a caller's batch, or one request of an engine.
        let (qkv, gate) = self.project(x, first_tokens);
        if let Some(joint) = self.joint_plan(plan, states) {
            let mixed = self.attend_jointly(qkv, &joint, plan, states);
            return self.project_back(mixed, gate, first_tokens);
        }
        let mut groups = Vec::new();
        let mixed = plan.map_groups(qkv, states, |qkv, group, state| {
            let (mixed, keys) = self.attend(qkv, group, state.map(|state| &mut state.kv));
            groups.extend(keys);
            mixed
        });
        if self.config.kv_sharing == Some(KvSharing::Source) {
            shared.insert(self.config.window, groups);
        }
        self.project_back(mixed, gate, first_tokens)
    }

    /// [`TokenMixer::prepare`] for [`MultiHeadAttention::mix_sharing`].
    pub(super) fn prepare_sharing(
        &self,
        plan: &mut BatchPlan,
        states: &[&mut LayerState],
    ) -> Result<()> {
        let window = self.config.window;
        match self.config.kv_sharing {
            Some(KvSharing::Reuse) if plan.shared_windows.contains(&window) => return Ok(()),
            Some(KvSharing::Source) => plan.shared_windows.push(window),
            _ => {}
        }
        self.prepare(plan, states)
    }

    /// Projects `[tokens, width]` to the queries, the keys and the values, and any gate of the output.
    fn project(&self, x: Tensor<2>, first_tokens: &[usize]) -> ([Tensor<2>; 3], Option<Tensor<2>>) {
        let key_width = self.config.key_head_count() * self.config.head_size();
        let widths = [self.config.query_outputs(), key_width, key_width];
        let [queries, keys, values] = project_all(&self.inputs, x, widths, first_tokens);
        let (queries, gate) = self.take_gate(queries);
        ([queries, keys, values], gate)
    }

    /// With an output gate, the query projection gives each head's query and then its gate.
    fn take_gate(&self, projected: Tensor<2>) -> (Tensor<2>, Option<Tensor<2>>) {
        if self.config.output_gate != Some(true) {
            return (projected, None);
        }
        let (tokens, heads, dim) = (
            projected.dims()[0],
            self.config.heads,
            self.config.head_size(),
        );
        let by_head = projected.reshape([tokens * heads, 2 * dim]);
        let halves = ops::split_into(by_head, [dim, dim]);
        let [queries, gate] = halves.map(|half| half.reshape([tokens, heads * dim]));
        (queries, Some(gate))
    }

    fn project_back(
        &self,
        mut mixed: Tensor<2>,
        gate: Option<Tensor<2>>,
        first_tokens: &[usize],
    ) -> Tensor<2> {
        if let Some(gate) = gate {
            mixed = ops::to_f32(mixed) * sigmoid(ops::to_f32(gate));
        }
        self.output.forward_rows(mixed, first_tokens)
    }

    /// Computes `softmax(q k^T / sqrt(dim)) v` for one group. The result is `[tokens, heads * dim]`. A
    /// source of shared keys also returns those.
    fn attend(
        &self,
        qkv: [Tensor<2>; 3],
        group: &SequenceGroup,
        mut cache: Option<&mut KvCache>,
    ) -> (Tensor<2>, Option<GroupKeys>) {
        let is_first = cache.as_ref().is_none_or(|own| own.len() == group.cached);
        assert!(
            is_first,
            "a block has one KV cache, so its mixer can attend only once"
        );
        let plan = group.attention_plan(self, cache.as_deref());
        let (queries, keys) = self.rotate_and_cache(qkv, &plan, cache.as_deref_mut());
        let is_source = self.config.kv_sharing == Some(KvSharing::Source);
        let shared = is_source.then(|| (plan.clone(), keys.clone()));
        let (mixed, keys) = plan.attend(queries, keys, self);
        // The cache lent its tensors out, because self-extend re-rotates far keys in place.
        if let Some(cache) = cache {
            cache.take_back([keys.keys, keys.values]);
            cache.rerotated.clone_from(plan.rerotated_keys());
        }
        (
            mixed.reshape([group.row_count(), self.output.inputs()]),
            shared,
        )
    }

    /// Splits all three into `[batch, seq, heads, dim]`, and applies QK-norm and RoPE.
    fn rotate(
        &self,
        [queries, keys, values]: [Tensor<2>; 3],
        plan: &AttentionPlan,
    ) -> [Tensor<4>; 3] {
        let mut queries = self.split_heads(queries, plan.shape, self.query_norm.as_ref());
        let mut keys = self.split_heads(keys, plan.shape, self.key_norm.as_ref());
        let values = self.value_heads(values, plan.shape);
        if let Some(angles) = &plan.angles {
            [queries, keys] = ops::rotate_each([queries, keys], angles, false);
        }
        [self.scale_queries(queries, plan), keys, values]
    }

    /// Rotates, and adds the new keys and values to the KV cache. Returns the queries, and the keys and
    /// values of all tokens so far.
    fn rotate_and_cache(
        &self,
        qkv: [Tensor<2>; 3],
        plan: &AttentionPlan,
        cache: Option<&mut KvCache>,
    ) -> (Tensor<4>, Keys) {
        let [queries, keys, values] = self.rotate(qkv, plan);
        // A pass without a cache gives the results of one with it.
        let is_rounded =
            self.cache_dtype != CacheDtype::Auto && !keys.is_autodiff() && !values.is_autodiff();
        let mut for_this_pass = is_rounded.then(KvCache::default);
        let keys = match cache.or(for_this_pass.as_mut()) {
            Some(cache) => cache.extend(
                keys,
                values,
                self.cache_dtype,
                self.compute_dtype().for_floats(),
            ),
            None => Keys {
                keys,
                values,
                layout: KeyLayout::Projected,
            },
        };
        (queries, keys)
    }

    fn scale_queries(&self, queries: Tensor<4>, plan: &AttentionPlan) -> Tensor<4> {
        let queries = ops::scale(queries, self.config.query_scale());
        match &plan.query_factors {
            Some(factors) => ops::to_f32(queries) * factors.clone(),
            None => queries,
        }
    }

    /// [`MultiHeadAttention::split_heads`] for the values, whose norm has no gain.
    fn value_heads(&self, values: Tensor<2>, shape: [usize; 2]) -> Tensor<4> {
        let heads = self.split_heads(values, shape, None);
        let Some(epsilon) = self.config.value_norm else {
            return heads;
        };
        let dims = heads.dims();
        let norm = Norm {
            gain: ops::upload(vec![1.0; dims[3]], [dims[3]], &heads.device()),
            offset: 0.0,
            epsilon: epsilon as f32,
        };
        ops::rms_norm(heads.flatten(0, 2), norm).reshape(dims)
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

    /// Attention is in int8 where its projections are, unless its cache was asked to be in f32. Otherwise it is
    /// in the float type that goes with theirs.
    fn compute_dtype(&self) -> ComputeDtype {
        let weight = &self.output.weight;
        let dtype = weight.compute_dtype();
        let projects_in_int8 = dtype == ComputeDtype::Int8 || weight.weight_type().is_quantized();
        if projects_in_int8 && self.cache_dtype != CacheDtype::F32 {
            dtype
        } else {
            dtype.for_floats()
        }
    }
}
