//! `config.json`, as transformers 4 and 5 write it.

use itertools::Itertools;

use super::family::{
    Biases, FAMILIES, Family, GRANITE_KEYS, Layers, Scales, Windows, activation_names,
};
use super::wrapper::{TEXT_CONFIG, WRAPPERS, Wrapper};
use super::{layers, rope};
use crate::error::{Result, Setting, diagnostic, invalid};
use crate::json::{Fields, required};
use crate::model::DecoderConfig;
use crate::nn::{Activation, MultiHeadAttentionConfig, NormPlacement, NormScope};
#[cfg(feature = "text")]
use crate::quant::FloatType;

pub(crate) const NAME: &str = "config.json";
pub(super) const OTHER_MATHS: &str = "this setting changes the model's maths and is not supported";
pub(super) const EXPERTS: &str = "mixtures of experts are not supported; use a dense model";
pub(super) const MAMBA: &str =
    "Mamba layers are not supported; of Granite 4.0, use a model without \"-h-\" in its name";

/// A config as it was read, and what it means. Keys that we do not use are kept and written back.
#[derive(Clone, Debug)]
#[cfg_attr(not(feature = "text"), expect(dead_code, reason = "for saving"))]
pub(crate) struct ConfigFile {
    /// The text model's keys.
    pub(crate) fields: Fields,
    pub(crate) decoder: DecoderConfig,
    family: &'static Family,
    pub(super) wrapper: Option<Wrapper>,
}

impl ConfigFile {
    pub(super) fn parse(fields: Fields) -> Result<Self> {
        refuse_other_kinds(&fields)?;
        let (text, wrapper) = Wrapper::split(fields)?;
        if wrapper.is_none() {
            return Self::parse_text_model(text);
        }
        let file = refuse_other_kinds(&text).and_then(|()| Self::parse_text_model(text));
        let file = file.map_err(|error| invalid!("in {TEXT_CONFIG:?}: {}"; error.diagnostic()))?;
        Ok(Self { wrapper, ..file })
    }

    fn parse_text_model(given: Fields) -> Result<Self> {
        let model_type = required("model_type", |key| given.text(key))?;
        let Some(family) = Family::named(model_type) else {
            let families = FAMILIES.iter().map(|own| own.model_type);
            let known = families.chain(WRAPPERS.map(|own| own.0)).join(", ");
            let reason = format!("this architecture is not supported; these are: {known}");
            return Err(given.refuse("model_type", reason));
        };
        let fields = family.with_defaults(&given);
        refuse_other_maths(&fields, family)?;
        let count = |key: &str| required(key, |key| fields.count(key));
        let optional = |key: &str, default| count_or(&fields, key, default);
        let flag = |key: &str| fields.flag(key).map(|flag| flag.unwrap_or(false));

        let width = count("hidden_size")?;
        let heads = count("num_attention_heads")?;
        let layers = count("num_hidden_layers")?;
        let epsilon = fields.number(family.epsilon_key)?.unwrap_or(family.epsilon);
        let attention_bias =
            !matches!(family.biases, Biases::Never | Biases::Qkv) && flag("attention_bias")?;
        let qk_norm_scope = family.qk_norm.filter(|&own| own != NormScope::default());
        let attention = MultiHeadAttentionConfig::new(width, heads)
            .with_key_heads(optional("num_key_value_heads", family.key_heads)?)
            .with_head_dim(optional("head_dim", family.head_dim)?)
            .with_qkv_bias(attention_bias || family.biases == Biases::Qkv)
            .with_output_bias(attention_bias)
            .with_qk_norm(family.qk_norm.map(|_| epsilon))
            .with_qk_norm_scope(qk_norm_scope)
            .with_qk_norm_offset(family.norm_offset);
        let vocab_size = count("vocab_size")?;
        let feed_forward_width = count("intermediate_size")?;
        let max_length = fields.count("max_position_embeddings")?;
        let mlp_bias = family.biases == Biases::AttentionAndFeedForward && flag("mlp_bias")?;
        let mut decoder = DecoderConfig::new(vocab_size, layers, feed_forward_width, attention)
            .with_max_length(max_length.unwrap_or(family.max_length))
            .with_norm_epsilon(epsilon)
            .with_tied(fields.flag("tie_word_embeddings")?.unwrap_or(family.tied))
            .with_feed_forward_bias(mlp_bias)
            .with_fused(family.phi)
            .with_activation(Some(family.activation).filter(|&own| own != Activation::default()))
            .with_norm_placement(Some(family.norms).filter(|&own| own != NormPlacement::default()))
            .with_norm_offset(family.norm_offset);
        read_scales(&fields, family, &mut decoder)?;
        // The sizes are checked before anything is computed from them, and the rest after.
        decoder.attention.clone().with_rotary(false).check()?;
        decoder.attention.rope = Some(rope::read(&fields, family, &decoder)?);
        decoder.attention.self_extend = rope::read_self_extend(&fields)?;
        decoder.window_rope_base = rope::read_window_base(&fields, family)?;
        decoder.check()?;
        decoder.unrotated_layers = unrotated_layers(&fields, family, layers)?;
        read_windows(&fields, family, &mut decoder)?;
        layers::read(&fields, family, &mut decoder)?;
        decoder.check()?;
        Ok(Self {
            fields: given,
            decoder,
            family,
            wrapper: None,
        })
    }

