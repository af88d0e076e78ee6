//! Saved states. Each is a folder that appears whole, and counts only once `latest.json` has been
//! renamed to name it.
//!
//! A state holds `progress.json` and three files of little-endian f32: the trainable parameters end
//! to end, in the order of the forward pass, and AdamW's two moments in the same order.

use std::fs::File;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::Ranks;
use super::folder::VERSION;
use crate::error::{At, Error, Result};
use crate::files;
use crate::ops::{Host, upload};

pub(super) const WEIGHTS: &str = "weights.f32";
pub(super) const MEANS: &str = "means.f32";
pub(super) const VARIANCES: &str = "variances.f32";
const POINTER: &str = "latest.json";
const PROGRESS: &str = "progress.json";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    version: u32,
    pub(super) step: usize,
    pub(super) train_loss: Option<f64>,
    /// At this very step.
    pub(super) valid_loss: Option<f64>,
    /// The step with the lowest validation loss, and that loss.
    pub(super) best: Option<(usize, f64)>,
}

#[derive(Serialize, Deserialize)]
struct Pointer {
    version: u32,
    step: usize,
    previous: Option<usize>,
}

/// The `state` folder of a run.
pub(super) struct States(PathBuf);

impl States {
    pub(super) fn of(run: &Path) -> Self {
        Self(run.join("state"))
    }

    fn folder(&self, step: usize) -> PathBuf {
        self.0.join(format!("step-{step}"))
    }

    fn pointer(&self) -> Result<Option<Pointer>> {
        let path = self.0.join(POINTER);
        path.exists()
            .then(|| files::read_versioned(&path, VERSION))
            .transpose()
    }

    pub(super) fn latest(&self) -> Result<Option<Progress>> {
        self.pointer()?
            .map(|pointer| {
                files::read_versioned(&self.folder(pointer.step).join(PROGRESS), VERSION)
            })
            .transpose()
    }

    /// Saves a state, then removes all but it, the one before and the best. A step that is saved
    /// already gets only its progress rewritten.
    pub(super) fn save(
        &self,
        progress: &Progress,
        tensors: [(&str, &[Tensor<1>]); 3],
    ) -> Result<()> {
        let step = progress.step;
        let before = self.pointer()?;
        let write_progress = |folder: &Path| {
            files::write_json(
                &folder.join(PROGRESS),
                &Progress {
                    version: VERSION,
                    ..progress.clone()
                },
            )
        };
        if before.as_ref().is_some_and(|pointer| pointer.step == step) {
            return write_progress(&self.folder(step));
        }
        // A kill may have left this step's folder behind, with no pointer to it.
        files::remove(&self.folder(step))?;
        files::write_folder(&self.folder(step), |folder| {
            tensors
                .iter()
                .try_for_each(|(name, tensors)| write_values(&folder.join(name), tensors, step))?;
            write_progress(folder)
        })?;
        let previous = before.map(|pointer| pointer.step);
        files::write_json(
            &self.0.join(POINTER),
            &Pointer {
                version: VERSION,
                step,
                previous,
            },
        )?;
        self.tidy(progress)
    }

    /// Removes the states that are no longer needed, and what a killed save left.
    pub(super) fn tidy(&self, progress: &Progress) -> Result<()> {
        let previous = self.pointer()?.and_then(|pointer| pointer.previous);
        let kept = [
            Some(progress.step),
            previous,
            progress.best.map(|(step, _)| step),
        ]
        .map(|step| step.map(|step| self.folder(step)));
        let names = if self.0.exists() {
            files::list(&self.0)?
        } else {
            Vec::new()
        };
        let ours = names
            .iter()
            .filter(|name| name.starts_with("step-") || name.starts_with(files::TEMPORARY_PREFIX));
        ours.map(|name| self.0.join(name))
            .filter(|path| !kept.contains(&Some(path.clone())))
            .try_for_each(|path| files::remove(&path))
    }

    /// Replaces `tensors` with those of a saved file. Rank 0 reads it and passes it on.
    pub(super) fn load(
        &self,
        step: usize,
        name: &str,
        tensors: &mut [Tensor<1>],
        ranks: &Ranks,
    ) -> Result<()> {
        let path = self.folder(step).join(name);
        let mut file = (ranks.rank() == 0)
            .then(|| File::open(&path))
            .transpose()
            .at(&path)?;
        let expected: u64 = tensors
            .iter()
            .map(|tensor| 4 * tensor.dims()[0] as u64)
            .sum();
        if let Some(found) = file
            .as_ref()
            .map(File::metadata)
            .transpose()
            .at(&path)?
            .map(|m| m.len())
            .filter(|&len| len != expected)
        {
            let hint = format!("to go back one save, set \"step\" to \"previous\" in {POINTER}");
            return Err(Error::file(
                &path,
                format!("damaged: it has {found} bytes, not {expected}; {hint}"),
            ));
        }
        for tensor in tensors {
            let mut bytes = vec![0; 4 * tensor.dims()[0]];
            file.iter_mut()
                .try_for_each(|file| file.read_exact(&mut bytes))
                .at(&path)?;
            *tensor = upload(
                bytemuck::pod_collect_to_vec(&ranks.broadcast(0, bytes)),
                tensor.dims(),
                &tensor.device(),
            );
        }
        Ok(())
    }
}

fn write_values(path: &Path, tensors: &[Tensor<1>], step: usize) -> Result<()> {
    let mut finite = true;
    files::write_with(path, |file| {
        tensors.iter().map(Host::read).try_for_each(|values| {
            finite &= values
                .iter()
                .fold(true, |all, value| all & value.is_finite());
            file.write_all(bytemuck::cast_slice(&values))
        })
    })?;
    if finite {
        Ok(())
    } else {
        Err(not_finite("a weight", step))
    }
}

pub(super) fn not_finite(what: &str, step: usize) -> Error {
    Error::NonFinite(format!(
        "{what} is not finite at step {step}; earlier saves are intact. Try a lower --lr"
    ))
}
