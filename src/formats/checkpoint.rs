//! A model folder or a GGUF file: its config and its tensors.

#[cfg(feature = "text")]
use std::path::Path;

use burn::tensor::Device;

use super::config::{self, ConfigFile};
#[cfg(feature = "text")]
use super::generation::GenerationFile;
use super::gguf;
use super::history::{self, History};
use super::model_files::{Kind, ModelFiles};
use super::names::{self, EMBEDDING, HEAD, tensor_name};
#[cfg(feature = "text")]
use super::peft::AdapterFolder;
use super::safetensors::{self, INDEX, SINGLE};
use super::source::{GENERATION_FILE, RECORD_FORMAT_FILE, Source, TOKENIZER_FILES};
use super::tensors::TensorFiles;
#[cfg(feature = "text")]
use super::tensors::lines;
use super::wrapper::{PROCESSOR_FILES, Prefixes};
use crate::error::{Error, Result};
use crate::files::folder_of;
use crate::hub::Repository;
#[cfg(feature = "text")]
use crate::kernels::cpu::matrix::Matrix;
#[cfg(feature = "text")]
use crate::model::Checksums;
use crate::model::{Base, Decoder, DecoderConfig, SAMPLE, Sample, Slot};
use crate::nn::{Mode, Spec};
#[cfg(feature = "text")]
use crate::ops::{matrix_checksum, stores};
use crate::quant::{BlockFormat, Format, WeightType};
#[cfg(feature = "text")]
use crate::quant::{FloatType, RawTensor};
use crate::watcher::Watcher;

/// A model folder or a GGUF file, whose config has been read and whose tensors have been checked
/// against it. It may be on disk, on the hub or [in memory](Source::from_files).
///
/// ```no_run
/// use rotary_lm::{Backend, Checkpoint, Source, WeightType};
///
/// let checkpoint = Checkpoint::open(&Source::new("HuggingFaceTB/SmolLM2-135M"), &())?;
/// let decoder = checkpoint.load(WeightType::Auto, &Backend::Auto.open()?.device)?;
/// println!("{:?}", decoder.log_probs(&[504, 3426, 314])?);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
pub struct Checkpoint {
    #[cfg_attr(not(feature = "text"), expect(dead_code, reason = "for the tokenizer"))]
    pub(crate) files: ModelFiles,
    pub(crate) file: ConfigFile,
    pub(crate) base: Base,
    history: History,
    tensors: TensorFiles,
}

impl Checkpoint {
    /// Finds the model, downloading it if need be. Every missing or misshapen tensor is reported in
    /// one error.
    pub fn open(source: &Source, watcher: &dyn Watcher) -> Result<Self> {
        let (files, mut base) = source.open(download, watcher)?;
        let (file, tensors) = match files.gguf() {
            Some(gguf) => gguf::open_model(gguf).map_err(|error| error.in_file(&files.path))?,
            None => open_folder(&files, watcher)?,
        };
        base.is_wrapped = file.wrapper.is_some();
        for spec in file.decoder.sampled_matrices() {
            let name = tensor_name(&file.decoder, &spec);
            let bits = match tensors.0[&name].format {
                Ok(Format::Blocks(BlockFormat::Gguf(kind))) => Some(kind.layout().bits),
                _ => None,
            };
            let values = first_values(&tensors, &name);
            base.fingerprint.samples.push(Sample { values, bits });
        }
        Ok(Self {
            history: History::read(&files)?,
            files,
            file,
            base,
            tensors,
        })
    }

    /// The model's sizes and settings.
    pub fn config(&self) -> &DecoderConfig {
        &self.file.decoder
    }

    /// The model with frozen weights. On a CPU, floats are read in place from the mapped
    /// file, so writing to that makes every later pass an error. Emptying it in the middle of a pass
    /// raises SIGBUS. Renaming another file over it is harmless. Burn still sees every weight: one is
    /// widened to f32 when it is read, and stays so only if it is changed or unfrozen.
    pub fn load(&self, weight_type: WeightType, device: &Device) -> Result<Decoder> {
        self.build(self.config(), Mode::Frozen(weight_type), device)
    }

