//! Everything before the first step: the model, the rows, the plan, and what identifies the run.

use std::path::Path;

use burn::module::Module;
use burn::tensor::Device;

use super::estimate::{MemoryBudget, Workload};
use super::identity::{Identity, identity};
use super::job::{Start, TrainJob};
use super::plan::Plan;
use super::ranks::Ranks;
use super::rows::{Rows, Sources, find_files, read_data};
use super::settings::Export;
use super::start::{Started, loaded_model, new_model};
use crate::error::{Result, ensure};
use crate::pretrained::Pretrained;
use crate::watcher::Watcher;

pub(super) struct Prepared {
    /// With autodiff on.
    pub(super) model: Pretrained,
    pub(super) data: Rows,
    pub(super) plan: Plan,
    pub(super) identity: Identity,
    pub(super) workload: Workload,
}

/// Tokens go into a nameless file in `scratch`.
pub(super) fn prepare(
    job: &TrainJob,
    ranks: &Ranks,
    scratch: &Path,
    device: &Device,
    watcher: &dyn Watcher,
) -> Result<Prepared> {
    let settings = &job.config.training;
    let files = find_files(job, watcher)?;
    let sources = Sources::new(job, &files);
    let memory = MemoryBudget::of(settings, device);
    // Rank 0 downloads, and the others then read the cache.
    let wait = || drop(ranks.broadcast(0, Vec::new()));
    let offline = ranks.rank() > 0;
    if offline {
        wait();
    }
    let Started {
        mut model,
        seq_len,
        weights,
    } = match &job.start {
        Start::Scratch => new_model(job, sources.train, &memory, offline, device, watcher)?,
        Start::Lora(options) | Start::Full(options) => {
            loaded_model(job, options, &memory, offline, device, watcher)?
        }
    };
    if !offline {
        wait();
    }

    let data = read_data(job, &model, sources, seq_len, scratch, watcher)?;
    let longest = data
        .train
        .iter()
        .flatten()
        .map(|span| seq_len.min(span.len as usize))
        .max()
        .unwrap_or(0);
    model.warn_if_past(longest, watcher);
    let mut config = model.decoder.config().clone();
    config.lengthen(longest);
    model.decoder = model
        .decoder
        .with_rope(config.attention.rope_config(), config.max_length)?
        .train();
    model.check_savable()?;

    let plan = Plan::new(settings, &job.start, data.train.len());
    ensure!(
        settings.export == Export::Last || !data.valid.is_empty(),
        "exporting the best state needs validation data"
    );
    let workload = Workload::new(&model, &data, settings, ranks.size());
    memory.check(&workload)?;
    let identity = identity(job, &model, &data, &plan, weights);
    Ok(Prepared {
        model,
        data,
        plan,
        identity,
        workload,
    })
}
