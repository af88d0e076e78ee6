//! Which requests run and which wait, and how much memory their KV caches may take.

use std::collections::VecDeque;

use super::config::EngineConfig;
use super::prefix_cache::{Allocation, PrefixCache, shared_len};
use super::sequence::Sequence;
use crate::device::free_memory;
use crate::error::{Error, Result, diagnostic, size};
use crate::model::CacheSize;
use crate::ops::FEW_TOKENS;

/// Asking the system what is free takes a moment, which caches smaller than this need not spend.
const SURELY_FREE: u64 = 1 << 28;
/// Fewer tokens than this are as soon computed as copied.
const SHORTEST_REUSE: usize = 16;

/// All of an engine's sequences and caches.
pub(super) struct Scheduler {
    pub(super) config: EngineConfig,
    /// Both lists have the oldest first.
    pub(super) running: Vec<Sequence>,
    pub(super) waiting: VecDeque<Sequence>,
    pub(super) prefixes: PrefixCache,
    /// What a draft model's cache adds to each sequence's.
    pub(super) draft_cache_size: CacheSize,
    /// The config's `cache_bytes`, or else what was free, once that has been asked.
    budget: Option<u64>,
}

/// A cache that holds the start of a sequence.
#[derive(Clone, Copy)]
enum Donor {
    Prefix(usize),
    Running(usize),
}

impl Scheduler {
    pub(super) fn new(config: EngineConfig) -> Self {
        Self {
            budget: config.cache_bytes,
            config,
            running: Vec::new(),
            waiting: VecDeque::new(),
            prefixes: PrefixCache::default(),
            draft_cache_size: CacheSize::default(),
        }
    }

    /// Refuses a sequence whose prompt would not fit even alone.
    pub(super) fn add(&mut self, sequence: Sequence) -> Result<()> {
        if sequence.ending.is_some() {
            self.running.push(sequence);
            return Ok(());
        }
        self.check_alone(&sequence)?;
        self.waiting.push_back(sequence);
        Ok(())
    }

    pub(super) fn clear(&mut self) {
        self.running.clear();
        self.waiting.clear();
        self.prefixes = PrefixCache::default();
    }

    /// Makes room for every running sequence's next step, and starts those that then fit.
    pub(super) fn prepare(&mut self) {
        let mut index = 0;
        while index < self.running.len() {
            let mut sequence = self.running.remove(index);
            sequence.follow_frequencies();
            let mut fits = sequence.ending.is_some() || self.grow(&mut sequence);
            // The newest sequences are preempted, and prefilled again later.
            while !fits && self.running.len() > index {
                let newest = self.running.remove(self.running.len() - 1);
                self.preempt(newest);
                fits = self.grow(&mut sequence);
            }
            if !fits && index > 0 {
                self.preempt(sequence);
                return;
            }
            if let Err(error) = self.check_alone(&sequence) {
                sequence.ending.get_or_insert(Err(error));
            }
            self.running.insert(index, sequence);
            index += 1;
        }
        self.start_waiting();
    }

    fn start_waiting(&mut self) {
        while self.running.len() < self.config.max_sequences {
            let Some(mut sequence) = self.waiting.pop_front() else {
                return;
            };
            sequence.follow_frequencies();
            if let Err(error) = self.check_alone(&sequence) {
                sequence.ending = Some(Err(error));
            } else if !self.start(&mut sequence) {
                return self.waiting.push_front(sequence);
            }
            self.running.push(sequence);
        }
    }

    /// Gives a waiting sequence its memory, if that fits.
    fn start(&mut self, sequence: &mut Sequence) -> bool {
        let Some(capacity) = self.affordable_capacity(sequence) else {
            return false;
        };
        sequence.allocation.capacity = capacity;
        // Reusing comes first, since the prefix that it takes may be the one that would be dropped.
        self.reuse(sequence);
        self.drop_prefixes_for(sequence);
        true
    }

    fn preempt(&mut self, mut sequence: Sequence) {
        sequence.release_cache();
        self.waiting.push_front(sequence);
    }

    /// Makes room for the next step of a sequence that is out of the list, if that fits.
    fn grow(&mut self, sequence: &mut Sequence) -> bool {
        if sequence.allocation.capacity >= sequence.min_capacity() {
            return true;
        }
        let Some(capacity) = self.affordable_capacity(sequence) else {
            return false;
        };
        sequence.allocation.capacity = capacity;
        self.drop_prefixes_for(sequence);
        true
    }

