//! Log-probabilities and the loss, a chunk of rows at a time. No logits outlive their chunk.

use std::ops::Range;

use burn::tensor::{DType, IndexingUpdateOp, Int, Tensor};

use super::matrix::DeviceMatrix;
use crate::kernels::fused::{Fused, cast, join};
use crate::ops::autodiff::{Link, record_tensors};
use crate::ops::dispatch::matmul_dtype;
use crate::ops::elementwise::soft_cap;
use crate::ops::host::indices;
use crate::ops::token_matrix::TokenMatrix;

/// The backward pass computes the logits again, `step` rows at a time.
pub(in crate::ops) fn log_probs(
    kernels: &'static dyn Fused,
    x: Tensor<2>,
    head: &TokenMatrix,
    targets: &[u32],
    step: usize,
) -> Tensor<1> {
    let (scorer, links) = Scorer::new(kernels, x, head, step);
    let targets = scorer.upload(targets);
    let out = scorer.log_probs(&targets);
    record_tensors(links, out, move |grad| {
        scorer.log_probs_with_gradients(&targets, grad).1
    })
}

/// The gradients are computed while each chunk's logits are at hand, so the backward pass only
/// scales them.
pub(in crate::ops) fn cross_entropy(
    kernels: &'static dyn Fused,
    x: Tensor<2>,
    head: &TokenMatrix,
    targets: &[u32],
    step: usize,
) -> Tensor<1> {
    let (scorer, links) = Scorer::new(kernels, x, head, step);
    let targets = scorer.upload(targets);
    let minus_ones = Tensor::full(targets.dims(), -1.0, (&scorer.x.device(), DType::F32));
    // In f16, the loss's scale must come before the matmuls, or small gradients would be lost.
    if scorer.weight.compute == DType::F16 || !links.iter().any(Link::is_tracked) {
        let loss = kernels.sum(scorer.log_probs(&targets)).neg();
        return record_tensors(links, loss, move |grad| {
            scorer
                .log_probs_with_gradients(&targets, minus_ones * grad)
                .1
        });
    }
    let (log_probs, grads) = scorer.log_probs_with_gradients(&targets, minus_ones);
    record_tensors(links, kernels.sum(log_probs).neg(), move |grad| {
        scaled(grads, grad)
    })
}

/// From some rows and their logits to a value for each, and the gradient by the logits.
type RowScores<'a> = dyn Fn(Range<usize>, Tensor<2>) -> (Tensor<1>, Tensor<2>) + 'a;

/// The sum of `losses`, which works in f32. Its gradients are computed as those of [`cross_entropy`] are.
#[cfg(feature = "text")]
pub(in crate::ops) fn loss(
    kernels: &'static dyn Fused,
    x: Tensor<2>,
    head: &TokenMatrix,
    step: usize,
    losses: &RowScores,
) -> Tensor<1> {
    /// The gradient goes through the matmuls this much larger, so that f16 keeps its small values.
    const GAIN: f32 = 256.0;
    let (scorer, links) = Scorer::new(kernels, x, head, step);
    let (losses, grads) = scorer.with_gradients(&|rows, logits| {
        let (losses, grad) = losses(rows, cast(logits, DType::F32));
        (losses, cast(grad * GAIN, scorer.weight.compute))
    });
    record_tensors(links, kernels.sum(losses), move |grad| {
        scaled(grads, grad / GAIN)
    })
}

fn scaled(grads: Vec<Option<Tensor<2>>>, factor: Tensor<1>) -> Vec<Option<Tensor<2>>> {
    let factor = factor.reshape([1, 1]);
    let scale = |grad: Option<Tensor<2>>| Some(grad? * factor.clone());
    grads.into_iter().map(scale).collect()
}

struct Scorer {
    /// In the type of the matmuls.
    x: Tensor<2>,
    weight: DeviceMatrix,
    /// The ids of the changed rows, and their changes.
    changes: Option<(Tensor<1, Int>, DeviceMatrix)>,
    cap: Option<f32>,
    wants_weight: bool,
    step: usize,
}

