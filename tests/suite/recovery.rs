//! Damage to a run's folder, or a stop at a bad moment, never costs a result.

use std::cell::Cell;
use std::fs;
use std::path::Path;

use rotary_lm::{
    Ending, Export, FloatType, LoadOptions, ModelShape, Record, Schedule, Start, Task, TrainJob,
    Watcher, WeightType,
};
use serde_json::json;

use crate::support::*;
use crate::training::metric;

/// Eight steps, which leave the saves of steps 6 and 8.
fn job(scratch: &Scratch, out: &str) -> TrainJob {
    let start = Start::Lora(LoadOptions::new(scratch.model("chat")));
    let mut job = TrainJob::new(start, fixture("chats.jsonl"), scratch.path(out));
    let settings = &mut job.config.training;
    settings.steps = Some(8);
    settings.lr = Some(0.01);
    settings.save_every = 3;
    settings.valid_fraction = Some(0.0);
    settings.pack = false;
    job.resume = true;
    job
}

fn finished(scratch: &Scratch) -> (TrainJob, Tensors) {
    let job = job(scratch, "out");
    job.run(&device(), &()).unwrap();
    let result = folder_tensors(&job.out);
    (job, result)
}

fn flip_a_bit(path: &Path) {
    let mut bytes = fs::read(path).unwrap();
    let at = bytes.len() - 20;
    bytes[at] ^= 1;
    fs::write(path, bytes).unwrap();
}

#[test]
fn with_no_whole_save_a_resume_is_refused_and_changes_nothing() {
    for remove in [true, false] {
        let scratch = Scratch::new();
        let (mut job, result) = finished(&scratch);
        if remove {
            fs::remove_dir_all(job.out.join("state")).unwrap();
        } else {
            flip_a_bit(&job.out.join("state/step-6/means.safetensors"));
            flip_a_bit(&job.out.join("state/step-8/means.safetensors"));
        }
        job.config.training.max_time = Some(0.0);
        assert_refused(job.run(&device(), &()), &["no whole save"]);
        assert_same_tensors(&folder_tensors(&job.out), &result, 0.0);
        assert_eq!(metric(&job.out, "train_loss").len(), 8);
        assert_eq!(job.out.join("state/step-8").exists(), !remove);
    }
}

#[test]
fn a_result_outlives_the_loss_of_every_record_of_it() {
    let scratch = Scratch::new();
    let (mut job, result) = finished(&scratch);
    job.config.training.max_time = Some(0.0);
    fs::remove_dir_all(job.out.join("state/step-8")).unwrap();
    fs::remove_file(job.out.join("state/latest.json")).unwrap();
    assert_eq!(job.run(&device(), &()).unwrap().exported_step, 8);
    fs::remove_dir_all(job.out.join("state")).unwrap();
    fs::write(job.out.join("metrics.jsonl"), "").unwrap();
    assert_refused(job.run(&device(), &()), &["no whole save"]);
    assert_refused(job.dry_run(&device(), &()), &["no whole save"]);
    assert_same_tensors(&folder_tensors(&job.out), &result, 0.0);
}

#[test]
fn a_run_that_stopped_before_its_first_step_goes_on() {
    let scratch = Scratch::new();
    let mut job = job(&scratch, "out");
    job.config.training.max_time = Some(0.0);
    assert_eq!(job.run(&device(), &()).unwrap().steps, 0);
    job.config.training.max_time = None;
    assert_eq!(job.run(&device(), &()).unwrap().steps, 8);
}

#[test]
fn the_newest_save_is_found_whatever_the_pointer_says() {
    let scratch = Scratch::new();
    let (job, _) = finished(&scratch);
    let pointer = job.out.join("state/latest.json");
    for content in [
        None,
        Some(json!({"version": 2, "step": 5}).to_string()),
        Some("{".into()),
    ] {
        match content {
            Some(content) => fs::write(&pointer, content).unwrap(),
            None => fs::remove_file(&pointer).unwrap(),
        }
        assert_eq!(job.run(&device(), &()).unwrap().resumed_from_step, 8);
        assert!(job.out.join("state/step-6").exists());
    }
}

#[test]
fn a_damaged_save_gives_way_to_the_one_before() {
    for name in [
        "weights.safetensors",
        "means.safetensors",
        "variances.safetensors",
        "progress.json",
    ] {
        let scratch = Scratch::new();
        let (mut job, result) = finished(&scratch);
        let path = job.out.join("state/step-8").join(name);
        if name == "progress.json" {
            edit_json(&path, &json!({"train_loss": 0.5}));
        } else {
            flip_a_bit(&path);
        }
        // An early end does not put earlier weights over the finished ones.
        let notes = Notes::default();
        job.config.training.max_time = Some(0.0);
        let report = job.run(&device(), &notes).unwrap();
        assert_eq!((report.resumed_from_step, report.exported_step), (6, 8));
        assert_says(&notes.take(), &["step 8 cannot be used", name, "checksum"]);
        assert_same_tensors(&folder_tensors(&job.out), &result, 0.0);

        job.config.training.max_time = None;
        assert_eq!(job.run(&device(), &()).unwrap().ending, Ending::Finished);
        assert_same_tensors(&folder_tensors(&job.out), &result, 0.0);
    }
}

