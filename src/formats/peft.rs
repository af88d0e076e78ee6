//! LoRA adapters in PEFT's folder format, with one file of ours beside PEFT's two.

use std::path::Path;

use itertools::Itertools;
use serde::{Deserialize, Serialize};

#[cfg(feature = "text")]
use super::generation::GenerationFile;
use super::history::{self, History};
use super::model_files::ModelFiles;
use super::names::{module_name, target_name};
use super::peft_config::{self, PeftConfig};
use super::safetensors;
use super::source::{GENERATION_FILE, RECORD_FORMAT_FILE, Source, TOKENIZER_FILES};
use super::tensors::{StoredTensor, TensorFiles, lines};
use super::wrapper::Prefixes;
use crate::error::{Error, Result, Setting, diagnostic};
use crate::files;
use crate::hub::{Repository, parse_hub_name};
use crate::kernels::cpu::convert;
use crate::model::{
    AdaptedRows, Adapter, Base, Decoder, DecoderConfig, Fingerprint, ParamIds, Revision,
    RopeSettings, Sample, Site, TokenRows,
};
use crate::ops::Host;
use crate::quant::{FloatType, RawTensor, WeightType};
use crate::watcher::Watcher;

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const EXTRAS: &str = "rotary_adapter.json";
/// Version 2 added self-extend. Version 3 has a fingerprint of the whole base in place of a sample
/// of one matrix, and the type that the base was held in.
const VERSION: u32 = 3;
const PREFIX: &str = "base_model.model.";
/// The trained rows of the embedding and of the head. Despite the name they are whole rows.
const ROWS: [&str; 2] = [
    "base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta",
    "base_model.model.lm_head.token_adapter.trainable_tokens_delta",
];

/// PEFT's names and shapes for the two factors of a site.
fn listing(config: &DecoderConfig, site: Site, rank: usize) -> [(String, Vec<usize>); 2] {
    let module = module_name(config, site.place);
    let name = |factor| format!("{PREFIX}{module}.lora_{factor}.weight");
    [
        (name('A'), vec![rank, site.inputs]),
        (name('B'), vec![site.outputs, rank]),
    ]
}

/// The model's own name for a tensor that an adapter holds whole.
fn module_tensor(name: &str) -> Option<String> {
    if name.contains(".lora_") || ROWS.contains(&name) {
        return None;
    }
    let mut name = name.strip_prefix(PREFIX)?.to_owned();
    for wrapper in [".token_adapter", ".base_layer", ".modules_to_save"] {
        name = name.replace(wrapper, "");
    }
    // This is a copy of the base's own.
    (!name.contains(".original_module")).then_some(name)
}

/// An adapter's tensors under the names that they have for a text model. In a multimodal model, PEFT
/// often adapts the towers too. Text leaves those factors at zero, and they are then dropped.
fn for_text_model(all: &TensorFiles) -> TensorFiles {
    let prefixes = Prefixes::of(all.0.keys().filter_map(|name| name.strip_prefix(PREFIX)));
    all.renamed(|name| {
        if let Some(own) = name
            .strip_prefix(PREFIX)
            .and_then(|rest| prefixes.unwrap(rest))
        {
            return Some(format!("{PREFIX}{own}"));
        }
        let up = all.0.get(&name.replace(".lora_A.", ".lora_B."));
        let is_zero = name.contains(".lora_") && up.is_some_and(StoredTensor::is_zero);
        (!is_zero).then(|| name.to_owned())
    })
}

/// Writes the adapter that is on `decoder`. PEFT's config comes last, so a folder that has it is
/// whole.
pub(crate) fn write(
    decoder: &Decoder,
    folder: &Path,
    float: FloatType,
    param_ids: ParamIds,
) -> Result<()> {
    let adapter = decoder.adapter().expect("the caller checked it");
    let mut names = Vec::new();
    let mut tensors = Vec::new();
    for (site, lora) in &adapter.factors {
        names.extend(listing(decoder.config(), *site, adapter.config.rank));
        tensors.extend([lora.down.val(), lora.up.val()]);
    }
    let rows = [&adapter.rows.embedding, &adapter.rows.head];
    let matrices = [decoder.embedding(), decoder.head()];
    for ((name, rows), matrix) in ROWS.iter().zip(rows).zip(matrices) {
        if let Some(rows) = rows {
            let values = matrix.embed(&rows.ids);
            names.push((name.to_string(), values.dims().to_vec()));
            tensors.push(values);
        }
    }
    if decoder.origin.base.is_wrapped {
        for (name, _) in &mut names {
            *name = format!("{PREFIX}{}", Prefixes::MODULES.wrap(&name[PREFIX.len()..]));
        }
    }
    safetensors::write(&folder.join(WEIGHTS), &names, float, |index| {
        RawTensor::from_f32(Host::read(&tensors[index]).to_vec(), names[index].1.clone())
    })?;
    let extras = Extras {
        version: VERSION,
        base_sample: Vec::new(),
        base_fingerprint: adapter.base.fingerprint.clone(),
        base_type: adapter.base_type.map(|held| held.to_string()),
        rope: adapter.rope.clone(),
    };
    // On one line, as it has thousands of numbers.
    let text = serde_json::to_string(&extras).expect("it is plain data");
    files::write(&folder.join(EXTRAS), text)?;
    History::new(adapter.records.clone(), param_ids).write(folder)?;
    let config = peft_config::describe(&adapter, decoder);
    files::write_json(&folder.join(CONFIG), &config)
}

