//! Matmuls of many tokens in int8, with one scale for each token and one for each column, so that the
//! inner loop has only integers.
//!
//! An outlier would make such a scale too coarse. Both sides are therefore first multiplied, along the
//! depth, by a block Hadamard matrix. That spreads an outlier over 64 values, and cancels in the matmul.
//!
//! A task quantizes one panel of the right side into scratch memory, as the f32 kernel widens one. So
//! the right side may have any format and orientation, it may change between calls, and no second copy
//! of a weight is ever made.

mod quantize;
#[cfg(test)]
mod tests;

use std::ops::Range;

use bytemuck::{cast, cast_ref, cast_slice, cast_slice_mut};

use super::float;
use super::kernel::{Operand, Output, Task, Write};
use super::schedule::{Job, plan_panels, share_in_order, threads_for};
use super::tile::PANEL;
use crate::kernels::cpu::pool::{self, Shared};
use crate::kernels::cpu::scratch::with_scratch;
use crate::kernels::cpu::simd::{Int8Tile, LANES, Simd, Sums, TILE_LINES, Tile, with_int8_tile};
use crate::quant::strip::BIAS;
use quantize::{BLOCK, Lines, Side};

/// The most depths that share a scale. A deeper matmul runs in parts, so that the quantized tokens
/// stay in the second-level cache.
pub(super) const DEPTH: usize = 2048;

const TILE_WORDS: usize = size_of::<Tile>() / size_of::<f32>();

/// Runs all the jobs, in one parallel loop for each part of the depth.
pub(super) fn run(left: Operand, jobs: &[Job]) {
    let Some(threads) = threads_for(left, jobs) else {
        return;
    };
    let [tokens, depth] = left.shape();
    let tasks = plan_panels(jobs, tokens, TILE_LINES, threads);
    let x_in_f32 = left.read_rows_in_f32();
    let widths = Vec::from_iter(jobs.iter().map(|job| job.out.stride));
    let mut results_in_f32 = Vec::from_iter(
        widths
            .iter()
            .map(|width| vec![0.0; left.rows_in_f32.len() * width]),
    );
    let shared = Vec::from_iter(
        results_in_f32
            .iter_mut()
            .map(|results| Shared::new(results)),
    );
    for depths in parts(depth) {
        let x = Tokens::quantize(left, depths);
        share_in_order(tasks.len(), threads, &|_| {}, &|index| {
            let (job, task) = &tasks[index];
            // SAFETY: each task has its own tokens of its own columns.
            unsafe {
                // This goes first, since it leaves the weights in cache.
                if x.depths.start == 0 && task.tokens.start == 0 {
                    multiply_in_f32(&x_in_f32, task, shared[*job]);
                }
                x.multiply(task);
            }
        });
    }
    for (Job { out, .. }, results) in jobs.iter().zip(&results_in_f32) {
        for (row, results) in left.rows_in_f32.iter().zip(results.chunks(out.stride)) {
            // SAFETY: the tasks have written every value, and have ended.
            unsafe { out.values.slice(row * out.stride, out.stride) }.copy_from_slice(results);
        }
    }
}

/// Computes a task's columns for all tokens of `x`, as if each were decoded alone.
///
/// # Safety
/// No other task may touch those columns of `results`.
unsafe fn multiply_in_f32(x: &[f32], task: &Task, results: Shared) {
    if x.is_empty() {
        return;
    }
    assert!(task.right.transposed && task.out.write == Write::Replace);
    let out = Output {
        values: results,
        ..task.out
    };
    // SAFETY: promised by the caller.
    unsafe { float::stream(x, task.right.matrix, task.cols.clone(), out) }
}

/// Cuts a depth into parts of about the same size.
pub(super) fn parts(depth: usize) -> impl Iterator<Item = Range<usize>> {
    let len = depth
        .div_ceil(depth.div_ceil(DEPTH))
        .next_multiple_of(BLOCK);
    (0..depth)
        .step_by(len)
        .map(move |start| start..depth.min(start + len))
}

/// A part of the depth of the left side, quantized.
struct Tokens {
    /// The tiles of each panel of 64 tokens in turn, from `skip` on. They start at a cache line.
    words: Vec<f32>,
    skip: usize,
    scales: Vec<f32>,
    depths: Range<usize>,
}

impl Tokens {
    fn quantize(left: Operand, depths: Range<usize>) -> Self {
        let [tokens, _] = left.shape();
        let panels = tokens.div_ceil(PANEL);
        let panel_len = panel_words(&depths);
        let len = panels * panel_len + LANES;
        let mut words: Vec<f32> = Vec::with_capacity(len);
        let skip = words.as_ptr().align_offset(64).min(LANES);
        words.resize(skip, 0.0);
        let mut scales = vec![0.0; panels * PANEL];
        let shared_words = Shared::spare(&mut words, panels * panel_len);
        let shared_scales = Shared::new(&mut scales);
        let biased = with_int8_tile!(m => biases_tokens(m));
        pool::run(panels, |panel| {
            let lines = Lines {
                source: left.flipped(),
                lines: panel * PANEL..tokens.min((panel + 1) * PANEL),
                depths: depths.clone(),
                side: Side::Tokens { biased },
            };
            // SAFETY: each panel has its own part of both.
            let (words, scales) = unsafe {
                (
                    shared_words.cleared(panel * panel_len, panel_len),
                    shared_scales.slice(panel * PANEL, PANEL),
                )
            };
            with_scratch([Lines::stage_len(depths.len())], |[stage]| {
                scales.copy_from_slice(&lines.quantize(cast_slice_mut(words), stage));
            });
        });
        // SAFETY: every panel has been cleared.
        unsafe { words.set_len(skip + panels * panel_len) };
        Self {
            words,
            skip,
            scales,
            depths,
        }
    }

