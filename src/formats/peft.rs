//! LoRA adapters in PEFT's folder format, with one file of ours beside PEFT's two.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::names::{site_name, target_name};
use super::safetensors::{self, TensorFiles};
use super::source::{CHAT_TEMPLATE, Source};
use crate::error::{Error, Result};
use crate::files;
use crate::hub::{Repository, parse_hub_name};
use crate::json::{Fields, required};
use crate::kernels::cpu::convert;
use crate::model::{Adapter, Base, Decoder, DecoderConfig, RopeSettings, Site};
use crate::nn::{Lora, LoraConfig};
use crate::ops::Host;
use crate::quant::{FloatType, RawTensor};
use crate::watcher::Watcher;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const OURS: &str = "rotary_adapter.json";
const VERSION: u32 = 1;

/// PEFT's names and shapes for the two factors of a site.
fn listing(site: Site, rank: usize) -> [(String, Vec<usize>); 2] {
    let name = |factor| format!("base_model.model.{}.lora_{factor}.weight", site_name(site));
    [
        (name('A'), vec![rank, site.inputs]),
        (name('B'), vec![site.outputs, rank]),
    ]
}

/// Writes an adapter for a model of `layers` blocks. PEFT's config comes last, so a folder that has
/// it is whole.
pub(super) fn write(
    adapter: &Adapter,
    layers: usize,
    folder: &Path,
    float: FloatType,
) -> Result<()> {
    let Adapter {
        config,
        factors,
        base,
        rope,
    } = adapter;
    let sites = || factors.iter().map(|(site, _)| *site);
    let tensors = Vec::from_iter(sites().flat_map(|site| listing(site, config.rank)));
    safetensors::write(&folder.join(WEIGHTS), &tensors, float, |index| {
        let (_, lora) = &factors[index / 2];
        let factor = [&lora.down, &lora.up][index % 2].val();
        let shape = factor.dims().to_vec();
        RawTensor::from_f32(Host::take(factor).to_vec(), shape)
    })?;
    let ours = Ours {
        version: VERSION,
        base_sample: base.sample.clone(),
        rope: rope.clone(),
    };
    files::write_json(&folder.join(OURS), &ours)?;

    let short_names = BTreeSet::from_iter(sites().map(target_name));
    let in_every_layer = factors.len() == short_names.len() * layers;
    let targets = if in_every_layer {
        json!(short_names)
    } else {
        sites().map(site_name).collect()
    };
    let alpha = config.alpha();
    let alpha = if alpha.fract() == 0.0 {
        json!(alpha as u64)
    } else {
        json!(alpha)
    };
    let peft = json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": config.rank,
        "lora_alpha": alpha,
        "use_rslora": config.rank_stabilized,
        "target_modules": targets,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": true,
    });
    files::write_json(&folder.join(CONFIG), &peft)
}

#[derive(Default, Serialize, Deserialize)]
struct Ours {
    version: u32,
    base_sample: Vec<f32>,
    /// What PEFT's format has no place for.
    rope: Option<RopeSettings>,
}

/// An adapter folder that has been read.
pub(crate) struct AdapterFolder {
    pub(crate) folder: PathBuf,
    pub(crate) lora: LoraConfig,
    pub(crate) base: Base,
    pub(crate) rope: Option<RopeSettings>,
    tensors: TensorFiles,
}

impl AdapterFolder {
    pub(crate) fn open(source: &Source, watcher: &dyn Watcher) -> Result<Self> {
        let folder = source.find(download, watcher)?.folder;
        let path = folder.join(CONFIG);
        if let Some(missing) = [CONFIG, WEIGHTS]
            .into_iter()
            .find(|name| !folder.join(name).exists())
        {
            return Err(Error::file(
                &folder,
                format!("no {missing} here; expected a PEFT adapter saved as safetensors"),
            ));
        }
        let (lora, mut base) =
            parse(&Fields::read(&path)?).map_err(|error| error.in_file(&path))?;
        let ours = folder.join(OURS);
        let ours: Ours = if ours.exists() {
            files::read_versioned(&ours, VERSION)?
        } else {
            Ours::default()
        };
        base.sample = ours.base_sample;
        Ok(Self {
            tensors: TensorFiles::open(&folder.join(WEIGHTS))?,
            folder,
            lora,
            base,
            rope: ours.rope,
        })
    }

    /// Refuses a model that is known not to be this adapter's base, though its shapes may fit.
    pub(crate) fn check_base(&self, model: &Base) -> Result<()> {
        let other = if self.base.sample.is_empty() {
            let on_hub = |name: &str| parse_hub_name(name).is_some() && !Path::new(name).exists();
            on_hub(&self.base.name)
                && model.revision.is_some()
                && !self.base.name.eq_ignore_ascii_case(&model.name)
        } else {
            !self.base.has_the_weights_of(model)
        };
        if !other {
            return Ok(());
        }
        let [ours, theirs] = [&self.base, model].map(|base| match base.name.as_str() {
            "" => "a model that no folder holds",
            name => name,
        });
        let hint = "load that one, or set `any_base` to apply it anyway";
        Err(Error::file(
            &self.folder,
            format!("this adapter is for another base ({ours}), not for {theirs} as it is; {hint}"),
        ))
    }

