//! The keys that each query sees, on the host and on the device.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use burn::tensor::{Bool, Device, Int, Tensor, TensorData};

/// The most queries of a row in one block. A causal mask wastes about half a block on each query.
pub(crate) const BLOCK_LEN: usize = 256;

/// One run of keys for each query of a pass. Layers share clones, so it is uploaded once.
#[derive(Clone)]
pub(crate) struct Visible(Arc<Runs>);

struct Runs {
    /// `[batch, seq]`.
    ranges: Vec<Range<usize>>,
    seq: usize,
    bounds: OnceLock<Tensor<3, Int>>,
    key_numbers: OnceLock<Tensor<1, Int>>,
}

impl Visible {
    /// `ranges` is `[batch, seq]`.
    pub(crate) fn new(ranges: Vec<Range<usize>>, seq: usize) -> Self {
        Self(Arc::new(Runs {
            ranges,
            seq,
            bounds: OnceLock::new(),
            key_numbers: OnceLock::new(),
        }))
    }

    pub(crate) fn ranges(&self) -> &[Range<usize>] {
        &self.0.ranges
    }

    /// The ranges of each row.
    pub(crate) fn rows(&self) -> impl Iterator<Item = &[Range<usize>]> {
        self.ranges().chunks(self.0.seq)
    }

    /// Each query's first key and the one after its last, `[batch, seq, 2]`.
    pub(crate) fn bounds(&self, device: &Device) -> Tensor<3, Int> {
        let upload = || {
            let mut bounds = Vec::new();
            for range in self.ranges() {
                bounds.extend([range.start as i32, range.end as i32]);
            }
            let shape = [self.ranges().len() / self.0.seq, self.0.seq, 2];
            let device = device.clone().without_autodiff();
            Tensor::from_data(TensorData::new(bounds, shape), &device)
        };
        self.0.bounds.get_or_init(upload).clone()
    }

    /// Whether every row is one whole sequence, in which a token sees itself and those before it.
    #[cfg(feature = "tch")]
    pub(crate) fn is_causal(&self) -> bool {
        let mut ranges = self.ranges().iter().enumerate();
        ranges.all(|(index, range)| *range == (0..index % self.0.seq + 1))
    }

    /// All queries, over the keys that any of them sees.
    pub(crate) fn whole(&self) -> QueryBlock {
        self.block(0..self.0.seq)
    }

    /// The queries, `len` of each row at a time.
    pub(crate) fn blocks(&self, len: usize) -> Vec<QueryBlock> {
        let seq = self.0.seq;
        let starts = (0..seq).step_by(len);
        Vec::from_iter(starts.map(|first| self.block(first..seq.min(first + len))))
    }

    fn block(&self, queries: Range<usize>) -> QueryBlock {
        let mut keys = self.ranges()[queries.start].clone();
        for seen in self.ranges_of(&queries) {
            keys = keys.start.min(seen.start)..keys.end.max(seen.end);
        }
        QueryBlock {
            visible: self.clone(),
            queries,
            keys,
        }
    }

    fn ranges_of(&self, queries: &Range<usize>) -> impl Iterator<Item = &Range<usize>> {
        self.rows().flat_map(|row| &row[queries.clone()])
    }

    /// The numbers of `keys`.
    fn key_numbers(&self, keys: &Range<usize>, device: &Device) -> Tensor<1, Int> {
        let upload = || {
            let count = self.whole().keys.end.max(keys.end);
            Tensor::arange(0..count as i64, &device.clone().without_autodiff())
        };
        let all = self.0.key_numbers.get_or_init(upload);
        all.clone().narrow(0, keys.start, keys.len())
    }
}

/// The same few queries of every row, and a run of keys that holds all that they see.
///
/// Its tensors are *folded*: the `group` query heads that share a key head lie in the query axis,
/// token by token, so that no key is repeated. Scores are `[batch, key_heads, queries * group,
/// keys]`.
#[derive(Clone)]
pub(crate) struct QueryBlock {
    pub(crate) visible: Visible,
    pub(crate) queries: Range<usize>,
    pub(crate) keys: Range<usize>,
}

impl QueryBlock {
    /// The block's part of folded queries, or of their result.
    pub(crate) fn query_rows(&self, folded: &Tensor<4>, group: usize) -> Tensor<4> {
        let first = self.queries.start * group;
        folded.clone().narrow(2, first, self.queries.len() * group)
    }

    /// The block's part of `[batch, key_heads, keys, dim]`.
    pub(crate) fn key_rows(&self, all: &Tensor<4>) -> Tensor<4> {
        all.clone().narrow(2, self.keys.start, self.keys.len())
    }

    /// The block over its first keys and over its last, where only some queries see a key.
    #[cfg(feature = "tch")]
    pub(crate) fn edges(&self) -> Vec<Self> {
        let mut common = self.keys.clone();
        for seen in self.visible.ranges_of(&self.queries) {
            common = common.start.max(seen.start)..common.end.min(seen.end);
        }
        let first = self.keys.start..common.start;
        let last = common.end.max(common.start)..self.keys.end;
        let edges = [first, last].into_iter().filter(|keys| !keys.is_empty());
        Vec::from_iter(edges.map(|keys| Self {
            keys,
            ..self.clone()
        }))
    }

    /// True where a query must not see a key, `[batch, 1, queries * group, keys]`. `None` if every
    /// query sees them all.
    pub(crate) fn blocked(&self, group: usize, device: &Device) -> Option<Tensor<4, Bool>> {
        let Self {
            visible,
            queries,
            keys,
        } = self;
        if visible.ranges_of(queries).all(|seen| seen == keys) {
            return None;
        }
        let bounds = visible.bounds(device);
        let bounds = bounds.narrow(1, queries.start, queries.len());
        let batch = bounds.dims()[0];
        let shape = [batch, queries.len(), group, keys.len()];
        let [start, end] = [0, 1].map(|side| {
            let bound = bounds.clone().narrow(2, side, 1);
            bound.unsqueeze_dim::<4>(3).expand(shape)
        });
        let key = visible.key_numbers(keys, device);
        let key = key.unsqueeze::<4>().expand(shape);
        let outside = key.clone().lower(start).bool_or(key.greater_equal(end));
        Some(outside.reshape([batch, 1, queries.len() * group, keys.len()]))
    }
}

/// `[batch, seq, heads, dim]` to `[batch, key_heads, seq * group, dim]`.
pub(crate) fn fold(queries: Tensor<4>, key_heads: usize) -> Tensor<4> {
    let [batch, seq, heads, dim] = queries.dims();
    let group = heads / key_heads;
    let grouped = queries.reshape([batch, seq, key_heads, group * dim]);
    let by_head = grouped.swap_dims(1, 2);
    by_head.reshape([batch, key_heads, seq * group, dim])
}

/// The reverse of [`fold`].
pub(crate) fn unfold(folded: Tensor<4>, seq: usize) -> Tensor<4> {
    let [batch, key_heads, rows, dim] = folded.dims();
    let group = rows / seq;
    let by_head = folded.reshape([batch, key_heads, seq, group * dim]);
    let grouped = by_head.swap_dims(1, 2);
    grouped.reshape([batch, seq, key_heads * group, dim])
}
