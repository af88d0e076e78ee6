//! Scoring a run's result on the records that it held out.

use crate::data::AnswerKind;
use crate::error::{Result, diagnostic};
use crate::eval::{EvaluateConfig, Evaluation};
use crate::pretrained::{LoadOptions, Pretrained};
use crate::train::setup::Setup;
use crate::train::{Ending, Start, TrainReport};

/// A sample of this many gives a score to within 4 points.
const MOST_RECORDS: usize = 500;

/// Free text has its validation loss, and no other score. The result is saved by now, so an error is only
/// a warning. `count` records were held out.
pub(super) fn evaluate_result(
    setup: &Setup,
    report: &TrainReport,
    count: usize,
) -> Option<Evaluation> {
    if report.ending != Ending::Finished || report.answer_kind? == AnswerKind::FreeText {
        return None;
    }
    let Setup { job, watcher, .. } = *setup;
    let config =
        EvaluateConfig::new().with_max_records((count > MOST_RECORDS).then_some(MOST_RECORDS));
    watcher.note(&format!(
        "scoring {} of the {count} held-out records",
        count.min(MOST_RECORDS)
    ));
    let evaluation = result_and_base(setup, report).and_then(|(result, base)| match base {
        Some(base) => result.evaluate_beside(Some(&base), &job.out, &config, watcher),
        None => result.evaluate(&job.out, &config, watcher),
    });
    let warn = |error: &crate::Error| {
        watcher.advise(&diagnostic!("warning: the result has no score: {}"; error.diagnostic()));
    };
    evaluation.inspect_err(warn).ok()
}

/// The result as a user will load it, so that a later evaluation gives the same figures. An adapter needs
/// no base beside it.
fn result_and_base(
    setup: &Setup,
    report: &TrainReport,
) -> Result<(Pretrained, Option<Pretrained>)> {
    let out = &setup.job.out;
    let load =
        |options: LoadOptions| Pretrained::load(&options.for_generation(), &setup.device, &());
    Ok(match &setup.job.start {
        Start::Scratch => (load(LoadOptions::new(out))?, None),
        Start::Lora(given) => {
            let mut options = LoadOptions::default().with_adapter(out);
            options.model.clone_from(&given.model);
            for source in options.model.iter_mut().chain(&mut options.adapter) {
                source.offline = given
                    .model
                    .iter()
                    .chain(&given.adapter)
                    .any(|own| own.offline);
                source.refresh = false;
            }
            (load(options)?, None)
        }
        Start::Full(given) => (load(LoadOptions::new(out))?, Some(load(given.clone())?)),
        Start::Model(given) => {
            let result = report
                .model
                .clone()
                .expect("a finished run returns the model that it was given");
            (result, Some(Pretrained::clone(given)))
        }
    })
}
