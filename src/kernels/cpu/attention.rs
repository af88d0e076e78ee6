//! Attention that never builds the score matrix, and reads keys and values where they lie.
//!
//! The query heads that share a key head are folded into the query axis. A tile of 64 folded
//! queries lies across the vector lanes, so the running softmax needs no horizontal operation, and
//! walks only the keys that it can see.

use std::ops::Range;

use super::dot::Dots;
use super::matrix::{Matrix, Values};
use super::pool::{self, Shared};
use super::scratch::with_scratch;
use super::simd::{LANES, Simd, simd};
use super::softmax::{exponentiate, largest};
use super::tile::{Left, PANEL, Product};

/// Keys per step of a tile: a whole number of microkernel rows, with scores that stay in the
/// first-level cache.
pub(super) const KEY_BLOCK: usize = 96;
/// Keys per task when decoding.
const KEY_CHUNK: usize = 256;

/// Queries and results are `[batch, seq, heads, dim]`.
#[derive(Clone, Copy)]
pub(crate) struct Attention<'a> {
    pub(crate) queries: &'a [f32],
    pub(crate) keys: &'a [f32],
    pub(crate) values: &'a [f32],
    pub(crate) shape: [usize; 4],
    pub(crate) key_heads: usize,
    /// The distance between batch rows, heads and positions of the keys and values.
    pub(crate) key_strides: [usize; 3],
    /// The keys that each query position sees, `[batch, seq]`. None is empty, and neither end ever
    /// moves back.
    pub(crate) visible: &'a [Range<usize>],
}

/// Up to 64 folded queries of one key head.
pub(super) struct Tile {
    /// Each query's index in `[batch, seq, heads]`.
    pub(super) rows: Vec<usize>,
    /// Where this head's keys and values start.
    pub(super) key_offset: usize,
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
        panel.fill(0.0);
        for (lane, row) in self.rows.iter().enumerate() {
            for (to, value) in panel
                .chunks_exact_mut(PANEL)
                .zip(&source[row * dim..][..dim])
            {
                to[lane] = value * scale;
            }
        }
    }

    /// The reverse of [`Tile::spread`], with a scale for each lane.
    ///
    /// # Safety
    /// No other task may touch this tile's rows of `out`.
    pub(super) unsafe fn collect(&self, panel: &[f32], scale: impl Fn(usize) -> f32, out: Shared) {
        let dim = panel.len() / PANEL;
        for (lane, row) in self.rows.iter().enumerate() {
            // SAFETY: promised by the caller.
            let out = unsafe { out.slice(row * dim, dim) };
            let scale = scale(lane);
            out.iter_mut()
                .zip(panel.chunks_exact(PANEL))
                .for_each(|(to, from)| *to = from[lane] * scale);
        }
    }

    pub(super) fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        self.keys
            .clone()
            .step_by(KEY_BLOCK)
            .map(|start| start..self.keys.end.min(start + KEY_BLOCK))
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
            let key = s.splat((key - self.keys.start) as f32);
            let blocked = s.splat(f32::NEG_INFINITY);
            for (i, scores) in row[..self.width()].as_chunks_mut().0.iter_mut().enumerate() {
                let kept = s.if_less(key, s.load(&after[i]), s.load(scores), blocked);
                s.store(scores, s.if_less(key, s.load(&first[i]), blocked, kept));
            }
        });
    }
}

