//! Decoding: writing to the cache, and attention of a few queries over it.
//!
//! A long cache is cut into spans, so that one query keeps many cubes busy. A second launch then
//! merges the spans by their log-sum-exp.

use burn::tensor::{DType, Tensor};
use burn_cubecl::cubecl;
use cubecl::prelude::*;

use super::bridge::Buffer;
use super::units::{LOWEST, UNITS, cube_dim, cubes, max_over_cube, sum_over_cube, units};
use crate::kernels::fused::{AttentionBackward, WholeAttention};
use crate::kernels::visible::Visible;

/// The keys that one cube attends over.
const SPAN: usize = 2 * UNITS;

#[derive(CubeLaunch, CubeType)]
struct Sizes {
    batch: usize,
    seq: usize,
    heads: usize,
    key_heads: usize,
    capacity: usize,
    dim: usize,
}

/// One unit for each value of the new keys.
#[cube(launch)]
fn append_values<N: Float, C: Float>(
    keys: &[N],
    values: &[N],
    cached_keys: &mut [C],
    cached_values: &mut [C],
    sizes: &Sizes,
    first: usize,
    #[define(N, C)] _elements: [ElemType; 2],
) {
    let vector = ABSOLUTE_POS / sizes.dim;
    let head = vector % sizes.key_heads;
    let token = vector / sizes.key_heads % sizes.seq;
    let row = vector / (sizes.key_heads * sizes.seq);
    if row < sizes.batch {
        let slot = (row * sizes.key_heads + head) * sizes.capacity + first + token;
        let at = slot * sizes.dim + ABSOLUTE_POS % sizes.dim;
        cached_keys[at] = C::cast_from(keys[ABSOLUTE_POS]);
        cached_values[at] = C::cast_from(values[ABSOLUTE_POS]);
    }
}

pub(super) fn append(caches: [Tensor<4>; 2], new: [Tensor<4>; 2], at: usize) -> [Tensor<4>; 2] {
    let [batch, seq, heads, dim] = new[0].dims();
    let capacity = caches[0].dims()[2];
    let [keys, values] = new.map(Buffer::new);
    let [cached_keys, cached_values] = caches.map(Buffer::unshared);
    append_values::launch(
        keys.client(),
        units(&keys, batch * seq * heads * dim),
        cube_dim(),
        keys.arg(),
        values.arg(),
        cached_keys.arg(),
        cached_values.arg(),
        SizesLaunch::new(batch, seq, heads, heads, capacity, dim),
        at,
        [keys.element(), cached_keys.element()],
    );
    [cached_keys, cached_values].map(Buffer::into_tensor)
}

/// One cube for each span of each head of each query. `out` is `[batch, seq, heads, spans, dim]`.
#[cube(launch)]
fn attend_span<Q: Float, C: Float, O: Float>(
    queries: &[Q],
    keys: &[C],
    values: &[C],
    bounds: &[i32],
    out: &mut [O],
    log_sums: &mut [f32],
    sizes: &Sizes,
    spans: usize,
    #[define(Q, C, O)] _elements: [ElemType; 3],
) {
    let unit = UNIT_POS as usize;
    let dim = sizes.dim;
    let query = CUBE_POS / spans;
    let token = query / sizes.heads;
    let row = token / sizes.seq;
    if row >= sizes.batch {
        terminate!();
    }
    let key_head = query % sizes.heads / (sizes.heads / sizes.key_heads);
    let end = bounds[2 * token + 1] as usize;
    let start = min(bounds[2 * token] as usize + CUBE_POS % spans * SPAN, end);
    let count = min(end - start, SPAN);
    let first = ((row * sizes.key_heads + key_head) * sizes.capacity + start) * dim;

    let mut powers = Shared::<[f32]>::new_slice(SPAN);
    let mut own_top = LOWEST.runtime();
    for key in range_stepped(unit, count, UNITS) {
        let mut dot = 0.0f32;
        for col in 0..dim {
            dot += f32::cast_from(queries[query * dim + col])
                * f32::cast_from(keys[first + key * dim + col]);
        }
        let score = dot / f32::cast_from(dim).sqrt();
        powers[key] = score;
        own_top = max(own_top, score);
    }
    let top = max_over_cube(own_top);
    let mut own_sum = 0.0f32;
    for key in range_stepped(unit, count, UNITS) {
        powers[key] = (powers[key] - top).exp();
        own_sum += powers[key];
    }
    let total = sum_over_cube(own_sum);
    let sum = select(count == 0, 1.0f32, total);

    for col in range_stepped(unit, dim, UNITS) {
        let mut mixed = 0.0f32;
        for key in 0..count {
            mixed += powers[key] * f32::cast_from(values[first + key * dim + col]);
        }
        out[CUBE_POS * dim + col] = O::cast_from(mixed / sum);
    }
    if unit == 0 {
        log_sums[CUBE_POS] = top + sum.ln();
    }
}

