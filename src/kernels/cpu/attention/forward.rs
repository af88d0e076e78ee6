//! The forward pass, tile by tile, with a running softmax.

use std::borrow::Cow;

use super::format::KvFormat;
use super::inputs::{Attention, ByKey, in_one_sequence};
use super::int8::is_long;
use super::tile::{KEY_BLOCK, Tile, rows_of};
use crate::device::threads;
use crate::kernels::cpu::gemm::{FEW_TOKENS, PANEL, Word, rotate_rows};
use crate::kernels::cpu::pool::{self, Shared};
use crate::kernels::cpu::scratch::with_scratch;
use crate::kernels::cpu::simd::{LANES, Simd, simd};

impl Attention<'_> {
    /// The result, and for each query the log of its softmax's denominator.
    pub(crate) fn forward(&self) -> (Vec<f32>, Vec<f32>) {
        let [batch, seq, heads, dim] = self.shape;
        let is_rotated = self.format == KvFormat::Q8;
        let mut queries = Cow::from(self.queries);
        if is_rotated {
            rotate_rows(queries.to_mut(), dim);
        }
        let own = Attention {
            queries: &queries,
            ..*self
        };
        let mut out = pool::zeros(queries.len());
        let mut log_sums = vec![0.0; batch * seq * heads];
        if seq <= FEW_TOKENS && dim.is_multiple_of(LANES) {
            own.decode(threads(), &mut out, &mut log_sums);
        } else if self.allows_int8 && dim.is_multiple_of(LANES) && self.visible.iter().any(is_long)
        {
            own.in_runs(&mut out, &mut log_sums);
        } else {
            own.in_floats(&mut out, &mut log_sums);
        }
        if is_rotated {
            rotate_rows(&mut out, dim);
        }
        (out, log_sums)
    }

    /// Cuts the queries into runs of one sequence that all take int8, or all floats. A query that sees back to
    /// its sequence's start then has the same result however its prompt is cut.
    fn in_runs(&self, out: &mut [f32], log_sums: &mut [f32]) {
        let [_, seq, heads, dim] = self.shape;
        let mut first = 0;
        for (row, visible) in self.visible.chunks(seq).enumerate() {
            for run in visible.chunk_by(|a, b| in_one_sequence(a, b) && is_long(a) == is_long(b)) {
                let rows = first..first + run.len() * heads;
                let values = rows.start * dim..rows.end * dim;
                first = rows.end;
                let part = Attention {
                    queries: &self.queries[values.clone()],
                    keys: self.stored(self.keys, row * self.key_heads, 0),
                    values: self.stored(self.values, row * self.key_heads, 0),
                    shape: [1, run.len(), heads, dim],
                    visible: run,
                    ..*self
                };
                if is_long(&run[0]) {
                    part.in_int8(&mut out[values], &mut log_sums[rows]);
                } else {
                    part.in_floats(&mut out[values], &mut log_sums[rows]);
                }
            }
        }
    }

    /// A cache in a format that no matmul reads is converted first.
    fn in_floats(&self, out: &mut [f32], log_sums: &mut [f32]) {
        if self.format == self.word.into() {
            return self.in_tiles(out, log_sums);
        }
        let (seen, dim) = (self.seen_keys(), self.shape[3]);
        let converted = Attention {
            keys: &self.to_words(self.keys, &seen),
            values: &self.to_words(self.values, &seen),
            format: self.word.into(),
            key_strides: [self.key_heads * seen.len() * dim, seen.len() * dim, dim],
            visible: &self.visible_from(seen.start),
            ..*self
        };
        converted.in_tiles(out, log_sums);
    }

    fn in_tiles(&self, out: &mut [f32], log_sums: &mut [f32]) {
        let shared = [Shared::new(out), Shared::new(log_sums)];
        let values = self.by_key(self.values);
        // SAFETY: each query belongs to one tile.
        self.for_each_tile(|tile| unsafe { self.forward_tile(tile, &values, shared) });
    }

    /// # Safety
    /// No other task may touch the results of this tile's queries.
    unsafe fn forward_tile(&self, tile: &Tile, values: &ByKey, [out, log_sums]: [Shared; 2]) {
        let across = self.shape[3] * PANEL;
        let block = KEY_BLOCK * PANEL;
        let sizes = [across, across / 2, across, block, block / 2];
        with_scratch(
            sizes,
            |[queries, query_words, mixed, scores, score_words]| {
                tile.spread(self.queries, self.scale(), queries);
                let queries = self.word.down_columns(queries, PANEL, query_words);
                mixed.fill(0.0);
                let mut running = Running {
                    top: [f32::MIN; PANEL],
                    total: [0.0; PANEL],
                };
                for keys in tile.blocks() {
                    let scores = &mut scores[..keys.len() * PANEL];
                    self.score(tile, self.keys, &keys, queries, scores);
                    tile.mask(&keys, scores);
                    match self.word {
                        Word::F32 => running.absorb::<false>(scores, tile.width(), mixed),
                        Word::Bf16Pair => running.absorb::<true>(scores, tile.width(), mixed),
                    }
                    let weights = self.word.down_columns(scores, PANEL, score_words);
                    self.mix(tile, values, &keys, weights, mixed);
                }
                // SAFETY: promised by the caller.
                unsafe {
                    tile.collect(mixed, &running.total.map(f32::recip), out);
                    for (lane, &row) in tile.rows.iter().enumerate() {
                        log_sums.slice(row, 1)[0] = running.top[lane] + running.total[lane].ln();
                    }
                }
            },
        );
    }
}

/// Each lane's top score so far, and its total weight relative to that.
struct Running {
    top: [f32; PANEL],
    total: [f32; PANEL],
}

impl Running {
    /// Turns a block of scores into weights, and rescales what was mixed under the old top score.
    /// `ROUGH` is for weights that will be rounded to bf16.
    fn absorb<const ROUGH: bool>(&mut self, scores: &mut [f32], width: usize, mixed: &mut [f32]) {
        let scores = rows_of(scores);
        let mixed = rows_of(mixed);
        simd!(s => for vector in 0..width / LANES {
            let kept_top = &mut self.top.as_chunks_mut().0[vector];
            let kept_total = &mut self.total.as_chunks_mut().0[vector];
            let old_top = s.load(kept_top);
            // Two maxima, so that each need not wait for the one before.
            let mut tops = [old_top; 2];
            for two in scores.chunks(2) {
                tops[0] = s.max(s.load(&two[0][vector]), tops[0]);
                tops[1] = s.max(s.load(&two[two.len() - 1][vector]), tops[1]);
            }
            let top = s.max(tops[0], tops[1]);
            let mut total = s.splat(0.0);
            for row in scores.iter_mut() {
                let below_top = s.sub(s.load(&row[vector]), top);
                let weight = if ROUGH { s.rough_exp(below_top) } else { s.exp(below_top) };
                s.store(&mut row[vector], weight);
                total = s.add(total, weight);
            }
            let shrink = s.exp(s.sub(old_top, top));
            if s.lanes(top) != *kept_top {
                for row in mixed.iter_mut() {
                    let shrunk = s.mul(s.load(&row[vector]), shrink);
                    s.store(&mut row[vector], shrunk);
                }
            }
            let total = s.fma(s.load(kept_total), shrink, total);
            s.store(kept_total, total);
            s.store(kept_top, top);
        });
    }
}
