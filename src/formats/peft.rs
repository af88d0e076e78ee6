//! LoRA adapters in PEFT's folder format, with one file of ours beside PEFT's two.

use std::path::{Path, PathBuf};

use burn::module::{Param, ParamId};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::family::{module_name, short_name};
use super::safetensors::{self, TensorFiles};
use super::source::{CHAT_TEMPLATE, Source};
use crate::error::{Error, Result, ensure};
use crate::files;
use crate::hub::{Repository, parse_hub_name};
use crate::json::{Fields, required};
use crate::kernels::cpu::convert;
use crate::model::{Decoder, DecoderConfig, Lora, Part, Role, Slot};
use crate::ops::{Host, upload};
use crate::quant::{FloatType, RawTensor};
use crate::rope::RotaryEncodingConfig;
use crate::watcher::Watcher;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const OURS: &str = "rotary_adapter.json";
const VERSION: u32 = 1;
/// How many of the base's weights an adapter records.
pub(super) const SAMPLE: usize = 32;

/// The shape of a new LoRA adapter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LoraConfig {
    /// The inner size of the two thin products.
    pub rank: usize,
    /// The update is scaled by `alpha / rank`. Twice the rank if not given.
    pub alpha: Option<f64>,
    /// Scales by `alpha / sqrt(rank)` instead (rsLoRA).
    pub rank_stabilized: bool,
    /// Projections by their Hugging Face names, such as `q_proj`. Empty means every projection of the blocks.
    pub targets: Vec<String>,
}

impl Default for LoraConfig {
    fn default() -> Self {
        Self {
            rank: 8,
            alpha: None,
            rank_stabilized: false,
            targets: Vec::new(),
        }
    }
}

impl std::fmt::Display for LoraConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let targets = if self.targets.is_empty() {
            "all projections".to_owned()
        } else {
            self.targets.join(", ")
        };
        write!(
            f,
            "rank {}, alpha {}{} on {targets}",
            self.rank,
            self.alpha(),
            if self.rank_stabilized { ", rsLoRA" } else { "" }
        )
    }
}

/// A projection of a block: its index, its part and its `[out, in]`.
type Site = (usize, Part, [usize; 2]);

fn sites(config: &DecoderConfig) -> impl Iterator<Item = Site> {
    config
        .specs()
        .into_iter()
        .filter_map(|spec| match (spec.slot, spec.role) {
            (Slot::Block(index, part), Role::Matrix) => {
                Some((index, part, [spec.shape[0], spec.shape[1]]))
            }
            _ => None,
        })
}

impl LoraConfig {
    fn alpha(&self) -> f64 {
        self.alpha.unwrap_or(2.0 * self.rank as f64)
    }

    fn check(&self) -> Result<()> {
        ensure!(
            (1..=4096).contains(&self.rank),
            "the LoRA rank must be from 1 to 4096, not {}",
            self.rank
        );
        ensure!(
            self.alpha() > 0.0 && self.alpha().is_finite(),
            "LoRA's alpha must be above 0, not {}",
            self.alpha()
        );
        Ok(())
    }

    /// PEFT's names and shapes for the two factors of a site.
    fn listing(&self, (index, part, [outputs, inputs]): Site) -> [(String, Vec<usize>); 2] {
        let name = |factor| {
            format!(
                "base_model.model.{}.lora_{factor}.weight",
                module_name(Slot::Block(index, part))
            )
        };
        [
            (name('A'), vec![self.rank, inputs]),
            (name('B'), vec![outputs, self.rank]),
        ]
    }

    fn set(
        &self,
        decoder: &mut Decoder,
        (index, part, [outputs, inputs]): Site,
        [down, up]: [Vec<f32>; 2],
        trainable: bool,
    ) {
        let device = decoder.device();
        let [down, up] = [
            upload(down, [self.rank, inputs], &device),
            upload(up, [outputs, self.rank], &device),
        ]
        .map(|factor| {
            if trainable {
                Param::from_tensor(factor)
            } else {
                Param::initialized(ParamId::new(), factor)
            }
        });
        let divisor = if self.rank_stabilized {
            (self.rank as f64).sqrt()
        } else {
            self.rank as f64
        };
        decoder.blocks[index].projection_mut(part).lora = Some(Lora {
            down,
            up,
            scale: (self.alpha() / divisor) as f32,
        });
    }

    /// Gives `decoder` new trainable factors, started as PEFT starts them: the model's output does not change.
    pub(crate) fn attach_new(&self, decoder: &mut Decoder, seed: u64) -> Result<()> {
        self.check()?;
        let all: Vec<Site> = sites(decoder.config()).collect();
        let known: Vec<&str> = all
            .iter()
            .filter(|site| site.0 == 0)
            .map(|site| short_name(site.1))
            .collect();
        let everything = self.targets.is_empty() || self.targets == ["all-linear"];
        for target in self.targets.iter().filter(|_| !everything) {
            let known_list = known.join(", ");
            let hint = "the head and the embedding are trained only by --full";
            ensure!(
                known.contains(&&**target),
                "LoRA cannot target {target:?}; this model has {known_list} ({hint})"
            );
        }
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        for site in all
            .into_iter()
            .filter(|site| everything || self.targets.iter().any(|t| t == short_name(site.1)))
        {
            let [outputs, inputs] = site.2;
            let bound = (inputs as f32).sqrt().recip();
            let down = (0..self.rank * inputs)
                .map(|_| generator.random_range(-bound..bound))
                .collect();
            self.set(decoder, site, [down, vec![0.0; outputs * self.rank]], true);
        }
        Ok(())
    }

