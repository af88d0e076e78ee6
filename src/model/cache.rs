//! The keys and values of tokens already seen. The caller owns them.

use burn::tensor::{DType, Tensor, s};

use crate::ops::{self, Keys};

/// One attention layer's past keys and values.
///
/// Room doubles when it runs out, so adding a token copies only that token. A clone shares memory until it is extended.
#[derive(Clone, Debug, Default)]
pub struct KvCache {
    /// Keys and values, `[batch, key_heads, capacity, dim]`.
    stored: Option<[Tensor<4>; 2]>,
    len: usize,
    reserved: usize,
}

impl KvCache {
    /// The number of tokens held for each row.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no token is held.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Forgets all but the first `len` tokens. An emptied cache can take a batch of another size.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        if self.len == 0 {
            self.stored = None;
        }
    }

    /// Makes the next allocation large enough for `total` tokens, where that is known ahead.
    pub fn reserve(&mut self, total: usize) {
        self.reserved = total;
    }

    /// Adds `[batch, seq, key_heads, dim]` and returns everything held.
    pub(super) fn extend(&mut self, keys: Tensor<4>, values: Tensor<4>) -> Keys {
        let [batch, seq, heads, dim] = keys.dims();
        let device = keys.device().without_autodiff();
        let at = self.len;
        let needed = self.len + seq;
        let room = |capacity: usize| {
            Tensor::zeros(
                [batch, heads, capacity.max(needed).next_multiple_of(32), dim],
                (&device, DType::F32),
            )
        };
        let with_room = |old: Tensor<4>| {
            let [old_batch, old_heads, capacity, old_dim] = old.dims();
            assert_eq!(
                [old_batch, old_heads, old_dim],
                [batch, heads, dim],
                "the cache is for another batch or layer"
            );
            if needed <= capacity {
                return old;
            }
            let capacity = if self.reserved >= needed {
                self.reserved
            } else {
                2 * capacity
            };
            room(capacity).slice_assign(s![.., .., 0..at, ..], old.narrow(2, 0, at))
        };
        let [old_keys, old_values] = match self.stored.take() {
            Some(stored) => stored.map(with_room),
            None => [room(self.reserved), room(self.reserved)],
        };
        let keys = ops::append(old_keys, keys, at);
        let values = ops::append(old_values, values, at);
        self.stored = Some([keys.clone(), values.clone()]);
        self.len = needed;
        Keys {
            keys,
            values,
            heads_first: true,
        }
    }
}

/// A [`KvCache`] for each block of a [`Decoder`](super::Decoder).
#[derive(Clone, Debug, Default)]
pub struct DecoderCache {
    layers: Vec<KvCache>,
    reserved: usize,
}

impl DecoderCache {
    /// The number of tokens held for each row.
    pub fn len(&self) -> usize {
        self.layers.first().map_or(0, KvCache::len)
    }

    /// Whether no token is held.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Forgets all but the first `len` tokens.
    pub fn truncate(&mut self, len: usize) {
        self.layers.iter_mut().for_each(|layer| layer.truncate(len));
    }

    /// Makes the next allocation large enough for `total` tokens, where that is known ahead.
    pub fn reserve(&mut self, total: usize) {
        self.reserved = total;
    }

    /// Keeps the given rows of the batch, in that order.
    pub(crate) fn keep_rows(&mut self, rows: &[usize]) {
        for layer in &mut self.layers {
            let keep = |all: Tensor<4>| {
                Tensor::cat(
                    rows.iter()
                        .map(|&row| all.clone().narrow(0, row, 1))
                        .collect(),
                    0,
                )
            };
            layer.stored = layer.stored.take().map(|stored| stored.map(keep));
        }
    }

    pub(super) fn layer(&mut self, index: usize) -> &mut KvCache {
        if self.layers.len() <= index {
            self.layers.resize(index + 1, KvCache::default());
        }
        self.layers[index].reserve(self.reserved);
        &mut self.layers[index]
    }
}
