//! Ollama has a converter of its own, whose files differ from llama.cpp's. Their keys are
//! brought to llama.cpp's form as a file is opened, so that nothing else need know of them.

use crate::json::Fields;

const OLD_BASE: &str = "gemma3.rope.global.freq_base";
const WINDOW_BASE: &str = "gemma3.rope.local.freq_base";
const ADDS_START: &str = "tokenizer.ggml.add_bos_token";
const SOFT_CAP: &str = "gemma3.final_logit_softcapping";
const SCALING: &str = "gemma3.rope.scaling.type";
/// Only Ollama writes these. Each of its files of Gemma 3 has at least one.
const OWN_KEYS: [&str; 3] = [OLD_BASE, WINDOW_BASE, "gemma3.vision.block_count"];
/// Ollama's spelling and llama.cpp's.
const SPELLINGS: [(&str, &str); 4] = [
    (OLD_BASE, "gemma3.rope.freq_base"),
    (WINDOW_BASE, "gemma3.rope.freq_base_swa"),
    (
        "gemma3.rope.scaling.beta_fast",
        "gemma3.rope.scaling.yarn_beta_fast",
    ),
    (
        "gemma3.rope.scaling.beta_slow",
        "gemma3.rope.scaling.yarn_beta_slow",
    ),
];
/// The length of Gemma 3 from 4B up, which it reaches by linear scaling.
const SCALED_LENGTH: f64 = 131_072.0;

pub(super) fn respell(metadata: &mut Fields) {
    let is_gemma = OWN_KEYS.iter().any(|key| metadata.has(key));
    if is_gemma {
        respell_gemma(metadata);
    }
    // It writes false where the tokenizer's settings do not say, as those of Llama 3 do not. Where
    // it had a `tokenizer.json` alone, it is known by writing both scores and merges.
    let has_both = metadata.has("tokenizer.ggml.scores") && metadata.has("tokenizer.ggml.merges");
    if (is_gemma || has_both) && !metadata.is_on(ADDS_START) {
        metadata.0.shift_remove(ADDS_START);
    }
}

fn respell_gemma(metadata: &mut Fields) {
    for (own, usual) in SPELLINGS {
        if let Some(value) = metadata.get(own).cloned() {
            metadata.0.entry(usual).or_insert(value);
        }
    }
    let number = |key: &str| metadata.get(key).and_then(|value| value.as_f64());
    let is_scaled = number("gemma3.context_length") >= Some(SCALED_LENGTH);
    // The older converter wrote Gemma 2's cap for a model that has none.
    if metadata.has(OLD_BASE) && number(SOFT_CAP) == Some(30.0) {
        metadata.0.shift_remove(SOFT_CAP);
    }
    // Ollama has this scaling built in, and so writes no key for it.
    if is_scaled && !metadata.has(SCALING) {
        metadata.set(SCALING, "linear");
        metadata.set("gemma3.rope.scaling.factor", 8.0);
    }
    for (key, value) in [
        ("gemma3.rope.freq_base", 1e6),
        ("gemma3.attention.layer_norm_rms_epsilon", 1e-6),
    ] {
        metadata.0.entry(key).or_insert(value.into());
    }
}

/// Whether a tensor serves images alone. llama.cpp keeps those in a file of their own.
pub(super) fn is_for_images(tensor: &str) -> bool {
    tensor.starts_with("v.") || tensor.starts_with("mm.")
}
