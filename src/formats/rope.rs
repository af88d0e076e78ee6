//! The RoPE keys of `config.json`.

#[cfg(feature = "text")]
use serde_json::{Value, json};

use super::family::Family;
#[cfg(feature = "text")]
use super::family::Scales;
#[cfg(feature = "text")]
use crate::error::Setting;
use crate::error::{Result, ensure, invalid};
use crate::json::{Fields, required};
use crate::model::DecoderConfig;
use crate::nn::QueryScaling;
#[cfg(feature = "text")]
use crate::rope::raised_base;
use crate::rope::{Llama3, LongRope, RopeScaling, RotaryEncodingConfig, SelfExtend, Yarn};

const ORIGINAL: &str = "original_max_position_embeddings";
pub(super) const PARTIAL: &str = "partial_rotary_factor";
const QUERY_BETA: &str = "llama_4_scaling_beta";
const WINDOW_BASE: &str = "rope_local_base_freq";
/// A key of our own, which transformers ignores.
const SELF_EXTEND: &str = "rotary_self_extend";
/// Version 2 added the saturation group.
const SELF_EXTEND_VERSION: u64 = 2;

pub(super) fn read(
    fields: &Fields,
    family: &Family,
    decoder: &DecoderConfig,
) -> Result<RotaryEncodingConfig> {
    let (head_dim, max_length) = (decoder.attention.head_size(), decoder.max_length);
    let key = settings_key(fields);
    let inner = if family.window_base.is_some() {
        // Here transformers lays the first key over the second.
        let mut inner = layer_type(fields, "full_attention")?;
        inner.0.extend(object(fields, "rope_scaling")?.0);
        inner
    } else {
        object(fields, key)?
    };
    if let Some((nested, _)) = inner.0.iter().find(|(_, value)| value.is_object()) {
        return Err(invalid!(
            "{key:?} has settings for each layer type ({nested:?}), which is not supported here"
        ));
    }
    let either =
        |key: &str| -> Result<Option<f64>> { Ok(inner.number(key)?.or(fields.number(key)?)) };
    let mut partial = either(PARTIAL)?.or(family.partial_rotary).unwrap_or(1.0);
    let original = fields
        .count(ORIGINAL)?
        .or(family.phi.then_some(family.max_length))
        .or(inner.count(ORIGINAL)?);
    let scaling = read_scaling(
        &inner,
        family,
        partial,
        [original.unwrap_or(max_length), max_length],
    );
    let scaling = scaling.map_err(|error| invalid!("in {key:?}: {error}"))?;
    if let RopeScaling::Proportional { .. } = scaling {
        partial = 1.0;
    }
    ensure!(
        partial == 1.0 || family.partial_rotary.is_some(),
        "{PARTIAL:?} is {partial}, but transformers rotates whole heads in a {} model; remove the key to do the same",
        family.model_type
    );
    Ok(RotaryEncodingConfig::new(head_dim)
        .with_base(either("rope_theta")?.unwrap_or(family.base))
        .with_rotary_dim((partial != 1.0).then_some((head_dim as f64 * partial) as usize))
        .with_scaling(scaling))
}

/// transformers 4 wrote the first key and 5 writes the second. Where both are set, 5 reads the first.
fn settings_key(fields: &Fields) -> &'static str {
    if fields.is_on("rope_scaling") {
        "rope_scaling"
    } else {
        "rope_parameters"
    }
}

/// Ministral 3 keeps its scaling of queries among RoPE's settings.
pub(super) fn read_query_scaling(fields: &Fields) -> Result<Option<QueryScaling>> {
    let inner = object(fields, settings_key(fields))?;
    let beta = inner.number(QUERY_BETA)?.or(fields.number(QUERY_BETA)?);
    let Some(beta) = beta.filter(|&beta| beta != 0.0) else {
        return Ok(None);
    };
    let length = required(ORIGINAL, |key| Ok(fields.count(key)?.or(inner.count(key)?)))?;
    Ok(Some(QueryScaling::new(beta, length)))
}

/// The base of the layers with a window, in a family where they have their own.
pub(super) fn read_window_base(fields: &Fields, family: &Family) -> Result<Option<f64>> {
    let Some(default) = family.window_base else {
        return Ok(None);
    };
    let inner = layer_type(fields, "sliding_attention")?;
    let kind = inner.text("rope_type")?.or(inner.text("type")?);
    ensure!(
        matches!(kind, None | Some("default")),
        "\"rope_parameters\" scales the sliding_attention layers, which is not supported"
    );
    let base = inner.number("rope_theta")?.or(fields.number(WINDOW_BASE)?);
    Ok(Some(base.unwrap_or(default)))
}

