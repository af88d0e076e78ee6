//! `config.json`, as transformers 4 and 5 write it.

use std::path::Path;

use serde_json::json;

use super::family::{Biases, FAMILIES, Family, Windows};
use super::rope;
use crate::error::{Result, ensure};
use crate::files;
use crate::json::{Fields, required};
use crate::model::{DecoderConfig, MultiHeadAttentionConfig};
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

    fn parse(fields: Fields) -> Result<Self> {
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
        refuse_other_maths(&fields)?;
        let count = |key: &str| required(key, |key| fields.count(key));
        // A null means "the plain value", and only a key that is left out takes the family's default.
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
            .with_qk_norm(family.qk_norm.then_some(epsilon));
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
        .with_fused(family.phi);
        // The sizes are checked before anything is computed from them, and the rest after.
        decoder.attention.clone().with_rotary(false).check()?;
        decoder.attention.rope = Some(rope::read(
            &fields,
            family,
            decoder.attention.head_size(),
            decoder.max_length,
        )?);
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

    /// The file for a model trained from scratch, which is a plain LLaMA.
    pub(crate) fn llama(
        decoder: &DecoderConfig,
        end_token: Option<u32>,
        start_token: Option<u32>,
    ) -> Result<Self> {
        let attention = &decoder.attention;
        let width = attention.width;
        let heads = attention.heads;
        ensure!(
            width.is_multiple_of(heads),
            "transformers needs the width ({width}) to divide into the heads ({heads})"
        );
        let mut fields = Fields::from_json(json!({
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": decoder.vocab_size,
            "hidden_size": width,
            "intermediate_size": decoder.feed_forward_width,
            "num_hidden_layers": decoder.layers,
            "num_attention_heads": heads,
            "num_key_value_heads": attention.key_head_count(),
            "head_dim": attention.head_size(),
            "hidden_act": "silu",
            "rms_norm_eps": decoder.norm_epsilon,
            "initializer_range": decoder.init_std,
            "tie_word_embeddings": decoder.tied,
            "bos_token_id": start_token,
            "eos_token_id": end_token,
        }))?;
        rope::write(&mut fields, &FAMILIES[0], decoder)?;
        Self::parse(fields)
    }

    pub(crate) fn model_type(&self) -> &'static str {
        self.family.model_type
    }

    /// The file for `decoder`, which may differ from the original in its RoPE. Fails if no config can say that.
    pub(crate) fn updated(&self, decoder: &DecoderConfig, float: FloatType) -> Result<Fields> {
        let mut fields = self.fields.clone();
        let rope_of = |config: &DecoderConfig| (config.attention.rope_config(), config.max_length);
        if rope_of(decoder) != rope_of(&self.decoder) {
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

fn refuse_other_maths(fields: &Fields) -> Result<()> {
    if let Some(key) = ["quantization_config", "quantization"]
        .into_iter()
        .find(|key| fields.is_on(key))
    {
        return Err(fields.refuse(
            key,
            "quantized checkpoints are not supported; use the original with --dtype q8",
        ));
    }
    if !matches!(fields.text("hidden_act")?, None | Some("silu" | "swish")) {
        return Err(fields.refuse("hidden_act", "only silu is supported"));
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
    ];
    match foreign.into_iter().find(|key| fields.is_on(key)) {
        Some(key) => Err(fields.refuse(
            key,
            "this setting changes the model's maths and is not supported",
        )),
        None => Ok(()),
    }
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