impl Attention<'_> {
    pub(super) fn group(&self) -> usize {
        self.shape[2] / self.key_heads
    }

    pub(super) fn scale(&self) -> f32 {
        (self.shape[3] as f32).sqrt().recip()
    }

    pub(super) fn tiles_per_head(&self) -> usize {
        (self.shape[1] * self.group()).div_ceil(PANEL)
    }

    /// `head` counts key heads through the whole batch.
    pub(super) fn tile(&self, head: usize, index: usize) -> Tile {
        let [_, seq, heads, _] = self.shape;
        let group = self.group();
        let batch = head / self.key_heads;
        let head = head % self.key_heads;
        let folded = index * PANEL..(seq * group).min((index + 1) * PANEL);
        let rows: Vec<usize> = folded
            .map(|i| (batch * seq + i / group) * heads + head * group + i % group)
            .collect();
        let seen = |lane: usize| &self.visible[rows[lane.min(rows.len() - 1)] / heads];
        let keys = seen(0).start..seen(PANEL).end;
        let bounds = [
            std::array::from_fn(|lane| (seen(lane).start - keys.start) as f32),
            std::array::from_fn(|lane| (seen(lane).end - keys.start) as f32),
        ];
        let key_offset = batch * self.key_strides[0] + head * self.key_strides[1];
        Tile {
            common: seen(PANEL).start..seen(0).end,
            rows,
            key_offset,
            keys,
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
        let stride = self.key_strides[2];
        let left = Left::rows(&source[tile.key_offset + block.start * stride..], stride);
        let rows = block.len();
        let depth = self.shape[3];
        let width = tile.width();
        Product {
            left,
            panel,
            panel_stride: PANEL,
            rows,
            depth,
            width,
            accumulate: false,
        }
        .write(out, PANEL);
    }

    /// `out[.., lane] += source[key] * panel[key, lane]`, summed over the block's keys.
    pub(super) fn mix(
        &self,
        tile: &Tile,
        source: &[f32],
        block: &Range<usize>,
        panel: &[f32],
        out: &mut [f32],
    ) {
        let stride = self.key_strides[2];
        let left = Left::columns(&source[tile.key_offset + block.start * stride..], stride);
        let rows = self.shape[3];
        let depth = block.len();
        let width = tile.width();
        Product {
            left,
            panel,
            panel_stride: PANEL,
            rows,
            depth,
            width,
            accumulate: true,
        }
        .write(out, PANEL);
    }

    /// The result, and for each query the log of its softmax's denominator.
    pub(crate) fn forward(&self) -> (Vec<f32>, Vec<f32>) {
        let [batch, seq, heads, dim] = self.shape;
        let mut out = vec![0.0; self.queries.len()];
        let mut log_sums = vec![0.0; batch * seq * heads];
        if seq * self.group() <= LANES && dim.is_multiple_of(LANES) {
            self.decode(&mut out, &mut log_sums);
            return (out, log_sums);
        }
        let shared_out = Shared::new(&mut out);
        let shared_sums = Shared::new(&mut log_sums);
        let tiles = self.tiles_per_head();
        pool::run(batch * self.key_heads * tiles, |task| {
            // Late tiles see the most keys, so they go first.
            let tile = self.tile(task / tiles, tiles - 1 - task % tiles);
            with_scratch(
                [dim * PANEL, dim * PANEL, KEY_BLOCK * PANEL],
                |[queries, mixed, scores]| {
                    tile.spread(self.queries, self.scale(), queries);
                    mixed.fill(0.0);
                    let mut running = Running {
                        top: [f32::MIN; PANEL],
                        total: [0.0; PANEL],
                    };
                    for block in tile.blocks() {
                        self.score(&tile, self.keys, &block, queries, scores);
                        tile.mask(&block, scores);
                        running.absorb(&mut scores[..block.len() * PANEL], tile.width(), mixed);
                        self.mix(&tile, self.values, &block, scores, mixed);
                    }
                    // SAFETY: each query belongs to one tile.
                    unsafe {
                        tile.collect(mixed, |lane| running.total[lane].recip(), shared_out);
                        for (lane, &row) in tile.rows.iter().enumerate() {
                            shared_sums.slice(row, 1)[0] =
                                running.top[lane] + running.total[lane].ln();
                        }
                    }
                },
            );
        });
        (out, log_sums)
    }

    /// Too few queries to fill the lanes: the lanes run along each key, and the keys are shared out
    /// in chunks.
    fn decode(&self, out: &mut [f32], log_sums: &mut [f32]) {
        let dim = self.shape[3];
        let group = self.group();
        let stride = self.key_strides[2];
        let chunks = self
            .visible
            .iter()
            .map(|seen| seen.len().div_ceil(KEY_CHUNK))
            .max()
            .unwrap_or(0);
        // Each task leaves, for each head of its group, a mixed value, the top score and the total
        // weight.
        let part = dim + 2;
        let tasks = self.visible.len() * self.key_heads * chunks;
        let mut parts = vec![0.0; tasks * group * part];
        let shared = Shared::new(&mut parts);
        pool::run(tasks, |task| {
            let unit = task / chunks;
            let chunk = task % chunks;
            let position = unit / self.key_heads;
            let head = unit % self.key_heads;
            // SAFETY: each task has its own part.
            let result = unsafe { shared.slice(task * group * part, group * part) };
            let start = self.visible[position].start + chunk * KEY_CHUNK;
            let count = self.visible[position]
                .end
                .saturating_sub(start)
                .min(KEY_CHUNK);
            if count == 0 {
                return result
                    .chunks_exact_mut(part)
                    .for_each(|result| result[dim] = f32::MIN);
            }
            let offset = position / self.shape[1] * self.key_strides[0]
                + head * self.key_strides[1]
                + start * stride;
            with_scratch([group * KEY_CHUNK], |[scores]| {
                let x = &self.queries[unit * group * dim..][..group * dim];
                let matrix = Matrix::strided(Values::F32(&self.keys[offset..]), count, dim, stride);
                let out = Shared::new(scores);
                // SAFETY: the scores are this task's own.
                unsafe {
                    Dots {
                        x,
                        matrix,
                        rows: 0..count,
                        out,
                        stride: KEY_CHUNK,
                        accumulate: false,
                    }
                    .write()
                };
                for (scores, result) in scores
                    .chunks_exact_mut(KEY_CHUNK)
                    .zip(result.chunks_exact_mut(part))
                {
                    let top = largest(&scores[..count]);
                    result[dim] = top * self.scale();
                    result[dim + 1] = exponentiate(&mut scores[..count], top, self.scale());
                }
                for col in (0..dim).step_by(PANEL) {
                    let left = Left::rows(scores, KEY_CHUNK);
                    let panel = &self.values[offset + col..];
                    let width = PANEL.min(dim - col);
                    Product {
                        left,
                        panel,
                        panel_stride: stride,
                        rows: group,
                        depth: count,
                        width,
                        accumulate: false,
                    }
                    .write(&mut result[col..], part);
                }
            });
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
}

/// Each lane's top score so far, and its total weight relative to that.
struct Running {
    top: [f32; PANEL],
    total: [f32; PANEL],
}

impl Running {
    /// Turns a block of scores into weights, and rescales what was mixed under the old top score.
    fn absorb(&mut self, scores: &mut [f32], width: usize, mixed: &mut [f32]) {
        simd!(s => for lane in (0..width).step_by(LANES) {
            let at = || lane..lane + LANES;
            let old_top = s.load_some(&self.top[at()], 0.0);
            let mut top = old_top;
            for row in scores.chunks_exact(PANEL) {
                top = s.max(s.load_some(&row[at()], 0.0), top);
            }
            let shrink = s.exp(s.sub(old_top, top));
            let mut total = s.splat(0.0);
            for row in scores.chunks_exact_mut(PANEL) {
                let weight = s.exp(s.sub(s.load_some(&row[at()], 0.0), top));
                s.store_some(&mut row[at()], weight);
                total = s.add(total, weight);
            }
            for row in mixed.chunks_exact_mut(PANEL) {
                let shrunk = s.mul(s.load_some(&row[at()], 0.0), shrink);
                s.store_some(&mut row[at()], shrunk);
            }
            let total = s.fma(s.load_some(&self.total[at()], 0.0), shrink, total);
            s.store_some(&mut self.total[at()], total);
            s.store_some(&mut self.top[at()], top);
        });
    }
}
