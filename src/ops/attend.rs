//! Scaled dot-product attention with grouped key heads.

use burn::tensor::{Device, Tensor};

use super::autodiff::{Link, record_tensors};
use super::block_attention::{self, Plain};
use super::dispatch::{fused_kernels, matmul_dtype};
use super::host::{Host, has_kernels, upload};
use super::keys::{KeyLayout, Keys, pack};
use super::partial::{Attended, Partial};
use super::saved::Saved;
use crate::device::scratch_limit;
use crate::kernels::cpu::attention::{Attention, KvFormat, Outcome};
use crate::kernels::cpu::gemm::{ComputeDtype, Word};
use crate::kernels::fused::{self, JointAttention, cast};
use crate::kernels::visible::Visible;

/// `queries` and the result are `[batch, seq, heads, dim]`, in one type. Keys from a cache in a type that
/// has matmuls are multiplied in that type, whatever `compute_dtype` is. But if that is one of the int8 types,
/// the CPU kernels multiply a long cache in int8.
pub(crate) fn attend(
    queries: Tensor<4>,
    keys: Keys,
    visible: Visible,
    compute_dtype: ComputeDtype,
) -> Tensor<4> {
    run(queries, keys, visible, compute_dtype, false).out
}

/// [`attend`] over a part of the keys.
pub(crate) fn attend_part(
    queries: Tensor<4>,
    keys: Keys,
    visible: &Visible,
    compute_dtype: ComputeDtype,
) -> Partial {
    let keys = keys.before(visible.whole().keys.end);
    run(queries, keys, visible.clone(), compute_dtype, true).into_partial()
}

/// With `partial`, the result has each query's log-sum-exp.
fn run(
    queries: Tensor<4>,
    keys: Keys,
    visible: Visible,
    compute_dtype: ComputeDtype,
    partial: bool,
) -> Attended {
    let device = queries.device();
    if has_kernels(&device) {
        return kernel(queries, keys, visible, compute_dtype, partial);
    }
    let seq = queries.dims()[1];
    let inputs = by_head(queries, keys, compute_dtype);
    let needs_backward = if partial {
        inputs.iter().any(Tensor::is_autodiff)
    } else {
        inputs.iter().any(Tensor::is_tracked)
    };
    let steps = match fused_kernels(&device).map(|kernels| kernels.attention(seq, needs_backward)) {
        Some(fused::Attention::InBlocks(steps)) => steps,
        Some(fused::Attention::Whole(kernel)) if !partial => {
            let links = inputs.iter().map(Link::to).collect();
            let inputs = inputs.map(Tensor::without_autodiff);
            let (out, backward) = kernel.attend(inputs, &visible, needs_backward);
            let out = record_tensors(links, out, move |grad| {
                backward.expect("an input is tracked")(grad)
                    .map(Some)
                    .into()
            });
            return Attended::new(out, None);
        }
        Some(fused::Attention::Whole(kernel)) if !needs_backward => {
            match kernel.attend_part(inputs.clone(), &visible) {
                Some([out, log_sums]) => return Attended::new(out, Some(log_sums)),
                None => &Plain,
            }
        }
        _ => &Plain,
    };
    block_attention::attend(inputs, &visible, steps, scratch_limit(&device), partial)
}

/// The inputs of a backend's own attention.
fn by_head(queries: Tensor<4>, keys: Keys, compute_dtype: ComputeDtype) -> [Tensor<4>; 3] {
    let dtype = match keys.layout {
        KeyLayout::Projected => matmul_dtype(compute_dtype.for_floats(), &queries.device()),
        _ => keys.keys.dtype(),
    };
    let [keys, values] = keys.by_head().map(|tensor| cast(tensor, dtype));
    [queries, keys, values]
}

/// The kernel that decodes several sequences at once, if `device` has one.
pub(crate) fn joint_attention(device: &Device) -> Option<&'static dyn JointAttention> {
    fused_kernels(device)?.joint_attention()
}

/// Puts the mask on the device now, if [`attend`] would.
pub(crate) fn upload_mask(visible: &Visible, device: &Device) {
    if !has_kernels(device) {
        visible.bounds(device);
    }
}

