//! Carrying out a [`SelfExtendPlan`]. The keys go in as the cache holds them, and come back as it should.

use burn::tensor::Tensor;

use super::plan::{Far, FarPart, Run, SelfExtendPlan};
use super::rerotated::KeyRotation;
use crate::kernels::fused::{cast, join};
use crate::ops::{self, ComputeDtype, Keys, Partial};

impl SelfExtendPlan {
    /// [`ops::attend`] under the rule.
    pub(in crate::nn::attention) fn attend(
        &self,
        queries: Tensor<4>,
        keys: Keys,
        compute_dtype: ComputeDtype,
    ) -> (Tensor<4>, Keys) {
        let mut keys = rotate(keys, &self.restore);
        if self.runs.is_empty() {
            let out = ops::attend(queries, keys.clone(), self.near.clone(), compute_dtype);
            return (out, keys);
        }
        let near = ops::attend_part(queries.clone(), keys.clone(), &self.near, compute_dtype);
        let mut outs = Vec::new();
        for run in &self.runs {
            let near = near.narrow(run.queries.start, run.queries.len());
            let Some(far) = &run.far else {
                outs.push(near.out);
                continue;
            };
            keys = rotate(keys, &far.key_rotation);
            let queries = far_queries(&queries, run, far);
            let mut parts = vec![near];
            for part in &far.parts {
                parts.push(part.attend(queries.clone(), keys.clone(), compute_dtype));
            }
            outs.push(ops::merge(parts));
        }
        (cast(join(outs, 1), queries.dtype()), keys)
    }

    /// [`ops::attention_scores`] under the rule.
    pub(in crate::nn::attention) fn scores(
        &self,
        queries: Tensor<4>,
        keys: Keys,
        count: usize,
    ) -> (Tensor<4>, Keys) {
        let mut keys = rotate(keys, &self.restore);
        let near = ops::attention_scores(queries.clone(), keys.clone(), count, &self.near);
        if self.runs.is_empty() {
            return (near, keys);
        }
        let mut all = Vec::new();
        for run in &self.runs {
            let mut scores = near.clone().narrow(2, run.queries.start, run.queries.len());
            if let Some(far) = &run.far {
                keys = rotate(keys, &far.key_rotation);
                let queries = far_queries(&queries, run, far);
                for part in &far.parts {
                    // A key's score is minus infinity in every part but its own.
                    scores = scores.max_pair(part.scores(queries.clone(), keys.clone(), count));
                }
            }
            all.push(scores);
        }
        (join(all, 2), keys)
    }
}

impl FarPart {
    fn attend(&self, queries: Tensor<4>, keys: Keys, compute_dtype: ComputeDtype) -> Partial {
        let queries = ops::scale(queries, self.sharpness);
        let mut partial = ops::attend_part(queries, keys, &self.visible, compute_dtype);
        partial.log_sums = self.weight(partial.log_sums, self.offsets.clone());
        partial
    }

    fn scores(&self, queries: Tensor<4>, keys: Keys, count: usize) -> Tensor<4> {
        let queries = ops::scale(queries, self.sharpness);
        let scores = ops::attention_scores(queries, keys, count, &self.visible);
        let top = scores.clone().detach().max_dim(3);
        let log_sums = (scores.clone() - top.clone()).exp().sum_dim(3).log() + top;
        let weight = self.weight(log_sums.clone(), self.offsets.clone().swap_dims(1, 2));
        scores - log_sums + weight
    }

    /// The log-sum-exp with which the part enters the one softmax, from that of its sharpened
    /// scores.
    fn weight(&self, log_sums: Tensor<4>, offsets: Tensor<4>) -> Tensor<4> {
        ops::scale(log_sums, self.sharpness.recip()) + offsets
    }
}

fn rotate(keys: Keys, rotation: &Option<KeyRotation>) -> Keys {
    match rotation {
        Some(rotation) => keys.rerotate(&rotation.keys, &rotation.angles),
        None => keys,
    }
}

/// A run's queries at their far positions.
fn far_queries(queries: &Tensor<4>, run: &Run, far: &Far) -> Tensor<4> {
    let first = run.queries.start;
    let own = queries.clone().narrow(1, first, run.queries.len());
    ops::rotate(own, &far.query_rotation, false)
}
