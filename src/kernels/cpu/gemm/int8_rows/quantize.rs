//! Turning one side of a matmul into [`Tile`]s: a Hadamard rotation of each 64 depths, and then
//! rounding to int8 with one scale for a whole line. A line is a token, or a column of the result.
//!
//! A word holds the depths `i`, `i + 16`, `i + 32` and `i + 48` of its block. Any order serves if both
//! sides share it, and this one takes no shuffles.

use std::ops::Range;

use super::hadamard::{BLOCK, rotate_down, rotate_row};
use crate::kernels::cpu::gemm::kernel::Operand;
use crate::kernels::cpu::gemm::pack::{pack_panel, pack_transposed};
use crate::kernels::cpu::gemm::tile::PANEL;
use crate::kernels::cpu::matrix::{Matrix, with_floats};
use crate::kernels::cpu::simd::{Int8Tile, LANES, Simd, Tile, simd, with_int8_tile};
use crate::quant::strip::{BIAS, ROUND, inverse};

/// How a side is rounded and laid out. The largest magnitude of a line becomes 127.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Tokens {
        is_biased: bool,
    },
    /// If they are bounded, the largest sum of two magnitudes that share half a word becomes 127. That
    /// costs half a bit, and lets AVX2 multiply in three instructions where it would need four.
    Weights {
        are_bounded: bool,
    },
}

/// Up to 64 lines of one side.
pub(super) struct Lines<'a> {
    /// `[depth, lines]`.
    pub(super) source: Operand<'a>,
    pub(super) lines: Range<usize>,
    pub(super) depths: Range<usize>,
    pub(super) side: Side,
}

impl Lines<'_> {
    /// The words of the tiles of 64 lines.
    pub(super) fn tile_words(depth: usize) -> usize {
        Self::stage_len(depth) / 4
    }

    /// The values of working space that [`Lines::quantize`] needs.
    pub(super) fn stage_len(depth: usize) -> usize {
        depth.next_multiple_of(BLOCK) * PANEL
    }

    /// Writes a run of tiles along the depth for each 16 lines, and returns each line's scale. A
    /// missing line's integers are arbitrary.
    pub(super) fn quantize(&self, tiles: &mut [Tile], stage: &mut [f32]) -> [f32; PANEL] {
        let Operand {
            matrix, transposed, ..
        } = self.source;
        let len = self.depths.len().div_ceil(BLOCK);
        let mut scales = [0.0; PANEL];
        let strips = self
            .lines
            .clone()
            .step_by(LANES)
            .zip(tiles.chunks_exact_mut(len));
        let strips = strips.zip(scales.as_chunks_mut::<LANES>().0);
        if transposed && !matrix.is_quantized() {
            for ((first, tiles), scales) in strips {
                self.quantize_rows(matrix, first, tiles, scales, stage);
            }
        } else if transposed {
            // A strip of a quantized matrix has its lines in lanes already, and is read from end to end.
            for ((first, tiles), scales) in strips {
                let lines = first..self.lines.end.min(first + LANES);
                let [largest] = self.rotate_lanes(stage, |depths, block| {
                    pack_transposed(matrix, lines.clone(), depths, block, LANES);
                });
                *scales = self.round_lanes::<1>(stage, 0, largest, tiles);
            }
        } else {
            let largest: [_; PANEL / LANES] = self.rotate_lanes(stage, |depths, block| {
                pack_panel(self.source, depths, self.lines.clone(), block);
            });
            for (strip, ((_, tiles), scales)) in strips.enumerate() {
                *scales =
                    self.round_lanes::<{ PANEL / LANES }>(stage, strip, largest[strip], tiles);
            }
        }
        scales
    }

    /// For 16 lines that are rows of a float matrix.
    fn quantize_rows(
        &self,
        matrix: Matrix,
        first: usize,
        tiles: &mut [Tile],
        scales: &mut [f32; LANES],
        stage: &mut [f32],
    ) {
        assert!(self.lines.end <= matrix.rows && self.depths.end <= matrix.cols);
        let side = self.side;
        let stage = &mut stage.as_chunks_mut().0.as_chunks_mut::<4>().0[..tiles.len()];
        with_floats!(matrix, s, source => {
            for (line, row) in (first..self.lines.end).take(LANES).enumerate() {
                let start = row * matrix.stride + self.depths.start;
                // SAFETY: the row and its depths were checked above.
                let largest = unsafe { rotate_row(s, source, start, self.depths.len(), side, stage) };
                scales[line] = largest / 127.0;
                let factor = s.splat(inverse(scales[line]));
                for (block, tile) in stage.iter().zip(tiles.iter_mut()) {
                    let word = side.round(s, [&block[0], &block[1], &block[2], &block[3]], factor);
                    s.store(&mut tile[line], word);
                }
            }
            if let Side::Weights { .. } = side {
                transpose_tiles(s, tiles);
            }
        });
    }

    /// For `N` strips whose lines lie across the lanes. `read` fills a block with `[depth, lines]`.
    /// Leaves the rotated blocks in `stage`, and returns each line's [`Side::magnitude`].
    fn rotate_lanes<const N: usize>(
        &self,
        stage: &mut [f32],
        read: impl Fn(Range<usize>, &mut [f32]),
    ) -> [[f32; LANES]; N] {
        let side = self.side;
        let strips = N.min(self.lines.len().div_ceil(LANES));
        let mut largest = [[0.0; LANES]; N];
        let blocks = stage
            .as_chunks_mut()
            .0
            .as_chunks_mut::<N>()
            .0
            .as_chunks_mut::<BLOCK>()
            .0;
        for (start, block) in self.depths.clone().step_by(BLOCK).zip(blocks) {
            let depths = start..self.depths.end.min(start + BLOCK);
            let (values, padding) = block.split_at_mut(depths.len());
            read(depths, values.as_flattened_mut().as_flattened_mut());
            padding.fill([[0.0; LANES]; N]);
            simd!(s => for (strip, largest) in largest.iter_mut().enumerate().take(strips) {
                let top = rotate_down(s, block, strip, side, s.load(largest));
                s.store(largest, top);
            });
        }
        largest
    }

    /// Rounds one of the `N` strips that [`Lines::rotate_lanes`] left, and returns its scales.
    fn round_lanes<const N: usize>(
        &self,
        stage: &[f32],
        strip: usize,
        largest: [f32; LANES],
        tiles: &mut [Tile],
    ) -> [f32; LANES] {
        let side = self.side;
        let scales = largest.map(|largest| largest / 127.0);
        let blocks = stage
            .as_chunks()
            .0
            .as_chunks::<N>()
            .0
            .as_chunks::<BLOCK>()
            .0;
        simd!(s => {
            let factors = s.load(&scales.map(inverse));
            for (block, tile) in blocks.iter().zip(tiles.iter_mut()) {
                for (word, to) in tile.iter_mut().enumerate() {
                    let depth = |part: usize| &block[word + part * LANES][strip];
                    s.store(to, side.round(s, [depth(0), depth(1), depth(2), depth(3)], factors));
                }
            }
            if let Side::Tokens { .. } = side {
                transpose_tiles(s, tiles);
            }
        });
        scales
    }
}

