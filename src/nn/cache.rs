//! The keys and values of tokens already seen. The caller owns them.

use burn::tensor::{DType, Device, Tensor, s};

use super::remap::TurnedKeys;
use crate::device::check_tensor_size;
use crate::error::{Result, ensure};
use crate::ops::{self, Arithmetic, KeyLayout, Keys};

/// One attention layer's past keys and values.
///
/// Room doubles when it runs out, so adding a token copies only that token. A clone shares memory
/// until it is extended. It holds 16 bits if the layer that first fills it computes in 16 bits.
#[derive(Clone, Debug, Default)]
pub struct KvCache {
    /// Keys and values, `[batch, key_heads, capacity, dim]`.
    stored: Option<[Tensor<4>; 2]>,
    /// Whether they are the CPU kernels' pairs of bf16, which halves their last axis.
    paired: bool,
    /// The keys that self-extend has moved to their far positions.
    pub(super) turned: TurnedKeys,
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
        self.turned.truncate(len);
        if self.len == 0 {
            self.stored = None;
        }
    }

    /// Makes the next allocation large enough for `total` tokens, where that is known ahead.
    pub fn reserve(&mut self, total: usize) {
        self.reserved = total;
    }

    /// The first `len` tokens in memory of their own, with room for `total`.
    pub(crate) fn copy_start(&self, len: usize, total: usize) -> Self {
        let mut copy = self.clone();
        copy.truncate(len);
        copy.reserve(total);
        copy.move_to(total.max(len).next_multiple_of(32));
        copy
    }

    /// Moves what is held into new tensors of `capacity` tokens.
    fn move_to(&mut self, capacity: usize) {
        let len = self.len;
        let moved = |old: Tensor<4>| {
            let [batch, heads, _, dim] = old.dims();
            let device = old.device().without_autodiff();
            let room = Tensor::zeros([batch, heads, capacity, dim], (&device, old.dtype()));
            room.slice_assign(s![.., .., 0..len, ..], old.narrow(2, 0, len))
        };
        self.stored = self.stored.take().map(|stored| stored.map(moved));
    }

    fn capacity(&self) -> usize {
        self.stored.as_ref().map_or(0, |[keys, _]| keys.dims()[2])
    }

    /// The capacity to grow to, when `needed` tokens do not fit.
    fn next_capacity(&self, needed: usize) -> usize {
        let wanted = if self.reserved >= needed {
            self.reserved
        } else {
            needed.max(2 * self.capacity())
        };
        wanted.checked_next_multiple_of(32).unwrap_or(usize::MAX)
    }

    /// Refuses keys of `[batch, seq, key_heads, dim]` that [`KvCache::extend`] could not add.
    pub(super) fn check(
        &self,
        [batch, seq, heads, dim]: [usize; 4],
        device: &Device,
    ) -> Result<()> {
        if let Some([keys, _]) = &self.stored {
            let [own_batch, own_heads, _, words] = keys.dims();
            let own_dim = if self.paired { 2 * words } else { words };
            ensure!(
                own_batch == batch,
                "the cache holds {own_batch} rows but the batch has {batch}"
            );
            ensure!(
                [own_heads, own_dim] == [heads, dim],
                "the cache is for another layer: it holds {own_heads} key heads of {own_dim}, not {heads} of {dim}"
            );
            ensure!(
                keys.device() == *device,
                "the cache is on another device than the layer"
            );
        }
        let needed = self.len + seq;
        if needed > self.capacity() {
            let shape = [batch, heads, self.next_capacity(needed), dim];
            check_tensor_size(
                &shape,
                device,
                "the cache's keys",
                "reserve or pass fewer tokens",
            )?;
        }
        Ok(())
    }

    /// Adds `[batch, seq, key_heads, dim]` and lends out everything held, so that keys can turn in
    /// place. [`KvCache::take_back`] must follow.
    pub(super) fn extend(
        &mut self,
        keys: Tensor<4>,
        values: Tensor<4>,
        arithmetic: Arithmetic,
    ) -> Keys {
        let dtype = self.settle_type(&keys, &values, arithmetic);
        let [keys, values] = if self.paired {
            [keys, values].map(ops::to_pairs)
        } else {
            [keys, values]
        };
        let [batch, seq, heads, dim] = keys.dims();
        let at = self.len;
        let needed = at + seq;
        if self.stored.is_none() {
            let shape = [batch, heads, self.next_capacity(needed), dim];
            let device = keys.device().without_autodiff();
            let room = || Tensor::zeros(shape, (&device, dtype));
            self.stored = Some([room(), room()]);
        } else if needed > self.capacity() {
            self.move_to(self.next_capacity(needed));
        }
        let stored = self.stored.take().expect("room was made");
        let [keys, values] = ops::append(stored, [keys, values], at);
        self.len = needed;
        Keys {
            keys,
            values,
            layout: if self.paired {
                KeyLayout::Bf16Cache
            } else {
                KeyLayout::Cache
            },
        }
    }

    pub(super) fn take_back(&mut self, keys: Keys) {
        self.stored = Some([keys.keys, keys.values]);
    }

    /// Chooses between f32 and 16 bits, before these keys and values are added, and returns the
    /// type of the tensors. A cache that meets another type than its own goes on in f32.
    fn settle_type(
        &mut self,
        keys: &Tensor<4>,
        values: &Tensor<4>,
        arithmetic: Arithmetic,
    ) -> DType {
        let device = keys.device();
        // Gradients cannot flow through pairs, and would add up badly in 16 bits.
        let in_graph = keys.is_autodiff() || values.is_autodiff();
        let arithmetic = if in_graph {
            Arithmetic::F32
        } else {
            arithmetic
        };
        let wants_pairs = arithmetic == Arithmetic::Bf16
            && keys.dims()[3].is_multiple_of(2)
            && ops::has_kernels(&device);
        let wanted = ops::product_type(arithmetic, &device);
        let Some([held, _]) = &self.stored else {
            self.paired = wants_pairs;
            return wanted;
        };
        if self.paired && !wants_pairs {
            self.stored = self.stored.take().map(|stored| stored.map(ops::from_pairs));
            self.paired = false;
        } else if held.dtype() == wanted {
            return wanted;
        } else {
            self.stored = self.stored.take().map(|stored| stored.map(ops::to_f32));
        }
        DType::F32
    }
}
