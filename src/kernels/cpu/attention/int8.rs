//! The forward pass with both matmuls in int8, after SageAttention (Zhang and others, 2024).
//!
//! Each query, key and value has one scale, which four things keep accurate:
//!
//! - A mean key is subtracted from the keys. That lowers all scores of a query alike, which the softmax
//!   ignores, and takes out the large constant channels that keys often have.
//! - All three are [rotated](rotate_rows), which spreads the outliers that remain.
//! - A value's scale moves into its weight, by way of the score.
//! - A query's weights are rounded relative to the largest in their block of keys. Relative to the largest of
//!   all, which is often the first token's, most would round to zero.

use std::borrow::Cow;
use std::ops::Range;

use super::format::KvFormat;
use super::inputs::Attention;
use super::int8_keys::{Block, Int8Keys, Scales, join_quarters};
use super::tile::{KEY_BLOCK, Tile, rows_of};
use crate::kernels::cpu::gemm::{Bytes, Left, PANEL, TileMatmul, rotate_rows};
use crate::kernels::cpu::pool::Shared;
use crate::kernels::cpu::scratch::with_scratch;
use crate::kernels::cpu::simd::{LANES, Simd, simd};
use crate::quant::strip::ROUND;

/// A query that sees no more keys than this stays in floats, since its attention is a small part of its time.
pub(super) const LONG: usize = 1024;

pub(super) fn is_long(seen: &Range<usize>) -> bool {
    seen.len() > LONG
}

/// A number for each query of a tile.
type Lanes = [[f32; LANES]; PANEL / LANES];

impl Attention<'_> {
    /// The queries are of one sequence, and each sees more than [`LONG`] keys of a cache. `dim` must be a
    /// multiple of 16.
    pub(super) fn in_int8(&self, out: &mut [f32], log_sums: &mut [f32]) {
        let [_, _, heads, dim] = self.shape;
        let seen = self.seen_keys();
        let keys = Int8Keys::new(self, &seen);
        // For a q8 cache, whose rows are rotated as they are stored, `forward` rotates these both ways.
        let is_rotated = self.format == KvFormat::Q8;
        let mut queries = Cow::from(self.queries);
        if !is_rotated {
            rotate_rows(queries.to_mut(), dim);
        }
        let own = Attention {
            queries: &queries,
            visible: &self.visible_from(seen.start),
            ..*self
        };
        let shared = [Shared::new(out), Shared::new(log_sums)];
        // SAFETY: each query belongs to one tile.
        own.for_each_tile(|tile| unsafe { own.int8_tile(tile, &keys, shared) });
        if !is_rotated {
            rotate_rows(out, dim);
        }
        // Attention in parts needs the true sums, so the mean key's score goes back in.
        for (row, query) in self.queries.chunks_exact(dim).enumerate() {
            let mean = keys.mean(row % heads / self.group());
            log_sums[row] += self.scale() * query.iter().zip(mean).map(|(a, b)| a * b).sum::<f32>();
        }
    }

    /// # Safety
    /// No other task may touch the results of this tile's queries.
    unsafe fn int8_tile(&self, tile: &Tile, keys: &Int8Keys, [out, log_sums]: [Shared; 2]) {
        let dim = self.shape[3];
        let (across, block) = (dim * PANEL, KEY_BLOCK * PANEL);
        let sizes = [across / 4, across, block.max(across), block / 4];
        // `sums` holds the queries' floats at first, and then each matmul's result in turn, so that it stays in
        // the first-level cache.
        with_scratch(sizes, |[queries, mixed, sums, weights]| {
            tile.spread(self.queries, self.scale(), &mut sums[..across]);
            let mut running = Int8Softmax::new(tile, &mut sums[..across], queries);
            mixed.fill(0.0);
            let matmul = |left: Left, panel: &[f32], rows: usize, out: &mut [f32]| {
                let matmul = TileMatmul {
                    word: Bytes,
                    left,
                    panel,
                    panel_stride: PANEL,
                    rows,
                    depth: panel.len() / PANEL,
                    width: tile.width(),
                    accumulate: false,
                };
                matmul.write(out, PANEL);
            };
            for index in tile.keys.start / KEY_BLOCK..tile.keys.end.div_ceil(KEY_BLOCK) {
                let Block {
                    keys,
                    values,
                    scales,
                } = keys.block(tile.head, index);
                let scores = &mut sums[..block];
                matmul(keys, queries, KEY_BLOCK, scores);
                running.scale_scores(scores, scales);
                tile.mask(&(index * KEY_BLOCK..(index + 1) * KEY_BLOCK), scores);
                let shares = running.weigh(scores, scales, weights);
                matmul(values, weights, dim, sums);
                running.add_block(&mut sums[..across], shares, mixed);
            }
            let (top, total) = (running.top.as_flattened(), running.total.as_flattened());
            let factors = std::array::from_fn(|lane| (total[lane] * running.largest).recip());
            // SAFETY: promised by the caller.
            unsafe {
                tile.collect(mixed, &factors, out);
                for (lane, &row) in tile.rows.iter().enumerate() {
                    log_sums.slice(row, 1)[0] = top[lane] + total[lane].ln();
                }
            }
        });
    }
}

