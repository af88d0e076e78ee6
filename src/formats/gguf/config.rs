//! A file as a model: its keys as transformers' config and back, and its tensors under their names.

use std::iter::zip;

use serde_json::{Value, json};

#[cfg(feature = "text")]
use super::architecture;
use super::architecture::{Architecture, EMBEDDING, HEAD};
use super::layers::{self, LOGIT_CAP, Settings};
use super::read::GgufFile;
#[cfg(feature = "text")]
use super::write::Metadata;
use super::{ollama, rope};
#[cfg(feature = "text")]
use crate::error::Setting;
use crate::error::{Result, ensure, excerpt, invalid};
#[cfg(feature = "text")]
use crate::formats::config::every;
use crate::formats::config::{ConfigFile, EXPERTS, OTHER_MATHS};
#[cfg(feature = "text")]
use crate::formats::family::granite_scales;
use crate::formats::family::{Family, GRANITE_KEYS};
use crate::formats::names;
use crate::formats::tensors::{TensorFiles, lines};
use crate::json::{Fields, required};
#[cfg(feature = "text")]
use crate::model::DecoderConfig;
#[cfg(feature = "text")]
use crate::model::Slot;
#[cfg(feature = "text")]
use crate::nn::Kind;

/// Settings that are the same on both sides, by GGUF's name and transformers'.
const SIZES: [(&str, &str); 5] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("block_count", "num_hidden_layers"),
    (FEED_FORWARD, "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
];
/// GGUF's names for the [`GRANITE_KEYS`].
const GRANITE_SCALES: [&str; 4] = [
    "embedding_scale",
    "attention.scale",
    "residual_scale",
    "logit_scale",
];
/// Keys that ask for maths that we do not have.
const FOREIGN: [&str; 2] = ["attn_logit_softcapping", "attention.clamp_kqv"];
pub(super) const FEED_FORWARD: &str = "feed_forward_length";
pub(super) const KEY_HEADS: &str = "attention.head_count_kv";
const HEAD_DIM: &str = "attention.key_length";
const EPSILON: &str = "attention.layer_norm_rms_epsilon";
pub(super) const WINDOW_PATTERN: &str = "attention.sliding_window_pattern";
pub(super) const WINDOW: &str = "attention.sliding_window";
pub(super) const WINDOW_BASE: &str = "rope.freq_base_swa";
/// In Gemma 3, every so many layers, one has no window.
const GEMMA_PATTERN: usize = 6;
/// In SmolLM3, every so many layers, one has no RoPE.
#[cfg(feature = "text")]
const SMOLLM3_PATTERN: usize = 4;

/// Every missing, misshapen or unknown tensor is reported in one error.
pub(in crate::formats) fn open_model(gguf: &GgufFile) -> Result<(ConfigFile, TensorFiles)> {
    let architecture = Architecture::of_file(&gguf.metadata)?;
    let mut found = gguf.tensors()?;
    found.0.retain(|name, _| !ollama::is_for_images(name));
    let file = read(architecture, &gguf.metadata, &mut found)?;
    let specs = file.decoder.specs();
    layers::normalize_tensors(architecture, &file.decoder, &mut found)?;
    let needed = Vec::from_iter(specs.iter().map(|spec| architecture.listed(spec)));
    let mut faults = found.faults(&needed);
    // llama.cpp refuses a tensor that it does not use, so each of these would change the result.
    for name in found.others(&needed) {
        faults.push(format!("{:?} is not supported", excerpt(name)));
    }
    ensure!(
        faults.is_empty(),
        "its tensors do not match its settings:{}",
        lines(&faults)
    );
    let mut tensors = TensorFiles::default();
    for (spec, (name, _)) in specs.iter().zip(&needed) {
        let mut tensor = found.0[name].clone();
        tensor.change = architecture.change(&file.decoder, spec);
        let name = names::tensor_name(&file.decoder, spec);
        tensors.0.insert(name, tensor);
    }
    Ok((file, tensors))
}

