//! A decoder together with its tokenizer and settings: what a model folder holds, loaded.

use std::path::Path;

use burn::tensor::Device;

use crate::error::{Result, ensure, invalid};
use crate::files;
use crate::formats::{
    self, Adapter, Base, Checkpoint, GenerationFile, LoraConfig, ModelFile, Source,
};
use crate::model::{Decoder, DecoderConfig, Holding, RopeOverride};
use crate::quant::{FloatType, WeightType};
use crate::rope::RopeScaling;
use crate::text::{ChatTemplate, Tokenizer};
use crate::watcher::Watcher;

/// What to load, and what to change about it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The model. If absent, it is the base that the adapter records.
    pub model: Option<Source>,
    /// A PEFT LoRA adapter.
    pub adapter: Option<Source>,
    /// Applies the adapter even if it was trained on other weights of the same shape.
    pub any_base: bool,
    /// How frozen weights are held.
    pub weight_type: WeightType,
    /// Changes to RoPE, on top of those that the adapter records.
    pub rope: RopeOverride,
    /// Replaces the model's chat template.
    pub chat_template: Option<ChatTemplate>,
}

impl LoadOptions {
    /// A model as it is. See [`Source::name`] for what `model` can be.
    pub fn new(model: impl AsRef<Path>) -> Self {
        Self {
            model: Some(Source::new(model.as_ref())),
            ..Self::default()
        }
    }

    /// Adds an adapter.
    pub fn with_adapter(self, adapter: impl AsRef<Path>) -> Self {
        Self {
            adapter: Some(Source::new(adapter.as_ref())),
            ..self
        }
    }

    /// Changes RoPE.
    pub fn with_rope(self, rope: RopeOverride) -> Self {
        Self { rope, ..self }
    }

    /// Finds the files and works out the settings, without touching the weights.
    pub(crate) fn resolve(&self, watcher: &dyn Watcher) -> Result<Resolved> {
        let adapter = self
            .adapter
            .as_ref()
            .map(|source| Adapter::open(source, watcher))
            .transpose()?;
        let recorded = self
            .adapter
            .as_ref()
            .zip(adapter.as_ref())
            .filter(|(_, adapter)| !adapter.base.name.is_empty());
        let recorded = recorded.map(|(source, Adapter { base, .. })| Source {
            name: base.name.clone().into(),
            revision: base.revision.clone(),
            ..source.clone()
        });
        let source = self
            .model
            .clone()
            .or(recorded)
            .ok_or_else(|| invalid!("no model is named; pass --model"))?;
        let checkpoint = Checkpoint::open(&source, watcher)?;
        let mut config = checkpoint.config().clone();
        if let Some(adapter) = &adapter {
            if !self.any_base {
                adapter.check_base(&checkpoint.base)?;
            }
            config = adapter.adjust(&config)?;
        }
        let before = config.attention.rope_config();
        let config = self.rope.apply(&config)?;
        let after = config.attention.rope_config();
        if before.scaling != RopeScaling::None && before.scaling != after.scaling {
            watcher.note(&format!(
                "replacing the model's own RoPE scaling ({}) with {}",
                before.scaling, after.scaling
            ));
        }
        // A raised base slows the longest wave, which is the most that it can add to the length.
        let stretch = (after.base / before.base)
            .max(1.0)
            .powf(1.0 - 2.0 / after.rotary_size() as f64);
        let reach = (config.reach() as f64 * stretch) as usize;
        Ok(Resolved {
            checkpoint,
            adapter,
            config,
            reach,
        })
    }
}

pub(crate) struct Resolved {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) adapter: Option<Adapter>,
    pub(crate) config: DecoderConfig,
    pub(crate) reach: usize,
}

/// A language model that is ready to use.
///
/// ```no_run
/// use rotary_lm::{Backend, LoadOptions, Pretrained};
///
/// let device = Backend::Auto.open()?.device;
/// let model = Pretrained::load(&LoadOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct"), &device, &())?;
/// let prompt = model.prompt("Why is the sea salty?", None)?;
/// let answers = model.generate(&[prompt], &model.generation_defaults(), &mut |_, piece| print!("{piece}"), &())?;
/// println!("\n{} tokens", answers[0].tokens.len());
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Pretrained {
    pub(crate) decoder: Decoder,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) generation: GenerationFile,
    pub(crate) file: ModelFile,
    pub(crate) base: Base,
    /// The shape of the adapter in `decoder`, if there is one.
    pub(crate) lora: Option<LoraConfig>,
    /// Whether the template is another than the model's own.
    pub(crate) new_template: bool,
    /// The most tokens that draw no warning.
    pub(crate) reach: usize,
    stored_as: FloatType,
}

impl Pretrained {
    /// Loads a model with frozen weights.
    pub fn load(options: &LoadOptions, device: &Device, watcher: &dyn Watcher) -> Result<Self> {
        let resolved = options.resolve(watcher)?;
        Self::assemble(
            &resolved,
            options,
            Holding::Frozen(options.weight_type),
            false,
            device,
            watcher,
        )
    }

