//! A job, together with where it runs and what it resumes.

use std::sync::Arc;
use std::time::Instant;

use burn::module::Module;
use burn::tensor::Device;

use super::clock::Deadline;
use super::job::TrainJob;
use super::legacy::{RunFormat, VERSION};
use super::manifest::{COMPUTE, Manifest};
use super::objective::{self, Objective};
use super::ranks::Ranks;
use super::settings::Training;
use crate::data::DataOptions;
use crate::model::Decoder;
use crate::ops::Compute;
use crate::watcher::Watcher;

pub(super) struct Setup<'a> {
    pub(super) job: &'a TrainJob,
    pub(super) settings: &'a Training,
    pub(super) objective: Arc<dyn Objective>,
    /// On `device`.
    pub(super) teacher: Option<Decoder>,
    /// The run that this one resumes.
    pub(super) saved: Option<Manifest>,
    pub(super) format: RunFormat,
    pub(super) data_options: DataOptions,
    /// Rank 0 downloads, and the others then read the cache.
    pub(super) offline: bool,
    pub(super) ranks: &'a Ranks,
    /// It has autodiff off.
    pub(super) device: Device,
    pub(super) started: Instant,
    pub(super) deadline: Deadline,
    pub(super) watcher: &'a dyn Watcher,
}

impl<'a> Setup<'a> {
    pub(super) fn new(
        job: &'a TrainJob,
        saved: Option<Manifest>,
        ranks: &'a Ranks,
        device: &Device,
        watcher: &'a dyn Watcher,
    ) -> Self {
        let settings = &job.config.training;
        let format = RunFormat::of(saved.as_ref().map_or(VERSION, |saved| saved.version));
        let offline = ranks.rank() > 0;
        let mut data_options = job.data_options.clone();
        data_options.offline |= offline;
        data_options.rules = format.data_rules;
        let started = Instant::now();
        let device = device.clone().without_autodiff();
        let teacher = job.teacher.as_ref().map(|teacher| {
            let decoder = teacher.decoder.valid();
            if decoder.device() == device {
                decoder
            } else {
                decoder.fork(&device)
            }
        });
        let built_in = || objective::built_in(settings, teacher.as_ref());
        Self {
            job,
            settings,
            objective: job.objective.clone().unwrap_or_else(built_in),
            teacher,
            saved,
            format,
            data_options,
            offline,
            ranks,
            device,
            started,
            deadline: Deadline::new(started, settings.max_time),
            watcher,
        }
    }

    /// The compute dtype that the job asks for, or else that of the run which it resumes, or else
    /// `default`.
    pub(super) fn compute(&self, default: Compute) -> Compute {
        let saved = || {
            self.saved.as_ref()?.identity[COMPUTE]
                .as_str()?
                .parse()
                .ok()
        };
        let asked = self.job.compute();
        if asked != Compute::Auto {
            return asked;
        }
        let chosen = saved().unwrap_or(default);
        if self.saved.is_some() {
            self.watcher
                .note(&format!("the run goes on with the compute dtype {chosen}"));
        } else if matches!(chosen, Compute::Int8 | Compute::Bf16) {
            self.watcher.advise(&chosen.choice_note());
        }
        chosen
    }

    /// A number of the run that this one resumes.
    pub(super) fn saved_count(&self, name: &str) -> Option<usize> {
        Some(self.saved.as_ref()?.identity.get(name)?.as_u64()? as usize)
    }

    /// The `seq_len` that the job sets. A run that truncates its records always has one.
    pub(super) fn seq_len(&self) -> Option<usize> {
        let saved = self.saved_count("seq_len");
        self.settings
            .seq_len
            .or(saved.filter(|_| self.format.truncates))
    }
}