    /// Computes this part of a task.
    ///
    /// # Safety
    /// No other task may touch this one's outputs.
    unsafe fn multiply(&self, task: &Task) {
        let sizes = [
            panel_words(&self.depths),
            Lines::stage_len(self.depths.len()),
        ];
        with_scratch(sizes, |[weights, stage]| {
            let weights: &mut [Tile] = cast_slice_mut(weights);
            let lines = Lines {
                source: task.right,
                lines: task.cols.clone(),
                depths: self.depths.clone(),
                side: Side::Weights,
            };
            // Each side has been multiplied by a Hadamard matrix that is not normalized.
            let scales = lines
                .quantize(weights, stage)
                .map(|scale| scale / BLOCK as f32);
            let mut task = task.clone();
            if self.depths.start > 0 {
                task.out.write = Write::Add;
            }
            // SAFETY: promised by the caller.
            with_int8_tile!(m => unsafe { self.all_tiles(m, &task, weights, &scales) });
        });
    }

    #[inline(always)]
    unsafe fn all_tiles<M: Int8Tile>(
        &self,
        m: M,
        task: &Task,
        weights: &[Tile],
        scales: &[f32; PANEL],
    ) {
        let s = m.vectors();
        let out = task.out;
        let len = weights.len() / 2;
        let x: &[Tile] = cast_slice(&self.words[self.skip..]);
        let [mut sums, mut earlier] = [&mut { Sums::ZERO }, &mut { Sums::ZERO }];
        for (half, col) in task.cols.clone().step_by(TILE_LINES).enumerate() {
            let cols = col..task.cols.end.min(col + TILE_LINES);
            let weights = &weights[half * len..][..len];
            let mut columns = Columns {
                cols: cols.clone(),
                scales: scales.as_chunks().0.as_chunks().0[half],
                corrections: [[0; LANES]; 2],
            };
            if M::BIASES_TOKENS {
                m.multiply(&ONLY_BIAS[..len], weights, [1, cols.len()], sums);
                columns.corrections = cast(sums.0[0]);
                columns
                    .corrections
                    .as_flattened_mut()
                    .iter_mut()
                    .for_each(|sum| *sum = -*sum);
            }
            // Each block of tokens is scaled and written while the next is multiplied.
            let mut unwritten = 0..0;
            for first in task.tokens.clone().step_by(TILE_LINES) {
                let tokens = first..task.tokens.end.min(first + TILE_LINES);
                let x = &x[first / TILE_LINES * len..][..len];
                m.multiply_while(
                    x,
                    weights,
                    [tokens.len(), cols.len()],
                    sums,
                    #[inline(always)]
                    |line| {
                        out.prefetch(first + line, col);
                        out.prefetch(first + line, col + LANES);
                        if line < unwritten.len() {
                            let token = unwritten.start + line;
                            // SAFETY: promised by the caller.
                            unsafe {
                                columns.write::<M>(
                                    s,
                                    &earlier.0[line],
                                    self.scales[token],
                                    out,
                                    token,
                                )
                            }
                        }
                    },
                );
                std::mem::swap(&mut sums, &mut earlier);
                unwritten = tokens;
            }
            for (token, sums) in unwritten.zip(&earlier.0) {
                // SAFETY: promised by the caller.
                unsafe { columns.write::<M>(s, sums, self.scales[token], out, token) }
            }
        }
    }
}

/// Up to 32 columns of a result, and what turns their integer sums into values.
struct Columns {
    cols: Range<usize>,
    scales: [[f32; LANES]; 2],
    /// What takes the tokens' bias out of a sum.
    corrections: [[i32; LANES]; 2],
}

impl Columns {
    /// # Safety
    /// No other task may touch these columns of this token.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn write<M: Int8Tile>(
        &self,
        s: M::S,
        sums: &[[f32; LANES]; 2],
        token_scale: f32,
        out: Output,
        token: usize,
    ) {
        for strip in 0..2 {
            let mut sums = s.load(&sums[strip]);
            if M::BIASES_TOKENS {
                sums = s.add_integers(sums, s.load(cast_ref(&self.corrections[strip])));
            }
            let scale = s.mul(s.load(&self.scales[strip]), s.splat(token_scale));
            let values = s.mul(s.to_float(sums), scale);
            let first = self.cols.start + strip * LANES;
            // SAFETY: promised by the caller. The first branch is the second with its size known.
            unsafe {
                if self.cols.len() == TILE_LINES {
                    out.store(s, token, first..first + LANES, values);
                } else if first < self.cols.end {
                    out.store(s, token, first..self.cols.end.min(first + LANES), values);
                }
            }
        }
    }
}

/// Tokens that are zero but for their bias. Their sums are what the bias adds to any token's.
static ONLY_BIAS: [Tile; 2 * DEPTH / BLOCK] =
    [[[f32::from_le_bytes([BIAS as u8; 4]); LANES]; LANES]; 2 * DEPTH / BLOCK];

/// The words that 64 lines take.
fn panel_words(depths: &Range<usize>) -> usize {
    PANEL / LANES * depths.len().div_ceil(BLOCK) * TILE_WORDS
}

fn biases_tokens<M: Int8Tile>(_: M) -> bool {
    M::BIASES_TOKENS
}
