//! Packed sequences as the model takes them.

use super::corpus::{Corpus, Span};
use super::example::{TARGET, id};
use super::pack::{self, PackedSequence};
use crate::error::Result;
use crate::nn::{BatchPlan, SharedPrefixes, TokenLayout};
use crate::ops::AttentionMask;
use crate::rope::Positions;

/// Examples as [`Decoder::loss`](crate::Decoder::loss) and `token_log_probs` take them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Batch {
    /// The tokens, `[batch, seq]`, padded on the right.
    pub inputs: Vec<Vec<u32>>,
    /// The token that should follow each input, where that is to be learnt.
    pub targets: Vec<Vec<Option<u32>>>,
    /// Gives each example its own positions and segment, so it is computed as if it were alone.
    pub layout: TokenLayout,
    /// The inputs that are not padding.
    pub token_count: usize,
    /// The targets. Dividing the summed loss by this gives its mean.
    pub target_count: usize,
    /// The targets of each example, in order.
    pub(crate) example_targets: Vec<usize>,
    /// Where each input is in its corpus, row after row. Padding has 0, and a shared prefix counts once.
    pub(crate) places: Vec<u64>,
    /// The inputs that a run's own passes compute only once.
    pub(crate) shared_prefixes: Option<SharedPrefixes>,
    /// For each example of a preference, its summed log-probability under the starting model.
    pub(crate) starting_log_probs: Vec<f32>,
}

impl Batch {
    /// Each packed sequence becomes a row, and is padded to the longest.
    pub(crate) fn of<'a>(
        corpus: &Corpus,
        rows: impl IntoIterator<Item = &'a PackedSequence>,
    ) -> Self {
        let rows = Vec::from_iter(rows);
        let used = |row: &&PackedSequence| pack::inputs(row);
        let width = rows.iter().map(used).max().unwrap_or(0);
        let count = rows.len();
        let mut inputs = vec![vec![0; width]; count];
        let mut targets = vec![vec![None; width]; count];
        let mut positions = vec![vec![0; width]; count];
        let mut lengths = vec![vec![0; width]; count];
        let mut starts = vec![Vec::new(); count];
        let mut places = vec![0; count * width];
        let mut example_targets = Vec::new();
        for (row, &spans) in rows.iter().enumerate() {
            let mut column = 0;
            for &span in spans {
                let example = corpus.tokens(span);
                let first = column;
                for (position, pair) in example.windows(2).enumerate() {
                    inputs[row][column] = id(pair[0]);
                    targets[row][column] = (pair[1] & TARGET != 0).then_some(id(pair[1]));
                    positions[row][column] = position;
                    lengths[row][column] = example.len().min(corpus.seq_len);
                    places[row * width + column] = (span.start + position) as u64;
                    column += 1;
                }
                starts[row].push(column);
                example_targets.push(targets[row][first..column].iter().flatten().count());
            }
        }
        let layout = TokenLayout::default()
            .with_positions(Positions::packed(positions, lengths))
            .with_mask(AttentionMask::segments(starts));
        let token_count = rows.iter().map(used).sum();
        let target_count = targets.iter().flatten().flatten().count();
        Self {
            inputs,
            targets,
            layout,
            token_count,
            target_count,
            example_targets,
            places,
            shared_prefixes: None,
            starting_log_probs: Vec::new(),
        }
    }

    /// The plan of a run's own forward pass, which computes each shared prefix once.
    pub(crate) fn plan(&self) -> Result<BatchPlan> {
        let plan = BatchPlan::new(&self.layout, [self.inputs.len(), self.inputs[0].len()], 0)?;
        Ok(plan.with_shared_prefixes(self.shared_prefixes.clone()))
    }

    /// For a batch of one row, whose `examples` are a chosen and a rejected answer in turn.
    pub(crate) fn sharing_prompts(mut self, examples: &[Span]) -> Self {
        let mut rest = &self.inputs[0][..];
        let mut next_inputs = |example: Span| {
            let count = pack::inputs(&[example]);
            rest.split_off(..count)
                .expect("the row holds every example")
        };
        let pairs = examples.chunks(2);
        let shared_prefixes =
            SharedPrefixes::in_pairs(pairs.map(|pair| [pair[0], pair[1]].map(&mut next_inputs)));
        let computed = shared_prefixes.places().iter();
        self.places = computed.map(|&place| self.places[place]).collect();
        self.shared_prefixes = Some(shared_prefixes);
        self
    }
}
