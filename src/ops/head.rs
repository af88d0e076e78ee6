//! From final activations to logits, log-probabilities and the loss, a few rows at a time.

use burn::tensor::Tensor;

use super::autodiff::{Link, record, record_matrices};
use super::host::{Host, has_kernels, upload};
use super::project::{portable_embed, project};
use super::weight::{Weight, WeightView};
use crate::kernels::cpu::matmul::{Write, matmul_nn, matmul_nt, matmul_tn};
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::cpu::softmax::score_targets;

/// The most logits held at once: 64 MiB, half of the smallest binding limit.
const LOGITS: usize = 1 << 24;

/// Equal chunks of rows, each within `budget` logits.
fn rows_per_chunk(tokens: usize, vocab: usize, budget: usize) -> usize {
    let most = (budget / vocab).max(1);
    tokens.div_ceil(tokens.div_ceil(most))
}

/// The logits of each row, on the host, where no limit for one tensor applies.
pub(crate) fn logits(x: Tensor<2>, weight: &Weight) -> Vec<f32> {
    let tokens = x.dims()[0];
    let step = rows_per_chunk(tokens, weight.shape()[0], LOGITS);
    let mut all = Vec::with_capacity(tokens * weight.shape()[0]);
    for first in (0..tokens).step_by(step) {
        all.extend_from_slice(&Host::take(project(
            x.clone().narrow(0, first, step.min(tokens - first)),
            weight,
            None,
        )));
    }
    all
}

/// The log-probability of each row's target, differentiable.
pub(crate) fn log_probs(x: Tensor<2>, weight: &Weight, targets: &[u32]) -> Tensor<1> {
    if has_kernels(&x.device()) {
        tuned_log_probs(x, weight, targets, LOGITS)
    } else {
        portable_log_probs(x, weight, targets, LOGITS)
    }
}

/// The negated sum of [`log_probs`].
pub(crate) fn cross_entropy(x: Tensor<2>, weight: &Weight, targets: &[u32]) -> Tensor<1> {
    if has_kernels(&x.device()) {
        tuned(x, weight, targets, LOGITS)
    } else {
        portable(x, weight, targets, LOGITS)
    }
}

pub(super) fn portable(x: Tensor<2>, weight: &Weight, targets: &[u32], budget: usize) -> Tensor<1> {
    portable_log_probs(x, weight, targets, budget).sum().neg()
}

pub(super) fn portable_log_probs(
    x: Tensor<2>,
    weight: &Weight,
    targets: &[u32],
    budget: usize,
) -> Tensor<1> {
    let step = rows_per_chunk(targets.len(), weight.shape()[0], budget);
    let mut per_shard = Vec::new();
    for shard in weight.shards() {
        per_shard.push(normalizers(x.clone(), shard, step));
    }
    let normalizers = log_sum_exp(Tensor::cat(per_shard, 1));
    let chosen = (x * portable_embed(weight, targets)).sum_dim(1);
    (chosen - normalizers).reshape([targets.len()])
}

fn log_sum_exp(logits: Tensor<2>) -> Tensor<2> {
    let top = logits.clone().detach().max_dim(1);
    (logits - top.clone()).exp().sum_dim(1).log() + top
}

/// The log-sum-exp of each row's logits, `[tokens, 1]`, from `step` rows at a time.
///
/// Burn's graph would keep the logits of every chunk. So where there are several, the backward pass
/// computes them again.
fn normalizers(x: Tensor<2>, weight: Tensor<2>, step: usize) -> Tensor<2> {
    let forward = |x: &Tensor<2>, weight: &Tensor<2>| {
        let chunks = x.clone().split(step, 0).into_iter();
        let sums = chunks.map(|rows| log_sum_exp(rows.matmul(weight.clone().transpose())));
        Tensor::cat(sums.collect(), 0)
    };
    let links = [Link::to(&x), Link::to(&weight)];
    let wanted = links.each_ref().map(Link::is_tracked);
    if step == x.dims()[0] || wanted == [false; 2] {
        return forward(&x, &weight);
    }
    let [plain_x, plain_weight] = [&x, &weight].map(|input| input.clone().without_autodiff());
    let out = forward(&plain_x, &plain_weight);
    let recorded = record_matrices(links, out.clone(), move |grad| {
        let chunks = [plain_x, out, grad].map(|all| all.split(step, 0));
        normalizers_backward(chunks, plain_weight, wanted)
    });
    recorded.unwrap_or_else(|| forward(&x, &weight))
}

/// The gradients of `x` and the weight, from the chunks of `x`, of its normalizers and of their
/// gradient.
fn normalizers_backward(
    [x, normalizers, grad]: [Vec<Tensor<2>>; 3],
    weight: Tensor<2>,
    [wants_x, wants_weight]: [bool; 2],
) -> [Option<Tensor<2>>; 2] {
    let mut grad_x = Vec::new();
    let mut grad_weight = wants_weight.then(|| weight.zeros_like());
    for ((rows, normalizers), grad) in x.into_iter().zip(normalizers).zip(grad) {
        let logits = rows.clone().matmul(weight.clone().transpose());
        let probabilities = (logits - normalizers).exp();
        if wants_x {
            grad_x.push(probabilities.clone().matmul(weight.clone()) * grad.clone());
        }
        grad_weight = grad_weight.map(|sum| sum + probabilities.transpose().matmul(rows * grad));
    }
    [wants_x.then(|| Tensor::cat(grad_x, 0)), grad_weight]
}

