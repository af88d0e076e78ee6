//! From final activations to logits, log-probabilities and the loss, a few rows at a time.

use burn::tensor::Tensor;

use super::autodiff::{Link, record};
use super::host::{Host, has_kernels, upload};
use super::project::{portable_embed, project};
use super::weight::Weight;
use crate::kernels::cpu::matmul::{Write, matmul_nn, matmul_nt, matmul_tn};
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::cpu::softmax::score_targets;

/// The most logits held at once: 64 MiB, half of the smallest binding limit.
const LOGITS: usize = 1 << 24;

/// Equal chunks of rows, each within `budget` logits.
fn rows_per_chunk(tokens: usize, weight: &Weight, budget: usize) -> usize {
    tokens.div_ceil(tokens.div_ceil((budget / weight.shape()[0]).max(1)))
}

/// The logits of each row, on the host, where no limit for one tensor applies.
pub(crate) fn logits(x: Tensor<2>, weight: &Weight) -> Vec<f32> {
    let tokens = x.dims()[0];
    let step = rows_per_chunk(tokens, weight, LOGITS);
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

/// The log-probability of each row's target.
pub(crate) fn log_probs(x: Tensor<2>, weight: &Weight, targets: &[u32]) -> Vec<f32> {
    if has_kernels(&x.device()) {
        score(&Host::take(x), weight, targets, LOGITS, [false; 2]).0
    } else {
        Host::take(portable_log_probs(x, weight, targets, LOGITS)).to_vec()
    }
}

/// The negated sum of [`log_probs`], differentiable.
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

fn portable_log_probs(x: Tensor<2>, weight: &Weight, targets: &[u32], budget: usize) -> Tensor<2> {
    let log_sum_exp = |logits: Tensor<2>| {
        let top = logits.clone().detach().max_dim(1);
        (logits - top.clone()).exp().sum_dim(1).log() + top
    };
    let shards = weight.shards();
    let step = rows_per_chunk(targets.len(), weight, budget);
    let normalizers = (0..targets.len()).step_by(step).map(|first| {
        let rows = x.clone().narrow(0, first, step.min(targets.len() - first));
        let per_shard = shards
            .iter()
            .map(|shard| log_sum_exp(rows.clone().matmul(shard.clone().transpose())));
        log_sum_exp(Tensor::cat(per_shard.collect(), 1))
    });
    let normalizers = Tensor::cat(normalizers.collect(), 0);
    (x * portable_embed(weight, targets)).sum_dim(1) - normalizers
}

/// The gradients are computed while each chunk's logits are at hand, so the backward pass only scales them.
pub(super) fn tuned(x: Tensor<2>, weight: &Weight, targets: &[u32], budget: usize) -> Tensor<1> {
    let links = [Link::to(&x), weight.view().1];
    let device = x.device();
    let (log_probs, mut grads) = score(
        &Host::take(x),
        weight,
        targets,
        budget,
        links.each_ref().map(Link::is_tracked),
    );
    let loss = -log_probs.into_iter().map(f64::from).sum::<f64>();
    record(
        links,
        upload(vec![loss as f32], [1], &device),
        move |grad| {
            if grad[0] != 1.0 {
                grads
                    .iter_mut()
                    .flatten()
                    .flatten()
                    .for_each(|value| *value *= grad[0]);
            }
            grads.into()
        },
    )
}

/// The log-probabilities, and the wanted gradients of the loss: for `x`, then for the weight.
fn score(
    x: &[f32],
    weight: &Weight,
    targets: &[u32],
    budget: usize,
    [wants_x, wants_weight]: [bool; 2],
) -> (Vec<f32>, [Option<Vec<f32>>; 2]) {
    let [vocabulary, width] = weight.shape();
    let step = rows_per_chunk(targets.len(), weight, budget);
    let (weight, _) = weight.view();
    let mut grad_x = wants_x.then(|| vec![0.0; x.len()]);
    let mut grad_weight = wants_weight.then(|| vec![0.0; vocabulary * width]);
    let mut log_probs = Vec::with_capacity(targets.len());
    let mut buffer = vec![0.0; step * vocabulary];
    for (chunk, (rows, targets)) in x.chunks(step * width).zip(targets.chunks(step)).enumerate() {
        let logits = &mut buffer[..targets.len() * vocabulary];
        matmul_nt(rows, weight.matrix(), logits, Write::Replace);
        log_probs.extend(score_targets(logits, targets, wants_x || wants_weight));
        if let Some(grad_x) = &mut grad_x {
            matmul_nn(
                logits,
                weight.matrix(),
                &mut grad_x[chunk * step * width..][..rows.len()],
                Write::Replace,
            );
        }
        if let Some(grad_weight) = &mut grad_weight {
            matmul_tn(
                Matrix::f32(logits, vocabulary),
                Matrix::f32(rows, width),
                grad_weight,
                Write::Add,
            );
        }
    }
    (log_probs, [grad_x, grad_weight])
}
