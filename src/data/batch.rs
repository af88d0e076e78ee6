//! Rows of examples as the model takes them.

use super::example::{TARGET, id};
use crate::nn::TokenLayout;
use crate::ops::AttentionMask;
use crate::rope::Positions;

/// Each example has its own positions and segment, so it is computed as if it were alone.
pub(crate) struct Batch {
    pub(crate) inputs: Vec<Vec<u32>>,
    pub(crate) targets: Vec<Vec<Option<u32>>>,
    pub(crate) layout: TokenLayout,
    /// Inputs that are not padding.
    pub(crate) token_count: usize,
    pub(crate) target_count: usize,
}

impl Batch {
    /// `rows` holds the marked tokens of each example. Shorter rows are padded to the longest.
    pub(crate) fn new(rows: &[Vec<&[u32]>], seq_len: usize) -> Self {
        let used = |row: &Vec<&[u32]>| row.iter().map(|example| example.len() - 1).sum::<usize>();
        let width = rows.iter().map(used).max().unwrap_or(0);
        let count = rows.len();
        let mut inputs = vec![vec![0; width]; count];
        let mut targets = vec![vec![None; width]; count];
        let mut positions = vec![vec![0; width]; count];
        let mut lengths = vec![vec![0; width]; count];
        let mut starts = vec![Vec::new(); count];
        for (row, examples) in rows.iter().enumerate() {
            let mut column = 0;
            for example in examples {
                for (position, pair) in example.windows(2).enumerate() {
                    inputs[row][column] = id(pair[0]);
                    targets[row][column] = (pair[1] & TARGET != 0).then_some(id(pair[1]));
                    positions[row][column] = position;
                    lengths[row][column] = example.len().min(seq_len);
                    column += 1;
                }
                starts[row].push(column);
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
        }
    }
}
