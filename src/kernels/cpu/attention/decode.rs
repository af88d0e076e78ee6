//! The forward pass for too few queries to fill the lanes. The lanes run along each key, and the
//! keys are shared out in chunks. Memory sets the speed, so the arithmetic is in f32.

use std::ops::Range;

use super::inputs::Attention;
use crate::kernels::cpu::gemm::{Dots, Output, Write};
use crate::kernels::cpu::matrix::{Matrix, Widen, with_floats};
use crate::kernels::cpu::pool::{self, Shared};
use crate::kernels::cpu::scratch::with_scratch;
use crate::kernels::cpu::simd::{LANES, Simd};
use crate::kernels::cpu::softmax::{exponentiate, largest};
use crate::kernels::cpu::strips::AHEAD_BYTES;

/// Keys per task.
const KEY_CHUNK: usize = 256;

impl Attention<'_> {
    /// `dim` must be a multiple of 16, and `out` zeros.
    pub(super) fn decode(&self, out: &mut [f32], log_sums: &mut [f32]) {
        let [_, seq, _, dim] = self.shape;
        let group = self.group();
        let most_keys = self.visible.iter().map(Range::len).max().unwrap_or(0);
        let chunks = most_keys.div_ceil(KEY_CHUNK);
        // Each task leaves, for each head of its group, a mixed value, the top score and the total
        // weight.
        let part = dim + 2;
        let tasks = self.visible.len() * self.key_heads * chunks;
        let mut parts = vec![0.0; tasks * group * part];
        let shared = Shared::new(&mut parts);
        pool::run(tasks, |task| {
            let unit = task / chunks;
            let position = unit / self.key_heads;
            let head = position / seq * self.key_heads + unit % self.key_heads;
            let seen = &self.visible[position];
            let first = seen.start + task % chunks * KEY_CHUNK;
            let queries = &self.queries[unit * group * dim..][..group * dim];
            // SAFETY: each task has its own part.
            let results = unsafe { shared.slice(task * group * part, group * part) };
            self.decode_chunk(
                queries,
                head,
                first..seen.end.min(first + KEY_CHUNK),
                results,
            );
        });
        for (row, (out, log_sum)) in out.chunks_exact_mut(dim).zip(log_sums).enumerate() {
            let piece = |chunk| {
                &parts[((row / group * chunks + chunk) * group + row % group) * part..][..part]
            };
            let top = (0..chunks)
                .map(|chunk| piece(chunk)[dim])
                .fold(f32::MIN, f32::max);
            let total: f32 = (0..chunks)
                .map(piece)
                .map(|piece| piece[dim + 1] * (piece[dim] - top).exp())
                .sum();
            for piece in (0..chunks).map(piece) {
                let weight = (piece[dim] - top).exp() / total;
                out.iter_mut()
                    .zip(piece)
                    .for_each(|(out, value)| *out += value * weight);
            }
            *log_sum = top + total.ln();
        }
    }

    fn decode_chunk(&self, queries: &[f32], head: usize, keys: Range<usize>, results: &mut [f32]) {
        let dim = self.shape[3];
        if keys.is_empty() {
            for result in results.chunks_exact_mut(dim + 2) {
                result[dim] = f32::MIN;
            }
            return;
        }
        with_scratch([self.group() * keys.len()], |[scores]| {
            let dots = Dots {
                x: queries,
                matrix: self.matrix(self.keys, head, &keys),
                rows: 0..keys.len(),
                out: Output {
                    values: Shared::new(scores),
                    stride: keys.len(),
                    write: Write::Replace,
                },
            };
            // SAFETY: the scores are this task's own.
            unsafe { dots.write() };
            let rows = scores.chunks_exact_mut(keys.len());
            for (scores, result) in rows.zip(results.chunks_exact_mut(dim + 2)) {
                let top = largest(scores);
                result[dim] = top * self.scale();
                result[dim + 1] = exponentiate(scores, top, self.scale());
                mix(
                    scores,
                    self.matrix(self.values, head, &keys),
                    &mut result[..dim],
                );
            }
        });
    }
}

/// `out = weights * values`.
fn mix(weights: &[f32], values: Matrix, out: &mut [f32]) {
    assert!(weights.len() == values.rows && out.len() == values.cols);
    with_floats!(values, s, source => {
        let (wide, rest) = out.as_chunks_mut::<LANES>().0.as_chunks_mut::<4>();
        let mut col = 0;
        // SAFETY: `out` is as wide as the values, which have a row for each weight.
        unsafe {
            for out in wide {
                mix_columns(s, weights, (source, values.stride), col, out);
                col += 4 * LANES;
            }
            for out in rest {
                mix_columns(s, weights, (source, values.stride), col, std::array::from_mut(out));
                col += LANES;
            }
        }
    });
}

/// [`mix`] for `W` vectors of columns from `col`.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn mix_columns<S: Simd, M: Widen, const W: usize>(
    s: S,
    weights: &[f32],
    (source, stride): (M, usize),
    col: usize,
    out: &mut [[f32; LANES]; W],
) {
    let mut sums = [s.splat(0.0); W];
    for (key, &weight) in weights.iter().enumerate() {
        for w in 0..W {
            let at = key * stride + col + w * LANES;
            source.prefetch(at + AHEAD_BYTES / M::SIZE);
            // SAFETY: promised by the caller.
            sums[w] = s.fma(s.splat(weight), unsafe { source.load(s, at) }, sums[w]);
        }
    }
    for w in 0..W {
        s.store(&mut out[w], sums[w]);
    }
}