    /// The preferred capacity, if that fits beside the running sequences. One that is alone may take all.
    fn affordable_capacity(&mut self, sequence: &Sequence) -> Option<usize> {
        let others = self.running_bytes();
        let preferred = sequence.preferred_capacity();
        let budget = self.budget_for(others + self.bytes(sequence, preferred), sequence);
        let most = self
            .cache_size(sequence)
            .tokens_in(budget.saturating_sub(others));
        let least = if others == 0 {
            sequence.min_capacity()
        } else {
            preferred
        };
        (most >= least).then_some(preferred.min(most))
    }

    fn drop_prefixes_for(&mut self, sequence: &Sequence) {
        let needed = self.running_bytes() + self.bytes(sequence, sequence.allocation.capacity);
        let budget = self.budget_for(needed + self.prefixes.bytes(), sequence);
        let spare = budget.saturating_sub(needed);
        self.prefixes.trim(spare.min(self.config.prefix_bytes));
    }

    fn check_alone(&mut self, sequence: &Sequence) -> Result<()> {
        let needed = self.bytes(sequence, sequence.min_capacity());
        let budget = self.budget_for(needed, sequence);
        if needed <= budget {
            return Ok(());
        }
        Err(Error::Device(diagnostic!(
            "a sequence of {} tokens does not fit: the {} for caches hold {}",
            sequence.min_capacity(),
            size(budget),
            self.cache_size(sequence).tokens_in(budget)
        )))
    }

    fn bytes(&self, sequence: &Sequence, tokens: usize) -> u64 {
        self.cache_size(sequence).bytes(tokens)
    }

    fn cache_size(&self, sequence: &Sequence) -> CacheSize {
        sequence.model.cache_size + self.draft_cache_size
    }

    fn running_bytes(&self) -> u64 {
        let bytes = |sequence: &Sequence| self.bytes(sequence, sequence.allocation.capacity);
        self.running.iter().map(bytes).sum()
    }

    /// The memory for all caches, as far as it matters to a total of `needed`.
    fn budget_for(&mut self, needed: u64, sequence: &Sequence) -> u64 {
        if self.budget.is_none() && needed > SURELY_FREE {
            let free = free_memory(&sequence.model.decoder().device());
            self.budget = Some(free.unwrap_or(u64::MAX));
        }
        self.budget.unwrap_or(SURELY_FREE)
    }

    /// Lets each sequence that is prefilling skip what another has computed by now.
    pub(super) fn share_prefixes(&mut self) {
        for index in 0..self.running.len() {
            if self.running[index].is_prefilling() {
                let mut sequence = self.running.remove(index);
                self.reuse(&mut sequence);
                self.running.insert(index, sequence);
            }
        }
    }

    fn reuse(&mut self, sequence: &mut Sequence) {
        let Some((donor, shared)) = self.best_donor(sequence) else {
            return;
        };
        // What is left goes through the kernels for many tokens, as it would have.
        let len = shared.min(sequence.tokens.len().saturating_sub(FEW_TOKENS + 1));
        let donor_cache = match donor {
            Donor::Prefix(index) => self.prefixes.cache(index),
            Donor::Running(index) => &self.running[index].allocation.cache,
        };
        let len = donor_cache.restorable_len(len);
        let held = sequence.cached().len();
        if sequence.is_scoring() || len < held + SHORTEST_REUSE {
            return;
        }
        if sequence.answer.tokens.is_empty() {
            sequence.cached_tokens += len - held;
        }
        let capacity = sequence.allocation.capacity;
        sequence.allocation = match donor {
            Donor::Prefix(index) => {
                let budget = self.config.prefix_bytes;
                self.prefixes.reuse(index, len, capacity, budget)
            }
            Donor::Running(index) => Allocation {
                cache: self.running[index]
                    .allocation
                    .cache
                    .copy_prefix(len, capacity),
                capacity,
            },
        };
    }

    /// The cache that shares the most tokens with `sequence`, and how many.
    fn best_donor(&self, sequence: &Sequence) -> Option<(Donor, usize)> {
        let mut donors = Vec::new();
        for (index, other) in self.running.iter().enumerate() {
            if other.key == sequence.key {
                let shared = shared_len(other.cached(), &sequence.tokens);
                donors.push((Donor::Running(index), shared));
            }
        }
        if let Some((index, shared)) = self.prefixes.best(sequence.key, &sequence.tokens) {
            donors.push((Donor::Prefix(index), shared));
        }
        donors.into_iter().max_by_key(|&(_, shared)| shared)
    }
}
