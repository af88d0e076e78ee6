//! Kernels that make one pass over rows of activations: RMS norm, the gated activations and
//! addition, with their gradients.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::matrix::Matrix;
use super::pool::{self, Shared};
use super::simd::{Simd, each_vector, simd};

#[inline(always)]
pub(super) fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = s.splat(0.0);
    each_vector!(at in a.len() => sum = s.fma(s.load_some(&a[at()], 0.0), s.load_some(&b[at()], 0.0), sum));
    s.sum(sum)
}

#[inline(always)]
fn inverse_rms<S: Simd>(s: S, row: &[f32], epsilon: f32) -> f32 {
    (dot(s, row, row) / row.len() as f32 + epsilon)
        .sqrt()
        .recip()
}

pub(crate) fn rms_norm(x: &[f32], weight: &[f32], epsilon: f32) -> Vec<f32> {
    let width = weight.len();
    let [out] = pool::new_blocks(x.len(), width, |range, [out]| {
        simd!(s => for (x, out) in x[range].chunks_exact(width).zip(out.chunks_exact_mut(width)) {
            let scale = s.splat(inverse_rms(s, x, epsilon));
            each_vector!(at in width => {
                let normed = s.mul(s.load_some(&x[at()], 0.0), scale);
                s.store_some(&mut out[at()], s.mul(normed, s.load_some(&weight[at()], 0.0)));
            });
        });
    });
    out
}

/// The gradients of the input and of the weight.
pub(crate) fn rms_norm_backward(
    x: &[f32],
    weight: &[f32],
    epsilon: f32,
    grad: &[f32],
) -> (Vec<f32>, Vec<f32>) {
    let width = weight.len();
    let block = pool::rows_per_task(width) * width;
    let mut partial = vec![0.0; x.len().div_ceil(block) * width];
    let shared = Shared::new(&mut partial);
    let [grad_x] = pool::new_blocks(x.len(), width, |range, [grad_x]| {
        // SAFETY: each block has its own row of partial sums.
        let grad_weight = unsafe { shared.slice(range.start / block * width, width) };
        let rows = x[range.clone()]
            .chunks_exact(width)
            .zip(grad[range].chunks_exact(width));
        simd!(s => for ((x, grad), grad_x) in rows.zip(grad_x.chunks_exact_mut(width)) {
            let scale = s.splat(inverse_rms(s, x, epsilon));
            let mut along = s.splat(0.0);
            each_vector!(at in width => {
                let product = s.mul(s.load_some(&grad[at()], 0.0), s.mul(s.load_some(&x[at()], 0.0), scale));
                along = s.fma(product, s.load_some(&weight[at()], 0.0), along);
                let sum = s.add(s.load_some(&grad_weight[at()], 0.0), product);
                s.store_some(&mut grad_weight[at()], sum);
            });
            let pull = s.mul(s.splat(-s.sum(along) / width as f32), scale);
            each_vector!(at in width => {
                let direct = s.mul(s.load_some(&grad[at()], 0.0), s.load_some(&weight[at()], 0.0));
                s.store_some(&mut grad_x[at()], s.mul(s.fma(s.load_some(&x[at()], 0.0), pull, direct), scale));
            });
        });
    });
    (grad_x, sum_rows(&partial, width))
}

/// Adds up rows of `width` values, in order.
fn sum_rows(rows: &[f32], width: usize) -> Vec<f32> {
    let mut total = vec![0.0; width];
    for row in rows.chunks_exact(width) {
        total
            .iter_mut()
            .zip(row)
            .for_each(|(total, value)| *total += value);
    }
    total
}

#[inline(always)]
pub(super) fn sigmoid<S: Simd>(s: S, x: S::V) -> S::V {
    let one = s.splat(1.0);
    s.div(one, s.add(one, s.exp(s.sub(s.splat(0.0), x))))
}

/// An activation of the form `x * sigmoid(inner(x))`.
pub(crate) trait Gate {
    fn inner<S: Simd>(s: S, x: S::V) -> S::V;
    /// The derivative of [`Gate::inner`].
    fn inner_slope<S: Simd>(s: S, x: S::V) -> S::V;
}

pub(crate) struct Silu;

impl Gate for Silu {
    #[inline(always)]
    fn inner<S: Simd>(_: S, x: S::V) -> S::V {
        x
    }

    #[inline(always)]
    fn inner_slope<S: Simd>(s: S, _: S::V) -> S::V {
        s.splat(1.0)
    }
}

/// GELU's tanh approximation has this form, because `(1 + tanh(y)) / 2 = sigmoid(2 * y)`.
pub(crate) struct GeluTanh;

impl GeluTanh {
    /// The coefficients of `x` and of `x^3` in [`Gate::inner`]. The first is `2 * sqrt(2 / pi)`.
    pub(crate) const LINEAR: f32 = 1.595_769_2;
    pub(crate) const CUBIC: f32 = Self::LINEAR * 0.044_715;
}

