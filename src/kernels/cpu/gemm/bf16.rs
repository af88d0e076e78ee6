//! Matmuls in bf16. They run on the f32 tile, with two values in each [`Word`].

use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::{cast_slice, try_cast_slice};

use super::float::{self, WordRows};
use super::kernel::{Kernel, Operand, Output, Task};
use super::pack::{pack_panel, pack_transposed};
use super::tile::PANEL;
use super::word::{Word, pair_neighbours, pair_rows};
use crate::kernels::cpu::matrix::{Matrix, Values};
use crate::kernels::cpu::pool;
use crate::kernels::cpu::scratch::with_scratch;

/// The depths that are widened at a time on their way into a panel. They stay in the first-level
/// cache.
const STAGE: usize = 64;

/// A matrix in bf16, with each row filled up to whole words.
pub(crate) struct Rounded {
    words: Vec<f32>,
    cols: usize,
}

impl Rounded {
    pub(crate) fn new(values: &[f32], cols: usize) -> Self {
        let row_len = cols.div_ceil(2);
        let len = values.len() / cols * row_len;
        let round = |range: Range<usize>, [words]: [&mut [f32]; 1]| {
            let rows = &values[range.start / row_len * cols..range.end / row_len * cols];
            if cols.is_multiple_of(2) {
                return pair_neighbours(rows, words);
            }
            for (row, words) in rows.chunks(cols).zip(words.chunks_mut(row_len)) {
                pair_neighbours(row, words);
            }
        };
        let [words] = pool::new_blocks(len, row_len, round);
        Self { words, cols }
    }

    pub(crate) fn matrix(&self) -> Matrix<'_> {
        let row_len = self.cols.div_ceil(2);
        let values = Values::Bf16(cast_slice(&self.words));
        Matrix::strided(values, self.words.len() / row_len, self.cols, 2 * row_len)
    }

    pub(crate) fn into_words(self) -> Vec<f32> {
        self.words
    }
}

impl<'a> Matrix<'a> {
    /// The words of a matrix in bf16, if its rows fill whole words and lie end to end.
    fn as_words(self) -> Option<&'a [f32]> {
        match self.values {
            Values::Bf16(values) if self.stride == self.cols && self.cols.is_multiple_of(2) => {
                try_cast_slice(&values[..self.rows * self.cols]).ok()
            }
            _ => None,
        }
    }
}

pub(super) struct Bf16;

pub(super) struct Packed<'a> {
    rows: WordRows<'a>,
    /// The same values in f32, for the few tokens that meet a weight as it is stored.
    widened: OnceLock<Vec<f32>>,
}

impl Kernel for Bf16 {
    type Packed<'a> = Packed<'a>;

    fn pack(x: Operand<'_>) -> Packed<'_> {
        let matrix = x.matrix;
        let words = match (matrix.as_words(), matrix.values) {
            _ if x.transposed => transposed_words(matrix).into(),
            (Some(words), _) => words.into(),
            (_, Values::F32(values)) if matrix.stride == matrix.cols => {
                let values = &values[..matrix.rows * matrix.cols];
                Rounded::new(values, matrix.cols).words.into()
            }
            _ => Rounded::new(&matrix.to_f32(), matrix.cols).words.into(),
        };
        let rows = WordRows {
            words,
            word: Word::Bf16Pair,
            depth: x.shape()[1],
        };
        Packed {
            rows,
            widened: OnceLock::new(),
        }
    }

    unsafe fn panel(x: &Packed, task: &Task) {
        // SAFETY: promised by the caller.
        unsafe { x.rows.times_panel(task, pack_pairs) }
    }

    /// Memory sets the speed of this, so it widens the weight and runs in f32.
    unsafe fn stream(x: &Packed, weight: Matrix, rows: Range<usize>, out: Output) {
        let WordRows { words, depth, .. } = &x.rows;
        let widened = x.widened.get_or_init(|| {
            let stride = depth.next_multiple_of(2);
            let values = Values::Bf16(cast_slice(words));
            Matrix::strided(values, 2 * words.len() / stride, *depth, stride).to_f32()
        });
        // SAFETY: promised by the caller.
        unsafe { float::stream(widened, weight, rows, out) }
    }
}

/// [`pack_panel`], with two depths in each word.
fn pack_pairs(right: Operand, depths: Range<usize>, cols: Range<usize>, panel: &mut [f32]) {
    if let Some(words) = right.matrix.as_words().filter(|_| right.transposed) {
        // A row of a bf16 weight is in such words already.
        let words = Matrix::f32(words, right.matrix.cols / 2);
        return pack_transposed(words, cols, depths.start / 2..depths.end / 2, panel, PANEL);
    }
    let mut stage = [0.0; STAGE * PANEL];
    let parts = panel.chunks_mut(STAGE / 2 * PANEL);
    for (start, part) in depths.clone().step_by(STAGE).zip(parts) {
        let depths = start..depths.end.min(start + STAGE);
        let stage = &mut stage[..depths.len() * PANEL];
        pack_panel(right, depths, cols.clone(), stage);
        pair_rows(stage, PANEL, part);
    }
}

/// A row of words for each column.
fn transposed_words(matrix: Matrix) -> Vec<f32> {
    let row_len = matrix.rows.div_ceil(2);
    let [out] = pool::new_blocks(matrix.cols * row_len, PANEL * row_len, |range, [out]| {
        with_scratch([row_len * PANEL], |[panel]| {
            let firsts = (range.start / row_len..).step_by(PANEL);
            for (first, out) in firsts.zip(out.chunks_mut(PANEL * row_len)) {
                let width = out.len() / row_len;
                pack_pairs(matrix.into(), 0..matrix.rows, first..first + width, panel);
                pack_transposed(
                    Matrix::f32(panel, PANEL),
                    0..row_len,
                    0..width,
                    out,
                    row_len,
                );
            }
        });
    });
    out
}
