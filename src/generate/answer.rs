//! One answer as it grows: from logits to tokens and text, until a stop rule holds.

use std::sync::Arc;

use super::choices::Choosing;
use super::completion::FinishReason;
use super::request::{LogitsHook, Request};
use super::sampler::Sampler;
use super::score::TokenScore;
use super::writer::Writer;
use crate::error::Result;
use crate::formats::SoFar;
use crate::pretrained::Pretrained;
use crate::text::{ReasoningTags, TextStream};

pub(super) struct Answer {
    model: Arc<Pretrained>,
    hooks: Vec<Box<dyn LogitsHook>>,
    spelled: Vec<u32>,
    ignore_eos: bool,
    pub(super) choosing: Option<Choosing>,
    pub(super) max_tokens: usize,
    pub(super) likeliest: usize,
    pub(super) sampler: Sampler,
    pub(super) writer: Writer,
    pub(super) tokens: Vec<u32>,
    pub(super) logprobs: Vec<f32>,
    /// The tokens that no update has carried yet.
    pub(super) fresh: Vec<TokenScore>,
}

impl Answer {
    /// `chat_ending` is how the model's template ends a prompt.
    pub(super) fn new(
        model: Arc<Pretrained>,
        request: Request,
        chat_ending: Option<&[u32]>,
    ) -> Result<Self> {
        let (prompt, config) = (&request.prompt, &request.config);
        // Without its tags, reasoning would pass for the answer.
        let tags = ReasoningTags::of(model.tokenizer.template());
        let tags = [tags.open, tags.close].map(|tag| model.tokenizer.markers_in(tag));
        let is_chat = chat_ending.is_some_and(|ending| prompt.ends_with(ending));
        let choosing = request
            .choices
            .map(|choices| Choosing::new(choices, is_chat));
        let writer = match choosing {
            Some(_) => Writer::default(),
            None => Writer::new(text_stream(&model, prompt, is_chat)?, config.stop.clone()),
        };
        Ok(Self {
            ignore_eos: config.ignore_eos,
            max_tokens: choosing
                .as_ref()
                .map_or(config.max_tokens, Choosing::longest),
            choosing,
            sampler: Sampler::new(config, prompt)?,
            writer,
            likeliest: request.likeliest,
            hooks: request.hooks,
            spelled: tags.into_iter().flatten().chain(request.spelled).collect(),
            tokens: Vec::new(),
            logprobs: Vec::new(),
            fresh: Vec::new(),
            model,
        })
    }

    /// Adds a token from `logits`, which follow the prompt and answer in `all`. Returns it, and why
    /// the answer ends there, if it does.
    pub(super) fn advance(
        &mut self,
        all: &[u32],
        logits: &[f32],
    ) -> Result<(u32, Option<FinishReason>)> {
        let score = match &self.choosing {
            Some(choosing) => {
                TokenScore::new(choosing.best().1[self.tokens.len()], logits, self.likeliest)?
            }
            None => self.sample(all, logits)?,
        };
        let token = score.token;
        self.tokens.push(token);
        self.logprobs.push(score.log_prob);
        self.fresh.push(score);

        if let Some((text, tokens)) = self.choosing.as_ref().map(Choosing::best) {
            // The text is the choice as it was given, which decoding its tokens may not be.
            let is_whole = self.tokens.len() == tokens.len();
            if is_whole {
                self.writer.add(text);
            }
            return Ok((token, is_whole.then_some(FinishReason::Stop)));
        }
        let is_end = !self.ignore_eos && self.model.generation.end_tokens.contains(&token);
        if self.write(token, is_end)? || is_end {
            return Ok((token, Some(FinishReason::Stop)));
        }
        let is_full = self.tokens.len() == self.max_tokens;
        Ok((token, is_full.then_some(FinishReason::Length)))
    }

    fn sample(&mut self, all: &[u32], logits: &[f32]) -> Result<TokenScore> {
        let generation = &self.model.generation;
        let has_rules = !generation.rules.is_empty();
        if self.hooks.is_empty() && !has_rules && self.likeliest == 0 {
            let sample = self.sampler.sample(logits)?;
            return Ok(TokenScore {
                token: sample.token,
                log_prob: sample.log_prob,
                likeliest: Vec::new(),
            });
        }
        let mut hooked = logits.to_vec();
        for hook in &mut self.hooks {
            hook.apply(&self.tokens, &mut hooked)?;
        }
        if has_rules {
            let text = SoFar {
                tokens: all,
                new_tokens: self.tokens.len(),
                max_new_tokens: self.max_tokens,
                end_tokens: &generation.end_tokens,
            };
            generation.rules.apply(&text, &mut hooked);
        }
        let token = self.sampler.sample(&hooked)?.token;
        TokenScore::new(token, logits, self.likeliest)
    }

    /// Returns whether the token completed a stop text.
    fn write(&mut self, token: u32, is_end: bool) -> Result<bool> {
        let tokenizer = &self.model.tokenizer;
        if !is_end && !tokenizer.is_special(token) {
            return self.writer.push(token);
        }
        let is_shown = !is_end && self.spelled.contains(&token);
        self.writer
            .push_special(&tokenizer.decode_all(&[token])?, is_shown)
    }
}

/// An answer in a chat is a text of its own. Any other goes on from the prompt's text.
fn text_stream(model: &Pretrained, prompt: &[u32], is_chat: bool) -> Result<TextStream> {
    let tokenizer = &model.tokenizer;
    let has_text = prompt.iter().any(|&id| tokenizer.marker(id).is_none());
    if is_chat || !has_text {
        return Ok(TextStream::new(tokenizer));
    }
    TextStream::continuing(tokenizer)
}
