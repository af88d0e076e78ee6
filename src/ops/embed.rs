//! The lookup of embeddings.

use burn::tensor::Tensor;

use super::autodiff::record;
use super::host::{has_kernels, indices, upload};
use super::weight::{Weight, with_autodiff_of};
use crate::kernels::cpu::zeros;

/// The weight's rows for `ids`, which must all exist.
pub(crate) fn embed(weight: &Weight, ids: &[u32]) -> Tensor<2> {
    if has_kernels(&weight.device()) {
        tuned(weight, ids)
    } else {
        portable(weight, ids)
    }
}

pub(super) fn portable(weight: &Weight, ids: &[u32]) -> Tensor<2> {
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

pub(super) fn tuned(weight: &Weight, ids: &[u32]) -> Tensor<2> {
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
        let mut total = zeros(rows * width);
        for (&id, grad) in ids.iter().zip(grad.chunks_exact(width)) {
            for (total, grad) in total[id as usize * width..].iter_mut().zip(grad) {
                *total += grad;
            }
        }
        vec![Some(total)]
    })
}
