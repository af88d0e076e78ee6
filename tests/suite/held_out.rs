//! A score from one file: which rows a run holds out, and evaluating on them.

use std::fs;

use serde_json::{Value, json};

use crate::choices::{labelled, table};
use crate::support::*;

const TRAIN: &str = "finetune -m chat --data data.csv --steps 2 --lr 0.01 --sample-answers 0";

/// The rows of `data.csv` that the run in `folder` has noted.
fn held_rows<'a>(scratch: &Scratch, folder: &str, rows: &'a [String]) -> Vec<&'a str> {
    let noted = read_json(scratch.path(&format!("{folder}/held_out.json")));
    let lines: Vec<usize> = list(&noted["files"][0]["rows"]);
    lines
        .into_iter()
        .map(|line| rows[line - 2].as_str())
        .collect()
}

#[test]
fn each_label_gives_its_share_and_a_prompt_stays_on_one_side() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let mut rows = labelled();
    // Each prompt comes again: as it is, or in other case and spacing.
    rows.extend(
        labelled()
            .iter()
            .map(|row| row.replacen("sea ", "SEA  ", 1)),
    );
    rows.push("alone,rare".to_owned());
    scratch.write("data.csv", table(&rows));
    for seed in 0..3 {
        scratch
            .run(&format!(
                "{TRAIN} --out run{seed} --seed {seed} --no-evaluate"
            ))
            .ok();
        let held = held_rows(&scratch, &format!("run{seed}"), &rows);
        let count = |label: &str| held.iter().filter(|row| row.ends_with(label)).count();
        assert_eq!([count(",sea"), count(",salt"), count(",rare")], [8, 16, 0]);
        let (first, again) = held.split_at(12);
        assert_eq!(
            first,
            Vec::from_iter(again.iter().map(|row| row.replace("SEA  ", "sea ")))
        );
    }
    for file in fs::read_dir(scratch.path("run0"))
        .unwrap()
        .map(Result::unwrap)
    {
        let content = fs::read(file.path()).unwrap_or_default();
        assert!(
            !String::from_utf8_lossy(&content).contains("salt 1"),
            "{file:?}"
        );
    }
}

#[test]
fn evaluate_repeats_the_score_that_a_run_ends_with() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let mut rows = labelled();
    scratch.write("data.csv", table(&rows));
    let ended = scratch.run(&format!("{TRAIN} --out run --json")).json();
    let repeated = scratch.run("evaluate --adapter run --json").json();
    assert_eq!(ended["evaluation"], repeated);
    assert_eq!(repeated["records"], 12);

    let held = Vec::from_iter(
        held_rows(&scratch, "run", &rows)
            .into_iter()
            .map(str::to_owned),
    );
    scratch.write("held.csv", table(&held));
    assert_eq!(
        scratch
            .run("evaluate --adapter run --data held.csv --json")
            .json(),
        repeated
    );

    let full = scratch
        .run(&format!("{TRAIN} --out full --full --json"))
        .json();
    assert_eq!(full["evaluation"]["base"], repeated["base"]);
    assert_eq!(
        scratch.run("evaluate -m full --json").json()["labels"],
        full["evaluation"]["labels"]
    );

    // The sheet is sorted, grows, and loses a row.
    rows.retain(|row| *row != held[0]);
    rows.push("new,sea".to_owned());
    rows.reverse();
    scratch.write("data.csv", table(&rows));
    let later = scratch.run("evaluate --adapter run").ok();
    assert_says(&later.stderr, &["only 11 of the 12"]);
    assert_says(&later.stdout, &["11 records", "accuracy", "precision"]);

    fs::remove_file(scratch.path("data.csv")).unwrap();
    scratch
        .run("evaluate --adapter run")
        .refused(&["data.csv", "--data"]);
    scratch
        .run("evaluate -m chat")
        .refused(&["training run", "--data"]);
}

#[test]
fn the_rows_of_a_saved_run_are_found() {
    let scratch = Scratch::new();
    let folder = scratch.model("chat");
    scratch.write("data.csv", table(&labelled()));
    scratch.write("chat/run.json", "{}");
    scratch.write("chat/metrics.jsonl", "");
    scratch
        .run("evaluate -m chat")
        .refused(&["no held-out records", "--data"]);
    fs::copy(
        fixture("labelled/held_out.json"),
        folder.join("held_out.json"),
    )
    .unwrap();
    scratch.run("evaluate -m chat -n 1 --out misses.csv").ok();
    let misses = fs::read_to_string(scratch.path("misses.csv")).unwrap();
    let numbers = misses
        .lines()
        .filter_map(|line| line.split_once(",s")?.0.parse::<usize>().ok());
    let lines = Value::from_iter(numbers.map(|number| number + 1));
    assert_eq!(
        lines,
        read_json(folder.join("held_out.json"))["files"][0]["rows"]
    );
}

#[test]
fn adapters_are_compared_on_records_that_none_was_trained_on() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let rows = labelled();
    scratch.write("data.csv", table(&rows));
    for flags in [
        "--out a",
        "--out b --system Sort. --valid-fraction 0.5 --seed 1",
    ] {
        scratch.run(&format!("{TRAIN} {flags} --no-evaluate")).ok();
    }
    let mut shared = held_rows(&scratch, "a", &rows);
    shared.retain(|row| held_rows(&scratch, "b", &rows).contains(row));
    scratch.write(
        "shared.csv",
        table(&Vec::from_iter(shared.iter().map(|&row| row.to_owned()))),
    );

    let both = scratch
        .run("evaluate --adapter a --adapter b --json")
        .json();
    assert!((1..12).contains(&shared.len()) && both["records"] == shared.len());
    for (index, name) in ["a", "b"].into_iter().enumerate() {
        let alone = scratch
            .run(&format!(
                "evaluate --adapter {name} --data shared.csv --json"
            ))
            .json();
        let own = &both["adapters"][index];
        assert_eq!(
            [&own["name"], &own["deferrals"]],
            [&json!(name), &alone["deferrals"]]
        );
    }
    let shown = scratch.run("evaluate --adapter a --adapter b").ok().stdout;
    assert!(
        shown
            .lines()
            .next()
            .unwrap()
            .split_whitespace()
            .skip(2)
            .eq(["base", "a", "b"])
    );
}

#[test]
fn free_text_is_neither_scored_nor_sent_to_an_exact_match() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let rows = Vec::from_iter((0..40).map(|n| format!("say {n},The sea says {n} to the salt.")));
    scratch.write("data.csv", table(&rows));
    let shown = scratch.run(&format!("{TRAIN} --out run")).ok().stdout;
    assert_says(&shown, &["the loss began at", "rotary chat"]);
    assert!(
        !shown.contains("evaluate") && !shown.contains("exact match"),
        "{shown}"
    );
    assert_eq!(held_rows(&scratch, "run", &rows).len(), 2);
    assert_says(
        &scratch.run("evaluate --adapter run -n 1").ok().stderr,
        &["free text", "--check"],
    );
}
