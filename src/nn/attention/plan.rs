//! How a group of sequences attends: its RoPE angles, and which keys each query sees. It is worked out
//! once for each kind of attention layer in a model, and all layers of that kind share it.

use std::sync::{Arc, OnceLock};

use burn::nn::Dropout;
use burn::tensor::{Device, Tensor};

use super::kv_cache::KvCache;
use super::self_extend::{RerotatedKeys, SelfExtendPlan};
use super::{MultiHeadAttention, QueryScaling};
use crate::device::check_tensor_size;
use crate::error::{Result, ensure};
use crate::nn::plan::SequenceGroup;
use crate::nn::shared_prefixes::SharedPrefixes;
use crate::ops::{self, Angles, Keys, Reach, ScoreTerms, Visible};
use crate::rope::{RotaryEncoding, SelfExtend};

pub(in crate::nn) struct AttentionPlan {
    kind: LayerKind,
    /// `[batch, seq]` of the queries.
    pub(super) shape: [usize; 2],
    /// The number of cached and new tokens together.
    key_count: usize,
    pub(super) angles: Option<Angles>,
    /// What [`QueryScaling`] multiplies each query by, `[batch, seq, 1, 1]`, unless that is 1 for all.
    pub(super) query_factors: Option<Tensor<4>>,
    mask: Mask,
    /// The caller's own mask and bias.
    terms: ScoreTerms,
    shared_prefixes: Option<SharedPrefixes>,
    /// In the first group of a pass, the plan for all its groups at once, if they can have one.
    pub(super) joint: OnceLock<Option<Arc<Self>>>,
}

enum Mask {
    /// Each query sees one range of keys.
    Ranges(Visible),
    /// Each query sees near keys at their true distance, and far ones at remapped positions.
    SelfExtend(SelfExtendPlan),
}

/// Everything about a layer and its KV cache that a plan depends on.
#[derive(Default)]
struct LayerKind {
    rope: Option<RotaryEncoding>,
    reach: Option<Reach>,
    self_extend: Option<SelfExtend>,
    query_scaling: Option<QueryScaling>,
    rerotated: RerotatedKeys,
}

impl LayerKind {
    fn of(layer: &MultiHeadAttention, cache: Option<&KvCache>) -> Self {
        Self {
            rope: layer.rope.clone(),
            reach: Some(layer.config.reach()),
            self_extend: layer.config.self_extend,
            query_scaling: layer.config.query_scaling.clone(),
            rerotated: cache
                .map(|cache| cache.rerotated.clone())
                .unwrap_or_default(),
        }
    }

    fn includes(&self, layer: &MultiHeadAttention, cache: Option<&KvCache>) -> bool {
        let rope = layer.rope.as_ref().map(RotaryEncoding::config);
        self.rope.as_ref().map(RotaryEncoding::config) == rope
            && self.reach == Some(layer.config.reach())
            && self.self_extend == layer.config.self_extend
            && self.query_scaling == layer.config.query_scaling
            && cache.is_none_or(|cache| cache.rerotated == self.rerotated)
    }
}

impl SequenceGroup {
    /// Refuses what `layer` could not run, and plans its attention unless a layer like it has.
    pub(super) fn plan_attention(
        &mut self,
        layer: &MultiHeadAttention,
        cache: Option<&KvCache>,
    ) -> Result<()> {
        let config = &layer.config;
        let device = layer.device();
        config.check_self_attention()?;
        config.check_own_keys()?;
        layer.check_scores([self.batch, self.seq, self.cached + self.seq], &self.terms)?;
        if let Some(rope) = &layer.rope {
            rope.check_axes(&self.positions)?;
        }
        if let Some(cache) = cache {
            ensure!(
                cache.len() == self.cached,
                "the state was filled by a block with another kind of mixer"
            );
            let heads = config.key_head_count();
            cache.check([self.batch, self.seq, heads, config.head_size()], &device)?;
        }
        if self.known_plan(layer, cache).is_none() {
            let plan = AttentionPlan::new(self, layer, cache);
            self.attention_plans.push(Arc::new(plan));
        }
        Ok(())
    }