impl Scorer {
    /// The inputs, and the places in the graph of `x`, of the changes, and of each shard.
    fn new(
        kernels: &'static dyn Fused,
        x: Tensor<2>,
        head: &TokenMatrix,
        step: usize,
    ) -> (Self, Vec<Link>) {
        let device = x.device();
        let upload = |ids: &[u32]| indices(ids.iter().map(|&id| id as usize), &device);
        let (shards, shard_links) = head.weight.device_shards();
        let weight = DeviceMatrix {
            kernels,
            shards,
            compute: matmul_dtype(head.weight.compute_dtype(), &device),
        };
        let changes = head.changes.as_ref();
        let deltas_link = changes.map(|changes| Link::to(&changes.deltas));
        let mut links = vec![Link::to(&x), deltas_link.unwrap_or_default()];
        let scorer = Self {
            x: cast(x.without_autodiff(), weight.compute),
            changes: changes
                .map(|changes| (upload(&changes.ids), weight.beside(changes.deltas.clone()))),
            weight,
            cap: head.cap,
            wants_weight: shard_links.iter().any(Link::is_tracked),
            step,
        };
        links.extend(shard_links);
        (scorer, links)
    }

    fn upload(&self, targets: &[u32]) -> Tensor<1, Int> {
        indices(targets.iter().map(|&id| id as usize), &self.x.device())
    }

    /// The place of each chunk in `x`, and its rows.
    fn chunks(&self) -> impl Iterator<Item = (Range<usize>, Tensor<2>)> {
        let chunks = (0..)
            .step_by(self.step)
            .zip(self.x.clone().split(self.step, 0));
        chunks.map(|(first, x)| (first..first + x.dims()[0], x))
    }

    fn logits(&self, weight: &DeviceMatrix, x: &Tensor<2>) -> Tensor<2> {
        let dtype = weight.kernels.sum_type(weight.compute);
        let logits = weight.project(x, dtype);
        let logits = match &self.changes {
            Some((ids, deltas)) => {
                let extra = deltas.project(x, dtype);
                logits.select_assign(1, ids.clone(), extra, IndexingUpdateOp::Add)
            }
            None => logits,
        };
        soft_cap(logits, self.cap)
    }

    fn log_probs(&self, targets: &Tensor<1, Int>) -> Tensor<1> {
        let weight = self.weight.widened();
        let score = |(rows, x)| {
            weight
                .kernels
                .log_probs(self.logits(&weight, &x), targets.clone().slice(rows))
        };
        join(self.chunks().map(score).collect(), 0)
    }

    /// The log-probabilities, and the gradients of their sum times `weights`.
    fn log_probs_with_gradients(
        &self,
        targets: &Tensor<1, Int>,
        weights: Tensor<1>,
    ) -> (Tensor<1>, Vec<Option<Tensor<2>>>) {
        let DeviceMatrix {
            kernels, compute, ..
        } = self.weight;
        self.with_gradients(&|rows, logits| {
            let (targets, weights) = (
                targets.clone().slice(rows.clone()),
                weights.clone().slice(rows),
            );
            kernels.log_probs_and_gradient(logits, targets, weights, compute)
        })
    }

    /// Each row's score, and the gradients in the order of the links.
    fn with_gradients(&self, score: &RowScores) -> (Tensor<1>, Vec<Option<Tensor<2>>>) {
        let weight = self.weight.widened();
        let mut scores = Vec::new();
        let mut grad_x = Vec::new();
        let mut grad_deltas = Vec::new();
        let mut grad_shards = Vec::new();
        for (rows, x) in self.chunks() {
            let logits = self.logits(&weight, &x);
            let slopes = self.cap.map(|cap| 1.0 - (logits.clone() / cap).square());
            let (own, mut grad) = score(rows, logits);
            if let Some(slopes) = slopes {
                grad = grad * cast(slopes, weight.compute);
            }
            scores.push(own);
            let mut grad_rows = weight.back(None, &grad, DType::F32);
            if let Some((ids, deltas)) = &self.changes {
                let grad = grad.clone().select(1, ids.clone());
                grad_rows = deltas.back(Some(grad_rows), &grad, DType::F32);
                deltas.add_gradients(&mut grad_deltas, &grad, &x);
            }
            grad_x.push(grad_rows);
            if self.wants_weight {
                weight.add_gradients(&mut grad_shards, &grad, &x);
            }
        }
        let mut grads = vec![Some(join(grad_x, 0)), grad_deltas.pop()];
        grads.extend(grad_shards.into_iter().map(Some));
        (join(scores, 0), grads)
    }
}
