//! End tokens and sampling defaults, between a file's keys and `generation_config.json`.

use super::write::Metadata;
use crate::error::{Result, ensure, invalid};
use crate::formats::generation::GenerationFile;
use crate::json::Fields;

/// The keys of the tokens that end an answer.
pub(crate) const END_TOKENS: [&str; 3] = [
    "tokenizer.ggml.eos_token_id",
    "tokenizer.ggml.eot_token_id",
    "tokenizer.ggml.eom_token_id",
];
const TEMPERATURE: &str = "general.sampling.temp";
const TOP_K: &str = "general.sampling.top_k";
const TOP_P: &str = "general.sampling.top_p";
const MIN_P: &str = "general.sampling.min_p";
const REPEAT_PENALTY: &str = "general.sampling.penalty_repeat";
/// GGUF has no keys for these three, and llama.cpp ignores ours.
const STOP_STRINGS: &str = "rotary.stop_strings";
const MAX_TOKENS: &str = "rotary.max_new_tokens";
/// The rest of `generation_config.json`, as JSON.
const SPECIAL_SETTINGS: &str = "rotary.generation_config";
/// Ollama lists all end tokens here.
const END_TOKEN_LIST: &str = "tokenizer.ggml.eos_token_ids";

/// What `generation_config.json` would say.
pub(in crate::formats) fn read_generation(metadata: &Fields) -> Result<GenerationFile> {
    let mut fields = match metadata.text(SPECIAL_SETTINGS)?.map(str::parse) {
        Some(Ok(json)) => Fields::from_json(json)?,
        Some(Err(_)) => return Err(metadata.refuse(SPECIAL_SETTINGS, "expected JSON")),
        None => Fields::default(),
    };
    for (key, name) in [
        ("tokenizer.ggml.suppress_tokens", "suppress_tokens"),
        ("general.sampling.mirostat", "mirostat"),
        ("general.sampling.xtc_probability", "xtc_probability"),
    ] {
        if metadata.is_on(key) {
            fields.set(name, metadata.0[key].clone());
        }
    }
    for (key, name) in [
        (TEMPERATURE, "temperature"),
        (TOP_P, "top_p"),
        (MIN_P, "min_p"),
        (REPEAT_PENALTY, "repetition_penalty"),
    ] {
        if let Some(number) = metadata.number(key)? {
            if number < 0.0 {
                return Err(metadata.refuse(key, "expected 0 or more"));
            }
            fields.set(name, number);
        }
    }
    if let Some(stops) = metadata.texts(STOP_STRINGS)? {
        fields.set("stop_strings", stops);
    }
    if let Some(count) = metadata.count(MAX_TOKENS)? {
        fields.set("max_new_tokens", count);
    }
    if let Some(top_k) = metadata.number(TOP_K)? {
        fields.set("top_k", top_k.max(0.0) as u64);
    }
    let has_settings = ["temperature", "top_k", "top_p", "min_p"].map(|name| fields.has(name));
    if fields.number("temperature")? == Some(0.0) {
        fields.0.shift_remove("temperature");
    } else if has_settings.contains(&true) {
        fields.set("do_sample", true);
    }
    let mut file = GenerationFile::parse(fields)
        .map_err(|error| invalid!("in its sampling settings: {error}"))?;
    for key in END_TOKENS.into_iter().chain([END_TOKEN_LIST]) {
        file.add_end_tokens(metadata.ids(key)?);
    }
    Ok(file)
}

/// Adds the keys of the sampling defaults, and of `end_tokens`, whose first is the tokenizer's own.
pub(crate) fn describe_generation(
    generation: &GenerationFile,
    end_tokens: &[u32],
    metadata: &mut Metadata,
) -> Result<()> {
    ensure!(
        end_tokens.len() <= END_TOKENS.len(),
        "GGUF has room for {} end tokens, but this model needs {end_tokens:?}; shorten eos_token_id in its \
         generation_config.json",
        END_TOKENS.len()
    );
    for (key, &id) in END_TOKENS.into_iter().zip(end_tokens) {
        metadata.set(key, id);
    }
    if let Some(penalty) = generation.repeat_penalty {
        metadata.number(REPEAT_PENALTY, penalty);
    }
    if generation.sample {
        // llama.cpp's own defaults would apply where a key is left out.
        let top_k = generation.top_k.unwrap_or(0);
        metadata.number(TEMPERATURE, generation.temperature.unwrap_or(1.0));
        metadata.set(TOP_K, i32::try_from(top_k).unwrap_or(i32::MAX));
        metadata.number(TOP_P, generation.top_p.unwrap_or(1.0));
        metadata.number(MIN_P, generation.min_p.unwrap_or(0.0));
    } else {
        metadata.number(TEMPERATURE, 0.0);
    }
    if !generation.stop.is_empty() {
        metadata.set(STOP_STRINGS, generation.stop.clone());
    }
    if let Some(count) = generation.max_tokens {
        metadata.count(MAX_TOKENS, count);
    }
    if let Some(settings) = generation.special_settings() {
        metadata.text(SPECIAL_SETTINGS, &serde_json::json!(settings).to_string());
    }
    Ok(())
}
