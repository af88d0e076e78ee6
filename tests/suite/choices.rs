//! Choices: their probabilities, the labels that a run remembers, and multiple-choice records.

use std::fs;

use rotary_lm::{
    Choices, Engine, EngineConfig, GenerateConfig, LoadOptions, Pretrained, Request, Tokenizer,
};
use serde_json::{Value, json};

use crate::program::Outcome;
use crate::support::*;

/// 60 rows whose label is the first word of the prompt. A third are `sea`, and the rest `salt`.
pub fn labelled() -> Vec<String> {
    let row = |n: usize| match n % 3 {
        0 => format!("sea {n},sea"),
        _ => format!("salt {n},salt"),
    };
    (0..60).map(row).collect()
}

pub fn table(rows: &[String]) -> String {
    format!("prompt,completion\n{}\n", rows.join("\n"))
}

fn log_shares(choices: &Value) -> Vec<f32> {
    let shares = choices.as_object().unwrap().values();
    shares
        .map(|share| share.as_f64().unwrap().ln() as f32)
        .collect()
}

#[test]
fn the_probabilities_are_those_of_transformers() {
    let scratch = Scratch::new();
    scratch.model("chat");
    for case in cases("choices.jsonl") {
        let choices: Vec<String> = list(&case["choices"]);
        let flag = Vec::from_iter(choices.iter().map(|own| format!("{own:?}"))).join(", ");
        let line = format!(
            "generate -m chat --compute f32 --json -n 1 --temperature 9 {}",
            text(&case["flags"])
        );
        let mut command = scratch.command(&line);
        command.args(["-p", text(&case["prompt"]), "--choices", &flag]);
        let answer = Outcome::of(command.spawn().unwrap()).json();

        let expected: Vec<f32> = list(&case["logprobs"]);
        assert!(answer["choices"].as_object().unwrap().keys().eq(&choices));
        assert_close(&log_shares(&answer["choices"]), &expected, PARITY, &line);
        let best = (0..choices.len()).max_by(|&a, &b| expected[a].total_cmp(&expected[b]));
        let best = &choices[best.unwrap()];
        assert_eq!([&answer["text"], &answer["finish_reason"]], [best, "stop"]);
        assert_eq!(answer["confidence"], answer["choices"][best]);
    }
    for (flags, words) in [
        ("--choices a,b,a", "twice"),
        ("--choices a,,b", "empty"),
        ("--choices a,b --samples 2", "--samples"),
        ("--choices a,b --json-schema none.json", "--json-schema"),
    ] {
        scratch
            .run(&format!("generate -m chat -p a {flags}"))
            .refused(&[words]);
    }
}

#[test]
fn every_kind_of_layer_scores_choices_as_it_scores_whole_texts() {
    let texts = Vec::from_iter((0..20).map(|n| "ab".repeat(1 + n % 3) + &n.to_string()));
    for name in ["mistral", "lfm2", "qwen3_5", "gemma4"] {
        let tokenizer = Tokenizer::bytes().unwrap();
        let mut decoder = decoder(&fixture("models").join(name), &device()).unwrap();
        decoder
            .grow_vocabulary(decoder.config().vocab_size.max(tokenizer.vocab_size()))
            .unwrap();
        let model = Pretrained::new(decoder, tokenizer).unwrap();
        let choices = Choices::new(&model, &texts).unwrap();
        let prompts = [&tokens()[..30], &tokens()[..3]].map(<[u32]>::to_vec);
        let request = |prompt: &Vec<u32>| {
            Request::new(prompt.clone(), GenerateConfig::new()).with_choices(&choices)
        };
        let mut engine = Engine::new(&model, EngineConfig::new()).unwrap();
        let answers = engine.complete(prompts.iter().map(request).collect(), &mut |_, _| {}, &());

        for (prompt, answer) in prompts.iter().zip(answers.unwrap()) {
            let end = *answer.tokens.last().unwrap();
            let sums = texts.iter().map(|own| {
                let whole = [&prompt[..], &model.tokenizer().encode(own).unwrap(), &[end]].concat();
                let log_probs = model.decoder().log_probs(&whole).unwrap();
                log_probs[prompt.len() - 1..]
                    .iter()
                    .copied()
                    .map(f64::from)
                    .sum::<f64>()
            });
            let total = sums.clone().map(f64::exp).sum::<f64>().ln();
            let expected = Vec::from_iter(sums.map(|sum| (sum - total) as f32));
            let found = Vec::from_iter(answer.choices.iter().map(|(_, share)| share.ln() as f32));
            assert_close(&found, &expected, 5.0 * PARITY, name);
        }
    }
}

