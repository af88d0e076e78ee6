//! What every block of a decoder remembers of the tokens that it has seen.

use super::revision::Revision;
use crate::error::{Result, ensure};
use crate::nn::LayerState;
use crate::rope::RotaryEncodingConfig;

/// Everything beside the tokens that a cache's contents depend on.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct CacheOwner {
    pub(super) layers: usize,
    pub(super) weights: Revision,
    pub(super) adapter: Option<Revision>,
    pub(super) rope: RotaryEncodingConfig,
}

/// The memory that the cache of one sequence takes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CacheSize {
    /// The keys and values of one token.
    pub(crate) per_token: u64,
    /// The recurrent states with their snapshots, whatever the length.
    pub(crate) fixed: u64,
}

#[cfg(feature = "text")]
impl CacheSize {
    pub(crate) fn bytes(self, tokens: usize) -> u64 {
        self.fixed + self.per_token * tokens as u64
    }

    /// The most tokens that fit in `bytes`.
    pub(crate) fn tokens_in(self, bytes: u64) -> usize {
        match bytes.checked_sub(self.fixed) {
            Some(rest) => rest.checked_div(self.per_token).unwrap_or(u64::MAX) as usize,
            None => 0,
        }
    }
}

impl std::ops::Add for CacheSize {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            per_token: self.per_token + other.per_token,
            fixed: self.fixed + other.fixed,
        }
    }
}

/// The KV cache of a [`Decoder`](crate::Decoder), and the state of any recurrent layers: one
/// [`LayerState`] for each block.
///
/// Only the model that filled it, or a clone of that, can continue from it. After a change of adapter,
/// weights or RoPE, using it is an error until it is emptied.
#[derive(Clone, Debug, Default)]
pub struct DecoderCache {
    layers: Vec<LayerState>,
    reserved: usize,
    owner: Option<CacheOwner>,
}

impl DecoderCache {
    /// The number of tokens held for each row.
    pub fn len(&self) -> usize {
        self.layers.first().map_or(0, LayerState::len)
    }

    /// Whether no token is held.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Forgets all but the first `len` tokens. If that length is not
    /// [restorable](DecoderCache::restorable_len), the next forward pass refuses the cache.
    pub fn truncate(&mut self, len: usize) {
        self.layers.iter_mut().for_each(|layer| layer.truncate(len));
    }

    /// The greatest length up to `len` that the cache can go back to. With attention alone, that is any
    /// length. With recurrent layers, it is the current one, that of a snapshot, or 0.
    pub fn restorable_len(&self, len: usize) -> usize {
        let lengths = self.layers.iter().map(|layer| layer.restorable_len(len));
        lengths.min().unwrap_or(0)
    }

    /// Makes the current length restorable, by taking a [snapshot](LayerState::snapshot) of each
    /// recurrent layer's state.
    pub fn snapshot(&mut self) {
        self.layers.iter_mut().for_each(LayerState::snapshot);
    }

    /// Makes the next allocation large enough for `total` tokens, where that is known ahead.
    pub fn reserve(&mut self, total: usize) {
        self.reserved = total;
    }

    /// Makes row `i` a copy of row `rows[i]`. That repeats, reorders and drops rows, as beam search does:
    /// `[0, 0, 0]` turns one prompt into three beams. An error leaves the cache as it was.
    pub fn select_rows(&mut self, rows: &[usize]) -> Result<()> {
        let mut layers = self.layers.clone();
        for layer in &mut layers {
            layer.select_rows(rows)?;
        }
        self.layers = layers;
        Ok(())
    }

    /// Goes back to at most `len` tokens, and as few fewer as the layers allow.
    #[cfg(feature = "text")]
    pub(crate) fn rewind(&mut self, len: usize) {
        self.truncate(self.restorable_len(len));
    }

    /// A copy that is [rewound](DecoderCache::rewind) to `len`, in memory of its own for `total` tokens.
    #[cfg(feature = "text")]
    pub(crate) fn copy_prefix(&self, len: usize, total: usize) -> Self {
        let mut copy = self.clone();
        copy.rewind(len);
        copy.reserve(total);
        for layer in &mut copy.layers {
            layer.kv.reallocate(total);
        }
        copy
    }

    /// Makes an empty cache `owner`'s, and refuses one that another model has filled.
    pub(super) fn open_for(&mut self, owner: CacheOwner) -> Result<()> {
        let count = owner.layers;
        if self.is_empty() {
            self.owner = Some(owner.clone());
            self.layers.resize(count, LayerState::default());
        }
        let held = self.layers.len();
        ensure!(
            held == count,
            "the cache is for a model of {held} layers, but this one has {count}"
        );
        ensure!(
            self.owner == Some(owner),
            "the cache was filled by another model, or before a change to this one's adapter, weights or RoPE; empty \
             it with `truncate(0)`, and pass its tokens again"
        );
        for layer in &mut self.layers {
            layer.kv.reserve(self.reserved);
        }
        Ok(())
    }
}

/// The state of block `index` in each of `caches`.
pub(super) fn layer_states<'a>(
    caches: &'a mut [&mut DecoderCache],
    index: usize,
) -> Vec<&'a mut LayerState> {
    Vec::from_iter(caches.iter_mut().map(|cache| &mut cache.layers[index]))
}
