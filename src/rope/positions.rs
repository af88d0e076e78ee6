//! Where each token of a batch stands.

/// The position of each token: counted from an offset, or given one by one.
///
/// Dynamic NTK and LongRoPE also need the length of the whole sequence. It is each row's last position plus one,
/// unless [`Positions::with_lengths`] says that more tokens will follow.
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

    /// How many distinct rows there are (1 or `batch`), and the position and length for each of their tokens.
    pub(super) fn resolve(&self, batch: usize, seq: usize) -> (usize, Vec<(usize, usize)>) {
        let position_rows = if let At::PerToken(rows) = &self.at {
            rows.len()
        } else {
            1
        };
        let length_rows = if let Lengths::PerRow(rows) = &self.lengths {
            rows.len()
        } else {
            1
        };
        for rows in [position_rows, length_rows] {
            assert!(
                rows == 1 || rows == batch,
                "positions or lengths are given for {rows} rows of a batch of {batch}"
            );
        }
        let rows = position_rows.max(length_rows);
        let mut tokens = Vec::with_capacity(rows * seq);
        for row in 0..rows {
            let positions = match &self.at {
                At::Offset(first) => (*first..first + seq).collect(),
                At::PerToken(rows) => rows[row % position_rows].clone(),
            };
            assert_eq!(positions.len(), seq, "each token needs one position");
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