/// One unit for each value of `out`.
#[cube(launch)]
fn merge_spans<O: Float>(
    parts: &[f32],
    log_sums: &[f32],
    out: &mut [O],
    merged_log_sums: &mut [f32],
    queries: usize,
    spans: usize,
    dim: usize,
    #[define(O)] _element: ElemType,
) {
    let query = ABSOLUTE_POS / dim;
    if query >= queries {
        terminate!();
    }
    let first = query * spans;
    let mut top = LOWEST.runtime();
    for span in first..first + spans {
        top = max(top, log_sums[span]);
    }
    let mut mixed = 0.0f32;
    let mut sum = 0.0f32;
    for span in first..first + spans {
        let share = (log_sums[span] - top).exp();
        mixed += share * parts[span * dim + ABSOLUTE_POS % dim];
        sum += share;
    }
    out[ABSOLUTE_POS] = O::cast_from(mixed / sum);
    if ABSOLUTE_POS == query * dim {
        merged_log_sums[query] = top + sum.ln();
    }
}

/// Attention for a few queries. It has no backward pass.
pub(super) struct Decode;

impl WholeAttention for Decode {
    fn attend(
        &self,
        inputs: [Tensor<4>; 3],
        visible: &Visible,
        _wants_gradients: bool,
    ) -> (Tensor<4>, Option<AttentionBackward>) {
        let [out, _] = Self::run(inputs, visible);
        (out, None)
    }

    fn attend_part(&self, inputs: [Tensor<4>; 3], visible: &Visible) -> Option<[Tensor<4>; 2]> {
        Some(Self::run(inputs, visible))
    }
}

impl Decode {
    /// The result, and each query's log-sum-exp.
    fn run(inputs: [Tensor<4>; 3], visible: &Visible) -> [Tensor<4>; 2] {
        let shape = inputs[0].dims();
        let [batch, seq, heads, dim] = shape;
        let [_, key_heads, capacity, _] = inputs[1].dims();
        let dtype = inputs[0].dtype();
        let bounds = Buffer::integers(visible.bounds(&inputs[0].device()));
        let [queries, keys, values] = inputs.map(Buffer::new);
        let count = batch * seq * heads;
        let longest = visible.ranges().iter().map(|seen| seen.len()).max();
        let spans = longest.unwrap_or(1).div_ceil(SPAN);

        let out = queries.empty(shape, dtype);
        let merged_log_sums = out.empty([batch, seq, heads, 1], DType::F32);
        let [parts, log_sums] = if spans == 1 {
            [out.clone(), merged_log_sums.clone()]
        } else {
            [
                out.empty([count, spans, dim], DType::F32),
                out.empty([count, spans], DType::F32),
            ]
        };
        attend_span::launch(
            out.client(),
            cubes(&out, count * spans),
            cube_dim(),
            queries.arg(),
            keys.arg(),
            values.arg(),
            bounds.arg(),
            parts.arg(),
            log_sums.arg(),
            SizesLaunch::new(batch, seq, heads, key_heads, capacity, dim),
            spans,
            [queries.element(), keys.element(), parts.element()],
        );
        if spans > 1 {
            merge_spans::launch(
                out.client(),
                units(&out, count * dim),
                cube_dim(),
                parts.arg(),
                log_sums.arg(),
                out.arg(),
                merged_log_sums.arg(),
                count,
                spans,
                dim,
                out.element(),
            );
        }
        [out, merged_log_sums].map(Buffer::into_tensor)
    }
}
