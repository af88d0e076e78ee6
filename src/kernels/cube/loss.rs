//! Cross-entropy. One cube takes one row of logits.

use burn::tensor::{DType, Int, Tensor};
use burn_cubecl::cubecl;
use cubecl::prelude::*;

use super::Cube;
use super::bridge::Buffer;
use super::units::{LOWEST, UNITS, cube_dim, cubes, max_over_cube, sum_columns, sum_over_cube};
use crate::kernels::fused::Losses;

#[derive(CubeLaunch, CubeType)]
struct Logits<L: Float> {
    values: Box<[L]>,
    targets: Box<[i32]>,
    rows: usize,
    vocab: usize,
}

#[cube]
impl<L: Float> Logits<L> {
    fn at(&self, id: usize) -> f32 {
        f32::cast_from(self.values[CUBE_POS * self.vocab + id])
    }

    /// Writes the target's log-probability, and returns the row's largest logit and the sum of the
    /// powers below it.
    fn score(&self, log_probs: &mut [f32]) -> (f32, f32) {
        let mut own_top = LOWEST.runtime();
        for id in range_stepped(UNIT_POS as usize, self.vocab, UNITS) {
            own_top = max(own_top, self.at(id));
        }
        let top = max_over_cube(own_top);
        let mut own_sum = 0.0f32;
        for id in range_stepped(UNIT_POS as usize, self.vocab, UNITS) {
            own_sum += (self.at(id) - top).exp();
        }
        let sum = sum_over_cube(own_sum);
        if UNIT_POS == 0 {
            log_probs[CUBE_POS] = self.at(self.targets[CUBE_POS] as usize) - top - sum.ln();
        }
        (top, sum)
    }
}

#[cube(launch)]
fn score_rows<L: Float>(
    logits: &Logits<L>,
    log_probs: &mut [f32],
    #[define(L)] _element: ElemType,
) {
    if CUBE_POS >= logits.rows {
        terminate!();
    }
    logits.score(log_probs);
}

#[cube(launch)]
fn score_rows_with_gradient<L: Float, G: Float>(
    logits: &Logits<L>,
    weights: &[f32],
    log_probs: &mut [f32],
    grad: &mut [G],
    #[define(L, G)] _elements: [ElemType; 2],
) {
    if CUBE_POS >= logits.rows {
        terminate!();
    }
    let (top, sum) = logits.score(log_probs);
    let target = logits.targets[CUBE_POS] as usize;
    for id in range_stepped(UNIT_POS as usize, logits.vocab, UNITS) {
        let wanted = select(id == target, 1.0f32, 0.0f32);
        let probability = (logits.at(id) - top).exp() / sum;
        grad[CUBE_POS * logits.vocab + id] =
            G::cast_from((wanted - probability) * weights[CUBE_POS]);
    }
}

impl Losses for Cube {
    fn log_probs(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        let [rows, vocab] = logits.dims();
        let logits = Buffer::new(logits);
        let log_probs = logits.empty([rows], DType::F32);
        score_rows::launch(
            logits.client(),
            cubes(&logits, rows),
            cube_dim(),
            LogitsLaunch::new(logits.arg(), Buffer::integers(targets).arg(), rows, vocab),
            log_probs.arg(),
            logits.element(),
        );
        log_probs.into_tensor()
    }

    fn log_probs_and_gradient(
        &self,
        logits: Tensor<2>,
        targets: Tensor<1, Int>,
        weights: Tensor<1>,
        dtype: DType,
    ) -> (Tensor<1>, Tensor<2>) {
        let [rows, vocab] = logits.dims();
        let logits = Buffer::new(logits);
        let log_probs = logits.empty([rows], DType::F32);
        let grad = logits.empty([rows, vocab], dtype);
        score_rows_with_gradient::launch(
            logits.client(),
            cubes(&logits, rows),
            cube_dim(),
            LogitsLaunch::new(logits.arg(), Buffer::integers(targets).arg(), rows, vocab),
            Buffer::new(weights).arg(),
            log_probs.arg(),
            grad.arg(),
            [logits.element(), grad.element()],
        );
        (log_probs.into_tensor(), grad.into_tensor())
    }

    /// Burn's own sum would be autotuned again for each size of batch.
    fn sum(&self, x: Tensor<1>) -> Tensor<1> {
        let [len] = x.dims();
        sum_columns(&Buffer::new(x), [len, 1])
    }
}
