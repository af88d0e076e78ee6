//! Splitting the rows of a forward pass between its sequences, and joining them again.

use burn::tensor::Tensor;

use super::host::{Host, has_kernels, upload};
use crate::kernels::fused::join;

/// Consecutive runs of `counts` rows.
pub(crate) fn split_rows(x: Tensor<2>, counts: &[usize]) -> Vec<Tensor<2>> {
    if counts.len() == 1 {
        return vec![x];
    }
    let [_, width] = x.dims();
    let device = x.device();
    let host = is_plain(&x).then(|| Host::read(&x));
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
    parts
}

/// The reverse of [`split_rows`].
pub(crate) fn join_rows(parts: Vec<Tensor<2>>) -> Tensor<2> {
    if parts.len() == 1 || !parts.iter().all(is_plain) {
        return join(parts, 0);
    }
    let [_, width] = parts[0].dims();
    let device = parts[0].device();
    let mut all = Vec::new();
    for part in parts {
        all.extend_from_slice(&Host::take(part));
    }
    let rows = all.len() / width;
    upload(all, [rows, width], &device)
}

/// Whether `x` is a slice in memory and in no graph, so that copying a few rows beats Burn's views.
fn is_plain(x: &Tensor<2>) -> bool {
    !x.is_autodiff() && has_kernels(&x.device())
}