    /// The model with every weight as a trainable f32 parameter.
    pub fn load_trainable(&self, device: &Device) -> Result<Decoder> {
        self.build(self.config(), Mode::Trainable, device)
    }

    /// The model with the RoPE of `config`.
    pub(crate) fn build(
        &self,
        config: &DecoderConfig,
        mode: Mode,
        device: &Device,
    ) -> Result<Decoder> {
        let own = self.config();
        let stored = |spec: &Spec<Slot>| self.format(spec);
        let files = self.tensors.files();
        files.check()?;
        let mut decoder = own.build(self.base.clone(), mode, &stored, device, |spec| {
            self.tensors.get(&tensor_name(own, spec))
        })?;
        files.check()?;
        decoder.origin.files = files;
        decoder.set_rope(&config.rope_settings())?;
        decoder.origin.merged_adapters = self.history.merged_adapters.clone();
        decoder.origin.records = self.history.records.clone();
        decoder.set_param_ids(&self.history.param_ids);
        Ok(decoder)
    }

    /// How the file holds one of the config's specs.
    pub(crate) fn format(&self, spec: &Spec<Slot>) -> Format {
        self.tensors.0[&tensor_name(self.config(), spec)].format()
    }
}

#[cfg(feature = "text")]
impl Checkpoint {
    /// The end tokens and the sampling defaults. The end tokens of `config.json` always count.
    pub(crate) fn generation(&self) -> Result<GenerationFile> {
        let in_config = |error: Error| error.in_file(&self.files.path_of(config::NAME));
        if let Some(gguf) = self.files.gguf() {
            return gguf::read_generation(&gguf.metadata).map_err(in_config);
        }
        let mut file = if self.files.has(GENERATION_FILE) {
            self.files.parse(GENERATION_FILE, GenerationFile::parse)?
        } else {
            GenerationFile::from_config(&self.file.fields).map_err(in_config)?
        };
        let wrapper = self.file.wrapper.iter().map(|own| &own.fields);
        for fields in wrapper.chain([&self.file.fields]) {
            file.add_end_tokens(fields.ids("eos_token_id").map_err(in_config)?);
        }
        Ok(file)
    }

    /// Puts the modules that an adapter holds whole in place of the model's own. They may have a
    /// larger vocabulary, or untie the head from the embedding.
    pub(crate) fn take_modules(&mut self, adapter: &AdapterFolder) -> Result<()> {
        let modules = &adapter.modules;
        let config = &mut self.file.decoder;
        // PEFT trains a copy of one of a tied pair, and leaves the other as it was.
        let has_own_rows = adapter.has_head_rows(config.tied);
        if config.tied && (adapter.saves(EMBEDDING) || adapter.saves(HEAD) || has_own_rows) {
            let copy = self.tensors.0[EMBEDDING].clone();
            self.tensors.0.insert(HEAD.to_owned(), copy);
            config.tied = false;
        }
        self.tensors.0.extend(modules.0.clone());
        config.tied = config.tied && self.tensors.merge_tied(EMBEDDING, HEAD);
        if let Some([rows, _]) = modules.0.get(EMBEDDING).map(|own| &own.shape[..]) {
            config.vocab_size = *rows;
        }

        let mut needed = names::listing(config);
        // GGUF has another shape for a convolution's filter, which has been checked already.
        needed.retain(|(name, shape)| {
            shape.len() < 3 || modules.0.contains_key(name) || adapter.saves(name)
        });
        let mut faults = Vec::new();
        for name in modules.others(&needed).filter(|name| *name != HEAD) {
            faults.push(format!("{name} is not part of it"));
        }
        for (name, _) in &needed {
            if adapter.saves(name) && !modules.0.contains_key(name) {
                faults.push(format!(
                    "{name} is missing, though modules_to_save names it"
                ));
            }
        }
        let mut faults = lines(&faults);
        faults.extend(self.tensors.check(&needed).err());
        if !faults.is_empty() {
            let message = format!("does not fit this model:{faults}");
            return Err(Error::file(&adapter.files.path, message));
        }
        Ok(())
    }