    /// `config` with the RoPE that the adapter was trained under.
    pub(crate) fn adjust(&self, config: &DecoderConfig) -> Result<DecoderConfig> {
        let Some(rope) = &self.rope else {
            return Ok(config.clone());
        };
        let config = config.clone().with_rope_settings(rope);
        config
            .check()
            .map_err(|error| error.in_file(&self.folder.join(OURS)))?;
        Ok(config)
    }

    /// The factors, checked against `decoder` and on its device.
    pub(crate) fn factors(&self, decoder: &Decoder, trainable: bool) -> Result<Vec<(Site, Lora)>> {
        let tensors_of = |site: Site| listing(site, self.lora.rank);
        let mut sites = decoder.config().sites();
        sites.retain(|&site| {
            let targeted = self
                .lora
                .targets
                .iter()
                .any(|target| target == target_name(site));
            targeted
                || tensors_of(site)
                    .iter()
                    .any(|(name, _)| self.tensors.contains(name))
        });
        let needed = Vec::from_iter(sites.iter().copied().flat_map(tensors_of));
        let unused = self
            .tensors
            .others(&needed)
            .map(|name| format!("{name} is not LoRA on a projection of a block"));
        let mut faults = safetensors::lines(&Vec::from_iter(unused));
        faults.extend(self.tensors.check(&needed).err());
        if !faults.is_empty() || sites.is_empty() {
            let message = format!(
                "does not fit this model (its base is {:?}):{faults}",
                self.base.name
            );
            return Err(Error::file(&self.folder.join(WEIGHTS), message));
        }
        let mut factors = Vec::new();
        for site in sites {
            let values =
                tensors_of(site).map(|(name, _)| convert::to_f32(&self.tensors.get(&name)));
            factors.push((site, decoder.factors(&self.lora, site, values, trainable)));
        }
        Ok(factors)
    }
}

/// Fetches the files of an adapter.
fn download(repository: &mut dyn Repository) -> Result<()> {
    repository.required(CONFIG)?;
    let hint = ".bin weights are not supported";
    repository.first_of(&[WEIGHTS], hint)?;
    repository.optional(&[OURS, CHAT_TEMPLATE])
}

fn parse(fields: &Fields) -> Result<(LoraConfig, Base)> {
    if !fields
        .text("peft_type")?
        .is_none_or(|kind| kind.eq_ignore_ascii_case("lora"))
    {
        return Err(fields.refuse("peft_type", "only LORA adapters are supported"));
    }
    let options = [
        "rank_pattern",
        "alpha_pattern",
        "modules_to_save",
        "fan_in_fan_out",
        "lora_bias",
        "layer_replication",
        "trainable_token_indices",
        "target_parameters",
        "alora_invocation_tokens",
    ];
    // PEFT switches its variants on with keys of these two forms.
    let variant =
        |key: &str| (key.starts_with("use_") && key != "use_rslora") || key.ends_with("_config");
    let unsupported = |key: &&String| match key.as_str() {
        "bias" => fields.get(key).is_some_and(|value| value != "none"),
        // These starts change the base model's own weights.
        "init_lora_weights" => fields
            .get(key)
            .and_then(|value| value.as_str())
            .is_some_and(|start| !["gaussian", "eva", "orthogonal"].contains(&start)),
        "eva_config" => false,
        key => (options.contains(&key) || variant(key)) && fields.is_on(key),
    };
    if let Some(key) = fields.0.keys().find(unsupported) {
        return Err(fields.refuse(
            key,
            "this LoRA option is not supported; merge the adapter with PEFT and load the result",
        ));
    }
    // Where the targets are a plain list for all layers, a missing tensor is a fault. Otherwise the
    // file decides.
    let partial = fields.get("layers_to_transform").is_some() || fields.is_on("exclude_modules");
    let targets = fields
        .texts("target_modules")
        .ok()
        .flatten()
        .filter(|_| !partial)
        .unwrap_or_default();
    let lora = LoraConfig {
        rank: required("r", |key| fields.count(key))?,
        alpha: Some(required("lora_alpha", |key| fields.number(key))?),
        rank_stabilized: fields.flag("use_rslora")?.unwrap_or(false),
        targets: targets.into_iter().map(str::to_owned).collect(),
    };
    lora.check()?;
    let name = fields
        .text("base_model_name_or_path")?
        .unwrap_or_default()
        .to_owned();
    Ok((
        lora,
        Base {
            name,
            revision: fields.text("revision")?.map(str::to_owned),
            sample: Vec::new(),
        },
    ))
}
