//! A few tokens times a float matrix, straight from its stored rows. This is decoding, and memory sets
//! its speed.

use std::ops::Range;

use super::kernel::{Output, Write};
use crate::kernels::cpu::matrix::{Matrix, Widen, with_floats};
use crate::kernels::cpu::simd::{LANES, Simd};
use crate::kernels::cpu::strips::AHEAD_BYTES;

/// Columns per iteration of the inner loop: at least one cache line of every type.
const STEP: usize = 64;

/// `out[t, r] (+)= x[t] . matrix[r]` for each token `t` of `x` and each `r` in `rows`.
#[derive(Clone)]
pub(super) struct Dots<'a> {
    pub(super) x: &'a [f32],
    pub(super) matrix: Matrix<'a>,
    pub(super) rows: Range<usize>,
    pub(super) out: Output<'a>,
}

impl Dots<'_> {
    /// # Safety
    /// No other task may touch the outputs of `rows`.
    pub(super) unsafe fn write(&self) {
        let tokens = self.x.len() / self.matrix.cols;
        assert!(tokens > 0 && self.rows.end <= self.matrix.rows);
        let out = self
            .out
            .values
            .span(0, (tokens - 1) * self.out.stride + self.rows.end);
        // SAFETY: the rows are inside the matrix, and the outputs inside `out`.
        with_floats!(self.matrix, s, source => unsafe { self.all_rows(s, source, tokens, out) });
    }

    #[inline(always)]
    unsafe fn all_rows<S: Simd, M: Widen>(&self, s: S, source: M, tokens: usize, out: *mut f32) {
        let mut row = self.rows.start;
        while row < self.rows.end {
            // SAFETY: each arm takes no more rows than remain.
            row += unsafe {
                match self.rows.end - row {
                    // Memory is fastest when it is read in order, one row after the other.
                    _ if tokens == 1 => self.block::<S, M, 1, 1>(s, source, row, 0, out),
                    4.. if S::WIDE => self.all_tokens::<S, M, 4>(s, source, row, tokens, out),
                    2.. if !S::WIDE => self.all_tokens::<S, M, 2>(s, source, row, tokens, out),
                    _ => self.all_tokens::<S, M, 1>(s, source, row, tokens, out),
                }
            };
        }
    }

    #[inline(always)]
    unsafe fn all_tokens<S: Simd, M: Widen, const R: usize>(
        &self,
        s: S,
        source: M,
        row: usize,
        tokens: usize,
        out: *mut f32,
    ) -> usize {
        let mut token = 0;
        while token < tokens {
            // SAFETY: each arm takes no more tokens than remain.
            token += unsafe {
                match tokens - token {
                    4.. if S::WIDE => self.block::<S, M, R, 4>(s, source, row, token, out),
                    3 if S::WIDE => self.block::<S, M, R, 3>(s, source, row, token, out),
                    2.. => self.block::<S, M, R, 2>(s, source, row, token, out),
                    _ => self.block::<S, M, R, 1>(s, source, row, token, out),
                }
            };
        }
        R
    }

    /// Computes `R` rows for `T` tokens, and returns `T`.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn block<S: Simd, M: Widen, const R: usize, const T: usize>(
        &self,
        s: S,
        source: M,
        row: usize,
        token: usize,
        out: *mut f32,
    ) -> usize {
        let Matrix { cols, stride, .. } = self.matrix;
        let mut sums = [[s.splat(0.0); T]; R];
        // SAFETY: `write` checked the whole matmul, and the callers keep this block inside it.
        unsafe {
            macro_rules! add_columns {
                ($col:expr, $count:expr) => {
                    let mut x = [s.splat(0.0); T];
                    for t in 0..T {
                        x[t] = Widen::load_some(self.x, s, (token + t) * cols + $col, $count);
                    }
                    for r in 0..R {
                        let weights = source.load_some(s, (row + r) * stride + $col, $count);
                        for t in 0..T {
                            sums[r][t] = s.fma(weights, x[t], sums[r][t]);
                        }
                    }
                };
            }
            // The R rows are one run of memory. The run after them is requested in order, at the
            // pace of reading.
            let mut ahead = (row + R) * stride + AHEAD_BYTES / M::SIZE;
            for step in 0..cols / STEP {
                for _ in 0..R * M::SIZE {
                    source.prefetch(ahead);
                    ahead += 64 / M::SIZE;
                }
                for vector in 0..STEP / LANES {
                    add_columns!(step * STEP + vector * LANES, LANES);
                }
            }
            let mut col = cols - cols % STEP;
            while col < cols {
                add_columns!(col, cols - col);
                col += LANES;
            }
            for r in 0..R {
                for t in 0..T {
                    let to = out.add((token + t) * self.out.stride + row + r);
                    let sum = s.sum(sums[r][t]);
                    *to = if self.out.write == Write::Add {
                        *to + sum
                    } else {
                        sum
                    };
                }
            }
        }
        T
    }
}
