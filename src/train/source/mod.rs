//! Where a run's batches come from. The loop says which items a batch has, and a source makes it.

mod data;
mod examples;
mod preferences;
mod sharing;

use std::collections::BTreeSet;

pub(super) use data::{Item, Reader, RunData, find_files};

use super::setup::Setup;
use crate::data::Batch;
use crate::error::Result;
use crate::model::Decoder;
use crate::pretrained::Pretrained;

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

    /// The batch of `items`, which are all for training or all for validation. `model` has the
    /// weights of the current step. For a resume to be exact, the batch must not depend on which
    /// others were asked for before it.
    fn batch(&mut self, model: &Pretrained, items: &[Item]) -> Result<Batch>;

    /// The work of a run of this many `batches`, of which the first has `items`.
    fn cost(&self, items: &[Item], batches: usize) -> Cost;
}

/// What a dry run needs to know of a source, to estimate the time.
pub(super) struct Cost {
    /// The inputs of a typical batch, with any padding.
    pub(super) batch_inputs: f64,
    /// The inputs that the source itself runs through a model, over the whole run.
    pub(super) own_inputs: f64,
}

/// Reads the data into the source that the objective needs.
pub(super) fn open(reader: &Reader) -> Result<Box<dyn BatchSource>> {
    Ok(if reader.setup.objective.takes_preferences() {
        Box::new(preferences::Preferences::read(reader)?)
    } else {
        Box::new(examples::Examples::read(reader)?)
    })
}
