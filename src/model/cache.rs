//! The keys and values of every block.

use crate::error::{Result, ensure};
use crate::nn::KvCache;

/// A [`KvCache`] for each block of a [`Decoder`](crate::Decoder).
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

    /// The first `len` tokens in memory of their own, with room for `total`.
    pub(crate) fn copy_start(&self, len: usize, total: usize) -> Self {
        let layers = self.layers.iter().map(|layer| layer.copy_start(len, total));
        Self {
            layers: layers.collect(),
            reserved: total,
        }
    }

    /// One cache for each of a model's `count` blocks.
    pub(super) fn layers(&mut self, count: usize) -> Result<&mut [KvCache]> {
        if self.is_empty() {
            self.layers.resize(count, KvCache::default());
        }
        let held = self.layers.len();
        ensure!(
            held == count,
            "the cache is for a model of {held} layers, but this one has {count}"
        );
        for layer in &mut self.layers {
            layer.reserve(self.reserved);
        }
        Ok(&mut self.layers)
    }
}
