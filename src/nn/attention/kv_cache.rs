//! The KV cache of one attention layer. The caller owns it.

use burn::tensor::{DType, Device, Tensor, s};

use super::self_extend::RerotatedKeys;
use crate::device::check_tensor_size;
use crate::error::{Result, ensure};
use crate::nn::checks::check_rows;
use crate::ops::{self, CacheDtype, CacheRoom, ComputeDtype, KeyLayout, Keys, KvFormat};

/// A KV cache: one attention layer's keys and values for the tokens that it has seen.
///
/// Its capacity doubles when it runs out, so adding a token usually copies only that token. A clone
/// shares memory until it is extended. The layer that first fills it chooses its
/// [number type](CacheDtype).
#[derive(Clone, Debug, Default)]
pub struct KvCache {
    /// Keys and values, `[batch, key_heads, capacity, dim]`.
    stored: Option<[Tensor<4>; 2]>,
    /// How the CPU kernels have packed their last axis. It is `F32` on any other backend.
    format: KvFormat,
    /// The keys that self-extend has moved to their far positions.
    pub(super) rerotated: RerotatedKeys,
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
        self.rerotated.truncate(len);
        if self.len == 0 {
            self.stored = None;
        }
    }

    /// Makes the next allocation large enough for `total` tokens, where that is known ahead.
    pub fn reserve(&mut self, total: usize) {
        self.reserved = total;
    }

    /// Makes row `i` a copy of row `rows[i]`. That repeats, reorders and drops rows, as beam search does:
    /// `[0, 0, 0]` turns one prompt into three beams. An empty cache stays as it is.
    pub fn select_rows(&mut self, rows: &[usize]) -> Result<()> {
        let Some([keys, _]) = &self.stored else {
            return Ok(());
        };
        let [batch, heads, capacity, dim] = keys.dims();
        let device = keys.device();
        check_rows(rows, batch)?;
        let shape = [rows.len(), heads, capacity, dim];
        check_tensor_size(&shape, &device, "the cache's keys", "select fewer rows")?;
        let indices = ops::indices(rows.iter().copied(), &device);
        let select = |all: Tensor<4>| all.select(0, indices.clone());
        self.stored = self.stored.take().map(|stored| stored.map(select));
        self.rerotated.select_rows(rows);
        Ok(())
    }

    /// Moves the tokens into memory that no clone shares, with a capacity of `total` tokens.
    #[cfg(feature = "text")]
    pub(crate) fn reallocate(&mut self, total: usize) {
        self.reserve(total);
        self.move_to(total.max(self.len).next_multiple_of(32));
    }

    /// The memory that one token of one row takes, or 0 while the cache is empty.
    pub(crate) fn bytes_per_token(&self) -> usize {
        self.stored.as_ref().map_or(0, |[keys, _]| {
            let [_, heads, _, dim] = keys.dims();
            2 * heads * dim * keys.dtype().size()
        })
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
            let own_dim = self.format.dim(words);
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

    /// Adds `[batch, seq, key_heads, dim]` and lends out everything held, so that keys can be rotated
    /// in place. [`KvCache::take_back`] must follow.
    pub(super) fn extend(
        &mut self,
        keys: Tensor<4>,
        values: Tensor<4>,
        cache_dtype: CacheDtype,
        compute_dtype: ComputeDtype,
    ) -> Keys {
        // Gradients cannot flow through packed values, and would add up badly in 16 bits.
        let dtype = if keys.is_autodiff() || values.is_autodiff() {
            self.settle_type(&keys, CacheDtype::F32, ComputeDtype::F32)
        } else {
            self.settle_type(&keys, cache_dtype, compute_dtype)
        };
        let [keys, values] = [keys, values].map(|own| ops::pack(own, self.format));
        let room = self.lend_room(keys.dims(), dtype, &keys.device());
        let [keys, values] = ops::append(room.stored, [keys, values], room.new.start);
        Keys {
            keys,
            values,
            layout: match self.format {
                KvFormat::F32 => KeyLayout::Cache,
                format => KeyLayout::PackedCache(format),
            },
        }
    }

    /// Lends out everything held, with room for new keys of this shape. [`KvCache::take_back`] must follow.
    pub(super) fn lend_room(
        &mut self,
        [batch, seq, heads, dim]: [usize; 4],
        dtype: DType,
        device: &Device,
    ) -> CacheRoom {
        let new = self.len..self.len + seq;
        if self.stored.is_none() {
            let shape = [batch, heads, self.next_capacity(new.end), dim];
            let device = device.clone().without_autodiff();
            let room = || Tensor::zeros(shape, (&device, dtype));
            self.stored = Some([room(), room()]);
        } else if new.end > self.capacity() {
            self.move_to(self.next_capacity(new.end));
        }
        self.len = new.end;
        let stored = self.stored.take().expect("room was made");
        CacheRoom { stored, new }
    }

    pub(super) fn take_back(&mut self, stored: [Tensor<4>; 2]) {
        self.stored = Some(stored);
    }

    /// Chooses the format before `keys` are added, and returns the type of the tensors. A cache that meets
    /// another type than its own goes on in f32.
    pub(super) fn settle_type(
        &mut self,
        keys: &Tensor<4>,
        cache_dtype: CacheDtype,
        compute_dtype: ComputeDtype,
    ) -> DType {
        let device = keys.device();
        let format = if ops::has_kernels(&device) {
            cache_dtype.format(compute_dtype, keys.dims()[3])
        } else {
            KvFormat::F32
        };
        let wanted = ops::matmul_dtype(compute_dtype, &device);
        let Some([held, _]) = &self.stored else {
            self.format = format;
            return wanted;
        };
        if self.format != format && self.format != KvFormat::F32 {
            let old = std::mem::take(&mut self.format);
            let unpack = |own| ops::unpack(own, old);
            self.stored = self.stored.take().map(|stored| stored.map(unpack));
        } else if held.dtype() == wanted {
            return wanted;
        } else {
            self.stored = self.stored.take().map(|stored| stored.map(ops::to_f32));
        }
        DType::F32
    }
}
