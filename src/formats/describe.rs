//! A `config.json` for a decoder that did not come with one.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::{Value, json};

use super::config::ModelFile;
use super::family::{Biases, FAMILIES, Family, Scales, Windows, activation_names};
use super::rope;
use crate::error::{Result, invalid};
use crate::json::Fields;
use crate::model::DecoderConfig;
use crate::nn::BlockConfig;
use crate::rope::RotaryEncodingConfig;

impl ModelFile {
    /// The file of the first family that computes what `decoder` does. Each family's is written,
    /// read back and compared.
    pub(crate) fn describe(
        decoder: &DecoderConfig,
        end_token: Option<u32>,
        start_token: Option<u32>,
    ) -> Result<Self> {
        let attention = &decoder.attention;
        let wanted = Maths::of(decoder);
        let mut candidates = Vec::new();
        for family in &FAMILIES {
            if family.whole_heads && !attention.width.is_multiple_of(attention.heads) {
                continue;
            }
            if let Ok(file) = fields(decoder, family).and_then(Self::parse) {
                candidates.push((Maths::of(&file.decoder).differences(&wanted), file));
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
            let list = Vec::from_iter(differences).join(", ");
            return Err(refuse(format!(
                "the nearest, {}, has {list}",
                file.model_type()
            )));
        }
        file.fields.set("bos_token_id", start_token);
        file.fields.set("eos_token_id", end_token);
        // Some families default to an id that a small vocabulary lacks.
        file.fields.set("pad_token_id", None::<u32>);
        Ok(file)
    }

    /// Whether this file is `decoder`'s, but for what [`ModelFile::updated`] can change.
    pub(crate) fn describes(&self, decoder: &DecoderConfig) -> bool {
        Maths::of(&self.decoder) == Maths::of(decoder)
    }
}

/// What a config computes, in a form that is equal for equal maths.
#[derive(PartialEq, Serialize)]
struct Maths {
    tied: bool,
    embedding_scale: f64,
    logit_scale: f64,
    blocks: Vec<BlockConfig>,
}

/// Notes each setting under the key `name` that is otherwise in `own` than in `wanted`.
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

impl Maths {
    /// The settings that differ from `wanted`'s, in words.
    fn differences(&self, wanted: &Self) -> BTreeSet<String> {
        let mut found = BTreeSet::new();
        compare("", &json!(self), &json!(wanted), &mut found);
        found
    }

    fn of(config: &DecoderConfig) -> Self {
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
            attention.qk_norm_scope = attention
                .qk_norm
                .and(attention.qk_norm_scope.or(Some(Default::default())));
            attention.qk_norm_offset = attention
                .qk_norm
                .and(attention.qk_norm_offset.or(Some(0.0)));
            blocks.push(block);
        }
        Self {
            tied: config.tied,
            embedding_scale: rounded(config.embedding_scale.unwrap_or(1.0)),
            logit_scale: rounded(config.logit_scale.unwrap_or(1.0)),
            blocks,
        }
    }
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
        "rms_norm_eps": decoder.norm_epsilon,
        "initializer_range": decoder.init_std,
        "tie_word_embeddings": decoder.tied,
    }))?;
    fields.set(
        family.activation_key,
        activation_names(family.activation)[0],
    );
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
    write_scales(&mut fields, family, decoder);
    let rope = attention.rope_config();
    if rope.rotary_size() < rope.head_dim {
        fields.set(
            rope::PARTIAL,
            rope.rotary_size() as f64 / rope.head_dim as f64,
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
        Scales::None => {}
        Scales::Gemma => fields.set("query_pre_attn_scalar", scale.powi(-2).round() as u64),
        Scales::Granite => {
            fields.set(
                "embedding_multiplier",
                decoder.embedding_scale.unwrap_or(1.0),
            );
            fields.set("attention_multiplier", scale);
            fields.set("residual_multiplier", decoder.residual_scale.unwrap_or(1.0));
            fields.set("logits_scaling", decoder.logit_scale.unwrap_or(1.0).recip());
        }
    }
}
