//! Rows of activations times a weight, with or without LoRA, and the lookup of embeddings.

use burn::tensor::Tensor;

use super::autodiff::{Link, record};
use super::host::{Host, has_kernels, indices, upload};
use super::weight::{Weight, with_autodiff_of};
use crate::kernels::cpu::matmul::{Write, matmul_nn, matmul_nt, matmul_tn, transpose};
use crate::kernels::cpu::matrix::Matrix;

/// Adds `scale * x * down^T * up^T` to a projection, as two thin products.
pub(crate) struct LowRank {
    /// `[rank, in]`.
    pub(crate) down: Tensor<2>,
    /// `[out, rank]`.
    pub(crate) up: Tensor<2>,
    pub(crate) scale: f32,
}

/// `[tokens, in]` to `[tokens, out]`.
pub(crate) fn project(x: Tensor<2>, weight: &Weight, lora: Option<LowRank>) -> Tensor<2> {
    assert_eq!(
        x.dims()[1],
        weight.shape()[1],
        "the input's width must be the weight's"
    );
    if has_kernels(&x.device()) {
        tuned(x, weight, lora)
    } else {
        portable(x, weight, lora)
    }
}

pub(super) fn portable(x: Tensor<2>, weight: &Weight, lora: Option<LowRank>) -> Tensor<2> {
    let parts = weight
        .shards()
        .into_iter()
        .map(|shard| x.clone().matmul(shard.transpose()));
    let out = parts
        .reduce(|left, right| Tensor::cat(vec![left, right], 1))
        .expect("a weight has rows");
    match lora {
        Some(LowRank { down, up, scale }) => {
            out + (x.matmul(down.transpose()) * scale).matmul(up.transpose())
        }
        None => out,
    }
}

/// A new buffer holding one product.
fn product(len: usize, compute: impl FnOnce(&mut [f32], Write)) -> Vec<f32> {
    let mut out = vec![0.0; len];
    compute(&mut out, Write::Replace);
    out
}

fn scaled(mut values: Vec<f32>, scale: f32) -> Vec<f32> {
    values.iter_mut().for_each(|value| *value *= scale);
    values
}

pub(super) fn tuned(x: Tensor<2>, weight: &Weight, lora: Option<LowRank>) -> Tensor<2> {
    let [tokens, inputs] = x.dims();
    let outputs = weight.shape()[0];
    let device = x.device();
    let (weight, weight_link) = weight.view();
    let [down_link, up_link] = lora
        .as_ref()
        .map(|lora| [&lora.down, &lora.up].map(Link::to))
        .unwrap_or_default();
    let links = [Link::to(&x), weight_link, down_link, up_link];
    let [wants_x, wants_weight, ..] = links.each_ref().map(Link::is_tracked);
    let x = Host::take(x);

    let mut out = product(tokens * outputs, |out, write| {
        matmul_nt(&x, weight.matrix(), out, write)
    });
    let lora = lora.map(|LowRank { down, up, scale }| {
        let rank = down.dims()[0];
        let down = Host::take(down);
        let up = Host::take(up);
        let thin = product(tokens * rank, |out, write| {
            matmul_nt(&x, Matrix::f32(&down, inputs), out, write)
        });
        let thin = scaled(thin, scale);
        // With so few columns, `up` is faster as `rank` long rows than as many short ones.
        let up_rows = transpose(Matrix::f32(&up, rank));
        matmul_nn(&thin, Matrix::f32(&up_rows, outputs), &mut out, Write::Add);
        (rank, scale, down, up, thin)
    });

    record(
        links,
        upload(out, [tokens, outputs], &device),
        move |grad| {
            let x_rows = Matrix::f32(&x, inputs);
            let grad_rows = Matrix::f32(grad, outputs);
            let mut grad_x = wants_x.then(|| {
                product(x.len(), |out, write| {
                    matmul_nn(grad, weight.matrix(), out, write)
                })
            });
            let grad_weight = wants_weight.then(|| {
                product(outputs * inputs, |out, write| {
                    matmul_tn(grad_rows, x_rows, out, write)
                })
            });
            let Some((rank, scale, down, up, thin)) = lora else {
                return vec![grad_x, grad_weight];
            };
            let grad_thin = scaled(
                product(thin.len(), |out, write| {
                    matmul_nn(grad, Matrix::f32(&up, rank), out, write)
                }),
                scale,
            );
            if let Some(grad_x) = &mut grad_x {
                matmul_nn(&grad_thin, Matrix::f32(&down, inputs), grad_x, Write::Add);
            }
            let grad_down = product(down.len(), |out, w| {
                matmul_tn(Matrix::f32(&grad_thin, rank), x_rows, out, w)
            });
            let grad_up = product(up.len(), |out, write| {
                matmul_tn(Matrix::f32(&thin, rank), grad_rows, out, write)
            });
            vec![
                grad_x,
                grad_weight,
                Some(grad_down),
                Some(transpose(Matrix::f32(&grad_up, outputs))),
            ]
        },
    )
}

/// The weight's rows for `ids`, which must all exist.
pub(crate) fn embed(weight: &Weight, ids: &[u32]) -> Tensor<2> {
    if has_kernels(&weight.device()) {
        tuned_embed(weight, ids)
    } else {
        portable_embed(weight, ids)
    }
}

pub(super) fn portable_embed(weight: &Weight, ids: &[u32]) -> Tensor<2> {
    let device = weight.device();
    let mut first = 0;
    let parts = weight.shards().into_iter().filter_map(|shard| {
        let rows = first..first + shard.dims()[0];
        first = rows.end;
        let here: Vec<f32> = ids
            .iter()
            .map(|&id| f32::from(rows.contains(&(id as usize))))
            .collect();
        here.contains(&1.0).then(|| {
            let local = ids
                .iter()
                .map(|&id| (id as usize).clamp(rows.start, rows.end - 1) - rows.start);
            let found = shard.select(0, indices(local, &device));
            if here.contains(&0.0) {
                found * upload(here, [ids.len(), 1], &device)
            } else {
                found
            }
        })
    });
    parts
        .reduce(Tensor::add)
        .expect("there is an id, and it is in a shard")
}

pub(super) fn tuned_embed(weight: &Weight, ids: &[u32]) -> Tensor<2> {
    let [rows, width] = weight.shape();
    let (values, link) = weight.view();
    let ids = ids.to_vec();
    let mut out = vec![0.0; ids.len() * width];
    for (&id, out) in ids.iter().zip(out.chunks_exact_mut(width)) {
        values.matrix().read_row(id as usize, out);
    }
    let device = weight.device();
    let out = upload(out, [ids.len(), width], &device);
    if !link.is_tracked() {
        return with_autodiff_of(&device, out);
    }
    record([link], out, move |grad| {
        let mut total = vec![0.0; rows * width];
        for (&id, grad) in ids.iter().zip(grad.chunks_exact(width)) {
            for (total, grad) in total[id as usize * width..].iter_mut().zip(grad) {
                *total += grad;
            }
        }
        vec![Some(total)]
    })
}
