//! One answer as it grows: from logits to tokens and text, until a stop rule holds.

use super::completion::FinishReason;
use super::request::{LogitsHook, Request};
use super::sampler::Sampler;
use super::score::TokenScore;
use super::writer::Writer;
use crate::error::Result;
use crate::pretrained::Pretrained;
use crate::text::TextStream;

pub(super) struct Answer<'a> {
    model: &'a Pretrained,
    hooks: Vec<Box<dyn LogitsHook>>,
    spelled: Vec<u32>,
    ignore_eos: bool,
    pub(super) max_tokens: usize,
    pub(super) likeliest: usize,
    pub(super) sampler: Sampler,
    pub(super) writer: Writer<'a>,
    pub(super) tokens: Vec<u32>,
    pub(super) logprobs: Vec<f32>,
    /// The tokens that no update has carried yet.
    pub(super) fresh: Vec<TokenScore>,
}

impl<'a> Answer<'a> {
    /// `chat_ending` is how the model's template ends a prompt.
    pub(super) fn new(
        model: &'a Pretrained,
        request: Request,
        chat_ending: Option<&[u32]>,
    ) -> Result<Self> {
        let Request { prompt, config, .. } = &request;
        Ok(Self {
            model,
            ignore_eos: config.ignore_eos,
            max_tokens: config.max_tokens,
            sampler: Sampler::new(config, prompt)?,
            writer: Writer::new(
                text_stream(model, prompt, chat_ending)?,
                config.stop.clone(),
            ),
            likeliest: request.likeliest,
            hooks: request.hooks,
            spelled: request.spelled,
            tokens: Vec::new(),
            logprobs: Vec::new(),
            fresh: Vec::new(),
        })
    }

    /// Adds a token from `logits`. Returns it, and why the answer ends there, if it does.
    pub(super) fn advance(&mut self, logits: &[f32]) -> Result<(u32, Option<FinishReason>)> {
        let score = self.choose(logits)?;
        let token = score.token;
        self.tokens.push(token);
        self.logprobs.push(score.log_prob);
        self.fresh.push(score);

        let is_end = !self.ignore_eos && self.model.generation.end_tokens.contains(&token);
        if is_end || self.write(token)? {
            return Ok((token, Some(FinishReason::Stop)));
        }
        let is_full = self.tokens.len() == self.max_tokens;
        Ok((token, is_full.then_some(FinishReason::Length)))
    }

    fn choose(&mut self, logits: &[f32]) -> Result<TokenScore> {
        if self.hooks.is_empty() && self.likeliest == 0 {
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
        let token = self.sampler.sample(&hooked)?.token;
        TokenScore::new(token, logits, self.likeliest)
    }

    /// Returns whether the token completed a stop text.
    fn write(&mut self, token: u32) -> Result<bool> {
        if self.spelled.contains(&token) {
            let spelling = self.model.tokenizer.decode_all(&[token])?;
            return Ok(self.writer.add(&spelling));
        }
        self.writer.push(token)
    }
}

/// An answer in a chat is a text of its own. Any other goes on from the prompt's text.
fn text_stream<'a>(
    model: &'a Pretrained,
    prompt: &[u32],
    chat_ending: Option<&[u32]>,
) -> Result<TextStream<'a>> {
    let tokenizer = &model.tokenizer;
    let is_chat = chat_ending.is_some_and(|ending| prompt.ends_with(ending));
    let has_text = prompt.iter().any(|&id| tokenizer.marker(id).is_none());
    if is_chat || !has_text {
        return Ok(TextStream::new(tokenizer));
    }
    TextStream::continuing(tokenizer)
}
