//! The keys of `config.json` for the families whose blocks are not all alike: which kind each block
//! is, and the sizes of each kind.

use itertools::Itertools;
use serde_json::Value;
#[cfg(feature = "text")]
use serde_json::json;

use super::config::{MAMBA, every};
use super::family::{Family, Layers};
use crate::error::Result;
use crate::json::{Fields, required};
use crate::model::DecoderConfig;
use crate::nn::{GatedDeltaNetConfig, RecurrentMixerConfig, ShortConvConfig};

pub(super) const TYPES: &str = "layer_types";
pub(super) const FULL: &str = "full_attention";
pub(super) const CONV: &str = "conv";
pub(super) const LINEAR: &str = "linear_attention";
/// LFM2's kernel size, as [`Fields`] holds it and as transformers spells it.
pub(super) const CONV_SIZE: [&str; 2] = ["conv_l_cache", "conv_L_cache"];

/// Reads the rest of `decoder`, whose windows are known.
pub(super) fn read(fields: &Fields, family: &Family, decoder: &mut DecoderConfig) -> Result<()> {
    match family.layers {
        Layers::Attention => Ok(()),
        Layers::Granite4 => read_granite4(fields, decoder),
        Layers::Lfm2 => read_lfm2(fields, decoder),
        Layers::Qwen35 => read_qwen35(fields, decoder),
        Layers::Gemma4 => read_gemma4(fields, decoder),
    }
}

fn count(fields: &Fields, key: &str) -> Result<usize> {
    required(key, |key| fields.count(key))
}

/// The layers that `layer_types` lists as `kind`, if it is there. All others must be attention.
fn layers_of_type(fields: &Fields, kind: &str, layers: usize) -> Result<Option<Vec<usize>>> {
    let Some(types) = fields.texts(TYPES)? else {
        return Ok(None);
    };
    let is_known = |own: &&str| [FULL, "attention", kind].contains(own);
    if types.len() != layers || !types.iter().all(is_known) {
        return Err(fields.refuse(TYPES, format!("expected, for each layer, {FULL} or {kind}")));
    }
    Ok(Some(types.iter().positions(|own| *own == kind).collect()))
}

fn all_but(attention: &[usize], layers: usize) -> Vec<usize> {
    Vec::from_iter((0..layers).filter(|layer| !attention.contains(layer)))
}

fn read_granite4(fields: &Fields, decoder: &mut DecoderConfig) -> Result<()> {
    // transformers 5 lists a Mamba layer as linear attention. Without the list, every layer is one.
    if layers_of_type(fields, LINEAR, decoder.layers)?.is_none_or(|own| !own.is_empty()) {
        return Err(fields.refuse(TYPES, MAMBA));
    }
    decoder.feed_forward_width = count(fields, "shared_intermediate_size")?;
    decoder.fused_feed_forward = Some(true);
    if fields.text("position_embedding_type")? != Some("rope") {
        decoder.unrotated_layers = (0..decoder.layers).collect();
    }
    Ok(())
}

fn read_lfm2(fields: &Fields, decoder: &mut DecoderConfig) -> Result<()> {
    let layers = decoder.layers;
    let mut convolutions = layers_of_type(fields, CONV, layers)?;
    if convolutions.is_none() && fields.get("full_attn_idxs").is_some() {
        let ids = fields.ids("full_attn_idxs")?;
        let attention = Vec::from_iter(ids.into_iter().map(|at| at as usize));
        if attention.iter().any(|&layer| layer >= layers) {
            return Err(fields.refuse("full_attn_idxs", format!("the model has {layers} layers")));
        }
        convolutions = Some(all_but(&attention, layers));
    }
    let conv = ShortConvConfig::new(decoder.attention.width)
        .with_kernel_size(count(fields, CONV_SIZE[0])?)
        .with_bias(fields.flag("conv_bias")?.unwrap_or(false));
    decoder.recurrent_mixer = Some(RecurrentMixerConfig::ShortConv(conv));
    decoder.recurrent_layers = Some(convolutions.unwrap_or_default());
    decoder.tied = fields.flag("tie_embedding")?.unwrap_or(decoder.tied);

    let mut width = fields
        .count("block_ff_dim")?
        .unwrap_or(decoder.feed_forward_width);
    if fields.is_on("block_auto_adjust_ff_dim") {
        width = 2 * width / 3;
        if let Some(multiplier) = fields.number("block_ffn_dim_multiplier")? {
            let step = count(fields, "block_multiple_of")?;
            if step == 0 {
                return Err(fields.refuse("block_multiple_of", "expected 1 or more"));
            }
            let rounded = ((multiplier * width as f64) as usize).checked_next_multiple_of(step);
            width = rounded
                .ok_or_else(|| fields.refuse("block_ffn_dim_multiplier", "it is too large"))?;
        }
    }
    decoder.feed_forward_width = width;
    Ok(())
}

fn read_qwen35(fields: &Fields, decoder: &mut DecoderConfig) -> Result<()> {
    let layers = decoder.layers;
    let attention = every(count(fields, "full_attention_interval")?, layers);
    let listed = layers_of_type(fields, LINEAR, layers)?;
    let delta_net = GatedDeltaNetConfig::new(
        decoder.attention.width,
        count(fields, "linear_num_key_heads")?,
        count(fields, "linear_key_head_dim")?,
    );
    let delta_net = delta_net
        .with_value_heads(Some(count(fields, "linear_num_value_heads")?))
        .with_value_dim(Some(count(fields, "linear_value_head_dim")?))
        .with_kernel_size(count(fields, "linear_conv_kernel_dim")?)
        .with_norm_epsilon(decoder.norm_epsilon);
    decoder.recurrent_mixer = Some(RecurrentMixerConfig::GatedDeltaNet(delta_net));
    decoder.recurrent_layers = Some(listed.unwrap_or_else(|| all_but(&attention, layers)));
    decoder.attention.output_gate = Some(true);
    Ok(())
}

