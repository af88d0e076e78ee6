//! From final activations to logits, log-probabilities and the loss, a few rows at a time.

use burn::tensor::Tensor;

use super::autodiff::{Link, can_record, record, record_tensors};
use super::host::{Host, has_kernels, upload};
use super::token_matrix::TokenMatrix;
use super::twin::fused_kernels;
use super::weight::WeightView;
use super::{embed, fused};
use crate::device::scratch_limit;
use crate::kernels::cpu::gemm::{Arithmetic, Write};
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::cpu::softmax::score_targets;

/// Equal chunks of rows, each within `budget` logits.
fn rows_per_chunk(tokens: usize, vocab: usize, budget: usize) -> usize {
    let most = (budget / vocab).max(1);
    tokens.div_ceil(tokens.div_ceil(most))
}

/// The logits of each row, on the host, where no limit for one tensor applies.
pub(crate) fn logits(x: Tensor<2>, head: &TokenMatrix) -> Vec<f32> {
    let tokens = x.dims()[0];
    let step = rows_per_chunk(tokens, head.weight.shape()[0], scratch_limit(&x.device()));
    let mut all = Vec::with_capacity(tokens * head.weight.shape()[0]);
    for first in (0..tokens).step_by(step) {
        let rows = x.clone().narrow(0, first, step.min(tokens - first));
        all.extend_from_slice(&Host::take(head.project(rows)));
    }
    all
}

/// The log-probability of each row's target, differentiable.
pub(crate) fn log_probs(x: Tensor<2>, head: &TokenMatrix, targets: &[u32]) -> Tensor<1> {
    let device = x.device();
    let budget = scratch_limit(&device);
    if let Some(kernels) = fused_kernels(&device) {
        let step = rows_per_chunk(targets.len(), head.weight.shape()[0], budget);
        fused::head::log_probs(kernels, x, head, targets, step)
    } else if has_kernels(&device) {
        tuned_log_probs(x, head, targets, budget)
    } else {
        portable_log_probs(x, head, targets, budget)
    }
}

/// The negated sum of [`log_probs`].
pub(crate) fn cross_entropy(x: Tensor<2>, head: &TokenMatrix, targets: &[u32]) -> Tensor<1> {
    let device = x.device();
    let budget = scratch_limit(&device);
    if let Some(kernels) = fused_kernels(&device) {
        let step = rows_per_chunk(targets.len(), head.weight.shape()[0], budget);
        fused::head::cross_entropy(kernels, x, head, targets, step)
    } else if has_kernels(&device) {
        tuned(x, head, targets, budget)
    } else {
        portable(x, head, targets, budget)
    }
}

pub(super) fn portable(
    x: Tensor<2>,
    head: &TokenMatrix,
    targets: &[u32],
    budget: usize,
) -> Tensor<1> {
    portable_log_probs(x, head, targets, budget).sum().neg()
}