/// What PEFT's format has no place for.
#[derive(Default, Serialize, Deserialize)]
struct Extras {
    version: u32,
    #[serde(default, skip_serializing)]
    base_sample: Vec<f32>,
    #[serde(default)]
    base_fingerprint: Fingerprint,
    /// As `WeightType` spells it.
    base_type: Option<String>,
    rope: Option<RopeSettings>,
}

/// An adapter folder that has been read.
pub(crate) struct AdapterFolder {
    pub(crate) files: ModelFiles,
    pub(crate) peft: PeftConfig,
    pub(crate) rope: Option<RopeSettings>,
    /// The type that the base was rounded to at load, while this was trained.
    pub(crate) base_type: Option<WeightType>,
    pub(crate) history: History,
    /// The factors and the rows.
    tensors: TensorFiles,
    /// What it holds whole, under the model's own names.
    pub(super) modules: TensorFiles,
}

impl AdapterFolder {
    pub(crate) fn open(source: &Source, watcher: &dyn Watcher) -> Result<Self> {
        if source.is_gguf() {
            let hint = diagnostic!("an adapter is a PEFT folder; a GGUF file can only be the {}"; Setting::Model);
            return Err(Error::file(&source.name, hint));
        }
        let (files, _) = source.open(download, watcher)?;
        if let Some(missing) = [CONFIG, WEIGHTS].into_iter().find(|name| !files.has(name)) {
            let message =
                format!("no {missing} here; expected a PEFT adapter saved as safetensors");
            return Err(Error::file(&files.path, message));
        }
        let mut peft = files.parse(CONFIG, PeftConfig::parse)?;
        let path = files.path_of(EXTRAS);
        let extras: Extras = if files.has(EXTRAS) {
            files::parse_versioned(&files.text(EXTRAS)?, VERSION, &path)?
        } else {
            Extras::default()
        };
        peft.base.fingerprint = extras.base_fingerprint;
        if !extras.base_sample.is_empty() {
            let values = extras.base_sample;
            peft.base.fingerprint.samples = vec![Sample { values, bits: None }];
        }
        let base_type = extras.base_type.as_deref().map(str::parse).transpose();
        let all = TensorFiles::parse(&files.content(WEIGHTS)?, &files.path_of(WEIGHTS))?;
        let all = for_text_model(&all);
        let is_own =
            |name: &str| module_tensor(name).is_none() && !name.contains(".original_module");
        Ok(Self {
            tensors: all.renamed(|name| is_own(name).then(|| name.to_owned())),
            modules: all.renamed(module_tensor),
            base_type: base_type.map_err(|error: Error| error.in_file(&path))?,
            history: History::read(&files)?,
            files,
            peft,
            rope: extras.rope,
        })
    }

    /// The end tokens that it adds to those of its base.
    #[cfg(feature = "text")]
    pub(crate) fn end_tokens(&self) -> Result<Vec<u32>> {
        if !self.files.has(GENERATION_FILE) {
            return Ok(Vec::new());
        }
        let file = self.files.parse(GENERATION_FILE, GenerationFile::parse)?;
        Ok(file.end_tokens)
    }

    /// Whether it replaces whole modules of its base.
    pub(crate) fn has_modules(&self) -> bool {
        !self.modules.0.is_empty()
    }

    /// Whether `modules_to_save` names the module of this tensor.
    #[cfg(feature = "text")]
    pub(super) fn saves(&self, tensor: &str) -> bool {
        let (module, _) = tensor.rsplit_once('.').unwrap_or_default();
        let mut names = self.peft.modules.iter();
        names.any(|name| module == name || module.ends_with(&format!(".{name}")))
    }

    /// Whether the head has trained rows of its own. Where a `tied` head is given the same tokens as
    /// the embedding, PEFT has the two share their rows.
    pub(super) fn has_head_rows(&self, tied: bool) -> bool {
        let [embedding, head] = &self.peft.tokens;
        let is_shared = tied && head == embedding;
        !head.is_empty() && !is_shared
    }

    /// Refuses a model that is known not to be this adapter's base, though its shapes may fit.
    pub(crate) fn check_base(&self, model: &Base, watcher: &dyn Watcher) -> Result<()> {
        let base = &self.peft.base;
        let other = if base.fingerprint.samples.is_empty() {
            let on_hub = |name: &str| parse_hub_name(name).is_some() && !Path::new(name).exists();
            on_hub(&base.name)
                && model.revision.is_some()
                && !base.name.eq_ignore_ascii_case(&model.name)
        } else {
            !base.fingerprint.matches(&model.fingerprint)
        };
        if other {
            return Err(self.another_base(model));
        }
        if base.fingerprint.is_blurred_beside(&model.fingerprint) {
            watcher.note(&format!(
                "warning: this adapter is for {}, and is put on {}; one of them has too few bits to tell a model \
                 from its relatives, such as a base from its instruct version",
                base.name, model.name
            ));
        }
        Ok(())
    }

