//! A model's sizes and settings, between a file's keys and transformers' config.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::architecture::{self, Architecture, EMBEDDING, HEAD};
use super::metadata::Metadata;
use super::rope;
use crate::error::{Result, ensure, invalid};
use crate::formats::ModelFile;
use crate::formats::family::FAMILIES;
use crate::formats::tensors::StoredTensor;
use crate::json::{Fields, required};
use crate::model::{DecoderConfig, Slot};
use crate::nn::Kind;

/// Settings that are the same on both sides, by GGUF's name and transformers'.
const SIZES: [(&str, &str); 5] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("block_count", "num_hidden_layers"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
];
const GRANITE_SCALES: [(&str, &str); 4] = [
    ("embedding_scale", "embedding_multiplier"),
    ("attention.scale", "attention_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
];
/// Keys that ask for maths that we do not have.
const FOREIGN: [&str; 4] = [
    "expert_count",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "attention.clamp_kqv",
];
const KEY_HEADS: &str = "attention.head_count_kv";
const HEAD_DIM: &str = "attention.key_length";
const EPSILON: &str = "attention.layer_norm_rms_epsilon";
const WINDOW: &str = "attention.sliding_window";
const WINDOW_BASE: &str = "rope.freq_base_swa";
/// In Gemma 3, every so many layers, one has no window.
const GEMMA_PATTERN: usize = 6;
/// In SmolLM3, every so many layers, one has no RoPE.
const SMOLLM3_PATTERN: usize = 4;

/// The config that transformers would have for this file. It takes the tensors that are settings.
pub(super) fn read(
    architecture: &Architecture,
    metadata: &Fields,
    tensors: &mut BTreeMap<String, StoredTensor>,
) -> Result<ModelFile> {
    refuse_other_maths(architecture, metadata)?;
    let key = |setting: &str| architecture.key(setting);
    let count = |setting: &str| required(&key(setting), |key| metadata.count(key));
    let Some(&[vocab_size, _]) = tensors.get(EMBEDDING).map(StoredTensor::shape) else {
        return Err(invalid!(
            "there is no matrix {EMBEDDING}, so this is not a whole model"
        ));
    };
    let model_type = architecture.model_types[0];
    let family = FAMILIES.iter().find(|own| own.model_type == model_type);
    let heads = count("attention.head_count")?;
    let head_dim = match metadata.count(&key(HEAD_DIM))? {
        Some(head_dim) => head_dim,
        None => count("embedding_length")? / heads.max(1),
    };
    let mut fields = Fields::from_json(json!({
        "architectures": [family.map(|family| family.architecture)],
        "model_type": model_type,
        "vocab_size": vocab_size,
        "num_key_value_heads": metadata.count(&key(KEY_HEADS))?.unwrap_or(heads),
        "head_dim": head_dim,
        "rms_norm_eps": required(&key(EPSILON), |key| metadata.number(key))?,
        "tie_word_embeddings": !tensors.contains_key(HEAD),
        "attention_bias": tensors.contains_key("blk.0.attn_output.bias"),
        "mlp_bias": tensors.contains_key("blk.0.ffn_up.bias"),
        "bos_token_id": metadata.count("tokenizer.ggml.bos_token_id")?,
        "eos_token_id": metadata.count("tokenizer.ggml.eos_token_id")?,
        "pad_token_id": null,
    }))?;
    for (setting, name) in SIZES {
        fields.set(name, count(setting)?);
    }
    let window = metadata.count(&key(WINDOW))?.filter(|&window| window > 0);
    match architecture.name {
        "gemma3" => read_gemma(architecture, metadata, window, head_dim, &mut fields)?,
        "granite" => {
            fields.set("attention_multiplier", (head_dim as f64).sqrt().recip());
            for (setting, name) in GRANITE_SCALES {
                if let Some(scale) = metadata
                    .number(&key(setting))?
                    .filter(|&scale| scale != 0.0)
                {
                    fields.set(name, scale);
                }
            }
        }
        "phi3" => fields.set("sliding_window", window),
        "olmo2" if window.is_some() => {
            return Err(metadata.refuse(&key(WINDOW), "OLMo 3 is not supported"));
        }
        _ => {}
    }
    rope::read(architecture, metadata, tensors, head_dim, &mut fields)?;
    ModelFile::parse(fields).map_err(|error| invalid!("in its settings: {error}"))
}

fn refuse_other_maths(architecture: &Architecture, metadata: &Fields) -> Result<()> {
    if metadata
        .count("split.count")?
        .is_some_and(|parts| parts > 1)
    {
        let reason = "join the parts with `llama-gguf-split --merge`";
        return Err(metadata.refuse("split.count", reason));
    }
    if metadata.text("general.type")? == Some("adapter") {
        let reason = "GGUF adapters are not supported; use the PEFT adapter that it was made from";
        return Err(metadata.refuse("general.type", reason));
    }
    let reason = "this setting changes the model's maths and is not supported";
    for key in FOREIGN.map(|setting| architecture.key(setting)) {
        if metadata.is_on(&key) {
            return Err(metadata.refuse(&key, reason));
        }
    }
    let mut switches = vec![architecture.key("attention.causal")];
    if architecture.name == "granite" {
        // Granite's files switch RoPE off with this key.
        switches.push(architecture.key("rope.scaling.finetuned"));
    }
    for key in switches {
        if metadata.flag(&key)? == Some(false) {
            return Err(metadata.refuse(&key, reason));
        }
    }
    Ok(())
}

fn read_gemma(
    architecture: &Architecture,
    metadata: &Fields,
    window: Option<usize>,
    head_dim: usize,
    fields: &mut Fields,
) -> Result<()> {
    let count = |name: &str| required(name, |name| fields.count(name));
    let scalar = gemma_scalar(
        count("num_hidden_layers")?,
        count("hidden_size")?,
        count("num_attention_heads")?,
        head_dim,
    );
    fields.set("query_pre_attn_scalar", scalar);
    let base = metadata.number(&architecture.key(WINDOW_BASE))?;
    fields.set("rope_local_base_freq", base.unwrap_or(1e4));
    let Some(window) = window else {
        fields.set("sliding_window_pattern", 1);
        return Ok(());
    };
    fields.set("sliding_window", window);
    let key = architecture.key("attention.sliding_window_pattern");
    if let Some(Value::Array(windowed)) = metadata.get(&key) {
        let types = windowed.iter().map(|flag| match flag.as_bool() {
            Some(true) => "sliding_attention",
            _ => "full_attention",
        });
        fields.set("layer_types", Vec::from_iter(types));
    } else {
        let pattern = metadata.count(&key)?.unwrap_or(GEMMA_PATTERN);
        fields.set("sliding_window_pattern", pattern);
    }
    Ok(())
}

/// No key holds Gemma's `query_pre_attn_scalar`. llama.cpp tells the 27B model by its depth.
fn gemma_scalar(layers: usize, width: usize, heads: usize, head_dim: usize) -> usize {
    if layers == 62 {
        width / heads.max(1)
    } else {
        head_dim
    }
}

/// The keys of `config` but for RoPE's. It refuses what llama.cpp would run differently.
pub(super) fn describe(architecture: &Architecture, config: &DecoderConfig) -> Result<Metadata> {
    check_layers(architecture, config)?;
    check_windows(architecture, config)?;
    let key = |setting: &str| architecture.key(setting);
    let attention = &config.attention;
    let mut metadata = Metadata::default();
    metadata.text(architecture::KEY, architecture.name);
    for (setting, count) in [
        ("vocab_size", config.vocab_size),
        ("context_length", config.max_length),
        ("embedding_length", attention.width),
        ("block_count", config.layers),
        ("feed_forward_length", config.feed_forward_width),
        ("attention.head_count", attention.heads),
        (KEY_HEADS, attention.key_head_count()),
        (HEAD_DIM, attention.head_size()),
        ("attention.value_length", attention.head_size()),
    ] {
        metadata.count(key(setting), count);
    }
    metadata.number(key(EPSILON), config.norm_epsilon);
    match architecture.name {
        "gemma3" => {
            if let Some(window) = attention.window {
                metadata.count(key(WINDOW), window);
            }
            if let Some(base) = config.window_rope_base {
                metadata.number(key(WINDOW_BASE), base);
            }
        }
        "granite" => {
            let logit_divisor = config.logit_scale.unwrap_or(1.0).recip();
            metadata.number(
                key("embedding_scale"),
                config.embedding_scale.unwrap_or(1.0),
            );
            metadata.number(key("attention.scale"), attention.score_scale());
            metadata.number(key("residual_scale"), config.residual_scale.unwrap_or(1.0));
            metadata.number(key("logit_scale"), logit_divisor);
        }
        // Older releases of llama.cpp need the key. 0 is no window.
        "phi3" => metadata.count(key(WINDOW), 0),
        _ => {}
    }
    Ok(metadata)
}

/// The layers, counted from 0, that end each run of `pattern`.
fn every(pattern: usize, layers: usize) -> Vec<usize> {
    (pattern - 1..layers).step_by(pattern).collect()
}

fn check_layers(architecture: &Architecture, config: &DecoderConfig) -> Result<()> {
    let name = architecture.name;
    let attention = &config.attention;
    let heads_width = attention.heads * attention.head_size();
    ensure!(
        !architecture.heads_fill_width || heads_width == attention.width,
        "in llama.cpp the heads of the architecture {name} fill its width, but here they have {heads_width} of {}",
        attention.width
    );
    for spec in config.specs() {
        if let (Slot::Block(_, part), Kind::Bias) = (spec.place, spec.kind) {
            ensure!(
                architecture.biases.contains(&part),
                "llama.cpp does not read the bias {} in the architecture {name}",
                architecture::tensor_name(&spec)
            );
        }
    }
    if name == "smollm3" {
        let unrotated = &config.unrotated_layers;
        ensure!(
            *unrotated == every(SMOLLM3_PATTERN, config.layers),
            "llama.cpp skips RoPE on every fourth layer of a smollm3 model, but no_rope_layers skips {unrotated:?}"
        );
    }
    if name == "gemma3" {
        let own = attention.score_scale().powi(-2);
        let scalar = gemma_scalar(
            config.layers,
            attention.width,
            attention.heads,
            attention.head_size(),
        );
        ensure!(
            (own - scalar as f64).abs() < 1e-3,
            "llama.cpp takes this model's query_pre_attn_scalar as {scalar}, but it is {own:.0}"
        );
    }
    Ok(())
}

fn check_windows(architecture: &Architecture, config: &DecoderConfig) -> Result<()> {
    let Some(window) = config.attention.window else {
        return Ok(());
    };
    if architecture.name == "gemma3" {
        let unwindowed = &config.unwindowed_layers;
        ensure!(
            *unwindowed == every(GEMMA_PATTERN, config.layers),
            "in llama.cpp every sixth layer of a gemma3 model has no sliding window, but here those are {unwindowed:?}"
        );
        return Ok(());
    }
    ensure!(
        window >= config.max_length,
        "llama.cpp ignores the sliding window in its architecture {}, so past {window} tokens it would run this one \
         differently; set `rope.max_length` to {window}",
        architecture.name
    );
    Ok(())
}
