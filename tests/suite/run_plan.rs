//! What a run makes of its records: which are held out, how they are packed, and how many steps they get.

use rotary_lm::{LoadOptions, Record, Start, TrainJob};

use crate::data::dry_run;
use crate::support::*;

#[test]
fn splits_are_known_by_name_and_test_data_is_never_trained_on() {
    let lines = |count: usize| {
        String::from_iter((0..count).map(|i| format!("{{\"text\": \"{count} {i}\"}}\n")))
    };
    for names in [
        [
            "data/train-00000-of-00001.jsonl",
            "data/validation-00000-of-00001.jsonl",
            "data/test-00000-of-00001.jsonl",
        ],
        ["train/unit_test.jsonl", "dev/a.jsonl", "test/a.jsonl"],
        [
            "training_data/train.jsonl",
            "training_data/valid.jsonl",
            "training_data/test.jsonl",
        ],
        [
            "train_val/trainset.jsonl",
            "train_val/valData.jsonl",
            "train_val/test_data.jsonl",
        ],
        ["web_training.jsonl", "web_dev.jsonl", "web_testing.jsonl"],
        ["sql.jsonl", "sql_val.jsonl", "sql_test.jsonl"],
    ] {
        let scratch = Scratch::new();
        for (name, count) in names.into_iter().zip([5, 3, 2]) {
            scratch.write(&format!("set/{name}"), lines(count));
        }
        scratch.write("set/README.md", "About");
        let (_, notes) = dry_run(
            LoadOptions::new(scratch.model("chat")),
            &scratch.path("set"),
            16,
        );
        assert_says(
            &notes,
            &[
                "on 5 examples",
                "3 held out",
                "test data is not used",
                &names[2].replace('/', std::path::MAIN_SEPARATOR_STR),
                "README.md",
            ],
        );
    }
    let scratch = Scratch::new();
    scratch.write("books/dog-training.jsonl", lines(1));
    for name in [
        "the-last-train.txt",
        "test-of-time.txt",
        "wiki.txt",
        "wiki_test.txt",
    ] {
        scratch.write(&format!("books/{name}"), "yes");
    }
    let (_, notes) = dry_run(
        LoadOptions::new(scratch.model("chat")),
        &scratch.path("books"),
        16,
    );
    assert_says(&notes, &["3 text files and 1 records", "wiki_test.txt"]);
}

#[test]
fn copies_of_a_record_stay_on_one_side() {
    let scratch = Scratch::new();
    let records = (0..60).map(|i| Record::pair((i % 3).to_string(), "yes"));
    let start = Start::Lora(LoadOptions::new(scratch.model("chat")));
    let mut job = TrainJob::from_records(start, records, scratch.path("out"));
    job.config.training.valid_fraction = Some(0.25);
    let notes = Notes::default();
    job.dry_run(&device(), &notes).unwrap();
    assert_says(
        &notes.take(),
        &[
            "57 of the records are duplicates",
            "on 40 examples",
            "20 held out",
        ],
    );
}

#[test]
fn few_answers_are_packed_only_as_far_as_leaves_enough_steps() {
    let scratch = Scratch::new();
    let start = Start::Lora(LoadOptions::new(scratch.model("chat")));
    let planned = |count: usize, steps: Option<usize>| {
        let records = (0..count).map(|i| Record::pair(format!("{i:04}"), "yes"));
        let mut job = TrainJob::from_records(start.clone(), records, scratch.path("out"));
        job.config.training.valid_fraction = Some(0.0);
        job.config.training.steps = steps;
        let found = job.dry_run(&device(), &()).unwrap();
        (
            found.rows,
            found.steps,
            128 / (found.examples[0].tokens.len() - 1),
        )
    };
    let (rows, steps, per_row) = planned(40, None);
    assert_eq!((rows, steps), (40, 200));
    assert_eq!(planned(400, None), (200, 200, per_row));
    let full = 2000_usize.div_ceil(per_row);
    assert_eq!(planned(2000, None), (full, full, per_row));
    assert_eq!(
        planned(40, Some(5)),
        (40_usize.div_ceil(per_row), 5, per_row)
    );
}

#[test]
fn answers_that_the_model_nearly_gives_already_get_fewer_steps_and_a_resume_keeps_them() {
    let scratch = Scratch::new();
    let records = vec![Record::pair("say", "yes"); 40];
    let options = LoadOptions::new(scratch.model("chat"));
    let mut first = TrainJob::from_records(
        Start::Lora(options.clone()),
        records.clone(),
        scratch.path("first"),
    );
    first.config.training.steps = Some(30);
    first.config.training.lr = Some(0.03);
    assert!(first.run(&device(), &()).unwrap().train_loss < Some(1.5));

    let start = Start::Lora(options.with_adapter(&first.out));
    let mut job = TrainJob::from_records(start, records, scratch.path("out"));
    job.config.training.max_time = Some(0.0);
    job.resume = true;
    for measures in [true, false] {
        let notes = Notes::default();
        assert_eq!(job.run(&device(), &notes).unwrap().planned_steps, 60);
        assert_eq!(notes.take().contains("calls for about 50 steps"), measures);
    }
}
