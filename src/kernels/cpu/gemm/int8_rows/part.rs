//! A part of the depth of one side, quantized.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::hadamard::{BLOCK, rotate_block};
use super::quantize::{Lines, Side};
use crate::kernels::cpu::gemm::kernel::Operand;
use crate::kernels::cpu::gemm::pack::transpose;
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
        let panels = count.div_ceil(PANEL);
        let panel_len = Lines::tile_words(depths.len());
        let mut words: Vec<f32> = Vec::with_capacity(panels * panel_len + LANES);
        let skip = words.as_ptr().align_offset(64).min(LANES);
        words.resize(skip, 0.0);
        let mut scales = vec![0.0; panels * PANEL];
        let shared_words = Shared::spare(&mut words, panels * panel_len);
        let shared_scales = Shared::new(&mut scales);
        pool::run(panels, |panel| {
            let lines = Lines {
                source,
                lines: panel * PANEL..count.min((panel + 1) * PANEL),
                depths: depths.clone(),
                side,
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

    /// Writes these depths of `factors^T * self` to `out`. The sums are taken of the rotated integers,
    /// and only the few results are rotated back.
    pub(super) fn weighted_sums(&self, factors: Matrix, out: &mut [f32]) {
        let (tokens, rank) = (factors.rows, factors.cols);
        let mut factors = transpose(factors);
        for row in factors.chunks_exact_mut(tokens) {
            for (factor, scale) in row.iter_mut().zip(&self.scales) {
                *factor *= scale / BLOCK as f32;
            }
        }
        let stride = out.len() / rank;
        let out = Shared::new(out);
        pool::run(self.depths.len().div_ceil(BLOCK), |block| {
            with_scratch([WIDENED * BLOCK, rank * BLOCK], |[panel, sums]| {
                for first in (0..tokens).step_by(WIDENED) {
                    self.widen(block, first, panel);
                    let matmul = TileMatmul {
                        word: Word::F32,
                        left: Left::rows(&factors[first..], tokens),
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

    /// One block of the integers of [`WIDENED`] tokens from `first` on, as rows of f32.
    fn widen(&self, block: usize, first: usize, panel: &mut [f32]) {
        let len = self.depths.len().div_ceil(BLOCK);
        let tiles = self.tiles()[first / LANES * len + block..]
            .iter()
            .step_by(len);
        let rows = panel.as_chunks_mut::<LANES>().0.as_chunks_mut::<4>().0;
        simd!(s => for (tile, rows) in tiles.zip(rows.chunks_exact_mut(LANES)) {
            for (word, row) in tile.iter().zip(rows) {
                prefetch(std::ptr::from_ref(word).wrapping_add(WIDENED * len));
                let word = if self.side.is_biased() { s.flip_bias(s.load(word)) } else { s.load(word) };
                for (byte, to) in row.iter_mut().enumerate() {
                    s.store(to, s.signed_byte(word, byte));
                }
            }
        });
    }
}
