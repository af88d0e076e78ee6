//! From final activations to logits, log-probabilities and the loss, a few rows at a time.

use std::ops::Range;

use burn::tensor::Tensor;

use super::autodiff::{Link, record};
use super::dispatch::fused_kernels;
use super::elementwise::soft_cap;
use super::host::{Host, has_kernels, upload};
use super::token_matrix::TokenMatrix;
use super::weight::WeightView;
use super::{embed, fused};
use crate::device::scratch_limit;
use crate::kernels::cpu::gemm::{ComputeDtype, Write};
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::cpu::softmax::score_targets;

/// The rows of `x` go in equal chunks, each with no more logits than the device has room for.
pub(super) fn rows_per_chunk(x: &Tensor<2>, head: &TokenMatrix) -> usize {
    let tokens = x.dims()[0];
    let most = (scratch_limit(&x.device()) / head.weight.shape()[0]).max(1);
    tokens.div_ceil(tokens.div_ceil(most))
}

/// The logits of each row, on the host, where no limit for one tensor applies.
#[cfg(feature = "text")]
pub(crate) fn logits(x: Tensor<2>, head: &TokenMatrix) -> Vec<f32> {
    let tokens = x.dims()[0];
    let step = rows_per_chunk(&x, head);
    let mut all = Vec::with_capacity(tokens * head.weight.shape()[0]);
    for first in (0..tokens).step_by(step) {
        let rows = x.clone().narrow(0, first, step.min(tokens - first));
        all.extend_from_slice(&Host::take(head.project(rows)));
    }
    all
}

/// The log-probability of each row's target, differentiable.
pub(crate) fn log_probs(x: Tensor<2>, head: &TokenMatrix, targets: &[u32]) -> Tensor<1> {
    let step = rows_per_chunk(&x, head);
    score(x, head, targets, step, Scoring::LogProbs)
}

/// The negated sum of [`log_probs`].
pub(crate) fn cross_entropy(x: Tensor<2>, head: &TokenMatrix, targets: &[u32]) -> Tensor<1> {
    let step = rows_per_chunk(&x, head);
    score(x, head, targets, step, Scoring::CrossEntropy)
}

#[derive(Clone, Copy)]
pub(super) enum Scoring {
    LogProbs,
    CrossEntropy,
}

/// Takes `step` rows at a time.
pub(super) fn score(
    x: Tensor<2>,
    head: &TokenMatrix,
    targets: &[u32],
    step: usize,
    scoring: Scoring,
) -> Tensor<1> {
    let device = x.device();
    match (fused_kernels(&device), scoring) {
        (Some(kernels), Scoring::LogProbs) => {
            fused::head::log_probs(kernels, x, head, targets, step)
        }
        (Some(kernels), Scoring::CrossEntropy) => {
            fused::head::cross_entropy(kernels, x, head, targets, step)
        }
        (None, _) if !has_kernels(&device) => reference(x, head, targets, step, scoring),
        (None, Scoring::LogProbs) => log_probs_kernel(x, head, targets, step),
        (None, Scoring::CrossEntropy) => loss_kernel(x, head, step, &row_losses(targets, head.cap)),
    }
}

pub(super) fn reference(
    x: Tensor<2>,
    head: &TokenMatrix,
    targets: &[u32],
    step: usize,
    scoring: Scoring,
) -> Tensor<1> {
    let mut per_shard = Vec::new();
    for shard in head.shards() {
        let chunks = x.clone().split(step, 0).into_iter();
        let logits = chunks.map(|rows| rows.matmul(shard.clone().transpose()));
        let sums = logits.map(|logits| log_sum_exp(soft_cap(logits, head.cap)));
        per_shard.push(Tensor::cat(sums.collect(), 0));
    }
    let normalizers = log_sum_exp(Tensor::cat(per_shard, 1));
    let rows = head.with_changes(embed::reference(head.weight, targets), targets);
    let chosen = soft_cap((x * rows).sum_dim(1), head.cap);
    let log_probs = (chosen - normalizers).reshape([targets.len()]);
    match scoring {
        Scoring::LogProbs => log_probs,
        Scoring::CrossEntropy => log_probs.sum().neg(),
    }
}

