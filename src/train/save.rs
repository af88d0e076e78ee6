//! One saved step: a folder with `progress.json` and three files of tensors, which are the
//! trainable parameters and AdamW's two moments.
//!
//! Since version 2 these are safetensors, by the parameters' paths in the module, and
//! `progress.json` has the CRC-32 of each file and of its own values. Version 3 adds the losses on
//! the parts of the validation data. In version 1 the tensors are bare little-endian f32, end to end
//! in the order of the forward pass, so only their length can be checked.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::loss_scale::LossScale;
use super::parameters::Layout;
use super::ranks::Ranks;
use crate::error::{At, Error, Result, Setting, diagnostic};
use crate::files;
use crate::formats::{TensorFiles, write_tensors};
use crate::ops::{Host, upload};
use crate::quant::{FloatType, RawTensor};
use crate::watcher::NamedMetrics;

pub(super) const VERSION: u32 = 3;
pub(super) const WEIGHTS: &str = "weights";
pub(super) const MEANS: &str = "means";
pub(super) const VARIANCES: &str = "variances";
const PARTS: [&str; 3] = [WEIGHTS, MEANS, VARIANCES];
const PROGRESS: &str = "progress.json";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    pub(super) step: usize,
    pub(super) train_loss: Option<f64>,
    /// At this very step.
    pub(super) valid_loss: Option<f64>,
    /// The mean loss on each part of the validation data, where that has several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) valid_parts: Vec<f64>,
    /// The objective's metrics beside those two losses. Their keys in the file are those of the
    /// first saves that had any.
    #[serde(
        default,
        rename = "train_preferences",
        skip_serializing_if = "NamedMetrics::is_empty"
    )]
    pub(super) train_metrics: NamedMetrics,
    #[serde(
        default,
        rename = "valid_preferences",
        skip_serializing_if = "NamedMetrics::is_empty"
    )]
    pub(super) valid_metrics: NamedMetrics,
    /// The step with the lowest loss of the planned validations, and that loss.
    pub(super) best: Option<(usize, f64)>,
    /// Only where the run computes in f16.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) loss_scale: Option<LossScale>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Save {
    version: u32,
    #[serde(flatten)]
    pub(super) progress: Progress,
    /// By file name.
    #[serde(default)]
    checksums: BTreeMap<String, u32>,
    #[serde(skip)]
    folder: PathBuf,
}

impl Save {
    /// Writes the folder, whole or not at all. `tensors` are the weights, the means and the
    /// variances.
    pub(super) fn write(
        folder: &Path,
        progress: &Progress,
        layout: &Layout,
        tensors: [&[Tensor<1>]; 3],
    ) -> Result<Self> {
        let mut save = Self {
            version: VERSION,
            progress: progress.clone(),
            checksums: BTreeMap::new(),
            folder: folder.to_owned(),
        };
        files::write_folder(folder, |staging| {
            for (part, tensors) in PARTS.into_iter().zip(tensors) {
                let name = save.file_name(part);
                let path = staging.join(&name);
                write_values(&path, layout, tensors, progress.step)?;
                save.checksums.insert(name, file_checksum(&path)?);
            }
            save.write_progress(staging)
        })?;
        Ok(save)
    }

    /// Records what has been learnt about the same weights since, such as their validation loss.
    pub(super) fn update(&mut self, progress: &Progress) -> Result<()> {
        self.progress = progress.clone();
        self.write_progress(&self.folder.clone())
    }

    fn write_progress(&mut self, folder: &Path) -> Result<()> {
        self.checksums
            .insert(PROGRESS.to_owned(), self.progress_checksum());
        files::write_json(&folder.join(PROGRESS), self)
    }

    fn progress_checksum(&self) -> u32 {
        crc32fast::hash(serde_json::json!(self.progress).to_string().as_bytes())
    }

    /// Whether a later release wrote the folder, which must then not be skipped as damaged.
    pub(super) fn is_from_later_release(folder: &Path) -> bool {
        let value = files::read_json::<serde_json::Value>(&folder.join(PROGRESS));
        value.is_ok_and(|value| value["version"].as_u64() > Some(VERSION.into()))
    }

    /// Reads `progress.json` alone.
    pub(super) fn open(folder: &Path) -> Result<Self> {
        Ok(Self {
            folder: folder.to_owned(),
            ..files::read_versioned(&folder.join(PROGRESS), VERSION)?
        })
    }

