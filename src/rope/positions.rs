//! Where each token of a batch stands.

use crate::error::{Result, ensure};

/// The position of each token: counted from an offset, or given one by one, on one axis or several.
///
/// Dynamic NTK and LongRoPE also need the length of the whole sequence. It is each row's last
/// position plus one, unless [`Positions::with_lengths`] says that more tokens will follow.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Positions {
    /// One for each axis.
    axes: Vec<At>,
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
    #[cfg(feature = "text")]
    PerToken(Vec<Vec<usize>>),
}

impl Positions {
    /// Every row counts up from `first`.
    pub fn offset(first: usize) -> Self {
        Self {
            axes: vec![At::Offset(first)],
            lengths: Lengths::Inferred,
        }
    }

    /// One position per token: a list for each row of the batch, or one list for all rows.
    pub fn per_token(rows: Vec<Vec<usize>>) -> Self {
        Self {
            axes: vec![At::PerToken(rows)],
            lengths: Lengths::Inferred,
        }
    }

    /// Positions on several axes, for RoPE with a [`MultiAxis`](crate::MultiAxis). Each of `axes` gives the
    /// tokens' positions along one axis. Set any [lengths](Positions::with_lengths) on the result.
    pub fn per_axis(axes: impl IntoIterator<Item = Positions>) -> Self {
        Self {
            axes: axes.into_iter().flat_map(|own| own.axes).collect(),
            lengths: Lengths::Inferred,
        }
    }

    /// The positions of a grid's cells in row-major order, such as the patches of an image of
    /// `[rows, columns]`, or of a video of `[frames, rows, columns]`.
    pub fn grid(shape: &[usize]) -> Self {
        let cells: usize = shape.iter().product();
        Self::per_axis((0..shape.len()).map(|axis| {
            let stride: usize = shape[axis + 1..].iter().product();
            let along = (0..cells).map(|cell| cell / stride % shape[axis]);
            Self::per_token(vec![along.collect()])
        }))
    }

    /// The total length of each row, or one length for all rows.
    pub fn with_lengths(self, lengths: Vec<usize>) -> Self {
        Self {
            lengths: Lengths::PerRow(lengths),
            ..self
        }
    }

    /// For packed sequences, where each token carries the length of its own sequence.
    #[cfg(feature = "text")]
    pub(crate) fn packed(positions: Vec<Vec<usize>>, lengths: Vec<Vec<usize>>) -> Self {
        Self {
            axes: vec![At::PerToken(positions)],
            lengths: Lengths::PerToken(lengths),
        }
    }

    pub(super) fn axes(&self) -> usize {
        self.axes.len()
    }

    /// For how many rows each axis is given, and the lengths.
    fn row_counts(&self) -> impl Iterator<Item = usize> {
        let positions = self.axes.iter().map(|axis| match axis {
            At::Offset(_) => 1,
            At::PerToken(rows) => rows.len(),
        });
        positions.chain([match &self.lengths {
            Lengths::Inferred => 1,
            Lengths::PerRow(rows) => rows.len(),
            #[cfg(feature = "text")]
            Lengths::PerToken(rows) => rows.len(),
        }])
    }

    /// 1 if all rows of the batch are alike, and otherwise the size of the batch.
    pub(super) fn distinct_rows(&self) -> usize {
        self.row_counts().max().unwrap_or(1)
    }

    /// Refuses positions for another shape than `[batch, seq]`.
    pub(crate) fn check(&self, batch: usize, seq: usize) -> Result<()> {
        ensure!(!self.axes.is_empty(), "positions need at least one axis");
        for rows in self.row_counts() {
            ensure!(
                rows == 1 || rows == batch,
                "positions or lengths are given for {rows} rows of a batch of {batch}"
            );
        }
        for axis in &self.axes {
            let last = match axis {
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
        }
        Ok(())
    }

    pub(crate) fn at(&self, axis: usize, row: usize, token: usize) -> usize {
        match &self.axes[axis] {
            At::Offset(first) => first + token,
            At::PerToken(rows) => rows[row % rows.len()][token],
        }
    }

    /// The length of each token's whole sequence, `[rows, seq]`.
    pub(super) fn lengths(&self, rows: usize, seq: usize) -> Vec<usize> {
        let mut all = Vec::with_capacity(rows * seq);
        for row in 0..rows {
            match &self.lengths {
                #[cfg(feature = "text")]
                Lengths::PerToken(lengths) => all.extend(&lengths[row]),
                Lengths::PerRow(lengths) => all.extend(vec![lengths[row % lengths.len()]; seq]),
                Lengths::Inferred => {
                    let along = |axis| (0..seq).map(move |token| self.at(axis, row, token));
                    let last = (0..self.axes()).flat_map(along).max().unwrap_or(0);
                    all.extend(vec![last + 1; seq]);
                }
            }
        }
        all
    }
}

impl From<usize> for Positions {
    fn from(first: usize) -> Self {
        Self::offset(first)
    }
}
