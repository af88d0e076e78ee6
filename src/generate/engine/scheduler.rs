//! Who runs, who waits, and what their caches may take.

use std::collections::VecDeque;

use super::config::EngineConfig;
use super::prefixes::{Memory, Prefixes, shared_len};
use super::sequence::Sequence;
use crate::device::free_memory;
use crate::error::{Error, Result, size};
use crate::ops::FEW_TOKENS;

/// Asking the system what is free takes a moment, which caches smaller than this need not spend.
const SURELY_FREE: u64 = 1 << 28;
/// Fewer tokens than this are as soon computed as copied.
const SHORTEST_REUSE: usize = 16;

/// All of an engine's sequences and caches.
pub(super) struct Scheduler<'a> {
    pub(super) config: EngineConfig,
    /// Both lists have the oldest first.
    pub(super) running: Vec<Sequence<'a>>,
    pub(super) waiting: VecDeque<Sequence<'a>>,
    prefixes: Prefixes,
    /// What a draft model's cache adds for each token.
    pub(super) draft_bytes: u64,
    /// The config's `cache_bytes`, or else what was free, once that has been asked.
    budget: Option<u64>,
}

/// A cache that holds the start of a sequence.
#[derive(Clone, Copy)]
enum Donor {
    Prefix(usize),
    Running(usize),
}

impl<'a> Scheduler<'a> {
    pub(super) fn new(config: EngineConfig) -> Self {
        Self {
            budget: config.cache_bytes,
            config,
            running: Vec::new(),
            waiting: VecDeque::new(),
            prefixes: Prefixes::default(),
            draft_bytes: 0,
        }
    }

    /// Refuses a sequence whose prompt would not fit even alone.
    pub(super) fn add(&mut self, sequence: Sequence<'a>) -> Result<()> {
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
        self.prefixes = Prefixes::default();
    }

    /// Takes a sequence out, and keeps its cache.
    pub(super) fn retire(&mut self, mut sequence: Sequence) {
        if let Some(prefix) = sequence.give_up_memory() {
            self.prefixes.keep(prefix, self.config.prefix_bytes);
        }
    }

    /// Makes room for every running sequence's next step, and starts those that then fit.
    pub(super) fn prepare(&mut self) {
        let mut index = 0;
        while index < self.running.len() {
            let mut sequence = self.running.remove(index);
            sequence.follow_frequencies();
            let mut fits = sequence.ending.is_some() || self.grow(&mut sequence);
            // The newest sequences make way, and read their tokens again later.
            while !fits && self.running.len() > index {
                let newest = self.running.remove(self.running.len() - 1);
                self.pause(newest);
                fits = self.grow(&mut sequence);
            }
            if !fits && index > 0 {
                self.pause(sequence);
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
        let Some(room) = self.affordable_room(sequence) else {
            return false;
        };
        sequence.memory.room = room;
        // Reusing comes first, since the prefix that it takes may be the one that would be dropped.
        self.reuse(sequence);
        self.drop_prefixes_for(sequence);
        true
    }

    fn pause(&mut self, mut sequence: Sequence<'a>) {
        sequence.give_up_memory();
        self.waiting.push_front(sequence);
    }

    /// Makes room for the next step of a sequence that is out of the list, if that fits.
    fn grow(&mut self, sequence: &mut Sequence) -> bool {
        if sequence.memory.room >= sequence.least_room() {
            return true;
        }
        let Some(room) = self.affordable_room(sequence) else {
            return false;
        };
        sequence.memory.room = room;
        self.drop_prefixes_for(sequence);
        true
    }

    /// Ample room if that fits beside the running sequences. One that is alone may take all.
    fn affordable_room(&mut self, sequence: &Sequence) -> Option<usize> {
        let others = self.running_bytes();
        let ample = sequence.ample_room();
        let budget = self.budget_for(others + self.bytes(sequence, ample), sequence);
        let most = (budget.saturating_sub(others) / self.bytes(sequence, 1)) as usize;
        let least = if others == 0 {
            sequence.least_room()
        } else {
            ample
        };
        (most >= least).then_some(ample.min(most))
    }

    fn drop_prefixes_for(&mut self, sequence: &Sequence) {
        let needed = self.running_bytes() + self.bytes(sequence, sequence.memory.room);
        let budget = self.budget_for(needed + self.prefixes.bytes(), sequence);
        let spare = budget.saturating_sub(needed);
        self.prefixes.trim(spare.min(self.config.prefix_bytes));
    }

    fn check_alone(&mut self, sequence: &Sequence) -> Result<()> {
        let needed = self.bytes(sequence, sequence.least_room());
        let budget = self.budget_for(needed, sequence);
        if needed <= budget {
            return Ok(());
        }
        Err(Error::Device(format!(
            "a sequence of {} tokens does not fit: the {} for caches hold {}",
            sequence.least_room(),
            size(budget),
            budget / self.bytes(sequence, 1)
        )))
    }

    fn bytes(&self, sequence: &Sequence, tokens: usize) -> u64 {
        tokens as u64 * (sequence.model.decoder.cache_bytes_per_token() + self.draft_bytes)
    }

    fn running_bytes(&self) -> u64 {
        let bytes = |sequence: &Sequence| self.bytes(sequence, sequence.memory.room);
        self.running.iter().map(bytes).sum()
    }

    /// The memory for all caches, as far as it matters to a total of `needed`.
    fn budget_for(&mut self, needed: u64, sequence: &Sequence) -> u64 {
        if self.budget.is_none() && needed > SURELY_FREE {
            let free = free_memory(&sequence.model.decoder.device());
            self.budget = Some(free.unwrap_or(u64::MAX));
        }
        self.budget.unwrap_or(SURELY_FREE)
    }

    /// Lets each sequence that is reading skip what another has computed by now.
    pub(super) fn share_prefixes(&mut self) {
        for index in 0..self.running.len() {
            if self.running[index].is_reading() {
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
        let held = sequence.read().len();
        if sequence.is_scoring() || len < held + SHORTEST_REUSE {
            return;
        }
        if sequence.answer.tokens.is_empty() {
            sequence.cached_tokens += len - held;
        }
        let room = sequence.memory.room;
        sequence.memory = match donor {
            Donor::Prefix(index) => {
                let budget = self.config.prefix_bytes;
                self.prefixes.reuse(index, len, room, budget)
            }
            Donor::Running(index) => Memory {
                cache: self.running[index].memory.cache.copy_start(len, room),
                room,
            },
        };
    }

    /// The cache that shares the most tokens with `sequence`, and how many.
    fn best_donor(&self, sequence: &Sequence) -> Option<(Donor, usize)> {
        let mut donors = Vec::new();
        for (index, other) in self.running.iter().enumerate() {
            if other.source == sequence.source {
                let shared = shared_len(other.read(), &sequence.tokens);
                donors.push((Donor::Running(index), shared));
            }
        }
        if let Some((index, shared)) = self.prefixes.best(sequence.source, &sequence.tokens) {
            donors.push((Donor::Prefix(index), shared));
        }
        donors.into_iter().max_by_key(|&(_, shared)| shared)
    }
}
