//! One step of the engine: a decoding pass for the answers, and a prefill pass for the prompts.

use std::time::Instant;

use super::Engine;
use super::batching::{self, Feed};
use super::sequence::{Sequence, VERIFIED_TOKENS};
use super::speculation::Draft;
use crate::error::Result;
use crate::generate::request::Update;
use crate::kernels::cpu::pool;
use crate::model::SequenceInput;
use crate::ops::has_kernels;
use crate::watcher::Watcher;

/// Scoring a prompt holds the logits of every token of a chunk, so its chunks are short.
const SCORED_CHUNK: usize = 128;

impl Engine {
    /// Adds at least one token to each answer that is under way, and prefills a chunk of the prompts.
    /// `watcher` is told once if a request goes past its model's length.
    pub fn step(&mut self, watcher: &dyn Watcher) -> Vec<Update> {
        self.scheduler.prepare();
        for sequence in &mut self.scheduler.running {
            sequence.started.get_or_insert(self.throughput);
            if !self.has_warned && sequence.ending.is_none() {
                self.has_warned = sequence
                    .model
                    .pretrained
                    .warn_if_past(sequence.tokens.len(), watcher);
            }
        }
        self.decode();
        self.prefill();

        let mut updates = Vec::new();
        for mut sequence in std::mem::take(&mut self.scheduler.running) {
            let has_ended = sequence.ending.is_some();
            updates.extend(sequence.take_update(&self.throughput));
            if has_ended {
                self.retire(sequence);
            } else {
                self.scheduler.running.push(sequence);
            }
        }
        updates
    }

    /// Keeps a finished sequence's cache for later requests, if its model still takes any.
    pub(super) fn retire(&mut self, mut sequence: Sequence) {
        if self.get_model(sequence.model.id).is_some()
            && let Some(prefix) = sequence.release_cache()
        {
            let budget = self.scheduler.config.prefix_bytes;
            self.scheduler.prefixes.keep(prefix, budget);
        }
    }

    /// Feeds each answer's last token, and any draft tokens after it.
    fn decode(&mut self) {
        let began = Instant::now();
        let written = self.tokens_written();
        let config = &self.scheduler.config;
        let running = &mut self.scheduler.running;
        let count = running.iter().filter(|own| own.is_decoding()).count();
        let mut feeds = Vec::new();
        for (index, sequence) in running.iter_mut().enumerate() {
            if !sequence.is_decoding() {
                continue;
            }
            let mut tokens = sequence.uncached().to_vec();
            if config.speculate {
                // Many answers fill a pass by themselves, and verifying a draft token is then no
                // cheaper than decoding one.
                let most = (VERIFIED_TOKENS / count).saturating_sub(1);
                let draft = self.draft.as_ref().map(|draft| Draft {
                    decoder: draft.decoder(),
                    cost: draft.parameters / sequence.model.parameters,
                    vocab_size: sequence.model.decoder().config().vocab_size,
                    chunk_tokens: config.chunk_tokens,
                });
                tokens.extend(sequence.propose(most, draft));
            }
            feeds.push(Feed {
                index,
                model: sequence.model.id,
                wanted: tokens.len(),
                tokens,
                forks: Vec::new(),
            });
        }
        self.run(feeds);
        let tokens = self.tokens_written() - written;
        self.throughput.decode.record(tokens, began);
    }

    fn tokens_written(&self) -> usize {
        let running = self.scheduler.running.iter();
        running.map(|sequence| sequence.answer.tokens.len()).sum()
    }