fn log_sum_exp(logits: Tensor<2>) -> Tensor<2> {
    let top = logits.clone().detach().max_dim(1);
    (logits - top.clone()).exp().sum_dim(1).log() + top
}

/// From some rows and their logits to the loss of each. If it is asked to, it leaves the gradient of
/// their sum in place of the logits.
pub(super) type RowLosses<'a> = dyn Fn(Range<usize>, &mut [f32], bool) -> Vec<f32> + 'a;

/// The cross-entropy of each row's target.
fn row_losses(
    targets: &[u32],
    cap: Option<f32>,
) -> impl Fn(Range<usize>, &mut [f32], bool) -> Vec<f32> {
    move |rows, logits, gradient| {
        let log_probs = score_targets(logits, &targets[rows], cap, gradient);
        log_probs.into_iter().map(|log_prob| -log_prob).collect()
    }
}

/// The sum of `losses`. The gradients are computed while each chunk's logits are at hand, so the
/// backward pass only scales them.
pub(super) fn loss_kernel(
    x: Tensor<2>,
    head: &TokenMatrix,
    step: usize,
    losses: &RowLosses,
) -> Tensor<1> {
    let device = x.device();
    let (scorer, links) = Scorer::new(x, head, step);
    let [wants_x, wants_weight, wants_deltas] = links.each_ref().map(Link::is_tracked);
    let scores = scorer.score(
        losses,
        wants_x || wants_deltas,
        wants_weight.then_some(&scorer.x),
    );
    let grad_deltas = wants_deltas.then(|| scorer.grad_deltas(&scores.grad_changed, &scorer.x));
    let loss = scores.losses.into_iter().map(f64::from).sum::<f64>();
    let mut grads = vec![
        scores.grad_x.filter(|_| wants_x),
        scores.grad_weight,
        grad_deltas,
    ];
    let loss = upload(vec![loss as f32], [1], &device);
    record(links, loss, move |grad| {
        if grad[0] != 1.0 {
            for value in grads.iter_mut().flatten().flatten() {
                *value *= grad[0];
            }
        }
        grads
    })
}

