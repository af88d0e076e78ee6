//! `config.json`, as transformers 4 and 5 write it.

use std::path::Path;

use super::family::{Biases, FAMILIES, Family, Scales, Windows, activation_names};
use super::rope;
use crate::error::Result;
use crate::files;
use crate::json::{Fields, required};
use crate::model::DecoderConfig;
use crate::nn::{Activation, MultiHeadAttentionConfig, NormPlacement, NormScope};
use crate::quant::FloatType;

/// A config as it was read, and what it means. Keys that we do not use are kept and written back.
#[derive(Clone, Debug)]
pub(crate) struct ModelFile {
    pub(crate) fields: Fields,
    pub(crate) decoder: DecoderConfig,
    family: &'static Family,
}

impl ModelFile {
    pub(super) fn read(path: &Path) -> Result<Self> {
        Self::parse(Fields::read(path)?).map_err(|error| error.in_file(path))
    }

    pub(super) fn parse(fields: Fields) -> Result<Self> {
        let model_type = required("model_type", |key| fields.text(key))?;
        let Some(family) = FAMILIES
            .iter()
            .find(|family| family.model_type == model_type)
        else {
            let known = FAMILIES
                .each_ref()
                .map(|family| family.model_type)
                .join(", ");
            return Err(fields.refuse(
                "model_type",
                &format!("this architecture is not supported; these are: {known}"),
            ));
        };
        refuse_other_maths(&fields, family)?;
        let count = |key: &str| required(key, |key| fields.count(key));
        // A null means "the plain value", and only a key that is left out takes the family's
        // default.
        let optional = |key: &str, default| {
            if fields.has(key) {
                fields.count(key)
            } else {
                Ok(default)
            }
        };
        let flag = |key: &str| fields.flag(key).map(|flag| flag.unwrap_or(false));

        let width = count("hidden_size")?;
        let heads = count("num_attention_heads")?;
        let layers = count("num_hidden_layers")?;
        let epsilon = fields.number("rms_norm_eps")?.unwrap_or(family.epsilon);
        let attention_bias =
            !matches!(family.biases, Biases::Never | Biases::Qkv) && flag("attention_bias")?;
        let attention = MultiHeadAttentionConfig::new(width, heads)
            .with_key_heads(optional("num_key_value_heads", family.key_heads)?)
            .with_head_dim(optional("head_dim", family.head_dim)?)
            .with_qkv_bias(attention_bias || family.biases == Biases::Qkv)
            .with_output_bias(attention_bias)
            .with_qk_norm(family.qk_norm.map(|_| epsilon))
            .with_qk_norm_scope(
                family
                    .qk_norm
                    .filter(|&scope| scope != NormScope::default()),
            )
            .with_qk_norm_offset(family.norm_offset);
        let mut decoder = DecoderConfig::new(
            count("vocab_size")?,
            layers,
            count("intermediate_size")?,
            attention,
        )
        .with_max_length(
            fields
                .count("max_position_embeddings")?
                .unwrap_or(family.max_length),
        )
        .with_norm_epsilon(epsilon)
        .with_tied(fields.flag("tie_word_embeddings")?.unwrap_or(family.tied))
        .with_feed_forward_bias(
            family.biases == Biases::AttentionAndFeedForward && flag("mlp_bias")?,
        )
        .with_fused(family.phi)
        .with_activation(Some(family.activation).filter(|&own| own != Activation::default()))
        .with_norm_placement(Some(family.norms).filter(|&own| own != NormPlacement::default()))
        .with_norm_offset(family.norm_offset);
        read_scales(&fields, family, &mut decoder)?;
        // The sizes are checked before anything is computed from them, and the rest after.
        decoder.attention.clone().with_rotary(false).check()?;
        decoder.attention.rope = Some(rope::read(
            &fields,
            family,
            decoder.attention.head_size(),
            decoder.max_length,
        )?);
        decoder.attention.self_extend = rope::read_self_extend(&fields)?;
        decoder.window_rope_base = rope::read_window_base(&fields, family)?;
        decoder.check()?;
        decoder.unrotated_layers = unrotated_layers(&fields, family, layers)?;
        read_windows(&fields, family, &mut decoder)?;
        decoder.check()?;
        Ok(Self {
            fields,
            decoder,
            family,
        })
    }

