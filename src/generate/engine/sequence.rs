//! One request inside an engine.

use std::mem::take;

use super::guess::{Draft, Guesser};
use super::prefixes::{KeySource, Memory, Prefix};
use crate::error::Result;
use crate::generate::answer::Answer;
use crate::generate::completion::{Completion, FinishReason};
use crate::generate::request::{ModelId, Request, RequestId, Update};
use crate::generate::score::TokenScore;
use crate::generate::throughput::Throughput;
use crate::pretrained::Pretrained;
use crate::rope::RopeScaling;

/// A cache has room for at least this many more tokens, where the answer may be so long.
const HEADROOM: usize = 256;
/// The most tokens of one sequence in a pass that checks guesses.
pub(super) const GUESSING_TOKENS: usize = 8;

pub(super) struct Sequence<'a> {
    pub(super) id: RequestId,
    pub(super) model: &'a Pretrained,
    pub(super) source: KeySource,
    scaling: RopeScaling,
    /// The prompt, then the answer so far.
    pub(super) tokens: Vec<u32>,
    pub(super) prompt_len: usize,
    pub(super) answer: Answer<'a>,
    pub(super) memory: Memory,
    pub(super) guesser: Guesser,
    /// The next token of the prompt to score. It is the prompt's length if none is left.
    next_to_score: usize,
    prompt_scores: Vec<TokenScore>,
    pub(super) cached_tokens: usize,
    /// The engine's work when this one first ran.
    pub(super) started: Option<Throughput>,
    pub(super) ending: Option<Result<FinishReason>>,
}

impl<'a> Sequence<'a> {
    pub(super) fn new(
        id: RequestId,
        model: &'a Pretrained,
        request: Request,
        chat_ending: Option<&[u32]>,
    ) -> Result<Self> {
        let prompt_len = request.prompt.len();
        let scores_prompt = request.scores_prompt;
        let has_work = scores_prompt || request.config.max_tokens > 0;
        Ok(Self {
            id,
            model,
            source: KeySource {
                model: request.model,
                regime: 0,
            },
            scaling: model.decoder.config().attention.rope_config().scaling,
            tokens: request.prompt.clone(),
            prompt_len,
            answer: Answer::new(model, request, chat_ending)?,
            memory: Memory::default(),
            guesser: Guesser::new(),
            next_to_score: if scores_prompt { 1 } else { prompt_len },
            prompt_scores: Vec::new(),
            cached_tokens: 0,
            started: None,
            ending: (!has_work).then_some(Ok(FinishReason::Length)),
        })
    }

    pub(super) fn model_id(&self) -> ModelId {
        self.source.model
    }

    /// The tokens that the cache lacks.
    pub(super) fn unread(&self) -> &[u32] {
        &self.tokens[self.memory.cache.len()..]
    }

    /// The tokens that it holds.
    pub(super) fn read(&self) -> &[u32] {
        &self.tokens[..self.memory.cache.len()]
    }

    pub(super) fn is_decoding(&self) -> bool {
        self.ending.is_none() && self.unread().len() == 1 && self.tokens.len() > self.prompt_len
    }

    pub(super) fn is_reading(&self) -> bool {
        self.ending.is_none() && !self.is_decoding()
    }

    pub(super) fn is_scoring(&self) -> bool {
        self.next_to_score < self.prompt_len
    }

    /// The prompt and the longest answer together.
    fn planned(&self) -> usize {
        self.prompt_len.saturating_add(self.answer.max_tokens)
    }

    /// The length that sets the frequencies: the planned one, once the sequence has outgrown the
    /// usual frequencies.
    pub(super) fn rope_length(&self) -> usize {
        match self.scaling.threshold() {
            Some(limit) if self.tokens.len() > limit => self.planned(),
            _ => 0,
        }
    }

    /// Empties the cache if its keys were turned with other frequencies than now hold.
    pub(super) fn follow_frequencies(&mut self) {
        let regime = self.scaling.regime(self.rope_length());
        if regime != self.source.regime {
            self.source.regime = regime;
            self.memory.cache.truncate(0);
        }
    }

    /// Up to `most` tokens that may come next.
    pub(super) fn guess(&mut self, most: usize, draft: Option<Draft>) -> Vec<u32> {
        let most = most.min(self.most_guesses());
        self.guesser.draft_cache.reserve(self.memory.room);
        self.guesser
            .guess(&self.tokens, most, draft, &self.answer.sampler)
    }

