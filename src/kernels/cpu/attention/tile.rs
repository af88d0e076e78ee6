//! A tile of queries: which they are, which keys they see, and their two matmuls.

use std::array::from_fn;
use std::ops::Range;

use super::inputs::{Attention, ByKey, in_one_sequence};
use crate::kernels::cpu::gemm::{PANEL, TileMatmul};
use crate::kernels::cpu::pool::{self, Shared};
use crate::kernels::cpu::simd::{LANES, Simd, prefetch, simd};

/// Keys per step of a tile: a whole number of microkernel rows, with scores that stay in the
/// first-level cache.
pub(super) const KEY_BLOCK: usize = 96;

/// Up to 64 folded queries of one key head.
pub(super) struct Tile {
    /// Each query's index in `[batch, seq, heads]`.
    pub(super) rows: Vec<usize>,
    /// Counted through the whole batch.
    pub(super) head: usize,
    /// The keys that any of the queries sees.
    pub(super) keys: Range<usize>,
    /// The keys that all of them see.
    common: Range<usize>,
    /// Each lane's first visible key and the one after its last, counted from `keys.start`.
    bounds: [[f32; PANEL]; 2],
}

impl Tile {
    /// The lanes in use, rounded up to whole vectors.
    pub(super) fn width(&self) -> usize {
        self.rows.len().next_multiple_of(LANES)
    }

    /// Lays this tile's rows of `source` across the lanes of `panel`.
    pub(super) fn spread(&self, source: &[f32], scale: f32, panel: &mut [f32]) {
        let dim = panel.len() / PANEL;
        for row in &self.rows {
            for value in source[row * dim..][..dim].iter().step_by(LANES) {
                prefetch(value);
            }
        }
        simd!(s => for (lane, rows) in (0..).step_by(LANES).zip(self.rows.chunks(LANES)) {
            for first in (0..dim).step_by(LANES) {
                let mut block = [s.splat(0.0); LANES];
                for (vector, row) in block.iter_mut().zip(rows) {
                    let values = &source[row * dim + first..(row + 1) * dim];
                    *vector = s.mul(s.load_some(values, 0.0), s.splat(scale));
                }
                s.transpose(&mut block);
                for (vector, to) in block.iter().zip(panel[first * PANEL..].chunks_exact_mut(PANEL)) {
                    s.store_some(&mut to[lane..], *vector);
                }
            }
        });
    }

    /// The reverse of [`Tile::spread`], with a scale for each lane.
    ///
    /// # Safety
    /// No other task may touch this tile's rows of `out`.
    pub(super) unsafe fn collect(&self, panel: &[f32], scales: &[f32; PANEL], out: Shared) {
        let dim = panel.len() / PANEL;
        simd!(s => for (lane, rows) in (0..).step_by(LANES).zip(self.rows.chunks(LANES)) {
            let scales = s.load_some(&scales[lane..], 0.0);
            for first in (0..dim).step_by(LANES) {
                let mut block = [s.splat(0.0); LANES];
                for (vector, from) in block.iter_mut().zip(panel[first * PANEL..].chunks_exact(PANEL)) {
                    *vector = s.mul(s.load_some(&from[lane..], 0.0), scales);
                }
                s.transpose(&mut block);
                for (vector, row) in block.iter().zip(rows) {
                    // SAFETY: promised by the caller.
                    s.store_some(unsafe { out.slice(row * dim + first, dim - first) }, *vector);
                }
            }
        });
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        blocks(self.keys.clone())
    }

    /// Sets the scores of blocked keys to minus infinity.
    pub(super) fn mask(&self, block: &Range<usize>, scores: &mut [f32]) {
        let [first, after] = self
            .bounds
            .each_ref()
            .map(|bounds| bounds.as_chunks::<LANES>().0);
        simd!(s => for (key, row) in block.clone().zip(scores.chunks_exact_mut(PANEL)) {
            if self.common.contains(&key) {
                continue;
            }
            let key = s.splat(key.wrapping_sub(self.keys.start).cast_signed() as f32);
            let blocked = s.splat(f32::NEG_INFINITY);
            for (i, scores) in row[..self.width()].as_chunks_mut().0.iter_mut().enumerate() {
                let kept = s.if_less(key, s.load(&after[i]), s.load(scores), blocked);
                s.store(scores, s.if_less(key, s.load(&first[i]), blocked, kept));
            }
        });
    }
}

