//! KV sharing, as in Gemma 4: late layers have no keys and values, and attend to those of an earlier one.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::{AttentionPlan, MultiHeadAttention};
use crate::nn::plan::BatchPlan;
use crate::ops::{self, Keys};

/// How one group of sequences attends, and the keys and values of all its tokens so far.
pub(super) type GroupKeys = (Arc<AttentionPlan>, Keys);

/// What each [source](super::KvSharing::Source) layer has left in the current pass, by its window.
#[derive(Clone, Default)]
pub(crate) struct SharedKeys(Vec<(Option<usize>, Vec<GroupKeys>)>);

impl SharedKeys {
    pub(super) fn insert(&mut self, window: Option<usize>, groups: Vec<GroupKeys>) {
        self.0.retain(|(own, _)| *own != window);
        self.0.push((window, groups));
    }

    /// Changes the keys and the values, each as a matrix.
    #[cfg(feature = "text")]
    pub(in crate::nn) fn map(mut self, mut change: impl FnMut(Tensor<2>) -> Tensor<2>) -> Self {
        for (_, own) in self.0.iter_mut().flat_map(|(_, groups)| groups) {
            for tensor in [&mut own.keys, &mut own.values] {
                *tensor = change(tensor.clone().flatten(0, 2)).reshape(tensor.dims());
            }
        }
        self
    }
}

impl MultiHeadAttention {
    /// Attends from `queries`, which have a row for each token, to the keys of this layer's source.
    pub(super) fn attend_to_shared(
        &self,
        queries: Tensor<2>,
        plan: &BatchPlan,
        shared: &SharedKeys,
    ) -> Tensor<2> {
        let mut sources = shared.0.iter();
        let source = sources.find(|(window, _)| *window == self.config.window);
        let mut groups = source.expect("`prepare` has found it").1.iter();
        plan.map_groups([queries], &mut [], |[queries], group, _| {
            let (plan, keys) = groups.next().expect("it ran on the same groups");
            let mut queries = self.split_heads(queries, plan.shape, self.query_norm.as_ref());
            if let Some(angles) = &plan.angles {
                queries = ops::rotate(queries, angles, false);
            }
            let (mixed, _) = plan.attend(self.scale_queries(queries, plan), keys.clone(), self);
            mixed.reshape([group.row_count(), self.output.inputs()])
        })
    }
}
