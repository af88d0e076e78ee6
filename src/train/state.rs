//! A run's `state` folder: which saves it keeps, and which one a resume goes on from.
//!
//! A resume takes the newest save that is whole, whatever `latest.json` says. Nothing is removed
//! until a newer save is on disk.

use std::path::{Path, PathBuf};

use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::legacy::RunFormat;
use super::metrics;
use super::parameters::Layout;
use super::save::{Progress, Save, VERSION};
use crate::error::{At, Error, Result};
use crate::files;
use crate::watcher::Watcher;

const POINTER: &str = "latest.json";
const RESULTS: [&str; 2] = ["model.safetensors", "adapter_model.safetensors"];

#[derive(Serialize, Deserialize)]
struct Pointer {
    version: u32,
    step: usize,
    previous: Option<usize>,
    result: Option<Exported>,
}

/// The result at the top of the run's folder.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Exported {
    /// How far the run had come.
    pub(super) reached: usize,
    /// The step whose weights it has.
    pub(super) step: usize,
}

pub(super) struct States {
    folder: PathBuf,
    pub(super) latest: Option<Save>,
    pub(super) result: Option<Exported>,
}

impl States {
    /// Finds the newest whole save. With none, a run that has anything to lose is refused.
    pub(super) fn open(
        run: &Path,
        format: RunFormat,
        layout: &Layout,
        watcher: &dyn Watcher,
    ) -> Result<Self> {
        let mut states = Self {
            folder: run.join("state"),
            latest: None,
            result: None,
        };
        let steps = states.steps()?;
        for &step in steps.iter().rev() {
            match states.verified(step, layout) {
                Ok(save) => {
                    states.latest = Some(save);
                    break;
                }
                Err(error) if Save::is_from_later_release(&states.folder_of(step)) => {
                    return Err(error);
                }
                Err(error) => watcher.note(&format!(
                    "warning: the save of step {step} cannot be used: {error}"
                )),
            }
        }

        let mut has_trained_result = false;
        if RESULTS.iter().any(|name| run.join(name).exists()) {
            let pointer = files::read_versioned::<Pointer>(&states.folder.join(POINTER), VERSION);
            let recorded = pointer.ok().and_then(|pointer| pointer.result);
            // With no record, it may be from as late a step as any that left a trace.
            let step = steps.last().copied().max(metrics::last_step(run));
            let result = recorded.or(step.map(|step| Exported {
                reached: step,
                step,
            }));
            let is_known = recorded.is_some() || !format.records_result;
            has_trained_result = !is_known || result.is_none_or(|result| result.reached > 0);
            states.result = result;
        }
        if states.latest.is_none() && (has_trained_result || !steps.is_empty()) {
            return Err(Error::file(
                run,
                "cannot resume, as there is no whole save in its state folder; nothing has been changed. Start a new \
                 run in another folder, from this one's result if it has one",
            ));
        }
        Ok(states)
    }

    fn folder_of(&self, step: usize) -> PathBuf {
        self.folder.join(format!("step-{step}"))
    }

    /// The steps that have a folder, in rising order.
    fn steps(&self) -> Result<Vec<usize>> {
        if !self.folder.exists() {
            return Ok(Vec::new());
        }
        let step = |name: &String| name.strip_prefix("step-")?.parse().ok();
        let mut steps: Vec<usize> = files::list(&self.folder)?.iter().filter_map(step).collect();
        steps.sort_unstable();
        Ok(steps)
    }

    pub(super) fn verified(&self, step: usize, layout: &Layout) -> Result<Save> {
        Save::open(&self.folder_of(step))?.verify(step, layout)
    }

    /// Saves a step. One that is saved already gets only its progress rewritten.
    pub(super) fn save(
        &mut self,
        progress: &Progress,
        layout: &Layout,
        tensors: [&[Tensor<1>]; 3],
    ) -> Result<()> {
        std::fs::create_dir_all(&self.folder).at(&self.folder)?;
        files::remove_temporary(&self.folder)?;
        match &mut self.latest {
            Some(save) if save.progress.step == progress.step => save.update(progress)?,
            // A run at step 0 is made again from its settings.
            _ if progress.step == 0 => {}
            _ => {
                // A damaged save of this step may be in the way.
                let folder = self.folder_of(progress.step);
                files::remove(&folder)?;
                self.latest = Some(Save::write(&folder, progress, layout, tensors)?);
            }
        }
        self.write_pointer(progress.step)
    }

    /// Notes that the result has been written.
    pub(super) fn record_result(&mut self, result: Exported) -> Result<()> {
        self.result = Some(result);
        self.write_pointer(result.reached)
    }

    fn previous(&self, step: usize) -> Result<Option<usize>> {
        Ok(self.steps()?.into_iter().rfind(|&other| other < step))
    }

    fn write_pointer(&self, step: usize) -> Result<()> {
        let pointer = Pointer {
            version: VERSION,
            step,
            previous: self.previous(step)?,
            result: self.result,
        };
        files::write_json(&self.folder.join(POINTER), &pointer)
    }

    /// Keeps this save and the one before, and the best that each of them knows.
    pub(super) fn remove_old_saves(&self, progress: &Progress) -> Result<()> {
        let previous = self.previous(progress.step)?;
        let earlier = previous.and_then(|step| Save::open(&self.folder_of(step)).ok());
        let best = [progress.best, earlier.and_then(|save| save.progress.best)];
        let mut kept = vec![progress.step];
        kept.extend(previous);
        kept.extend(best.into_iter().flatten().map(|(step, _)| step));
        for step in self.steps()? {
            if !kept.contains(&step) {
                files::remove(&self.folder_of(step))?;
            }
        }
        Ok(())
    }
}
