//! A small matrix that one thread owns, so that the chunked form reads like its formulas.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use crate::kernels::cpu::gemm::{Left, PANEL, TileMatmul, Word, pack_transposed};
use crate::kernels::cpu::matrix::{Matrix, Values};
use crate::kernels::cpu::pool::Shared;
use crate::kernels::cpu::rows::dot;
use crate::kernels::cpu::simd::{LANES, Simd, simd};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([f32; LANES]);

/// Each row is padded with zeros to whole cache lines.
#[derive(Clone)]
pub(super) struct Tile {
    lines: Vec<CacheLine>,
    rows: usize,
    cols: usize,
}

/// The left side of a product: a tile as it is, or transposed.
#[derive(Clone, Copy)]
pub(super) struct Factor<'a> {
    left: Left<'a>,
    rows: usize,
}

impl<'a> From<&'a Tile> for Factor<'a> {
    fn from(tile: &'a Tile) -> Self {
        Self {
            left: Left::rows(tile.values(), tile.stride()),
            rows: tile.rows,
        }
    }
}

impl Tile {
    pub(super) fn zeros([rows, cols]: [usize; 2]) -> Self {
        let lines = vec![CacheLine::zeroed(); rows * cols.div_ceil(LANES)];
        Self { lines, rows, cols }
    }

    /// A copy of rows that lie `stride` apart in `values`.
    pub(super) fn read(values: &[f32], stride: usize, [rows, cols]: [usize; 2]) -> Self {
        let mut tile = Self::zeros([rows, cols]);
        for row in 0..rows {
            tile.row_mut(row)
                .copy_from_slice(&values[row * stride..][..cols]);
        }
        tile
    }

    /// Adds the rows to those that lie `stride` apart in `out`, from `offset` on.
    ///
    /// # Safety
    /// No other task may touch those values.
    pub(super) unsafe fn add_to(&self, out: Shared, offset: usize, stride: usize) {
        simd!(s => for row in 0..self.rows {
            // SAFETY: promised by the caller.
            let out = unsafe { out.slice(offset + row * stride, self.cols) };
            for (out, line) in out.chunks_mut(LANES).zip(self.lines_of(row)) {
                s.store_some(out, s.add(s.load_some(out, 0.0), s.load(&line.0)));
            }
        });
    }

    pub(super) fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.stride()..][..self.cols]
    }

    pub(super) fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let first = row * self.stride();
        &mut cast_slice_mut(&mut self.lines)[first..][..self.cols]
    }

    /// The transpose, as the left side of a product. Nothing is copied.
    pub(super) fn t(&self) -> Factor<'_> {
        Factor {
            left: Left::columns(self.values(), self.stride()),
            rows: self.cols,
        }
    }

    pub(super) fn transposed(&self) -> Self {
        let mut out = Self::zeros([self.cols, self.rows]);
        let (rows, cols, stride) = (self.rows, self.cols, out.stride());
        let own = Matrix::strided(Values::F32(self.values()), rows, cols, self.stride());
        let to = cast_slice_mut(&mut out.lines);
        pack_transposed(own, 0..rows, 0..cols, to, stride);
        out
    }

    pub(super) fn product<'a>(left: impl Into<Factor<'a>>, right: &Self) -> Self {
        let left = left.into();
        Self::zeros([left.rows, right.cols]).add_product(left, right)
    }

    /// `self + left * right`.
    pub(super) fn add_product<'a>(mut self, left: impl Into<Factor<'a>>, right: &Self) -> Self {
        let Factor { left, rows } = left.into();
        assert_eq!([rows, right.cols], [self.rows, self.cols]);
        let stride = self.stride();
        for first in (0..self.cols).step_by(PANEL) {
            let matmul = TileMatmul {
                word: Word::F32,
                left,
                panel: &right.values()[first..],
                panel_stride: stride,
                rows,
                depth: right.rows,
                width: PANEL.min(self.cols - first),
                accumulate: true,
            };
            matmul.write(&mut cast_slice_mut(&mut self.lines)[first..], stride);
        }
        self
    }

    pub(super) fn scale(mut self, factor: f32) -> Self {
        simd!(s => for line in &mut self.lines {
            let scaled = s.mul(s.load(&line.0), s.splat(factor));
            s.store(&mut line.0, scaled);
        });
        self
    }

    /// Multiplies row `i` by `factors[i]`.
    pub(super) fn scale_rows(mut self, factors: &[f32]) -> Self {
        let rows = self.lines.chunks_exact_mut(self.cols.div_ceil(LANES));
        simd!(s => for (row, &factor) in rows.zip(factors) {
            for line in row {
                let scaled = s.mul(s.load(&line.0), s.splat(factor));
                s.store(&mut line.0, scaled);
            }
        });
        self
    }

    /// Adds row `i` of `other` times `factors[i]` to row `i`.
    pub(super) fn add_scaled_rows(mut self, other: &Self, factors: &[f32]) -> Self {
        let rows = self.lines.chunks_exact_mut(self.cols.div_ceil(LANES));
        simd!(s => for (index, (row, &factor)) in rows.zip(factors).enumerate() {
            for (line, other) in row.iter_mut().zip(other.lines_of(index)) {
                let sum = s.fma(s.load(&other.0), s.splat(factor), s.load(&line.0));
                s.store(&mut line.0, sum);
            }
        });
        self
    }

    /// The product element by element.
    pub(super) fn times(mut self, other: &Self) -> Self {
        simd!(s => for (line, other) in self.lines.iter_mut().zip(&other.lines) {
            let product = s.mul(s.load(&line.0), s.load(&other.0));
            s.store(&mut line.0, product);
        });
        self
    }

    /// The dot product of each row with the same row of `other`.
    pub(super) fn row_dots(&self, other: &Self) -> Vec<f32> {
        let mut dots = vec![0.0; self.rows];
        simd!(s => for (row, out) in dots.iter_mut().enumerate() {
            *out = dot(s, self.row(row), other.row(row));
        });
        dots
    }

    /// The sum of [`Tile::times`].
    pub(super) fn dot(&self, other: &Self) -> f32 {
        simd!(s => dot(s, self.values(), other.values()))
    }

    /// The inverse of `I + L`, where `L` is the part of this square tile below its diagonal.
    pub(super) fn unit_lower_inverse(&self) -> Self {
        let mut inverse = Self::zeros([self.rows, self.cols]);
        let width = self.cols.div_ceil(LANES);
        simd!(s => for row in 0..self.rows {
            for line in 0..row.div_ceil(LANES) {
                let mut sum = s.splat(0.0);
                for (above, &factor) in self.row(row)[..row].iter().enumerate() {
                    sum = s.fma(s.splat(-factor), s.load(&inverse.lines[above * width + line].0), sum);
                }
                s.store(&mut inverse.lines[row * width + line].0, sum);
            }
            inverse.row_mut(row)[row] = 1.0;
        });
        inverse
    }

    fn lines_of(&self, row: usize) -> &[CacheLine] {
        let width = self.cols.div_ceil(LANES);
        &self.lines[row * width..][..width]
    }

    fn values(&self) -> &[f32] {
        cast_slice(&self.lines)
    }

    fn stride(&self) -> usize {
        self.cols.next_multiple_of(LANES)
    }
}
