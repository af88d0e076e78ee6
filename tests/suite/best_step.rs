//! Which step's weights a run ends with.

use std::cell::Cell;

use rotary_lm::eval::PerplexityConfig;
use rotary_lm::{
    Export, LoadOptions, ObjectiveKind, Record, Schedule, Start, StepMetrics, TrainJob, Watcher,
};
use serde_json::json;

use crate::support::*;
use crate::training::metric;

const STEPS: usize = 12;

/// A run that learns one answer by heart, and so gets ever worse at `held_out` others.
fn overfitting(scratch: &Scratch, held_out: u8, out: &str) -> TrainJob {
    let start = Start::Full(LoadOptions::new(scratch.model("chat")));
    let mut job = TrainJob::from_records(start, [Record::pair("a", "yes")], scratch.path(out));
    let line = |index: u8| {
        let answer = char::from(b'A' + index).to_string().repeat(4);
        format!("{}\n", json!({"prompt": "a", "completion": answer}))
    };
    job.valid = Some(scratch.write("valid.jsonl", String::from_iter((0..held_out).map(line))));
    job.resume = true;
    let settings = &mut job.config.training;
    settings.steps = Some(STEPS);
    settings.eval_every = Some(3);
    settings.lr = Some(0.05);
    settings.schedule = Schedule::Constant;
    settings.warmup_steps = Some(0);
    job
}

#[test]
fn the_best_step_is_the_result_where_validation_can_tell_it_from_the_last() {
    let scratch = Scratch::new();
    let job = overfitting(&scratch, 12, "out");
    let report = job.run(&device(), &()).unwrap();
    let losses = metric(&job.out, "valid_loss");
    let lowest = losses[1..].iter().copied().fold(f32::MAX, f32::min);
    let result = load(&LoadOptions::new(&job.out));
    let scored = result.perplexity(job.valid.as_ref().unwrap(), &PerplexityConfig::new(), &());
    let found = [
        scored.unwrap().loss,
        report.valid_loss.unwrap(),
        report.last_valid_loss.unwrap(),
    ];
    assert_close(
        &found.map(|loss| loss as f32),
        &[lowest, lowest, losses[4]],
        1e-4,
        "losses",
    );
    assert!(report.exported_step < STEPS);
    assert_says(
        &report.to_string(),
        &[&format!("validation loss {:.4}", found[1])],
    );

    // The folder of a finished run takes another choice.
    drop(result);
    let mut last = job.clone();
    last.config.training.export = Export::Last;
    assert_eq!(last.run(&device(), &()).unwrap().exported_step, STEPS);
}

#[test]
fn a_few_held_out_records_leave_the_last_step_as_the_result() {
    let scratch = Scratch::new();
    let report = overfitting(&scratch, 3, "out").run(&device(), &()).unwrap();
    assert!(report.best_valid_loss < report.valid_loss);
    assert_eq!(report.exported_step, STEPS);
}

#[test]
fn a_best_step_that_some_records_favour_and_others_do_not_is_passed_over() {
    let scratch = Scratch::new();
    let mut job = overfitting(&scratch, 0, "out");
    job.valid = None;
    job.config.training.pack = false;
    let alike = (0..9).map(|index| Record::pair(index.to_string(), "yes"));
    job.valid_records = alike.chain([Record::pair("a", "Q".repeat(90))]).collect();
    let report = job.run(&device(), &()).unwrap();
    assert!(report.best_valid_loss < report.valid_loss, "{report:?}");
    assert_eq!(report.exported_step, STEPS);
}

struct StopAt(usize, Cell<bool>);

impl Watcher for StopAt {
    fn metrics(&self, metrics: &StepMetrics) {
        self.1.set(metrics.step >= self.0);
    }

    fn interrupted(&self) -> bool {
        self.1.get()
    }
}

#[test]
fn a_run_that_is_stopped_or_made_longer_ends_with_the_same_step() {
    let scratch = Scratch::new();
    let unbroken = overfitting(&scratch, 12, "unbroken");
    let expected = unbroken.run(&device(), &()).unwrap();

    let mut job = overfitting(&scratch, 12, "out");
    job.config.training.steps = Some(6);
    job.run(&device(), &()).unwrap();
    job.config.training.steps = Some(STEPS);
    let stopped = job.run(&device(), &StopAt(10, Cell::new(false))).unwrap();
    assert_eq!((stopped.exported_step, stopped.valid_loss), (10, None));
    let report = job.run(&device(), &()).unwrap();
    assert_eq!(
        (report.exported_step, report.valid_loss),
        (expected.exported_step, expected.valid_loss)
    );
    assert_same_tensors(
        &folder_tensors(&job.out),
        &folder_tensors(&unbroken.out),
        0.0,
    );
}

#[test]
fn dpo_reports_the_margin_of_the_step_that_it_keeps() {
    let scratch = Scratch::new();
    let mut job = overfitting(&scratch, 0, "out");
    job.valid = None;
    job.config.training.objective = ObjectiveKind::Dpo;
    job.records = vec![Record::preference("a", "yes", "no")];
    let opposite = |index: usize| Record::preference(index.to_string(), "no", "yes");
    job.valid_records = (0..10).map(opposite).collect();
    let report = job.run(&device(), &()).unwrap();
    assert_eq!(report.exported_step, 3);
    let margin = report.valid_margin.unwrap() as f32;
    assert_eq!(margin, metric(&job.out, "valid_margin")[1]);
}
