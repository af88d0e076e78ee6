//! `generation_config.json`: end tokens and the model's own sampling defaults.

use std::path::Path;

use serde_json::{Map, Value};

use super::source::GENERATION_FILE;
use super::token_rules::TokenRules;
use crate::error::{Result, Setting, ensure};
use crate::files;
use crate::json::Fields;

/// What transformers keeps when it samples and the file does not say.
const TOP_K: usize = 50;
const APPLIED: [&str; 8] = [
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "max_new_tokens",
    "stop_strings",
];
/// Other ways to decode, which we lack, each with the value that does nothing.
const UNSUPPORTED: [(&str, f64); 12] = [
    ("constraints", 0.0),
    ("dola_layers", 0.0),
    ("encoder_no_repeat_ngram_size", 0.0),
    ("encoder_repetition_penalty", 1.0),
    ("exponential_decay_length_penalty", 0.0),
    ("force_words_ids", 0.0),
    ("guidance_scale", 1.0),
    ("max_time", 0.0),
    ("num_beams", 1.0),
    ("penalty_alpha", 0.0),
    ("token_healing", 0.0),
    ("watermarking_config", 0.0),
];
/// The same for samplers, which greedy decoding never runs. The last two are llama.cpp's.
const UNSUPPORTED_SAMPLERS: [(&str, f64); 6] = [
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("top_h", 0.0),
    ("typical_p", 1.0),
    ("mirostat", 0.0),
    ("xtc_probability", 0.0),
];

/// Whether a key is one that [`GenerationFile::make_plain`] removes.
fn is_special(key: &str) -> bool {
    let mut unsupported = UNSUPPORTED.iter().chain(&UNSUPPORTED_SAMPLERS);
    TokenRules::KEYS.contains(&key) || unsupported.any(|(own, _)| *own == key)
}

#[derive(Clone, Debug, Default)]
pub(crate) struct GenerationFile {
    fields: Fields,
    pub(crate) end_tokens: Vec<u32>,
    /// Whether the model asks for sampling. Without it, decoding is greedy whatever the
    /// temperature.
    pub(crate) sample: bool,
    pub(crate) temperature: Option<f64>,
    pub(crate) top_k: Option<usize>,
    pub(crate) top_p: Option<f64>,
    pub(crate) min_p: Option<f64>,
    pub(crate) repeat_penalty: Option<f64>,
    pub(crate) max_tokens: Option<usize>,
    pub(crate) stop: Vec<String>,
    pub(crate) rules: TokenRules,
}

impl GenerationFile {
    /// The settings of a model that has no such file, from the same keys of its `config.json`.
    pub(super) fn from_config(config: &Fields) -> Result<Self> {
        let mut fields = config.clone();
        let is_ours = |key: &str| APPLIED.contains(&key) || is_special(key);
        fields.0.retain(|key, _| is_ours(key));
        Self::parse(fields)
    }

    pub(super) fn parse(fields: Fields) -> Result<Self> {
        let sample = fields.flag("do_sample")?.unwrap_or(false);
        // vLLM's way to keep every token is -1.
        let keeps_all = fields.number("top_k")? == Some(-1.0);
        let top_k = if keeps_all {
            None
        } else if fields.has("top_k") {
            fields.count("top_k")?
        } else {
            sample.then_some(TOP_K)
        };
        let stop = fields.one_or_more_texts("stop_strings")?;
        Ok(Self {
            end_tokens: fields.ids("eos_token_id")?,
            sample,
            temperature: fields.number("temperature")?,
            top_k,
            top_p: fields.number("top_p")?,
            min_p: fields.number("min_p")?,
            repeat_penalty: fields.number("repetition_penalty")?,
            max_tokens: fields.count("max_new_tokens")?,
            stop: stop.into_iter().map(str::to_owned).collect(),
            rules: TokenRules::parse(&fields)?,
            fields,
        })
    }

    /// Refuses a model that asks for a way to decode that we lack.
    pub(crate) fn check_supported(&self, is_sampling: bool) -> Result<()> {
        let samplers = UNSUPPORTED_SAMPLERS.iter().filter(|_| is_sampling);
        let mut keys = Vec::new();
        for &(key, neutral) in UNSUPPORTED.iter().chain(samplers) {
            if self.fields.is_on(key) && self.fields.0[key].as_f64() != Some(neutral) {
                keys.push(key);
            }
        }
        ensure!(
            keys.is_empty(),
            "the model's generation settings ask for {}, which is not supported; to answer without, set {}";
            keys.join(" and "), Setting::PlainDecoding
        );
        Ok(())
    }

    /// The settings beyond sampling, length and stop texts, unless none of them does anything.
    pub(crate) fn special_settings(&self) -> Option<Map<String, Value>> {
        let mut fields = self.fields.0.clone();
        fields.retain(|key, value| is_special(key) && !value.is_null());
        let is_plain = self.rules.is_empty() && self.check_supported(self.sample).is_ok();
        (!is_plain).then_some(fields)
    }

    /// Drops the [`GenerationFile::special_settings`].
    pub(crate) fn make_plain(&mut self) {
        self.fields.0.retain(|key, _| !is_special(key));
        self.rules = TokenRules::default();
    }

    pub(crate) fn add_end_tokens(&mut self, ids: impl IntoIterator<Item = u32>) {
        for id in ids {
            if !self.end_tokens.contains(&id) {
                self.end_tokens.push(id);
            }
        }
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        let mut fields = self.fields.clone();
        // With this mark, transformers may take its settings from `config.json` instead.
        fields.0.shift_remove("_from_model_config");
        match self.end_tokens[..] {
            [] => {}
            [only] => fields.set("eos_token_id", only),
            _ => fields.set("eos_token_id", self.end_tokens.clone()),
        }
        files::write_json(&folder.join(GENERATION_FILE), &fields.0)
    }
}
