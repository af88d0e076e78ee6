//! Rows of activations times one or several weights, each with or without LoRA.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::autodiff::{Link, record};
use super::dispatch::fused_kernels;
use super::dropout::Dropout;
use super::elementwise::fork;
use super::fused;
use super::host::{Host, has_kernels, upload};
use super::linear::{LowRank, Output, Projection};
use super::saved::Saved;
use super::weight::{Weight, WeightView};
use crate::kernels::cpu::gemm::{ComputeDtype, Int8Rows, LeftSide, Rounded, transpose};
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

/// LoRA's first matmuls run as one parallel loop, and then those of all the weights do.
fn kernel(x: Tensor<2>, layers: Vec<Projection>, rows_in_f32: &[usize]) -> Vec<Tensor<2>> {
    let [tokens, inputs] = x.dims();
    let device = x.device();
    let mut compute_dtype = layers[0].weight.compute_dtype();
    if !x.is_autodiff() {
        compute_dtype = compute_dtype.for_inference(tokens);
    }
    let (mut layers, links): (Vec<Layer>, Vec<[Link; 4]>) = fork(x.clone(), layers.len())
        .zip(layers)
        .map(|(x, layer)| Layer::new(&x, layer))
        .unzip();
    let values = Saved::new(Host::take(x), inputs, compute_dtype);
    let x = match compute_dtype {
        ComputeDtype::Int8 => Input::Int8(Arc::new(Int8Rows::new(
            values.matrix().with_rows_in_f32(rows_in_f32),
        ))),
        _ => Input::Float(values.clone(), compute_dtype),
    };

    let loras = layers.iter().filter_map(|layer| layer.lora.as_ref());
    let shared = loras.filter(|lora| lora.dropout.is_none());
    let downs = Vec::from_iter(shared.map(|lora| (lora.down().t(), None)));
    let mut thins = x.left_side().times_each(&downs).into_iter();
    for lora in layers.iter_mut().filter_map(|layer| layer.lora.as_mut()) {
        let thin = match &lora.dropout {
            Some(dropout) => {
                let mut dropped = values.to_f32().into_owned();
                dropout.apply(&mut dropped, inputs);
                compute_dtype
                    .for_thin()
                    .matmul(Matrix::f32(&dropped, inputs), lora.down().t())
            }
            None => thins.next().expect("there is one for each right side"),
        };
        lora.thin = lora.scaled(thin);
    }
    let mut rights = Vec::new();
    for layer in &layers {
        let addend = layer.lora.as_ref().map(|lora| (lora.thin(), lora.up().t()));
        rights.push((layer.weight.matrix().t(), addend));
    }
    let results = x.left_side().times_each(&rights);

    let mut outputs = Vec::new();
    for ((layer, links), out) in layers.into_iter().zip(links).zip(results) {
        let out = upload(out, [tokens, layer.weight.matrix().rows], &device);
        let [wants_x, wants_weight, ..] = links.each_ref().map(Link::is_tracked);
        let kept = Kept {
            wants_x,
            for_weight: wants_weight.then(|| values.clone()),
            for_lora: layer.lora.as_ref().map(|lora| match lora.dropout {
                Some(_) => Input::Float(values.clone(), compute_dtype),
                None => x.clone(),
            }),
        };
        outputs.push(record(links, out, move |grad| {
            layer.backward(kept, grad, compute_dtype)
        }));
    }
    outputs
}

/// The input of a projection, as its matmuls take it. A clone shares it.
#[derive(Clone)]
enum Input {
    Float(Saved, ComputeDtype),
    Int8(Arc<Int8Rows>),
}

impl Input {
    fn left_side(&self) -> LeftSide<'_> {
        match self {
            Self::Float(values, compute_dtype) => {
                LeftSide::Plain(*compute_dtype, values.matrix().into())
            }
            Self::Int8(rows) => LeftSide::Int8(rows),
        }
    }
}

/// What the backward pass needs of the input.
struct Kept {
    wants_x: bool,
    for_weight: Option<Saved>,
    for_lora: Option<Input>,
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

    /// The gradients in the order of the links.
    fn backward(
        &self,
        kept: Kept,
        grad: &[f32],
        compute_dtype: ComputeDtype,
    ) -> Vec<Option<Vec<f32>>> {
        let weight = self.weight.matrix();
        // Several matmuls read the gradient, so it is rounded once for them all.
        let rounded =
            (compute_dtype == ComputeDtype::Bf16).then(|| Rounded::new(grad, weight.rows));
        let grad = match &rounded {
            Some(rounded) => rounded.matrix(),
            None => Matrix::f32(grad, weight.rows),
        };
        let quantized = (compute_dtype == ComputeDtype::Int8).then(|| Int8Rows::new(grad.into()));
        let left = match &quantized {
            Some(rows) => LeftSide::Int8(rows),
            None => LeftSide::Plain(compute_dtype, grad.into()),
        };
        let right = || self.weight.for_backward(compute_dtype);
        let grad_weight = kept
            .for_weight
            .map(|x| compute_dtype.matmul(grad.t(), x.matrix()));
        let Some((lora, input)) = self.lora.as_ref().zip(kept.for_lora) else {
            return vec![kept.wants_x.then(|| left.times(right())), grad_weight];
        };

        let grad_thin = lora.scaled(left.times(lora.up()));
        let grad_thin = Matrix::f32(&grad_thin, lora.rank);
        let grad_up = transpose(Matrix::f32(&left.weighted_sums(lora.thin()), weight.rows));
        let addend = lora
            .dropout
            .is_none()
            .then(|| (grad_thin, lora.down().into()));
        let mut grad_x = kept
            .wants_x
            .then(|| left.times_each(&[(right(), addend)]).remove(0));
        let grad_down = match (&lora.dropout, &input) {
            (Some(dropout), Input::Float(values, _)) => lora.back_through(
                dropout,
                values,
                grad_thin,
                grad_x.as_deref_mut(),
                compute_dtype.for_thin(),
            ),
            _ => input.left_side().weighted_sums(grad_thin),
        };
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

    fn thin(&self) -> Matrix<'_> {
        Matrix::f32(&self.thin, self.rank)
    }

    fn scaled(&self, mut values: Vec<f32>) -> Vec<f32> {
        values.iter_mut().for_each(|value| *value *= self.scale);
        values
    }

    /// Under dropout, adds LoRA's part to `grad_x`, and returns the gradient of `down`. The mask is drawn
    /// again, and not kept.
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