/// The gradients are computed while each chunk's logits are at hand, so the backward pass only
/// scales them.
pub(super) fn tuned(x: Tensor<2>, weight: &Weight, targets: &[u32], budget: usize) -> Tensor<1> {
    let device = x.device();
    let (head, links) = Head::new(x, weight, targets, budget);
    let [wants_x, wants_weight] = links.each_ref().map(Link::is_tracked);
    let scores = head.score(wants_x, wants_weight.then_some(&head.x));
    let loss = -scores.log_probs.into_iter().map(f64::from).sum::<f64>();
    let mut grads = vec![scores.grad_x, scores.grad_weight];
    record(
        links,
        upload(vec![loss as f32], [1], &device),
        move |grad| {
            if grad[0] != 1.0 {
                for value in grads.iter_mut().flatten().flatten() {
                    *value *= grad[0];
                }
            }
            grads
        },
    )
}

/// Each row's gradient is computed with its logits, and scaled in the backward pass. The weight's
/// gradient mixes the rows, so a trainable head computes its logits again there.
pub(super) fn tuned_log_probs(
    x: Tensor<2>,
    weight: &Weight,
    targets: &[u32],
    budget: usize,
) -> Tensor<1> {
    let device = x.device();
    let (head, links) = Head::new(x, weight, targets, budget);
    let [wants_x, wants_weight] = links.each_ref().map(Link::is_tracked);
    let scores = head.score(wants_x, None);
    let out = upload(scores.log_probs, [targets.len()], &device);
    record(links, out, move |grad| {
        let grad_x = scores.grad_x.map(|rows| negate_and_scale(rows, grad));
        if !wants_weight {
            return vec![grad_x];
        }
        let scaled_x = negate_and_scale(head.x.to_vec(), grad);
        vec![grad_x, head.score(false, Some(&scaled_x)).grad_weight]
    })
}

/// Multiplies row `i` by `-factors[i]`.
fn negate_and_scale(mut rows: Vec<f32>, factors: &[f32]) -> Vec<f32> {
    let width = rows.len() / factors.len();
    for (row, factor) in rows.chunks_exact_mut(width).zip(factors) {
        for value in row {
            *value *= -factor;
        }
    }
    rows
}

/// The inputs of the tuned twins.
struct Head {
    x: Host,
    weight: WeightView,
    targets: Vec<u32>,
    budget: usize,
}

/// The log-probabilities, and the gradients of their negated sum.
struct Scores {
    log_probs: Vec<f32>,
    grad_x: Option<Vec<f32>>,
    grad_weight: Option<Vec<f32>>,
}

impl Head {
    /// The inputs, and the places of `x` and the weight in the graph.
    fn new(x: Tensor<2>, weight: &Weight, targets: &[u32], budget: usize) -> (Self, [Link; 2]) {
        let (weight, weight_link) = weight.view();
        let links = [Link::to(&x), weight_link];
        let head = Self {
            x: Host::take(x),
            weight,
            targets: targets.to_vec(),
            budget,
        };
        (head, links)
    }

    /// The weight's gradient is computed if `weighted_x` is given: `x`, with each row times its
    /// weight in the sum.
    fn score(&self, wants_x: bool, weighted_x: Option<&[f32]>) -> Scores {
        let weight = self.weight.matrix();
        let vocab = weight.rows;
        let width = weight.cols;
        let step = rows_per_chunk(self.targets.len(), vocab, self.budget);
        let mut grad_x = wants_x.then(|| vec![0.0; self.x.len()]);
        let mut grad_weight = weighted_x.map(|_| vec![0.0; vocab * width]);
        let mut log_probs = Vec::with_capacity(self.targets.len());
        let mut buffer = vec![0.0; step * vocab];
        for targets in self.targets.chunks(step) {
            let first = log_probs.len();
            let rows = first * width..(first + targets.len()) * width;
            let logits = &mut buffer[..targets.len() * vocab];
            matmul_nt(&self.x[rows.clone()], weight, logits, Write::Replace);
            log_probs.extend(score_targets(
                logits,
                targets,
                wants_x || weighted_x.is_some(),
            ));

            let grad_logits = &*logits;
            if let Some(grad_x) = &mut grad_x {
                matmul_nn(
                    grad_logits,
                    weight,
                    &mut grad_x[rows.clone()],
                    Write::Replace,
                );
            }
            if let (Some(grad_weight), Some(x)) = (&mut grad_weight, weighted_x) {
                let x = Matrix::f32(&x[rows], width);
                matmul_tn(Matrix::f32(grad_logits, vocab), x, grad_weight, Write::Add);
            }
        }
        Scores {
            log_probs,
            grad_x,
            grad_weight,
        }
    }
}