    #[cfg(feature = "text")]
    pub(crate) fn model_type(&self) -> &'static str {
        self.family.model_type
    }

    /// The file for `decoder`, which may differ from the original in its RoPE and its vocabulary.
    /// Fails if no config can say that.
    #[cfg(feature = "text")]
    pub(crate) fn updated(&self, decoder: &DecoderConfig, float: FloatType) -> Result<Fields> {
        let mut fields = self.fields.clone();
        let is_misspelt = self.family.rope_parameters && fields.has("rope_scaling");
        if is_misspelt || decoder.rope_settings() != self.decoder.rope_settings() {
            rope::write(&mut fields, self.family, decoder)?;
        }
        let dtype = match float {
            FloatType::F32 => "float32",
            FloatType::Bf16 => "bfloat16",
            FloatType::F16 => "float16",
        };
        fields.set("dtype", dtype);
        fields.set("torch_dtype", dtype);
        fields.set("tie_word_embeddings", decoder.tied);
        fields.set("vocab_size", decoder.vocab_size);
        if decoder.layer_embedding_size.is_some() {
            fields.set("vocab_size_per_layer_input", decoder.vocab_size);
        }
        if fields.has("tie_embedding") {
            fields.set("tie_embedding", decoder.tied);
        }
        let [held, spelt] = layers::CONV_SIZE;
        if let Some(size) = fields.0.shift_remove(held) {
            fields.set(spelt, size);
        }
        Ok(match &self.wrapper {
            Some(wrapper) => wrapper.around(fields),
            None => fields,
        })
    }
}

/// Only a key that is left out takes the family's `default`. A null means the plain value.
fn count_or(fields: &Fields, key: &str, default: Option<usize>) -> Result<Option<usize>> {
    Ok(fields.count(key)?.or(default.filter(|_| !fields.has(key))))
}

/// Refuses the kinds of model that no family has, whatever their `model_type`.
fn refuse_other_kinds(fields: &Fields) -> Result<()> {
    let method = fields
        .get("quantization_config")
        .map(|own| &own["quant_method"]);
    let reason = match method.and_then(|own| own.as_str()) {
        Some("fp8") => {
            diagnostic!("FP8 checkpoints are not supported; use the BF16 release with {} q8"; Setting::WeightType)
        }
        _ => {
            diagnostic!("quantized checkpoints are not supported; use the original with {} q8"; Setting::WeightType)
        }
    };
    fields.ensure_off(&["quantization_config", "quantization"], reason)?;
    let model_type = fields.text("model_type")?.unwrap_or_default();
    if model_type.contains("mamba") {
        return Err(fields.refuse("model_type", MAMBA));
    }
    if fields
        .texts(layers::TYPES)?
        .is_some_and(|types| types.contains(&"mamba"))
    {
        return Err(fields.refuse(layers::TYPES, MAMBA));
    }
    if model_type.contains("_moe") {
        return Err(fields.refuse("model_type", EXPERTS));
    }
    fields.ensure_off(
        &["num_local_experts", "n_routed_experts", "enable_moe_block"],
        EXPERTS,
    )
}

fn refuse_other_maths(fields: &Fields, family: &Family) -> Result<()> {
    // A family's default may ask for experts too.
    fields.ensure_off(&["num_local_experts"], EXPERTS)?;
    let key = family.activation_key;
    let names = activation_names(family.activation);
    if fields.text(key)?.is_some_and(|name| !names.contains(&name)) {
        return Err(fields.refuse(key, format!("only {} is supported", names[0])));
    }
    if fields.flag("is_causal")? == Some(false) {
        return Err(fields.refuse("is_causal", "only causal models are supported"));
    }
    let mut foreign = vec!["rope_interleaved", "attn_logit_softcapping", "clip_qkv"];
    if family.layers != Layers::Gemma4 {
        foreign.extend(["final_logit_softcapping", "per_layer_config"]);
    }
    // Under "vision", only the tokens of an image see later ones.
    let bidirectional = "use_bidirectional_attention";
    if fields.get(bidirectional).is_some_and(|own| own != "vision") {
        foreign.push(bidirectional);
    }
    fields.ensure_off(&foreign, OTHER_MATHS)
}

