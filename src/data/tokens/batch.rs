//! Packed sequences as the model takes them.

use std::ops::Range;

use super::corpus::{Corpus, Span};
use super::example::{TARGET, id};
use super::pack::PackedSequence;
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
    /// Where each example's inputs are, counted row after row.
    example_places: Vec<Range<usize>>,
    /// What chooses the dropout mask of each row of a run's own pass. Unless prefixes are shared
    /// between all examples, it is where the input is in its corpus.
    pub(crate) dropout_keys: Vec<u64>,
    /// The inputs that a run's own passes compute only once, and the layout of such a pass.
    shared: Option<(SharedPrefixes, TokenLayout)>,
    /// For each example of a preference, its summed log-probability under the starting model.
    pub(crate) starting_log_probs: Vec<f32>,
    /// Whether the model in training wrote the targets.
    pub(crate) is_sampled: bool,
    /// Under GRPO, each example's advantage, and each target's log-probability under any reference model.
    pub(crate) advantages: Vec<f32>,
    pub(crate) reference_log_probs: Vec<f32>,
    /// RoPE takes no example to be longer than this.
    seq_len: usize,
}

impl Batch {
    /// Each packed sequence becomes a row, and is padded to the longest.
    pub(crate) fn of<'a>(
        corpus: &Corpus,
        rows: impl IntoIterator<Item = &'a PackedSequence>,
    ) -> Self {
        let example = |&span: &Span| (span.start, corpus.tokens(span));
        let rows = rows
            .into_iter()
            .map(|row| row.iter().map(example).collect());
        Self::of_examples(&Vec::from_iter(rows), corpus.seq_len)
    }

    /// One row of answers that the model wrote, each after its prompt.
    pub(crate) fn of_samples<'a>(samples: impl Iterator<Item = [&'a [u32]; 2]>) -> Self {
        let marked = |[prompt, answer]: [&[u32]; 2]| {
            let targets = answer.iter().map(|token| token | TARGET);
            Vec::from_iter(prompt.iter().copied().chain(targets))
        };
        let examples = Vec::from_iter(samples.map(marked));
        let key = |tokens: &[u32]| crc32fast::hash(bytemuck::cast_slice(tokens)) as usize;
        let row = examples.iter().map(|tokens| (key(tokens), &tokens[..]));
        Self {
            is_sampled: true,
            ..Self::of_examples(&[row.collect()], usize::MAX)
        }
    }

    /// Each example is the first of its dropout keys, and its marked tokens.
    fn of_examples(rows: &[Vec<(usize, &[u32])>], seq_len: usize) -> Self {
        let used = |row: &Vec<(usize, &[u32])>| {
            row.iter()
                .map(|(_, tokens)| tokens.len() - 1)
                .sum::<usize>()
        };
        let width = rows.iter().map(used).max().unwrap_or(0);
        let count = rows.len();
        let mut inputs = vec![vec![0; width]; count];
        let mut targets = vec![vec![None; width]; count];
        let mut positions = vec![vec![0; width]; count];
        let mut lengths = vec![vec![0; width]; count];
        let mut starts = vec![Vec::new(); count];
        let mut dropout_keys = vec![0; count * width];
        let mut example_places = Vec::new();
        let mut example_targets = Vec::new();
        for (row, examples) in rows.iter().enumerate() {
            let mut column = 0;
            for &(key, example) in examples {
                let first = column;
                for (position, pair) in example.windows(2).enumerate() {
                    inputs[row][column] = id(pair[0]);
                    targets[row][column] = (pair[1] & TARGET != 0).then_some(id(pair[1]));
                    positions[row][column] = position;
                    lengths[row][column] = example.len().min(seq_len);
                    dropout_keys[row * width + column] = (key + position) as u64;
                    column += 1;
                }
                starts[row].push(column);
                example_places.push(row * width + first..row * width + column);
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
            example_places,
            dropout_keys,
            shared: None,
            starting_log_probs: Vec::new(),
            is_sampled: false,
            advantages: Vec::new(),
            reference_log_probs: Vec::new(),
            seq_len,
        }
    }

    /// The plan of a run's own forward pass, which computes each shared prefix once.
    pub(crate) fn plan(&self) -> Result<BatchPlan> {
        match &self.shared {
            Some((shared, layout)) => BatchPlan::sharing(shared, layout),
            None => BatchPlan::new(&self.layout, [self.inputs.len(), self.inputs[0].len()], 0),
        }
    }

    /// Has every prefix that examples share computed once, and no padding. A token's dropout mask then
    /// follows from the tokens up to it, so that sharing changes no result.
    pub(crate) fn sharing_prefixes(mut self) -> Self {
        let tokens = self.inputs.concat();
        for places in &self.example_places {
            let mut prefix = crc32fast::Hasher::new();
            for (position, place) in places.clone().enumerate() {
                prefix.update(&tokens[place].to_le_bytes());
                self.dropout_keys[place] =
                    (position as u64) << 32 | u64::from(prefix.clone().finalize());
            }
        }
        let shared = SharedPrefixes::find(&tokens, &self.example_places, usize::MAX);
        // Copying the keys and values costs about as much as one token in fifty does.
        if shared.places().len() * 50 > tokens.len() * 49 {
            return self;
        }
        self.with_shared(shared)
    }

    /// Has only the prompt of each pair of examples computed once.
    pub(crate) fn sharing_prompts(self) -> Self {
        let shared = SharedPrefixes::find(&self.inputs.concat(), &self.example_places, 2);
        self.with_shared(shared)
    }

    fn with_shared(mut self, shared: SharedPrefixes) -> Self {
        let examples = &self.example_places;
        let mut positions = Vec::new();
        let mut lengths = Vec::new();
        for &place in shared.places() {
            let example = &examples[examples.partition_point(|example| example.end <= place)];
            positions.push(place - example.start);
            lengths.push((example.len() + 1).min(self.seq_len));
        }
        let starts = examples.iter().flat_map(|own| [own.start, own.end]);
        let layout = TokenLayout::default()
            .with_positions(Positions::packed(vec![positions], vec![lengths]))
            .with_mask(AttentionMask::segments(vec![starts.collect()]));
        let computed = shared.places().iter();
        self.dropout_keys = computed.map(|&place| self.dropout_keys[place]).collect();
        self.shared = Some((shared, layout));
        self
    }
}