#[test]
fn a_run_remembers_its_labels_through_merge_export_and_more_training() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("data.csv", table(&labelled()));
    let train = "finetune --steps 1 --sample-answers 0 --no-evaluate";
    let notes = scratch
        .run(&format!("{train} -m chat --data data.csv --out run"))
        .ok()
        .stderr;
    assert_says(&notes, &["one of 2 labels", "--no-choices"]);
    scratch.run("merge --adapter run --out merged").ok();
    scratch
        .run("export --adapter run --out run.gguf --type f16")
        .ok();

    let labels = |flags: &str| {
        let answer = scratch
            .run(&format!("generate {flags} -p no -n 2 --json"))
            .json();
        Vec::from_iter(
            answer["choices"]
                .as_object()
                .into_iter()
                .flatten()
                .map(|(name, _)| name.clone()),
        )
    };
    for model in ["--adapter run", "-m merged", "-m run.gguf"] {
        assert_eq!(labels(model), ["salt", "sea"]);
    }
    assert_eq!(labels("--adapter run --choices yes,no"), ["yes", "no"]);
    for flag in ["--no-choices", "--forget-format", "--raw"] {
        assert!(labels(&format!("--adapter run {flag}")).is_empty());
    }
    let model = load(&LoadOptions::default().with_adapter(scratch.path("run")));
    let prompt = model.prompt("no", None).unwrap();
    let answers = model.generate(&[prompt], &GenerateConfig::new(), &mut |_, _| {}, &());
    assert!(["salt", "sea"].contains(&answers.unwrap()[0].text.as_str()));

    let renamed = |from: &str, to: &str| table(&labelled()).replace(from, to);
    for (name, data, expected) in [
        (
            "few",
            "prompt,completion\nwave,sea\n".to_owned(),
            &["salt", "sea"][..],
        ),
        ("more", renamed("salt", "sand"), &["salt", "sea", "sand"]),
        ("other", renamed(",s", ",x"), &["xalt", "xea"]),
        (
            "free",
            "prompt,completion\nwave,It goes on.\n".to_owned(),
            &[],
        ),
    ] {
        scratch.write(&format!("{name}.csv"), data);
        scratch
            .run(&format!(
                "{train} --adapter run --data {name}.csv --out {name}"
            ))
            .ok();
        assert_eq!(labels(&format!("--adapter {name}")), expected, "{name}");
    }
}

#[test]
fn labels_that_are_empty_or_differ_in_case_or_spaces_are_refused_with_their_lines() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let mut rows = labelled();
    for (index, row) in [
        (3, "a,Sea"),
        (8, "b,salt "),
        (9, "c,Sea"),
        (20, "d,"),
        (21, "e,s alt"),
    ] {
        rows[index] = row.to_owned();
    }
    scratch.write("data.csv", table(&rows));
    let train =
        "finetune -m chat --data data.csv --out run --steps 1 --sample-answers 0 --no-evaluate";
    scratch.run(train).refused(&[
        "data.csv",
        r#""Sea" in line 5, line 11 differs from "sea""#,
        r#""salt " in line 10 differs from "salt""#,
        r#""s alt" in line 23"#,
        "empty in line 22",
        "--no-choices",
    ]);
    scratch
        .run(&format!("{train} --choices sea,salt"))
        .refused(&["line 5", "\"Sea\"", "--choices"]);
    assert!(!scratch.path("run").exists());
    scratch.run(&format!("{train} --no-choices")).ok();
    assert!(!scratch.path("run/rotary_data.json").exists());
}

