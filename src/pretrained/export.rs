//! From a [`Pretrained`] to a GGUF file and its Modelfile.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::model::Pretrained;
use crate::error::{At, Diagnostic, Error, Result, Setting, diagnostic, ensure};
use crate::files::{self, Staged};
use crate::formats::gguf::{END_TOKENS, Export, describe_generation};
use crate::formats::{GgufType, HISTORY_KEY, History, has_gguf_extension};
use crate::quant::{FloatType, WeightType};
use crate::rope::RopeScaling;
use crate::text::RecordFormat;
use crate::watcher::Watcher;

/// Half of the text that we read from a file's keys, which leaves the rest to the tokenizer.
const MOST_HISTORY_BYTES: usize = 1 << 26;

/// How to [export](Pretrained::export_gguf) a model.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExportOptions {
    /// The type of the matrices.
    pub kind: GgufType,
    /// Writes the files even if llama.cpp or Ollama cannot prompt the model, or decode, as it is
    /// done here. The watcher is told of each difference.
    pub allow_differences: bool,
}

impl From<GgufType> for ExportOptions {
    fn from(kind: GgufType) -> Self {
        Self {
            kind,
            allow_differences: false,
        }
    }
}

impl Pretrained {
    /// Writes one GGUF file for llama.cpp, with any adapter merged in, and with the tokenizer, the
    /// chat template, the end tokens and the RoPE settings. It also writes a Modelfile for Ollama
    /// beside it, and returns that file's path. `options` is a [`GgufType`] or [`ExportOptions`].
    ///
    /// `path` must be new. Both files appear whole, or neither does. A model that llama.cpp would run
    /// differently is refused before anything is written.
    ///
    /// ```
    /// # use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig, Tokenizer};
    /// use rotary_lm::{GgufType, LoadOptions, Pretrained};
    /// # let device = Backend::Auto.open()?.device;
    /// # let config = DecoderConfig::new(257, 2, 64, MultiHeadAttentionConfig::new(32, 2));
    /// # let model = Pretrained::new(config.init(7, &device)?, Tokenizer::bytes()?)?;
    /// # let scratch = tempfile::tempdir().unwrap();
    /// # let path = scratch.path().join("mine.gguf");
    ///
    /// let modelfile = model.export_gguf(&path, GgufType::Q8_0, &())?;
    /// assert!(modelfile.ends_with("mine.Modelfile"));
    /// let again = Pretrained::load(&LoadOptions::new(&path), &device, &())?;
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn export_gguf(
        &self,
        path: impl AsRef<Path>,
        options: impl Into<ExportOptions>,
        watcher: &dyn Watcher,
    ) -> Result<PathBuf> {
        let options = options.into();
        let path = path.as_ref();
        let file_name = new_file_name(path)?;
        self.check_exportable(options.kind)?;
        let config_file = self.config_file()?;
        let mut export = Export::plan(&self.decoder, config_file.model_type(), options.kind)?;
        let vocab_size = self.decoder.config().vocab_size;
        let format = &self.record_format;
        let metadata = &mut export.metadata;
        let added_start = self
            .tokenizer
            .to_gguf(vocab_size, format, metadata, watcher)?;
        describe_generation(&self.generation, &self.gguf_end_tokens()?, metadata)?;
        if let Some(history) = History::of_merged(&self.decoder).to_text() {
            ensure!(
                history.len() <= MOST_HISTORY_BYTES,
                "the hashes of the records that this model was trained on are too many for a GGUF file; move \
                 rotary_history.json out of its folder"
            );
            metadata.text(HISTORY_KEY, &history);
        }
        if let Some(saved) = format.to_saved() {
            metadata.text(RecordFormat::GGUF_KEY, &saved.to_string());
        }

        let mut differences = self.differences_in_llama_cpp();
        let content = self.modelfile(file_name, added_start.as_deref(), &mut differences);
        let all = differences.iter().cloned();
        if let Some(all) = all.reduce(|all, next| all.and("; and ").and(next)) {
            ensure!(
                options.allow_differences,
                "{}. To export the model all the same, set {}"; all, Setting::AllowDifferences
            );
        }
        for difference in differences {
            watcher.advise(&diagnostic!("warning: {}"; difference));
        }
        self.note_export(&export, options.kind, watcher);

        fs::create_dir_all(files::folder_of(path)).at(path)?;
        let modelfile_path = path.with_extension("Modelfile");
        let modelfile = Staged::write(&modelfile_path, |file| file.write_all(content.as_bytes()))?;
        // One that is in the way is found now, and not after all the tensors.
        modelfile.is_in_place()?;
        export.write(path, watcher)?.create_with(modelfile)?;
        Ok(modelfile_path)
    }

