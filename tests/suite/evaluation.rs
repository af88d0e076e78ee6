//! `rotary evaluate`, on a model that has learnt four answers by heart.

use std::fs;

use rotary_lm::LoadOptions;
use rotary_lm::eval::EvaluateConfig;
use serde_json::json;

use crate::serve::scripted::{TEMPLATE, scripted};
use crate::support::*;

const LEARNT: &str = r#"prompt,completion
yes,"{""a"":1,""b"":2}"
no,"{""a"":3,""b"":4}"
sea,salt
=user,=1+1
"#;
/// The first is right but for its spacing and order, the second in one field, and the third exactly.
const TEST: &str = r#"prompt,completion
yes,"{""b"": 2, ""a"": 1}"
no,"{""a"": 3, ""b"": 5}"
sea,salt
=user,-2
"#;

#[test]
fn scores_and_misses_are_those_that_the_data_was_made_for() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("data/train.csv", LEARNT);
    scratch.write("data/test.csv", TEST);
    let settings = "--steps 70 --lr 0.01 --valid-fraction 0 --batch-size 1";
    scratch
        .run(&format!(
            "finetune -m chat --data data --full --out full {settings}"
        ))
        .ok();
    // An adapter that changes nothing, and one that spoils every answer.
    scratch
        .run("finetune -m full --data data --out same --steps 1 --lr 0")
        .ok();
    scratch
        .run("finetune -m full --data data --out spoilt --steps 3 --lr 3")
        .ok();

    let found = scratch
        .run("evaluate -m full --data data --include-trained --json --out a/misses.csv")
        .json();
    assert_eq!(
        [&found["records"], &found["base"]],
        [&json!(4), &json!(null)]
    );
    assert_eq!([&found["exact_match"], &found["valid_json"]], [0.5, 0.5]);
    assert_close(
        &list(&found["exact_match_interval"]),
        &[0.15, 0.85],
        1e-3,
        "Wilson's for 2 of 4",
    );
    let fields = found["fields"].as_array().unwrap().iter();
    let fields = fields.map(|field| json!([field["name"], field["accuracy"], field["records"]]));
    assert_eq!(
        json!(Vec::from_iter(fields)),
        json!([["b", 0.5, 2], ["a", 1.0, 2]])
    );
    let expected = concat!(
        "\u{FEFF}record,prompt,expected,answer,wrong_fields\n",
        r#"2,no,"{""a"": 3, ""b"": 5}","{""a"":3,""b"":4}",b"#,
        "\n4,'=user,-2,'=1+1,\n"
    );
    assert_eq!(
        fs::read_to_string(scratch.path("a/misses.csv")).unwrap(),
        expected
    );

    for (adapter, exact_match) in [("same", 0.5), ("spoilt", 0.0)] {
        let line = format!(
            "evaluate --adapter {adapter} --data data/test.csv --include-trained --batch-size 3 -n 20"
        );
        let both = scratch
            .run(&format!("{line} --json --out a/misses.csv"))
            .json();
        assert_eq!(both["exact_match"], exact_match);
        assert_eq!(both["base"]["fields"], found["fields"]);
        assert_eq!(both["base"]["exact_match"], 0.5);
    }
    let table = scratch
        .run("evaluate --adapter same --data data --include-trained -n 3 --max-records 3")
        .ok()
        .stdout;
    assert_says(
        &table,
        &[
            "3 records",
            "base",
            "adapter",
            "33.3% (6 to 79)",
            "reached max tokens",
        ],
    );
}

