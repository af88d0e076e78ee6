//! What the work before the first step goes by.

use burn::tensor::Device;

use super::deadline::Deadline;
use super::job::TrainJob;
use super::manifest::{COMPUTE, Manifest};
use super::ranks::Ranks;
use crate::data::Rules;
use crate::ops::Compute;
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

    /// A run that computed in f32 goes on so where the job leaves the type on auto.
    pub(super) fn compute(&self) -> Compute {
        let was_f32 = self
            .saved
            .as_ref()
            .is_some_and(|saved| saved.identity[COMPUTE] == "f32");
        match self.job.compute() {
            Compute::Auto if was_f32 => Compute::F32,
            asked => asked,
        }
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
