//! The Kullback-Leibler divergence between two models' next tokens, a few rows at a time.

use std::ops::Range;

use burn::tensor::Tensor;
use burn::tensor::activation::log_softmax;

use super::dispatch::fused_kernels;
use super::elementwise::soft_cap;
use super::head::{loss_kernel, rows_per_chunk};
use super::host::{Host, has_kernels};
use super::token_matrix::TokenMatrix;
use super::{fused, to_f32};
use crate::kernels::cpu::divergence::{Divergence, divergences};

/// A frozen model's head, and its input for the same rows as the student's.
pub(crate) struct Teacher<'a> {
    pub(crate) x: Tensor<2>,
    pub(crate) head: TokenMatrix<'a>,
}

impl Teacher<'_> {
    /// Its logits for the student's `vocab` tokens. It may have more, as padding.
    fn logits(&self, rows: Range<usize>, vocab: usize) -> Tensor<2> {
        let x = self.x.clone().narrow(0, rows.start, rows.len());
        to_f32(self.head.project(x).without_autodiff().narrow(1, 0, vocab))
    }
}

/// The divergence summed over the rows, differentiable in the student.
pub(crate) fn divergence(
    x: Tensor<2>,
    head: &TokenMatrix,
    teacher: &Teacher,
    kind: Divergence,
) -> Tensor<1> {
    let step = rows_per_chunk(&x, &teacher.head);
    in_chunks(x, head, teacher, kind, step)
}

pub(super) fn in_chunks(
    x: Tensor<2>,
    head: &TokenMatrix,
    teacher: &Teacher,
    kind: Divergence,
    step: usize,
) -> Tensor<1> {
    let device = x.device();
    let vocab = head.weight.shape()[0];
    if let Some(kernels) = fused_kernels(&device) {
        return fused::head::loss(kernels, x, head, step, &|rows, logits| {
            with_gradient(logits, teacher.logits(rows, vocab), kind)
        });
    }
    if !has_kernels(&device) {
        return reference(x, head, teacher, kind);
    }
    loss_kernel(x, head, step, &|rows, logits, _| {
        let mut wanted = Host::take(teacher.logits(rows, vocab)).to_vec();
        divergences([logits, &mut wanted], vocab, head.cap, kind)
    })
}

/// Each row's divergence, and the gradient of their sum by `logits`.
fn with_gradient(
    logits: Tensor<2>,
    teacher: Tensor<2>,
    kind: Divergence,
) -> (Tensor<1>, Tensor<2>) {
    let (own, wanted) = (log_softmax(logits, 1), log_softmax(teacher, 1));
    let rows = of_rows(own.clone(), wanted.clone(), kind);
    let grad = match kind {
        Divergence::Forward => own.exp() - wanted.exp(),
        Divergence::Reverse => own.clone().exp() * (own - wanted - rows.clone()),
    };
    (rows.squeeze_dim(1), grad)
}

/// From both models' log-probabilities to `[rows, 1]`.
fn of_rows(own: Tensor<2>, wanted: Tensor<2>, kind: Divergence) -> Tensor<2> {
    let (from, to) = match kind {
        Divergence::Forward => (wanted, own),
        Divergence::Reverse => (own, wanted),
    };
    (from.clone().exp() * (from - to)).sum_dim(1)
}

pub(super) fn reference(
    x: Tensor<2>,
    head: &TokenMatrix,
    teacher: &Teacher,
    kind: Divergence,
) -> Tensor<1> {
    let shards = head.shards().into_iter();
    let parts = shards.map(|shard| x.clone().matmul(shard.transpose()));
    let logits = soft_cap(Tensor::cat(parts.collect(), 1), head.cap);
    let [rows, vocab] = logits.dims();
    let wanted = log_softmax(teacher.logits(0..rows, vocab), 1);
    of_rows(log_softmax(logits, 1), wanted, kind).sum()
}