/// Interrupts once it has been told of progress so many times.
struct StopAfter(Task, Cell<usize>);

impl Watcher for StopAfter {
    fn advance(&self, task: Task, _: u64, _: u64, _: &str) {
        self.1
            .set(self.1.get().saturating_sub(usize::from(task == self.0)));
    }

    fn interrupted(&self) -> bool {
        self.1.get() == 0
    }
}

#[test]
fn the_best_weights_are_the_same_wherever_the_run_is_stopped() {
    let scratch = Scratch::new();
    let best = |out: &str| {
        let mut job = job(&scratch, out);
        job.valid_records = vec![Record::pair("the sea", "QZ#7@KWJ%")];
        job.config.training.valid_fraction = None;
        job.config.training.lr = Some(0.05);
        job.config.training.export = Export::Best;
        job
    };
    let unbroken = best("unbroken");
    let step = unbroken.run(&device(), &()).unwrap().exported_step;
    assert!(
        step < 8 && metric(&unbroken.out, "valid_loss").len() == 9,
        "{step}"
    );

    let job = best("out");
    let stopped = job.run(&device(), &StopAfter(Task::Train, Cell::new(step)));
    assert_eq!(stopped.unwrap().steps, step);
    assert_eq!(job.run(&device(), &()).unwrap().exported_step, step);
    assert_same_tensors(
        &folder_tensors(&job.out),
        &folder_tensors(&unbroken.out),
        0.0,
    );
}

#[test]
fn a_long_step_and_the_learning_of_a_tokenizer_can_be_stopped() {
    let scratch = Scratch::new();
    let mut job = job(&scratch, "out");
    job.config.training.grad_accum = 100;
    let report = job
        .run(&device(), &StopAfter(Task::Train, Cell::new(2)))
        .unwrap();
    assert_eq!((report.steps, report.ending), (0, Ending::Interrupted));

    let mut job = TrainJob::from_records(
        Start::Scratch,
        [Record::text(prose(20_000))],
        scratch.path("new"),
    );
    job.config.model = Some(ModelShape::new(1, 8, 2));
    job.config.tokenizer.bpe = Some(300);
    let stopped = job.run(&device(), &StopAfter(Task::LearnTokenizer, Cell::new(1)));
    assert_refused(stopped, &["interrupted"]);
}

#[test]
fn a_run_at_a_constant_rate_is_made_longer_with_its_own_warm_up() {
    let scratch = Scratch::new();
    let mut job = job(&scratch, "out");
    job.config.training.schedule = Schedule::Constant;
    for steps in [10, 20] {
        job.config.training.steps = Some(steps);
        let report = job.run(&device(), &()).unwrap();
        assert_eq!(
            (report.resumed_from_step, report.steps),
            (steps - 10, steps)
        );
    }
}

#[cfg(unix)]
#[test]
fn a_model_fills_a_folder_that_exists_and_clears_what_a_kill_left() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    let scratch = Scratch::new();
    let model = load(&LoadOptions::new(scratch.model("chat")));
    let inside = scratch.write("private/.rotary-tmp-old/model.safetensors", "half");
    let beside = scratch.write(".rotary-tmp-old/model.safetensors", "half");
    let folder = scratch.path("private");
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o700)).unwrap();
    let before = folder.metadata().unwrap();
    model.save(&folder, None).unwrap();
    model.save(scratch.path("new"), None).unwrap();
    let after = folder.metadata().unwrap();
    assert_eq!((after.ino(), after.mode()), (before.ino(), before.mode()));
    assert_same_tensors(
        &folder_tensors(&folder),
        &folder_tensors(&scratch.path("chat")),
        0.0,
    );
    assert!(!inside.parent().unwrap().exists() && !beside.parent().unwrap().exists());
}

#[test]
fn rounded_weights_are_not_saved_as_if_they_were_the_originals() {
    let scratch = Scratch::new();
    let mut options = LoadOptions::new(scratch.model("chat"));
    options.weight_type = WeightType::Q8;
    assert_refused(
        load(&options).save(scratch.path("a"), None),
        &["rounded to q8"],
    );
    options.weight_type = WeightType::Float(FloatType::F16);
    assert_refused(
        load(&options).save(scratch.path("a"), None),
        &["rounded to f16"],
    );
    load(&options)
        .save(scratch.path("a"), Some(FloatType::F16))
        .unwrap();
}

#[test]
fn a_dry_run_refuses_a_folder_that_cannot_be_made() {
    let scratch = Scratch::new();
    scratch.write("file", "");
    assert_refused(
        job(&scratch, "file/out").dry_run(&device(), &()),
        &["file/out"],
    );
}