    /// Checks that this is a whole save of `step`, for these parameters.
    pub(super) fn verify(self, step: usize, layout: &Layout) -> Result<Self> {
        let damaged =
            |name: &str, how: &str| Error::file(&self.folder.join(name), format!("damaged: {how}"));
        let check = |name: &str, found: u32| {
            if self.checksums.get(name) != Some(&found) {
                return Err(damaged(name, "it does not match its checksum"));
            }
            Ok(())
        };
        if self.progress.step != step {
            return Err(damaged(PROGRESS, "it is of another step"));
        }
        for name in PARTS.map(|part| self.file_name(part)) {
            let path = self.folder.join(&name);
            if self.version == 1 {
                let found = path.metadata().at(&path)?.len();
                let expected = 4 * layout.len() as u64;
                if found != expected {
                    let how = format!("it has {found} bytes, not {expected}");
                    return Err(damaged(&name, &how));
                }
                continue;
            }
            check(PROGRESS, self.progress_checksum())?;
            check(&name, file_checksum(&path)?)?;
            let checked = TensorFiles::open(&path)?.check(&layout.listing);
            checked
                .map_err(|faults| Error::file(&path, format!("is not of this model:{faults}")))?;
        }
        Ok(self)
    }

    fn file_name(&self, part: &str) -> String {
        match self.version {
            1 => format!("{part}.f32"),
            _ => format!("{part}.safetensors"),
        }
    }
}

/// Replaces `tensors` with one part of a verified save. Rank 0 has the save, and passes it on.
pub(super) fn load(
    save: Option<&Save>,
    part: &str,
    layout: &Layout,
    tensors: &mut [Tensor<1>],
    ranks: &Ranks,
) -> Result<()> {
    let path = save
        .map(|save| save.folder.join(save.file_name(part)))
        .unwrap_or_default();
    let mut bare = None;
    let mut named = None;
    match save {
        Some(save) if save.version == 1 => bare = Some(File::open(&path).at(&path)?),
        Some(_) => named = Some(TensorFiles::open(&path)?),
        None => {}
    }
    for ((name, shape), shards) in layout.listing.iter().zip(&layout.shards) {
        let mut bytes = Vec::new();
        if let Some(file) = &mut bare {
            bytes.resize(4 * shape.iter().product::<usize>(), 0);
            file.read_exact(&mut bytes).at(&path)?;
        } else if let Some(file) = &named {
            bytes.extend_from_slice(file.get(name).bytes());
        }
        let bytes = ranks.broadcast(0, bytes);
        let mut rest = &bytes[..];
        for tensor in &mut tensors[shards.clone()] {
            let own = rest
                .split_off(..4 * tensor.dims()[0])
                .expect("the shards make up the shape");
            let values = bytemuck::pod_collect_to_vec(own);
            *tensor = upload(values, tensor.dims(), &tensor.device());
        }
    }
    Ok(())
}

fn write_values(path: &Path, layout: &Layout, tensors: &[Tensor<1>], step: usize) -> Result<()> {
    let finite = Cell::new(true);
    write_tensors(path, &layout.listing, FloatType::F32, |index| {
        let mut values = Vec::new();
        for shard in &tensors[layout.shards[index].clone()] {
            values.extend_from_slice(&Host::read(shard));
        }
        // Unlike `all`, a fold has no early exit, so it is vectorized.
        let is_finite = values.iter().fold(true, |all, x| all & x.is_finite());
        finite.set(finite.get() && is_finite);
        RawTensor::from_f32(values, layout.listing[index].1.clone())
    })?;
    if !finite.get() {
        return Err(not_finite("a weight", step));
    }
    Ok(())
}

fn file_checksum(path: &Path) -> Result<u32> {
    let mut file = BufReader::with_capacity(1 << 20, File::open(path).at(path)?);
    let mut hasher = crc32fast::Hasher::new();
    loop {
        let block = file.fill_buf().at(path)?;
        if block.is_empty() {
            return Ok(hasher.finalize());
        }
        hasher.update(block);
        let len = block.len();
        file.consume(len);
    }
}

pub(super) fn not_finite(what: &str, step: usize) -> Error {
    Error::NonFinite(diagnostic!(
        "{what} is not finite at step {step}; earlier saves are intact. Try a lower {}"; Setting::Lr
    ))
}
