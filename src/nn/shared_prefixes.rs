//! Prefixes that several sequences of a batch share, such as the prompt before two answers.

use std::sync::Arc;

use burn::tensor::Tensor;

use crate::ops;

/// In a causal model, sequences that start alike have the same activations up to where they differ. A
/// forward pass therefore holds one row for each token of a shared prefix, and only the token mixers
/// see that row in every sequence.
#[derive(Clone, Debug)]
pub(crate) struct SharedPrefixes {
    /// For each row of the pass, its token's first place in the batch.
    places: Arc<[usize]>,
    /// For each place in the batch, its row in the pass.
    rows: Arc<[usize]>,
}

impl SharedPrefixes {
    /// The common start of each pair of examples. The pairs stand end to end in the batch.
    #[cfg(feature = "text")]
    pub(crate) fn in_pairs<'a>(pairs: impl IntoIterator<Item = [&'a [u32]; 2]>) -> Self {
        let mut places = Vec::new();
        let mut rows = Vec::new();
        for [first, second] in pairs {
            let common = first.iter().zip(second).take_while(|(a, b)| a == b).count();
            let first_row = places.len();
            for (example, repeated) in [(first, 0), (second, common)] {
                rows.extend(first_row..first_row + repeated);
                for _ in repeated..example.len() {
                    places.push(rows.len());
                    rows.push(places.len() - 1);
                }
            }
        }
        Self {
            places: places.into(),
            rows: rows.into(),
        }
    }

    /// The places in the batch that have a row of their own.
    #[cfg(feature = "text")]
    pub(crate) fn places(&self) -> &[usize] {
        &self.places
    }

    /// From a row for each place in the batch to the rows of the pass.
    pub(super) fn share(&self, x: Tensor<2>) -> Tensor<2> {
        ops::gather_rows(x, &self.places)
    }

    /// The reverse of [`SharedPrefixes::share`].
    pub(super) fn expand(&self, x: Tensor<2>) -> Tensor<2> {
        ops::gather_rows(x, &self.rows)
    }
}

#[cfg(all(test, feature = "text"))]
mod tests {
    use super::*;

    #[test]
    fn only_a_pairs_common_start_shares_rows() {
        let pairs: [[&[u32]; 2]; 3] = [
            [&[1, 2, 3, 9], &[1, 2, 4, 9]],
            [&[1, 2], &[1]],
            [&[5], &[6]],
        ];
        let shared = SharedPrefixes::in_pairs(pairs);
        assert_eq!(*shared.rows, [0, 1, 2, 3, 0, 1, 4, 5, 6, 7, 6, 8, 9]);
        assert_eq!(*shared.places, [0, 1, 2, 3, 6, 7, 8, 9, 11, 12]);
    }
}
