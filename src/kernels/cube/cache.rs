//! KV caches as the kernels take them, and writing to them.
//!
//! Each sequence of an engine has a cache of its own. One launch takes as many of those as the device can bind.

use std::ops::Range;

use burn::tensor::Tensor;
use burn_cubecl::cubecl;
use cubecl::prelude::*;

use super::bridge::Buffer;
use super::units::{cube_dim, units};

/// A kernel is compiled for each number of caches, and grows with it.
const MOST_CACHES: usize = 32;
/// The buffers that a kernel binds beside the caches.
const OTHER_BUFFERS: usize = 6;

/// A cache, and the tokens of the pass that belong to it.
pub(super) struct Cache {
    /// The keys and the values, `[batch, key_heads, capacity, dim]`.
    stored: [Buffer; 2],
    shape: [usize; 4],
    tokens: Range<usize>,
    /// Where the first new token of each row goes.
    at: usize,
}

/// A [`Cache`] in a kernel.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Bound<C: Float> {
    pub(super) keys: Box<[C]>,
    pub(super) values: Box<[C]>,
    pub(super) first_token: usize,
    pub(super) end_token: usize,
    seq: usize,
    capacity: usize,
    at: usize,
}

#[cube]
impl<C: Float> Bound<C> {
    /// The number of the first slot of this token's row and key head.
    pub(super) fn first_slot(&self, token: usize, head: usize, heads: usize) -> usize {
        ((token - self.first_token) / self.seq * heads + head) * self.capacity
    }
}

impl Cache {
    pub(super) fn to_read(stored: [Tensor<4>; 2], tokens: Range<usize>) -> Self {
        Self {
            shape: stored[0].dims(),
            stored: stored.map(Buffer::new),
            tokens,
            at: 0,
        }
    }

    pub(super) fn to_write(stored: [Tensor<4>; 2], tokens: Range<usize>, at: usize) -> Self {
        Self {
            shape: stored[0].dims(),
            stored: stored.map(Buffer::unshared),
            tokens,
            at,
        }
    }

    pub(super) fn key_heads(&self) -> usize {
        self.shape[1]
    }

    pub(super) fn into_tensors(self) -> [Tensor<4>; 2] {
        self.stored.map(Buffer::into_tensor)
    }
}

/// The caches of one launch, which have one type.
pub(super) struct Launch<'a>(&'a [Cache]);

impl<'a> Launch<'a> {
    pub(super) fn each(caches: &'a [Cache]) -> impl Iterator<Item = Self> {
        let bindings = caches[0].stored[0]
            .client()
            .properties()
            .hardware
            .max_bindings as usize;
        let most = (bindings.saturating_sub(OTHER_BUFFERS) / 2).clamp(1, MOST_CACHES);
        let alike = caches.chunk_by(|a, b| a.stored[0].element() == b.stored[0].element());
        alike.flat_map(move |caches| caches.chunks(most)).map(Self)
    }

    pub(super) fn tokens(&self) -> Range<usize> {
        self.0[0].tokens.start..self.0[self.0.len() - 1].tokens.end
    }

    pub(super) fn element(&self) -> ElemType {
        self.0[0].stored[0].element()
    }

    pub(super) fn arg<C: Float>(&self) -> SequenceArg<Bound<C>> {
        let mut bound = SequenceArg::new();
        for Cache {
            stored: [keys, values],
            shape: [batch, _, capacity, _],
            tokens,
            at,
        } in self.0
        {
            let seq = tokens.len() / batch;
            bound.push(BoundLaunch::new(
                keys.arg(),
                values.arg(),
                tokens.start,
                tokens.end,
                seq,
                *capacity,
                *at,
            ));
        }
        bound
    }
}

/// One unit for each value of the new keys, from `first_value` on.
#[cube(launch)]
fn append_values<N: Float, C: Float>(
    keys: &[N],
    values: &[N],
    caches: &mut Sequence<Bound<C>>,
    first_value: usize,
    heads: usize,
    dim: usize,
    #[define(N, C)] _elements: [ElemType; 2],
) {
    let value = first_value + ABSOLUTE_POS;
    let token = value / (heads * dim);
    #[unroll]
    for index in 0..caches.len() {
        let cache = caches.index_mut(index);
        if token >= cache.first_token && token < cache.end_token {
            let place = cache.at + (token - cache.first_token) % cache.seq;
            let slot = cache.first_slot(token, value / dim % heads, heads) + place;
            cache.keys[slot * dim + value % dim] = C::cast_from(keys[value]);
            cache.values[slot * dim + value % dim] = C::cast_from(values[value]);
        }
    }
}

/// Writes new keys and values, `[batch, seq, heads, dim]`, each into its token's cache.
pub(super) fn append_to_each(caches: &[Cache], new: [Tensor<4>; 2]) {
    let [_, _, heads, dim] = new[0].dims();
    let [keys, values] = new.map(Buffer::new);
    for launch in Launch::each(caches) {
        append_values::launch(
            keys.client(),
            units(&keys, launch.tokens().len() * heads * dim),
            cube_dim(),
            keys.arg(),
            values.arg(),
            launch.arg(),
            launch.tokens().start * heads * dim,
            heads,
            dim,
            [keys.element(), launch.element()],
        );
    }
}

pub(super) fn append(stored: [Tensor<4>; 2], new: [Tensor<4>; 2], at: usize) -> [Tensor<4>; 2] {
    let [batch, seq, ..] = new[0].dims();
    let cache = Cache::to_write(stored, 0..batch * seq, at);
    append_to_each(std::slice::from_ref(&cache), new);
    cache.into_tensors()
}