    /// Writes `decoder`'s factors. PEFT's config comes last, so a folder that has it is whole.
    pub(crate) fn write(
        &self,
        decoder: &Decoder,
        base: &Base,
        new_rope: bool,
        folder: &Path,
        float: FloatType,
    ) -> Result<()> {
        let config = decoder.config();
        let adapted: Vec<(Site, &Lora)> = sites(config)
            .filter_map(|site| {
                Some((
                    site,
                    decoder.blocks[site.0].projection(site.1).lora.as_ref()?,
                ))
            })
            .collect();
        let listing: Vec<_> = adapted
            .iter()
            .flat_map(|(site, _)| self.listing(*site))
            .collect();
        safetensors::write(&folder.join(WEIGHTS), &listing, float, |i| {
            let lora = adapted[i / 2].1;
            RawTensor::from_f32(
                Host::take([&lora.down, &lora.up][i % 2].val()).to_vec(),
                listing[i].1.clone(),
            )
        })?;
        let rope = new_rope.then(|| SavedRope {
            encoding: config.attention.rope_config(),
            max_length: config.max_length,
        });
        files::write_json(
            &folder.join(OURS),
            &Ours {
                version: VERSION,
                base_sample: base.sample.clone(),
                rope,
            },
        )?;

        let mut targets: Vec<&str> = adapted.iter().map(|(site, _)| short_name(site.1)).collect();
        targets.sort_unstable();
        targets.dedup();
        let targets = match adapted.len() == targets.len() * config.layers {
            true => json!(targets),
            false => adapted
                .iter()
                .map(|(site, _)| module_name(Slot::Block(site.0, site.1)))
                .collect(),
        };
        let alpha = if self.alpha().fract() == 0.0 {
            json!(self.alpha() as u64)
        } else {
            json!(self.alpha())
        };
        let peft = json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM",
            "base_model_name_or_path": base.name, "revision": base.revision,
            "r": self.rank, "lora_alpha": alpha, "use_rslora": self.rank_stabilized, "target_modules": targets,
            "lora_dropout": 0.0, "bias": "none", "inference_mode": true,
        });
        files::write_json(&folder.join(CONFIG), &peft)
    }
}

/// Which model an adapter belongs to.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Base {
    pub(crate) name: String,
    pub(crate) revision: Option<String>,
    /// A few weights, which identify the model wherever it is kept and in whichever float type.
    pub(crate) sample: Vec<f32>,
}

#[derive(Default, Serialize, Deserialize)]
struct Ours {
    version: u32,
    base_sample: Vec<f32>,
    /// What PEFT's format has no place for.
    rope: Option<SavedRope>,
}

#[derive(Serialize, Deserialize)]
struct SavedRope {
    encoding: RotaryEncodingConfig,
    max_length: usize,
}

/// An adapter folder that has been read.
pub(crate) struct Adapter {
    pub(crate) folder: PathBuf,
    pub(crate) lora: LoraConfig,
    pub(crate) base: Base,
    rope: Option<SavedRope>,
    tensors: TensorFiles,
}

impl Adapter {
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
            // Rounding to bf16 moves a weight by less than 0.4%.
            let near = |(a, b): (&f32, &f32)| (a - b).abs() <= 0.01 * a.abs() + 1e-7;
            self.base.sample.len() != model.sample.len()
                || !self.base.sample.iter().zip(&model.sample).all(near)
        };
        if !other {
            return Ok(());
        }
        let ours = &self.base.name;
        let theirs = &model.name;
        let hint = "load that one, or pass --any-base to apply it anyway";
        Err(Error::file(
            &self.folder,
            format!("this adapter is for another base ({ours}), not for {theirs} as it is; {hint}"),
        ))
    }

    /// `config` with the RoPE that the adapter was trained under.
    pub(crate) fn adjust(&self, config: &DecoderConfig) -> Result<DecoderConfig> {
        let mut config = config.clone();
        if let Some(rope) = &self.rope {
            config.attention.rope = Some(rope.encoding.clone());
            config.max_length = rope.max_length;
            config
                .check()
                .map_err(|error| error.in_file(&self.folder.join(OURS)))?;
        }
        Ok(config)
    }

    pub(crate) fn attach(&self, decoder: &mut Decoder, trainable: bool) -> Result<()> {
        let present = |site: &Site| {
            self.lora
                .targets
                .iter()
                .any(|target| target == short_name(site.1))
                || self
                    .lora
                    .listing(*site)
                    .iter()
                    .any(|(name, _)| self.tensors.contains(name))
        };
        let adapted: Vec<Site> = sites(decoder.config()).filter(present).collect();
        let needed: Vec<_> = adapted
            .iter()
            .flat_map(|site| self.lora.listing(*site))
            .collect();
        let unused = self
            .tensors
            .others(&needed)
            .map(|name| format!("{name} is not LoRA on a projection of a block"));
        let faults = safetensors::lines(&Vec::from_iter(unused))
            + &self.tensors.check(&needed).err().unwrap_or_default();
        if !faults.is_empty() || adapted.is_empty() {
            let message = format!(
                "does not fit this model (its base is {:?}):{faults}",
                self.base.name
            );
            return Err(Error::file(&self.folder.join(WEIGHTS), message));
        }
        for site in adapted {
            let factors = self
                .lora
                .listing(site)
                .map(|(name, _)| convert::to_f32(&self.tensors.get(&name)));
            self.lora.set(decoder, site, factors, trainable);
        }
        Ok(())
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
    // Where the targets are a plain list for all layers, a missing tensor is a fault. Otherwise the file decides.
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
