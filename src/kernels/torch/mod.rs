//! libtorch's fused and in-place operations, by calls that are the same on CPU, CUDA and MPS.
#![allow(deprecated)] // Burn's libtorch backend

mod attention;
mod bridge;
mod product;
mod rows;
mod update;

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Device, Int, Tensor, s};

use self::bridge::{Operand, ids, kind, wrap};
use super::cpu::update::AdamStep;
use super::fused::{Attention, Fused, Gate, Norm, Shard, StoredRows, Turn, Types, cast};
use crate::quant::{Format, RawTensor};

pub(crate) struct Torch;

impl Fused for Torch {
    fn stores(&self, format: Format) -> bool {
        matches!(format, Format::Float(_))
    }

    fn store(&self, raw: &Arc<RawTensor>, rows: Range<usize>, device: &Device) -> StoredRows {
        product::store(raw, rows, device)
    }

    fn widen(&self, rows: &StoredRows, dtype: DType) -> Tensor<2> {
        cast(rows.data.clone(), dtype)
    }

    fn lookup(&self, rows: &StoredRows, ids: Tensor<1, Int>) -> Tensor<2> {
        cast(rows.data.clone().select(0, ids), DType::F32)
    }

    fn project_few(&self, x: &Tensor<2>, shards: &[Shard], types: Types) -> Option<Vec<Tensor<2>>> {
        Some(product::project_few(x, shards, types))
    }

    fn matmul(&self, left: Tensor<2>, right: Tensor<2>, output: DType) -> Tensor<2> {
        cast(left.matmul(right), output)
    }

    fn sum_type(&self, compute: DType) -> DType {
        compute
    }

    fn matmul_add(&self, sum: Tensor<2>, left: Tensor<2>, right: Tensor<2>) -> Tensor<2> {
        product::matmul_add(sum, left, right)
    }

    fn rms_norm(&self, x: Tensor<2>, norm: &Norm) -> Tensor<2> {
        wrap(rows::rms_norm(&Operand::new(x), norm))
    }

    fn add_and_norm(&self, x: Tensor<2>, y: Tensor<2>, norm: &Norm) -> [Tensor<2>; 2] {
        let sum = x + y;
        [sum.clone(), self.rms_norm(sum, norm)]
    }

    fn norm_and_add(&self, x: Tensor<2>, y: Tensor<2>, norm: &Norm) -> Tensor<2> {
        self.rms_norm(y, norm) + x
    }

    fn rms_norm_backward(
        &self,
        x: Tensor<2>,
        norm: &Norm,
        grad: Tensor<2>,
        wants_gain: bool,
    ) -> (Tensor<2>, Option<Tensor<1>>) {
        let [x, grad] = [x, grad].map(Operand::new);
        let (grad_x, grad_gain) = rows::rms_norm_backward(&x, norm, &grad, wants_gain);
        (wrap(grad_x), grad_gain.map(wrap))
    }

    fn gated(&self, activation: Gate, gate: Tensor<2>, up: Tensor<2>) -> Tensor<2> {
        let [gate, up] = [gate, up].map(Operand::new);
        wrap(rows::gated(activation, &gate, &up))
    }

    fn gated_backward(
        &self,
        activation: Gate,
        inputs: [Tensor<2>; 2],
        grad: Tensor<2>,
    ) -> [Tensor<2>; 2] {
        let [gate, up] = inputs.map(Operand::new);
        rows::gated_backward(activation, &gate, &up, &Operand::new(grad)).map(wrap)
    }

    fn rotate(&self, tensors: Vec<Tensor<4>>, turn: &Turn) -> Vec<Tensor<4>> {
        let rotate = |x| wrap(rows::rotate(&Operand::new(x), turn));
        tensors.into_iter().map(rotate).collect()
    }

    fn append(&self, caches: [Tensor<4>; 2], new: [Tensor<4>; 2], at: usize) -> [Tensor<4>; 2] {
        let [cached_keys, cached_values] = caches;
        let [keys, values] = new;
        let end = at + keys.dims()[1];
        [(cached_keys, keys), (cached_values, values)].map(|(cache, new)| {
            let new = cast(new, cache.dtype()).swap_dims(1, 2);
            cache.slice_assign(s![.., .., at..end, ..], new)
        })
    }

    fn attention(&self, _seq: usize, _wants_gradients: bool) -> Attention<'_> {
        Attention::Whole(self)
    }

    fn log_probs(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1> {
        wrap(rows::log_probs(&Operand::new(logits), &ids(targets), None))
    }

    fn log_probs_and_gradient(
        &self,
        logits: Tensor<2>,
        targets: Tensor<1, Int>,
        weights: Tensor<1>,
        dtype: DType,
    ) -> (Tensor<1>, Tensor<2>) {
        let logits = Operand::new(logits).into_unshared();
        let weights = Operand::new(weights);
        let log_probs = rows::log_probs(&logits, &ids(targets), Some(&weights));
        (wrap(log_probs), wrap(logits.to_kind(kind(dtype))))
    }

    fn adamw(&self, state: [Tensor<1>; 3], grad: Tensor<1>, step: AdamStep) -> [Tensor<1>; 3] {
        let state = state.map(|tensor| Operand::new(tensor).into_unshared());
        update::adamw(&state, &Operand::new(grad).into_unshared(), step);
        state.map(wrap)
    }

    fn sum(&self, x: Tensor<1>) -> Tensor<1> {
        x.sum()
    }

    fn partial_squares(&self, x: Tensor<1>) -> Tensor<1> {
        wrap(update::partial_squares(&Operand::new(x)))
    }
}