fn read_gemma4(fields: &Fields, decoder: &mut DecoderConfig) -> Result<()> {
    fields.ensure_off(
        &["attention_k_eq_v"],
        "this is not supported; of Gemma 4, use E2B or E4B",
    )?;
    // Whatever the list says, transformers gives the last layer no window.
    if decoder.has_window(decoder.layers - 1) {
        decoder.unwindowed_layers.push(decoder.layers - 1);
    }
    let window_head_dim = decoder.attention.head_size();
    let head_dim = global_head_dim(fields, decoder)?;
    decoder.window_head_dim = Some(window_head_dim);
    decoder.attention.head_dim = Some(head_dim);
    if let Some(rope) = &mut decoder.attention.rope {
        rope.head_dim = head_dim;
    }
    decoder.attention.value_norm = Some(decoder.norm_epsilon);
    decoder.scaled_outputs = Some(true);
    decoder.logit_cap = fields.number("final_logit_softcapping")?;
    decoder.kv_shared_layers = fields.count("num_kv_shared_layers")?;
    if fields.is_on("use_double_wide_mlp") {
        decoder.kv_shared_feed_forward_width = Some(2 * decoder.feed_forward_width);
    }
    let size = fields.count("hidden_size_per_layer_input")?;
    decoder.layer_embedding_size = size.filter(|&size| size > 0);
    let key = "vocab_size_per_layer_input";
    if decoder.layer_embedding_size.is_some() && count(fields, key)? != decoder.vocab_size {
        return Err(fields.refuse(key, "it must equal \"vocab_size\""));
    }
    Ok(())
}

/// The size of a head in Gemma 4's layers without a window. Newer configs list it layer by layer.
fn global_head_dim(fields: &Fields, decoder: &DecoderConfig) -> Result<usize> {
    const KEY: &str = "per_layer_config";
    if !fields.has(KEY) {
        return count(fields, "global_head_dim");
    }
    let refuse = || {
        fields.refuse(
            KEY,
            "it may only give the full_attention layers one other head_dim",
        )
    };
    let usual = decoder.attention.head_size();
    let mut sizes = vec![usual; decoder.layers];
    for (layer, changes) in fields
        .get(KEY)
        .and_then(Value::as_object)
        .into_iter()
        .flatten()
    {
        let is_alone = changes.as_object().is_some_and(|own| own.len() == 1);
        let size = changes["head_dim"].as_u64().filter(|_| is_alone);
        let place = layer.parse().ok().and_then(|at: usize| sizes.get_mut(at));
        *place.ok_or_else(refuse)? = size.ok_or_else(refuse)? as usize;
    }
    let global = sizes[decoder.layers - 1];
    let expected = |layer| {
        if decoder.has_window(layer) {
            usual
        } else {
            global
        }
    };
    let is_regular = (0..decoder.layers).map(expected).eq(sizes.iter().copied());
    is_regular.then_some(global).ok_or_else(refuse)
}

/// The keys that [`read`] reads, as far as `decoder` has such layers.
#[cfg(feature = "text")]
pub(super) fn describe(family: &Family, decoder: &DecoderConfig) -> Value {
    let types = |recurrent: &'static str| {
        let kind = |layer| {
            if decoder.is_recurrent(layer) {
                recurrent
            } else {
                FULL
            }
        };
        Vec::from_iter((0..decoder.layers).map(kind))
    };
    match (&family.layers, &decoder.recurrent_mixer) {
        (Layers::Granite4, _) => json!({
            TYPES: vec!["attention"; decoder.layers],
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            // transformers checks Mamba's sizes even where no layer uses them.
            "mamba_n_heads": 1,
            "shared_intermediate_size": decoder.feed_forward_width,
            "position_embedding_type": if decoder.block(0).attention.rotary { "rope" } else { "nope" },
        }),
        (Layers::Lfm2, Some(RecurrentMixerConfig::ShortConv(conv))) => json!({
            TYPES: types(CONV),
            CONV_SIZE[0]: conv.kernel_size,
            "conv_bias": conv.bias,
            "block_auto_adjust_ff_dim": false,
        }),
        (Layers::Qwen35, Some(RecurrentMixerConfig::GatedDeltaNet(net))) => json!({
            TYPES: types(LINEAR),
            "linear_num_key_heads": net.key_heads,
            "linear_key_head_dim": net.key_dim,
            "linear_num_value_heads": net.heads().value_heads,
            "linear_value_head_dim": net.heads().value_dim,
            "linear_conv_kernel_dim": net.kernel_size,
        }),
        (Layers::Gemma4, _) => json!({
            "head_dim": decoder.window_head_dim.unwrap_or(decoder.attention.head_size()),
            "global_head_dim": decoder.attention.head_size(),
            "final_logit_softcapping": decoder.logit_cap,
            "num_kv_shared_layers": decoder.kv_shared_layers.unwrap_or(0),
            "use_double_wide_mlp": decoder.kv_shared_feed_forward_width.is_some(),
            "hidden_size_per_layer_input": decoder.layer_embedding_size.unwrap_or(0),
            "vocab_size_per_layer_input": decoder.vocab_size,
        }),
        _ => json!({}),
    }
}
