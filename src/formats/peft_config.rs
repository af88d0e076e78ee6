//! PEFT's `adapter_config.json`.

use std::collections::BTreeSet;

use itertools::Itertools;
use serde_json::{Value, json};

use super::names::{module_name, target_name};
use crate::error::Result;
use crate::json::{Fields, required};
use crate::model::{Adapter, Base, Decoder, Site};
use crate::nn::LoraConfig;

const TOKENS: &str = "trainable_token_indices";
/// Options that change the maths in ways that we lack.
const UNSUPPORTED: [&str; 7] = [
    "rank_pattern",
    "alpha_pattern",
    "fan_in_fan_out",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
];

pub(crate) struct PeftConfig {
    pub(crate) lora: LoraConfig,
    pub(crate) base: Base,
    /// The tokens whose rows the adapter holds, in the embedding and in the head.
    pub(super) tokens: [Vec<u32>; 2],
    /// The ends of the names of the modules that the adapter holds whole.
    #[cfg_attr(not(feature = "text"), expect(dead_code, reason = "for loading"))]
    pub(super) modules: Vec<String>,
}

impl PeftConfig {
    pub(super) fn parse(fields: Fields) -> Result<Self> {
        let kind = fields.text("peft_type")?.unwrap_or("lora");
        if !kind.eq_ignore_ascii_case("lora") {
            return Err(fields.refuse("peft_type", "only LORA adapters are supported"));
        }
        if let Some(key) = fields.0.keys().find(|key| is_unsupported(&fields, key)) {
            let reason = "this LoRA option is not supported; merge the adapter with PEFT and load the result";
            return Err(fields.refuse(key, reason));
        }
        // Where the targets are a plain list for all layers, a missing tensor is a fault. Otherwise
        // the file decides.
        let partial =
            fields.get("layers_to_transform").is_some() || fields.is_on("exclude_modules");
        let targets = fields.texts("target_modules").ok().flatten();
        let targets = targets.filter(|_| !partial).unwrap_or_default();
        let tokens = parse_tokens(&fields)?;
        let dropout = fields.get("lora_dropout").and_then(Value::as_f64);
        let lora = LoraConfig {
            rank: required("r", |key| fields.count(key))?,
            alpha: Some(required("lora_alpha", |key| fields.number(key))?),
            rank_stabilized: fields.flag("use_rslora")?.unwrap_or(false),
            targets: targets.into_iter().map(str::to_owned).collect(),
            tokens: tokens.iter().find(|ids| !ids.is_empty()).cloned(),
            // It has no part in inference, so an odd value is no reason to refuse an adapter.
            dropout: dropout
                .filter(|rate| (0.0..1.0).contains(rate))
                .unwrap_or(0.0),
        };
        lora.check()?;
        let name = fields.text("base_model_name_or_path")?.unwrap_or_default();
        let modules = fields.texts("modules_to_save")?.unwrap_or_default();
        Ok(Self {
            lora,
            base: Base {
                name: name.to_owned(),
                revision: fields.text("revision")?.map(str::to_owned),
                ..Base::default()
            },
            tokens,
            modules: modules.into_iter().map(str::to_owned).collect(),
        })
    }
}

fn is_unsupported(fields: &Fields, key: &str) -> bool {
    match key {
        "bias" => fields.get(key).is_some_and(|value| value != "none"),
        // The other initializations change the base model's own weights.
        "init_lora_weights" => fields
            .get(key)
            .and_then(Value::as_str)
            .is_some_and(|start| !["gaussian", "eva", "orthogonal"].contains(&start)),
        "eva_config" | "use_rslora" => false,
        // PEFT switches its variants on with keys of these two forms.
        _ if key.starts_with("use_") || key.ends_with("_config") => fields.is_on(key),
        _ => UNSUPPORTED.contains(&key) && fields.is_on(key),
    }
}

/// A list is for the embedding. An object has a list for each module.
fn parse_tokens(fields: &Fields) -> Result<[Vec<u32>; 2]> {
    let Some(Value::Object(modules)) = fields.get(TOKENS) else {
        return Ok([fields.ids(TOKENS)?, Vec::new()]);
    };
    let modules = Fields(modules.clone());
    let mut tokens = [Vec::new(), Vec::new()];
    for name in modules.0.keys() {
        match name.rsplit('.').next().unwrap_or_default() {
            "embed_tokens" => tokens[0] = modules.ids(name)?,
            "lm_head" => tokens[1] = modules.ids(name)?,
            _ => return Err(fields.refuse(TOKENS, "expected embed_tokens and lm_head")),
        }
    }
    Ok(tokens)
}

/// What `target_modules` must be for PEFT to adapt these sites of `decoder`, and nothing else.
fn targets(sites: &[Site], decoder: &Decoder) -> Value {
    let config = decoder.config();
    let short_name = |&site: &Site| target_name(config, site);
    let short_names = BTreeSet::from_iter(sites.iter().map(short_name));
    let mut all = config.sites();
    all.retain(|site| short_names.contains(&short_name(site)));
    let is_in_every_layer = all.len() == sites.len();
    let names = sites.iter().map(|site| module_name(config, site.place));
    if !decoder.origin.base.is_wrapped {
        return if is_in_every_layer {
            json!(short_names)
        } else {
            names.collect()
        };
    }
    // The towers have layers of the same names, so only a pattern can leave them out. It also makes PEFT
    // refuse the text model by itself, where it would find none of the tensors.
    let patterns = names.map(|name| {
        let is_any = |word: &str| is_in_every_layer && word.parse::<usize>().is_ok();
        let words = name.split('.').skip(1);
        words
            .map(|word| if is_any(word) { r"\d+" } else { word })
            .join(r"\.")
    });
    json!(format!(
        r"model\.language_model\.({})",
        patterns.unique().join("|")
    ))
}

/// The config of the adapter that is on `decoder`.
pub(super) fn describe(adapter: &Adapter, decoder: &Decoder) -> Value {
    let config = &adapter.config;
    let sites = Vec::from_iter(adapter.factors.iter().map(|(site, _)| *site));
    let alpha = config.alpha();
    let alpha = if alpha.fract() == 0.0 {
        json!(alpha as u64)
    } else {
        json!(alpha)
    };
    let mut peft = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base.name,
        "revision": adapter.base.revision,
        "r": config.rank,
        "lora_alpha": alpha,
        "use_rslora": config.rank_stabilized,
        "target_modules": targets(&sites, decoder),
        "lora_dropout": config.dropout,
        "bias": "none",
        "inference_mode": true,
    });
    match (&adapter.rows.embedding, &adapter.rows.head) {
        (None, None) => {}
        (Some(embedding), None) => peft[TOKENS] = json!(embedding.ids),
        (None, Some(head)) => peft[TOKENS] = json!({"lm_head": head.ids}),
        (Some(embedding), Some(head)) => {
            peft[TOKENS] = json!({"embed_tokens": embedding.ids, "lm_head": head.ids});
        }
    }
    peft
}
