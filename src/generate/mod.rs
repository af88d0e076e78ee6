//! Writing text: the samplers, the stop rules, the generation loop and chat.

mod batch;
mod chat;
mod sampler;
mod writer;

use burn::config::Config;
use serde::Serialize;

pub use chat::Chat;

use crate::error::ensure;
use crate::pretrained::Pretrained;
use crate::text::{Message, Role};
use crate::watcher::Watcher;

/// How to choose tokens and when to stop. The steps run in the order of the fields, as in transformers.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct GenerateConfig {
    /// Divides the positive logits of tokens already seen, the prompt's too, and multiplies their negative ones.
    #[config(default = 1.0)]
    pub repeat_penalty: f64,
    /// Divides the logits. 0 always takes the likeliest token.
    #[config(default = 0.0)]
    pub temperature: f64,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    #[config(default = 0)]
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens that have this much probability together.
    #[config(default = 1.0)]
    pub top_p: f64,
    /// Drops tokens less likely than this fraction of the likeliest.
    #[config(default = 0.0)]
    pub min_p: f64,
    /// Every prompt starts from this seed, so its answer does not depend on the rest of its batch.
    #[config(default = 0)]
    pub seed: u64,
    /// The most new tokens.
    #[config(default = 256)]
    pub max_tokens: usize,
    /// The text ends just before the first of these.
    #[config(default = "Vec::new()")]
    pub stop: Vec<String>,
    /// Goes on past the model's end tokens.
    #[config(default = false)]
    pub ignore_eos: bool,
}

impl GenerateConfig {
    fn check(&self) -> crate::Result<()> {
        let Self {
            repeat_penalty,
            temperature,
            top_p,
            min_p,
            ..
        } = *self;
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            "the temperature must be 0 or more, not {temperature}"
        );
        ensure!(
            top_p > 0.0 && top_p <= 1.0,
            "top-p must be above 0 and at most 1, not {top_p}"
        );
        ensure!(
            (0.0..=1.0).contains(&min_p),
            "min-p must be from 0 to 1, not {min_p}"
        );
        ensure!(
            (1e-6..=1e6).contains(&repeat_penalty),
            "the repeat penalty must be above 0, not {repeat_penalty}"
        );
        ensure!(
            !self.stop.iter().any(String::is_empty),
            "a stop text cannot be empty"
        );
        Ok(())
    }
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FinishReason {
    /// An end token or a stop text.
    Stop,
    /// The limit on new tokens.
    Length,
    /// The [`Watcher`] asked to stop.
    Interrupted,
}

/// The answer to one prompt.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Completion {
    /// The new text, without special tokens or the stop text.
    pub text: String,
    /// The prompt.
    pub prompt_tokens: Vec<u32>,
    /// The new tokens, the end token included.
    pub tokens: Vec<u32>,
    /// The model's log-probability of each new token, before sampling changes it.
    pub logprobs: Vec<f32>,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// Prompt tokens that were not yet cached, per second, over the whole batch.
    pub prefill_tokens_per_second: f64,
    /// New tokens after the first, per second, over the whole batch.
    pub decode_tokens_per_second: f64,
}

impl Pretrained {
    /// The settings that the model's `generation_config.json` states. Without one, decoding is greedy.
    pub fn generation_defaults(&self) -> GenerateConfig {
        let file = &self.generation;
        let plain = GenerateConfig::new();
        GenerateConfig {
            repeat_penalty: file.repeat_penalty.unwrap_or(plain.repeat_penalty),
            temperature: if file.sample {
                file.temperature.unwrap_or(1.0)
            } else {
                0.0
            },
            top_k: file.top_k.unwrap_or(plain.top_k),
            top_p: file.top_p.unwrap_or(plain.top_p),
            min_p: file.min_p.unwrap_or(plain.min_p),
            max_tokens: file.max_tokens.unwrap_or(plain.max_tokens),
            ..plain
        }
    }

    /// The tokens of a prompt: one user turn if the model has a chat template, and the text itself if not.
    pub fn prompt(&self, text: &str, system: Option<&str>) -> crate::Result<Vec<u32>> {
        ensure!(!text.is_empty(), "the prompt is empty");
        if self.tokenizer.template().is_none() && system.is_none() {
            return self.tokenizer.encode(text);
        }
        let system = system.map(|system| Message::new(Role::System, system));
        self.tokenizer.encode_chat(&Vec::from_iter(
            system.into_iter().chain([Message::new(Role::User, text)]),
        ))
    }

    /// Answers prompts of any lengths together. `on_text` is given a prompt's index and each new piece of its answer.
    pub fn generate(
        &self,
        prompts: &[Vec<u32>],
        config: &GenerateConfig,
        on_text: &mut dyn FnMut(usize, &str),
        watcher: &dyn Watcher,
    ) -> crate::Result<Vec<Completion>> {
        batch::run(
            self,
            prompts,
            config,
            &mut batch::PrefixCache::default(),
            on_text,
            watcher,
        )
    }
}