    /// Feeds the next chunks of the prompts. One that is prefilled to its end gets its first token.
    /// Equal prompts are computed once.
    fn prefill(&mut self) {
        let began = Instant::now();
        self.scheduler.share_prefixes();
        let mut prompts: Vec<(usize, &Sequence, Vec<usize>)> = Vec::new();
        let running = self.scheduler.running.iter().enumerate();
        for (index, sequence) in running.filter(|(_, sequence)| sequence.is_prefilling()) {
            match prompts
                .iter_mut()
                .find(|(_, first, _)| sequence.can_fork_from(first))
            {
                Some((_, _, forks)) => forks.push(index),
                None => prompts.push((index, sequence, Vec::new())),
            }
        }
        let uncached = Vec::from_iter(prompts.iter().map(|(_, own, _)| own.uncached().len()));
        let chunks = batching::chunks(&uncached, self.scheduler.config.chunk_tokens);
        let mut feeds = Vec::new();
        for ((index, sequence, mut forks), mut count) in prompts.into_iter().zip(chunks) {
            if count == 0 {
                continue;
            }
            let mut wanted = 1;
            if sequence.is_scoring() {
                count = batching::chunk(count, SCORED_CHUNK);
                wanted = count;
            } else if sequence.model.cache_size.fixed > 0 {
                count = batching::leave_tail(count, sequence.uncached().len());
            }
            if count < sequence.uncached().len() {
                forks.clear();
            }
            feeds.push(Feed {
                index,
                model: sequence.model.id,
                tokens: sequence.uncached()[..count].to_vec(),
                wanted,
                forks,
            });
        }
        let tokens = feeds.iter().map(|feed| feed.tokens.len()).sum();
        self.run(feeds);
        self.throughput.prefill.record(tokens, began);
    }

    fn run(&mut self, feeds: Vec<Feed>) {
        let on_cpu_kernels = |feed: &Feed| {
            let decoder = self.scheduler.running[feed.index].model.decoder();
            has_kernels(&decoder.device())
        };
        for pass in batching::passes(feeds, on_cpu_kernels) {
            if self.run_pass(&pass).is_ok() {
                continue;
            }
            // A refused pass has changed nothing, so each sequence can show whose fault it was.
            for feed in pass {
                let index = feed.index;
                if let Err(error) = self.run_pass(&[feed]) {
                    self.scheduler.running[index].ending = Some(Err(error));
                }
            }
        }
    }

    /// `feeds` are for one model, and in the order of their sequences.
    fn run_pass(&mut self, feeds: &[Feed]) -> Result<()> {
        let model = self.scheduler.running[feeds[0].index].model.clone();
        let decoder = model.decoder();
        let mut sequences = Vec::new();
        for (index, sequence) in self.scheduler.running.iter_mut().enumerate() {
            if let Some(feed) = feeds.iter().find(|feed| feed.index == index) {
                sequence
                    .allocation
                    .cache
                    .reserve(sequence.allocation.capacity);
                // Recurrent layers must be able to return here: after a rejected draft token, or for
                // another request that shares the prompt so far.
                if feed.tokens.len() > 1 {
                    sequence.allocation.cache.snapshot();
                }
                sequences.push(SequenceInput {
                    tokens: &feed.tokens,
                    wanted: feed.wanted,
                    rope_length: sequence.rope_length(),
                    cache: &mut sequence.allocation.cache,
                });
            }
        }
        let logits = decoder.sequence_logits(sequences)?;
        if let Err(error) = decoder.check_files() {
            for feed in feeds {
                self.scheduler.running[feed.index]
                    .allocation
                    .cache
                    .truncate(0);
            }
            return Err(error);
        }
        let running = &mut self.scheduler.running;
        let mut outputs = vec![None; running.len()];
        let mut rest = &logits[..];
        for feed in feeds {
            let own;
            (own, rest) = rest.split_at(feed.wanted * decoder.config().vocab_size);
            outputs[feed.index] = Some((&feed.tokens[..], own));
            for &index in &feed.forks {
                let [first, fork] = running
                    .get_disjoint_mut([feed.index, index])
                    .expect("a fork is another sequence");
                fork.copy_cache_of(first);
                outputs[index] = outputs[feed.index];
            }
        }
        absorb(running, outputs);
        Ok(())
    }
}

/// Gives each sequence that has an output the tokens that it fed, and their logits.
fn absorb(sequences: &mut [Sequence], outputs: Vec<Option<(&[u32], &[f32])>>) {
    let mut sampling = Vec::new();
    for (sequence, output) in sequences.iter_mut().zip(outputs) {
        let Some((fed, logits)) = output else {
            continue;
        };
        let written = sequence.answer.tokens.len();
        if sequence.answer.choosing.is_some() {
            // Scoring choices runs the model, which takes all threads by itself.
            sequence.absorb(fed, logits);
            sequence.settle(written);
        } else {
            sampling.push((sequence, fed, logits, written));
        }
    }
    pool::for_each(&mut sampling, |(sequence, fed, logits, _)| {
        sequence.absorb(fed, logits)
    });
    for (sequence, .., written) in sampling {
        sequence.settle(written);
    }
}
