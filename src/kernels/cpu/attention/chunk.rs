//! One position's attention to a chunk of keys. The query heads that share a key head go together, so that
//! each key and value is loaded once.

use std::ops::Range;

use bytemuck::cast_slice;
use half::{bf16, f16};

use super::format::KvFormat;
use super::inputs::Attention;
use crate::kernels::cpu::matrix::Widen;
use crate::kernels::cpu::scratch::with_scratch;
use crate::kernels::cpu::simd::{LANES, Simd, simd};
use crate::kernels::cpu::softmax::{exponentiate, largest};
use crate::kernels::cpu::strips::AHEAD_BYTES;

/// The most query heads whose sums stay in registers.
const HEADS: usize = 4;

/// Runs `body` with `N` bound to a number of heads, as a constant.
macro_rules! with_heads {
    ($count:expr, $n:ident => $body:expr) => {
        match $count {
            1 => {
                const $n: usize = 1;
                $body
            }
            2 => {
                const $n: usize = 2;
                $body
            }
            3 => {
                const $n: usize = 3;
                $body
            }
            _ => {
                const $n: usize = HEADS;
                $body
            }
        }
    };
}

impl Attention<'_> {
    /// Leaves in `results`, for each query head, its mixed value, its top score and its total weight.
    pub(super) fn decode_chunk(
        &self,
        queries: &[f32],
        head: usize,
        keys: Range<usize>,
        results: &mut [f32],
    ) {
        match self.format {
            KvFormat::F32 => self.decode_rows::<f32>(queries, head, keys, results),
            KvFormat::Bf16 => self.decode_rows::<bf16>(queries, head, keys, results),
            KvFormat::F16 => self.decode_rows::<f16>(queries, head, keys, results),
            KvFormat::Q8 => self.decode_rows::<i8>(queries, head, keys, results),
        }
    }

    fn decode_rows<T: bytemuck::Pod>(
        &self,
        queries: &[f32],
        head: usize,
        keys: Range<usize>,
        results: &mut [f32],
    ) where
        for<'a> &'a [T]: Widen,
    {
        let (dim, count, stride) = (self.shape[3], keys.len(), self.key_strides[2]);
        let start = self.offset(head, keys.start);
        let [key_rows, value_rows] = [self.keys, self.values].map(|words| Rows {
            values: &cast_slice::<_, T>(words)[start..][..(count - 1) * stride + dim],
            words: &words[start * size_of::<T>() / 4..],
            count,
            dim,
            stride,
        });
        with_scratch([HEADS * count], |[scores]| {
            for (queries, results) in queries
                .chunks(HEADS * dim)
                .zip(results.chunks_mut(HEADS * (dim + 2)))
            {
                let heads = queries.len() / dim;
                let scores = &mut scores[..heads * count];
                with_heads!(heads, N => key_rows.score::<N>(queries, scores, &value_rows));
                for (scores, result) in scores.chunks_mut(count).zip(results.chunks_mut(dim + 2)) {
                    let top = largest(scores);
                    result[dim] = top * self.scale();
                    result[dim + 1] = exponentiate(scores, top, self.scale());
                }
                with_heads!(heads, N => value_rows.mix::<N>(scores, results));
            }
        });
    }
}

/// `values` holds `count` keys or values of `dim` values, which is a multiple of 16.
struct Rows<'a, M> {
    values: M,
    /// The same memory, in which the scales of integers are read.
    words: &'a [f32],
    count: usize,
    dim: usize,
    stride: usize,
}

