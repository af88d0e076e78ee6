//! Scaled dot-product attention with grouped key heads.

use burn::tensor::{DType, Device, Tensor};

use super::autodiff::{Link, record};
use super::block_attention::{self, Plain};
use super::fused;
use super::host::{Host, has_kernels, upload};
use super::keys::{KeyLayout, Keys, to_pairs};
use super::partial::Partial;
use super::saved::Saved;
use super::twin::{fused_kernels, product_type};
use crate::device::scratch_limit;
use crate::kernels::cpu::attention::{Attention, Outcome};
use crate::kernels::cpu::gemm::{Arithmetic, Word};
use crate::kernels::fused::cast;
use crate::kernels::visible::Visible;

/// `queries` and the result are `[batch, seq, heads, dim]`, in one type. Keys from a cache are
/// multiplied in the cache's type, whatever `arithmetic` is.
pub(crate) fn attend(
    queries: Tensor<4>,
    keys: Keys,
    visible: Visible,
    arithmetic: Arithmetic,
) -> Tensor<4> {
    let device = queries.device();
    if has_kernels(&device) {
        return tuned(queries, keys, visible, arithmetic);
    }
    let Some(kernels) = fused_kernels(&device) else {
        return portable(queries, keys, &visible, scratch_limit(&device));
    };
    let inputs = by_head(queries, keys, arithmetic);
    fused::attention::attend(kernels, inputs, &visible)
}

/// [`attend`] over a part of the keys.
pub(crate) fn attend_part(
    queries: Tensor<4>,
    keys: Keys,
    visible: &Visible,
    arithmetic: Arithmetic,
) -> Partial {
    let device = queries.device();
    let keys = keys.before(visible.whole().keys.end);
    if has_kernels(&device) {
        return tuned_part(queries, keys, visible.clone(), arithmetic);
    }
    let inputs = by_head(queries, keys, arithmetic);
    match fused_kernels(&device) {
        Some(kernels) => fused::attention::attend_part(kernels, inputs, visible),
        None => block_attention::attend_part(inputs, visible, &Plain, scratch_limit(&device)),
    }
}

/// The inputs of a backend's own attention.
fn by_head(queries: Tensor<4>, keys: Keys, arithmetic: Arithmetic) -> [Tensor<4>; 3] {
    let dtype = match keys.layout {
        KeyLayout::Projected => product_type(arithmetic, &queries.device()),
        _ => keys.keys.dtype(),
    };
    let [keys, values] = keys.by_head().map(|tensor| cast(tensor, dtype));
    [queries, keys, values]
}

/// Puts the mask on the device now, if [`attend`] would.
pub(crate) fn upload_mask(visible: &Visible, device: &Device) {
    if !has_kernels(device) {
        visible.bounds(device);
    }
}

/// Holds at most `budget` scores at once.
pub(super) fn portable(
    queries: Tensor<4>,
    keys: Keys,
    visible: &Visible,
    budget: usize,
) -> Tensor<4> {
    let [keys, values] = keys.by_head().map(|tensor| cast(tensor, DType::F32));
    block_attention::attend([queries, keys, values], visible, &Plain, budget)
}

pub(super) fn tuned(
    queries: Tensor<4>,
    keys: Keys,
    visible: Visible,
    arithmetic: Arithmetic,
) -> Tensor<4> {
    let shape = queries.dims();
    let device = queries.device();
    let links = [&queries, &keys.keys, &keys.values].map(Link::to);
    let inputs = Inputs::new(queries, keys, visible, arithmetic);
    let (out, log_sums) = inputs.attention().forward();
    let out = Host::new(out, &shape, &device);
    let tracked = links.iter().any(Link::is_tracked);
    let saved = tracked.then(|| Saved::new(out.clone(), shape[2] * shape[3], arithmetic));
    record(links, out.into_tensor(), move |grad| {
        let out = saved.expect("a result with no tracked input has no backward pass");
        let outcome = Outcome {
            out: &out.to_f32(),
            log_sums: &log_sums,
            grad,
            grad_log_sums: None,
        };
        inputs.attention().backward(outcome).map(Some).into()
    })
}

pub(super) fn tuned_part(
    queries: Tensor<4>,
    keys: Keys,
    visible: Visible,
    arithmetic: Arithmetic,
) -> Partial {
    let shape = queries.dims();
    let [batch, seq, heads, _] = shape;
    let key_shape = keys.keys.dims();
    let device = queries.device();
    let links = [&queries, &keys.keys, &keys.values].map(Link::to);
    let inputs = Inputs::new(queries, keys, visible, arithmetic);
    let (out, log_sums) = inputs.attention().forward();
    let partial = Partial {
        out: upload(out, shape, &device),
        log_sums: upload(log_sums, [batch, seq, heads, 1], &device),
    };
    partial.recorded(links, move |results, grads| {
        let outcome = Outcome {
            out: &Host::take(results.out),
            log_sums: &Host::take(results.log_sums),
            grad: &Host::take(grads.out),
            grad_log_sums: Some(&Host::take(grads.log_sums)),
        };
        let [queries, keys, values] = inputs.attention().backward(outcome);
        [
            upload(queries, shape, &device),
            upload(keys, key_shape, &device),
            upload(values, key_shape, &device),
        ]
    })
}

/// An [`Attention`] that owns what it reads, so that it can wait for the backward pass.
struct Inputs {
    /// The queries, keys and values.
    tensors: [Host; 3],
    word: Word,
    shape: [usize; 4],
    key_heads: usize,
    key_strides: [usize; 3],
    visible: Visible,
}

impl Inputs {
    fn new(
        queries: Tensor<4>,
        Keys {
            keys,
            values,
            layout,
        }: Keys,
        visible: Visible,
        arithmetic: Arithmetic,
    ) -> Self {
        let shape = queries.dims();
        let [.., dim] = shape;
        let [_, outer, inner, _] = keys.dims();
        let (key_heads, key_strides) = match layout {
            KeyLayout::Projected => (inner, [outer * inner * dim, dim, inner * dim]),
            _ => (outer, [outer * inner * dim, inner * dim, dim]),
        };
        let (word, [keys, values]) = match layout {
            KeyLayout::Projected if arithmetic == Arithmetic::Bf16 && dim.is_multiple_of(2) => {
                (Word::Bf16Pair, [keys, values].map(to_pairs))
            }
            KeyLayout::Projected | KeyLayout::Cache => (Word::F32, [keys, values]),
            KeyLayout::Bf16Cache => (Word::Bf16Pair, [keys, values]),
        };
        // The queries stay in f32, so that the backward pass finds the very same scores.
        Self {
            tensors: [queries, keys, values].map(Host::take),
            word,
            shape,
            key_heads,
            key_strides,
            visible,
        }
    }

    fn attention(&self) -> Attention<'_> {
        let [queries, keys, values] = &self.tensors;
        Attention {
            queries,
            keys,
            values,
            word: self.word,
            shape: self.shape,
            key_heads: self.key_heads,
            key_strides: self.key_strides,
            visible: self.visible.ranges(),
        }
    }
}