fn read_scales(fields: &Fields, family: &Family, decoder: &mut DecoderConfig) -> Result<()> {
    let positive = |key: &str, default: f64| match fields.number(key)?.unwrap_or(default) {
        value if value > 0.0 => Ok(value),
        _ => Err(fields.refuse(key, "expected a number above 0")),
    };
    match family.scales {
        Scales::None => {}
        Scales::Gemma => {
            decoder.embedding_scale = Some((decoder.attention.width as f64).sqrt());
            decoder.attention.scale =
                Some(positive("query_pre_attn_scalar", 256.0)?.sqrt().recip());
        }
        Scales::Gemma4 => {
            decoder.embedding_scale = Some((decoder.attention.width as f64).sqrt());
            decoder.attention.scale = Some(1.0);
        }
        Scales::Ministral => decoder.attention.query_scaling = rope::read_query_scaling(fields)?,
        Scales::Granite => {
            let [embedding, attention, residual, logits] = GRANITE_KEYS;
            decoder.embedding_scale = Some(positive(embedding, 1.0)?);
            decoder.attention.scale = Some(positive(attention, 1.0)?);
            decoder.residual_scale = Some(positive(residual, 1.0)?);
            decoder.logit_scale = Some(positive(logits, 1.0)?.recip());
        }
    }
    Ok(())
}

/// The layers, counted from 0, that end each run of `interval`.
pub(super) fn every(interval: usize, layers: usize) -> Vec<usize> {
    let ends_a_run = |layer: &usize| (layer + 1).is_multiple_of(interval);
    (0..layers).filter(ends_a_run).collect()
}

fn unrotated_layers(fields: &Fields, family: &Family, layers: usize) -> Result<Vec<usize>> {
    let Some(default) = family.unrotated_interval else {
        return Ok(Vec::new());
    };
    let interval = fields.count("no_rope_layer_interval")?.unwrap_or(default);
    match fields.numbers("no_rope_layers")? {
        Some(list) if list.len() < layers => {
            Err(fields.refuse("no_rope_layers", "expected an entry for each layer"))
        }
        // Despite the key's name, 1 means that the layer rotates.
        Some(list) => Ok((0..layers).filter(|&layer| list[layer] == 0.0).collect()),
        None => Ok(every(interval, layers)),
    }
}

fn read_windows(fields: &Fields, family: &Family, decoder: &mut DecoderConfig) -> Result<()> {
    let size = |default| count_or(fields, "sliding_window", default);
    let enabled = fields.flag("use_sliding_window")? == Some(true);
    let layers = 0..decoder.layers;
    let (window, mut unwindowed): (_, Vec<usize>) = match family.windows {
        Windows::Never => (None, layers.collect()),
        Windows::Everywhere(default) => (size(default)?, Vec::new()),
        Windows::UpperLayers => {
            let first = fields.count("max_window_layers")?.unwrap_or(28);
            let window = size(Some(4096))?.filter(|_| enabled);
            (window, layers.take(first).collect())
        }
        Windows::Pattern => {
            let pattern = fields.count("sliding_window_pattern")?.unwrap_or(6);
            if pattern == 0 {
                return Err(fields.refuse("sliding_window_pattern", "expected 1 or more"));
            }
            let window = size(Some(4096))?;
            if window.is_none() {
                return Err(fields.refuse("sliding_window", "this family needs a window"));
            }
            (window, every(pattern, decoder.layers))
        }
        Windows::UnrotatedLayers => {
            let rotates = |layer: &usize| !decoder.unrotated_layers.contains(layer);
            let unwindowed = layers.filter(|layer| !enabled || rotates(layer));
            (size(None)?, unwindowed.collect())
        }
    };
    let lists_windows = matches!(family.layers, Layers::Attention | Layers::Gemma4);
    if let Some(types) = fields.texts("layer_types")?.filter(|_| lists_windows) {
        let known = |kind: &&str| {
            *kind == "full_attention" || (*kind == "sliding_attention" && window.is_some())
        };
        if types.len() != decoder.layers || !types.iter().all(known) {
            let reason = "expected, for each layer, full_attention or (with a sliding window set) sliding_attention";
            return Err(fields.refuse("layer_types", reason));
        }
        let full = types.iter().positions(|kind| *kind == "full_attention");
        unwindowed = full.collect();
    }
    if window.is_some() && unwindowed.len() < decoder.layers {
        decoder.attention.window = window;
        decoder.unwindowed_layers = unwindowed;
    }
    Ok(())
}
