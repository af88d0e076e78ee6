//! From a model's files to a [`Pretrained`].

use std::panic::resume_unwind;
use std::thread;

use burn::tensor::Device;
use serde_json::Value;

use super::model::Pretrained;
use super::options::{LoadOptions, Resolved};
use crate::error::{Error, Result, Setting, diagnostic};
use crate::formats::{ModelFiles, RUN_FILE, Source};
use crate::model::Decoder;
use crate::nn::Mode;
use crate::ops::Processor;
use crate::text::{RecordFormat, Tokenizer};
use crate::watcher::Watcher;

impl Pretrained {
    /// Loads a model with frozen weights. An adapter that the options name is frozen too: to train
    /// one further, use [`Decoder::load_lora`](crate::Decoder::load_lora).
    pub fn load(options: &LoadOptions, device: &Device, watcher: &dyn Watcher) -> Result<Self> {
        Self::load_beside([], options, device, watcher)
    }

    /// [`Pretrained::load`] on this model's device, usually for another adapter on the same base. The
    /// result shares this model's weights, unless `options` names other weights or another type for
    /// them, or its adapter replaces whole modules.
    pub fn load_sharing(&self, options: &LoadOptions, watcher: &dyn Watcher) -> Result<Self> {
        Self::load_beside([self], options, &self.decoder.device(), watcher)
    }

    /// The base model of `options`, and that base under each of `adapters`, all at once. They share
    /// its weights, but for an adapter that replaces whole modules or holds them in another type.
    /// `options.adapter` is not used, and without `options.model` the base is the one that the first
    /// adapter records.
    pub fn load_with_adapters(
        options: &LoadOptions,
        adapters: &[Source],
        device: &Device,
        watcher: &dyn Watcher,
    ) -> Result<(Self, Vec<Self>)> {
        let mut options = options.clone();
        options.adapter = adapters.first().cloned();
        options.model = Some(options.sources(watcher)?.0);
        options.adapter = None;
        let base = Self::load(&options, device, watcher)?;

        let mut adapted = Vec::new();
        for adapter in adapters {
            options.adapter = Some(adapter.clone());
            let loaded = std::iter::once(&base).chain(&adapted);
            adapted.push(Self::load_beside(loaded, &options, device, watcher)?);
        }
        Ok((base, adapted))
    }

    /// Takes the weights from the first of `loaded` that has them, and else from the files.
    fn load_beside<'a>(
        loaded: impl IntoIterator<Item = &'a Self>,
        options: &LoadOptions,
        device: &Device,
        watcher: &dyn Watcher,
    ) -> Result<Self> {
        let resolved = options.resolve(watcher)?;
        let mode = Mode::Frozen(resolved.weight_type);
        let rope = resolved.config.rope_settings();
        let replaces_modules = resolved.adapter.iter().any(|own| own.has_modules());
        for other in loaded.into_iter().filter(|_| !replaces_modules) {
            let mut decoder = other.decoder.clone();
            decoder.detach_lora();
            if decoder.config().clone().with_rope_settings(&rope) == resolved.config
                && decoder.is_as_loaded_from(&resolved.checkpoint.base, mode)
            {
                decoder.set_compute(options.compute_for(&resolved, Processor::of(device)));
                decoder.set_cache_dtype(options.cache_dtype_for(&resolved, Processor::of(device)));
                decoder.set_rope(&rope)?;
                let tokenizer = other.own_tokenizer.clone();
                return Self::around(decoder, tokenizer, &resolved, options, mode);
            }
        }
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
        let (tokenizer, decoder) = thread::scope(|scope| {
            let tokenizer = scope.spawn(|| Tokenizer::of(&checkpoint.files));
            let decoder = checkpoint.build(&resolved.config, mode, device);
            (tokenizer.join(), decoder)
        });
        let tokenizer = tokenizer.unwrap_or_else(|panic| resume_unwind(panic))?;
        let mut decoder = decoder?;
        let compute = options.compute_for(resolved, Processor::of(device));
        decoder.set_compute(compute);
        if let Some(note) = compute.replacement_note(device) {
            watcher.note(&note);
        } else if compute != options.compute {
            watcher.advise(&compute.choice_note());
        }
        let cache_dtype = options.cache_dtype_for(resolved, Processor::of(device));
        if decoder.set_cache_dtype(cache_dtype) != cache_dtype {
            watcher.note(&format!(
                "on this device the KV cache has the type of the matmuls, and cannot be set to {cache_dtype}"
            ));
        }
        Self::around(decoder, tokenizer, resolved, options, adapter_mode)
    }

    /// Adds the settings and any adapter to a checkpoint's own decoder and tokenizer.
    fn around(
        mut decoder: Decoder,
        mut tokenizer: Tokenizer,
        resolved: &Resolved,
        options: &LoadOptions,
        adapter_mode: Mode,
    ) -> Result<Self> {
        let checkpoint = &resolved.checkpoint;
        let mut generation = checkpoint.generation()?;
        tokenizer.default_end_token(generation.end_tokens.first().copied());
        generation.add_end_tokens(tokenizer.special_id("eos_token"));

        let own_end_tokens = generation.end_tokens.clone();
        let own_tokenizer = tokenizer.clone();

        if let Some(adapter) = &resolved.adapter {
            let lora = adapter.adapter(&decoder, adapter_mode == Mode::Trainable)?;
            if !options.any_base && decoder.has_merged(&lora) {
                let message = diagnostic!(
                    "this adapter has been merged into the model already; leave it out, or set {} to apply it a \
                     second time"; Setting::AnyBase
                );
                return Err(Error::file(&adapter.files.path, message));
            }
            let own_rope = checkpoint.config().rope_settings();
            decoder.install(lora, adapter.rope.is_some().then_some(own_rope));
            decoder.set_param_ids(&adapter.history.param_ids);
            decoder.origin.edited |= adapter.has_modules();
            tokenizer = tokenizer.for_adapter(&adapter.files)?;
            tokenizer.default_end_token(own_end_tokens.first().copied());
            generation.add_end_tokens(tokenizer.special_id("eos_token"));
            generation.add_end_tokens(adapter.end_tokens()?);
        }
        // These come last, since their spelling does not show that the model was taught to use them.
        if checkpoint.files.gguf().is_some() {
            generation.add_end_tokens(own_tokenizer.spelled_end_tokens());
        }
        if options.plain_decoding {
            generation.make_plain();
        }
        // An adapter's own files say how it was trained, whatever those of its base say.
        let adapter = resolved.adapter.as_ref();
        let files = adapter.map_or(&checkpoint.files, |adapter| &adapter.files);
        let record_format = if options.forget_format {
            RecordFormat::default()
        } else {
            RecordFormat::read(files)?
        };
        let mut model = Self {
            decoder,
            tokenizer,
            generation,
            record_format,
            trained_on: trained_on(files).unwrap_or_default(),
            file: Some(checkpoint.file.clone().into()),
            own_tokenizer,
            own_end_tokens,
            reach: resolved.reach,
            rope_changes: options.rope,
            stored_as: checkpoint.float_type(),
        };
        model.set_template(options.chat_template.clone(), &options.template_variables)?;
        Ok(model)
    }
}

/// A `run.json` that cannot be read may be another program's, so that is no error.
fn trained_on(files: &ModelFiles) -> Option<Vec<String>> {
    let run: Value = files.json(RUN_FILE).ok()?;
    serde_json::from_value(run["training_files"].clone()).ok()
}
