//! The settings of `generation_config.json` that ban, favour or force tokens. They work as
//! transformers' logits processors of the same names do.

use serde::de::DeserializeOwned;

use crate::error::Result;
use crate::json::Fields;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct TokenRules {
    /// What is added to the last token of a sequence, where the text ends with its others.
    sequence_bias: Vec<(Vec<u32>, f32)>,
    bad_words: Vec<Vec<u32>>,
    no_repeat_ngram_size: usize,
    suppressed: Vec<u32>,
    suppressed_at_start: Vec<u32>,
    /// Of the prompt and the answer together.
    min_length: usize,
    min_new_tokens: Option<usize>,
    /// What follows a prompt of one token.
    forced_start: Vec<u32>,
    /// The last token of an answer that reaches its limit.
    forced_end: Vec<u32>,
}

/// The text that a token is about to be chosen for.
pub(crate) struct SoFar<'a> {
    /// The prompt, and then the answer.
    pub(crate) tokens: &'a [u32],
    pub(crate) new_tokens: usize,
    pub(crate) max_new_tokens: usize,
    pub(crate) end_tokens: &'a [u32],
}

impl TokenRules {
    pub(super) const KEYS: [&str; 9] = [
        "sequence_bias",
        "bad_words_ids",
        "no_repeat_ngram_size",
        "suppress_tokens",
        "begin_suppress_tokens",
        "min_length",
        "min_new_tokens",
        "forced_bos_token_id",
        "forced_eos_token_id",
    ];

    pub(super) fn parse(fields: &Fields) -> Result<Self> {
        Ok(Self {
            sequence_bias: list(fields, "sequence_bias", "[[ID, ...], BIAS]")?,
            bad_words: list(fields, "bad_words_ids", "[ID, ...]")?,
            no_repeat_ngram_size: fields.count("no_repeat_ngram_size")?.unwrap_or(0),
            suppressed: fields.ids("suppress_tokens")?,
            suppressed_at_start: fields.ids("begin_suppress_tokens")?,
            min_length: fields.count("min_length")?.unwrap_or(0),
            min_new_tokens: fields.count("min_new_tokens")?,
            forced_start: fields.ids("forced_bos_token_id")?,
            forced_end: fields.ids("forced_eos_token_id")?,
        })
    }

    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// `logits` under the rules. Where those would leave no token, as they may beside a schema, they
    /// give way.
    pub(crate) fn apply(&self, text: &SoFar, logits: &mut [f32]) {
        let before = logits.to_vec();
        for (sequence, bias) in &self.sequence_bias {
            if let Some(id) = completion(text.tokens, sequence)
                && let Some(logit) = logits.get_mut(id as usize)
            {
                *logit += bias;
            }
        }
        ban(logits, self.banned(text));
        let forced = if text.new_tokens + 1 == text.max_new_tokens && !self.forced_end.is_empty() {
            &self.forced_end[..]
        } else if text.tokens.len() == 1 {
            &self.forced_start[..]
        } else {
            &[]
        };
        if !forced.is_empty() {
            for (id, logit) in (0..).zip(logits.iter_mut()) {
                let is_allowed = forced.contains(&id) && before[id as usize].is_finite();
                *logit = if is_allowed { 0.0 } else { f32::NEG_INFINITY };
            }
        }
        ban(logits, self.suppressed.iter().copied());
        // A forced start token does not count as the answer's start.
        let prompt_len = text.tokens.len() - text.new_tokens;
        if text.new_tokens == usize::from(prompt_len == 1 && !self.forced_start.is_empty()) {
            ban(logits, self.suppressed_at_start.iter().copied());
        }
        if logits.iter().all(|&logit| logit == f32::NEG_INFINITY) {
            logits.copy_from_slice(&before);
        }
    }

    /// The tokens that would end a bad word, repeat an n-gram, or end the answer too soon.
    fn banned(&self, text: &SoFar) -> Vec<u32> {
        let mut ids = Vec::new();
        for word in &self.bad_words {
            if !matches!(word[..], [only] if text.end_tokens.contains(&only)) {
                ids.extend(completion(text.tokens, word));
            }
        }
        if self.no_repeat_ngram_size > 0 {
            let ngrams = text.tokens.windows(self.no_repeat_ngram_size);
            ids.extend(ngrams.filter_map(|ngram| completion(text.tokens, ngram)));
        }
        let is_too_short = match self.min_new_tokens {
            Some(least) => text.new_tokens < least,
            None => text.tokens.len() < self.min_length,
        };
        if is_too_short {
            ids.extend(text.end_tokens);
        }
        ids
    }
}

/// The last token of `sequence`, if `tokens` ends with all its others.
fn completion(tokens: &[u32], sequence: &[u32]) -> Option<u32> {
    let (&last, others) = sequence.split_last()?;
    tokens.ends_with(others).then_some(last)
}

fn ban(logits: &mut [f32], ids: impl IntoIterator<Item = u32>) {
    for id in ids {
        if let Some(logit) = logits.get_mut(id as usize) {
            *logit = f32::NEG_INFINITY;
        }
    }
}

fn list<T: DeserializeOwned>(fields: &Fields, key: &str, item: &str) -> Result<Vec<T>> {
    let Some(value) = fields.get(key) else {
        return Ok(Vec::new());
    };
    let refusal = |_| fields.refuse(key, format!("expected a list of {item}"));
    serde_json::from_value(value.clone()).map_err(refusal)
}
