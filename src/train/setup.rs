//! What the work before the first step goes by.

use burn::tensor::Device;

use super::deadline::Deadline;
use super::job::TrainJob;
use super::manifest::Manifest;
use super::ranks::Ranks;
use crate::data::Rules;
use crate::watcher::Watcher;

pub(super) struct Setup<'a> {
    pub(super) job: &'a TrainJob,
    /// The run that this one resumes.
    pub(super) saved: Option<Manifest>,
    pub(super) ranks: &'a Ranks,
    /// With autodiff off.
    pub(super) device: Device,
    pub(super) deadline: Deadline,
    pub(super) watcher: &'a dyn Watcher,
}

impl Setup<'_> {
    pub(super) fn rules(&self) -> Rules {
        self.saved.as_ref().map_or(Rules::Current, Manifest::rules)
    }

    /// A number of the run that this one resumes.
    pub(super) fn saved_count(&self, name: &str) -> Option<usize> {
        Some(self.saved.as_ref()?.identity.get(name)?.as_u64()? as usize)
    }

    /// Rank 0 downloads, and the others then read the cache.
    pub(super) fn offline(&self) -> bool {
        self.ranks.rank() > 0
    }
}