#[test]
fn records_that_the_model_was_trained_on_are_left_out() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let rows = Vec::from_iter((0..8).map(|index| (format!("salt {index}"), index)));
    let csv = rows
        .iter()
        .map(|(prompt, answer)| format!("{prompt},{answer}\n"));
    scratch.write(
        "data/train.csv",
        format!("prompt,completion\n{}", String::from_iter(csv)),
    );
    let chats = rows.iter().rev().map(|(prompt, answer)| {
        let turns = [("user", prompt.clone()), ("assistant", answer.to_string())];
        let turns = turns.map(|(role, content)| json!({"role": role, "content": content}));
        format!("{}\n", json!({"messages": turns}))
    });
    scratch.write("converted.jsonl", String::from_iter(chats));
    let finetune = "finetune --data data --steps 1 --sample-answers 2 --json";
    let report = scratch.run(&format!(
        "{finetune} -m chat --out out --valid-fraction 0.25 --system sea"
    ));
    let samples = report.json()["sample_answers"].take();
    let held_out = samples.as_array().unwrap().iter();
    let mut held_out = Vec::from_iter(held_out.map(|sample| text(&sample["prompt"])));
    held_out.sort_unstable();

    scratch.run("merge --adapter out --out merged").ok();
    scratch.run("export --adapter out --out a.gguf").ok();
    let records = |flags: &str| {
        scratch.run(&format!("evaluate {flags} -n 1 --json")).json()["records"].take()
    };
    for model in [
        "--adapter out",
        "-m merged",
        "-m a.gguf",
        "--adapter out --system no",
    ] {
        assert_eq!(
            records(&format!("{model} --data converted.jsonl")),
            2,
            "{model}"
        );
    }
    assert_eq!(records("--adapter out --data data --include-trained"), 8);
    assert_eq!(records("--adapter out --data data --max-records 1"), 1);
    assert_eq!(records("-m chat --data data"), 8);

    let model = load(&rotary_lm::LoadOptions::default().with_adapter(scratch.path("out")));
    let config = rotary_lm::eval::EvaluateConfig::new().with_max_tokens(Some(1));
    let misses = model
        .evaluate(&scratch.path("data"), &config, &())
        .unwrap()
        .misses;
    assert_eq!(
        Vec::from_iter(misses.iter().map(|miss| &miss.prompt)),
        held_out
    );
    assert!(
        misses
            .iter()
            .all(|miss| miss.prompt == rows[miss.record - 1].0)
    );
    let history = fs::read_to_string(scratch.path("out/rotary_history.json")).unwrap();
    assert!(!history.contains("salt"));

    // A model and its adapter each count, so between them they have seen every record.
    scratch.write(
        "rest.csv",
        String::from_iter(
            ["prompt,completion".to_owned()].into_iter().chain(
                misses
                    .iter()
                    .map(|miss| format!("\n{},{}", miss.prompt, miss.expected)),
            ),
        ),
    );
    scratch
        .run("finetune -m merged --data rest.csv --steps 1 --valid-fraction 0 --out next")
        .ok();
    let refusal = scratch.run("evaluate --adapter next --data data");
    refusal.refused(&["was trained on", "--include-trained"]);
}

