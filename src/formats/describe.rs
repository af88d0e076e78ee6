//! A `config.json` for a decoder that did not come with one.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde_json::{Value, json};

use super::config::ConfigFile;
use super::family::{self, Biases, FAMILIES, Family, GRANITE_KEYS, Scales, Windows};
use super::{layers, rope};
use crate::error::{Result, ensure, invalid};
use crate::json::Fields;
use crate::model::DecoderConfig;
use crate::nn::RecurrentMixerConfig;
use crate::rope::RotaryEncodingConfig;

impl ConfigFile {
    /// The file of the first family that computes what `decoder` does. Each family's is written,
    /// read back and compared.
    pub(crate) fn describe(
        decoder: &DecoderConfig,
        end_token: Option<u32>,
        start_token: Option<u32>,
    ) -> Result<Self> {
        ensure!(
            decoder.custom_mixer_layers.is_none(),
            "no family of transformers has a token mixer of your own, so this decoder cannot be saved as a Hugging \
             Face folder; save it as a module, with `save_safetensors` or as a Burn record"
        );
        let attention = &decoder.attention;
        let wanted = maths(decoder);
        let mut candidates = Vec::new();
        for family in &FAMILIES {
            if family.whole_heads && !attention.width.is_multiple_of(attention.heads) {
                continue;
            }
            if let Ok(file) = fields(decoder, family).and_then(Self::parse) {
                let mut differences = BTreeSet::new();
                compare("", &maths(&file.decoder), &wanted, &mut differences);
                candidates.push((differences, file));
            }
        }
        let refuse = |cause: String| {
            invalid!(
                "no family of transformers has this decoder's settings, so it cannot be saved as a Hugging Face folder \
                 ({cause}); change them, or save it as a Burn record"
            )
        };
        let nearest = candidates
            .into_iter()
            .min_by_key(|(differences, _)| differences.len());
        let (differences, mut file) = nearest.ok_or_else(|| refuse("none has its RoPE".into()))?;
        if !differences.is_empty() {
            let (family, list) = (file.model_type(), differences.iter().join(", "));
            return Err(refuse(format!("the nearest, {family}, has {list}")));
        }
        file.fields.set("bos_token_id", start_token);
        file.fields.set("eos_token_id", end_token);
        // Some families default to an id that a small vocabulary lacks.
        file.fields.set("pad_token_id", None::<u32>);
        Ok(file)
    }

    /// Whether this file is `decoder`'s, but for what [`ConfigFile::updated`] can change.
    pub(crate) fn describes(&self, decoder: &DecoderConfig) -> bool {
        decoder.custom_mixer_layers.is_none() && maths(&self.decoder) == maths(decoder)
    }
}

/// Adds to `found` each setting under the key `name` in which `own` differs from `wanted`.
fn compare(name: &str, own: &Value, wanted: &Value, found: &mut BTreeSet<String>) {
    match (own, wanted) {
        (Value::Object(own), Value::Object(_)) => {
            for (key, value) in own {
                compare(key, value, &wanted[key], found);
            }
        }
        (Value::Array(own), Value::Array(wanted)) if own.len() == wanted.len() => {
            for (own, wanted) in own.iter().zip(wanted) {
                compare(name, own, wanted, found);
            }
        }
        _ if own != wanted => {
            found.insert(format!("`{name}` {own} and not {wanted}"));
        }
        _ => {}
    }
}

/// What a config computes, in a form that is equal for equal maths.
fn maths(config: &DecoderConfig) -> Value {
    // Scales are applied in f32, and a file holds the inverse of some.
    let rounded = |scale: f64| f64::from(scale as f32);
    let follow = config.rope_layers();
    let mut blocks = Vec::new();
    for index in 0..config.layers {
        let mut block = config.block(index);
        let attention = &mut block.attention;
        let own = attention.rope_config();
        let mut rope = RotaryEncodingConfig::new(own.head_dim)
            .with_pairing(own.pairing)
            .with_multi_axis(own.multi_axis.clone())
            .with_rotary_dim(Some(own.rotary_size()));
        if !follow.contains(&index) {
            rope.base = own.base;
        }
        attention.rope = attention.rotary.then_some(rope);
        attention.self_extend = None;
        attention.key_heads = Some(attention.key_head_count());
        attention.head_dim = Some(attention.head_size());
        attention.scale = Some(rounded(attention.score_scale()));
        attention.dropout = None;
        attention.memory_width = None;
        let has_qk_norm = attention.qk_norm.is_some();
        attention.qk_norm_scope = has_qk_norm.then(|| attention.qk_norm_scope.unwrap_or_default());
        attention.qk_norm_offset = has_qk_norm.then(|| attention.qk_norm_offset.unwrap_or(0.0));
        attention.output_gate = Some(attention.output_gate == Some(true));
        block.scaled_output = Some(block.scaled_output == Some(true));
        block.fused_feed_forward = Some(block.fused_feed_forward.unwrap_or(block.fused));
        block.recurrent_mixer = block.recurrent_mixer.map(spelled_out);
        blocks.push(block);
    }
    json!({
        "tied": config.tied,
        "embedding_scale": rounded(config.embedding_scale.unwrap_or(1.0)),
        "logit_scale": rounded(config.logit_scale.unwrap_or(1.0)),
        "logit_cap": config.logit_cap,
        // Even where no block has it, it decides the tensors' names.
        "recurrent_mixer": config.recurrent_mixer.clone().map(spelled_out),
        "blocks": blocks,
    })
}

