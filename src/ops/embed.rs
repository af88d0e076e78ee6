//! The lookup of embeddings.

use burn::tensor::{Device, Int, Tensor};

use super::autodiff::record;
use super::dispatch::fused_kernels;
use super::gather::gather_backward;
use super::host::{has_kernels, indices, upload};
use super::weight::{Weight, with_autodiff_of};

/// The weight's rows for `ids`, which must all exist.
pub(crate) fn embed(weight: &Weight, ids: &[u32]) -> Tensor<2> {
    let device = weight.device();
    if has_kernels(&device) {
        return kernel(weight, ids);
    }
    let Some((kernels, shards)) = fused_kernels(&device).zip(weight.stored()) else {
        return reference(weight, ids);
    };
    let counts = shards.iter().map(|rows| rows.shape[0]);
    let found = from_shards(counts, ids, &device, |shard, ids| {
        kernels.lookup(&shards[shard], ids)
    });
    with_autodiff_of(&device, found)
}

pub(super) fn reference(weight: &Weight, ids: &[u32]) -> Tensor<2> {
    let shards = weight.shards();
    let counts = shards.iter().map(|shard| shard.dims()[0]);
    from_shards(counts, ids, &weight.device(), |shard, ids| {
        shards[shard].clone().select(0, ids)
    })
}

/// Looks all the ids up in each shard that holds any, and keeps those that it holds. `counts` are
/// the shards' rows.
fn from_shards(
    counts: impl Iterator<Item = usize>,
    ids: &[u32],
    device: &Device,
    look_up: impl Fn(usize, Tensor<1, Int>) -> Tensor<2>,
) -> Tensor<2> {
    let mut parts = Vec::new();
    let mut first = 0;
    for (shard, count) in counts.enumerate() {
        let rows = first..first + count;
        first = rows.end;
        let here = Vec::from_iter(
            ids.iter()
                .map(|&id| f32::from(rows.contains(&(id as usize)))),
        );
        if !here.contains(&1.0) {
            continue;
        }
        let nearest = |&id: &u32| (id as usize).clamp(rows.start, rows.end - 1) - rows.start;
        let mut found = look_up(shard, indices(ids.iter().map(nearest), device));
        if here.contains(&0.0) {
            found = found * upload(here, [ids.len(), 1], device);
        }
        parts.push(found);
    }
    let sum = parts.into_iter().reduce(Tensor::add);
    sum.expect("there is an id, and it is in a shard")
}

fn kernel(weight: &Weight, ids: &[u32]) -> Tensor<2> {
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
        let picked = ids.iter().map(|&id| id as usize);
        vec![Some(gather_backward(grad, picked, [rows, width]))]
    })
}
