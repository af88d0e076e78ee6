//! The flags for guessing tokens ahead, which `generate`, `chat` and `serve` share.

use std::path::PathBuf;

use rotary_lm::{Engine, EngineConfig, LoadOptions, Pretrained, Result};

use crate::model_flags::ModelFlags;
use crate::terminal::Terminal;

#[derive(clap::Args)]
#[command(next_help_heading = "Guessing ahead (it changes the speed, and no answer)")]
pub struct DraftFlags {
    /// A smaller model of the same family, to guess what the context does not suggest.
    #[arg(long, value_name = "MODEL", conflicts_with = "no_speculate")]
    draft: Option<PathBuf>,
    /// Make no guesses, so that each token takes a pass.
    #[arg(long)]
    pub no_speculate: bool,
}

impl DraftFlags {
    /// The draft model, held and run as `model` is.
    pub fn load(
        &self,
        flags: &ModelFlags,
        model: &Pretrained,
        terminal: &Terminal,
    ) -> Result<Option<Pretrained>> {
        let Some(name) = &self.draft else {
            return Ok(None);
        };
        let mut options = LoadOptions::default()
            .with_weight_type(flags.dtype)
            .with_compute(flags.machine.compute.unwrap_or_default());
        options.model = Some(flags.source(name));
        Pretrained::load(&options, &model.decoder().device(), terminal).map(Some)
    }

    /// An engine for `batch_size` answers at a time.
    pub fn engine<'a>(
        &self,
        model: &'a Pretrained,
        draft: Option<&'a Pretrained>,
        batch_size: usize,
    ) -> Result<Engine<'a>> {
        let config = EngineConfig::for_batches(batch_size).with_speculate(!self.no_speculate);
        let engine = Engine::new(model, config)?;
        match draft {
            Some(draft) => engine.with_draft(draft),
            None => Ok(engine),
        }
    }
}
