//! `generation_config.json`: end tokens and the model's own sampling defaults.

use std::path::Path;

use crate::error::Result;
use crate::files;
use crate::json::Fields;

pub(super) const NAME: &str = "generation_config.json";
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
/// Settings that change transformers' answers and not ours, each with the value that does nothing.
const NOT_APPLIED: [(&str, f64); 18] = [
    ("bad_words_ids", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("exponential_decay_length_penalty", 0.0),
    ("force_words_ids", 0.0),
    ("forced_bos_token_id", 0.0),
    ("forced_eos_token_id", 0.0),
    ("guidance_scale", 1.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("penalty_alpha", 0.0),
    ("sequence_bias", 0.0),
    ("suppress_tokens", 0.0),
    ("top_h", 0.0),
    ("typical_p", 1.0),
];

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
    /// The settings of a GGUF file that are not applied.
    pub(super) foreign: Vec<&'static str>,
}

impl GenerationFile {
    /// Reads the file, or without one the same keys of `config.json`, whose end tokens count either
    /// way.
    pub(crate) fn read(folder: &Path, config: &Fields) -> Result<Self> {
        let in_config = |error: crate::Error| error.in_file(&folder.join("config.json"));
        let mut file = match Self::in_folder(folder)? {
            Some(file) => file,
            None => {
                let mut fields = config.clone();
                let is_ours = |key: &str| NOT_APPLIED.iter().any(|(other, _)| *other == key);
                fields
                    .0
                    .retain(|key, _| APPLIED.contains(&key.as_str()) || is_ours(key));
                Self::parse(fields).map_err(in_config)?
            }
        };
        file.add_end_tokens(config.ids("eos_token_id").map_err(in_config)?);
        Ok(file)
    }

    /// The folder's own file, if it has one.
    pub(crate) fn in_folder(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(NAME);
        if !path.exists() {
            return Ok(None);
        }
        let file = Self::parse(Fields::read(&path)?).map_err(|error| error.in_file(&path))?;
        Ok(Some(file))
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
            foreign: Vec::new(),
            fields,
        })
    }

    /// The settings that transformers or llama.cpp would apply and we do not.
    pub(crate) fn not_applied(&self) -> Vec<&'static str> {
        let mut keys = self.foreign.clone();
        for (key, neutral) in NOT_APPLIED {
            if self.fields.is_on(key) && self.fields.0[key].as_f64() != Some(neutral) {
                keys.push(key);
            }
        }
        keys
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
        files::write_json(&folder.join(NAME), &fields.0)
    }
}
