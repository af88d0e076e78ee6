//! Where a run's batches come from. The loop says which items a batch has, and a source makes it.

mod data;
mod examples;
mod preferences;
mod rewards;
mod rollouts;
mod sharing;

use std::collections::BTreeSet;

pub(super) use data::{Item, Reader, RunData, Sampling, find_files};

use super::rollout::Rollout;
use super::settings::ObjectiveKind;
use super::setup::Setup;
use super::tally::Tally;
use crate::data::{Batch, Wanted};
use crate::error::Result;
use crate::model::Decoder;
use crate::pretrained::Pretrained;
use crate::watcher::Watcher;

pub(super) trait BatchSource {
    fn data(&self) -> &RunData;

    /// Called once before the first step, while the model has its starting weights, even in a
    /// resumed run. `upcoming` lists the training items that the run has yet to use.
    fn begin(
        &mut self,
        _setup: &Setup,
        _start: &Decoder,
        _upcoming: &mut dyn FnMut() -> BTreeSet<usize>,
    ) -> Result<()> {
        Ok(())
    }

    /// What `items` give, which are all for training or all for validation. `model` has the weights of
    /// the current step, and each item has a seed for anything that is sampled. For a resume to be exact,
    /// the result must not depend on what was asked for before.
    fn batches(
        &mut self,
        model: &Pretrained,
        items: &[Item],
        seeds: &[u64],
        watcher: &dyn Watcher,
    ) -> Result<Batches>;

    /// The work of a run of this many `batches`, of which the first has `items`.
    fn cost(&self, items: &[Item], batches: usize) -> Cost;
}

/// What some items give. Unless answers are sampled, that is one batch.
#[derive(Default)]
pub(super) struct Batches {
    pub(super) batches: Vec<Batch>,
    /// Those whose loss and gradient are zero. They need no pass, but their targets count in the mean.
    pub(super) skipped: Vec<Batch>,
    /// The source's own metrics, and any loss that it finds without a pass.
    pub(super) tally: Tally,
    pub(super) rollouts: Vec<Rollout>,
}

impl From<Batch> for Batches {
    fn from(batch: Batch) -> Self {
        Self {
            batches: vec![batch],
            ..Self::default()
        }
    }
}

/// What a dry run needs to know of a source, to estimate the time.
#[derive(Clone, Copy, Default)]
pub(super) struct Cost {
    /// The inputs of a typical batch, with any padding.
    pub(super) batch_inputs: f64,
    /// The inputs that the source itself runs through a model, over the whole run.
    pub(super) own_inputs: f64,
    /// The time that sampling takes, for one batch and for one validation.
    pub(super) batch_seconds: f64,
    pub(super) validation_seconds: f64,
}

/// Reads the data into the source that the objective needs.
pub(super) fn open(reader: &Reader) -> Result<Box<dyn BatchSource>> {
    if reader.setup.objective.takes_preferences() {
        return Ok(Box::new(preferences::Preferences::read(reader)?));
    }
    let wanted = match reader.setup.settings.objective {
        ObjectiveKind::Grpo => Wanted::Prompts,
        ObjectiveKind::Distill => Wanted::AnswersOrPrompts,
        _ => Wanted::Answers,
    };
    let (corpora, examples) = reader.read(wanted, &reader.model.decoder.trained_records())?;
    Ok(if corpora.iter().any(|corpus| corpus.prompts().len() > 0) {
        Box::new(rollouts::Rollouts::new(reader, corpora, examples)?)
    } else {
        Box::new(examples::Examples::new(reader, corpora, examples)?)
    })
}