    /// Refuses an adapter that is known to be for other weights.
    pub(crate) fn check_adapter(
        &self,
        adapter: &AdapterFolder,
        watcher: &dyn Watcher,
    ) -> Result<()> {
        if self.files.gguf().is_some() {
            adapter.check_fits_gguf()?;
        }
        adapter.check_base(&self.base, watcher)?;
        let [wanted, own] = [&adapter.peft.base, &self.base].map(|base| &base.fingerprint);
        if self.files.gguf().is_none()
            && wanted.differs_elsewhere(own, self.float_type(), || self.checksums())
        {
            return Err(adapter.another_base(&self.base));
        }
        Ok(())
    }

    fn checksums(&self) -> Vec<u64> {
        let listing = names::listing(self.config());
        let checksum =
            |(name, _): &(String, _)| matrix_checksum(Matrix::of(&self.tensors.get(name)));
        listing.iter().map(checksum).collect()
    }

    /// Reads the whole file for a checksum of each tensor's values. An adapter that is then trained
    /// on it records them, unless it is GGUF, whose converters round some values.
    pub(crate) fn read_checksums(&mut self) -> Vec<u64> {
        let tensors = self.checksums();
        if self.files.gguf().is_none() {
            self.base.fingerprint.checksums = Some(Checksums {
                stored_as: self.float_type(),
                tensors: tensors.clone(),
            });
        }
        tensors
    }

    /// A few values of every tensor, by which runs of format versions 1 and 2 know their model.
    pub(crate) fn samples(&self) -> impl Iterator<Item = Vec<f32>> {
        let listing = names::listing(self.config());
        let names = listing.into_iter().map(|(name, _)| name);
        names.map(|name| first_values(&self.tensors, &name))
    }

    /// The type of the embedding in the file, or f32 if that is quantized.
    pub(crate) fn float_type(&self) -> FloatType {
        match self.tensors.0[EMBEDDING].format() {
            Format::Float(float) => float,
            Format::Blocks(_) => FloatType::F32,
        }
    }

    /// The formats of the tensors that the file holds quantized, in the order that they appear.
    pub(crate) fn quantized_formats(&self) -> Vec<Format> {
        let mut formats = Vec::new();
        for spec in self.config().specs() {
            let format = self.format(&spec);
            if matches!(format, Format::Blocks(_)) && !formats.contains(&format) {
                formats.push(format);
            }
        }
        formats
    }

    /// What to tell the user if this device cannot hold the weights as asked.
    pub(crate) fn conversion(&self, weight_type: WeightType, device: &Device) -> Option<String> {
        let is_missing = |&format: &Format| !stores(device, format);
        if weight_type == WeightType::Auto && self.quantized_formats().iter().any(is_missing) {
            return Some(
                "this backend has no quantized weights, so they are held as f32".to_owned(),
            );
        }
        let wanted = match weight_type {
            WeightType::Auto => self.float_type(),
            WeightType::Float(float) => float,
            WeightType::Q8 | WeightType::Q4 => return None,
        };
        let widened = wanted != FloatType::F32 && !stores(device, Format::Float(wanted));
        widened.then(|| {
            format!("this backend has no {wanted} x f32 matmul, so the weights are held as f32")
        })
    }
}