    /// Refuses an adapter for Granite 4.0, which GGUF stores as Granite 3, with other matrices.
    #[cfg(feature = "text")]
    pub(super) fn check_fits_gguf(&self) -> Result<()> {
        if !self
            .tensors
            .0
            .keys()
            .any(|name| name.contains(".shared_mlp."))
        {
            return Ok(());
        }
        let message = format!(
            "GGUF splits the feed-forward matrices that this adapter is for; load it on {}, and export that for \
             a GGUF file",
            self.peft.base.name
        );
        Err(Error::file(&self.files.path, message))
    }

    pub(super) fn another_base(&self, model: &Base) -> Error {
        let [ours, theirs] = [&self.peft.base, model].map(|base| match base.name.as_str() {
            "" => "a model that no folder holds",
            name => name,
        });
        let hint = diagnostic!("load that one, or set {} to apply it anyway"; Setting::AnyBase);
        Error::file(
            &self.files.path,
            diagnostic!("this adapter is for another base ({ours}), not for {theirs} as it is; {}"; hint),
        )
    }

    /// `config` with the RoPE that the adapter was trained under.
    #[cfg(feature = "text")]
    pub(crate) fn adjust(&self, config: &DecoderConfig) -> Result<DecoderConfig> {
        let Some(rope) = &self.rope else {
            return Ok(config.clone());
        };
        let config = config.clone().with_rope_settings(rope);
        let path = self.files.path_of(EXTRAS);
        config.check().map_err(|error| error.in_file(&path))?;
        Ok(config)
    }

    /// The adapter, with its shapes checked against `decoder` and on its device.
    pub(crate) fn adapter(&self, decoder: &Decoder, trainable: bool) -> Result<Adapter> {
        let PeftConfig { lora, base, .. } = &self.peft;
        let mut tokens = self.peft.tokens.clone();
        if !self.has_head_rows(decoder.config().tied) {
            tokens[1].clear();
        }
        let config = decoder.config();
        let tensors_of = |site: Site| listing(config, site, lora.rank);
        let mut sites = config.sites();
        sites.retain(|&site| {
            let is_stored = |(name, _): &(String, _)| self.tensors.0.contains_key(name);
            lora.targets.contains(&target_name(config, site))
                || tensors_of(site).iter().any(is_stored)
        });
        let mut needed = Vec::from_iter(sites.iter().copied().flat_map(tensors_of));
        let width = decoder.config().attention.width;
        for (name, ids) in ROWS.iter().zip(&tokens).filter(|(_, ids)| !ids.is_empty()) {
            needed.push((name.to_string(), vec![ids.len(), width]));
        }
        let unused = self
            .tensors
            .others(&needed)
            // Some versions of PEFT save a tied head's rows a second time.
            .filter(|name| *name != ROWS[1] || !decoder.config().tied)
            .map(|name| format!("{name} is not LoRA on a projection of the text model's blocks"));
        let mut faults = lines(&Vec::from_iter(unused));
        faults.extend(self.tensors.check(&needed).err());
        if !faults.is_empty() || sites.is_empty() {
            let name = &base.name;
            let message = format!("does not fit this model (its base is {name:?}):{faults}");
            return Err(Error::file(&self.files.path_of(WEIGHTS), message));
        }
        let mut lora = lora.clone();
        if decoder.origin.base.is_wrapped && sites.len() < config.sites().len() {
            // The file has them as a pattern.
            let names = sites.iter().map(|&site| target_name(config, site));
            lora.targets = names.unique().collect();
        }
        let mut factors = Vec::new();
        for site in sites {
            let values =
                tensors_of(site).map(|(name, _)| convert::to_f32(&self.tensors.get(&name)));
            factors.push((site, decoder.factors(&lora, site, values, trainable)));
        }
        let rows_of = |index: usize, weight| {
            let ids = &tokens[index];
            if ids.is_empty() {
                return Ok(None);
            }
            let values = convert::to_f32(&self.tensors.get(ROWS[index]));
            let rows = TokenRows::new(weight, ids, Some(values), trainable);
            rows.map(Some)
                .map_err(|error| error.in_file(&self.files.path_of(CONFIG)))
        };
        let rows = AdaptedRows {
            embedding: rows_of(0, decoder.embedding().weight)?,
            head: rows_of(1, decoder.head().weight)?,
        };
        Ok(Adapter {
            config: lora,
            factors,
            rows,
            base: decoder.base(),
            rope: self.rope.clone(),
            base_type: self.base_type,
            records: self.history.records.clone(),
            revision: Revision::new(),
        })
    }
}

/// Fetches the files of an adapter.
fn download(repository: &mut dyn Repository) -> Result<()> {
    repository.required(CONFIG)?;
    let hint = ".bin weights are not supported";
    repository.first_of(&[WEIGHTS], hint)?;
    repository.optional(&[EXTRAS, history::FILE, GENERATION_FILE, RECORD_FORMAT_FILE])?;
    repository.optional(&TOKENIZER_FILES)
}
