//! Splitting activations by rows, between the sequences of a forward pass, or by columns, between the
//! parts of a fused projection.

use std::array::from_fn;

use burn::tensor::Tensor;

use super::autodiff::{Link, can_record, record_outputs};
use super::host::{Host, has_kernels, upload};
use crate::kernels::cpu::rows;
use crate::kernels::fused::join;

/// Consecutive runs of `counts` rows.
pub(crate) fn split_rows(x: Tensor<2>, counts: &[usize]) -> Vec<Tensor<2>> {
    if counts.len() == 1 {
        return vec![x];
    }
    let [_, width] = x.dims();
    let device = x.device();
    if !can_record(&device) {
        return x.split_with_sizes(counts.to_vec(), 0);
    }
    // Burn would give each run a gradient as large as `x`.
    let links = vec![Link::to(&x)];
    let x = x.without_autodiff();
    let host = has_kernels(&device).then(|| Host::read(&x));
    let mut parts = Vec::new();
    let mut first = 0;
    for &count in counts {
        parts.push(match &host {
            Some(all) => {
                let own = all[first * width..][..count * width].to_vec();
                upload(own, [count, width], &device)
            }
            None => x.clone().narrow(0, first, count),
        });
        first += count;
    }
    record_outputs(links, parts, |grads| vec![Some(join_rows(grads))])
}

/// The reverse of [`split_rows`].
pub(crate) fn join_rows(parts: Vec<Tensor<2>>) -> Tensor<2> {
    if parts.len() == 1 || !parts.iter().all(is_plain) {
        return join(parts, 0);
    }
    let [_, width] = parts[0].dims();
    let device = parts[0].device();
    let rows = parts.iter().map(|part| part.dims()[0]).sum();
    let mut all = Vec::with_capacity(rows * width);
    for part in parts {
        all.extend_from_slice(&Host::take(part));
    }
    upload(all, [rows, width], &device)
}

/// Whether `x` is a slice in memory and in no graph, so that copying a few rows beats Burn's views.
fn is_plain(x: &Tensor<2>) -> bool {
    !x.is_autodiff() && has_kernels(&x.device())
}

/// Consecutive runs of `widths` columns.
pub(crate) fn split_columns(x: Tensor<2>, widths: &[usize]) -> Vec<Tensor<2>> {
    let [tokens, width] = x.dims();
    let device = x.device();
    if !has_kernels(&device) {
        return x.split_with_sizes(widths.to_vec(), 1);
    }
    let links = vec![Link::to(&x)];
    let x = Host::take(x);
    let mut parts = Vec::new();
    let mut first = 0;
    for &count in widths {
        let own = rows::columns(&x, width, first..first + count);
        parts.push(upload(own, [tokens, count], &device));
        first += count;
    }
    record_outputs(links, parts, move |grads| {
        let grads = Vec::from_iter(grads.into_iter().map(Host::take));
        let joined = rows::side_by_side(&Vec::from_iter(grads.iter().map(|own| &**own)), tokens);
        vec![Some(upload(joined, [tokens, width], &device))]
    })
}

/// [`split_columns`] into a known number of parts.
pub(crate) fn split_into<const N: usize>(x: Tensor<2>, widths: [usize; N]) -> [Tensor<2>; N] {
    let mut parts = split_columns(x, &widths).into_iter();
    from_fn(|_| parts.next().expect("each width has a part"))
}