fn open_folder(files: &ModelFiles, watcher: &dyn Watcher) -> Result<(ConfigFile, TensorFiles)> {
    safetensors::check_present(files)?;
    let mut file = files.parse(config::NAME, ConfigFile::parse)?;
    let all = TensorFiles::open_model(files)?;
    let mut tensors = of_text_model(&all);
    if file.decoder.tied && !tensors.merge_tied(EMBEDDING, HEAD) {
        watcher.note("the config ties the head to the embedding, but the file holds a different head: using it");
        file.decoder.tied = false;
    }
    let needed = names::listing(&file.decoder);
    let mismatch = |faults| Error::file(&files.path, format!("does not match its config:{faults}"));
    tensors.check(&needed).map_err(mismatch)?;
    if let Some(wrapper) = &mut file.wrapper {
        wrapper.keep_rest(files, &all, &needed)?;
        return Ok((file, tensors));
    }
    let mut unused = Vec::from_iter(tensors.others(&needed));
    unused.retain(|name| !name.ends_with("inv_freq"));
    if let [first, ..] = unused[..] {
        watcher.note(&format!(
            "{} tensors are not part of this config and go unused, such as {first}",
            unused.len()
        ));
    }
    Ok((file, tensors))
}

/// A folder's tensors, with those of its text model under the names that they have in a text model alone.
fn of_text_model(all: &TensorFiles) -> TensorFiles {
    let names = || all.0.keys().map(String::as_str);
    let prefixes = Prefixes::of(names());
    // A bare `LlamaModel` saves its tensors without the prefix.
    let is_bare = !names().any(|name| name.contains("model."));
    all.renamed(|name| match prefixes.unwrap(name) {
        None if is_bare => Some(format!("model.{name}")),
        own => own.or(Some(name.to_owned())),
    })
}

/// Fetches the files of a model.
fn download(repository: &mut dyn Repository) -> Result<()> {
    // An unsupported model is refused before its weights are downloaded.
    let gguf = "name a GGUF file as OWNER/NAME/FILE.gguf";
    let hint = format!("check the name and the revision, or {gguf}");
    let path = repository.first_of(&[config::NAME], &hint)?;
    let files = ModelFiles::new(folder_of(&path), Kind::Folder);
    if files
        .parse(config::NAME, ConfigFile::parse)?
        .wrapper
        .is_some()
    {
        repository.optional(&PROCESSOR_FILES)?;
    }
    let hint = format!(".bin weights are not supported; {gguf}");
    let weights = repository.first_of(&[SINGLE, INDEX], &hint)?;
    if weights.ends_with(INDEX) {
        for shard in safetensors::shard_names(&files)? {
            repository.required(&shard)?;
        }
    }
    repository.optional(&[GENERATION_FILE, history::FILE, RECORD_FORMAT_FILE])?;
    repository.optional(&TOKENIZER_FILES)
}

fn first_values(tensors: &TensorFiles, name: &str) -> Vec<f32> {
    let mut row = tensors.0[name].first_row();
    row.truncate(SAMPLE);
    row
}

/// Writes `model.safetensors`, with any LoRA merged in, one tensor at a time. The rest of a multimodal
/// checkpoint is copied.
#[cfg(feature = "text")]
pub(crate) fn write_weights(
    decoder: &Decoder,
    file: &ConfigFile,
    folder: &Path,
    float: FloatType,
) -> Result<()> {
    let specs = decoder.config().specs();
    let mut listing = names::listing(decoder.config());
    let mut copies = TensorFiles::default();
    if let Some(wrapper) = &file.wrapper {
        for (name, _) in &mut listing {
            *name = wrapper.prefixes.wrap(name);
        }
        copies = wrapper.tensors.clone();
        wrapper.write_processor_files(folder)?;
    }
    let check_files = || decoder.check_files().and(copies.files().check());
    let runs = |index: usize| {
        let cols = *specs[index].shape.last().expect("it has an axis");
        decoder.values_in_runs(&specs[index]).map(move |values| {
            let shape = vec![values.len() / cols, cols];
            RawTensor::from_f32(values, shape)
        })
    };
    check_files()?;
    safetensors::write_with_copies(&folder.join(SINGLE), &listing, float, runs, &copies)?;
    check_files()
}