#[test]
fn data_without_answers_and_an_out_that_would_lose_a_file_are_refused() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("a.csv", TEST);
    scratch.write("a.txt", "yes\n");
    scratch.write("text.jsonl", r#"{"text": "yes"}"#);
    scratch.write("prompts.jsonl", r#"{"prompt": "yes"}"#);
    for (flags, cause) in [
        ("a.csv --out ./a.csv", "--out is the data"),
        ("a.csv --out a.txt", "not an earlier report"),
        ("a.txt", "no answers"),
        (
            "text.jsonl",
            "line 1: this record does not end with an answer",
        ),
        ("prompts.jsonl", "--columns"),
        ("a.csv --max-records 0", "at least 1"),
    ] {
        scratch
            .run(&format!("evaluate -m chat --data {flags}"))
            .refused(&[cause]);
    }
    assert_eq!(fs::read_to_string(scratch.path("a.csv")).unwrap(), TEST);
}

#[test]
fn the_default_limit_allows_for_a_records_reasoning() {
    let scratch = Scratch::new();
    let model = load(&LoadOptions::new(scratch.model("chat")));
    let reasoning = "x".repeat(49);
    let record = json!({"prompt": "say", "completion": "4", "reasoning": reasoning});
    let data = scratch.write("a.jsonl", record.to_string());
    let answer = |limit: Option<usize>| {
        let config = EvaluateConfig::new().with_max_tokens(limit);
        model
            .evaluate(&data, &config, &())
            .unwrap()
            .misses
            .remove(0)
            .answer
    };
    assert!(answer(None).len() > answer(Some(90)).len());
}

#[test]
fn a_report_is_replaced_only_while_it_is_unedited_and_is_not_the_data() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("a.csv", "prompt,completion\na;=1+1;b,c\n");
    let line = "evaluate -m chat -n 1 --data a.csv --out out/m.csv";
    scratch.run(line).ok();
    scratch.run(line).ok();
    let written = fs::read_to_string(scratch.path("out/m.csv")).unwrap();
    assert_says(&written, &["\n1,\"a;=1+1;b\",c,"]);

    let again = "evaluate -m chat -n 1 --columns prompt=prompt,completion=expected --out out/m.csv";
    scratch
        .run(&format!("{again} --data out/m.csv"))
        .refused(&["is the data"]);
    scratch
        .run(&format!("{again} --data out"))
        .refused(&["is the data"]);
    let edited = written.replace(",c,", ",d,");
    scratch.write("out/m.csv", &edited);
    scratch.run(line).refused(&["unedited"]);
    assert_eq!(
        fs::read_to_string(scratch.path("out/m.csv")).unwrap(),
        edited
    );

    for (verb, file) in [
        ("context --data a.csv --seq-len 8", "context.csv"),
        ("passkey", "passkey.html"),
    ] {
        scratch.write(&format!("out/{file}"), "mine");
        scratch
            .run(&format!("{verb} -m chat --out out"))
            .refused(&[file, "unedited"]);
    }
}

#[test]
fn a_call_is_right_whatever_the_order_of_its_arguments_and_only_with_every_digit() {
    let written = r#"{"name": "pay", "arguments": {"to": "Ida", "card": 89014103211118510720}}"#;
    let scratch = scripted(&["<tool_call>", written, "</tool_call>"], TEMPLATE, false);
    for (card, exact_match) in [("89014103211118510720", 1.0), ("89014103211118510721", 0.0)] {
        let call =
            json!({"name": "pay", "arguments": format!(r#"{{"card": {card}, "to": "Ida"}}"#)});
        let turns = json!([{"role": "user", "content": "Pay."}, {"role": "assistant", "tool_calls": [call]}]);
        scratch.write("a.jsonl", json!({"messages": turns}).to_string());
        let found = scratch.run("evaluate -m chat --data a.jsonl --json").json();
        assert_eq!(found["exact_match"], exact_match);
    }
}

#[test]
fn further_training_validates_only_on_records_that_are_new() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let lines = |count: usize| -> String {
        let line = |index| format!("{{\"prompt\": \"{index}\", \"completion\": \"a\"}}\n");
        (0..count).map(line).collect()
    };
    scratch.write("first.jsonl", lines(12));
    scratch.write("grown.jsonl", lines(20));
    let train = "finetune -m chat --steps 1 --sample-answers 0";
    let first = format!("{train} --data first.jsonl --valid-fraction 0 --out first");
    scratch.run(&first).ok();
    let second =
        format!("{train} --adapter first --data grown.jsonl --valid-fraction 0.2 --out second");
    assert_says(&scratch.run(&second).ok().stderr, &["4 held out"]);
    let unseen = scratch.run("evaluate --adapter second --data grown.jsonl --max-tokens 1 --json");
    assert_eq!(unseen.json()["records"], 4);
}

#[test]
fn a_system_turn_that_the_template_drops_is_refused_in_every_verb() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("chat/chat_template.jinja", "{{ messages[-1].content }}");
    scratch.write("a.jsonl", r#"{"prompt": "a", "completion": "b"}"#);
    for verb in [
        "evaluate --data a.jsonl",
        "generate --prompts a.jsonl",
        "generate -p a",
        "chat",
    ] {
        let outcome = scratch.run(&format!("{verb} -m chat --system salt"));
        outcome.refused(&["leaves out the text of a turn", "--chat-template"]);
    }
}
