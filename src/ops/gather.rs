//! Picking rows, each any number of times.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::autodiff::{Link, record};
use super::host::{Host, has_kernels, indices, upload};
use crate::kernels::cpu::zeros;

/// Row `i` of the result is row `rows[i]` of `x`.
pub(crate) fn gather_rows(x: Tensor<2>, rows: &Arc<[usize]>) -> Tensor<2> {
    if has_kernels(&x.device()) {
        kernel(x, rows)
    } else {
        reference(x, rows)
    }
}

pub(super) fn reference(x: Tensor<2>, rows: &Arc<[usize]>) -> Tensor<2> {
    let rows = indices(rows.iter().copied(), &x.device());
    x.select(0, rows)
}

fn kernel(x: Tensor<2>, rows: &Arc<[usize]>) -> Tensor<2> {
    let links = [Link::to(&x)];
    let [count, width] = x.dims();
    let device = x.device();
    let x = Host::take(x);
    let mut gathered = Vec::with_capacity(rows.len() * width);
    for &row in rows.iter() {
        gathered.extend_from_slice(&x[row * width..][..width]);
    }
    let output = upload(gathered, [rows.len(), width], &device);
    let rows = Arc::clone(rows);
    record(links, output, move |grad| {
        let picked = rows.iter().copied();
        vec![Some(gather_backward(grad, picked, [count, width]))]
    })
}

/// The gradient of a matrix of `[count, width]`, from that of the `rows` which were picked from it.
pub(super) fn gather_backward(
    grad: &[f32],
    rows: impl Iterator<Item = usize>,
    [count, width]: [usize; 2],
) -> Vec<f32> {
    let mut sums = zeros(count * width);
    for (row, grad) in rows.zip(grad.chunks_exact(width)) {
        for (sum, value) in sums[row * width..].iter_mut().zip(grad) {
            *sum += value;
        }
    }
    sums
}

/// Some rows of `x`, given in rising order.
pub(crate) fn select_rows(x: Tensor<2>, rows: &[usize]) -> Tensor<2> {
    if rows.len() == x.dims()[0] {
        return x;
    }
    let rows = indices(rows.iter().copied(), &x.device());
    x.select(0, rows)
}
