//! Where each token of a batch stands.

use crate::error::{Result, ensure};

/// The position of each token: counted from an offset, or given one by one.
///
/// Dynamic NTK and LongRoPE also need the length of the whole sequence. It is each row's last
/// position plus one, unless [`Positions::with_lengths`] says that more tokens will follow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Positions {
    at: At,
    lengths: Lengths,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum At {
    Offset(usize),
    PerToken(Vec<Vec<usize>>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Lengths {
    Inferred,
    PerRow(Vec<usize>),
    PerToken(Vec<Vec<usize>>),
}

impl Positions {
    /// Every row counts up from `first`.
    pub fn offset(first: usize) -> Self {
        Self {
            at: At::Offset(first),
            lengths: Lengths::Inferred,
        }
    }

    /// One position per token: a list for each row of the batch, or one list for all rows.
    pub fn per_token(rows: Vec<Vec<usize>>) -> Self {
        Self {
            at: At::PerToken(rows),
            lengths: Lengths::Inferred,
        }
    }

    /// The total length of each row, or one length for all rows.
    pub fn with_lengths(self, lengths: Vec<usize>) -> Self {
        Self {
            lengths: Lengths::PerRow(lengths),
            ..self
        }
    }

    /// For rows of packed examples, where each token carries the length of its own example.
    pub(crate) fn packed(positions: Vec<Vec<usize>>, lengths: Vec<Vec<usize>>) -> Self {
        Self {
            at: At::PerToken(positions),
            lengths: Lengths::PerToken(lengths),
        }
    }

    /// For how many rows the positions are given, and the lengths.
    fn row_counts(&self) -> [usize; 2] {
        let positions = match &self.at {
            At::Offset(_) => 1,
            At::PerToken(rows) => rows.len(),
        };
        let lengths = match &self.lengths {
            Lengths::Inferred => 1,
            Lengths::PerRow(rows) => rows.len(),
            Lengths::PerToken(rows) => rows.len(),
        };
        [positions, lengths]
    }

    /// Refuses positions for another shape than `[batch, seq]`.
    pub(crate) fn check(&self, batch: usize, seq: usize) -> Result<()> {
        for rows in self.row_counts() {
            ensure!(
                rows == 1 || rows == batch,
                "positions or lengths are given for {rows} rows of a batch of {batch}"
            );
        }
        let last = match &self.at {
            At::Offset(first) => first.saturating_add(seq),
            At::PerToken(rows) => {
                for row in rows {
                    ensure!(
                        row.len() == seq,
                        "each token needs one position, but a row of {seq} tokens has {}",
                        row.len()
                    );
                }
                rows.iter().flatten().copied().max().unwrap_or(0)
            }
        };
        ensure!(last < usize::MAX, "a position must be below {}", usize::MAX);
        Ok(())
    }

    /// How many distinct rows there are (1 or `batch`), and the position and length for each of
    /// their tokens.
    pub(super) fn resolve(&self, batch: usize, seq: usize) -> (usize, Vec<(usize, usize)>) {
        if let Err(error) = self.check(batch, seq) {
            panic!("{error}");
        }
        let [position_rows, length_rows] = self.row_counts();
        let rows = position_rows.max(length_rows);
        let mut tokens = Vec::with_capacity(rows * seq);
        for row in 0..rows {
            let positions = match &self.at {
                At::Offset(first) => (*first..first + seq).collect(),
                At::PerToken(rows) => rows[row % position_rows].clone(),
            };

            let inferred = positions.iter().max().map_or(0, |last| last + 1);
            tokens.extend(positions.into_iter().enumerate().map(
                |(i, position)| match &self.lengths {
                    Lengths::Inferred => (position, inferred),
                    Lengths::PerRow(lengths) => (position, lengths[row % length_rows]),
                    Lengths::PerToken(lengths) => (position, lengths[row][i]),
                },
            ));
        }
        (rows, tokens)
    }
}

impl From<usize> for Positions {
    fn from(first: usize) -> Self {
        Self::offset(first)
    }
}
