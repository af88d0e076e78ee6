//! The caches of finished requests, kept for later ones that start the same way.

use crate::generate::request::ModelId;
use crate::model::DecoderCache;

/// The most caches that are kept, however small they are.
const MOST: usize = 64;

/// A sequence's keys and values.
#[derive(Default)]
pub(super) struct Memory {
    pub(super) cache: DecoderCache,
    /// How many tokens the cache takes memory for.
    pub(super) room: usize,
}

/// What must be equal for one sequence's keys to serve another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct KeySource {
    pub(super) model: ModelId,
    /// Which of RoPE's frequencies the keys were turned with.
    pub(super) regime: usize,
}

pub(super) struct Prefix {
    pub(super) source: KeySource,
    pub(super) tokens: Vec<u32>,
    pub(super) memory: Memory,
    pub(super) bytes: u64,
}

/// The one that was used longest ago comes first.
#[derive(Default)]
pub(super) struct Prefixes(Vec<Prefix>);

impl Prefixes {
    pub(super) fn bytes(&self) -> u64 {
        self.0.iter().map(|prefix| prefix.bytes).sum()
    }

    /// Keeps `new`, and as many of the others as fit beside it in `budget`.
    pub(super) fn keep(&mut self, new: Prefix, budget: u64) {
        let is_covered =
            |old: &Prefix| old.source == new.source && new.tokens.starts_with(&old.tokens);
        self.0.retain(|old| !is_covered(old));
        self.0.push(new);
        while self.0.len() > MOST || (self.0.len() > 1 && self.bytes() > budget) {
            self.0.remove(0);
        }
    }

    pub(super) fn trim(&mut self, budget: u64) {
        while self.bytes() > budget {
            self.0.remove(0);
        }
    }

    /// The index of the prefix that shares the most with `tokens`, and how much that is.
    pub(super) fn best(&self, source: KeySource, tokens: &[u32]) -> Option<(usize, usize)> {
        let indexed = self.0.iter().enumerate();
        indexed
            .filter(|(_, prefix)| prefix.source == source)
            .map(|(index, prefix)| (index, shared_len(&prefix.tokens, tokens)))
            .max_by_key(|&(_, shared)| shared)
    }

    /// The first `len` tokens of a prefix, with room for at least `room`. The prefix stays, unless
    /// little of it would be lost or `budget` would not keep it. Then its own memory serves, if that
    /// is not far too large.
    pub(super) fn reuse(&mut self, index: usize, len: usize, room: usize, budget: u64) -> Memory {
        const LITTLE: usize = 64;
        let mut prefix = self.0.remove(index);
        let stays = prefix.tokens.len() > len + LITTLE && prefix.bytes <= budget;
        if !stays && prefix.memory.room <= 2 * room {
            prefix.memory.cache.truncate(len);
            prefix.memory.room = prefix.memory.room.max(room);
            return prefix.memory;
        }
        let cache = prefix.memory.cache.copy_start(len, room);
        if stays {
            self.0.push(prefix);
        }
        Memory { cache, room }
    }
}

pub(super) fn shared_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