    pub(crate) fn assemble(
        Resolved {
            checkpoint,
            adapter,
            config,
            reach,
        }: &Resolved,
        options: &LoadOptions,
        holding: Holding,
        train_adapter: bool,
        device: &Device,
        watcher: &dyn Watcher,
    ) -> Result<Self> {
        if let Holding::Frozen(held_as) = holding {
            checkpoint
                .conversion(held_as, device)
                .inspect(|note| watcher.note(note));
        }
        let (tokenizer, decoder) = std::thread::scope(|scope| {
            let tokenizer = scope.spawn(|| Tokenizer::in_folder(&checkpoint.folder));
            let decoder = checkpoint.build(config, holding, device);
            (
                tokenizer
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                decoder,
            )
        });
        let mut tokenizer = tokenizer?;
        let mut decoder = decoder?;
        let mut generation = GenerationFile::read(&checkpoint.folder, &checkpoint.file.fields)?;
        tokenizer.default_end_token(generation.end_tokens.first().copied());
        generation.add_end_tokens(tokenizer.special_id("eos_token"));

        let mut template = options.chat_template.clone();
        if let Some(adapter) = adapter {
            adapter.attach(&mut decoder, train_adapter)?;
            template = template.or(ChatTemplate::in_folder(&adapter.folder)?);
        }
        let template = template.filter(|new| {
            tokenizer
                .template()
                .is_none_or(|own| own.source() != new.source())
        });
        let mut model = Self {
            decoder,
            tokenizer,
            generation,
            file: checkpoint.file.clone(),
            base: checkpoint.base.clone(),
            lora: adapter.as_ref().map(|adapter| adapter.lora.clone()),
            new_template: false,
            reach: *reach,
            stored_as: checkpoint.float_type(),
        };
        template.map_or(Ok(()), |template| model.set_template(template))?;
        Ok(model)
    }

    /// A model with random weights. `config` must be a plain LLaMA's.
    pub(crate) fn random(
        config: &DecoderConfig,
        tokenizer: Tokenizer,
        seed: u64,
        device: &Device,
    ) -> Result<Self> {
        config.check()?;
        let [end, start] = ["eos_token", "bos_token"].map(|name| tokenizer.special_id(name));
        let file = ModelFile::llama(config, end, start)?;
        let mut generation = GenerationFile::default();
        generation.add_end_tokens(end);
        let decoder = config.init(seed, device)?;
        let base = Base::default();
        let reach = config.reach();
        Ok(Self {
            decoder,
            tokenizer,
            generation,
            file,
            base,
            lora: None,
            new_template: false,
            reach,
            stored_as: FloatType::F32,
        })
    }

    pub(crate) fn set_template(&mut self, template: ChatTemplate) -> Result<()> {
        self.tokenizer = self.tokenizer.clone().with_template(template);
        self.new_template = true;
        self.generation
            .add_end_tokens(self.tokenizer.end_of_turn()?);
        Ok(())
    }

    /// The network.
    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    /// The tokenizer, with the chat template.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// Writes a Hugging Face model folder, with any adapter merged in. `folder` must be new or empty, and appears
    /// whole or not at all. With no `float`, a merged model is saved in f32, and any other in the type that it had.
    pub fn save(&self, folder: impl AsRef<Path>, float: Option<FloatType>) -> Result<()> {
        self.check_savable()?;
        let float = float.unwrap_or(if self.lora.is_some() {
            FloatType::F32
        } else {
            self.stored_as
        });
        files::write_folder(folder.as_ref(), |folder| self.write_model(folder, float))
    }

    pub(crate) fn check_savable(&self) -> Result<()> {
        self.file
            .updated(self.decoder.config(), FloatType::F32)
            .map(drop)
    }

    /// The config comes last, so a folder that has it is whole.
    pub(crate) fn write_model(&self, folder: &Path, float: FloatType) -> Result<()> {
        formats::write_weights(&self.decoder, folder, float)?;
        self.tokenizer.write(folder)?;
        self.generation.write(folder)?;
        self.file.write(self.decoder.config(), float, folder)
    }

    /// Writes the adapter if there is one, and the model otherwise.
    pub(crate) fn write_result(&self, folder: &Path, float: FloatType) -> Result<()> {
        let Some(lora) = &self.lora else {
            return self.write_model(folder, float);
        };
        if let Some(template) = self.tokenizer.template().filter(|_| self.new_template) {
            template.write(folder)?;
        }
        let [now, then] = [self.decoder.config(), &self.file.decoder]
            .map(|c| (c.attention.rope_config(), c.max_length));
        lora.write(&self.decoder, &self.base, now != then, folder, float)
    }

    /// Warns if `length` tokens are more than the model is meant for.
    pub(crate) fn warn_if_past(&self, length: usize, watcher: &dyn Watcher) -> bool {
        if length > self.reach {
            let scale = length.div_ceil(self.decoder.config().trained_length());
            watcher.note(&format!(
                "going past the model's length of {} tokens, where quality falls off; try --rope-scaling yarn \
                 --rope-scale {scale}, or compare the choices with `rotary context`",
                self.reach
            ));
        }
        length > self.reach
    }

    /// Refuses text that the tokenizer maps outside the model.
    pub(crate) fn check_tokens(&self, ids: &[u32]) -> Result<()> {
        let largest = ids.iter().max().copied().unwrap_or(0);
        let size = self.decoder.config().vocab_size;
        ensure!(
            (largest as usize) < size,
            "the tokenizer gave id {largest}, but the model has only {size}; do they match?"
        );
        Ok(())
    }
}
