//! The steps of attention in blocks. One cube takes one row of scores, and reads its mask from the
//! query's two bounds.

use burn::tensor::{DType, Int, Tensor};
use burn_cubecl::cubecl;
use cubecl::prelude::*;

use super::bridge::Buffer;
use super::units::{LOWEST, UNITS, cube_dim, cubes, max_over_cube, sum_over_cube};
use crate::kernels::fused::{BlockSteps, Softmax};

pub(super) struct Steps;

#[derive(CubeLaunch, CubeType)]
struct Scores {
    /// `[batch, key_heads, queries, group, keys]`.
    values: Box<[f32]>,
    /// `[batch, seq, 2]`.
    bounds: Box<[i32]>,
    scale: f32,
    rows: usize,
    key_heads: usize,
    seq: usize,
    first_query: usize,
    queries: usize,
    group: usize,
    first_key: usize,
    keys: usize,
}

fn scores_arg(
    scores: &Buffer,
    shape: [usize; 4],
    softmax: &Softmax,
    bounds: Tensor<3, Int>,
) -> ScoresLaunch {
    let [batch, key_heads, folded, keys] = shape;
    let block = softmax.block;
    let seq = bounds.dims()[1];
    ScoresLaunch::new(
        scores.arg(),
        Buffer::integers(bounds).arg(),
        softmax.scale,
        batch * key_heads * folded,
        key_heads,
        seq,
        block.queries.start,
        block.queries.len(),
        folded / block.queries.len(),
        block.keys.start,
        keys,
    )
}

#[cube]
impl Scores {
    /// The first column that this cube's query sees, and the one after its last.
    fn seen(&self) -> (usize, usize) {
        let query = self.first_query + CUBE_POS / self.group % self.queries;
        let row = CUBE_POS / (self.group * self.queries * self.key_heads);
        let at = 2 * (row * self.seq + query);
        (
            self.bounds[at] as usize - self.first_key,
            self.bounds[at + 1] as usize - self.first_key,
        )
    }

    fn at(&self, col: usize) -> f32 {
        self.values[CUBE_POS * self.keys + col]
    }

    /// Scaling comes after the subtraction, so that it rounds a small number and not a large one.
    fn power_below(&self, top: f32, col: usize) -> f32 {
        ((self.at(col) - top) * self.scale).exp()
    }
}

#[cube(launch)]
fn softmax_rows<F: Float>(
    scores: &Scores,
    weights: &mut [F],
    log_sums: &mut [f32],
    #[define(F)] _element: ElemType,
) {
    if CUBE_POS >= scores.rows {
        terminate!();
    }
    let unit = UNIT_POS as usize;
    let (start, end) = scores.seen();
    let mut own_top = LOWEST.runtime();
    for col in range_stepped(start + unit, end, UNITS) {
        own_top = max(own_top, scores.at(col));
    }
    let top = max_over_cube(own_top);
    let mut own_sum = 0.0f32;
    for col in range_stepped(start + unit, end, UNITS) {
        own_sum += scores.power_below(top, col);
    }
    let sum = sum_over_cube(own_sum);
    for col in range_stepped(unit, scores.keys, UNITS) {
        let mut weight = 0.0f32;
        if col >= start && col < end {
            weight = scores.power_below(top, col) / sum;
        }
        weights[CUBE_POS * scores.keys + col] = F::cast_from(weight);
    }
    if unit == 0 {
        log_sums[CUBE_POS] = top * scores.scale + sum.ln();
    }
}

#[cube(launch)]
fn softmax_rows_backward<F: Float>(
    scores: &Scores,
    log_sums: &[f32],
    grad_weights: &[f32],
    weights: &mut [F],
    grad_scores: &mut [F],
    #[define(F)] _element: ElemType,
) {
    if CUBE_POS >= scores.rows {
        terminate!();
    }
    let unit = UNIT_POS as usize;
    let first = CUBE_POS * scores.keys;
    let (start, end) = scores.seen();
    let top = log_sums[CUBE_POS] / scores.scale;
    let mut own_sum = 0.0f32;
    let mut own_dot = 0.0f32;
    for col in range_stepped(start + unit, end, UNITS) {
        let power = scores.power_below(top, col);
        own_sum += power;
        own_dot += power * grad_weights[first + col];
    }
    // The sum would be 1, were a GPU's logarithm exact.
    let sum = sum_over_cube(own_sum);
    let mean_grad = sum_over_cube(own_dot) / sum;
    for col in range_stepped(unit, scores.keys, UNITS) {
        let mut weight = 0.0f32;
        let mut grad = 0.0f32;
        if col >= start && col < end {
            weight = scores.power_below(top, col) / sum;
            grad = weight * (grad_weights[first + col] - mean_grad) * scores.scale;
        }
        weights[first + col] = F::cast_from(weight);
        grad_scores[first + col] = F::cast_from(grad);
    }
}

impl BlockSteps for Steps {
    fn matmul(&self, left: Tensor<4>, right: Tensor<4>, output: DType) -> Tensor<4> {
        super::matmul::matmul(left, right, output)
    }

    fn softmax(&self, scores: Tensor<4>, softmax: &Softmax) -> [Tensor<4>; 2] {
        let shape = scores.dims();
        let [batch, key_heads, folded, _] = shape;
        let bounds = softmax.block.visible.bounds(&scores.device());
        let scores = Buffer::new(scores);
        let weights = scores.empty(shape, softmax.dtype);
        let log_sums = scores.empty([batch, key_heads, folded, 1], DType::F32);
        softmax_rows::launch(
            scores.client(),
            cubes(&scores, batch * key_heads * folded),
            cube_dim(),
            scores_arg(&scores, shape, softmax, bounds),
            weights.arg(),
            log_sums.arg(),
            weights.element(),
        );
        [weights, log_sums].map(Buffer::into_tensor)
    }

    fn softmax_backward(
        &self,
        scores: Tensor<4>,
        log_sums: Tensor<4>,
        grad_weights: Tensor<4>,
        softmax: &Softmax,
    ) -> [Tensor<4>; 2] {
        let shape = scores.dims();
        let [batch, key_heads, folded, _] = shape;
        let bounds = softmax.block.visible.bounds(&scores.device());
        let [scores, log_sums, grad_weights] = [scores, log_sums, grad_weights].map(Buffer::new);
        let weights = scores.empty(shape, softmax.dtype);
        let grad_scores = scores.empty(shape, softmax.dtype);
        softmax_rows_backward::launch(
            scores.client(),
            cubes(&scores, batch * key_heads * folded),
            cube_dim(),
            scores_arg(&scores, shape, softmax, bounds),
            log_sums.arg(),
            grad_weights.arg(),
            weights.arg(),
            grad_scores.arg(),
            weights.element(),
        );
        [weights, grad_scores].map(Buffer::into_tensor)
    }
}