fn kernel(
    queries: Tensor<4>,
    keys: Keys,
    visible: Visible,
    compute_dtype: ComputeDtype,
    partial: bool,
) -> Attended {
    let shape = queries.dims();
    let [batch, seq, heads, dim] = shape;
    let mut key_shape = keys.keys.dims();
    // Keys in bf16 pairs still have a gradient for each value.
    key_shape[3] = dim;
    let device = queries.device();
    let links = [&queries, &keys.keys, &keys.values].map(Link::to);
    let tracked = links.iter().any(Link::is_tracked);
    // Training has no cache, so its passes with and without gradients agree.
    let allows_int8 =
        compute_dtype.has_int8_attention() && keys.layout != KeyLayout::Projected && !tracked;
    let compute_dtype = compute_dtype.for_floats();
    let inputs = Inputs::new(queries, keys, visible, compute_dtype);
    let attention = Attention {
        allows_int8,
        ..inputs.attention()
    };
    let (out, log_sums) = attention.forward();
    let out = Host::new(out, &shape, &device);
    // Only a whole result goes on into a matmul, which rounds it.
    let kept_in = if partial {
        ComputeDtype::F32
    } else {
        compute_dtype
    };
    let saved = tracked.then(|| Saved::new(out.clone(), heads * dim, kept_in));
    let returned = partial.then(|| upload(log_sums.clone(), [batch, seq, heads, 1], &device));
    Attended::new(out.into_tensor(), returned).recorded(links, move |grads| {
        let grad_log_sums = grads.log_sums.map(Host::take);
        let [queries, keys, values] = inputs.attention().backward(Outcome {
            out: &saved.expect("an input is tracked").to_f32(),
            log_sums: &log_sums,
            grad: &Host::take(grads.out),
            grad_log_sums: grad_log_sums.as_deref(),
        });
        [(queries, shape), (keys, key_shape), (values, key_shape)]
            .map(|(grad, shape)| upload(grad, shape, &device))
    })
}

/// An [`Attention`] that owns what it reads, so that it can wait for the backward pass.
struct Inputs {
    /// The queries, keys and values.
    tensors: [Host; 3],
    format: KvFormat,
    word: Word,
    shape: [usize; 4],
    key_heads: usize,
    key_strides: [usize; 3],
    visible: Visible,
}

impl Inputs {
    fn new(queries: Tensor<4>, keys: Keys, visible: Visible, compute_dtype: ComputeDtype) -> Self {
        let layout = keys.layout;
        let shape = queries.dims();
        let [.., dim] = shape;
        let [_, outer, inner, _] = keys.keys.dims();
        let in_bf16 = compute_dtype == ComputeDtype::Bf16;
        let mut pair = [keys.keys, keys.values];
        let format = match layout {
            KeyLayout::Projected if in_bf16 => {
                let format = KvFormat::Bf16.fitting(dim);
                pair = pair.map(|tensor| pack(tensor, format));
                format
            }
            KeyLayout::Projected | KeyLayout::Cache => KvFormat::F32,
            KeyLayout::PackedCache(format) => format,
        };
        let word = match format {
            KvFormat::Bf16 => Word::Bf16Pair,
            KvFormat::F16 | KvFormat::Q8 if in_bf16 => Word::Bf16Pair,
            _ => Word::F32,
        };
        let row = format.words(dim) * format.values_per_word();
        let (key_heads, key_strides) = match layout {
            KeyLayout::Projected => (inner, [outer * inner * row, row, inner * row]),
            _ => (outer, [outer * inner * row, inner * row, row]),
        };
        let [keys, values] = pair;
        // The queries stay in f32, so that the backward pass finds the very same scores.
        Self {
            tensors: [queries, keys, values].map(Host::take),
            format,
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
            format: self.format,
            word: self.word,
            allows_int8: false,
            shape: self.shape,
            key_heads: self.key_heads,
            key_strides: self.key_strides,
            visible: self.visible.ranges(),
        }
    }
}