    /// No guess reaches past the answer's end or a change of frequencies. Nor past self-extend's
    /// start, where taking a guess back would turn cached keys twice, and round them.
    fn most_guesses(&self) -> usize {
        let len = self.tokens.len();
        let mut end = self.planned() - 1;
        if let Some(limit) = self.scaling.threshold().filter(|&limit| len <= limit) {
            end = end.min(limit);
        }
        if let Some(rule) = self.model.decoder.config().attention.self_extend {
            end = end.min(rule.trained_length);
        }
        end.saturating_sub(len)
    }

    /// The fewest tokens that the cache must have room for in the next step.
    pub(super) fn least_room(&self) -> usize {
        self.planned().min(self.tokens.len() + GUESSING_TOKENS)
    }

    /// Room for a while, so that the cache seldom moves.
    pub(super) fn ample_room(&self) -> usize {
        let len = self.tokens.len();
        let more = HEADROOM.max(self.answer.tokens.len());
        self.planned().min(len + more)
    }

    /// Gives up the cache, which is worth keeping unless it is empty.
    pub(super) fn give_up_memory(&mut self) -> Option<Prefix> {
        let tokens = self.read().to_vec();
        let memory = take(&mut self.memory);
        self.guesser.draft_cache.truncate(0);
        (!tokens.is_empty()).then(|| Prefix {
            source: self.source,
            tokens,
            bytes: memory.room as u64 * self.model.decoder.cache_bytes_per_token(),
            memory,
        })
    }

    /// Takes in the logits after the last tokens of `fed`, which the cache now ends with.
    pub(super) fn absorb(&mut self, fed: &[u32], logits: &[f32]) {
        let written = self.answer.tokens.len();
        if let Err(error) = self.absorb_rows(fed, logits) {
            self.ending = Some(Err(error));
        }
        // Wrong guesses leave the cache.
        let checked = self.tokens.len() - 1;
        self.memory.cache.truncate(checked);
        let accepted = (self.answer.tokens.len() - written).saturating_sub(1);
        self.guesser.settle(accepted, checked);
    }

    fn absorb_rows(&mut self, fed: &[u32], logits: &[f32]) -> Result<()> {
        let rows = logits.chunks_exact(self.model.decoder.config().vocab_size);
        let end = self.memory.cache.len();
        let first_fed = end - fed.len();
        // Each row predicts the token at `position`.
        for (position, row) in (end + 1 - rows.len()..).zip(rows) {
            if position < self.tokens.len() {
                self.score(position, row)?;
                continue;
            }
            if self.answer.max_tokens == 0 {
                self.ending = Some(Ok(FinishReason::Length));
                break;
            }
            let (token, ending) = self.answer.advance(row)?;
            self.tokens.push(token);
            self.ending = ending.map(Ok);
            let was_guessed = fed.get(position - first_fed) == Some(&token);
            if ending.is_some() || !was_guessed {
                break;
            }
        }
        Ok(())
    }

    fn score(&mut self, position: usize, logits: &[f32]) -> Result<()> {
        if self.is_scoring() && position == self.next_to_score {
            let score = TokenScore::new(self.tokens[position], logits, self.answer.likeliest)?;
            self.prompt_scores.push(score);
            self.next_to_score += 1;
        }
        Ok(())
    }

    /// What is new since the last call, if anything is. `now` is the engine's work so far.
    pub(super) fn take_update(&mut self, now: &Throughput) -> Option<Update> {
        let outcome = self.ending.take().map(|ending| self.finish(ending?, now));
        let update = Update {
            id: self.id,
            text: self.answer.writer.take().to_owned(),
            tokens: take(&mut self.answer.fresh),
            prompt_scores: take(&mut self.prompt_scores),
            outcome,
        };
        let has_tokens = !update.tokens.is_empty() || !update.prompt_scores.is_empty();
        (has_tokens || update.outcome.is_some()).then_some(update)
    }

    fn finish(&mut self, reason: FinishReason, now: &Throughput) -> Result<Completion> {
        let found_stop = self.answer.writer.close()?;
        let started = self.started.unwrap_or(*now);
        Ok(Completion {
            text: self.answer.writer.text.clone(),
            prompt_tokens: self.tokens[..self.prompt_len].to_vec(),
            tokens: self.answer.tokens.clone(),
            logprobs: self.answer.logprobs.clone(),
            finish_reason: if found_stop {
                FinishReason::Stop
            } else {
                reason
            },
            cached_tokens: self.cached_tokens,
            guessed_tokens: self.guesser.guessed,
            accepted_tokens: self.guesser.accepted,
            prefill_tokens_per_second: now.prefill.rate_since(&started.prefill),
            decode_tokens_per_second: now.decode.rate_since(&started.decode),
        })
    }
}