pub(super) fn read_self_extend(fields: &Fields) -> Result<Option<SelfExtend>> {
    let Some(value) = fields.get(SELF_EXTEND) else {
        return Ok(None);
    };
    if !matches!(value["version"].as_u64(), Some(1..=SELF_EXTEND_VERSION)) {
        let reason = format!(
            "its version is {}, and this release reads 1 to {SELF_EXTEND_VERSION}; upgrade to read a later one",
            value["version"]
        );
        return Err(fields.refuse(SELF_EXTEND, &reason));
    }
    let rule: SelfExtend = serde_json::from_value(value.clone())
        .map_err(|error| invalid!("in {SELF_EXTEND:?}: {error}"))?;
    // A misspelt optional setting would otherwise be taken as left out.
    let known = serde_json::json!(rule);
    let mut keys = value.as_object().into_iter().flat_map(|own| own.keys());
    match keys.find(|&key| key != "version" && known.get(key).is_none()) {
        Some(key) => Err(invalid!("{SELF_EXTEND:?} has no setting called {key:?}")),
        None => Ok(Some(rule)),
    }
}

/// The object under `key`, which is empty if there is none.
fn object(fields: &Fields, key: &str) -> Result<Fields> {
    match fields.get(key) {
        Some(value) => {
            Fields::from_json(value.clone()).map_err(|error| invalid!("in {key:?}: {error}"))
        }
        None => Ok(Fields::default()),
    }
}

/// The part of `rope_parameters` for one type of layer.
fn layer_type(fields: &Fields, name: &str) -> Result<Fields> {
    let all = object(fields, "rope_parameters")?;
    let known = |key: &String| key == "full_attention" || key == "sliding_attention";
    if !all.0.keys().all(known) {
        return Err(fields.refuse(
            "rope_parameters",
            "expected full_attention and sliding_attention, each with its settings",
        ));
    }
    object(&all, name)
}

fn read_scaling(
    inner: &Fields,
    family: &Family,
    partial: f64,
    [original, max_length]: [usize; 2],
) -> Result<RopeScaling> {
    let type_key = if inner.get("rope_type").is_some() {
        "rope_type"
    } else {
        "type"
    };
    let number = |key: &str| required(key, |key| inner.number(key));
    let list = |key: &str| required(key, |key| inner.numbers(key));
    let ratio = max_length as f64 / original as f64;
    let factor_or_ratio = inner.number("factor")?.unwrap_or(ratio);
    let magnitude = inner.number("attention_factor")?;
    Ok(match inner.text(type_key)? {
        None if inner.get("factor").is_some() => {
            return Err(invalid!("there is a factor but no \"rope_type\""));
        }
        None | Some("default") => RopeScaling::None,
        Some(kind) if kind == "longrope" || (family.phi && matches!(kind, "su" | "yarn")) => {
            let (short, long) = (list("short_factor")?, list("long_factor")?);
            let long_rope = LongRope::new(factor_or_ratio, original, short, long);
            RopeScaling::LongRope(long_rope.with_magnitude(magnitude))
        }
        Some("linear") => RopeScaling::Linear {
            factor: number("factor")?,
        },
        Some("proportional") => RopeScaling::Proportional {
            fraction: partial,
            factor: inner.number("factor")?.unwrap_or(1.0),
        },
        Some("dynamic") => RopeScaling::DynamicNtk {
            factor: number("factor")?,
            original_length: max_length,
        },
        Some("llama3") => RopeScaling::Llama3(
            Llama3::new(number("factor")?, original)
                .with_low_frequency_factor(number("low_freq_factor")?)
                .with_high_frequency_factor(number("high_freq_factor")?),
        ),
        Some("yarn") => {
            // transformers takes a zero here as it takes a null.
            let set = |key| -> Result<_> { Ok(inner.number(key)?.filter(|&value| value != 0.0)) };
            let gain = |mscale: f64| 0.1 * mscale * factor_or_ratio.max(1.0).ln() + 1.0;
            let from_mscale = set("mscale")?
                .zip(set("mscale_all_dim")?)
                .map(|(one, all)| gain(one) / gain(all));
            let yarn =
                Yarn::new(factor_or_ratio, original).with_magnitude(magnitude.or(from_mscale));
            RopeScaling::Yarn(Yarn {
                beta_fast: set("beta_fast")?.unwrap_or(yarn.beta_fast),
                beta_slow: set("beta_slow")?.unwrap_or(yarn.beta_slow),
                truncate: inner.flag("truncate")?.unwrap_or(yarn.truncate),
                ..yarn
            })
        }
        Some(_) => {
            return Err(inner.refuse(
                type_key,
                "expected default, linear, dynamic, yarn, llama3, longrope or proportional",
            ));
        }
    })
}

