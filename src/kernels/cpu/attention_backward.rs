//! The gradients of attention, in memory linear in length: each block of weights is computed again
//! from the keys.

use std::ops::Range;

use super::attention::{Attention, KEY_BLOCK, Tile};
use super::pool::{self, Shared};
use super::rows::{add, dot};
use super::scratch::with_scratch;
use super::simd::{LANES, Simd, simd};
use super::tile::{Left, PANEL, Product};

/// What the forward pass returned, and the gradient of its result.
#[derive(Clone, Copy)]
pub(crate) struct Outcome<'a> {
    pub(crate) out: &'a [f32],
    pub(crate) log_sums: &'a [f32],
    pub(crate) grad: &'a [f32],
}

impl Attention<'_> {
    /// The gradients of the queries, keys and values.
    pub(crate) fn backward(&self, outcome: Outcome) -> [Vec<f32>; 3] {
        let heads = self.shape[0] * self.key_heads;
        let tiles = self.tiles_per_head();
        // Every tile of a head adds to that head's keys. To keep threads busy when there are few
        // heads, the tiles are dealt into a fixed number of parts, each with sums of its own.
        let parts = 8_usize
            .div_ceil(heads)
            .next_power_of_two()
            .min(4)
            .min(tiles);
        let mut grad_queries = vec![0.0; self.queries.len()];
        let mut sums = vec![[vec![0.0; self.keys.len()], vec![0.0; self.keys.len()]]; parts];
        let shared_queries = Shared::new(&mut grad_queries);
        let shared: Vec<[Shared; 2]> = sums
            .iter_mut()
            .map(|pair| pair.each_mut().map(|sum| Shared::new(sum)))
            .collect();
        pool::run(heads * parts, |task| {
            let [keys, values] = shared[task % parts];
            for index in (task % parts..tiles).step_by(parts) {
                // SAFETY: this task alone has this head in this part, and each query belongs to one
                // tile.
                unsafe {
                    self.backward_tile(
                        &self.tile(task / parts, index),
                        outcome,
                        [shared_queries, keys, values],
                    )
                };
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
    /// No other task may touch this tile's query gradients, or its head's key and value gradients.
    unsafe fn backward_tile(
        &self,
        tile: &Tile,
        outcome: Outcome,
        [grad_queries, grad_keys, grad_values]: [Shared; 3],
    ) {
        let dim = self.shape[3];
        let stride = self.key_strides[2];
        let padded = dim.next_multiple_of(LANES);
        let across = dim * PANEL;
        let along = padded * PANEL;
        let block = KEY_BLOCK * PANEL;
        let sizes = [across, across, across, along, along, block, block];
        with_scratch(
            sizes,
            |[
                queries,
                grads,
                result,
                query_rows,
                grad_rows,
                weights,
                slopes,
            ]| {
                tile.spread(self.queries, self.scale(), queries);
                tile.spread(outcome.grad, 1.0, grads);
                [&mut *result, query_rows, grad_rows]
                    .into_iter()
                    .for_each(|buffer| buffer.fill(0.0));
                let mut log_sums = [0.0; PANEL];
                let mut expected = [0.0; PANEL];
                for (lane, &row) in tile.rows.iter().enumerate() {
                    let at = || row * dim..(row + 1) * dim;
                    let scaled = self.queries[at()].iter().map(|value| value * self.scale());
                    query_rows[lane * padded..]
                        .iter_mut()
                        .zip(scaled)
                        .for_each(|(to, value)| *to = value);
                    grad_rows[lane * padded..][..dim].copy_from_slice(&outcome.grad[at()]);
                    log_sums[lane] = outcome.log_sums[row];
                    expected[lane] = simd!(s => dot(s, &outcome.grad[at()], &outcome.out[at()]));
                }
                // `out[key] += factors[key, lane] * rows[lane]`, summed over the lanes.
                let add_to_keys =
                    |keys: &Range<usize>, factors: &[f32], rows: &[f32], out: Shared| {
                        for col in (0..dim).step_by(PANEL) {
                            let product = Product {
                                left: Left::rows(factors, PANEL),
                                panel: &rows[col..],
                                panel_stride: padded,
                                rows: keys.len(),
                                depth: tile.rows.len(),
                                width: PANEL.min(dim - col),
                                accumulate: true,
                            };
                            // SAFETY: promised by the caller.
                            unsafe {
                                product.write_shared(
                                    out,
                                    tile.key_offset + keys.start * stride + col,
                                    stride,
                                )
                            };
                        }
                    };
                for keys in tile.blocks() {
                    self.score(tile, self.keys, &keys, queries, weights);
                    self.score(tile, self.values, &keys, grads, slopes);
                    tile.mask(&keys, weights);
                    let rows = weights
                        .chunks_exact_mut(PANEL)
                        .zip(slopes.chunks_exact_mut(PANEL))
                        .take(keys.len());
                    simd!(s => for (weights, slopes) in rows {
                        for lane in (0..tile.width()).step_by(LANES) {
                            let at = || lane..lane + LANES;
                            let weight = s.exp(s.sub(s.load_some(&weights[at()], 0.0), s.load_some(&log_sums[at()], 0.0)));
                            let surplus = s.sub(s.load_some(&slopes[at()], 0.0), s.load_some(&expected[at()], 0.0));
                            s.store_some(&mut weights[at()], weight);
                            s.store_some(&mut slopes[at()], s.mul(weight, surplus));
                        }
                    });
                    add_to_keys(&keys, weights, grad_rows, grad_values);
                    add_to_keys(&keys, slopes, query_rows, grad_keys);
                    self.mix(tile, self.keys, &keys, slopes, result);
                }
                // SAFETY: promised by the caller.
                unsafe { tile.collect(result, |_| self.scale(), grad_queries) };
            },
        );
    }
}
