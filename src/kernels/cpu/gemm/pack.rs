//! Copying part of a matrix of any type into f32, as it lies or transposed.

use std::ops::Range;

use super::kernel::Operand;
use super::tile::PANEL;
use crate::kernels::cpu::matrix::{Matrix, Widen, with_floats};
use crate::kernels::cpu::pool;
use crate::kernels::cpu::simd::{LANES, Simd, simd};
use crate::kernels::cpu::strips::with_strips;
use crate::quant::strip::GROUP_LEN;

/// How far down a panel's columns the rows of a matrix are requested.
const ROWS_AHEAD: usize = 24;

pub(crate) fn transpose(matrix: Matrix) -> Vec<f32> {
    let Matrix { rows, cols, .. } = matrix;
    let [out] = pool::new_blocks(rows * cols, rows * PANEL, |range, [out]| {
        let cols = range.start / rows..range.end / rows;
        pack_transposed(matrix, 0..rows, cols, out, rows);
    });
    out
}

/// `panel[d, c] = right[depths.start + d, cols.start + c]`, with zeros up to a whole vector.
pub(super) fn pack_panel(
    right: Operand,
    depths: Range<usize>,
    cols: Range<usize>,
    panel: &mut [f32],
) {
    if right.transposed {
        pack_transposed(right.matrix, cols, depths, panel, PANEL);
    } else {
        pack(right.matrix, depths, cols, panel);
    }
}

fn check(matrix: Matrix, rows: &Range<usize>, cols: &Range<usize>) {
    assert!(rows.end <= matrix.rows && rows.start.is_multiple_of(LANES));
    assert!(cols.end <= matrix.cols && cols.start.is_multiple_of(LANES));
}

/// `panel[r, c] = matrix[rows.start + r, cols.start + c]`.
fn pack(matrix: Matrix, rows: Range<usize>, cols: Range<usize>, panel: &mut [f32]) {
    check(matrix, &rows, &cols);
    if matrix.is_quantized() {
        return pack_strips(matrix, rows, cols, panel);
    }
    with_floats!(matrix, s, source => {
        for (row, to) in rows.zip(panel.chunks_exact_mut(PANEL)) {
            let start = row * matrix.stride;
            // A row that does not start at a cache line reaches into one more.
            source.prefetch(start + ROWS_AHEAD * matrix.stride + cols.end - 1);
            for (col, to) in cols.clone().step_by(LANES).zip(to.as_chunks_mut().0) {
                source.prefetch(start + ROWS_AHEAD * matrix.stride + col);
                // SAFETY: the ranges were checked above.
                s.store(to, unsafe { source.load_some(s, start + col, cols.end - col) });
            }
        }
    });
}

fn pack_strips(matrix: Matrix, rows: Range<usize>, cols: Range<usize>, panel: &mut [f32]) {
    with_strips!(matrix, strips => simd!(s => for row in rows.clone().step_by(LANES) {
        for col in cols.clone().step_by(LANES) {
            strips.prefetch(row / LANES + 2, col / GROUP_LEN, 0);
            // SAFETY: `pack` checked the ranges.
            let mut block = unsafe { strips.columns(s, row / LANES, col) };
            s.transpose(&mut block);
            let to = &mut panel[(row - rows.start) * PANEL + col - cols.start..];
            store_block(s, &block, [LANES.min(rows.end - row), LANES], to, PANEL);
        }
    }));
}

/// `out[c * stride + r] = matrix[rows.start + r, cols.start + c]`, with zeros up to a whole vector
/// where they fit.
pub(crate) fn pack_transposed(
    matrix: Matrix,
    rows: Range<usize>,
    cols: Range<usize>,
    out: &mut [f32],
    stride: usize,
) {
    check(matrix, &rows, &cols);
    if matrix.is_quantized() {
        return pack_strips_transposed(matrix, rows, cols, out, stride);
    }
    with_floats!(matrix, s, source => for row in rows.clone().step_by(LANES) {
        for col in cols.clone().step_by(LANES) {
            let height = LANES.min(rows.end - row);
            let width = LANES.min(cols.end - col);
            let from = row * matrix.stride + col;
            let to = &mut out[(col - cols.start) * stride + row - rows.start..];
            // SAFETY: the ranges were checked above. The first branch is the second with its sizes
            // known.
            unsafe {
                if height == LANES && width == LANES {
                    let block = load_transposed(s, source, from, matrix.stride, [LANES, LANES]);
                    store_block(s, &block, [LANES, LANES], to, stride);
                } else {
                    let block = load_transposed(s, source, from, matrix.stride, [height, width]);
                    store_block(s, &block, [width, LANES.min(stride - (row - rows.start))], to, stride);
                }
            }
        }
    });
}

fn pack_strips_transposed(
    matrix: Matrix,
    rows: Range<usize>,
    cols: Range<usize>,
    out: &mut [f32],
    stride: usize,
) {
    with_strips!(matrix, strips => simd!(s => for row in rows.clone().step_by(LANES) {
        for col in cols.clone().step_by(LANES) {
            strips.prefetch(row / LANES, col / GROUP_LEN + 4, 0);
            // SAFETY: `pack_transposed` checked the ranges.
            let block = unsafe { strips.columns(s, row / LANES, col) };
            let shape = [LANES.min(cols.end - col), LANES.min(stride - (row - rows.start))];
            store_block(s, &block, shape, &mut out[(col - cols.start) * stride + row - rows.start..], stride);
        }
    }));
}

/// The transpose of `height` rows of `width` values.
///
/// # Safety
/// Those values must exist.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn load_transposed<S: Simd, M: Widen>(
    s: S,
    source: M,
    from: usize,
    stride: usize,
    [height, width]: [usize; 2],
) -> [S::V; LANES] {
    let mut block = [s.splat(0.0); LANES];
    for i in 0..height {
        source.prefetch(from + (i + LANES) * stride);
        // SAFETY: promised by the caller.
        block[i] = unsafe { source.load_some(s, from + i * stride, width) };
    }
    s.transpose(&mut block);
    block
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn store_block<S: Simd>(
    s: S,
    block: &[S::V; LANES],
    [height, width]: [usize; 2],
    to: &mut [f32],
    stride: usize,
) {
    for i in 0..height {
        s.store_some(&mut to[i * stride..][..width], block[i]);
    }
}