impl Gate for GeluTanh {
    #[inline(always)]
    fn inner<S: Simd>(s: S, x: S::V) -> S::V {
        let factor = s.fma(s.mul(x, x), s.splat(Self::CUBIC), s.splat(Self::LINEAR));
        s.mul(x, factor)
    }

    #[inline(always)]
    fn inner_slope<S: Simd>(s: S, x: S::V) -> S::V {
        s.fma(
            s.mul(x, x),
            s.splat(3.0 * Self::CUBIC),
            s.splat(Self::LINEAR),
        )
    }
}

/// `activation(gate) * up`.
pub(crate) fn gated<G: Gate>(gate: &[f32], up: &[f32]) -> Vec<f32> {
    let fill = |range: Range<usize>, [out]: [&mut [MaybeUninit<f32>]; 1]| {
        let gate = &gate[range.clone()];
        let up = &up[range];
        simd!(s => each_vector!(at in out.len() => {
            let gate = s.load_some(&gate[at()], 0.0);
            let activated = s.mul(gate, sigmoid(s, G::inner(s, gate)));
            s.write_some(&mut out[at()], s.mul(activated, s.load_some(&up[at()], 0.0)));
        }));
    };
    // SAFETY: `fill` writes each value.
    let [out] = unsafe { pool::write_blocks(gate.len(), 1, fill) };
    out
}

/// The gradients of `gate` and `up`.
pub(crate) fn gated_backward<G: Gate>(gate: Matrix, up: Matrix, grad: &[f32]) -> [Vec<f32>; 2] {
    let width = gate.cols;
    let fill = |range: Range<usize>, [grad_gate, grad_up]: [&mut [f32]; 2]| {
        // Each input is widened into the place of its own gradient.
        for (row, at) in (range.start / width..range.end / width).zip((0..).step_by(width)) {
            gate.read_row(row, &mut grad_gate[at..at + width]);
            up.read_row(row, &mut grad_up[at..at + width]);
        }
        let grad = &grad[range];
        simd!(s => each_vector!(at in grad.len() => {
            let gate = s.load_some(&grad_gate[at()], 0.0);
            let up = s.load_some(&grad_up[at()], 0.0);
            let grad = s.load_some(&grad[at()], 0.0);
            let sigmoid = sigmoid(s, G::inner(s, gate));
            let activated = s.mul(gate, sigmoid);
            let opening = s.mul(s.sub(s.splat(1.0), sigmoid), G::inner_slope(s, gate));
            let slope = s.fma(activated, opening, sigmoid);
            s.store_some(&mut grad_gate[at()], s.mul(s.mul(grad, up), slope));
            s.store_some(&mut grad_up[at()], s.mul(grad, activated));
        }));
    };
    pool::new_blocks(grad.len(), width, fill)
}

/// `a + b`.
pub(crate) fn sum(a: &[f32], b: &[f32]) -> Vec<f32> {
    let fill = |range: Range<usize>, [out]: [&mut [MaybeUninit<f32>]; 1]| {
        let (a, b) = (&a[range.clone()], &b[range]);
        simd!(s => each_vector!(at in out.len() => {
            s.write_some(&mut out[at()], s.add(s.load_some(&a[at()], 0.0), s.load_some(&b[at()], 0.0)));
        }));
    };
    // SAFETY: `fill` writes each value.
    let [out] = unsafe { pool::write_blocks(a.len(), 1, fill) };
    out
}

/// `total += other`.
pub(crate) fn add(total: &mut [f32], other: &[f32]) {
    pool::for_blocks([total], 1, |range, [total]| {
        let other = &other[range];
        simd!(s => each_vector!(at in other.len() => {
            let sum = s.add(s.load_some(&total[at()], 0.0), s.load_some(&other[at()], 0.0));
            s.store_some(&mut total[at()], sum);
        }));
    });
}

/// These columns of rows of `width` values.
pub(crate) fn columns(x: &[f32], width: usize, wanted: Range<usize>) -> Vec<f32> {
    let count = wanted.len();
    let [out] = pool::new_blocks(x.len() / width * count, count, |range, [out]| {
        let rows = x[range.start / count * width..].chunks_exact(width);
        for (out, row) in out.chunks_exact_mut(count).zip(rows) {
            out.copy_from_slice(&row[wanted.clone()]);
        }
    });
    out
}

/// Joins matrices that have this many `rows`, row by row.
pub(crate) fn side_by_side(parts: &[&[f32]], rows: usize) -> Vec<f32> {
    let width = parts.iter().map(|part| part.len() / rows).sum();
    let [out] = pool::new_blocks(rows * width, width, |range, [mut out]| {
        for row in range.start / width..range.end / width {
            for part in parts {
                let count = part.len() / rows;
                let to = out
                    .split_off_mut(..count)
                    .expect("the block has whole rows");
                to.copy_from_slice(&part[row * count..][..count]);
            }
        }
    });
    out
}
