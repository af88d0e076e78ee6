//! Decoding: the attention of a few queries over their KV caches.
//!
//! A long cache is cut into spans, so that one query keeps many cubes busy. A second launch then
//! merges the spans by their log-sum-exp.

use burn::tensor::{DType, Tensor};
use burn_cubecl::cubecl;
use cubecl::prelude::*;

use super::bridge::Buffer;
use super::cache::{Bound, Cache, Launch, append_to_each};
use super::units::{LOWEST, UNITS, cube_dim, cubes, max_over_cube, sum_over_cube, units};
use crate::kernels::fused::{AttentionBackward, CacheRoom, JointAttention, WholeAttention, cast};
use crate::kernels::visible::Visible;

/// The keys that one cube attends over.
const SPAN: usize = 2 * UNITS;

#[derive(CubeLaunch, CubeType)]
struct Sizes {
    first_token: usize,
    end_token: usize,
    heads: usize,
    key_heads: usize,
    dim: usize,
    spans: usize,
}

/// One cube for each span of each head of each token. `out` is `[tokens, heads, spans, dim]`.
#[cube(launch)]
fn attend_span<Q: Float, C: Float, O: Float>(
    queries: &[Q],
    caches: &Sequence<Bound<C>>,
    bounds: &[i32],
    out: &mut [O],
    log_sums: &mut [f32],
    sizes: &Sizes,
    #[define(Q, C, O)] _elements: [ElemType; 3],
) {
    let unit = UNIT_POS as usize;
    let dim = sizes.dim;
    let part = sizes.first_token * sizes.heads * sizes.spans + CUBE_POS;
    let query = part / sizes.spans;
    let token = query / sizes.heads;
    if token >= sizes.end_token {
        terminate!();
    }
    let key_head = query % sizes.heads / (sizes.heads / sizes.key_heads);
    let end = bounds[2 * token + 1] as usize;
    let start = min(bounds[2 * token] as usize + part % sizes.spans * SPAN, end);
    let count = min(end - start, SPAN);

    let mut powers = Shared::<[f32]>::new_slice(SPAN);
    let mut own_top = LOWEST.runtime();
    #[unroll]
    for index in 0..caches.len() {
        let cache = caches.index(index);
        if token >= cache.first_token && token < cache.end_token {
            let first = (cache.first_slot(token, key_head, sizes.key_heads) + start) * dim;
            for key in range_stepped(unit, count, UNITS) {
                let mut dot = 0.0f32;
                for col in 0..dim {
                    dot += f32::cast_from(queries[query * dim + col])
                        * f32::cast_from(cache.keys[first + key * dim + col]);
                }
                let score = dot / f32::cast_from(dim).sqrt();
                powers[key] = score;
                own_top = max(own_top, score);
            }
        }
    }
    let top = max_over_cube(own_top);
    let mut own_sum = 0.0f32;
    for key in range_stepped(unit, count, UNITS) {
        powers[key] = (powers[key] - top).exp();
        own_sum += powers[key];
    }
    let total = sum_over_cube(own_sum);
    let sum = select(count == 0, 1.0f32, total);

    #[unroll]
    for index in 0..caches.len() {
        let cache = caches.index(index);
        if token >= cache.first_token && token < cache.end_token {
            let first = (cache.first_slot(token, key_head, sizes.key_heads) + start) * dim;
            for col in range_stepped(unit, dim, UNITS) {
                let mut mixed = 0.0f32;
                for key in 0..count {
                    mixed += powers[key] * f32::cast_from(cache.values[first + key * dim + col]);
                }
                out[part * dim + col] = O::cast_from(mixed / sum);
            }
        }
    }
    if unit == 0 {
        log_sums[part] = top + sum.ln();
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

/// Attention for a few queries of each sequence. It has no backward pass.
pub(super) struct Decode;

impl WholeAttention for Decode {
    fn attend(
        &self,
        inputs: [Tensor<4>; 3],
        visible: &Visible,
        _wants_gradients: bool,
    ) -> (Tensor<4>, Option<AttentionBackward>) {
        let [out, _] = attend_to_one(inputs, visible);
        (out, None)
    }

    fn attend_part(&self, inputs: [Tensor<4>; 3], visible: &Visible) -> Option<[Tensor<4>; 2]> {
        Some(attend_to_one(inputs, visible))
    }
}

impl JointAttention for Decode {
    fn append_and_attend(
        &self,
        [queries, keys, values]: [Tensor<4>; 3],
        rooms: Vec<CacheRoom>,
        visible: &Visible,
    ) -> (Tensor<4>, Vec<[Tensor<4>; 2]>) {
        let mut caches = Vec::new();
        let mut first = 0;
        for CacheRoom { stored, new } in rooms {
            caches.push(Cache::to_write(stored, first..first + new.len(), new.start));
            first += new.len();
        }
        let values = cast(values, keys.dtype());
        append_to_each(&caches, [keys, values]);
        let [out, _] = attend(queries, &caches, visible);
        (out, caches.into_iter().map(Cache::into_tensors).collect())
    }
}

fn attend_to_one([queries, keys, values]: [Tensor<4>; 3], visible: &Visible) -> [Tensor<4>; 2] {
    let cache = Cache::to_read([keys, values], 0..visible.ranges().len());
    attend(queries, &[cache], visible)
}

/// The result, and each query's log-sum-exp.
fn attend(queries: Tensor<4>, caches: &[Cache], visible: &Visible) -> [Tensor<4>; 2] {
    let shape = queries.dims();
    let [batch, seq, heads, dim] = shape;
    let dtype = queries.dtype();
    let bounds = Buffer::integers(visible.bounds(&queries.device()));
    let queries = Buffer::new(queries);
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
    for launch in Launch::each(caches) {
        let tokens = launch.tokens();
        attend_span::launch(
            out.client(),
            cubes(&out, tokens.len() * heads * spans),
            cube_dim(),
            queries.arg(),
            launch.arg(),
            bounds.arg(),
            parts.arg(),
            log_sums.arg(),
            SizesLaunch::new(
                tokens.start,
                tokens.end,
                heads,
                caches[0].key_heads(),
                dim,
                spans,
            ),
            [queries.element(), launch.element(), parts.element()],
        );
    }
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