/// Writes transformers 4's spelling where the family has it, which transformers 5 and llama.cpp's
/// converter read too.
#[cfg(feature = "text")]
pub(super) fn write(fields: &mut Fields, family: &Family, decoder: &DecoderConfig) -> Result<()> {
    let rope = decoder.attention.rope_config();
    let mut base = rope.base;
    let factor = rope.scaling.factor();
    let mut scaling = match &rope.scaling {
        RopeScaling::None => Value::Null,
        RopeScaling::Ntk { .. } => {
            base = raised_base(base, factor, rope.rotary_size());
            Value::Null
        }
        RopeScaling::LongRope(long) => json!({
            "short_factor": long.short_factors, "long_factor": long.long_factors,
            "attention_factor": rope.scaling.magnitude(),
        }),
        other if family.phi => {
            let kind = other.name();
            let model_type = family.model_type;
            return Err(invalid!(
                "a {model_type} config cannot record {kind} scaling; change {}, or use ntk"; Setting::RopeBase
            ));
        }
        RopeScaling::Linear { .. } | RopeScaling::DynamicNtk { .. } => json!({}),
        RopeScaling::Proportional { fraction, .. } => json!({PARTIAL: fraction}),
        RopeScaling::Llama3(llama) => {
            json!({"low_freq_factor": llama.low_frequency_factor, "high_freq_factor": llama.high_frequency_factor})
        }
        RopeScaling::Yarn(yarn) => {
            let mut settings = json!({"beta_fast": yarn.beta_fast, "beta_slow": yarn.beta_slow});
            if let Some(magnitude) = yarn.magnitude {
                settings["attention_factor"] = magnitude.into();
            }
            if !yarn.truncate {
                settings["truncate"] = false.into();
            }
            settings
        }
    };
    if !scaling.is_null() {
        scaling["rope_type"] = rope.scaling.name().into();
        scaling["factor"] = factor.into();
    }
    let mut max_length = decoder.max_length;
    if let Some(original) = rope.scaling.original_length() {
        if matches!(rope.scaling, RopeScaling::DynamicNtk { .. }) {
            max_length = original;
        } else {
            scaling[ORIGINAL] = original.into();
            if family.phi || fields.has(ORIGINAL) {
                fields.set(ORIGINAL, original);
            }
        }
    }
    fields.set("max_position_embeddings", max_length);
    if family.rope_parameters {
        scaling["rope_theta"] = base.into();
        write_parameters(fields, family, decoder, scaling)?;
    } else {
        let parameters = fields.0.shift_remove("rope_parameters").unwrap_or_default();
        let partial = |inner: &Value| inner[PARTIAL].as_f64();
        let in_scaling = fields.get("rope_scaling").and_then(partial);
        if let Some(partial) = family
            .partial_rotary
            .and(in_scaling.or(partial(&parameters)))
        {
            fields.set(PARTIAL, partial);
        }
        fields.set("rope_theta", base);
        fields.set("rope_scaling", scaling);
        if let Some(base) = family.window_base.and(decoder.window_rope_base) {
            fields.set(WINDOW_BASE, base);
        }
    }
    fields.0.shift_remove(SELF_EXTEND);
    if let Some(rule) = decoder.attention.self_extend {
        let mut settings = json!(rule);
        settings["version"] = SELF_EXTEND_VERSION.into();
        fields.set(SELF_EXTEND, settings);
    }
    Ok(())
}

/// Writes `settings`, which have the base and any scaling, as `rope_parameters`.
#[cfg(feature = "text")]
fn write_parameters(
    fields: &mut Fields,
    family: &Family,
    decoder: &DecoderConfig,
    mut settings: Value,
) -> Result<()> {
    if settings["rope_type"].is_null() {
        settings["rope_type"] = "default".into();
    }
    // These say how an image's axes divide the pairs.
    for (key, value) in object(fields, settings_key(fields))?.0 {
        if key.starts_with("mrope_") {
            settings[key] = value;
        }
    }
    if family.partial_rotary.is_some() && settings[PARTIAL].is_null() {
        let rope = decoder.attention.rope_config();
        settings[PARTIAL] = partial_factor(rope.rotary_size(), rope.head_dim).into();
    }
    if family.scales == Scales::Ministral {
        let scaling = decoder.attention.query_scaling.as_ref();
        let original = settings[ORIGINAL].as_u64().map(|length| length as usize);
        let length = scaling
            .map(|own| own.length)
            .or(original)
            .unwrap_or(decoder.max_length);
        ensure!(
            original.is_none_or(|own| own == length),
            "a ministral3 config has one trained length, so it cannot record this scaling; set {} to linear or ntk";
            Setting::RopeScaling
        );
        settings[QUERY_BETA] = scaling.map_or(0.0, |own| own.beta).into();
        settings[ORIGINAL] = length.into();
    }
    if let Some(default) = family.window_base {
        let base = decoder.window_rope_base.unwrap_or(default);
        let sliding = json!({"rope_type": "default", "rope_theta": base});
        settings = json!({"full_attention": settings, "sliding_attention": sliding});
    }
    for key in ["rope_scaling", "rope_theta", PARTIAL, ORIGINAL, QUERY_BETA] {
        fields.0.shift_remove(key);
    }
    fields.set("rope_parameters", settings);
    Ok(())
}

/// The `partial_rotary_factor` that gives `rotary_dim`. transformers rounds the product down.
pub(super) fn partial_factor(rotary_dim: usize, head_dim: usize) -> f64 {
    let share = rotary_dim as f64 / head_dim as f64;
    let is_exact = (share * head_dim as f64) as usize == rotary_dim;
    if is_exact { share } else { share.next_up() }
}
