//! How a tensor in a GGUF file differs from transformers' own.

/// llama.cpp lists a delta net's value heads so that their key heads repeat in turn, as 0 1 0 1, where
/// transformers has 0 0 1 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct TiledHeads {
    /// How many rows come before the heads.
    pub(super) first: usize,
    pub(super) key_heads: usize,
    /// How many value heads share a key head.
    pub(super) group: usize,
    /// The rows or columns of one head.
    pub(super) head_dim: usize,
}

impl TiledHeads {
    /// Where the file has a row or a column.
    fn file_index(self, index: usize) -> usize {
        let Some(inside) = index.checked_sub(self.first) else {
            return index;
        };
        let head = inside / self.head_dim;
        let file_head = head % self.group * self.key_heads + head / self.group;
        self.first + file_head * self.head_dim + inside % self.head_dim
    }
}

/// Each value of a vector counts as a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Change {
    None,
    /// The two halves of each head's rows alternate.
    Interleaved {
        head_dim: usize,
    },
    /// This is added to every value.
    Added(f32),
    TiledRows(TiledHeads),
    TiledColumns(TiledHeads),
    /// [`Change::TiledRows`], and each value is `-exp` of transformers'.
    NegatedExp(TiledHeads),
}

impl Change {
    pub(super) fn file_row(self, row: usize) -> usize {
        match self {
            Self::Interleaved { head_dim } => {
                let half = head_dim / 2;
                let in_head = row % head_dim;
                row - in_head + 2 * (in_head % half) + in_head / half
            }
            Self::TiledRows(heads) | Self::NegatedExp(heads) => heads.file_index(row),
            _ => row,
        }
    }

    /// Where the file has a value, in a tensor whose rows have `cols` of them.
    fn file_index(self, index: usize, cols: usize) -> usize {
        let (row, col) = (index / cols, index % cols);
        match self {
            Self::TiledColumns(heads) => row * cols + heads.file_index(col),
            _ => self.file_row(row) * cols + col,
        }
    }

    /// From transformers' values to the file's.
    #[cfg(feature = "text")]
    pub(super) fn apply(self, values: Vec<f32>, cols: usize) -> Vec<f32> {
        if self == Self::None {
            return values;
        }
        let mut changed = vec![0.0; values.len()];
        for (index, value) in values.into_iter().enumerate() {
            changed[self.file_index(index, cols)] = match self {
                Self::Added(offset) => value + offset,
                Self::NegatedExp(_) => -value.exp(),
                _ => value,
            };
        }
        changed
    }

    /// From the file's values to transformers'.
    pub(super) fn undo(self, values: &[f32], cols: usize) -> Vec<f32> {
        let own = |index| {
            let value = values[self.file_index(index, cols)];
            match self {
                Self::Added(offset) => value - offset,
                Self::NegatedExp(_) => (-value).ln(),
                _ => value,
            }
        };
        (0..values.len()).map(own).collect()
    }
}
