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
            count,
            dim,
            stride,
        });
        // The scale of a row of integers goes into its score, or into its weight.
        let scale_by = |words: &[f32], scores: &mut [f32]| {
            if self.format == KvFormat::Q8 {
                let scales = words[(start + dim) / 4..].iter().step_by(stride / 4);
                scores
                    .iter_mut()
                    .zip(scales)
                    .for_each(|(score, scale)| *score *= scale);
            }
        };
        with_scratch([HEADS * count], |[scores]| {
            for (queries, results) in queries
                .chunks(HEADS * dim)
                .zip(results.chunks_mut(HEADS * (dim + 2)))
            {
                let heads = queries.len() / dim;
                with_heads!(heads, N => key_rows.score::<N>(queries, scores));
                for (scores, result) in scores.chunks_mut(count).zip(results.chunks_mut(dim + 2)) {
                    scale_by(self.keys, scores);
                    let top = largest(scores);
                    result[dim] = top * self.scale();
                    result[dim + 1] = exponentiate(scores, top, self.scale());
                    scale_by(self.values, scores);
                }
                with_heads!(heads, N => value_rows.mix::<N>(scores, results));
            }
        });
    }
}

/// `values` holds `count` keys or values of `dim` values, which is a multiple of 16.
struct Rows<M> {
    values: M,
    count: usize,
    dim: usize,
    stride: usize,
}

#[allow(clippy::needless_range_loop)]
impl<M: Widen> Rows<M> {
    /// Loads 16 values of a row, and asks for memory further on.
    ///
    /// # Safety
    /// The row and its columns must exist.
    #[inline(always)]
    unsafe fn load<S: Simd>(&self, s: S, row: usize, col: usize) -> S::V {
        let at = row * self.stride + col;
        self.values.prefetch(at + AHEAD_BYTES / M::SIZE);
        // SAFETY: promised by the caller.
        unsafe { self.values.load(s, at) }
    }

    /// `scores[head, row] = queries[head] . rows[row]`, for `N` heads.
    fn score<const N: usize>(&self, queries: &[f32], scores: &mut [f32]) {
        let (count, dim) = (self.count, self.dim);
        assert!(queries.len() == N * dim && dim.is_multiple_of(LANES));
        simd!(s => {
            let mut products = [[s.splat(0.0); LANES]; N];
            for first in (0..count).step_by(LANES) {
                for row in first..count.min(first + LANES) {
                    let mut sums = [s.splat(0.0); N];
                    for vector in 0..dim / LANES {
                        let col = vector * LANES;
                        // SAFETY: the loops stay inside the rows and the queries.
                        unsafe {
                            let key = self.load(s, row, col);
                            for head in 0..N {
                                sums[head] = s.fma(queries.load(s, head * dim + col), key, sums[head]);
                            }
                        }
                    }
                    for head in 0..N {
                        products[head][row % LANES] = sums[head];
                    }
                }
                // One transpose sums the lanes of 16 rows.
                for head in 0..N {
                    let mut lanes = products[head];
                    s.transpose(&mut lanes);
                    for half in [8, 4, 2, 1] {
                        for low in 0..half {
                            lanes[low] = s.add(lanes[low], lanes[low + half]);
                        }
                    }
                    s.store_some(&mut scores[head * count + first..(head + 1) * count], lanes[0]);
                }
            }
        });
    }

    /// `results[head, ..dim] = weights[head] * rows`, for `N` heads.
    fn mix<const N: usize>(&self, weights: &[f32], results: &mut [f32]) {
        simd!(s => self.mix_all::<_, N>(s, weights, results));
    }

    #[inline(always)]
    fn mix_all<S: Simd, const N: usize>(&self, s: S, weights: &[f32], results: &mut [f32]) {
        let mut col = 0;
        while col < self.dim {
            col += if (S::WIDE || N == 1) && col + 4 * LANES <= self.dim {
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
            for w in 0..W {
                // SAFETY: checked above.
                unsafe {
                    let value = self.load(s, row, col + w * LANES);
                    for head in 0..N {
                        let weight = s.splat(*weights.get_unchecked(head * self.count + row));
                        sums[head][w] = s.fma(weight, value, sums[head][w]);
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
