//! The flags for speculative decoding, which `generate`, `chat` and `serve` share.

use std::path::PathBuf;

use rotary_lm::{Engine, EngineConfig, LoadOptions, Pretrained, Result};

use crate::model_flags::ModelFlags;
use crate::terminal::Terminal;

#[derive(clap::Args)]
#[command(next_help_heading = "Speculative decoding (it changes the speed, and never the answer)")]
pub struct DraftFlags {
    /// A draft model: a smaller one of the same family, which proposes tokens where prompt lookup
    /// finds none.
    #[arg(long, value_name = "MODEL", conflicts_with = "no_speculate")]
    draft: Option<PathBuf>,
    /// Turn speculative decoding off, prompt lookup too, so that each token takes a forward pass.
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
            .for_generation()
            .with_weight_type(flags.dtype)
            .with_cache_dtype(flags.cache_dtype)
            .with_compute(flags.machine.compute.unwrap_or_default());
        options.model = Some(flags.source(name));
        Pretrained::load(&options, &model.decoder().device(), terminal).map(Some)
    }

    /// An engine for `batch_size` answers at a time.
    pub fn engine(
        &self,
        flags: &ModelFlags,
        model: &Pretrained,
        batch_size: usize,
        terminal: &Terminal,
    ) -> Result<Engine> {
        let config = EngineConfig::for_batches(batch_size).with_speculate(!self.no_speculate);
        let engine = Engine::new(model, config)?;
        match self.load(flags, model, terminal)? {
            Some(draft) => engine.with_draft(&draft),
            None => Ok(engine),
        }
    }
}
