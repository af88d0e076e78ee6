//! Prefixes that several sequences of a batch share, such as a system prompt, or the prompt before two
//! answers.

use std::sync::Arc;
#[cfg(feature = "text")]
use std::{collections::HashMap, ops::Range};

use burn::tensor::Tensor;

use crate::ops::{self, Keys, Visible};

/// In a causal model, sequences that start alike have the same activations up to where they differ. A
/// forward pass therefore holds one row for each token of a shared prefix. Attention copies that row's
/// key and value into every sequence.
///
/// A *place* is a token's index in the batch, counted row after row.
#[derive(Clone, Debug)]
pub(crate) struct SharedPrefixes {
    /// For each row of the pass, its token's first place.
    places: Arc<[usize]>,
    /// For each place, its row in the pass.
    rows: Arc<[usize]>,
}

impl SharedPrefixes {
    /// The prefixes of `sequences`, which are ranges of `tokens` in rising order. They are compared within
    /// each run of `together` sequences. Any other place is padding, and is given the first row.
    #[cfg(feature = "text")]
    pub(crate) fn find(tokens: &[u32], sequences: &[Range<usize>], together: usize) -> Self {
        let mut places = Vec::new();
        let mut rows = vec![0; tokens.len()];
        for sequences in sequences.chunks(together) {
            // A trie, from a row and the token after it to that token's row.
            let mut next_rows = HashMap::new();
            for sequence in sequences {
                let mut last = None;
                for place in sequence.clone() {
                    rows[place] = *next_rows.entry((last, tokens[place])).or_insert_with(|| {
                        places.push(place);
                        places.len() - 1
                    });
                    last = Some(rows[place]);
                }
            }
        }
        Self {
            places: places.into(),
            rows: rows.into(),
        }
    }

    /// The places that have a row of their own.
    pub(crate) fn places(&self) -> &[usize] {
        &self.places
    }

    #[cfg(feature = "text")]
    pub(super) fn place_count(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn row_of(&self, place: usize) -> usize {
        self.rows[place]
    }

    /// From a row for each place to the rows of the pass.
    pub(super) fn share(&self, x: Tensor<2>) -> Tensor<2> {
        ops::gather_rows(x, &self.places)
    }

    /// The reverse of [`SharedPrefixes::share`].
    pub(super) fn expand(&self, x: Tensor<2>) -> Tensor<2> {
        ops::gather_rows(x, &self.rows)
    }

    /// [`SharedPrefixes::share`] for `[1, places, heads, dim]`.
    pub(super) fn share_heads(&self, x: Tensor<4>) -> Tensor<4> {
        gather_heads(x, &self.places)
    }

    /// [`SharedPrefixes::expand`] for `[1, rows, heads, dim]`.
    pub(super) fn expand_heads(&self, x: Tensor<4>) -> Tensor<4> {
        gather_heads(x, &self.rows)
    }

    pub(super) fn expand_keys(&self, keys: Keys) -> Keys {
        Keys {
            keys: self.expand_heads(keys.keys),
            values: self.expand_heads(keys.values),
            layout: keys.layout,
        }
    }

    /// From the keys that each place sees to those that each row of the pass sees.
    pub(super) fn share_queries(&self, visible: &Visible) -> Visible {
        let seen = |&place: &usize| visible.ranges()[place].clone();
        Visible::new(self.places.iter().map(seen).collect(), self.places.len())
    }
}

fn gather_heads(x: Tensor<4>, rows: &Arc<[usize]>) -> Tensor<4> {
    let [_, count, heads, dim] = x.dims();
    ops::gather_rows(x.reshape([count, heads * dim]), rows).reshape([1, rows.len(), heads, dim])
}

#[cfg(all(test, feature = "text"))]
mod tests {
    use super::*;

    const TOKENS: [u32; 14] = [1, 2, 3, 9, 1, 2, 4, 9, 0, 1, 2, 4, 1, 6];
    const SEQUENCES: [Range<usize>; 4] = [0..4, 4..8, 9..12, 12..14];

    #[test]
    fn a_token_has_one_row_for_each_prefix_that_it_ends() {
        let shared = SharedPrefixes::find(&TOKENS, &SEQUENCES, 4);
        assert_eq!(*shared.rows, [0, 1, 2, 3, 0, 1, 4, 5, 0, 0, 1, 4, 0, 6]);
        assert_eq!(*shared.places, [0, 1, 2, 3, 6, 7, 13]);
    }

    #[test]
    fn pairs_share_nothing_with_each_other() {
        let shared = SharedPrefixes::find(&TOKENS, &SEQUENCES, 2);
        assert_eq!(*shared.rows, [0, 1, 2, 3, 0, 1, 4, 5, 0, 6, 7, 8, 6, 9]);
    }
}
