//! Projections, with LoRA. The backward pass keeps the input once, and no widened weight.

use burn::tensor::{DType, Tensor};

use super::matrix::DeviceMatrix;
use crate::kernels::fused::{Fused, cast};
use crate::ops::autodiff::{Link, record_tensors};
use crate::ops::dispatch::matmul_dtype;
use crate::ops::host::to_f32;
use crate::ops::linear::{LowRank, Output, Projection};

/// LoRA with dropout has an input of its own, so it is added in plain tensor code.
pub(in crate::ops) fn project_each(
    kernels: &'static dyn Fused,
    x: Tensor<2>,
    mut layers: Vec<Projection>,
    output: Output,
) -> Vec<Tensor<2>> {
    let mut apart = Vec::new();
    for layer in &mut layers {
        apart.push(layer.lora.take_if(|lora| lora.dropout.is_some()));
    }
    let outputs = project_together(kernels, x.clone(), layers, output);
    let add_lora = |(out, lora): (Tensor<2>, Option<LowRank>)| match lora {
        Some(lora) => {
            let dtype = out.dtype();
            (to_f32(out) + lora.change(x.clone())).cast(dtype)
        }
        None => out,
    };
    outputs.into_iter().zip(apart).map(add_lora).collect()
}

fn project_together(
    kernels: &'static dyn Fused,
    x: Tensor<2>,
    layers: Vec<Projection>,
    output: Output,
) -> Vec<Tensor<2>> {
    let compute = matmul_dtype(layers[0].weight.compute_dtype(), &x.device());
    let is_few = x.dims()[0] <= kernels.few_tokens();
    // For a few tokens, rounding would cost launches and save no memory.
    let output = match output {
        Output::Rounded if !is_few => compute,
        _ => DType::F32,
    };
    let (mut layers, links): (Vec<Layer>, Vec<Vec<Link>>) = layers
        .into_iter()
        .map(|layer| Layer::new(kernels, &x, layer, compute))
        .unzip();
    let mut x = x.without_autodiff();
    if !is_few || links.iter().flatten().any(Link::is_tracked) {
        x = cast(x, compute);
        layers.iter_mut().for_each(Layer::round);
    }

    // LoRA's first matmuls go with the weights', which for a few tokens saves launches.
    let mut matrices = Vec::from_iter(layers.iter().map(|layer| &layer.weight));
    matrices.extend(
        layers
            .iter()
            .filter_map(|layer| Some(&layer.lora.as_ref()?.down)),
    );
    let mut results = DeviceMatrix::project_each(&matrices, &x, output);
    let mut thin_results = results.split_off(layers.len()).into_iter();

    let mut outputs = Vec::new();
    for ((mut layer, links), mut out) in layers.into_iter().zip(links).zip(results) {
        if let Some(lora) = &mut layer.lora {
            let thin = thin_results.next().expect("one for each adapter") * lora.scale;
            out = lora.up.add_projection(out, &thin);
            lora.thin = Some(thin);
        }
        let x = (layer.wants_weight || layer.lora.is_some()).then(|| x.clone());
        outputs.push(record_tensors(links, out, move |grad| {
            layer.backward(x, grad)
        }));
    }
    outputs
}

/// A [`Projection`] outside the graph.
struct Layer {
    weight: DeviceMatrix,
    lora: Option<Factors>,
    /// The input's type, if it needs a gradient.
    grad_x_type: Option<DType>,
    wants_weight: bool,
}

struct Factors {
    down: DeviceMatrix,
    up: DeviceMatrix,
    scale: f32,
    /// `scale * x * down^T`, after the forward pass.
    thin: Option<Tensor<2>>,
}

impl Layer {
    /// The layer, and the places in the graph of `x`, of any LoRA factors, and of each shard.
    fn new(
        kernels: &'static dyn Fused,
        x: &Tensor<2>,
        Projection { weight, lora }: Projection,
        compute: DType,
    ) -> (Self, Vec<Link>) {
        let (shards, shard_links) = weight.device_shards();
        let weight = DeviceMatrix {
            kernels,
            shards,
            compute,
        };
        let mut links = vec![Link::to(x)];
        let lora = lora.map(|lora| {
            links.extend([Link::to(&lora.down), Link::to(&lora.up)]);
            Factors {
                down: weight.beside(lora.down),
                up: weight.beside(lora.up),
                scale: lora.scale,
                thin: None,
            }
        });
        let layer = Self {
            weight,
            lora,
            grad_x_type: x.is_tracked().then(|| x.dtype()),
            wants_weight: shard_links.iter().any(Link::is_tracked),
        };
        links.extend(shard_links);
        (layer, links)
    }

    fn round(&mut self) {
        self.weight.round_dense();
        if let Some(lora) = &mut self.lora {
            lora.down.round_dense();
            lora.up.round_dense();
        }
    }

    /// The gradients in the order of the links. `x` is there if a weight or a factor needs it.
    fn backward(self, x: Option<Tensor<2>>, grad: Tensor<2>) -> Vec<Option<Tensor<2>>> {
        let compute = self.weight.compute;
        let grad = cast(grad, compute);
        let mut grad_x = self
            .grad_x_type
            .map(|dtype| self.weight.back(None, &grad, dtype));
        // The first place is for the gradient of `x`.
        let mut grads = vec![None];
        if let (Some(lora), Some(x)) = (self.lora, &x) {
            let thin = cast(lora.thin.expect("the forward pass has run"), compute);
            let grad_thin = lora.up.back(None, &grad, compute) * lora.scale;
            grad_x = grad_x.map(|sum| lora.down.back(Some(sum), &grad_thin, compute));
            grads.extend(lora.down.gradients(&grad_thin, x));
            grads.extend(lora.up.gradients(&grad, &thin));
        }
        if let (true, Some(x)) = (self.wants_weight, &x) {
            grads.extend(self.weight.gradients(&grad, x));
        }
        grads[0] = grad_x;
        grads
    }
}
