//! From a model folder to a [`Pretrained`].

use burn::tensor::Device;

use super::model::Pretrained;
use super::options::{LoadOptions, Resolved};
use crate::error::Result;
use crate::formats::GenerationFile;
use crate::nn::Mode;
use crate::text::{ChatTemplate, Tokenizer};
use crate::watcher::Watcher;

impl Pretrained {
    /// Loads a model with frozen weights. An adapter that the options name is frozen too: to train
    /// one further, use [`Decoder::load_lora`](crate::Decoder::load_lora).
    pub fn load(options: &LoadOptions, device: &Device, watcher: &dyn Watcher) -> Result<Self> {
        let resolved = options.resolve(watcher)?;
        let mode = Mode::Frozen(options.weight_type);
        Self::assemble(&resolved, options, mode, mode, device, watcher)
    }

    pub(crate) fn assemble(
        resolved: &Resolved,
        options: &LoadOptions,
        mode: Mode,
        adapter_mode: Mode,
        device: &Device,
        watcher: &dyn Watcher,
    ) -> Result<Self> {
        let checkpoint = &resolved.checkpoint;
        if let Mode::Frozen(weight_type) = mode
            && let Some(note) = checkpoint.conversion(weight_type, device)
        {
            watcher.note(&note);
        }
        let (tokenizer, decoder) = std::thread::scope(|scope| {
            let tokenizer = scope.spawn(|| Tokenizer::in_folder(&checkpoint.folder));
            let decoder = checkpoint.build(&resolved.config, mode, device);
            let tokenizer = tokenizer
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            (tokenizer, decoder)
        });
        let mut tokenizer = tokenizer?;
        let mut decoder = decoder?;
        let mut generation = GenerationFile::read(&checkpoint.folder, &checkpoint.file.fields)?;
        tokenizer.default_end_token(generation.end_tokens.first().copied());
        generation.add_end_tokens(tokenizer.special_id("eos_token"));

        let mut template = options.chat_template.clone();
        if let Some(adapter) = &resolved.adapter {
            let factors = adapter.factors(&decoder, adapter_mode == Mode::Trainable)?;
            let rope_before = adapter
                .rope
                .is_some()
                .then(|| checkpoint.config().rope_settings());
            decoder.install(&adapter.lora, factors, rope_before);
            template = template.or(ChatTemplate::in_folder(&adapter.folder)?);
        }
        let mut model = Self {
            decoder,
            tokenizer,
            generation,
            file: Some(checkpoint.file.clone()),
            new_template: false,
            reach: resolved.reach,
            stored_as: checkpoint.float_type(),
        };
        let own = model.tokenizer.template().map(ChatTemplate::source);
        if let Some(template) = template.filter(|new| own != Some(new.source())) {
            model.set_template(template)?;
        }
        Ok(model)
    }
}
