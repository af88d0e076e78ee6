//! The gradients of attention, in memory linear in length: each block of weights is computed again
//! from the keys.

use std::ops::Range;

use super::inputs::{Attention, ByKey};
use super::tile::{KEY_BLOCK, Tile, blocks};
use crate::device::threads;
use crate::kernels::cpu::gemm::{Left, PANEL, TileMatmul};
use crate::kernels::cpu::pool::{self, Shared};
use crate::kernels::cpu::rows::{add, dot};
use crate::kernels::cpu::scratch::with_scratch;
use crate::kernels::cpu::simd::{LANES, Simd, simd};

/// What the forward pass returned, and the gradient of its result.
#[derive(Clone, Copy)]
pub(crate) struct Outcome<'a> {
    pub(crate) out: &'a [f32],
    pub(crate) log_sums: &'a [f32],
    pub(crate) grad: &'a [f32],
    /// The gradient of `log_sums`, where they were used.
    pub(crate) grad_log_sums: Option<&'a [f32]>,
}

/// The gradients that one visit to a tile computes, from some of its keys.
struct Wanted<'a> {
    keys: Range<usize>,
    grad_queries: Option<Shared<'a>>,
    /// What the gradients of the keys and of the values are added to.
    sums: Option<[Shared<'a>; 2]>,
}

impl Attention<'_> {
    /// The gradients of the queries, keys and values.
    pub(crate) fn backward(&self, outcome: Outcome) -> [Vec<f32>; 3] {
        self.backward_on(threads(), outcome)
    }

    /// The result is the same for any number of threads.
    pub(super) fn backward_on(&self, threads: usize, outcome: Outcome) -> [Vec<f32>; 3] {
        let heads = self.shape[0] * self.key_heads;
        let ranges = self.tile_ranges();
        // Every tile of a head adds to that head's keys. To keep threads busy when there are few
        // heads, the tiles are dealt into a fixed number of parts, each with sums of its own.
        let parts = 8_usize
            .div_ceil(heads)
            .next_power_of_two()
            .min(4)
            .min(ranges.iter().map(Vec::len).max().unwrap_or(1));
        let mut grad_queries = pool::zeros(self.queries.len());
        let zeros = || pool::zeros(self.keys.len() * self.word.values());
        let mut sums = Vec::from_iter((0..parts).map(|_| [zeros(), zeros()]));
        let keys_by_key = self.by_key(self.keys);
        let shared_queries = Shared::new(&mut grad_queries);
        let shared: Vec<[Shared; 2]> = sums
            .iter_mut()
            .map(|pair| pair.each_mut().map(|sum| Shared::new(sum)))
            .collect();
        // Where that leaves most threads idle, the keys are cut into spans too. A query's gradient is a
        // sum over all its keys, so it then takes a pass of its own, which computes the weights again.
        let is_split = threads >= 2 * heads * parts;
        let key_count = self.seen_keys().end.max(1);
        let spans = if is_split {
            4 * threads / (heads * parts)
        } else {
            1
        };
        let span_len = key_count.div_ceil(spans).next_multiple_of(KEY_BLOCK);
        if is_split {
            self.for_each_tile(|tile| {
                let wanted = Wanted {
                    keys: tile.keys.clone(),
                    grad_queries: Some(shared_queries),
                    sums: None,
                };
                // SAFETY: each query belongs to one tile.
                unsafe { self.backward_tile(tile, &keys_by_key, outcome, wanted) };
            });
        }
        pool::run(key_count.div_ceil(span_len) * heads * parts, |task| {
            let (span, head, part) = (task / parts / heads, task / parts % heads, task % parts);
            for folded in ranges[head / self.key_heads]
                .iter()
                .skip(part)
                .step_by(parts)
            {
                let tile = self.tile(head, folded.clone());
                let wanted = Wanted {
                    keys: tile.keys.start.max(span * span_len)
                        ..tile.keys.end.min((span + 1) * span_len),
                    grad_queries: (!is_split).then_some(shared_queries),
                    sums: Some(shared[part]),
                };
                if !wanted.keys.is_empty() {
                    // SAFETY: this task alone has this span of this head in this part, and each query
                    // belongs to one tile.
                    unsafe { self.backward_tile(&tile, &keys_by_key, outcome, wanted) };
                }
            }
        });
        let mut sums = sums.into_iter();
        let [mut grad_keys, mut grad_values] = sums.next().expect("there is at least one part");
        for [keys, values] in sums {
            add(&mut grad_keys, &keys);
            add(&mut grad_values, &values);
        }
        [grad_queries, grad_keys, grad_values]
    }

    /// # Safety
    /// No other task may touch the `wanted` gradients of this tile's queries, or of its head's keys.
    unsafe fn backward_tile(
        &self,
        tile: &Tile,
        keys_by_key: &ByKey,
        outcome: Outcome,
        wanted: Wanted,
    ) {
        let word = self.word;
        let dim = self.shape[3];
        let sizes = [
            Forms::size(dim),
            Forms::size(dim),
            dim * PANEL,
            KEY_BLOCK * PANEL,
            KEY_BLOCK * PANEL,
            KEY_BLOCK * PANEL / 2,
        ];
        with_scratch(sizes, |[queries, grads, result, weights, slopes, spare]| {
            let queries = self.forms(tile, self.queries, self.scale(), queries);
            let grads = self.forms(tile, outcome.grad, 1.0, grads);
            result.fill(0.0);
            let mut log_sums = [0.0; PANEL];
            let mut expected = [0.0; PANEL];
            for (lane, &row) in tile.rows.iter().enumerate() {
                let at = || row * dim..(row + 1) * dim;
                log_sums[lane] = outcome.log_sums[row];
                expected[lane] = simd!(s => dot(s, &outcome.grad[at()], &outcome.out[at()]));
                if let Some(grad_log_sums) = outcome.grad_log_sums {
                    expected[lane] -= grad_log_sums[row];
                }
            }
            for keys in blocks(wanted.keys) {
                let weights = &mut weights[..keys.len() * PANEL];
                let slopes = &mut slopes[..keys.len() * PANEL];
                self.score(tile, self.keys, &keys, queries.across, weights);
                self.score(tile, self.values, &keys, grads.across, slopes);
                tile.mask(&keys, weights);
                softmax_backward(weights, slopes, tile.width(), &log_sums, &expected);
                if let Some([grad_keys, grad_values]) = wanted.sums {
                    // SAFETY: promised by the caller.
                    unsafe {
                        let factors = word.along_rows(weights, spare);
                        self.add_to_keys(tile, &keys, factors, grads.along, grad_values);
                        let factors = word.along_rows(slopes, spare);
                        self.add_to_keys(tile, &keys, factors, queries.along, grad_keys);
                    }
                }
                if wanted.grad_queries.is_some() {
                    let slopes = word.down_columns(slopes, PANEL, spare);
                    self.mix(tile, keys_by_key, &keys, slopes, result);
                }
            }
            if let Some(grad_queries) = wanted.grad_queries {
                // SAFETY: promised by the caller.
                unsafe { tile.collect(result, &[self.scale(); PANEL], grad_queries) };
            }
        });
    }

    /// The tile's rows of `source`, times `scale`, in [`Forms::size`] values of `room`.
    fn forms<'r>(&self, tile: &Tile, source: &[f32], scale: f32, room: &'r mut [f32]) -> Forms<'r> {
        let dim = self.shape[3];
        let padded = dim.next_multiple_of(LANES);
        let (across, room) = room.split_at_mut(dim * PANEL);
        let (along, room) = room.split_at_mut(padded * PANEL);
        let (across_words, along_words) = room.split_at_mut(dim * PANEL / 2);
        tile.spread(source, scale, across);
        along.fill(0.0);
        for (row, to) in tile.rows.iter().zip(along.chunks_exact_mut(padded)) {
            for (to, value) in to.iter_mut().zip(&source[row * dim..][..dim]) {
                *to = value * scale;
            }
        }
        Forms {
            across: self.word.down_columns(across, PANEL, across_words),
            along: self.word.down_columns(along, padded, along_words),
        }
    }

    /// `out[key] += factors[key, lane] * rows[lane]`, summed over the lanes.
    ///
    /// # Safety
    /// No other task may touch these keys of the tile's head in `out`.
    unsafe fn add_to_keys(
        &self,
        tile: &Tile,
        keys: &Range<usize>,
        factors: &[f32],
        rows: &[f32],
        out: Shared,
    ) {
        let dim = self.shape[3];
        for col in (0..dim).step_by(PANEL) {
            let matmul = TileMatmul {
                word: self.word,
                left: Left::rows(factors, self.word.count(PANEL)),
                panel: &rows[col..],
                panel_stride: dim.next_multiple_of(LANES),
                rows: keys.len(),
                depth: self.word.count(tile.rows.len()),
                width: PANEL.min(dim - col),
                accumulate: true,
            };
            let offset = self.offset(tile.head, keys.start) + col;
            // SAFETY: promised by the caller.
            unsafe { matmul.write_shared(out, offset, self.key_strides[2]) };
        }
    }
}