    /// The plan for `layer`. It is made now if the layer is inside a mixer that did not prepare it.
    pub(super) fn attention_plan(
        &self,
        layer: &MultiHeadAttention,
        cache: Option<&KvCache>,
    ) -> Arc<AttentionPlan> {
        let known = self.known_plan(layer, cache).cloned();
        known.unwrap_or_else(|| Arc::new(AttentionPlan::new(self, layer, cache)))
    }

    fn known_plan(
        &self,
        layer: &MultiHeadAttention,
        cache: Option<&KvCache>,
    ) -> Option<&Arc<AttentionPlan>> {
        let mut plans = self.attention_plans.iter();
        plans.find(|plan| plan.kind.includes(layer, cache))
    }
}

impl AttentionPlan {
    /// Plans self-attention.
    fn new(group: &SequenceGroup, layer: &MultiHeadAttention, cache: Option<&KvCache>) -> Self {
        let device = layer.device();
        let kind = LayerKind::of(layer, cache);
        let mut visible = group.visible(layer.config.reach());
        let [batch, seq] = group.computed_shape();
        let mut angles = None;
        let mut self_extend = None;
        if let Some(rope) = &layer.rope {
            angles = Some(rope.angles(&group.positions, batch, seq));
            if kind.self_extend.is_some() || !kind.rerotated.is_empty() {
                let segments = group.visible(Reach {
                    causal: true,
                    window: None,
                });
                let masks = [&visible, &segments];
                self_extend =
                    SelfExtendPlan::new(kind.self_extend, rope, masks, &kind.rerotated, &device);
            }
        }
        if let Some(shared) = group
            .shared_prefixes
            .as_ref()
            .filter(|_| self_extend.is_none())
        {
            visible = shared.share_queries(&visible);
        }
        let scaling = kind.query_scaling.as_ref();
        Self {
            query_factors: scaling.and_then(|own| query_factors(own, group, &device)),
            kind,
            shape: [batch, seq],
            key_count: group.cached + group.seq,
            angles,
            mask: self_extend.map_or(Mask::Ranges(visible), Mask::SelfExtend),
            terms: group.terms.clone(),
            shared_prefixes: group.shared_prefixes.clone(),
            joint: OnceLock::new(),
        }
    }

    /// The keys that each query sees, if nothing else shapes the scores.
    pub(super) fn plain_mask(&self) -> Option<&Visible> {
        match &self.mask {
            Mask::Ranges(visible) if self.terms.is_empty() => Some(visible),
            _ => None,
        }
    }

    pub(super) fn upload(&self, device: &Device) {
        self.angles.iter().for_each(|angles| angles.upload(device));
        if let Mask::Ranges(visible) = &self.mask {
            ops::upload_mask(visible, device);
        }
    }

    /// Plans attention with no positions from `[batch, seq]` queries to `key_count` keys, as cross-attention is.
    pub(super) fn cross(
        [batch, seq, key_count]: [usize; 3],
        visible: Visible,
        terms: &ScoreTerms,
    ) -> Self {
        Self {
            kind: LayerKind::default(),
            shape: [batch, seq],
            key_count,
            angles: None,
            query_factors: None,
            mask: Mask::Ranges(visible),
            terms: terms.clone(),
            shared_prefixes: None,
            joint: OnceLock::new(),
        }
    }

    /// Returns the mixed values, `[batch, seq, heads, dim]`, and the keys as the KV cache should now
    /// hold them.
    pub(super) fn attend(
        &self,
        queries: Tensor<4>,
        keys: Keys,
        layer: &MultiHeadAttention,
    ) -> (Tensor<4>, Keys) {
        let Some(shared) = &self.shared_prefixes else {
            return self.attend_to_all(queries, keys, layer);
        };
        let keys = shared.expand_keys(keys);
        match self.mask {
            Mask::Ranges(_) => self.attend_to_all(queries, keys, layer),
            // Self-extend's plan has a query for every key.
            Mask::SelfExtend(_) => {
                let (mixed, keys) = self.attend_to_all(shared.expand_heads(queries), keys, layer);
                (shared.share_heads(mixed), keys)
            }
        }
    }