    pub(crate) fn model_type(&self) -> &'static str {
        self.family.model_type
    }

    /// The file for `decoder`, which may differ from the original in its RoPE and its vocabulary.
    /// Fails if no config can say that.
    pub(crate) fn updated(&self, decoder: &DecoderConfig, float: FloatType) -> Result<Fields> {
        let mut fields = self.fields.clone();
        if decoder.rope_settings() != self.decoder.rope_settings() {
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
        Ok(fields)
    }

    pub(crate) fn write(
        &self,
        decoder: &DecoderConfig,
        float: FloatType,
        folder: &Path,
    ) -> Result<()> {
        files::write_json(
            &folder.join("config.json"),
            &self.updated(decoder, float)?.0,
        )
    }
}

fn refuse_other_maths(fields: &Fields, family: &Family) -> Result<()> {
    if let Some(key) = ["quantization_config", "quantization"]
        .into_iter()
        .find(|key| fields.is_on(key))
    {
        return Err(fields.refuse(
            key,
            "quantized checkpoints are not supported; use the original with --dtype q8",
        ));
    }
    let key = family.activation_key;
    let names = activation_names(family.activation);
    if fields.text(key)?.is_some_and(|name| !names.contains(&name)) {
        return Err(fields.refuse(key, &format!("only {} is supported", names[0])));
    }
    if fields.flag("is_causal")? == Some(false) {
        return Err(fields.refuse("is_causal", "only causal models are supported"));
    }
    let foreign = [
        "rope_interleaved",
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "clip_qkv",
        "per_layer_config",
        "use_bidirectional_attention",
    ];
    match foreign.into_iter().find(|key| fields.is_on(key)) {
        Some(key) => Err(fields.refuse(
            key,
            "this setting changes the model's maths and is not supported",
        )),
        None => Ok(()),
    }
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
        Scales::Granite => {
            decoder.embedding_scale = Some(positive("embedding_multiplier", 1.0)?);
            decoder.attention.scale = Some(positive("attention_multiplier", 1.0)?);
            decoder.residual_scale = Some(positive("residual_multiplier", 1.0)?);
            decoder.logit_scale = Some(positive("logits_scaling", 1.0)?.recip());
        }
    }
    Ok(())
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
        None => Ok((0..layers)
            .filter(|layer| (layer + 1).is_multiple_of(interval))
            .collect()),
    }
}

fn read_windows(fields: &Fields, family: &Family, decoder: &mut DecoderConfig) -> Result<()> {
    let size = |default| {
        if fields.has("sliding_window") {
            fields.count("sliding_window")
        } else {
            Ok(default)
        }
    };
    let enabled = fields.flag("use_sliding_window")? == Some(true);
    let layers = 0..decoder.layers;
    let (window, mut unwindowed): (_, Vec<usize>) = match family.windows {
        Windows::Never => (None, layers.collect()),
        Windows::Everywhere(default) => (size(default)?, Vec::new()),
        Windows::UpperLayers => {
            let first = fields.count("max_window_layers")?.unwrap_or(28);
            (
                size(Some(4096))?.filter(|_| enabled),
                layers.take(first).collect(),
            )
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
            (
                window,
                layers
                    .filter(|layer| (layer + 1).is_multiple_of(pattern))
                    .collect(),
            )
        }
        Windows::UnrotatedLayers => (
            size(None)?,
            layers
                .filter(|layer| !enabled || !decoder.unrotated_layers.contains(layer))
                .collect(),
        ),
    };
    if let Some(types) = fields.texts("layer_types")? {
        let known = |kind: &&str| {
            *kind == "full_attention" || (*kind == "sliding_attention" && window.is_some())
        };
        if types.len() != decoder.layers || !types.iter().all(known) {
            let reason = "expected, for each layer, full_attention or (with a sliding window set) sliding_attention";
            return Err(fields.refuse("layer_types", reason));
        }
        unwindowed = (0..types.len())
            .filter(|&layer| types[layer] == "full_attention")
            .collect();
    }
    if window.is_some() && unwindowed.len() < decoder.layers {
        decoder.attention.window = window;
        decoder.unwindowed_layers = unwindowed;
    }
    Ok(())
}
