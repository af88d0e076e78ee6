//! Keys and values as attention takes them, and writing them into a cache.

use std::ops::Range;

use burn::tensor::{Tensor, s};

use super::dispatch::fused_kernels;
use super::host::{Host, has_kernels, to_f32, upload};
use super::rotate::{Angles, rotate};
use crate::kernels::cpu::attention::KvFormat;
use crate::kernels::fused::cast;

#[derive(Clone)]
pub(crate) struct Keys {
    pub(crate) keys: Tensor<4>,
    pub(crate) values: Tensor<4>,
    pub(crate) layout: KeyLayout,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyLayout {
    /// `[batch, seq, key_heads, dim]`, as they were projected.
    Projected,
    /// `[batch, key_heads, capacity, dim]`, in f32 or in the type of the device's matmuls.
    Cache,
    /// `[batch, key_heads, capacity, words]`, for the CPU kernels: see [`pack`].
    PackedCache(KvFormat),
}

impl Keys {
    /// Both as `[batch, key_heads, keys, dim]`.
    pub(super) fn by_head(self) -> [Tensor<4>; 2] {
        [self.keys, self.values].map(|tensor| match self.layout {
            KeyLayout::Projected => tensor.swap_dims(1, 2),
            KeyLayout::Cache => tensor,
            KeyLayout::PackedCache(format) => unpack(tensor, format),
        })
    }

    /// Without the projected keys from `end` on. A cache is read where it lies, and stays whole.
    pub(super) fn before(mut self, end: usize) -> Self {
        if self.layout == KeyLayout::Projected {
            self.keys = self.keys.narrow(1, 0, end);
            self.values = self.values.narrow(1, 0, end);
        }
        self
    }

    /// Rotates the keys in `range`. Those of a cache are rotated in place, as long as the caller
    /// held the only handle.
    pub(crate) fn rerotate(mut self, range: &Range<usize>, angles: &Angles) -> Self {
        if self.layout == KeyLayout::Projected {
            // In f32, a key is rounded once however often it is rotated.
            let keys = to_f32(self.keys);
            let part = keys.clone().narrow(1, range.start, range.len());
            let part = rotate(part, angles, false);
            self.keys = keys.slice_assign(s![.., range.clone(), .., ..], part);
            return self;
        }
        let part = self.keys.clone().narrow(2, range.start, range.len());
        let part = part.swap_dims(1, 2);
        let part = match self.layout {
            KeyLayout::PackedCache(format) => {
                pack(rotate(unpack(part, format), angles, false), format)
            }
            _ => rotate(part, angles, false),
        };
        self.keys = write(self.keys, part, range.start);
        self
    }
}

/// Rounds the last axis to `format`, and puts the bits in the place of f32 values. ndarray has no 16-bit
/// types, but Burn can copy and slice such a tensor on any backend.
pub(crate) fn pack(tensor: Tensor<4>, format: KvFormat) -> Tensor<4> {
    if format == KvFormat::F32 {
        return tensor;
    }
    let [a, b, c, dim] = tensor.dims();
    let words = format.pack(&Host::read(&tensor), dim);
    upload(words, [a, b, c, format.words(dim)], &tensor.device())
}

/// The reverse of [`pack`].
pub(crate) fn unpack(tensor: Tensor<4>, format: KvFormat) -> Tensor<4> {
    let [a, b, c, words] = tensor.dims();
    let dim = format.dim(words);
    let values = format.unpack(&Host::read(&tensor), dim);
    upload(values, [a, b, c, dim], &tensor.device())
}

/// Writes new keys and values, `[batch, seq, heads, dim]`, into their caches,
/// `[batch, heads, capacity, dim]`, from position `at`. Nothing else is copied as long as the caller
/// held the only handles.
pub(crate) fn append(caches: [Tensor<4>; 2], new: [Tensor<4>; 2], at: usize) -> [Tensor<4>; 2] {
    let device = caches[0].device();
    let in_graph = caches.iter().chain(&new).any(Tensor::is_autodiff);
    let [keys, values] = new;
    if !in_graph && let Some(kernels) = fused_kernels(&device) {
        let values = cast(values, keys.dtype());
        return kernels.append(caches, [keys, values], at);
    }
    let [cached_keys, cached_values] = caches;
    [
        write(cached_keys, keys, at),
        write(cached_values, values, at),
    ]
}

/// [`append`] for one tensor.
fn write(cache: Tensor<4>, new: Tensor<4>, at: usize) -> Tensor<4> {
    let in_graph = cache.is_autodiff() || new.is_autodiff();
    if !in_graph && has_kernels(&cache.device()) {
        append_kernel(cache, new, at)
    } else {
        append_reference(cache, new, at)
    }
}

pub(super) fn append_reference(cache: Tensor<4>, new: Tensor<4>, at: usize) -> Tensor<4> {
    let end = at + new.dims()[1];
    let new = cast(new, cache.dtype());
    cache.slice_assign(s![.., .., at..end, ..], new.swap_dims(1, 2))
}

fn append_kernel(cache: Tensor<4>, new: Tensor<4>, at: usize) -> Tensor<4> {
    let capacity = cache.dims()[2];
    let [_, seq, heads, dim] = new.dims();
    let mut cache = Host::take(cache);
    let slots = cache.make_mut();
    for (i, vector) in Host::take(new).chunks_exact(dim).enumerate() {
        let row = i / (seq * heads);
        let token = i / heads % seq;
        let head = i % heads;
        slots[((row * heads + head) * capacity + at + token) * dim..][..dim]
            .copy_from_slice(vector);
    }
    cache.into_tensor()
}
