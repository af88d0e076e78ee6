//! The forward pass, tile by tile, with a running softmax.

use super::inputs::{Attention, ByKey};
use super::tile::{KEY_BLOCK, Tile};
use crate::kernels::cpu::gemm::PANEL;
use crate::kernels::cpu::pool::{self, Shared};
use crate::kernels::cpu::scratch::with_scratch;
use crate::kernels::cpu::simd::{LANES, Simd, simd};

impl Attention<'_> {
    /// The result, and for each query the log of its softmax's denominator.
    pub(crate) fn forward(&self) -> (Vec<f32>, Vec<f32>) {
        let [batch, seq, heads, dim] = self.shape;
        let mut out = pool::zeros(self.queries.len());
        let mut log_sums = vec![0.0; batch * seq * heads];
        if seq * self.group() <= LANES && dim.is_multiple_of(LANES) {
            self.decode(&mut out, &mut log_sums);
            return (out, log_sums);
        }
        let shared = [Shared::new(&mut out), Shared::new(&mut log_sums)];
        let values = self.by_key(self.values);
        let tiles = self.tiles_per_head();
        pool::run(batch * self.key_heads * tiles, |task| {
            // Late tiles see the most keys, so they go first.
            let tile = self.tile(task / tiles, tiles - 1 - task % tiles);
            // SAFETY: each query belongs to one tile.
            unsafe { self.forward_tile(&tile, &values, shared) };
        });
        (out, log_sums)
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
                    running.absorb(scores, tile.width(), mixed);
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