/// The same mixer, with no size left to its default.
fn spelled_out(mut mixer: RecurrentMixerConfig) -> RecurrentMixerConfig {
    if let RecurrentMixerConfig::GatedDeltaNet(net) = &mut mixer {
        let heads = net.heads();
        net.value_heads = Some(heads.value_heads);
        net.value_dim = Some(heads.value_dim);
    }
    mixer
}

/// As much of `decoder` as `family` has keys for.
fn fields(decoder: &DecoderConfig, family: &Family) -> Result<Fields> {
    let attention = &decoder.attention;
    let mut fields = Fields::from_json(json!({
        "architectures": [family.architecture],
        "model_type": family.model_type,
        "vocab_size": decoder.vocab_size,
        "hidden_size": attention.width,
        "intermediate_size": decoder.feed_forward_width,
        "num_hidden_layers": decoder.layers,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.key_head_count(),
        "head_dim": attention.head_size(),
        family.epsilon_key: decoder.norm_epsilon,
        "initializer_range": decoder.init_std,
        "tie_word_embeddings": decoder.tied,
    }))?;
    let activation = family::activation_names(family.activation)[0];
    fields.set(family.activation_key, activation);
    if let Some(dropout) = attention.dropout {
        fields.set("attention_dropout", dropout);
    }
    if attention.output_bias && family.biases != Biases::Never {
        fields.set("attention_bias", true);
    }
    if decoder.feed_forward_bias {
        fields.set("mlp_bias", true);
    }
    write_layers(&mut fields, family, decoder);
    fields
        .0
        .extend(Fields::from_json(layers::describe(family, decoder))?.0);
    write_scales(&mut fields, family, decoder);
    let rope = attention.rope_config();
    if rope.rotary_size() < rope.head_dim {
        fields.set(
            rope::PARTIAL,
            rope::partial_factor(rope.rotary_size(), rope.head_dim),
        );
    }
    rope::write(&mut fields, family, decoder)?;
    Ok(fields)
}

/// Which layers have a window, and which have RoPE.
fn write_layers(fields: &mut Fields, family: &Family, decoder: &DecoderConfig) {
    let layers = Vec::from_iter((0..decoder.layers).map(|index| decoder.block(index).attention));
    let window = decoder.attention.window;
    let types = layers.iter().map(|layer| match layer.window {
        Some(_) => "sliding_attention",
        None => "full_attention",
    });
    match family.windows {
        Windows::Never => {}
        Windows::Everywhere(_) => fields.set("sliding_window", layers[0].window),
        Windows::UpperLayers | Windows::UnrotatedLayers => {
            fields.set("use_sliding_window", window.is_some());
            fields.set("sliding_window", window);
            fields.set("layer_types", Vec::from_iter(types));
        }
        Windows::Pattern => {
            fields.set("sliding_window", window.unwrap_or(decoder.max_length));
            fields.set("layer_types", Vec::from_iter(types));
        }
    }
    if family.unrotated_interval.is_some() {
        let rotates = layers.iter().map(|layer| u8::from(layer.rotary));
        fields.set("no_rope_layers", Vec::from_iter(rotates));
    }
}

fn write_scales(fields: &mut Fields, family: &Family, decoder: &DecoderConfig) {
    let scale = decoder.attention.score_scale();
    match family.scales {
        Scales::None | Scales::Gemma4 | Scales::Ministral => {}
        Scales::Gemma => fields.set("query_pre_attn_scalar", scale.powi(-2).round() as u64),
        Scales::Granite => {
            for (key, scale) in GRANITE_KEYS
                .into_iter()
                .zip(family::granite_scales(decoder))
            {
                fields.set(key, scale);
            }
        }
    }
}
