//! RoPE in a file: a few keys, and tensors with a divisor for each pair.

use serde_json::{Value, json};

use super::architecture::Architecture;
#[cfg(feature = "text")]
use super::write::Metadata;
#[cfg(feature = "text")]
use crate::error::Setting;
use crate::error::{Result, ensure, invalid};
use crate::formats::rope::partial_factor;
use crate::formats::tensors::TensorFiles;
use crate::json::{Fields, required};
#[cfg(feature = "text")]
use crate::model::DecoderConfig;
#[cfg(feature = "text")]
use crate::rope::raised_base;
use crate::rope::{Llama3, RopeScaling, Yarn};

const BASE: &str = "rope.freq_base";
const ROTARY_DIM: &str = "rope.dimension_count";
const TYPE: &str = "rope.scaling.type";
const FACTOR: &str = "rope.scaling.factor";
pub(super) const ORIGINAL: &str = "rope.scaling.original_context_length";
/// Multiplies cos and sin, on top of what yarn does by itself.
const MAGNITUDE: &str = "rope.scaling.attn_factor";
const DIVISORS: &str = "rope_freqs.weight";
const SHORT: &str = "rope_factors_short.weight";
const LONG: &str = "rope_factors_long.weight";
/// The divisor of a pair that does not rotate.
const STILL: f64 = 1e30;
/// The trained length of every Llama 3.
const LLAMA3_LENGTH: usize = 8192;

/// Sets transformers' keys in `fields`, and takes RoPE's tensors.
pub(super) fn read(
    architecture: &Architecture,
    metadata: &Fields,
    tensors: &mut TensorFiles,
    head_dim: usize,
    fields: &mut Fields,
) -> Result<()> {
    let key = |setting: &str| architecture.key(setting);
    let base = metadata.number(&key(BASE))?.unwrap_or(1e4);
    let rotary_dim = metadata.count(&key(ROTARY_DIM))?.unwrap_or(head_dim);
    if !(1..=head_dim).contains(&rotary_dim) {
        let reason = format!("expected 1 to {head_dim}, the size of a head");
        return Err(metadata.refuse(&key(ROTARY_DIM), &reason));
    }
    let max_length = required("max_position_embeddings", |key| fields.count(key))?;
    let original = metadata.count(&key(ORIGINAL))?.unwrap_or(max_length);
    let magnitude = metadata.number(&key(MAGNITUDE))?.unwrap_or(1.0);
    let mut take = |name: &str| take_divisors(tensors, name, rotary_dim / 2);

    let mut scalings = Vec::from_iter(read_keys(architecture, metadata, original, magnitude)?);
    if let Some(divisors) = take(DIVISORS)? {
        scalings.push(from_divisors(divisors, base, max_length));
    }
    match (take(SHORT)?, take(LONG)?) {
        (None, None) => {}
        (Some(short), Some(long)) => scalings.push(json!({
            "rope_type": "longrope", "short_factor": short, "long_factor": long,
            "original_max_position_embeddings": original, "attention_factor": magnitude,
        })),
        _ => return Err(invalid!("it has only one of {SHORT} and {LONG}")),
    }
    ensure!(
        scalings.len() <= 1,
        "it has two RoPE scalings at once, which is not supported"
    );
    let scaling = scalings.pop().unwrap_or_default();
    if magnitude != 1.0 && scaling["attention_factor"].is_null() {
        let reason = "it is supported with yarn and longrope alone";
        return Err(metadata.refuse(&key(MAGNITUDE), reason));
    }
    if architecture.name == "phi3" {
        ensure!(
            scaling.is_null() || scaling["rope_type"] == "longrope",
            "a phi3 model with {} scaling is not supported",
            scaling["rope_type"]
        );
        fields.set("original_max_position_embeddings", original);
    }
    if rotary_dim != head_dim {
        fields.set(
            "partial_rotary_factor",
            partial_factor(rotary_dim, head_dim),
        );
    }
    fields.set("rope_theta", base);
    fields.set("rope_scaling", scaling);
    Ok(())
}

