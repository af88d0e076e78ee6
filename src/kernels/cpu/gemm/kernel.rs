//! What a number type supplies to take part in matmuls.

use std::ops::Range;

use super::int8_rows::Int8Columns;
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::cpu::pool::Shared;
use crate::kernels::cpu::simd::{LANES, Simd, prefetch};
use crate::quant::strip::STRIP_ROWS;

/// The matmul `x * right`, where `x` is `[tokens, depth]`.
pub(super) trait Kernel {
    /// `x` in the form that this kernel multiplies.
    type Packed<'a>: Sync;

    fn pack(x: Operand<'_>) -> Self::Packed<'_>;

    /// A packing of `x` that serves `right` alone, as when its column scales are folded into `x`.
    /// With `None`, `right` shares the one from [`Kernel::pack`].
    fn pack_apart<'a>(_x: Operand<'a>, _right: Operand) -> Option<Self::Packed<'a>> {
        None
    }

    /// Computes a task with many tokens.
    ///
    /// # Safety
    /// No other task may touch this one's outputs.
    unsafe fn panel(x: &Self::Packed<'_>, task: &Task);

    /// The rows that [`Kernel::stream`] reads best at once.
    fn stream_rows() -> usize {
        STRIP_ROWS
    }

    /// Multiplies a few tokens by some rows of a weight, in one pass over them as they are stored.
    /// The first row is a multiple of 16.
    ///
    /// # Safety
    /// No other task may touch the columns of `out` that these rows give.
    unsafe fn stream(x: &Self::Packed<'_>, weight: Matrix, rows: Range<usize>, out: Output);
}

/// Some tokens, by up to 64 columns that start at a multiple of 16.
#[derive(Clone)]
pub(super) struct Task<'a> {
    pub(super) right: Operand<'a>,
    pub(super) out: Output<'a>,
    pub(super) tokens: Range<usize>,
    pub(super) cols: Range<usize>,
}

/// One side of a matmul: a matrix, or its transpose.
#[derive(Clone, Copy)]
pub(crate) struct Operand<'a> {
    pub(super) matrix: Matrix<'a>,
    pub(super) transposed: bool,
    /// See [`Matrix::with_rows_in_f32`].
    pub(super) rows_in_f32: &'a [usize],
    /// See [`Matrix::with_copy`].
    pub(super) quantized: Option<&'a Int8Columns>,
}

impl<'a> From<Matrix<'a>> for Operand<'a> {
    fn from(matrix: Matrix<'a>) -> Self {
        Self {
            matrix,
            transposed: false,
            rows_in_f32: &[],
            quantized: None,
        }
    }
}

impl<'a> Matrix<'a> {
    /// The transpose, for a matmul. Nothing is copied.
    pub(crate) fn t(self) -> Operand<'a> {
        Operand::from(self).flipped()
    }

    /// As the right side of a matmul, in which int8 reads `quantized` and so need not make it.
    pub(crate) fn with_copy(self, quantized: &'a Int8Columns) -> Operand<'a> {
        Operand {
            quantized: Some(quantized),
            ..self.into()
        }
    }

    /// As the left side of a matmul by the transpose of a weight, in which int8 leaves these rows,
    /// and the weight that they meet, unquantized.
    pub(crate) fn with_rows_in_f32(self, rows: &'a [usize]) -> Operand<'a> {
        Operand {
            rows_in_f32: rows,
            ..self.into()
        }
    }
}

impl Operand<'_> {
    pub(super) fn flipped(self) -> Self {
        Self {
            transposed: !self.transposed,
            ..self.matrix.into()
        }
    }

    pub(super) fn shape(self) -> [usize; 2] {
        let Matrix { rows, cols, .. } = self.matrix;
        if self.transposed {
            [cols, rows]
        } else {
            [rows, cols]
        }
    }
}

/// Whether a matmul replaces the output or adds to it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Write {
    Replace,
    Add,
}

/// Where a matmul goes: the value for token `t` and column `c` is at `t * stride + c`.
#[derive(Clone, Copy)]
pub(crate) struct Output<'a> {
    pub(crate) values: Shared<'a>,
    pub(crate) stride: usize,
    pub(crate) write: Write,
}

impl Output<'_> {
    /// Asks for the cache line of a value, which need not exist.
    #[inline(always)]
    pub(super) fn prefetch(self, token: usize, col: usize) {
        prefetch(
            self.values
                .span(0, 0)
                .wrapping_add(token * self.stride + col),
        );
    }

    /// [`Output::store`] for 16 columns.
    ///
    /// # Safety
    /// No other task may touch those values.
    #[inline(always)]
    pub(super) unsafe fn store_whole<S: Simd>(self, s: S, token: usize, col: usize, sums: S::V) {
        let to = self
            .values
            .span(token * self.stride + col, LANES)
            .cast::<[f32; LANES]>();
        // SAFETY: as for `store`. The values may be uninitialized, so no reference is made to write them.
        unsafe {
            let total = match self.write {
                Write::Replace => sums,
                Write::Add => s.add(s.load(&*to), sums),
            };
            to.write(s.lanes(total));
        }
    }

    /// Writes up to 16 columns of one token.
    ///
    /// # Safety
    /// No other task may touch those values.
    #[inline(always)]
    pub(super) unsafe fn store<S: Simd>(self, s: S, token: usize, cols: Range<usize>, sums: S::V) {
        let offset = token * self.stride + cols.start;
        // SAFETY: promised by the caller. A matmul adds only to values that have been written.
        unsafe {
            let total = match self.write {
                Write::Replace => sums,
                Write::Add => s.add(
                    s.load_some(self.values.slice(offset, cols.len()), 0.0),
                    sums,
                ),
            };
            s.write_some(self.values.unwritten(offset, cols.len()), total);
        }
    }
}
