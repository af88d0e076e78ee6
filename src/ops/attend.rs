//! Scaled dot-product attention with grouped key heads.

use std::ops::Range;

use burn::tensor::activation::softmax;
use burn::tensor::{Bool, Device, Tensor};

use super::autodiff::{Link, record};
use super::host::{Host, has_kernels, indices};
use super::keys::{KeyLayout, Keys, to_pairs};
use super::saved::Saved;
use crate::kernels::cpu::attention::{Attention, Outcome};
use crate::kernels::cpu::gemm::{Arithmetic, Word};

/// The most scores that the portable path holds at once: 64 MiB, half of the smallest binding
/// limit.
const SCORES: usize = 1 << 24;

/// `queries` and the result are `[batch, seq, heads, dim]`. `visible` is `[batch, seq]`, from an
/// `AttentionMask`. Keys from a cache are multiplied in the cache's type, whatever `arithmetic` is.
pub(crate) fn attend(
    queries: Tensor<4>,
    keys: Keys,
    visible: Vec<Range<usize>>,
    arithmetic: Arithmetic,
) -> Tensor<4> {
    if has_kernels(&queries.device()) {
        tuned(queries, keys, visible, arithmetic)
    } else {
        portable(queries, keys, &visible, SCORES)
    }
}

/// The query heads that share a key head, folded into the query axis so that no key is repeated.
fn fold(queries: Tensor<4>, key_heads: usize) -> Tensor<4> {
    let [batch, seq, heads, dim] = queries.dims();
    let grouped = queries.reshape([batch, seq, key_heads, heads / key_heads * dim]);
    grouped
        .swap_dims(1, 2)
        .reshape([batch, key_heads, seq * heads / key_heads, dim])
}

/// True where a folded query must not see one of `keys`. `None` if it sees them all.
pub(super) fn blocked(
    seen: &[&Range<usize>],
    keys: &Range<usize>,
    shape: [usize; 4],
    device: &Device,
) -> Option<Tensor<4, Bool>> {
    if seen.iter().all(|&seen| seen == keys) {
        return None;
    }
    let [batch, _, folded, count] = shape;
    let group = batch * folded / seen.len();
    let bound = |end: fn(&Range<usize>) -> usize| {
        let each = seen
            .iter()
            .flat_map(|seen| std::iter::repeat_n(end(seen), group));
        indices(each, device)
            .reshape([batch, 1, folded, 1])
            .expand([batch, 1, folded, count])
    };
    let key = indices(keys.clone(), device)
        .reshape([1, 1, 1, count])
        .expand([batch, 1, folded, count]);
    let outside = key
        .clone()
        .lower(bound(|seen| seen.start))
        .bool_or(key.greater_equal(bound(|seen| seen.end)));
    Some(outside.expand(shape))
}

fn weights(queries: Tensor<4>, keys: Tensor<4>, blocked: Option<Tensor<4, Bool>>) -> Tensor<4> {
    let scale = (queries.dims()[3] as f32).sqrt().recip();
    let scores = (queries * scale).matmul(keys.swap_dims(2, 3));
    match blocked {
        Some(blocked) => softmax(scores.mask_fill(blocked, f32::NEG_INFINITY), 3),
        None => softmax(scores, 3),
    }
}

/// Takes the queries in chunks of at most `budget` scores, each with only the keys that it can see.
pub(super) fn portable(
    queries: Tensor<4>,
    keys: Keys,
    visible: &[Range<usize>],
    budget: usize,
) -> Tensor<4> {
    let [batch, seq, heads, dim] = queries.dims();
    let device = queries.device();
    let [keys, values] = keys.by_head();
    let [_, key_heads, capacity, _] = keys.dims();
    let per_chunk = (budget / (batch * heads * capacity)).clamp(1, seq);
    let attend_chunk = |first: usize| {
        let count = per_chunk.min(seq - first);
        let seen: Vec<&Range<usize>> = visible
            .chunks(seq)
            .flat_map(|row| &row[first..first + count])
            .collect();
        let span = seen.iter().fold(seen[0].clone(), |span, seen| {
            span.start.min(seen.start)..span.end.max(seen.end)
        });
        let queries = fold(queries.clone().narrow(1, first, count), key_heads);
        let [keys, values] =
            [&keys, &values].map(|all| all.clone().narrow(2, span.start, span.len()));
        let blocked = blocked(
            &seen,
            &span,
            [batch, key_heads, queries.dims()[2], span.len()],
            &device,
        );
        let mixed = if [&queries, &keys, &values]
            .iter()
            .any(|tensor| tensor.is_autodiff())
        {
            weights(queries, keys, blocked).matmul(values)
        } else {
            // The mask is always explicit: libtorch aligns `is_causal` to the first key, and the
            // others to the last.
            let mask = blocked.map(|blocked| {
                if mask_means_visible(&device) {
                    blocked.bool_not()
                } else {
                    blocked
                }
            });
            burn::tensor::module::attention(queries, keys, values, mask, None, Default::default())
        };
        let grouped = mixed.reshape([batch, key_heads, count, heads / key_heads * dim]);
        grouped.swap_dims(1, 2).reshape([batch, count, heads, dim])
    };
    let mut chunks: Vec<Tensor<4>> = (0..seq).step_by(per_chunk).map(attend_chunk).collect();
    if chunks.len() == 1 {
        chunks.remove(0)
    } else {
        Tensor::cat(chunks, 1)
    }
}

/// Burn hands its mask to PyTorch unchanged, where true has the opposite meaning.
fn mask_means_visible(device: &Device) -> bool {
    match device.as_dispatch() {
        #[cfg(feature = "tch")]
        burn::backend::DispatchDevice::LibTorch(_) => true,
        #[allow(unreachable_patterns)]
        _ => false,
    }
}

pub(super) fn tuned(
    queries: Tensor<4>,
    Keys {
        keys,
        values,
        layout,
    }: Keys,
    visible: Vec<Range<usize>>,
    arithmetic: Arithmetic,
) -> Tensor<4> {
    let shape = queries.dims();
    let [.., dim] = shape;
    let device = queries.device();
    let links = [&queries, &keys, &values].map(Link::to);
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
    let inputs = Inputs {
        tensors: [queries, keys, values].map(Host::take),
        word,
        shape,
        key_heads,
        key_strides,
        visible,
    };
    let (out, log_sums) = inputs.attention().forward();
    let out = Host::new(out, &shape, &device);
    let tracked = links.iter().any(Link::is_tracked);
    let saved = tracked.then(|| Saved::new(out.clone(), shape[2] * dim, arithmetic));
    record(links, out.into_tensor(), move |grad| {
        let out = saved.expect("a result with no tracked input has no backward pass");
        let outcome = Outcome {
            out: &out.to_f32(),
            log_sums: &log_sums,
            grad,
        };
        inputs.attention().backward(outcome).map(Some).into()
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
    visible: Vec<Range<usize>>,
}

impl Inputs {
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
            visible: &self.visible,
        }
    }
}
