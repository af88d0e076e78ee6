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
pub(super) struct Maker {
    pub(super) model: ModelId,
    /// Which of RoPE's frequencies the keys were turned with.
    pub(super) regime: usize,
}

pub(super) struct Prefix {
    pub(super) maker: Maker,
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
            |old: &Prefix| old.maker == new.maker && new.tokens.starts_with(&old.tokens);
        self.0.retain(|old| !is_covered(old));
        self.0.push(new);
        while self.0.len() > MOST || (self.0.len() > 1 && self.bytes() > budget) {
            self.drop_oldest();
        }
    }

    /// Returns whether there was one.
    pub(super) fn drop_oldest(&mut self) -> bool {
        if self.0.is_empty() {
            return false;
        }
        self.0.remove(0);
        true
    }

    /// The place of the prefix that shares the most with `tokens`, and how much that is.
    pub(super) fn best(&self, maker: Maker, tokens: &[u32]) -> Option<(usize, usize)> {
        let places = self.0.iter().enumerate();
        places
            .filter(|(_, prefix)| prefix.maker == maker)
            .map(|(place, prefix)| (place, shared_len(&prefix.tokens, tokens)))
            .max_by_key(|&(_, shared)| shared)
    }

    /// The first `len` tokens of a prefix, with room for at least `room`. The prefix itself is given
    /// up if little of it is lost that way, or if `budget` would not keep it. Otherwise it is copied.
    pub(super) fn reuse(&mut self, place: usize, len: usize, room: usize, budget: u64) -> Memory {
        const LITTLE: usize = 64;
        let mut prefix = self.0.remove(place);
        if prefix.tokens.len() <= len + LITTLE || prefix.bytes > budget {
            prefix.memory.cache.truncate(len);
            prefix.memory.room = prefix.memory.room.max(room);
            return prefix.memory;
        }
        let cache = prefix.memory.cache.copy_start(len, room);
        self.0.push(prefix);
        Memory { cache, room }
    }
}

pub(super) fn shared_len(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