pub(super) fn portable_log_probs(
    x: Tensor<2>,
    head: &TokenMatrix,
    targets: &[u32],
    budget: usize,
) -> Tensor<1> {
    let step = rows_per_chunk(targets.len(), head.weight.shape()[0], budget);
    let mut per_shard = Vec::new();
    for shard in head.shards() {
        per_shard.push(normalizers(x.clone(), shard, step));
    }
    let normalizers = log_sum_exp(Tensor::cat(per_shard, 1));
    let rows = head.with_changes(embed::portable(head.weight, targets), targets);
    let chosen = (x * rows).sum_dim(1);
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
    if step == x.dims()[0] || wanted == [false; 2] || !can_record(&x.device()) {
        return forward(&x, &weight);
    }
    let [plain_x, plain_weight] = [&x, &weight].map(|input| input.clone().without_autodiff());
    let out = forward(&plain_x, &plain_weight);
    record_tensors(links.into(), out.clone(), move |grad| {
        let chunks = [plain_x, out, grad].map(|all| all.split(step, 0));
        let grads = normalizers_backward(chunks, plain_weight, wanted);
        grads.map(|grad| grad.map(Tensor::into_dispatch)).into()
    })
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
pub(super) fn tuned(x: Tensor<2>, head: &TokenMatrix, targets: &[u32], budget: usize) -> Tensor<1> {
    let device = x.device();
    let (scorer, links) = Scorer::new(x, head, targets, budget);
    let [wants_x, wants_weight, wants_deltas] = links.each_ref().map(Link::is_tracked);
    let scores = scorer.score(wants_x || wants_deltas, wants_weight.then_some(&scorer.x));
    let grad_deltas = wants_deltas.then(|| scorer.grad_deltas(&scores.grad_changed, &scorer.x));
    let loss = -scores.log_probs.into_iter().map(f64::from).sum::<f64>();
    let mut grads = vec![
        scores.grad_x.filter(|_| wants_x),
        scores.grad_weight,
        grad_deltas,
    ];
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
    head: &TokenMatrix,
    targets: &[u32],
    budget: usize,
) -> Tensor<1> {
    let device = x.device();
    let (scorer, links) = Scorer::new(x, head, targets, budget);
    let [wants_x, wants_weight, wants_deltas] = links.each_ref().map(Link::is_tracked);
    let scores = scorer.score(wants_x || wants_deltas, None);
    let out = upload(scores.log_probs, [targets.len()], &device);
    record(links, out, move |grad| {
        let grad_x = scores
            .grad_x
            .filter(|_| wants_x)
            .map(|rows| negate_and_scale(rows, grad));
        if !wants_weight && !wants_deltas {
            return vec![grad_x];
        }
        let scaled_x = negate_and_scale(scorer.x.to_vec(), grad);
        let grad_weight = wants_weight.then(|| scorer.score(false, Some(&scaled_x)).grad_weight);
        let grad_deltas = wants_deltas.then(|| scorer.grad_deltas(&scores.grad_changed, &scaled_x));
        vec![grad_x, grad_weight.flatten(), grad_deltas]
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
struct Scorer {
    x: Host,
    weight: WeightView,
    arithmetic: Arithmetic,
    /// The ids of the changed rows, and their changes.
    changes: Option<(Vec<u32>, Host)>,
    targets: Vec<u32>,
    budget: usize,
}

/// The log-probabilities, and the gradients of their negated sum.
struct Scores {
    log_probs: Vec<f32>,
    grad_x: Option<Vec<f32>>,
    grad_weight: Option<Vec<f32>>,
    /// Of the changed rows' logits, `[tokens, changed]`. It comes with `grad_x`.
    grad_changed: Vec<f32>,
}

impl Scorer {
    /// The inputs, and the places of `x`, the weight and its changes in the graph.
    fn new(x: Tensor<2>, head: &TokenMatrix, targets: &[u32], budget: usize) -> (Self, [Link; 3]) {
        let (weight, weight_link) = head.weight.view();
        let changes = head.changes.as_ref();
        let deltas_link = changes
            .map(|changes| Link::to(&changes.deltas))
            .unwrap_or_default();
        let links = [Link::to(&x), weight_link, deltas_link];
        let scorer = Self {
            changes: changes.map(|changes| (changes.ids.clone(), Host::read(&changes.deltas))),
            x: Host::take(x),
            weight,
            arithmetic: head.weight.arithmetic(),
            targets: targets.to_vec(),
            budget,
        };
        (scorer, links)
    }

    /// The weight's gradient is computed if `weighted_x` is given: `x`, with each row times its
    /// weight in the sum.
    fn score(&self, wants_x: bool, weighted_x: Option<&[f32]>) -> Scores {
        let arithmetic = self.arithmetic;
        let weight = self.weight.matrix();
        let vocab = weight.rows;
        let width = weight.cols;
        let step = rows_per_chunk(self.targets.len(), vocab, self.budget);
        let mut grad_x = wants_x.then(|| vec![0.0; self.x.len()]);
        let mut grad_weight: Option<Vec<f32>> = None;
        let mut log_probs = Vec::with_capacity(self.targets.len());
        let mut grad_changed = Vec::new();
        for targets in self.targets.chunks(step) {
            let first = log_probs.len();
            let rows = first * width..(first + targets.len()) * width;
            let x = Matrix::f32(&self.x[rows.clone()], width);
            let logits = &mut arithmetic.matmul(x, weight.t());
            self.add_changes(x, logits);
            log_probs.extend(score_targets(
                logits,
                targets,
                wants_x || weighted_x.is_some(),
            ));

            let grad_logits = Matrix::f32(logits, vocab);
            if let Some(grad_x) = &mut grad_x {
                let grad_x = &mut grad_x[rows.clone()];
                arithmetic.matmul_into(grad_logits, weight, grad_x, Write::Replace);
                grad_changed.extend(self.back_through_changes(logits, grad_x));
            }
            if let Some(x) = weighted_x {
                let x = Matrix::f32(&x[rows], width);
                match &mut grad_weight {
                    Some(sum) => arithmetic.matmul_into(grad_logits.t(), x, sum, Write::Add),
                    None => grad_weight = Some(arithmetic.matmul(grad_logits.t(), x)),
                }
            }
        }
        Scores {
            log_probs,
            grad_x,
            grad_weight,
            grad_changed,
        }
    }

    /// Adds what the changed rows give to the logits of `x`.
    fn add_changes(&self, x: Matrix, logits: &mut [f32]) {
        let Some((ids, deltas)) = &self.changes else {
            return;
        };
        let Matrix {
            rows: vocab,
            cols: width,
            ..
        } = self.weight.matrix();
        let extra = self.arithmetic.matmul(x, Matrix::f32(deltas, width).t());
        for (logits, extra) in logits
            .chunks_exact_mut(vocab)
            .zip(extra.chunks_exact(ids.len()))
        {
            for (&id, extra) in ids.iter().zip(extra) {
                logits[id as usize] += extra;
            }
        }
    }

    /// Adds the changed rows' part to `grad_x`, and returns their columns of `grad_logits`.
    fn back_through_changes(&self, grad_logits: &[f32], grad_x: &mut [f32]) -> Vec<f32> {
        let mut columns = Vec::new();
        if let Some((ids, deltas)) = &self.changes {
            let Matrix {
                rows: vocab,
                cols: width,
                ..
            } = self.weight.matrix();
            for row in grad_logits.chunks_exact(vocab) {
                columns.extend(ids.iter().map(|&id| row[id as usize]));
            }
            let grad = Matrix::f32(&columns, ids.len());
            self.arithmetic
                .matmul_into(grad, Matrix::f32(deltas, width), grad_x, Write::Add);
        }
        columns
    }

    /// The gradient of the changes. `weighted_x` is as for [`Scorer::score`].
    fn grad_deltas(&self, grad_changed: &[f32], weighted_x: &[f32]) -> Vec<f32> {
        let changed = grad_changed.len() / self.targets.len();
        let width = self.weight.matrix().cols;
        let grad = Matrix::f32(grad_changed, changed);
        self.arithmetic
            .matmul(grad.t(), Matrix::f32(weighted_x, width))
    }
}
