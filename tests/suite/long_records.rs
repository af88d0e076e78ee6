//! Pairs and chats are taught whole, or not at all. Validation records are never taught.

use rotary_lm::{BatchConfig, LoadOptions, Record};
use serde_json::{Value, json};

use crate::support::*;

/// The id of `<|end|>`, which ends the chat model's answers.
const END: u32 = 4;

/// The chat model with a length of 1,200, and a short record after one of `tokens` answer tokens.
fn workshop(tokens: usize) -> Scratch {
    let scratch = Scratch::new();
    scratch.model_with("chat", &json!({"max_position_embeddings": 1200}));
    let long = json!({"prompt": "say", "completion": "#".repeat(tokens)});
    let short = json!({"prompt": "say", "completion": "no"});
    scratch.write("a.jsonl", format!("{long}\n{short}\n"));
    scratch
}

fn dry_run(flags: &str) -> String {
    format!("{flags} --out out --steps 1 --batch-size 1 --valid-fraction 0 --dry-run --json")
}

/// The targets of the first record's first example.
fn targets(dry_run: &Value) -> Vec<u32> {
    let example = &dry_run["examples"][0];
    let marks = list::<bool>(&example["targets"]);
    let tokens = list::<u32>(&example["tokens"]).into_iter().zip(marks);
    tokens.filter_map(|(id, mark)| mark.then_some(id)).collect()
}

#[test]
fn with_no_length_given_a_long_answer_is_taught_to_its_end() {
    let scratch = workshop(1050);
    let pair = json!({"prompt": "say", "chosen": "#".repeat(1050), "rejected": "no"});
    scratch.write("pair.jsonl", pair.to_string());
    for flags in [
        "--data a.jsonl",
        "--data a.jsonl --config lora --export last",
        "--data pair.jsonl --objective dpo",
    ] {
        let found = scratch.run(&dry_run(&format!("finetune -m chat {flags}")));
        let targets = targets(&found.json());
        assert_eq!((targets.len(), targets[1050]), (1051, END), "{flags}");
    }
}

#[test]
fn a_new_model_is_made_as_long_as_its_records() {
    let scratch = workshop(80);
    let line = "train --data a.jsonl --out out --steps 1 --batch-size 2 --valid-fraction 0";
    scratch.run(line).ok();
    let config = read_json(scratch.path("out/config.json"));
    assert_eq!(config["max_position_embeddings"], "say".len() + 80 + 1);
}

#[test]
fn a_record_past_a_limit_is_refused_or_left_out_when_asked() {
    for (tokens, flags, way_out) in [(1300, "", "--rope-scaling"), (80, "--seq-len 64", "raise")] {
        let scratch = workshop(tokens);
        let line = dry_run(&format!("finetune -m chat --data a.jsonl {flags}"));
        scratch
            .run(&line)
            .refused(&["a.jsonl", "line 1", "--skip-long", way_out]);
        let skipping = scratch.run(&format!("{line} --skip-long"));
        assert_says(&skipping.stderr, &["1 skipped as longer than"]);
        let found = skipping.json();
        assert_eq!(found["rows"], 1);
        assert_says(text(&found["example"]), &["«no<|end|>»"]);
    }
}

#[test]
fn a_record_too_long_for_memory_is_refused_with_flags_that_fit() {
    let scratch = workshop(1100);
    let line = dry_run("finetune -m chat --data a.jsonl --max-memory 96M");
    let line = line.replace("--batch-size 1", "--backend flex");
    let refusal = scratch.run(&line);
    let (_, flags) = refusal.stderr.split_once("would fit with").unwrap();
    assert_says(flags, &["--seq-len", "--skip-long"]);
    assert_eq!(scratch.run(&format!("{line} {flags}")).json()["rows"], 1);
}

#[test]
fn batches_of_ones_own_hold_whole_records() {
    let scratch = workshop(0);
    let model = load(&LoadOptions::new(scratch.path("chat")));
    let records = |tokens| {
        [
            Record::pair("say", "#".repeat(tokens)),
            Record::pair("say", "#"),
        ]
    };
    let targets = |tokens, config: BatchConfig| {
        let batches = model.batches(&records(tokens), &config, &())?;
        Ok(batches
            .iter()
            .map(|batch| batch.target_count)
            .sum::<usize>())
    };
    assert_eq!(targets(800, BatchConfig::new()).unwrap(), 801 + 2);
    assert_refused(
        targets(1300, BatchConfig::new()),
        &["index 0", "skip_longer_than"],
    );
    let skipping = BatchConfig::new().with_skip_longer_than(Some(100));
    assert_eq!(targets(800, skipping).unwrap(), 2);
}

#[test]
fn perplexity_scores_a_long_record_whole() {
    let scratch = workshop(2100);
    edit_json(
        &scratch.path("chat/config.json"),
        &json!({"max_position_embeddings": 4096}),
    );
    scratch.write(
        "a.jsonl",
        json!({"prompt": "#".repeat(2100), "completion": "#"}).to_string(),
    );
    let found = scratch.run("perplexity -m chat --data a.jsonl --json");
    assert_eq!(found.json()["tokens"], 2);
}

#[test]
fn preferences_that_differ_late_are_not_made_equal_and_equal_ones_are_left_out() {
    let scratch = workshop(0);
    let start = "#".repeat(60);
    let late =
        json!({"prompt": "a", "chosen": format!("{start}yes"), "rejected": format!("{start}no")});
    let equal = json!({"prompt": "b", "chosen": "yes", "rejected": "yes"});
    scratch.write("a.jsonl", format!("{late}\n{equal}"));
    let line = dry_run("finetune -m chat --data a.jsonl --objective dpo");
    scratch
        .run(&format!("{line} --seq-len 50"))
        .refused(&["line 1", "--seq-len", "--skip-long"]);
    let whole = scratch.run(&line);
    assert_says(&whole.stderr, &["1 skipped with two equal answers"]);
    assert_eq!(whole.json()["rows"], 1);
}

#[test]
fn what_is_validated_on_is_not_trained_on() {
    let scratch = workshop(0);
    let csv = |rows: &[&str]| format!("prompt,completion\n{}\n", rows.join("\n"));
    scratch.write("both.csv", csv(&["a,yes", "b,no", "c,sea", "b,no"]));
    scratch.write("rest.csv", csv(&["a,yes", "c,sea"]));
    scratch.write("valid.jsonl", r#"{"prompt": "b", "completion": "no"}"#);
    for (name, content) in [
        ("both/a.txt", "the sea"),
        ("both/b.txt", "salt"),
        ("valid.txt", "salt"),
    ] {
        scratch.write(name, content);
    }
    let run = |flags: &str| scratch.run(&format!("finetune -m chat --steps 2 --no-pack {flags}"));
    let [both, rest] = ["both", "rest"].map(|name| {
        run(&format!(
            "--data {name}.csv --valid valid.jsonl --out {name}-run"
        ))
        .ok();
        folder_tensors(&scratch.path(&format!("{name}-run")))
    });
    assert_same_tensors(&both, &rest, 0.0);

    let texts = run("--data both --valid valid.txt --out out --dry-run --json");
    assert_eq!(texts.json()["rows"], 1);
    run("--data rest.csv --valid both.csv --out out").refused(&["--valid", "never trained on"]);
}
