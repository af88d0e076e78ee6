//! A part of the depth of one side, quantized.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use itertools::izip;

use super::hadamard::{BLOCK, rotate_block};
use super::quantize::{Lines, Side};
use crate::kernels::cpu::gemm::float::F32;
use crate::kernels::cpu::gemm::kernel::{Kernel, Operand};
use crate::kernels::cpu::gemm::tile::{Left, PANEL, TileMatmul};
use crate::kernels::cpu::gemm::word::Word;
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::cpu::pool::{self, Shared};
use crate::kernels::cpu::scratch::with_scratch;
use crate::kernels::cpu::simd::{LANES, Simd, Tile, prefetch, simd};

/// The tokens that are widened at a time. They stay in the first-level cache.
const WIDENED: usize = 64;

pub(super) struct Part {
    /// A run of tiles for each 16 lines, from `skip` on, where a cache line starts.
    words: Vec<f32>,
    skip: usize,
    pub(super) side: Side,
    pub(super) scales: Vec<f32>,
    pub(super) depths: Range<usize>,
}

impl Part {
    /// `source` is `[depth, lines]`.
    pub(super) fn new(source: Operand, depths: Range<usize>, side: Side) -> Self {
        let [_, count] = source.shape();
        // A line that is a row is read by itself, so a task may be as small as a strip.
        let task_lines = if source.transposed { LANES } else { PANEL };
        let task_len = Lines::tile_words(depths.len()) / (PANEL / task_lines);
        let tasks = count.next_multiple_of(PANEL) / task_lines;
        let mut words: Vec<f32> = Vec::with_capacity(tasks * task_len + LANES);
        let skip = words.as_ptr().align_offset(64).min(LANES);
        words.resize(skip, 0.0);
        let mut scales = vec![0.0; tasks * task_lines];
        let shared_words = Shared::spare(&mut words, tasks * task_len);
        let shared_scales = Shared::new(&mut scales);
        pool::run(tasks, |task| {
            // A task in the padding of the last panel has no lines, and only clears its part.
            let first = task * task_lines;
            let lines = Lines {
                source,
                lines: first..count.min(first + task_lines),
                depths: depths.clone(),
                side,
            };
            // SAFETY: each task has its own part of both.
            let (words, scales) = unsafe {
                (
                    shared_words.cleared(task * task_len, task_len),
                    shared_scales.slice(first, task_lines),
                )
            };
            with_scratch([Lines::stage_len(depths.len())], |[stage]| {
                scales.copy_from_slice(&lines.quantize(cast_slice_mut(words), stage)[..task_lines]);
            });
        });
        // SAFETY: every task has cleared its part.
        unsafe { words.set_len(skip + tasks * task_len) };
        Self {
            words,
            skip,
            side,
            scales,
            depths,
        }
    }

    pub(super) fn tiles(&self) -> &[Tile] {
        cast_slice(&self.words[self.skip..])
    }

    /// The tiles and the scales of the panel that starts at `line`.
    pub(super) fn panel(&self, line: usize) -> (&[Tile], &[f32]) {
        let len = PANEL / LANES * self.depths.len().div_ceil(BLOCK);
        (
            &self.tiles()[line / PANEL * len..][..len],
            &self.scales[line..][..PANEL],
        )
    }

    /// Writes these depths of `factors^T * self` to `out`. The sums are taken of the rotated values,
    /// and only the few results are rotated back.
    pub(super) fn weighted_sums(&self, factors: Matrix, out: &mut [f32]) {
        let (tokens, rank) = (factors.rows, factors.cols);
        let factors = F32::pack(factors.into()).words;
        let stride = out.len() / rank;
        let out = Shared::new(out);
        pool::run(self.depths.len().div_ceil(BLOCK), |block| {
            with_scratch([WIDENED * BLOCK, rank * BLOCK], |[panel, sums]| {
                for first in (0..tokens).step_by(WIDENED) {
                    self.widen(block, first, panel);
                    let matmul = TileMatmul {
                        word: Word::F32,
                        left: Left::columns(&factors[first * rank..], rank),
                        panel,
                        panel_stride: BLOCK,
                        rows: rank,
                        depth: WIDENED.min(tokens - first),
                        width: BLOCK,
                        accumulate: first > 0,
                    };
                    matmul.write(sums, BLOCK);
                }
                let start = self.depths.start + block * BLOCK;
                let len = BLOCK.min(self.depths.end - start);
                for (row, sums) in sums.as_chunks_mut().0.iter_mut().enumerate() {
                    rotate_block(sums);
                    // SAFETY: each task has its own block of columns.
                    unsafe { out.slice(row * stride + start, len) }.copy_from_slice(&sums[..len]);
                }
            });
        });
    }

    /// One block of [`WIDENED`] tokens from `first` on, as rows of f32. They are divided by [`BLOCK`], which
    /// the two rotations multiply by.
    fn widen(&self, block: usize, first: usize, panel: &mut [f32]) {
        let len = self.depths.len().div_ceil(BLOCK);
        let tiles = self.tiles()[first / LANES * len + block..]
            .iter()
            .step_by(len);
        let rows = panel.as_chunks_mut::<LANES>().0.as_chunks_mut::<4>().0;
        let scales = self.scales[first..].as_chunks::<LANES>().0;
        simd!(s => for (tile, rows, scales) in izip!(tiles, rows.chunks_exact_mut(LANES), scales) {
            for (word, row, scale) in izip!(tile, rows, scales) {
                let scale = s.splat(scale / BLOCK as f32);
                prefetch(std::ptr::from_ref(word).wrapping_add(WIDENED * len));
                let word = if self.side.is_biased() { s.flip_bias(s.load(word)) } else { s.load(word) };
                for (byte, to) in row.iter_mut().enumerate() {
                    s.store(to, s.mul(s.signed_byte(word, byte), scale));
                }
            }
        });
    }
}