#[allow(clippy::needless_range_loop)]
impl<M: Widen> Rows<'_, M> {
    /// Multiplies `x` by the scale of a row, if it holds integers.
    #[inline(always)]
    fn scaled<S: Simd>(&self, s: S, x: S::V, row: usize) -> S::V {
        if M::SIZE > 1 {
            return x;
        }
        s.mul(x, s.splat(self.words[(row * self.stride + self.dim) / 4]))
    }

    /// Asks memory for `count` rows from `first` on, which need not exist.
    #[inline(always)]
    fn prefetch(&self, first: usize, count: usize) {
        for line in 0..(count * self.stride * M::SIZE).div_ceil(64) {
            self.values
                .prefetch(first * self.stride + line * 64 / M::SIZE);
        }
    }

    /// `scores[head, row] = queries[head] . rows[row]`, for `N` heads. `next` is read after these.
    fn score<const N: usize>(&self, queries: &[f32], scores: &mut [f32], next: &Self) {
        let count = self.count;
        let ahead = AHEAD_BYTES / (self.stride * M::SIZE);
        simd!(s => {
            let mut products = [[s.splat(0.0); LANES]; N];
            for first in (0..count).step_by(LANES) {
                for row in (first..first + LANES).step_by(4) {
                    match (row + ahead).checked_sub(count) {
                        None => self.prefetch(row + ahead, 4),
                        Some(past_the_end) => next.prefetch(past_the_end, 4),
                    }
                    self.multiply_four(s, queries, row, &mut products);
                }
                // One transpose sums the lanes of 16 rows.
                for head in 0..N {
                    let mut lanes = products[head];
                    s.transpose(&mut lanes);
                    let mut sum = lanes[0];
                    for lane in 1..LANES {
                        sum = s.add(sum, lanes[lane]);
                    }
                    s.store_some(&mut scores[head * count + first..(head + 1) * count], sum);
                }
            }
        });
    }

    #[inline(always)]
    fn multiply_four<S: Simd, const N: usize>(
        &self,
        s: S,
        queries: &[f32],
        first: usize,
        products: &mut [[S::V; LANES]; N],
    ) {
        if S::WIDE || N == 1 {
            return self.multiply::<S, N, 4>(s, queries, first, products);
        }
        for row in first..first + 4 {
            self.multiply::<S, N, 1>(s, queries, row, products);
        }
    }

    /// Leaves in `products[head][row % 16]` a vector whose lanes add up to that score, for `R` rows. The last
    /// row stands in for any after it.
    #[inline(always)]
    fn multiply<S: Simd, const N: usize, const R: usize>(
        &self,
        s: S,
        queries: &[f32],
        first: usize,
        products: &mut [[S::V; LANES]; N],
    ) {
        assert!(queries.len() == N * self.dim);
        let mut sums = [[s.splat(0.0); R]; N];
        for vector in 0..self.dim / LANES {
            let col = vector * LANES;
            for r in 0..R {
                let row = (first + r).min(self.count - 1);
                // SAFETY: the loops stay inside the rows and the queries.
                unsafe {
                    let key = self.values.load(s, row * self.stride + col);
                    for head in 0..N {
                        sums[head][r] =
                            s.fma(queries.load(s, head * self.dim + col), key, sums[head][r]);
                    }
                }
            }
        }
        for head in 0..N {
            for r in 0..R {
                let row = first + r;
                products[head][row % LANES] =
                    self.scaled(s, sums[head][r], row.min(self.count - 1));
            }
        }
    }

    /// `results[head, ..dim] = weights[head] * rows`, for `N` heads.
    fn mix<const N: usize>(&self, weights: &[f32], results: &mut [f32]) {
        simd!(s => self.mix_all::<_, N>(s, weights, results));
    }

    #[inline(always)]
    fn mix_all<S: Simd, const N: usize>(&self, s: S, weights: &[f32], results: &mut [f32]) {
        if S::WIDE {
            return self.mix_heads::<S, N>(s, weights, results);
        }
        // Few registers hold a whole row for one head, or a part of it for all, which is slower.
        for head in 0..N {
            self.mix_heads::<S, 1>(
                s,
                &weights[head * self.count..],
                &mut results[head * (self.dim + 2)..],
            );
        }
    }

    #[inline(always)]
    fn mix_heads<S: Simd, const N: usize>(&self, s: S, weights: &[f32], results: &mut [f32]) {
        let mut col = 0;
        while col < self.dim {
            col += if col + 4 * LANES <= self.dim {
                self.mix_columns::<S, N, 4>(s, weights, col, results)
            } else {
                self.mix_columns::<S, N, 1>(s, weights, col, results)
            };
        }
    }

    /// Mixes `W` vectors of columns from `col`, and returns the columns covered.
    #[inline(always)]
    fn mix_columns<S: Simd, const N: usize, const W: usize>(
        &self,
        s: S,
        weights: &[f32],
        col: usize,
        results: &mut [f32],
    ) -> usize {
        assert!(col + W * LANES <= self.dim && weights.len() >= N * self.count);
        let mut sums = [[s.splat(0.0); W]; N];
        for row in 0..self.count {
            let at = row * self.stride + col;
            for line in 0..(W * LANES * M::SIZE).div_ceil(64) {
                self.values
                    .prefetch(at + (AHEAD_BYTES + 64 * line) / M::SIZE);
            }
            // SAFETY: checked above.
            unsafe {
                let mut factors = [s.splat(0.0); N];
                for head in 0..N {
                    let weight = s.splat(*weights.get_unchecked(head * self.count + row));
                    factors[head] = self.scaled(s, weight, row);
                }
                for w in 0..W {
                    let value = self.values.load(s, at + w * LANES);
                    for head in 0..N {
                        sums[head][w] = s.fma(factors[head], value, sums[head][w]);
                    }
                }
            }
        }
        for head in 0..N {
            for w in 0..W {
                s.store_some(
                    &mut results[head * (self.dim + 2) + col + w * LANES..],
                    sums[head][w],
                );
            }
        }
        W * LANES
    }
}
