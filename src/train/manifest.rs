//! `run.json`: what a resume must match.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::job::TrainJob;
use super::legacy::VERSION;
use crate::error::{Error, Result};
use crate::files;

pub(super) const FILE: &str = crate::formats::RUN_FILE;

/// Whatever decides a run's result, by a name that a user would know. Ranks must agree on it, and
/// so must a resume.
pub(super) type Identity = Map<String, Value>;

pub(super) const TOKENS: &str = "data (tokens)";
pub(super) const COMPUTE: &str = "compute";
pub(super) const OBJECTIVE: &str = "objective";
pub(super) const DROPOUT: &str = "lora dropout";
pub(super) const STEPS_WANTED: &str = "steps wanted";

/// A line for each thing that `other` has differently.
pub(super) fn differences(ours: &Identity, other: &Identity, [here, there]: [&str; 2]) -> String {
    let line = |(name, value): (&String, &Value)| {
        let ours = ours.get(name).unwrap_or(&Value::Null);
        // That figure follows from the others, and no user sets it.
        (ours != value && name != STEPS_WANTED)
            .then(|| format!("\n  {name}: {value} {there}, {ours} {here}"))
    };
    other.iter().filter_map(line).collect()
}

#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub(super) version: u32,
    /// For a person who finds the folder later. A resume does not compare these two.
    model: String,
    data: PathBuf,
    pub(super) identity: Identity,
}

impl Manifest {
    /// That of the run in `folder`, if one has begun there.
    pub(super) fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(FILE);
        if !path.exists() {
            return Ok(None);
        }
        let mut manifest: Self = files::read_versioned(&path, VERSION)?;
        // A run that does not name one of these had what was then the only choice.
        let identity = &mut manifest.identity;
        identity.entry(COMPUTE).or_insert("f32".into());
        identity.entry(OBJECTIVE).or_insert("sft".into());
        identity.entry(DROPOUT).or_insert(0.0.into());
        Ok(Some(manifest))
    }

    /// Writes that of a new run.
    pub(super) fn write(job: &TrainJob, model: &str, identity: &Identity) -> Result<()> {
        let manifest = Self {
            version: VERSION,
            model: model.to_owned(),
            data: PathBuf::from(&*job.data.to_string_lossy()),
            identity: identity.clone(),
        };
        files::write_json(&job.out.join(FILE), &manifest)
    }

    /// Refuses a job that would not go on with this run, which is in `folder`.
    pub(super) fn check(&self, folder: &Path, identity: &Identity) -> Result<()> {
        let lines = differences(identity, &self.identity, ["now", "then"]);
        if !lines.is_empty() {
            let mut message = format!("cannot resume, as this differs from the saved run:{lines}");
            if identity.get(TOKENS) != self.identity.get(TOKENS) {
                message += "\nthe tokens depend on the data, its encoding, columns and formats, the system turn, the template and its variables";
            }
            return Err(Error::file(folder, message));
        }
        Ok(())
    }
}