/// A tile's queries or gradients as the panels of two matmuls.
struct Forms<'a> {
    /// One in each lane, for a sum over `dim`.
    across: &'a [f32],
    /// One in each row, for a sum over the tile.
    along: &'a [f32],
}

impl Forms<'_> {
    /// The room for both in f32, and again as pairs.
    fn size(dim: usize) -> usize {
        3 * dim.next_multiple_of(LANES) * PANEL
    }
}

/// Turns scores into `weights`, and the weights' gradients into those of the scores, `slopes`.
fn softmax_backward(
    weights: &mut [f32],
    slopes: &mut [f32],
    width: usize,
    log_sums: &[f32; PANEL],
    expected: &[f32; PANEL],
) {
    let rows = weights
        .chunks_exact_mut(PANEL)
        .zip(slopes.chunks_exact_mut(PANEL));
    simd!(s => for (weights, slopes) in rows {
        for lane in (0..width).step_by(LANES) {
            let at = || lane..lane + LANES;
            let weight = s.exp(s.sub(s.load_some(&weights[at()], 0.0), s.load_some(&log_sums[at()], 0.0)));
            let surplus = s.sub(s.load_some(&slopes[at()], 0.0), s.load_some(&expected[at()], 0.0));
            s.store_some(&mut weights[at()], weight);
            s.store_some(&mut slopes[at()], s.mul(weight, surplus));
        }
    });
}