/// A tile's running softmax.
struct Int8Softmax {
    /// How many vectors of lanes are in use.
    vectors: usize,
    /// [`Bytes::largest`], which a block's top weight becomes.
    largest: f32,
    /// What is added to a query's integers to make them unsigned.
    bias: f32,
    query_scales: Lanes,
    /// The top score so far, with the log of its value's scale in it.
    top: Lanes,
    /// The softmax's denominator so far, relative to `top`.
    total: Lanes,
}

/// The factors that bring the earlier blocks, and a new one, under one top score.
struct Shares {
    earlier: Lanes,
    new: Lanes,
}

impl Int8Softmax {
    /// Quantizes a `panel` of queries into `words`.
    fn new(tile: &Tile, panel: &mut [f32], words: &mut [f32]) -> Self {
        let largest = f32::from(Bytes::largest());
        let mut running = Self {
            vectors: tile.width() / LANES,
            largest,
            bias: (largest + 1.0) / 2.0,
            query_scales: Lanes::default(),
            top: [[f32::MIN; LANES]; PANEL / LANES],
            total: Lanes::default(),
        };
        simd!(s => {
            for vector in 0..running.vectors {
                let mut top = s.splat(1e-30);
                for row in rows_of(panel).iter() {
                    top = s.max_integers(top, s.abs(s.load(&row[vector])));
                }
                let scale = s.div(top, s.splat(running.bias - 1.0));
                s.store(&mut running.query_scales[vector], scale);
                let factor = s.div(s.splat(1.0), scale);
                for row in rows_of(panel) {
                    let rounded = s.fma(s.load(&row[vector]), factor, s.splat(ROUND + running.bias));
                    s.store(&mut row[vector], rounded);
                }
            }
            join_quarters(s, panel, words);
        });
        running
    }

    /// Turns integer sums into scores, and adds the log of each value's scale.
    fn scale_scores(&self, sums: &mut [f32], scales: &[Scales]) {
        simd!(s => for (row, scales) in rows_of(sums).iter_mut().zip(scales) {
            let (key, offset) = (s.splat(scales.key), s.splat(-self.bias * scales.key_sum));
            for (sums, query) in row.iter_mut().zip(&self.query_scales).take(self.vectors) {
                let product = s.fma(s.to_float(s.load(sums)), key, offset);
                s.store(sums, s.fma(product, s.load(query), s.splat(scales.log_value)));
            }
        });
    }

    /// Turns a block's scores into `weights`, four keys to a word, and counts them into the total.
    fn weigh(&mut self, scores: &mut [f32], scales: &[Scales], weights: &mut [f32]) -> Shares {
        let (scores, scales) = (
            rows_of(scores).as_chunks::<4>().0,
            scales.as_chunks::<4>().0,
        );
        let mut shares = Shares {
            earlier: Lanes::default(),
            new: Lanes::default(),
        };
        simd!(s => for vector in 0..self.vectors {
            let mut tops = [s.splat(f32::MIN); 4];
            for four in scores {
                for (top, row) in tops.iter_mut().zip(four) {
                    *top = s.max(s.load(&row[vector]), *top);
                }
            }
            let block_top = s.max(s.max(tops[0], tops[1]), s.max(tops[2], tops[3]));
            let mut totals = [s.splat(0.0); 2];
            for ((four, scales), words) in scores.iter().zip(scales).zip(rows_of(weights)) {
                let mut rounded = [s.splat(0.0); 4];
                for key in 0..4 {
                    let weight = s.rough_exp(s.sub(s.load(&four[key][vector]), block_top));
                    totals[key % 2] = s.fma(weight, s.splat(scales[key].inverse_value), totals[key % 2]);
                    rounded[key] = s.fma(weight, s.splat(self.largest), s.splat(ROUND));
                }
                s.store(&mut words[vector], s.join_bytes(rounded));
            }
            let old_top = s.load(&self.top[vector]);
            let top = s.max(block_top, old_top);
            let (earlier, new) = (s.exp(s.sub(old_top, top)), s.exp(s.sub(block_top, top)));
            let block_total = s.mul(s.add(totals[0], totals[1]), new);
            let total = s.fma(s.load(&self.total[vector]), earlier, block_total);
            s.store(&mut self.total[vector], total);
            s.store(&mut self.top[vector], top);
            s.store(&mut shares.earlier[vector], earlier);
            s.store(&mut shares.new[vector], new);
        });
        shares
    }

    /// Adds the integer `sums` of a block's weighted values to `mixed`.
    fn add_block(&self, sums: &mut [f32], shares: Shares, mixed: &mut [f32]) {
        simd!(s => for vector in 0..self.vectors {
            let (earlier, new) = (s.load(&shares.earlier[vector]), s.load(&shares.new[vector]));
            for (sums, mixed) in rows_of(sums).iter().zip(rows_of(mixed)) {
                let kept = s.mul(s.load(&mixed[vector]), earlier);
                s.store(&mut mixed[vector], s.fma(s.to_float(s.load(&sums[vector])), new, kept));
            }
        });
    }
}
