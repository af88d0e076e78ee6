//! The plan of one forward pass: which rows belong to which sequence, and where the sequences stand.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::attention::AttentionPlan;
use super::layout::TokenLayout;
use super::mixer::{LayerState, RecurrentState};
use super::shared_prefixes::SharedPrefixes;
use crate::error::{Result, ensure};
use crate::ops::{self, AttentionMask, Reach, ScoreTerms, Visible};
use crate::rope::Positions;

/// The layout of one forward pass. It is built and checked once, and every layer reads it.
///
/// Inside a pass, the tokens of all sequences are the rows of one `[tokens, width]` tensor. The
/// sequences may be the rows of a padded batch, records packed end to end, or requests of different
/// lengths in an engine. A [`TokenMixer`](super::TokenMixer) need not know which: [`BatchPlan::scan`]
/// hands it one sequence at a time.
pub struct BatchPlan {
    pub(super) groups: Vec<SequenceGroup>,
    /// The rows that start a sequence, in rising order. Many models give such a token huge activations,
    /// so int8 matmuls leave it in f32.
    pub(super) first_tokens: Vec<usize>,
    /// The rows that the last block must finish, in rising order, if not all.
    output_rows: Option<Vec<usize>>,
    /// The windows of the layers that have been prepared and will share their keys.
    pub(super) shared_windows: Vec<Option<usize>>,
}

/// A `[batch, seq]` block of tokens with one cache: a caller's batch, or one request of an engine.
pub(crate) struct SequenceGroup {
    pub(super) batch: usize,
    pub(super) seq: usize,
    /// How many earlier tokens of each row the cache holds.
    pub(super) cached: usize,
    /// Of the rows of the pass.
    pub(super) positions: Positions,
    mask: AttentionMask,
    /// A group that has these is the only one of its pass, and has one row and no cache.
    pub(super) shared_prefixes: Option<SharedPrefixes>,
    pub(super) terms: ScoreTerms,
    /// One for each kind of attention layer in the model.
    pub(super) attention_plans: Vec<Arc<AttentionPlan>>,
}

impl SequenceGroup {
    /// Checks `layout` against a batch that follows `cached` tokens.
    pub(crate) fn new(
        layout: &TokenLayout,
        [batch, seq]: [usize; 2],
        cached: usize,
    ) -> Result<Self> {
        let positions = layout.positions.clone();
        let positions = positions.unwrap_or(Positions::offset(cached));
        positions.check(batch, seq)?;
        layout.mask.check(batch)?;
        Ok(Self {
            batch,
            seq,
            cached,
            positions,
            mask: layout.mask.clone(),
            shared_prefixes: None,
            terms: layout.terms.clone(),
            attention_plans: Vec::new(),
        })
    }

    /// `[batch, seq]` of the group's rows in the pass, where a shared prefix occurs once.
    pub(super) fn computed_shape(&self) -> [usize; 2] {
        match &self.shared_prefixes {
            Some(shared) => [1, shared.places().len()],
            None => [self.batch, self.seq],
        }
    }

    pub(super) fn row_count(&self) -> usize {
        self.computed_shape().iter().product()
    }

    /// The keys that each query sees, in a layer that looks as far as `reach`.
    pub(super) fn visible(&self, reach: Reach) -> Visible {
        let keys = self.cached + self.seq;
        self.mask.visible(reach, self.batch, self.seq, keys)
    }

    /// The new tokens, cut wherever a row or one of its packed sequences starts.
    fn segments(&self) -> Vec<Segment> {
        let visible = self.visible(Reach {
            causal: true,
            window: None,
        });
        let mut segments = Vec::new();
        for (row, seen) in visible.rows().enumerate() {
            for tokens in seen.chunk_by(|a, b| a.start == b.start) {
                segments.push(Segment {
                    row,
                    len: tokens.len(),
                    continues_cache: tokens[0].start < self.cached,
                });
            }
        }
        segments
    }
}

/// The new tokens of one sequence.
struct Segment {
    row: usize,
    len: usize,
    continues_cache: bool,
}

impl BatchPlan {
    /// A plan for one `[batch, seq]` batch that follows `cached` tokens.
    pub(crate) fn new(layout: &TokenLayout, shape: [usize; 2], cached: usize) -> Result<Self> {
        let group = SequenceGroup::new(layout, shape, cached)?;
        Ok(Self::of_groups(vec![group]))
    }

    /// A plan for a variable-length batch. Its rows are those of each group in turn.
    pub(crate) fn of_groups(groups: Vec<SequenceGroup>) -> Self {
        let mut first_tokens = Vec::new();
        let mut first_row = 0;
        for group in &groups {
            let shared = group.shared_prefixes.as_ref();
            let mut place = 0;
            for segment in group.segments() {
                if !segment.continues_cache {
                    first_tokens.push(first_row + shared.map_or(place, |own| own.row_of(place)));
                }
                place += segment.len;
            }
            first_row += group.row_count();
        }
        first_tokens.sort_unstable();
        first_tokens.dedup();
        Self {
            groups,
            first_tokens,
            output_rows: None,
            shared_windows: Vec::new(),
        }
    }