/// The scaling that the keys alone describe.
fn read_keys(
    architecture: &Architecture,
    metadata: &Fields,
    original: usize,
    magnitude: f64,
) -> Result<Option<Value>> {
    let number = |setting: &str| metadata.number(&architecture.key(setting));
    let factor = number(FACTOR)?.or(number("rope.scale_linear")?);
    let factor = factor.filter(|&factor| factor != 0.0).unwrap_or(1.0);
    let type_key = architecture.key(TYPE);
    match metadata.text(&type_key)? {
        Some("none") => Ok(None),
        None | Some("linear" | "longrope") => {
            Ok((factor != 1.0).then(|| json!({"rope_type": "linear", "factor": factor})))
        }
        Some("yarn") => {
            let usual = RopeScaling::Yarn(Yarn::new(factor, original)).magnitude();
            let own = number("rope.scaling.yarn_attn_factor")?;
            // This is transformers' `mscale_all_dim`.
            let damping = number("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0);
            let magnitude = magnitude / (0.1 * damping * factor.max(1.0).ln() + 1.0);
            let scaled = (magnitude != 1.0).then_some(usual * magnitude);
            Ok(Some(json!({
                "rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original,
                "attention_factor": scaled.or(own),
                "beta_fast": number("rope.scaling.yarn_beta_fast")?,
                "beta_slow": number("rope.scaling.yarn_beta_slow")?,
            })))
        }
        Some(_) => Err(metadata.refuse(&type_key, "expected none, linear, yarn or longrope")),
    }
}

fn take_divisors(tensors: &mut TensorFiles, name: &str, pairs: usize) -> Result<Option<Vec<f64>>> {
    let Some(tensor) = tensors.0.remove(name) else {
        return Ok(None);
    };
    ensure!(
        tensor.shape == [pairs] && pairs <= 1 << 16,
        "{name} is {:?}, expected a divisor for each of {pairs} pairs",
        tensor.shape
    );
    let divisors = tensor.first_row().into_iter().map(f64::from);
    Ok(Some(divisors.collect()))
}

/// The proportional scaling or Llama 3's where that gives these divisors, and otherwise the same list at
/// every length.
fn from_divisors(divisors: Vec<f64>, base: f64, max_length: usize) -> Value {
    let first = divisors.first().copied().unwrap_or(1.0);
    let rotating = divisors.iter().take_while(|&&own| own == first).count();
    if divisors[rotating..].iter().all(|&own| own > STILL / 2.0) {
        let fraction = partial_factor(rotating, divisors.len());
        return json!({"rope_type": "proportional", "partial_rotary_factor": fraction, "factor": first});
    }
    let factor = divisors.iter().copied().fold(1.0, f64::max);
    for original in [LLAMA3_LENGTH, (max_length as f64 / factor).round() as usize] {
        let llama = Llama3::new(factor, original);
        let own = RopeScaling::Llama3(llama.clone()).divisors(base, 2 * divisors.len());
        let near = |(own, found): (&f64, &f64)| (own / found - 1.0).abs() < 1e-5;
        if own.iter().zip(&divisors).all(near) {
            return json!({
                "rope_type": "llama3", "factor": factor, "original_max_position_embeddings": original,
                "low_freq_factor": llama.low_frequency_factor, "high_freq_factor": llama.high_frequency_factor,
            });
        }
    }
    json!({
        "rope_type": "longrope", "short_factor": divisors, "long_factor": divisors,
        "original_max_position_embeddings": max_length, "attention_factor": 1.0,
    })
}

/// Adds RoPE's keys to `metadata`, and returns its tensors. It refuses a scaling that llama.cpp
/// would run differently.
#[cfg(feature = "text")]
pub(super) fn describe(
    architecture: &Architecture,
    config: &DecoderConfig,
    metadata: &mut Metadata,
) -> Result<Vec<(&'static str, Vec<f64>)>> {
    let key = |setting: &str| architecture.key(setting);
    let rope = config.attention.rope_config();
    let rotary_dim = rope.rotary_size();
    let scaling = &rope.scaling;
    let mut base = rope.base;
    let mut tensors = Vec::new();
    if let (Some(own), Some(length)) = (&config.attention.query_scaling, scaling.original_length())
    {
        ensure!(
            own.length == length,
            "llama.cpp has one trained length for RoPE and for the scaling of queries, but here they are {length} and \
             {}; set {} to linear or ntk"; own.length.to_string(), Setting::RopeScaling
        );
    }
    match scaling {
        RopeScaling::Proportional { .. } if architecture.has_divisors => {
            let divisors = scaling.divisors(base, rotary_dim).into_iter();
            tensors.push((DIVISORS, divisors.map(|own| own.min(STILL)).collect()));
        }
        _ if architecture.name == "gemma4" => {
            return Err(invalid!(
                "llama.cpp runs Gemma 4 only with proportional RoPE, not {scaling}"
            ));
        }
        RopeScaling::None => {}
        RopeScaling::Ntk { factor } => base = raised_base(base, *factor, rotary_dim),
        RopeScaling::Linear { factor } => {
            metadata.text(key(TYPE), "linear");
            metadata.number(key(FACTOR), *factor);
        }
        RopeScaling::Yarn(yarn) => {
            let usual = RopeScaling::Yarn(Yarn::new(yarn.factor, yarn.original_length));
            let magnitude = scaling.magnitude() / usual.magnitude();
            check_yarn(yarn, magnitude, config)?;
            metadata.text(key(TYPE), "yarn");
            metadata.number(key(FACTOR), yarn.factor);
            metadata.count(key(ORIGINAL), yarn.original_length);
            if magnitude != 1.0 {
                metadata.number(key(MAGNITUDE), magnitude);
            }
        }
        RopeScaling::Llama3(_) if architecture.has_divisors => {
            tensors.push((DIVISORS, scaling.divisors(base, rotary_dim)));
        }
        RopeScaling::LongRope(long) if architecture.has_long_rope => {
            metadata.text(key(TYPE), "longrope");
            metadata.count(key(ORIGINAL), long.original_length);
            metadata.number(key(MAGNITUDE), scaling.magnitude());
            tensors.push((SHORT, long.short_factors.clone()));
            tensors.push((LONG, long.long_factors.clone()));
        }
        _ => {
            return Err(invalid!(
                "llama.cpp has no {} scaling in its architecture {}; set {} to none, linear, ntk or yarn";
                scaling.name(), architecture.name, Setting::RopeScaling
            ));
        }
    }
    metadata.number(key(BASE), base);
    metadata.count(key(ROTARY_DIM), rotary_dim);
    Ok(tensors)
}

/// `magnitude` is a multiple of the usual one.
#[cfg(feature = "text")]
fn check_yarn(yarn: &Yarn, magnitude: f64, config: &DecoderConfig) -> Result<()> {
    let usual = Yarn::new(yarn.factor, yarn.original_length).with_magnitude(yarn.magnitude);
    ensure!(
        *yarn == usual && yarn.factor >= 1.0,
        "llama.cpp runs yarn with beta_fast 32, beta_slow 1, truncation and a factor of 1 or more, which this \
         model's yarn does not have; set {} and {} to replace it"; Setting::RopeScaling, Setting::RopeScale
    );
    ensure!(
        magnitude == 1.0 || config.window_rope_base.is_none(),
        "llama.cpp would apply yarn's attention_factor to the layers with a window too; set {} and {} to replace it";
        Setting::RopeScaling, Setting::RopeScale
    );
    Ok(())
}