impl Side {
    /// The tokens and the weights, as the current instruction set takes them.
    pub(super) fn current() -> [Self; 2] {
        fn of<M: Int8Tile>(_: M) -> [Side; 2] {
            [
                Side::Tokens {
                    is_biased: M::BIASES_TOKENS,
                },
                Side::Weights {
                    are_bounded: M::BOUNDS_WEIGHTS,
                },
            ]
        }
        with_int8_tile!(m => of(m))
    }

    #[inline(always)]
    pub(super) fn is_biased(self) -> bool {
        self == Self::Tokens { is_biased: true }
    }

    /// What must fit 127, of two values that share half a word. A NaN wins, so it reaches the scale.
    #[inline(always)]
    pub(super) fn magnitude<S: Simd>(self, s: S, first: S::V, second: S::V) -> S::V {
        match self {
            Self::Weights { are_bounded: true } => s.abs(s.add(s.abs(first), s.abs(second))),
            _ => s.max_integers(s.abs(first), s.abs(second)),
        }
    }

    /// Words of four values each, times `factors`.
    #[inline(always)]
    fn round<S: Simd>(self, s: S, values: [&[f32; LANES]; 4], factors: S::V) -> S::V {
        let mut parts = [s.splat(ROUND + if self.is_biased() { BIAS as f32 } else { 0.0 }); 4];
        for (part, values) in parts.iter_mut().zip(values) {
            *part = s.fma(s.load(values), factors, *part);
        }
        s.join_bytes(parts)
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn transpose_tiles<S: Simd>(s: S, tiles: &mut [Tile]) {
    for tile in tiles {
        let mut rows = [s.splat(0.0); LANES];
        for i in 0..LANES {
            rows[i] = s.load(&tile[i]);
        }
        s.transpose(&mut rows);
        for i in 0..LANES {
            s.store(&mut tile[i], rows[i]);
        }
    }
}
