//! Rows of activations times one or several weights, each with or without LoRA.

use burn::tensor::Tensor;

use super::autodiff::{Link, record};
use super::dispatch::fused_kernels;
use super::dropout::Dropout;
use super::fused;
use super::host::{Host, has_kernels, upload};
use super::linear::{LowRank, Output, Projection};
use super::saved::Saved;
use super::weight::{Weight, WeightView};
use crate::kernels::cpu::gemm::{ComputeDtype, Operand, Rounded, Write, transpose};
use crate::kernels::cpu::matrix::Matrix;

/// `[tokens, in]` to `[tokens, out]` in f32. `x` is in f32, or in the type of the device's matmuls.
/// Under int8, the `rows_in_f32` are not quantized.
pub(crate) fn project(
    x: Tensor<2>,
    weight: &Weight,
    lora: Option<LowRank>,
    rows_in_f32: &[usize],
) -> Tensor<2> {
    run(
        x,
        vec![Projection { weight, lora }],
        Output::F32,
        rows_in_f32,
    )
    .remove(0)
}

/// [`project`] for layers that take the same input. They compute as the first of them does, and
/// their results may stay in the type of the device's matmuls.
pub(crate) fn project_each(
    x: Tensor<2>,
    layers: Vec<Projection>,
    rows_in_f32: &[usize],
) -> Vec<Tensor<2>> {
    run(x, layers, Output::Rounded, rows_in_f32)
}

fn run(
    x: Tensor<2>,
    layers: Vec<Projection>,
    output: Output,
    rows_in_f32: &[usize],
) -> Vec<Tensor<2>> {
    for layer in &layers {
        let [width, inputs] = [x.dims()[1], layer.weight.shape()[1]];
        assert!(
            width == inputs,
            "the input's width is {width}, but the linear layer takes {inputs}"
        );
    }
    if let Some(kernels) = fused_kernels(&x.device()) {
        fused::project::project_each(kernels, x, layers, output)
    } else if has_kernels(&x.device()) {
        kernel(x, layers, rows_in_f32)
    } else {
        reference(x, layers)
    }
}

pub(super) fn reference(x: Tensor<2>, layers: Vec<Projection>) -> Vec<Tensor<2>> {
    let mut outputs = Vec::new();
    for Projection { weight, lora } in layers {
        let shards = weight.shards().into_iter();
        let mut out = shards
            .map(|shard| x.clone().matmul(shard.transpose()))
            .reduce(|left, right| Tensor::cat(vec![left, right], 1))
            .expect("a weight has rows");
        if let Some(lora) = lora {
            out = out + lora.change(x.clone());
        }
        outputs.push(out);
    }
    outputs
}

/// The matmuls of all the weights, and LoRA's first ones, run as one parallel loop.
fn kernel(x: Tensor<2>, layers: Vec<Projection>, rows_in_f32: &[usize]) -> Vec<Tensor<2>> {
    let [tokens, inputs] = x.dims();
    let device = x.device();
    let compute_dtype = layers[0].weight.compute_dtype();
    let layers = Vec::from_iter(layers.into_iter().map(|layer| Layer::new(&x, layer)));
    let x = Saved::new(Host::take(x), inputs, compute_dtype);

    let mut rights = Vec::new();
    for (layer, _) in &layers {
        rights.push(layer.weight.matrix().t());
        let shares_input = layer.lora.as_ref().filter(|lora| lora.dropout.is_none());
        rights.extend(shares_input.map(|lora| lora.down().t()));
    }
    let left = x.matrix().with_rows_in_f32(rows_in_f32);
    let mut results = compute_dtype.matmul_each(left, &rights).into_iter();
    let mut next_result = || results.next().expect("there is one for each right side");

    let mut outputs = Vec::new();
    for (mut layer, links) in layers {
        let mut out = next_result();
        if let Some(lora) = &mut layer.lora {
            let thin = match &lora.dropout {
                Some(dropout) => {
                    let mut dropped = x.to_f32().into_owned();
                    dropout.apply(&mut dropped, inputs);
                    compute_dtype.matmul(
                        Matrix::f32(&dropped, inputs).with_rows_in_f32(rows_in_f32),
                        lora.down().t(),
                    )
                }
                None => next_result(),
            };
            lora.forward(thin, &mut out, compute_dtype.for_thin());
        }
        let out = upload(out, [tokens, layer.weight.matrix().rows], &device);
        let [wants_x, wants_weight, ..] = links.each_ref().map(Link::is_tracked);
        let x = (wants_weight || layer.lora.is_some()).then(|| x.clone());
        outputs.push(record(links, out, move |grad| {
            layer.backward(x, grad, [wants_x, wants_weight], compute_dtype)
        }));
    }
    outputs
}

/// A [`Projection`] on the host.
struct Layer {
    weight: WeightView,
    lora: Option<Factors>,
}

impl Layer {
    /// The layer, and the places of `x`, the weight and LoRA's two factors in the graph.
    fn new(x: &Tensor<2>, Projection { weight, lora }: Projection) -> (Self, [Link; 4]) {
        let (weight, weight_link) = weight.view();
        let [down_link, up_link] = lora
            .as_ref()
            .map(|lora| [&lora.down, &lora.up].map(Link::to))
            .unwrap_or_default();
        let lora = lora.map(|lora| Factors {
            rank: lora.down.dims()[0],
            scale: lora.scale,
            dropout: lora.dropout,
            down: Host::take(lora.down),
            up: Host::take(lora.up),
            thin: Vec::new(),
        });
        (
            Self { weight, lora },
            [Link::to(x), weight_link, down_link, up_link],
        )
    }