    fn check_exportable(&self, kind: GgufType) -> Result<()> {
        self.check_savable()?;
        if let Some(template) = self.tokenizer.template() {
            template.compiled()?;
        }
        if let Some(held) = self.decoder.rounded_to() {
            // Our q8 and q4 are not GGUF's blocks.
            let is_same_type = matches!(
                (held, kind),
                (WeightType::Float(FloatType::F16), GgufType::F16)
                    | (WeightType::Float(FloatType::Bf16), GgufType::Bf16)
            );
            ensure!(
                is_same_type,
                "the weights were rounded to {held} when they were loaded; load them as they are to export them as {kind}"
            );
        }
        Ok(())
    }

    /// What it would leave out of the model's prompts and decoding. Ollama would too.
    fn differences_in_llama_cpp(&self) -> Vec<Diagnostic> {
        let mut differences = Vec::new();
        let format = &self.record_format;
        let has_template = self.tokenizer.template().is_some();
        if let Some(prompt) = &format.prompt
            && (format.needs_columns() || (!has_template && format.around_prompt().is_some()))
        {
            differences.push(diagnostic!(
                "llama.cpp and Ollama cannot fill in this model's prompt format, so each prompt must be written as \
                 {prompt}"
            ));
        }
        if !has_template && (format.system.is_some() || self.tokenizer.is_for_chat()) {
            differences.push(
                diagnostic!("the file would have no chat template, unless you set {}"; Setting::ChatTemplate),
            );
        }
        if let Some(settings) = self.generation.special_settings() {
            let keys = settings.keys().join(", ");
            differences.push(diagnostic!(
                "llama.cpp and Ollama do not apply the model's {keys}"
            ));
        }
        differences
    }

    fn note_export(&self, export: &Export, kind: GgufType, watcher: &dyn Watcher) {
        if export.unquantized > 0 {
            watcher.note(&format!(
                "{} matrices stay in f16, since {kind} needs a multiple of 32 columns",
                export.unquantized
            ));
        }
        let is_quantized = matches!(kind, GgufType::Q8_0 | GgufType::Q4_0);
        if is_quantized && self.decoder.origin.base.fingerprint.bits().is_some() {
            watcher.note(
                "warning: these weights are quantized already, and are rounded a second time",
            );
        }
        if !self.generation.stop.is_empty() {
            watcher.note(
                "warning: llama.cpp reads no stop strings from a file; pass them with each request",
            );
        }
        if let RopeScaling::LongRope(long) = self.decoder.config().attention.rope_config().scaling
            && long.short_factors != long.long_factors
        {
            watcher.note(&format!(
                "warning: llama.cpp chooses longrope's factors by its context size, not by the text's length; for \
                 texts of up to {0} tokens, pass it -c {0}",
                long.original_length
            ));
        }
    }

    /// The tokenizer's own end token, and then the others that the file must name.
    fn gguf_end_tokens(&self) -> Result<Vec<u32>> {
        let own = self.tokenizer.special_id("eos_token");
        let all = own.iter().chain(&self.generation.end_tokens);
        let mut ids = Vec::from_iter(all.copied().unique());
        ids.retain(|&id| (id as usize) < self.decoder.config().vocab_size);
        ensure!(
            !ids.is_empty(),
            "this model has no end token, and llama.cpp would take another token for one; set eos_token in its \
             tokenizer_config.json"
        );
        if ids.len() > END_TOKENS.len() {
            let first = ids[0];
            let ends_anyway = self.tokenizer.spelled_end_tokens();
            ids.retain(|id| *id == first || !ends_anyway.contains(id));
        }
        Ok(ids)
    }
}

/// The last part of `path`, if an export may take that name.
fn new_file_name(path: &Path) -> Result<&str> {
    let is_gguf = has_gguf_extension(path);
    let name = path.file_name().and_then(|name| name.to_str());
    let name = name.filter(|name| is_gguf && !name.contains(|c: char| c == '"' || c.is_control()));
    let Some(name) = name else {
        let message = "expected a name that ends in .gguf, with no quote or control character";
        return Err(Error::file(path, message));
    };
    files::check_free(path)?;
    Ok(name)
}
