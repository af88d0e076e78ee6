//! One request inside an engine.

use std::mem::take;
use std::sync::Arc;

use super::model::Model;
use super::prefix_cache::{Allocation, CacheKey, Prefix};
use super::speculation::{Draft, Speculator};
use crate::error::Result;
use crate::generate::answer::Answer;
use crate::generate::choices::Choosing;
use crate::generate::completion::{Completion, FinishReason};
use crate::generate::request::{Request, RequestId, Update};
use crate::generate::score::TokenScore;
use crate::generate::throughput::Throughput;
use crate::rope::RopeScaling;
use crate::text::ReasoningParser;

/// A cache has room for at least this many more tokens, where the answer may be so long.
const HEADROOM: usize = 256;
/// The most tokens of one sequence in a pass that verifies draft tokens.
pub(super) const VERIFIED_TOKENS: usize = 8;

pub(super) struct Sequence {
    pub(super) id: RequestId,
    pub(super) model: Arc<Model>,
    pub(super) key: CacheKey,
    scaling: RopeScaling,
    /// The prompt, then the answer so far.
    pub(super) tokens: Vec<u32>,
    pub(super) prompt_len: usize,
    pub(super) answer: Answer,
    pub(super) allocation: Allocation,
    pub(super) speculator: Speculator,
    /// The next token of the prompt to score. It is the prompt's length if none is left.
    next_to_score: usize,
    prompt_scores: Vec<TokenScore>,
    pub(super) cached_tokens: usize,
    /// The engine's work when this one first ran.
    pub(super) started: Option<Throughput>,
    pub(super) ending: Option<Result<FinishReason>>,
}

impl Sequence {
    pub(super) fn new(id: RequestId, model: Arc<Model>, request: Request) -> Result<Self> {
        let prompt_len = request.prompt.len();
        let scores_prompt = request.scores_prompt;
        let has_work = scores_prompt || request.config.max_tokens > 0 || request.choices.is_some();
        Ok(Self {
            id,
            key: CacheKey {
                model: model.id,
                regime: 0,
            },
            scaling: model.decoder().config().attention.rope_config().scaling,
            tokens: request.prompt.clone(),
            prompt_len,
            answer: Answer::new(
                model.pretrained.clone(),
                request,
                model.chat_ending.as_deref(),
            )?,
            model,
            allocation: Allocation::default(),
            speculator: Speculator::new(),
            next_to_score: if scores_prompt { 1 } else { prompt_len },
            prompt_scores: Vec::new(),
            cached_tokens: 0,
            started: None,
            ending: (!has_work).then_some(Ok(FinishReason::Length)),
        })
    }

    /// The tokens that the cache lacks.
    pub(super) fn uncached(&self) -> &[u32] {
        &self.tokens[self.allocation.cache.len()..]
    }

    /// The tokens that it holds.
    pub(super) fn cached(&self) -> &[u32] {
        &self.tokens[..self.allocation.cache.len()]
    }

    pub(super) fn is_decoding(&self) -> bool {
        self.ending.is_none() && self.uncached().len() == 1 && self.tokens.len() > self.prompt_len
    }

    pub(super) fn is_prefilling(&self) -> bool {
        self.ending.is_none() && !self.is_decoding()
    }

    pub(super) fn is_scoring(&self) -> bool {
        self.next_to_score < self.prompt_len
    }

    /// Whether both have yet to start on the same prompt, and need only the logits after it.
    pub(super) fn can_fork_from(&self, other: &Self) -> bool {
        let is_plain = |own: &Self| own.answer.tokens.is_empty() && !own.is_scoring();
        is_plain(self) && is_plain(other) && self.key == other.key && self.tokens == other.tokens
    }

