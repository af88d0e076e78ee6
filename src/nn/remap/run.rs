//! Carrying out a [`Remap`]. The keys go in as the cache holds them, and come back as it should.

use burn::tensor::Tensor;

use super::plan::{Far, FarPart, Remap, Run};
use super::turned::KeyTurn;
use crate::kernels::fused::{cast, join};
use crate::ops::{self, Arithmetic, Keys, Partial};

impl Remap {
    /// [`ops::attend`] under the rule.
    pub(in crate::nn) fn attend(
        &self,
        queries: Tensor<4>,
        keys: Keys,
        arithmetic: Arithmetic,
    ) -> (Tensor<4>, Keys) {
        let mut keys = turn(keys, &self.restore);
        if self.runs.is_empty() {
            let out = ops::attend(queries, keys.clone(), self.near.clone(), arithmetic);
            return (out, keys);
        }
        let near = ops::attend_part(queries.clone(), keys.clone(), &self.near, arithmetic);
        let mut outs = Vec::new();
        for run in &self.runs {
            let near = near.narrow(run.queries.start, run.queries.len());
            let Some(far) = &run.far else {
                outs.push(near.out);
                continue;
            };
            keys = turn(keys, &far.key_turn);
            let queries = far_queries(&queries, run, far);
            let mut parts = vec![near];
            for part in &far.parts {
                parts.push(part.attend(queries.clone(), keys.clone(), arithmetic));
            }
            outs.push(ops::merge(parts));
        }
        (cast(join(outs, 1), queries.dtype()), keys)
    }

    /// [`ops::attention_scores`] under the rule.
    pub(in crate::nn) fn scores(
        &self,
        queries: Tensor<4>,
        keys: Keys,
        count: usize,
    ) -> (Tensor<4>, Keys) {
        let mut keys = turn(keys, &self.restore);
        let near = ops::attention_scores(queries.clone(), keys.clone(), count, &self.near);
        if self.runs.is_empty() {
            return (near, keys);
        }
        let mut all = Vec::new();
        for run in &self.runs {
            let mut scores = near.clone().narrow(2, run.queries.start, run.queries.len());
            if let Some(far) = &run.far {
                keys = turn(keys, &far.key_turn);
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
    fn attend(&self, queries: Tensor<4>, keys: Keys, arithmetic: Arithmetic) -> Partial {
        let queries = ops::scale(queries, self.sharpness);
        let mut partial = ops::attend_part(queries, keys, &self.visible, arithmetic);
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

fn turn(keys: Keys, turn: &Option<KeyTurn>) -> Keys {
    match turn {
        Some(turn) => keys.turn(&turn.keys, &turn.angles),
        None => keys,
    }
}

/// A run's queries at their far positions.
fn far_queries(queries: &Tensor<4>, run: &Run, far: &Far) -> Tensor<4> {
    let first = run.queries.start;
    let own = queries.clone().narrow(1, first, run.queries.len());
    ops::rotate(own, &far.query_turn, false)
}
