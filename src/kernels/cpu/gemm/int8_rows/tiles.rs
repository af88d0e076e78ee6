//! The loop over a task's tiles, and turning their integer sums into values.

use std::ops::Range;

use bytemuck::{cast, cast_ref};

use super::DEPTH;
use super::hadamard::BLOCK;
use crate::kernels::cpu::gemm::kernel::{Output, Task};
use crate::kernels::cpu::gemm::tile::PANEL;
use crate::kernels::cpu::simd::{Int8Tile, LANES, Simd, Sums, TILE_LINES, Tile, with_int8_tile};
use crate::quant::strip::BIAS;

/// Tokens that are zero but for their bias. Their sums are what the bias adds to any token's.
static ONLY_BIAS: [Tile; 2 * DEPTH / BLOCK] =
    [[[f32::from_le_bytes([BIAS as u8; 4]); LANES]; LANES]; 2 * DEPTH / BLOCK];

/// Both sides of a task, quantized.
pub(super) struct Tiles<'a> {
    /// Of all tokens.
    pub(super) x: &'a [Tile],
    pub(super) token_scales: &'a [f32],
    /// Of the task's panel.
    pub(super) weights: &'a [Tile],
    pub(super) column_scales: [f32; PANEL],
}

impl Tiles<'_> {
    /// # Safety
    /// No other task may touch this one's outputs.
    pub(super) unsafe fn multiply(&self, task: &Task) {
        with_int8_tile!(m => for (half, col) in task.cols.clone().step_by(TILE_LINES).enumerate() {
            let cols = col..task.cols.end.min(col + TILE_LINES);
            // SAFETY: promised by the caller.
            unsafe { self.all_tokens(m, task, half, cols) }
        });
    }

    /// Computes one half of the panel.
    #[inline(always)]
    unsafe fn all_tokens<M: Int8Tile>(&self, m: M, task: &Task, half: usize, cols: Range<usize>) {
        let s = m.vectors();
        let len = self.weights.len() / 2;
        let weights = &self.weights[half * len..][..len];
        let [mut sums, mut earlier] = [&mut { Sums::ZERO }, &mut { Sums::ZERO }];
        let mut columns = Columns {
            out: task.out,
            cols: cols.clone(),
            scales: self.column_scales.as_chunks().0.as_chunks().0[half],
            corrections: [[0; LANES]; 2],
        };
        if M::BIASES_TOKENS {
            m.multiply(&ONLY_BIAS[..len], weights, [1, cols.len()], sums, |_| {});
            let of_bias: [[i32; LANES]; 2] = cast(sums.0[0]);
            columns.corrections = of_bias.map(|sums| sums.map(|sum| -sum));
        }
        // Each block of tokens is scaled and written while the next is multiplied.
        let mut unwritten = 0..0;
        for first in task.tokens.clone().step_by(TILE_LINES) {
            let tokens = first..task.tokens.end.min(first + TILE_LINES);
            m.multiply(
                &self.x[first / TILE_LINES * len..][..len],
                weights,
                [tokens.len(), cols.len()],
                sums,
                #[inline(always)]
                |line| {
                    task.out.prefetch(first + line, cols.start);
                    task.out.prefetch(first + line, cols.start + LANES);
                    if line < unwritten.len() {
                        let token = unwritten.start + line;
                        // SAFETY: promised by the caller.
                        unsafe {
                            columns.write::<M>(s, token, &earlier.0[line], self.token_scales[token])
                        }
                    }
                },
            );
            std::mem::swap(&mut sums, &mut earlier);
            unwritten = tokens;
        }
        for (token, sums) in unwritten.zip(&earlier.0) {
            // SAFETY: promised by the caller.
            unsafe { columns.write::<M>(s, token, sums, self.token_scales[token]) }
        }
    }
}

/// Up to 32 columns of a result, and what turns their integer sums into values.
struct Columns<'a> {
    out: Output<'a>,
    cols: Range<usize>,
    scales: [[f32; LANES]; 2],
    /// What takes the tokens' bias out of a sum.
    corrections: [[i32; LANES]; 2],
}

impl Columns<'_> {
    /// # Safety
    /// No other task may touch these columns of this token.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn write<M: Int8Tile>(
        &self,
        s: M::S,
        token: usize,
        sums: &[[f32; LANES]; 2],
        token_scale: f32,
    ) {
        for strip in 0..2 {
            let mut sums = s.load(&sums[strip]);
            if M::BIASES_TOKENS {
                sums = s.add_integers(sums, s.load(cast_ref(&self.corrections[strip])));
            }
            let scale = s.mul(s.load(&self.scales[strip]), s.splat(token_scale));
            let values = s.mul(s.to_float(sums), scale);
            let first = self.cols.start + strip * LANES;
            // SAFETY: promised by the caller.
            unsafe {
                if first + LANES <= self.cols.end {
                    self.out.store_whole(s, token, first, values);
                } else if first < self.cols.end {
                    self.out.store(s, token, first..self.cols.end, values);
                }
            }
        }
    }
}