    /// Takes the cache of a sequence that it [can fork from](Sequence::can_fork_from).
    pub(super) fn copy_cache_of(&mut self, other: &Self) {
        let cache = &other.allocation.cache;
        self.allocation.cache = cache.copy_prefix(cache.len(), self.allocation.capacity);
        self.cached_tokens = cache.len();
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

    /// Empties the cache if its keys were rotated with other frequencies than now hold.
    pub(super) fn follow_frequencies(&mut self) {
        let regime = self.scaling.regime(self.rope_length());
        if regime != self.key.regime {
            self.key.regime = regime;
            self.allocation.cache.truncate(0);
        }
    }

    /// Up to `most` draft tokens.
    pub(super) fn propose(&mut self, most: usize, draft: Option<Draft>) -> Vec<u32> {
        let most = most.min(self.max_draft_tokens());
        self.speculator
            .draft_cache
            .reserve(self.allocation.capacity);
        self.speculator
            .propose(&self.tokens, most, draft, &self.answer.sampler)
    }

    /// Draft tokens stop at the answer's end and at a change of frequencies. They also stop where
    /// self-extend starts, since rejecting one would re-rotate cached keys twice, and so round them.
    fn max_draft_tokens(&self) -> usize {
        let len = self.tokens.len();
        let mut end = self.planned() - 1;
        if let Some(limit) = self.scaling.threshold().filter(|&limit| len <= limit) {
            end = end.min(limit);
        }
        if let Some(rule) = self.model.decoder().config().attention.self_extend {
            end = end.min(rule.trained_length);
        }
        end.saturating_sub(len)
    }

    /// The fewest tokens that the cache must have room for in the next step.
    pub(super) fn min_capacity(&self) -> usize {
        self.planned().min(self.tokens.len() + VERIFIED_TOKENS)
    }

    /// Enough for a while, so that the cache seldom moves.
    pub(super) fn preferred_capacity(&self) -> usize {
        let len = self.tokens.len();
        let more = HEADROOM.max(self.answer.tokens.len());
        self.planned().min(len + more)
    }

    /// Gives up the cache, which is worth keeping unless it is empty.
    pub(super) fn release_cache(&mut self) -> Option<Prefix> {
        let tokens = self.cached().to_vec();
        let allocation = take(&mut self.allocation);
        self.speculator.draft_cache.truncate(0);
        (!tokens.is_empty()).then(|| Prefix {
            key: self.key,
            tokens,
            bytes: self.model.cache_size.bytes(allocation.capacity),
            allocation,
        })
    }

    /// Takes in the logits after the last tokens of `fed`, which the cache now ends with.
    /// [`Sequence::settle`] must follow.
    pub(super) fn absorb(&mut self, fed: &[u32], logits: &[f32]) {
        if let Err(error) = self.absorb_rows(fed, logits) {
            self.ending = Some(Err(error));
        }
    }

    /// Takes rejected draft tokens out of the cache, after a pass before which the answer had `written`
    /// tokens. Recurrent layers return to their snapshot, and the accepted tokens are then prefilled.
    pub(super) fn settle(&mut self, written: usize) {
        let checked = self.tokens.len() - 1;
        self.allocation.cache.rewind(checked);
        let accepted = (self.answer.tokens.len() - written).saturating_sub(1);
        self.speculator.settle(accepted, checked);
    }

    fn absorb_rows(&mut self, fed: &[u32], logits: &[f32]) -> Result<()> {
        let rows = logits.chunks_exact(self.model.decoder().config().vocab_size);
        let end = self.allocation.cache.len();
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
            let rope_length = self.rope_length();
            if let Some(choosing) = &mut self.answer.choosing {
                choosing.score(
                    self.model.decoder(),
                    &self.allocation.cache,
                    rope_length,
                    row,
                )?;
            }
            let (token, ending) = self.answer.advance(&self.tokens, row)?;
            self.tokens.push(token);
            self.ending = ending.map(Ok);
            let was_drafted = fed.get(position - first_fed) == Some(&token);
            if ending.is_some() || !was_drafted {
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
            text: self.answer.writer.take(),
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
        let prompt = &self.tokens[..self.prompt_len];
        let text = self.answer.writer.text();
        let parts = ReasoningParser::new(&self.model.pretrained.tokenizer, prompt)?.finish(&text);
        let choices = self.answer.choosing.as_ref().map(Choosing::probabilities);
        let choices = choices.unwrap_or_default();
        Ok(Completion {
            parts: (parts.content != text && choices.is_empty()).then_some(parts),
            confidence: choices
                .iter()
                .map(|&(_, probability)| probability)
                .reduce(f64::max),
            choices,
            text,
            prompt_tokens: prompt.to_vec(),
            tokens: self.answer.tokens.clone(),
            logprobs: self.answer.logprobs.clone(),
            finish_reason: if found_stop {
                FinishReason::Stop
            } else {
                reason
            },
            cached_tokens: self.cached_tokens,
            guessed_tokens: self.speculator.proposed,
            accepted_tokens: self.speculator.accepted,
            prefill_tokens_per_second: now.prefill.rate_since(&started.prefill),
            decode_tokens_per_second: now.decode.rate_since(&started.decode),
        })
    }
}
