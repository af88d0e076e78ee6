//! From a [`Pretrained`] to a model folder.

use std::path::Path;

use super::model::Pretrained;
use crate::error::{Result, Setting, diagnostic, ensure, invalid};
use crate::files;
use crate::formats::{self, CONFIG_FILE, ConfigFile, History};
use crate::quant::{FloatType, WeightType};
use crate::text::ChatTemplate;

impl Pretrained {
    /// Writes a Hugging Face model folder, with any adapter merged in. `folder` must be new or
    /// empty, and appears whole or not at all. With no `float`, a model that is as it was loaded
    /// keeps its type, and any other is f32. Weights that were rounded at load, as to q8, are not
    /// saved as a wider type, unless the adapter was trained on them. A model under
    /// [`SelfExtend`](crate::SelfExtend) is refused, since other programs would run it without.
    pub fn save(&self, folder: impl AsRef<Path>, float: Option<FloatType>) -> Result<()> {
        self.check_savable()?;
        let float = float.unwrap_or(match self.decoder.lora_config() {
            None => self.stored_as,
            Some(_) => FloatType::F32,
        });
        if let Some(held) = self.decoder.rounded_to() {
            ensure!(
                held == WeightType::Float(float),
                "the weights were rounded to {held} when they were loaded; load them as they are to save them as {float}"
            );
        }
        let mut history = History::of_merged(&self.decoder);
        let mut own_weights = self.decoder.clone();
        own_weights.detach_lora();
        history.param_ids = own_weights.param_ids();
        files::write_folder(folder.as_ref(), |folder| {
            self.write_model(folder, float, &history)
        })
    }

    /// Gives the error that [`Pretrained::save`] would for these settings, so that you can know
    /// before training.
    pub fn check_savable(&self) -> Result<()> {
        if let Some(rule) = self.decoder.config().attention.self_extend {
            let length = rule.trained_length;
            let mut again = diagnostic!("{} self-extend"; Setting::RopeScaling);
            if let Some(window) = rule.as_override().window {
                again = diagnostic!("{} {} {window}"; again, Setting::RopeWindow);
            }
            return Err(invalid!(
                "transformers and GGUF cannot express self-extend. Choose yarn, which they run; or save the same model up \
                 to {length} tokens with {}, and pass {} wherever you load it here";
                Setting::NoSelfExtend, again
            ));
        }
        self.check_config()
    }

    /// Refuses settings that [`Pretrained::write_result`] could not record.
    pub(crate) fn check_config(&self) -> Result<()> {
        self.config_file()?
            .updated(self.decoder.config(), FloatType::F32)?;
        Ok(())
    }

    pub(super) fn config_file(&self) -> Result<ConfigFile> {
        if let Some(file) = &self.file {
            return Ok(ConfigFile::clone(file));
        }
        let end = self.tokenizer.special_id("eos_token");
        let start = self.tokenizer.special_id("bos_token");
        ConfigFile::describe(self.decoder.config(), end, start)
    }

    /// The config comes last, so a folder that has it is whole.
    fn write_model(&self, folder: &Path, float: FloatType, history: &History) -> Result<()> {
        let file = self.config_file()?;
        formats::write_weights(&self.decoder, &file, folder, float)?;
        history.write(folder)?;
        self.tokenizer.write(folder)?;
        self.generation.write(folder)?;
        self.record_format.write(folder)?;
        let config = file.updated(self.decoder.config(), float)?;
        files::write_json(&folder.join(CONFIG_FILE), &config.0)
    }

    /// Writes the adapter if there is one, with whatever differs from its base's files, and the
    /// model otherwise.
    pub(crate) fn write_result(&self, folder: &Path, float: FloatType) -> Result<()> {
        self.decoder.check_files()?;
        if self.decoder.lora_config().is_none() {
            return self.write_model(folder, float, &History::of_merged(&self.decoder));
        }
        let sources = |template: &ChatTemplate| {
            let both = [Some(template), template.tool_template()];
            both.map(|own| own.map(|own| own.source().to_owned()))
        };
        let own = self.own_tokenizer.template().map(sources);
        if let Some(template) = self.tokenizer.template()
            && own != Some(sources(template))
        {
            template.write(folder)?;
        }
        if !self.tokenizer.is_same_as(&self.own_tokenizer) {
            self.tokenizer.write(folder)?;
        }
        if self.generation.end_tokens != self.own_end_tokens {
            self.generation.write(folder)?;
        }
        self.record_format.write(folder)?;
        formats::write_adapter(&self.decoder, folder, float, Default::default())
    }
}
