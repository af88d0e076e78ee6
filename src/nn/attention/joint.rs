//! Decoding all the requests of an engine at once. On a GPU, a few launches for each request would take
//! longer than their work.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::{AttentionPlan, MultiHeadAttention};
use crate::nn::mixer::LayerState;
use crate::nn::plan::BatchPlan;
use crate::ops::{self, Angles, DECODED_TOKENS, ScoreTerms, Visible};

impl MultiHeadAttention {
    /// One plan for all the groups of a pass, if each decodes one sequence and the device has the kernel.
    pub(super) fn joint_plan(
        &self,
        plan: &BatchPlan,
        states: &[&mut LayerState],
    ) -> Option<Arc<AttentionPlan>> {
        if states.len() < 2 || self.config.kv_sharing.is_some() {
            return None;
        }
        let device = self.device();
        ops::joint_attention(&device).filter(|_| !device.is_autodiff())?;
        let groups = plan.groups.iter().zip(states);
        let parts = Vec::from_iter(
            groups.map(|(group, state)| group.attention_plan(self, Some(&state.kv))),
        );
        parts[0]
            .joint
            .get_or_init(|| join(&parts).map(Arc::new))
            .clone()
    }

    /// [`MultiHeadAttention::attend`] for all groups, under their [joint plan](Self::joint_plan).
    pub(super) fn attend_jointly(
        &self,
        qkv: [Tensor<2>; 3],
        joint: &AttentionPlan,
        plan: &BatchPlan,
        states: &mut [&mut LayerState],
    ) -> Tensor<2> {
        let inputs = self.rotate(qkv, joint);
        let keys = &inputs[1];
        let ([_, tokens, heads, dim], device) = (keys.dims(), keys.device());
        let mut rooms = Vec::new();
        for (group, state) in plan.groups.iter().zip(states.iter_mut()) {
            let dtype =
                state
                    .kv
                    .settle_type(keys, self.cache_dtype, self.compute_dtype().for_floats());
            rooms.push(
                state
                    .kv
                    .lend_room([1, group.seq, heads, dim], dtype, &device),
            );
        }
        let kernel = ops::joint_attention(&device).expect("the plan is for such a device");
        let visible = joint.plain_mask().expect("so were its parts");
        let (mixed, caches) = kernel.append_and_attend(inputs, rooms, visible);
        for (state, stored) in states.iter_mut().zip(caches) {
            state.kv.take_back(stored);
        }
        mixed.reshape([tokens, self.output.inputs()])
    }
}

/// One row of the queries of all `parts`. Each query's range is of the keys in its own cache.
fn join(parts: &[Arc<AttentionPlan>]) -> Option<AttentionPlan> {
    let mut ranges = Vec::new();
    for part in parts {
        if !matches!(part.shape, [1, ..=DECODED_TOKENS]) || part.query_factors.is_some() {
            return None;
        }
        ranges.extend_from_slice(part.plain_mask()?.ranges());
    }
    let tokens = ranges.len();
    let mut joint = AttentionPlan::cross(
        [1, tokens, 0],
        Visible::new(ranges, tokens),
        &ScoreTerms::default(),
    );
    let angles: Option<Vec<&Angles>> = parts.iter().map(|part| part.angles.as_ref()).collect();
    joint.angles = angles.map(|angles| Angles::joined(&angles));
    Some(joint)
}