    /// The gradients in the order of the links. `x` is there if a weight or a factor needs it.
    fn backward(
        &self,
        x: Option<Saved>,
        grad: &[f32],
        [wants_x, wants_weight]: [bool; 2],
        compute_dtype: ComputeDtype,
    ) -> Vec<Option<Vec<f32>>> {
        let weight = self.weight.matrix();
        // Up to three matmuls read the gradient, so it is rounded once for them all.
        let rounded =
            (compute_dtype == ComputeDtype::Bf16).then(|| Rounded::new(grad, weight.rows));
        let grad = match &rounded {
            Some(rounded) => rounded.matrix(),
            None => Matrix::f32(grad, weight.rows),
        };
        let mut rights = Vec::from_iter(wants_x.then(|| weight.into()));
        rights.extend(self.lora.as_ref().map(|lora| Operand::from(lora.up())));
        let mut results = compute_dtype.matmul_each(grad, &rights).into_iter();
        let mut grad_x = wants_x.then(|| results.next()).flatten();
        let Some(x) = x else {
            return vec![grad_x];
        };
        let grad_weight = wants_weight.then(|| compute_dtype.matmul(grad.t(), x.matrix()));
        let Some(lora) = &self.lora else {
            return vec![grad_x, grad_weight];
        };
        let grad_thin = results.next().expect("there is one for each right side");
        let [grad_down, grad_up] = lora.backward(
            &x,
            grad,
            grad_thin,
            grad_x.as_deref_mut(),
            compute_dtype.for_thin(),
        );
        vec![grad_x, grad_weight, Some(grad_down), Some(grad_up)]
    }
}

/// A [`LowRank`] on the host.
struct Factors {
    rank: usize,
    scale: f32,
    dropout: Option<Dropout>,
    down: Host,
    up: Host,
    /// `scale * x * down^T`, after the forward pass.
    thin: Vec<f32>,
}

impl Factors {
    fn down(&self) -> Matrix<'_> {
        Matrix::f32(&self.down, self.down.len() / self.rank)
    }

    fn up(&self) -> Matrix<'_> {
        Matrix::f32(&self.up, self.rank)
    }

    fn scaled(&self, mut values: Vec<f32>) -> Vec<f32> {
        values.iter_mut().for_each(|value| *value *= self.scale);
        values
    }

    /// Adds the change to `out`, given `x * down^T`.
    fn forward(&mut self, thin: Vec<f32>, out: &mut [f32], compute_dtype: ComputeDtype) {
        self.thin = self.scaled(thin);
        // With so few columns, `up` is faster as `rank` long rows than as many short ones.
        let up_rows = transpose(self.up());
        let up_rows = Matrix::f32(&up_rows, self.up().rows);
        compute_dtype.matmul_into(Matrix::f32(&self.thin, self.rank), up_rows, out, Write::Add);
    }

    /// Adds LoRA's part to `grad_x`, and returns the gradients of `down` and `up`, given `grad * up`.
    fn backward(
        &self,
        x: &Saved,
        grad: Matrix,
        grad_thin: Vec<f32>,
        grad_x: Option<&mut [f32]>,
        compute_dtype: ComputeDtype,
    ) -> [Vec<f32>; 2] {
        let grad_thin = self.scaled(grad_thin);
        let grad_thin = Matrix::f32(&grad_thin, self.rank);
        let grad_down = match &self.dropout {
            Some(dropout) => self.back_through(dropout, x, grad_thin, grad_x, compute_dtype),
            None => {
                if let Some(grad_x) = grad_x {
                    compute_dtype.matmul_into(grad_thin, self.down(), grad_x, Write::Add);
                }
                compute_dtype.matmul(grad_thin.t(), x.matrix())
            }
        };
        let grad_up_rows = compute_dtype.matmul(Matrix::f32(&self.thin, self.rank).t(), grad);
        [grad_down, transpose(Matrix::f32(&grad_up_rows, grad.cols))]
    }

    /// The part of [`Factors::backward`] that dropout changes: it adds to `grad_x`, and returns the
    /// gradient of `down`. The mask is drawn again, and not kept.
    fn back_through(
        &self,
        dropout: &Dropout,
        x: &Saved,
        grad_thin: Matrix,
        grad_x: Option<&mut [f32]>,
        compute_dtype: ComputeDtype,
    ) -> Vec<f32> {
        let width = self.down().cols;
        let mut mask = dropout.mask([grad_thin.rows, width]);
        if let Some(grad_x) = grad_x {
            let grad_dropped = compute_dtype.matmul(grad_thin, self.down());
            for ((sum, grad), kept) in grad_x.iter_mut().zip(grad_dropped).zip(&mask) {
                *sum += grad * kept;
            }
        }
        for (kept, value) in mask.iter_mut().zip(x.to_f32().iter()) {
            *kept *= value;
        }
        compute_dtype.matmul(grad_thin.t(), Matrix::f32(&mask, width))
    }
}