/// Each row's gradient is computed with its logits, and scaled in the backward pass. The weight's
/// gradient mixes the rows, so a trainable head computes its logits again there.
fn log_probs_kernel(x: Tensor<2>, head: &TokenMatrix, targets: &[u32], step: usize) -> Tensor<1> {
    let device = x.device();
    let (scorer, links) = Scorer::new(x, head, step);
    let [wants_x, wants_weight, wants_deltas] = links.each_ref().map(Link::is_tracked);
    let (targets, cap) = (targets.to_vec(), head.cap);
    let scores = scorer.score(&row_losses(&targets, cap), wants_x || wants_deltas, None);
    let log_probs = scores.losses.iter().map(|loss| -loss).collect();
    let out = upload(log_probs, [targets.len()], &device);
    record(links, out, move |grad| {
        let grad_x = scores
            .grad_x
            .filter(|_| wants_x)
            .map(|rows| negate_and_scale(rows, grad));
        if !wants_weight && !wants_deltas {
            return vec![grad_x];
        }
        let scaled_x = negate_and_scale(scorer.x.to_vec(), grad);
        let grad_weight = wants_weight.then(|| {
            scorer
                .score(&row_losses(&targets, cap), false, Some(&scaled_x))
                .grad_weight
        });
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

/// The inputs of the CPU kernels.
struct Scorer {
    x: Host,
    weight: WeightView,
    compute_dtype: ComputeDtype,
    /// The ids of the changed rows, and their changes.
    changes: Option<(Vec<u32>, Host)>,
    tokens: usize,
    step: usize,
}

/// Each row's loss, and the gradients of their sum.
struct Scores {
    losses: Vec<f32>,
    grad_x: Option<Vec<f32>>,
    grad_weight: Option<Vec<f32>>,
    /// Of the changed rows' logits, `[tokens, changed]`. It comes with `grad_x`.
    grad_changed: Vec<f32>,
}

impl Scorer {
    /// The inputs, and the places of `x`, the weight and its changes in the graph.
    fn new(x: Tensor<2>, head: &TokenMatrix, step: usize) -> (Self, [Link; 3]) {
        let (weight, weight_link) = head.weight.view();
        let changes = head.changes.as_ref();
        let deltas_link = changes
            .map(|changes| Link::to(&changes.deltas))
            .unwrap_or_default();
        let links = [Link::to(&x), weight_link, deltas_link];
        let scorer = Self {
            changes: changes.map(|changes| (changes.ids.clone(), Host::read(&changes.deltas))),
            tokens: x.dims()[0],
            x: Host::take(x),
            weight,
            compute_dtype: head.weight.compute_dtype(),
            step,
        };
        (scorer, links)
    }

    /// The weight's gradient is computed if `weighted_x` is given: `x`, with each row times its
    /// weight in the sum.
    fn score(&self, row_losses: &RowLosses, wants_x: bool, weighted_x: Option<&[f32]>) -> Scores {
        let compute_dtype = self.compute_dtype;
        let weight = self.weight.matrix();
        let vocab = weight.rows;
        let width = weight.cols;
        let mut grad_x = wants_x.then(|| vec![0.0; self.x.len()]);
        let mut grad_weight: Option<Vec<f32>> = None;
        let mut losses = Vec::with_capacity(self.tokens);
        let mut grad_changed = Vec::new();
        for first in (0..self.tokens).step_by(self.step) {
            let end = self.tokens.min(first + self.step);
            let rows = first * width..end * width;
            let x = Matrix::f32(&self.x[rows.clone()], width);
            let logits = &mut compute_dtype.matmul(x, weight.t());
            self.add_changes(x, logits);
            losses.extend(row_losses(
                first..end,
                logits,
                wants_x || weighted_x.is_some(),
            ));

            let grad_logits = Matrix::f32(logits, vocab);
            if let Some(grad_x) = &mut grad_x {
                let grad_x = &mut grad_x[rows.clone()];
                let right = self.weight.for_backward(compute_dtype);
                compute_dtype.matmul_into(grad_logits, right, grad_x, Write::Replace);
                grad_changed.extend(self.back_through_changes(logits, grad_x));
            }
            if let Some(x) = weighted_x {
                let x = Matrix::f32(&x[rows], width);
                match &mut grad_weight {
                    Some(sum) => compute_dtype.matmul_into(grad_logits.t(), x, sum, Write::Add),
                    None => grad_weight = Some(compute_dtype.matmul(grad_logits.t(), x)),
                }
            }
        }
        Scores {
            losses,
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
        let vocab = self.weight.matrix().rows;
        let extra = self
            .compute_dtype
            .for_thin()
            .matmul(x, Matrix::f32(deltas, x.cols).t());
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
            let weight = self.weight.matrix();
            for row in grad_logits.chunks_exact(weight.rows) {
                columns.extend(ids.iter().map(|&id| row[id as usize]));
            }
            let grad = Matrix::f32(&columns, ids.len());
            self.compute_dtype.for_thin().matmul_into(
                grad,
                Matrix::f32(deltas, weight.cols),
                grad_x,
                Write::Add,
            );
        }
        columns
    }

    /// The gradient of the changes. `weighted_x` is as for [`Scorer::score`].
    fn grad_deltas(&self, grad_changed: &[f32], weighted_x: &[f32]) -> Vec<f32> {
        let changed = grad_changed.len() / self.tokens;
        let width = self.weight.matrix().cols;
        let grad = Matrix::f32(grad_changed, changed);
        self.compute_dtype
            .for_thin()
            .matmul(grad.t(), Matrix::f32(weighted_x, width))
    }
}
