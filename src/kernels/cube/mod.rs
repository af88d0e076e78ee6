//! Kernels in CubeCL, which compiles them for wgpu, CUDA, ROCm and Metal.
//!
//! They cover what memory bounds. Products of many tokens stay with Burn, which tunes them on the
//! GPU at hand. In CubeCL's words, a *unit* is a thread, and a *cube* a workgroup or block.
// A kernel's buffers are its arguments, and CubeCL has no iterators.
#![allow(clippy::too_many_arguments, clippy::needless_range_loop)]

mod bridge;
mod cache;
mod formats;
mod gate;
mod loss;
mod norm;
mod product;
mod rotate;
mod softmax;
mod sums;
mod units;
mod update;

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Device, Int, Tensor};

use super::cpu::update::AdamStep;
use super::fused::{Attention, FEW_TOKENS, Fused, Gate, Norm, Shard, StoredRows, Turn, Types};
use crate::quant::{Format, RawTensor};

pub(crate) struct Cube;

impl Fused for Cube {
    fn stores(&self, _format: Format) -> bool {
        true
    }

    fn store(&self, raw: &Arc<RawTensor>, rows: Range<usize>, device: &Device) -> StoredRows {
        formats::store(raw, rows, device)
    }

    fn widen(&self, rows: &StoredRows, dtype: DType) -> Tensor<2> {
        formats::read_rows(rows, None, dtype)
    }

    fn lookup(&self, rows: &StoredRows, ids: Tensor<1, Int>) -> Tensor<2> {
        formats::read_rows(rows, Some(ids), DType::F32)
    }

    fn project_few(&self, x: &Tensor<2>, shards: &[Shard], types: Types) -> Option<Vec<Tensor<2>>> {
        product::project_few(x, shards, types.output)
    }

    fn matmul(&self, left: Tensor<2>, right: Tensor<2>, output: DType) -> Tensor<2> {
        product::matmul(left, right, output)
    }

    fn sum_type(&self, _compute: DType) -> DType {
        DType::F32
    }

    fn matmul_add(&self, sum: Tensor<2>, left: Tensor<2>, right: Tensor<2>) -> Tensor<2> {
        let product = product::matmul(left, right, sum.dtype());
        sum + product
    }

    fn rms_norm(&self, x: Tensor<2>, norm: &Norm) -> Tensor<2> {
        norm::rms_norm(x, norm, None)
    }

    fn add_and_norm(&self, x: Tensor<2>, y: Tensor<2>, norm: &Norm) -> [Tensor<2>; 2] {
        norm::add_and_norm(x, y, norm)
    }

    fn norm_and_add(&self, x: Tensor<2>, y: Tensor<2>, norm: &Norm) -> Tensor<2> {
        norm::rms_norm(y, norm, Some(x))
    }

    fn rms_norm_backward(
        &self,
        x: Tensor<2>,
        norm: &Norm,
        grad: Tensor<2>,
        wants_gain: bool,
    ) -> (Tensor<2>, Option<Tensor<1>>) {
        norm::rms_norm_backward(x, norm, grad, wants_gain)
    }

    fn gated(&self, activation: Gate, gate: Tensor<2>, up: Tensor<2>) -> Tensor<2> {
        gate::gated(activation, gate, up)
    }

    fn gated_backward(
        &self,
        activation: Gate,
        inputs: [Tensor<2>; 2],
        grad: Tensor<2>,
    ) -> [Tensor<2>; 2] {
        gate::gated_backward(activation, inputs, grad)
    }

    fn rotate(&self, tensors: Vec<Tensor<4>>, turn: &Turn) -> Vec<Tensor<4>> {
        rotate::rotate(tensors, turn)
    }

    fn append(&self, caches: [Tensor<4>; 2], new: [Tensor<4>; 2], at: usize) -> [Tensor<4>; 2] {
        cache::append(caches, new, at)
    }

    fn attention(&self, seq: usize, wants_gradients: bool) -> Attention<'_> {
        if seq <= FEW_TOKENS && !wants_gradients {
            Attention::Whole(&cache::Decode)
        } else {
            Attention::InBlocks(&softmax::Steps)
        }
    }

    fn log_probs(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        loss::log_probs(logits, targets)
    }

    fn log_probs_and_gradient(
        &self,
        logits: Tensor<2>,
        targets: Tensor<1, Int>,
        weights: Tensor<1>,
        dtype: DType,
    ) -> (Tensor<1>, Tensor<2>) {
        loss::log_probs_and_gradient(logits, targets, weights, dtype)
    }

    fn adamw(&self, state: [Tensor<1>; 3], grad: Tensor<1>, step: AdamStep) -> [Tensor<1>; 3] {
        update::adamw(state, grad, step)
    }

    /// Burn's own sum would be tuned anew for each size of batch.
    fn sum(&self, x: Tensor<1>) -> Tensor<1> {
        let [len] = x.dims();
        sums::sum_columns(&bridge::Buffer::new(x), [len, 1])
    }

    fn partial_squares(&self, x: Tensor<1>) -> Tensor<1> {
        sums::partial_squares(x)
    }
}