#[test]
fn a_record_names_its_choice_by_text_index_letter_or_label() {
    let scratch = Scratch::new();
    scratch.model("chat");
    // The indices 0 and 1 are also the texts of the other choice.
    let questions = [
        ("yes", ["1", "0"], 0),
        ("no", ["sea", "salt"], 1),
        ("sea", ["1", "0"], 1),
    ];
    let write = |record: &dyn Fn(&str, [&str; 2], usize) -> Value| {
        let lines = questions
            .map(|(question, choices, right)| record(question, choices, right).to_string());
        scratch.write("data.jsonl", lines.join("\n"));
    };
    write(&|question, choices, _| json!({"question": question, "choices": choices}));
    let answers = scratch
        .run("generate -m chat --prompts data.jsonl --json")
        .json();
    let is_right =
        |index: usize| answers["results"][index]["text"] == questions[index].1[questions[index].2];
    let right = (0..3).filter(|&index| is_right(index)).count();
    assert!(right > 0 && right < 3);

    let evaluate = "evaluate -m chat --data data.jsonl --json";
    for naming in 0..4 {
        write(&|question, choices, right| match naming {
            0 => json!({"question": question, "choices": choices, "answer": choices[right]}),
            1 => json!({"question": question, "choices": choices, "answer": right}),
            2 => json!({"prompt": question, "choices": choices, "answer": (["A", "B"][right])}),
            _ => {
                json!({"question": question, "choices": {"text": choices, "label": ["1", "2"]}, "answer": right + 1})
            }
        });
        assert_eq!(
            scratch.run(evaluate).json()["score"],
            right as f64 / 3.0,
            "naming {naming}"
        );
    }
    write(
        &|question, choices, right| json!({"question": question, "choices": choices, "answer": right + 1}),
    );
    scratch.run(evaluate).refused(&["record 2", "index from 0"]);
    let first = format!("{evaluate} --max-records 1");
    write(
        &|question, choices, right| json!({"question": question, "choices": choices, "answer": right}),
    );
    assert_eq!(scratch.run(&first).json()["score"], f64::from(is_right(0)));
    write(
        &|question, choices, right| json!({"question": question, "choices": choices, "answer": choices[right]}),
    );
    scratch.run(&first).refused(&["text or its index"]);
    scratch
        .run("finetune -m chat --data data.jsonl --out run")
        .refused(&["choices"]);
}

#[test]
fn a_saved_format_with_labels_opens() {
    let scratch = Scratch::new();
    let folder = scratch.model("chat");
    fs::copy(
        fixture("labelled/rotary_data.json"),
        folder.join("rotary_data.json"),
    )
    .unwrap();
    let model = load(&LoadOptions::new(folder));
    assert_eq!(
        Choices::of(&model).unwrap().unwrap().texts(),
        ["salt", "sea"]
    );
    assert_eq!(model.record_format().columns["prompt"], "Message");
}

#[test]
fn a_trained_row_is_not_scored_under_another_label() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let write = |labels: [&str; 2]| {
        let rows = (0..20).map(|n| format!("say {n},{}\n", labels[n % 2]));
        scratch.write(
            "data.csv",
            format!("prompt,completion\n{}", String::from_iter(rows)),
        );
    };
    write(["yes", "no"]);
    scratch
        .run("finetune -m chat --data data.csv --steps 1 --no-evaluate --out run")
        .ok();
    for labels in [["yes", "no"], ["YES", "No"], ["no", "yes"]] {
        write(labels);
        let report = scratch
            .run("evaluate --adapter run --data data.csv --no-base --json")
            .json();
        assert_eq!(report["records"], 4);
    }
}
