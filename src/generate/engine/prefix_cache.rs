//! The prefix cache: the KV caches of finished requests, kept for later ones that start the same way.

use crate::generate::request::ModelId;
use crate::model::DecoderCache;

/// The most caches that are kept, however small they are.
const MOST: usize = 64;

/// A sequence's cache, and the memory that is set aside for it.
#[derive(Default)]
pub(super) struct Allocation {
    pub(super) cache: DecoderCache,
    /// How many tokens the cache takes memory for.
    pub(super) capacity: usize,
}

/// What must be equal for one sequence's keys to serve another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct CacheKey {
    pub(super) model: ModelId,
    /// Which of RoPE's frequencies the keys were rotated with.
    pub(super) regime: usize,
}

pub(super) struct Prefix {
    pub(super) key: CacheKey,
    pub(super) tokens: Vec<u32>,
    pub(super) allocation: Allocation,
    pub(super) bytes: u64,
}

/// The one that was used longest ago comes first.
#[derive(Default)]
pub(super) struct PrefixCache(Vec<Prefix>);

impl PrefixCache {
    pub(super) fn bytes(&self) -> u64 {
        self.0.iter().map(|prefix| prefix.bytes).sum()
    }

    /// Keeps `new`, and as many of the others as fit beside it in `budget`.
    pub(super) fn keep(&mut self, new: Prefix, budget: u64) {
        let is_covered = |old: &Prefix| old.key == new.key && new.tokens.starts_with(&old.tokens);
        self.0.retain(|old| !is_covered(old));
        self.0.push(new);
        while self.0.len() > MOST || (self.0.len() > 1 && self.bytes() > budget) {
            self.0.remove(0);
        }
    }

    pub(super) fn cache(&self, index: usize) -> &DecoderCache {
        &self.0[index].allocation.cache
    }

    pub(super) fn remove_model(&mut self, model: ModelId) {
        self.0.retain(|prefix| prefix.key.model != model);
    }

    pub(super) fn trim(&mut self, budget: u64) {
        while self.bytes() > budget {
            self.0.remove(0);
        }
    }

    /// The index of the prefix that shares the most with `tokens`, and how much that is.
    pub(super) fn best(&self, key: CacheKey, tokens: &[u32]) -> Option<(usize, usize)> {
        let indexed = self.0.iter().enumerate();
        indexed
            .filter(|(_, prefix)| prefix.key == key)
            .map(|(index, prefix)| (index, shared_len(&prefix.tokens, tokens)))
            .max_by_key(|&(_, shared)| shared)
    }

    /// The first `len` tokens of a prefix, with room for at least `capacity`. The prefix stays, unless
    /// little of it would be lost or `budget` would not keep it. Then its own memory serves, if that
    /// is not far too large.
    pub(super) fn reuse(
        &mut self,
        index: usize,
        len: usize,
        capacity: usize,
        budget: u64,
    ) -> Allocation {
        const LITTLE: usize = 64;
        let mut prefix = self.0.remove(index);
        let stays = prefix.tokens.len() > len + LITTLE && prefix.bytes <= budget;
        if !stays && prefix.allocation.capacity <= 2 * capacity {
            prefix.allocation.cache.truncate(len);
            prefix.allocation.capacity = prefix.allocation.capacity.max(capacity);
            return prefix.allocation;
        }
        let cache = prefix.allocation.cache.copy_prefix(len, capacity);
        if stays {
            self.0.push(prefix);
        }
        Allocation { cache, capacity }
    }
}

pub(super) fn shared_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