/// The config that transformers would have for this file. It takes the tensors that are settings.
fn read(
    architecture: &Architecture,
    metadata: &Fields,
    tensors: &mut TensorFiles,
) -> Result<ConfigFile> {
    refuse_other_maths(architecture, metadata)?;
    let key = |setting: &str| architecture.key(setting);
    let count = |setting: &str| required(&key(setting), |key| in_every_layer(metadata, key));
    let Some(&[vocab_size, _]) = tensors.0.get(EMBEDDING).map(|tensor| &tensor.shape[..]) else {
        return Err(invalid!(
            "there is no matrix {EMBEDDING}, so this is not a whole model"
        ));
    };
    let model_type = architecture.model_types[0];
    let family = Family::named(model_type).expect("each architecture has one");
    let heads = count("attention.head_count")?;
    let head_dim = match metadata.count(&key(HEAD_DIM))? {
        Some(head_dim) => head_dim,
        None => count("embedding_length")? / heads.max(1),
    };
    let mut fields = Fields::from_json(json!({
        "architectures": [family.architecture],
        "model_type": model_type,
        "vocab_size": vocab_size,
        "head_dim": head_dim,
        family.epsilon_key: required(&key(EPSILON), |key| metadata.number(key))?,
        "tie_word_embeddings": !tensors.0.contains_key(HEAD),
        "attention_bias": tensors.0.contains_key("blk.0.attn_output.bias"),
        "mlp_bias": tensors.0.contains_key("blk.0.ffn_up.bias"),
        "bos_token_id": metadata.count("tokenizer.ggml.bos_token_id")?,
        "eos_token_id": metadata.count("tokenizer.ggml.eos_token_id")?,
        "pad_token_id": null,
    }))?;
    let settings = Settings {
        architecture,
        metadata,
    };
    fields.0.extend(settings.own_keys(head_dim)?.0);
    for (setting, name) in SIZES {
        if !fields.has(name) {
            fields.set(name, count(setting)?);
        }
    }
    if !fields.has("num_key_value_heads") {
        let key_heads = in_every_layer(metadata, &key(KEY_HEADS))?;
        fields.set("num_key_value_heads", key_heads.unwrap_or(heads));
    }
    let window = metadata.count(&key(WINDOW))?.filter(|&window| window > 0);
    match architecture.name {
        "gemma3" => {
            let (layers, width) = (count("block_count")?, count("embedding_length")?);
            let scalar = gemma_scalar(layers, width, heads, head_dim);
            fields.set("query_pre_attn_scalar", scalar);
            read_gemma_windows(architecture, metadata, window, &mut fields)?;
        }
        "granite" => {
            fields.set("attention_multiplier", (head_dim as f64).sqrt().recip());
            for (setting, name) in zip(GRANITE_SCALES, GRANITE_KEYS) {
                let scale = metadata.number(&key(setting))?;
                if let Some(scale) = scale.filter(|&scale| scale != 0.0) {
                    fields.set(name, scale);
                }
            }
        }
        "gemma4" => fields.set("vocab_size_per_layer_input", vocab_size),
        "phi3" => fields.set("sliding_window", window),
        "olmo2" if window.is_some() => {
            return Err(metadata.refuse(&key(WINDOW), "OLMo 3 is not supported"));
        }
        _ => {}
    }
    rope::read(architecture, metadata, tensors, head_dim, &mut fields)?;
    ConfigFile::parse(fields).map_err(|error| invalid!("in its settings: {error}"))
}

/// A size, which a file may also list layer by layer.
fn in_every_layer(metadata: &Fields, key: &str) -> Result<Option<usize>> {
    let Some(Value::Array(sizes)) = metadata.get(key) else {
        return metadata.count(key);
    };
    match sizes.first().and_then(Value::as_u64) {
        Some(first) if sizes.iter().all(|size| *size == first) => Ok(Some(first as usize)),
        _ => Err(metadata.refuse(key, "it must be the same number in every layer")),
    }
}