    /// A plan for one row of tokens that computes each shared prefix once. The positions of `layout`
    /// are only those of [`SharedPrefixes::places`].
    #[cfg(feature = "text")]
    pub(crate) fn sharing(shared: &SharedPrefixes, layout: &TokenLayout) -> Result<Self> {
        let group = SequenceGroup {
            seq: shared.place_count(),
            shared_prefixes: Some(shared.clone()),
            ..SequenceGroup::new(layout, [1, shared.places().len()], 0)?
        };
        Ok(Self::of_groups(vec![group]))
    }

    /// Asks only for these rows of the last block's output, given in rising order.
    pub(crate) fn with_output_rows(self, rows: Vec<usize>) -> Self {
        Self {
            output_rows: Some(rows),
            ..self
        }
    }

    pub(crate) fn output_rows(&self) -> Option<&[usize]> {
        self.output_rows.as_deref()
    }

    /// Runs a recurrence over each sequence by itself, and returns the outputs in the order of the
    /// input's rows.
    ///
    /// Each of `inputs` has a row for every token of the pass. `run` is called once for each sequence.
    /// It gets that sequence's rows of the inputs, in the order of time, and must return one row for
    /// each. It also gets the sequence's state, which is empty at the start of a sequence, and
    /// otherwise is what `run` left there after the sequence's earlier tokens. No state ever passes
    /// from one sequence to another.
    ///
    /// A mixer may scan several times, as for a convolution and then a recurrence. Each scan has its own
    /// state, so make the same scans in the same order in every pass.
    pub fn scan<const N: usize>(
        &self,
        inputs: [Tensor<2>; N],
        states: &mut [&mut LayerState],
        mut run: impl FnMut([Tensor<2>; N], &mut RecurrentState) -> Tensor<2>,
    ) -> Tensor<2> {
        self.map_groups(inputs, states, |inputs, group, layer_state| {
            let mut uncached = LayerState::default();
            let mut row_states = layer_state.unwrap_or(&mut uncached).next_scan(group.batch);

            let segments = group.segments();
            let lengths = Vec::from_iter(segments.iter().map(|segment| segment.len));
            let inputs = inputs.map(|rows| self.expand_prefixes(rows));
            let mut outputs = Vec::new();
            for (segment, inputs) in segments.iter().zip(split_each(inputs, &lengths)) {
                let state = &mut *row_states[segment.row];
                if !segment.continues_cache {
                    state.clear();
                }
                let output = run(inputs, state);
                let rows = output.dims()[0];
                assert_eq!(rows, segment.len, "a scan must return a row for each token");
                outputs.push(output);
            }
            self.share_prefixes(ops::join_rows(outputs))
        })
    }

    /// Calls `run` with each group's rows of `inputs` and its state, and joins the results.
    pub(super) fn map_groups<const N: usize>(
        &self,
        inputs: [Tensor<2>; N],
        states: &mut [&mut LayerState],
        mut run: impl FnMut([Tensor<2>; N], &SequenceGroup, Option<&mut LayerState>) -> Tensor<2>,
    ) -> Tensor<2> {
        let counts = Vec::from_iter(self.groups.iter().map(SequenceGroup::row_count));
        let inputs = split_each(inputs, &counts);
        let mut states = states.iter_mut();
        let mut outputs = Vec::new();
        for (group, inputs) in self.groups.iter().zip(inputs) {
            outputs.push(run(inputs, group, states.next().map(|state| &mut **state)));
        }
        ops::join_rows(outputs)
    }

    /// Goes from a row for every token to the rows of the pass, in which a shared prefix occurs once.
    pub(crate) fn share_prefixes(&self, x: Tensor<2>) -> Tensor<2> {
        match &self.groups[0].shared_prefixes {
            Some(shared) => shared.share(x),
            None => x,
        }
    }

    /// [`BatchPlan::share_prefixes`] for the tokens' ids.
    pub(crate) fn share_ids(&self, ids: Vec<u32>) -> Vec<u32> {
        match &self.groups[0].shared_prefixes {
            Some(shared) => shared.places().iter().map(|&place| ids[place]).collect(),
            None => ids,
        }
    }

    /// The reverse of [`BatchPlan::share_prefixes`].
    pub(crate) fn expand_prefixes(&self, x: Tensor<2>) -> Tensor<2> {
        match &self.groups[0].shared_prefixes {
            Some(shared) => shared.expand(x),
            None => x,
        }
    }

    /// Refuses a layout that only attention could honour.
    pub(super) fn check_no_blocked_keys(&self) -> Result<()> {
        ensure!(
            self.groups
                .iter()
                .all(|group| group.terms.blocked.is_none()),
            "only attention can hide the keys in a layout's `blocked`, and this model has another token mixer; \
             describe padding and packed sequences with an `AttentionMask`"
        );
        Ok(())
    }
}

impl std::fmt::Debug for BatchPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let shapes = self.groups.iter().map(|group| [group.batch, group.seq]);
        write!(f, "BatchPlan {:?}", Vec::from_iter(shapes))
    }
}

/// Cuts all of `inputs` alike into consecutive runs of `counts` rows.
fn split_each<const N: usize>(inputs: [Tensor<2>; N], counts: &[usize]) -> Vec<[Tensor<2>; N]> {
    let mut runs = inputs.map(|all| ops::split_rows(all, counts).into_iter());
    let next = |runs: &mut std::vec::IntoIter<_>| runs.next().expect("each count has a run");
    Vec::from_iter(counts.iter().map(|_| runs.each_mut().map(next)))
}
