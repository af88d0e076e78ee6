//! Everything before the first step: the model, the batch source, the plan, and what identifies the run.

use std::path::{Path, PathBuf};

use burn::module::Module;

use super::estimate::{MemoryBudget, Workload};
use super::identity::identity;
use super::job::Start;
use super::manifest::Identity;
use super::objective::{Prediction, check_teacher};
use super::parameters::Layout;
use super::plan::Plan;
use super::settings::Export;
use super::setup::Setup;
use super::source::{self, BatchSource, Item, Reader, find_files};
use super::start::starting_model;
use crate::data::{AnswerKind, Dataset, HeldOut};
use crate::error::{Result, Setting, diagnostic, ensure};
use crate::generate::Choices;
use crate::pretrained::Pretrained;

pub(super) struct Prepared {
    /// With autodiff on.
    pub(super) model: Pretrained,
    pub(super) layout: Layout,
    pub(super) source: Box<dyn BatchSource>,
    pub(super) plan: Plan,
    pub(super) identity: Identity,
    pub(super) workload: Workload,
    /// Whether the result can be written as a model folder or an adapter.
    pub(super) is_exported: bool,
    /// See [`TrainReport::held_out`](crate::TrainReport::held_out).
    pub(super) held_out: Option<PathBuf>,
    pub(super) held_out_rows: Option<HeldOut>,
    pub(super) answer_kind: Option<AnswerKind>,
}

/// Tokens go into a nameless file in `scratch`.
pub(super) fn prepare(setup: &Setup, scratch: &Path) -> Result<Prepared> {
    let Setup { job, watcher, .. } = *setup;
    let memory = MemoryBudget::of(setup.settings, &setup.device, setup.ranks);
    let wait_for_downloads = || drop(setup.ranks.broadcast(0, Vec::new()));
    if setup.offline {
        wait_for_downloads();
    }
    let files = find_files(setup)?;
    let dataset = Dataset::new(&files.train, &job.records, &setup.data_options);
    let started = starting_model(setup, dataset, &memory)?;
    if !setup.offline {
        wait_for_downloads();
    }

    let mut model = started.model.with_record_format(&job.data_options.format)?;
    if let Some(teacher) = &job.teacher {
        check_teacher(&model, teacher)?;
    }
    let reader = Reader {
        setup,
        model: &model,
        files: &files,
        seq_len: started.seq_len,
        scratch,
    };
    let mut source = source::open(&reader)?;
    let data = source.data();
    let answer_kind = data.corpora[0]
        .has_answers()
        .then(|| reader.answer_kind(&data.corpora[0]));
    model.record_format.choices = reader.choices(&data.corpora[0]);
    if let Some(labels) = Choices::of(&model)? {
        watcher.advise(&diagnostic!(
            "the result will answer with one of {} labels, unless you set {}";
            labels.texts().len().to_string(), Setting::NoChoices
        ));
    }
    let lengths = data.train.iter().flatten().map(|span| span.len as usize);
    let longest = lengths.max().unwrap_or(0).min(data.corpora[0].seq_len);
    if !matches!(job.start, Start::Scratch) {
        model.warn_if_past(longest, watcher);
    }
    if let Some(teacher) = job
        .teacher
        .as_ref()
        .filter(|teacher| longest > teacher.reach)
    {
        watcher.note(&format!(
            "warning: an example has {longest} tokens, and the teacher is reliable only up to {}",
            teacher.reach
        ));
    }
    let mut config = model.decoder.config().clone();
    config.lengthen(longest);
    model.decoder = model
        .decoder
        .with_rope(config.attention.rope_config(), config.max_length)?
        .train();
    let is_exported = can_export(setup, &model)?;
    if let Some(rule) = config.attention.self_extend {
        let length = rule.trained_length;
        watcher.note(&format!(
            "the result records self-extend, which transformers and GGUF cannot express: elsewhere it is the same \
             model only up to {length} tokens"
        ));
        if longest <= length {
            watcher.advise(&diagnostic!(
                "no example is longer than {length} tokens, so self-extend changes nothing in this training; it \
                 starts at {}"; Setting::MaxLength
            ));
        }
    }

    let plan = Plan::new(setup, &model.decoder, data);
    ensure!(
        plan.export == Export::Last || !data.valid.is_empty(),
        "exporting the best state needs validation data"
    );
    let workload = Workload::new(setup, &model.decoder, data);
    memory.check(&workload)?;
    let identity = identity(setup, &model, data, &plan, started.weights, started.compute);
    let records = data.corpora[0].records_of(data.train.iter().flatten());
    model.decoder.add_trained_records(&records);
    let has_held_out = !files.test.is_empty() || (job.valid.is_none() && !data.valid.is_empty());
    let held_out = (has_held_out && !files.train.is_empty())
        .then(|| job.data.clone())
        .or(job.valid.clone());
    let held_out = held_out.filter(|_| data.corpora[0].has_answers());
    let valid_files = if data.corpora.len() > 1 {
        &files.valid
    } else {
        &files.train
    };
    let valid = data.valid.concat();
    let held_out_rows = HeldOut::new(
        valid_files,
        &setup.data_options,
        data.validation_corpus(),
        &valid,
    )?;
    if job.objective.is_some() {
        check_has_no_parameters(setup, &model, &mut *source)?;
    }
    Ok(Prepared {
        layout: Layout::of(&model.decoder),
        model,
        source,
        plan,
        identity,
        workload,
        is_exported,
        held_out,
        held_out_rows,
        answer_kind,
    })
}

/// A run whose result could not be written is refused before it begins, unless it returns the model.
fn can_export(setup: &Setup, model: &Pretrained) -> Result<bool> {
    if !matches!(setup.job.start, Start::Model(_)) {
        return model.check_config().map(|()| true);
    }
    let mut base = model.decoder.clone();
    let has_changed_base = base.detach_lora().is_some()
        && !(base.param_ids().is_empty() && (model.name().is_empty() || base.is_unchanged()));
    let reason = match model.check_config() {
        Err(error) => error.to_string(),
        Ok(()) if has_changed_base => {
            "its own weights are trained too, and an adapter does not hold them".to_owned()
        }
        Ok(()) => return Ok(true),
    };
    let message =
        format!("the trained model is returned, and not written to the run's folder: {reason}");
    setup.watcher.note(&message);
    Ok(false)
}

/// Refuses an objective whose loss needs a gradient even where nothing in the model does.
fn check_has_no_parameters(
    setup: &Setup,
    model: &Pretrained,
    source: &mut dyn BatchSource,
) -> Result<()> {
    let batches = source
        .batches(model, &[Item::Train(0)], &[0], setup.watcher)?
        .batches;
    let frozen = model.decoder.clone().no_grad();
    let prediction = Prediction::in_run(&frozen, &batches[0])?;
    ensure!(
        !setup.objective.loss(&prediction)?.sum.is_tracked(),
        "the objective has trainable parameters of its own, which a job would neither train nor save; freeze them \
         with `no_grad`, or train them with the model in a loop of your own"
    );
    Ok(())
}
