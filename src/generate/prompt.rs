//! Prompting a [`Pretrained`] model.

use std::hash::{BuildHasher, RandomState};

use super::choices::Choices;
use super::completion::Completion;
use super::config::GenerateConfig;
use super::engine::{Engine, EngineConfig};
use super::request::Request;
use crate::error::ensure;
use crate::pretrained::Pretrained;
use crate::text::{Conversation, Message, Role};
use crate::watcher::Watcher;

/// What a user asked for, as on a command line or in a request. Whatever is `None` is left to the
/// model. The fields are those of [`GenerateConfig`].
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct SamplingOptions {
    /// The most new tokens.
    pub max_tokens: Option<usize>,
    /// If the model is greedy by default, giving `top_k`, `top_p` or `min_p` makes this 1.
    pub temperature: Option<f64>,
    /// How many of the likeliest tokens to keep.
    pub top_k: Option<usize>,
    /// How much probability to keep.
    pub top_p: Option<f64>,
    /// The least probability to keep, as a fraction of the highest.
    pub min_p: Option<f64>,
    /// The penalty on tokens that have appeared.
    pub repeat_penalty: Option<f64>,
    /// The default is a random one.
    pub seed: Option<u64>,
    /// Stop texts, in addition to the model's own.
    pub stop: Vec<String>,
    /// Goes on past the model's end tokens.
    pub ignore_eos: bool,
}

impl Pretrained {
    /// `options` over the model's [own settings](Pretrained::generation_defaults). An answer that
    /// has a schema does without the model's stop texts, which would end its JSON early.
    pub fn generate_config(&self, options: &SamplingOptions, has_schema: bool) -> GenerateConfig {
        let mut own = self.generation_defaults();
        if has_schema {
            own.stop.clear();
        }
        let filters = options.top_k.is_some() || options.top_p.is_some() || options.min_p.is_some();
        if filters && own.temperature == 0.0 {
            own.temperature = 1.0;
        }
        // 32 bits survive a trip through any JSON reader.
        let random_seed = || RandomState::new().hash_one(0) >> 32;
        GenerateConfig {
            max_tokens: options.max_tokens.unwrap_or(own.max_tokens),
            temperature: options.temperature.unwrap_or(own.temperature),
            top_k: options.top_k.unwrap_or(own.top_k),
            top_p: options.top_p.unwrap_or(own.top_p),
            min_p: options.min_p.unwrap_or(own.min_p),
            repeat_penalty: options.repeat_penalty.unwrap_or(own.repeat_penalty),
            seed: options.seed.unwrap_or_else(random_seed),
            stop: [&own.stop[..], &options.stop].concat(),
            ignore_eos: options.ignore_eos,
        }
    }

    /// The settings that the model's `generation_config.json` states. Without one, decoding is
    /// greedy.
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
            stop: file.stop.clone(),
            ..plain
        }
    }

    /// The tokens of a prompt: one user turn if the model has a chat template, and the text itself
    /// if not. It gets the model's [`record_format`](Pretrained::record_format), whose system turn
    /// `system` replaces, and is refused if it cannot be put in that format.
    pub fn prompt(&self, text: &str, system: Option<&str>) -> crate::Result<Vec<u32>> {
        ensure!(!text.is_empty(), "the prompt is empty");
        let mut turns = Vec::from_iter(system.map(|system| Message::new(Role::System, system)));
        turns.push(Message::new(Role::User, text));
        self.record_format.check_first_question(&turns)?;
        self.encode_turns(turns)
    }

    /// [`Pretrained::prompt`] that takes a question as it is where it does not fit the format.
    pub(crate) fn encode_turns(&self, mut turns: Vec<Message>) -> crate::Result<Vec<u32>> {
        self.record_format.apply(&mut turns);
        match &turns[..] {
            [only] if !self.tokenizer.is_for_chat() => self.tokenizer.encode_prompt(&only.content),
            _ => {
                let conversation = Conversation::new(turns);
                self.tokenizer.check_nothing_is_omitted(&conversation)?;
                self.tokenizer.encode_conversation(&conversation)
            }
        }
    }

    /// Answers prompts of any lengths together. `on_text` is given a prompt's index and each new
    /// piece of its answer. It is [`Engine::complete`] on an engine of its own, with each prompt's
    /// [own seed](GenerateConfig::for_prompt). A model that was trained on labels answers with
    /// [one of those](Choices::of).
    pub fn generate(
        &self,
        prompts: &[Vec<u32>],
        config: &GenerateConfig,
        on_text: &mut dyn FnMut(usize, &str),
        watcher: &dyn Watcher,
    ) -> crate::Result<Vec<Completion>> {
        let settings = EngineConfig::for_batches(prompts.len().max(1));
        let choices = Choices::of(self)?;
        let requests = prompts.iter().enumerate().map(|(index, prompt)| {
            Request::new(prompt.clone(), config.for_prompt(index)).with_choices(&choices)
        });
        Engine::new(self, settings)?.complete(requests.collect(), on_text, watcher)
    }
}