fn refuse_other_maths(architecture: &Architecture, metadata: &Fields) -> Result<()> {
    if metadata.count("split.count")? > Some(1) {
        let reason = "join the parts with `llama-gguf-split --merge`";
        return Err(metadata.refuse("split.count", reason));
    }
    if metadata.text("general.type")? == Some("adapter") {
        let reason = "GGUF adapters are not supported; use the PEFT adapter that it was made from";
        return Err(metadata.refuse("general.type", reason));
    }
    metadata.ensure_off(
        &FOREIGN.map(|setting| architecture.key(setting)),
        OTHER_MATHS,
    )?;
    metadata.ensure_off(&[architecture.key("expert_count")], EXPERTS)?;
    if architecture.name != "gemma4" {
        metadata.ensure_off(&[architecture.key(LOGIT_CAP)], OTHER_MATHS)?;
    }
    let mut switches = vec![architecture.key("attention.causal")];
    if architecture.name == "granite" {
        // Granite's files switch RoPE off with this key.
        switches.push(architecture.key("rope.scaling.finetuned"));
    }
    for key in switches {
        if metadata.flag(&key)? == Some(false) {
            return Err(metadata.refuse(&key, OTHER_MATHS));
        }
    }
    Ok(())
}

fn read_gemma_windows(
    architecture: &Architecture,
    metadata: &Fields,
    window: Option<usize>,
    fields: &mut Fields,
) -> Result<()> {
    let base = metadata.number(&architecture.key(WINDOW_BASE))?;
    fields.set("rope_local_base_freq", base.unwrap_or(1e4));
    let Some(window) = window else {
        fields.set("sliding_window_pattern", 1);
        return Ok(());
    };
    fields.set("sliding_window", window);
    let key = architecture.key(WINDOW_PATTERN);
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
#[cfg(feature = "text")]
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
        (FEED_FORWARD, config.feed_forward_width),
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
            for (setting, scale) in zip(GRANITE_SCALES, granite_scales(config)) {
                metadata.number(key(setting), scale);
            }
        }
        // Older releases of llama.cpp need the key. 0 is no window.
        "phi3" => metadata.count(key(WINDOW), 0),
        _ => {}
    }
    layers::describe(architecture, config, &mut metadata)?;
    Ok(metadata)
}

#[cfg(feature = "text")]
fn check_layers(architecture: &Architecture, config: &DecoderConfig) -> Result<()> {
    let name = architecture.name;
    let attention = &config.attention;
    let (width, heads, head_dim) = (attention.width, attention.heads, attention.head_size());
    let heads_width = heads * head_dim;
    ensure!(
        !architecture.heads_fill_width || heads_width == width,
        "in llama.cpp the heads of the architecture {name} fill its width, but here they have {heads_width} of {width}"
    );
    for spec in config.specs() {
        if let (Slot::Block(_, part), Kind::Bias) = (spec.place, spec.kind) {
            ensure!(
                architecture.biases.contains(&part),
                "llama.cpp does not read the bias {} in the architecture {name}",
                architecture.listed(&spec).0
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
    ensure!(
        name != "granite" || config.unrotated_layers.is_empty(),
        "a Granite model without RoPE cannot be exported"
    );
    if name == "gemma3" {
        let own = attention.score_scale().powi(-2);
        let scalar = gemma_scalar(config.layers, width, heads, head_dim);
        ensure!(
            (own - scalar as f64).abs() < 1e-3,
            "llama.cpp takes this model's query_pre_attn_scalar as {scalar}, but it is {own:.0}"
        );
    }
    Ok(())
}

#[cfg(feature = "text")]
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
        window >= config.max_length || architecture.name == "gemma4",
        "llama.cpp ignores the sliding window in its architecture {}, so past {window} tokens it would run this one \
         differently; set {} to {window}";
        architecture.name, Setting::MaxLength
    );
    Ok(())
}