pub(super) fn blocks(keys: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = keys.end;
    keys.step_by(KEY_BLOCK)
        .map(move |start| start..end.min(start + KEY_BLOCK))
}

/// A panel's rows, each as vectors.
pub(super) fn rows_of(panel: &mut [f32]) -> &mut [[[f32; LANES]; PANEL / LANES]] {
    panel.as_chunks_mut().0.as_chunks_mut().0
}

impl Attention<'_> {
    /// Runs `body` on every tile, in parallel.
    pub(super) fn for_each_tile(&self, body: impl Fn(&Tile) + Sync) {
        let ranges = self.tile_ranges();
        let mut tiles = Vec::new();
        for head in 0..self.shape[0] * self.key_heads {
            // Late tiles see the most keys, so they go first.
            let own = ranges[head / self.key_heads].iter().rev();
            tiles.extend(own.map(|folded| (head, folded)));
        }
        pool::run(tiles.len(), |task| {
            let (head, folded) = tiles[task];
            body(&self.tile(head, folded.clone()));
        });
    }

    /// For each batch row, the folded queries of each tile. No tile spans two packed sequences, so that
    /// a sequence is summed in the same order wherever it stands.
    pub(super) fn tile_ranges(&self) -> Vec<Vec<Range<usize>>> {
        let of_row = |visible: &[Range<usize>]| {
            let mut tiles = Vec::new();
            let mut first = 0;
            for sequence in visible.chunk_by(in_one_sequence) {
                let end = first + sequence.len() * self.group();
                tiles.extend(
                    (first..end)
                        .step_by(PANEL)
                        .map(|start| start..end.min(start + PANEL)),
                );
                first = end;
            }
            tiles
        };
        self.visible.chunks(self.shape[1]).map(of_row).collect()
    }

    /// `head` counts key heads through the whole batch.
    pub(super) fn tile(&self, head: usize, folded: Range<usize>) -> Tile {
        let [_, seq, heads, _] = self.shape;
        let group = self.group();
        let batch = head / self.key_heads;
        let first_head = head % self.key_heads * group;
        let rows: Vec<usize> = folded
            .map(|i| (batch * seq + i / group) * heads + first_head + i % group)
            .collect();
        let seen = |lane: usize| &self.visible[rows[lane.min(rows.len() - 1)] / heads];
        let first = seen(0).start;
        let bounds = [
            from_fn(|lane| (seen(lane).start - first) as f32),
            from_fn(|lane| (seen(lane).end - first) as f32),
        ];
        Tile {
            keys: first..seen(PANEL).end,
            common: seen(PANEL).start..seen(0).end,
            rows,
            head,
            bounds,
        }
    }

    /// `out[key, lane] = source[key] . panel[.., lane]`, where `source` is the keys or the values.
    pub(super) fn score(
        &self,
        tile: &Tile,
        source: &[f32],
        block: &Range<usize>,
        panel: &[f32],
        out: &mut [f32],
    ) {
        let matmul = TileMatmul {
            word: self.word,
            left: self.by_dim(source, tile.head, block.start),
            panel,
            panel_stride: PANEL,
            rows: block.len(),
            depth: self.word.count(self.shape[3]),
            width: tile.width(),
            accumulate: false,
        };
        matmul.write(out, PANEL);
    }

    /// `out[.., lane] += source[key] * panel[key, lane]`, summed over the block's keys.
    pub(super) fn mix(
        &self,
        tile: &Tile,
        source: &ByKey,
        block: &Range<usize>,
        panel: &[f32],
        out: &mut [f32],
    ) {
        let matmul = TileMatmul {
            word: self.word,
            left: source.starting_at(tile.head, block.start),
            panel,
            panel_stride: PANEL,
            rows: self.shape[3],
            depth: self.word.count(block.len()),
            width: tile.width(),
            accumulate: true,
        };
        matmul.write(out, PANEL);
    }
}
