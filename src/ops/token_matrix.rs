//! An embedding or a head, of which an adapter may change a few rows.

use burn::tensor::{IndexingUpdateOp, Tensor};

use super::elementwise::soft_cap;
use super::embed::embed;
use super::host::indices;
use super::project::project;
use super::weight::Weight;

/// A `[vocab, width]` matrix.
pub(crate) struct TokenMatrix<'a> {
    pub(crate) weight: &'a Weight,
    pub(crate) changes: Option<RowChanges>,
    /// A head's logits become `cap * tanh(logit / cap)`.
    pub(crate) cap: Option<f32>,
}

/// Row `i` of `deltas` is added to row `ids[i]`. No id comes twice.
pub(crate) struct RowChanges {
    pub(crate) ids: Vec<u32>,
    pub(crate) deltas: Tensor<2>,
}

impl TokenMatrix<'_> {
    /// The rows of `ids`.
    pub(crate) fn embed(&self, ids: &[u32]) -> Tensor<2> {
        self.with_changes(embed(self.weight, ids), ids)
    }

    /// `rows`, which are the weight's rows of `ids`, with their changes.
    pub(super) fn with_changes(&self, rows: Tensor<2>, ids: &[u32]) -> Tensor<2> {
        match &self.changes {
            Some(changes) => changes.add_to(rows, ids.iter().copied()),
            None => rows,
        }
    }

    /// `[tokens, width]` to `[tokens, vocab]`.
    pub(crate) fn project(&self, x: Tensor<2>) -> Tensor<2> {
        soft_cap(self.project_uncapped(x), self.cap)
    }

    fn project_uncapped(&self, x: Tensor<2>) -> Tensor<2> {
        let Some(RowChanges { ids, deltas }) = &self.changes else {
            return project(x, self.weight, None, &[]);
        };
        let columns = indices(ids.iter().map(|&id| id as usize), &x.device());
        let extra = x.clone().matmul(deltas.clone().transpose());
        project(x, self.weight, None, &[]).select_assign(1, columns, extra, IndexingUpdateOp::Add)
    }

    /// The matrix as tensors, for the reference implementations.
    pub(super) fn shards(&self) -> Vec<Tensor<2>> {
        let mut shards = Vec::new();
        let mut first = 0;
        for shard in self.weight.shards() {
            let ids = first..first + shard.dims()[0] as u32;
            first = ids.end;
            shards.push(match &self.changes {
                Some(changes) => changes.add_to(shard, ids),
                None => shard,
            });
        }
        shards
    }
}

impl RowChanges {
    /// Adds its change to each of `rows`, whose tokens are `ids`.
    fn add_to(&self, rows: Tensor<2>, ids: impl Iterator<Item = u32>) -> Tensor<2> {
        let mut places = Vec::new();
        let mut sources = Vec::new();
        for (place, id) in ids.enumerate() {
            if let Some(source) = self.ids.iter().position(|&changed| changed == id) {
                places.push(place);
                sources.push(source);
            }
        }
        if places.is_empty() {
            return rows;
        }
        let device = rows.device();
        let deltas = self.deltas.clone().select(0, indices(sources, &device));
        rows.select_assign(0, indices(places, &device), deltas, IndexingUpdateOp::Add)
    }
}
