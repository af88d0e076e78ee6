//! Restricting an answer to a list, and the probability of each entry.

use std::iter::zip;
use std::sync::Arc;

use itertools::Itertools;

use super::request::Request;
use super::sampler::log_sum_exp;
use crate::data::Encoder;
use crate::error::{Error, Result, ensure, excerpt, invalid};
use crate::model::{Decoder, DecoderCache, SequenceInput};
use crate::pretrained::Pretrained;
use crate::text::check_choices;

/// The most choices in one forward pass, and the most memory for their copies of the prompt's KV cache.
const MOST_TOGETHER: usize = 16;
const MOST_BYTES: u64 = 256 << 20;

/// A list of answers as one model's tokens, for [`Request::with_choices`]. It serves any number of requests.
///
/// ```
/// # use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig, Pretrained, Tokenizer};
/// # let config = DecoderConfig::new(257, 2, 48, MultiHeadAttentionConfig::new(16, 2));
/// # let model = Pretrained::new(config.init(7, &Backend::Auto.open()?.device)?, Tokenizer::bytes()?)?;
/// use rotary_lm::{Choices, Engine, EngineConfig, GenerateConfig, Request};
///
/// let choices = Choices::new(&model, ["billing", "delivery"])?;
/// let request = Request::new(model.prompt("Where is my parcel?", None)?, GenerateConfig::new());
/// let mut engine = Engine::new(&model, EngineConfig::new())?;
/// let answer = engine.complete(vec![request.with_choices(&choices)], &mut |_, _| {}, &())?.remove(0);
/// assert!(["billing", "delivery"].contains(&answer.text.as_str()));
/// assert!(answer.confidence >= Some(0.5));
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Choices {
    texts: Arc<[String]>,
    /// Each choice with the end token, as training spells it after a chat template's prompt, and after
    /// any other.
    in_chat: Arc<[Vec<u32>]>,
    in_text: Arc<[Vec<u32>]>,
}

impl Choices {
    /// There may be up to 1,000. They must differ, and none may be blank.
    pub fn new(
        model: &Pretrained,
        texts: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self> {
        let texts: Arc<[String]> = texts.into_iter().map(Into::into).collect();
        ensure!(!texts.is_empty(), "there are no choices");
        check_choices(&texts)?;
        let encoder = Encoder::new(model, usize::MAX);
        let in_text: Arc<[_]> = texts
            .iter()
            .map(|text| encoder.answer_in_text(text))
            .try_collect()?;
        let in_chat = match model.tokenizer.template() {
            Some(_) => texts
                .iter()
                .map(|text| encoder.answer_in_chat(text))
                .try_collect()?,
            None => in_text.clone(),
        };
        for (index, text) in texts.iter().enumerate() {
            let is_own =
                |all: &[Vec<u32>]| all[index].len() > 1 && !all[..index].contains(&all[index]);
            if !is_own(&in_chat) || !is_own(&in_text) {
                let text = excerpt(text);
                return Err(invalid!(
                    "the model cannot tell the choice {text:?} from an earlier or an empty one"
                ));
            }
            model.check_tokens(&[&in_chat[index][..], &in_text[index]].concat())?;
        }
        Ok(Self {
            texts,
            in_chat,
            in_text,
        })
    }

    /// The labels that the model was trained on, or the choices that it has been
    /// [given](Pretrained::with_record_format), if it has any.
    pub fn of(model: &Pretrained) -> Result<Option<Self>> {
        match model.record_format.choice_list() {
            [] => Ok(None),
            texts => Self::new(model, texts).map(Some),
        }
    }

    /// The choices as they were given.
    pub fn texts(&self) -> &[String] {
        &self.texts
    }
}

impl Request {
    /// Makes the answer the likeliest of `choices`, which must be for the same model, and fills
    /// [`Completion::choices`](crate::Completion::choices). The prompt is computed once. The request's
    /// hooks, sampling settings and limits no longer apply.
    pub fn with_choices<'a>(mut self, choices: impl Into<Option<&'a Choices>>) -> Self {
        self.choices = choices.into().cloned();
        self
    }
}

/// One request's choices.
pub(super) struct Choosing {
    texts: Arc<[String]>,
    tokens: Arc<[Vec<u32>]>,
    /// Of each choice, once they have been scored.
    probabilities: Vec<f64>,
}

impl Choosing {
    pub(super) fn new(choices: Choices, is_chat: bool) -> Self {
        Self {
            texts: choices.texts,
            tokens: if is_chat {
                choices.in_chat
            } else {
                choices.in_text
            },
            probabilities: Vec::new(),
        }
    }

    pub(super) fn longest(&self) -> usize {
        self.tokens.iter().map(Vec::len).max().unwrap_or(0)
    }

    /// Scores the choices, unless that has been done. `cache` holds the prompt, and `logits` follow it.
    /// `rope_length` is that of a [`SequenceInput`].
    pub(super) fn score(
        &mut self,
        decoder: &Decoder,
        cache: &DecoderCache,
        rope_length: usize,
        logits: &[f32],
    ) -> Result<()> {
        if !self.probabilities.is_empty() {
            return Ok(());
        }
        let largest = self
            .tokens
            .iter()
            .flatten()
            .max()
            .map_or(0, |&id| id as usize);
        ensure!(
            largest < logits.len(),
            "the choices were made for another model"
        );
        let (len, total) = (cache.len(), cache.len() + self.longest());
        let fitting = (MOST_BYTES / decoder.cache_size().bytes(total).max(1)) as usize;
        let together = fitting.clamp(1, MOST_TOGETHER).min(self.tokens.len());
        let mut caches = Vec::from_iter((0..together).map(|_| cache.copy_prefix(len, total)));

        let normalizer = log_sum_exp(&mut logits.to_vec());
        let mut log_probs = Vec::new();
        for group in self.tokens.chunks(together) {
            let mut sequences = Vec::new();
            for (tokens, cache) in zip(group, &mut caches) {
                cache.truncate(len);
                cache.snapshot();
                sequences.push(SequenceInput {
                    tokens: &tokens[..tokens.len() - 1],
                    wanted: tokens.len() - 1,
                    rope_length,
                    cache,
                });
            }
            let targets = Vec::from_iter(group.iter().flat_map(|tokens| &tokens[1..]).copied());
            let mut later = decoder.sequence_log_probs(sequences, &targets)?.into_iter();
            for tokens in group {
                let first = logits[tokens[0] as usize] - normalizer;
                let rest = later.by_ref().take(tokens.len() - 1);
                log_probs.push(rest.chain([first]).map(f64::from).sum::<f64>());
            }
        }
        if !log_probs.iter().all(|log_prob| log_prob.is_finite()) {
            return Err(Error::NonFinite("the model's logits are not finite".into()));
        }
        let most = log_probs.iter().copied().fold(f64::MIN, f64::max);
        let weights = log_probs.iter().map(|log_prob| (log_prob - most).exp());
        let sum: f64 = weights.clone().sum();
        self.probabilities = weights.map(|weight| weight / sum).collect();
        Ok(())
    }

    /// The text and the tokens of the likeliest choice. Of equals, it is the first.
    pub(super) fn best(&self) -> (&str, &[u32]) {
        let best = self
            .probabilities
            .iter()
            .position_min_by(|a, b| b.total_cmp(a));
        let best = best.expect("the choices are scored before the first token");
        (&self.texts[best], &self.tokens[best])
    }

    pub(super) fn probabilities(&self) -> Vec<(String, f64)> {
        zip(
            self.texts.iter().cloned(),
            self.probabilities.iter().copied(),
        )
        .collect()
    }
}