    /// [`AttentionPlan::attend`] with a key for every token. The usual path is flash attention, which
    /// never holds the matrix of weights.
    fn attend_to_all(
        &self,
        queries: Tensor<4>,
        keys: Keys,
        layer: &MultiHeadAttention,
    ) -> (Tensor<4>, Keys) {
        if layer.needs_weights(&self.terms, queries.is_autodiff()) {
            let (mixed, keys, _) = self.attend_densely(queries, keys, layer.dropout.as_ref());
            return (mixed, keys);
        }
        let dtype = layer.compute_dtype();
        match &self.mask {
            Mask::Ranges(visible) => {
                let mixed = ops::attend(queries, keys.clone(), visible.clone(), dtype);
                (mixed, keys)
            }
            Mask::SelfExtend(plan) => plan.attend(queries, keys, dtype),
        }
    }

    /// [`AttentionPlan::attend`] through the matrix of weights, which it also returns.
    pub(super) fn attend_densely(
        &self,
        queries: Tensor<4>,
        keys: Keys,
        dropout: Option<&Dropout>,
    ) -> (Tensor<4>, Keys, Tensor<4>) {
        let (scores, keys) = match &self.mask {
            Mask::Ranges(visible) => {
                let scores = ops::attention_scores(queries, keys.clone(), self.key_count, visible);
                (scores, keys)
            }
            Mask::SelfExtend(plan) => plan.scores(queries, keys, self.key_count),
        };
        let weights = ops::attention_weights(scores, &self.terms);
        let kept = match dropout {
            Some(dropout) => dropout.forward(weights.clone()),
            None => weights.clone(),
        };
        (ops::mix_values(kept, keys.clone()), keys, weights)
    }

    /// The keys that self-extend has moved from their true positions once this pass is done.
    pub(super) fn rerotated_keys(&self) -> &RerotatedKeys {
        match &self.mask {
            Mask::Ranges(_) => &self.kind.rerotated,
            Mask::SelfExtend(plan) => &plan.rerotated,
        }
    }
}

fn query_factors(
    scaling: &QueryScaling,
    group: &SequenceGroup,
    device: &Device,
) -> Option<Tensor<4>> {
    let [batch, seq] = group.computed_shape();
    let factor = |token| scaling.factor(group.positions.at(0, token / seq, token % seq));
    let factors = Vec::from_iter((0..batch * seq).map(factor));
    let changes = factors.iter().any(|&factor| factor != 1.0);
    changes.then(|| ops::upload(factors, [batch, seq, 1, 1], device))
}

impl MultiHeadAttention {
    pub(super) fn device(&self) -> Device {
        self.output.weight.device()
    }

    /// Dropout, a bias and an arbitrary mask all act on the matrix of attention weights.
    fn needs_weights(&self, terms: &ScoreTerms, autodiff: bool) -> bool {
        let is_on = |dropout: &Dropout| autodiff && dropout.training.is_enabled();
        self.dropout.as_ref().is_some_and(is_on) || !terms.is_empty()
    }

    /// Refuses a bias or a mask that does not fit the scores, and scores that do not fit the device.
    pub(super) fn check_scores(
        &self,
        [batch, seq, keys]: [usize; 3],
        terms: &ScoreTerms,
    ) -> Result<()> {
        let device = self.device();
        let scores = [batch, self.config.heads, seq, keys];
        let check = |name: &str, shape: [usize; 4], own_device: Device| {
            let broadcasts = (0..3).all(|axis| shape[axis] == 1 || shape[axis] == scores[axis]);
            ensure!(
                broadcasts && shape[3] == keys,
                "the layout's `{name}` is {shape:?}, but the scores are {scores:?}: [batch, heads, queries, keys]"
            );
            ensure!(
                own_device == device,
                "the layout's `{name}` is on another device than the layer"
            );
            Ok(())
        };
        if let Some(bias) = &terms.bias {
            check("bias", bias.dims(), bias.device())?;
        }
        if let Some(blocked) = &terms.blocked {
            check("blocked", blocked.dims(), blocked.device())?;
        }
        if self.needs_weights(terms, device.is_autodiff()) {
            let way_out = "pass fewer tokens, or do without dropout, `bias` and `blocked`";
            check_tensor_size(&scores, &device, "the attention weights", way_out)?;
        }
        Ok(())
    }
}
