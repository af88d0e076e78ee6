//! RoPE overrides, what records them, and the two verbs that measure them.

use std::fs;

use rotary_lm::eval::{ContextConfig, PasskeyConfig};
use rotary_lm::{Error, LoadOptions, RopeOverride, Tokenizer};
use serde_json::json;

use crate::support::*;

#[test]
fn each_override_equals_transformers_and_survives_a_save() {
    for case in [cases("overrides.jsonl"), cases("gemma_overrides.jsonl")].concat() {
        let name = text(&case["model"]);
        let scratch = Scratch::new();
        let rope = serde_json::from_value::<RopeOverride>(case["flags"].clone()).unwrap();
        let model = load(&LoadOptions::new(scratch.model(name)).with_rope(rope));
        scratch
            .run(&format!("merge -m {name} --out copy {rope}"))
            .ok();
        assert_same_tensors(
            &folder_tensors(&scratch.path("copy")),
            &folder_tensors(&scratch.path(name)),
            0.0,
        );
        for model in [
            model.decoder().clone(),
            decoder(&scratch.path("copy"), &device()).unwrap(),
        ] {
            for expected in list::<Vec<f32>>(&case["logprobs"]) {
                assert_close(
                    &model.log_probs(&tokens()[..=expected.len()]).unwrap(),
                    &expected,
                    PARITY,
                    rope,
                );
            }
        }
    }
}

#[test]
fn a_fine_tune_records_its_scaling_and_length() {
    for (kind, length) in [("yarn", 32), ("ntk", 32), ("dynamic", 16)] {
        let scratch = Scratch::new();
        scratch.model_with(
            "chat",
            &json!({"max_position_embeddings": 16, "rope_theta": 77}),
        );
        scratch.write("data/train.txt", prose(90));
        scratch.write(
            "data/valid.txt",
            "the sea says no to salt, and then the user says yes",
        );
        let run = format!(
            "finetune -m chat --data data --steps 2 --lr 0.01 --json --rope-scaling {kind} --rope-scale 2"
        );
        let [adapted, full] = ["--out lora", "--out full --full"]
            .map(|rest| scratch.run(&format!("{run} {rest}")).json());
        scratch.run("merge --adapter lora --out merged").ok();
        for (model, report) in [
            ("--adapter lora", &adapted),
            ("-m merged", &adapted),
            ("-m full", &full),
        ] {
            let again = scratch.run(&format!("perplexity {model} --data data --json"));
            assert!(!again.stderr.contains("going past"), "{}", again.stderr);
            let again = again.json();
            assert!(again["tokens"].as_u64() > Some(16));
            assert!(
                (again["loss"].as_f64().unwrap() - report["valid_loss"].as_f64().unwrap()).abs()
                    < 1e-4,
                "{kind}"
            );
            assert_eq!(
                scratch.run(&format!("inspect {model} --json")).json()["max_length"],
                length
            );
        }
        if kind == "yarn" {
            let replaced = scratch.run("inspect -m merged --rope-scaling none").ok();
            assert_says(&replaced.stderr, &["replacing", "yarn x2"]);
        }
    }
}

#[test]
fn context_scores_each_row_as_perplexity_does_under_its_flags() {
    // Windows has no angle brackets in names.
    let [model, data] = if cfg!(windows) {
        ["&b", "&i.txt"]
    } else {
        ["<b>&", "<i>.txt"]
    };
    let scratch = Scratch::new();
    fs::rename(
        scratch.model_with("chat", &json!({"max_position_embeddings": 16})),
        scratch.path(model),
    )
    .unwrap();
    scratch.write(data, prose(90));
    let report = scratch
        .run(&format!("context -m {model} --data {data} --seq-len 48 --search-budget 2 --max-windows 1 --out out --json"))
        .json();
    let rows: Vec<serde_json::Value> = list(&report["rows"]);
    let names = Vec::from_iter(rows.iter().map(|row| text(&row["scaling"])));
    assert_eq!(
        names,
        [
            "none",
            "sliding-window",
            "restart",
            "self-extend",
            "ntk",
            "yarn",
            "dynamic",
            "linear",
            "base",
            "base"
        ]
    );
    for row in rows.iter().filter(|row| row["scaling"] != "sliding-window") {
        let windows = if row["scaling"] == "restart" {
            "16 --max-windows 3"
        } else {
            "48 --max-windows 1"
        };
        let line = format!(
            "perplexity -m {model} --data {data} --json --seq-len {windows} {}",
            text(&row["flags"])
        );
        let expected = scratch.run(&line).json()["loss"].as_f64().unwrap();
        assert!(
            (row["loss"].as_f64().unwrap() - expected).abs() < 1e-6,
            "{row}"
        );
    }
    let recommended = |row: &&serde_json::Value| row["flags"] == report["recommendation"];
    assert_eq!(rows.iter().find(recommended).unwrap()["tied"], true);
    assert!(rows.iter().all(|row| row["recall"].is_null()));
    let page = fs::read_to_string(scratch.path("out/context.html")).unwrap();
    let escaped = if cfg!(windows) {
        ["&amp;b", "&amp;i.txt"]
    } else {
        ["&lt;b&gt;&amp;", "&lt;i&gt;.txt"]
    };
    assert_says(&page, &escaped);
    assert!(page.matches("<svg").count() == 5 && !page.contains("<b>") && !page.contains("<i>"));
    assert_eq!(
        fs::read_to_string(scratch.path("out/context.csv"))
            .unwrap()
            .lines()
            .count(),
        11
    );
}

#[test]
fn context_gives_the_margins_of_a_paired_t_test_over_cheap_windows() {
    let scratch = Scratch::new();
    scratch.model_with("chat", &json!({"max_position_embeddings": 16}));
    scratch.write("a.txt", prose(900));
    let report = scratch
        .run("context -m chat --data a.txt --seq-len 32 --compare none,linear --json")
        .json();
    assert_eq!(report["windows"], 32);
    let rows: Vec<serde_json::Value> = list(&report["rows"]);
    let by_window = |row: &serde_json::Value| {
        let line =
            "perplexity -m chat --data a.txt --seq-len 32 --max-windows 32 --per-token --json";
        let scores = scratch
            .run(&format!("{line} {}", text(&row["flags"])))
            .json();
        let log_probs: Vec<f64> = list(&scores["logprobs"]);
        Vec::from_iter(
            log_probs
                .chunks(31)
                .map(|all| -all.iter().sum::<f64>() / 31.0),
        )
    };
    // Tables give t = 2.0395 for 31 degrees of freedom.
    let margin = |samples: &[f64]| {
        let mean = samples.iter().sum::<f64>() / 32.0;
        let squares: f64 = samples.iter().map(|one| (one - mean).powi(2)).sum();
        2.0395 * (squares / 31.0 / 32.0).sqrt()
    };
    let losses = [by_window(&rows[0]), by_window(&rows[1])];
    let gaps = Vec::from_iter(losses[0].iter().zip(&losses[1]).map(|(a, b)| a - b));
    let behind = rows.iter().find(|row| row["gap"] != 0.0).unwrap();
    for (found, expected) in [
        (&rows[0]["loss_margin"], margin(&losses[0])),
        (&behind["gap_margin"], margin(&gaps)),
    ] {
        assert!((found.as_f64().unwrap() / expected - 1.0).abs() < 1e-3);
    }
    assert_eq!(
        behind["tied"],
        behind["gap"].as_f64() <= Some(margin(&gaps))
    );
}

#[test]
fn the_flags_to_paste_keep_those_that_the_model_was_loaded_with() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("a.txt", prose(90));
    let scoring = "-m chat --data a.txt --seq-len 48 --max-windows 1 --json";
    let loaded = "--rope-base 300 --max-length 20 --rope-scaling self-extend --rope-window 7";
    let report = scratch.run(&format!(
        "context {scoring} {loaded} --compare none,self-extend,own,ntk"
    ));
    for row in list::<serde_json::Value>(&report.json()["rows"]) {
        let again = scratch.run(&format!("perplexity {scoring} {}", text(&row["flags"])));
        let [found, expected] = [&row, &again.json()].map(|one| one["loss"].as_f64().unwrap());
        assert!((found - expected).abs() < 1e-6, "{row}");
    }
}

#[test]
fn context_calls_a_tie_a_tie_and_then_changes_nothing() {
    let scratch = Scratch::new();
    let folder = scratch.model_with("chat", &json!({"max_position_embeddings": 16}));
    // With no queries, every position scores alike, and so does every scaling.
    edit_tensors(&folder.join("model.safetensors"), |tensors| {
        for (name, (_, values)) in tensors.iter_mut() {
            if name.contains("q_proj") {
                values.fill(0.0);
            }
        }
    });
    scratch.write("a.txt", prose(90));
    let said = scratch.run("context -m chat --data a.txt --seq-len 32 --compare yarn,none,linear");
    assert_says(
        &said.ok().stdout,
        &["a tie between none, yarn x2, linear x2", "(no RoPE flags)"],
    );
}

#[test]
fn context_reports_recall_beside_loss() {
    let scratch = Scratch::new();
    scratch.model_with("chat", &json!({"max_position_embeddings": 256}));
    scratch.write("a.txt", prose(400));
    let line =
        "context -m chat --data a.txt --seq-len 520 --max-windows 1 --compare restart --json";
    let report = scratch.run(&format!("{line} --out out")).json();
    assert_eq!(report["recall_depths"], json!([0.05, 0.3, 0.55]));
    let row = &report["rows"][0];
    let by_depth: Vec<f64> = list(&row["recall_by_depth"]);
    assert!((by_depth.iter().sum::<f64>() / 3.0 - row["recall"].as_f64().unwrap()).abs() < 1e-9);
    // A random model can only guess.
    assert!(by_depth.iter().all(|&nats| nats > 11.0));
    let page = fs::read_to_string(scratch.path("out/context.html")).unwrap();
    assert_says(&page, &["key at 55%", "blind guess"]);

    let without = scratch.run(&format!("{line} --no-recall")).json();
    assert!(without["rows"][0]["recall"].is_null() && without["rows"][0]["loss"] == row["loss"]);

    // Its last 64 tokens cannot hold the questions.
    let short = scratch
        .run(&format!("{line} --max-length 64 --out out"))
        .json();
    assert!(short["rows"][0]["recall"].is_null());
    let page = fs::read_to_string(scratch.path("out/context.html")).unwrap();
    assert!(!page.contains("NaN"));
}

#[test]
fn passkey_says_when_a_model_cannot_do_the_task_inside_its_length() {
    let scratch = Scratch::new();
    for (length, flags, words, warns) in [
        (16, "", "the shortest trial takes", false),
        (140, "", "where it found 0 of", false),
        (140, "--lengths 150", "where it found 0 of 1 keys", true),
    ] {
        scratch.model_with("chat", &json!({"max_position_embeddings": length}));
        let line = format!("passkey -m chat --raw --depths 0.5 --trials 1 --json {flags}");
        let outcome = scratch.run(&line);
        assert_says(&outcome.stderr, &["cannot do the task", words]);
        assert_eq!(outcome.stderr.contains("going past"), warns);
        assert_says(text(&outcome.json()["caveat"]), &[words]);
    }
}

#[test]
fn an_interrupted_comparison_keeps_its_rows() {
    let scratch = Scratch::new();
    let model = load(&LoadOptions::new(
        scratch.model_with("chat", &json!({"max_position_embeddings": 16})),
    ));
    let data = scratch.write("a.txt", prose(90));
    let mut stop = |report: &rotary_lm::eval::ContextReport| {
        if report.rows.len() == 2 {
            Err(Error::Interrupted)
        } else {
            Ok(())
        }
    };
    let report = model
        .compare_scalings(&data, &ContextConfig::new(32), &mut stop, &())
        .unwrap();
    assert!(report.rows.len() == 2 && !report.complete);
    assert_says(&report.to_string(), &["not finished"]);
    assert_refused(
        model.compare_scalings(&data, &ContextConfig::new(9999), &mut stop, &()),
        &["9999 tokens"],
    );
}

#[test]
fn passkey_trials_are_seeded_and_fill_their_length() {
    let scratch = Scratch::new();
    let notes = Notes::default();
    let model = load(&LoadOptions::new(scratch.model("chat")));
    let config = PasskeyConfig::new()
        .with_lengths(Some(vec![200]))
        .with_depths(vec![0.0, 1.0])
        .with_trials(1)
        .with_raw(true);
    let [first, again, other] = [1, 1, 2].map(|seed| {
        model
            .passkey(&config.clone().with_seed(seed), &notes)
            .unwrap()
    });
    assert_eq!(notes.take().matches("going past").count(), 3);
    assert_eq!(json!(first), json!(again));
    assert_ne!(first.rows[0].keys, other.rows[0].keys);
    let sentence = Tokenizer::bytes()
        .unwrap()
        .encode(" The river runs to the sea.")
        .unwrap()
        .len();
    assert!(
        first
            .rows
            .iter()
            .all(|row| row.correct == 0 && (192 - sentence..=192).contains(&row.prompt_tokens))
    );
    first.write(&scratch.path("out")).unwrap();
    assert_says(
        &fs::read_to_string(scratch.path("out/passkey.html")).unwrap(),
        &["0/1", "depth 1"],
    );
}

#[test]
fn passkey_hides_each_task_in_a_users_text() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("texts/a.txt", "Too short.");
    scratch.write("texts/b.txt", "A boat. ".repeat(200));
    let line = "passkey -m chat --raw --data texts --depths 0.5 --trials 1 --json --lengths";
    for (task, keys, room) in [("multi-key", 1, 8), ("multi-value", 3, 28), ("chain", 1, 8)] {
        let report = scratch.run(&format!("{line} 420 --task {task}")).json();
        let row = &report["rows"][0];
        assert_eq!(
            (text(&report["task"]), &row["found"]),
            (task, &json!([false]))
        );
        assert_eq!(text(&row["keys"][0]).split(' ').count(), keys);
        let spare = 420 - room - row["prompt_tokens"].as_u64().unwrap();
        assert!(spare < 8, "{task} leaves {spare} tokens");
    }
    assert_says(
        &scratch.run(&format!("{line} 5000")).stderr,
        &["texts", "5000 tokens"],
    );
}

#[test]
fn passkey_counts_the_answers_that_hold_their_own_key() {
    let scratch = Scratch::new();
    let config = PasskeyConfig::new()
        .with_lengths(Some(vec![200]))
        .with_depths(vec![0.5])
        .with_trials(2)
        .with_raw(true);
    let mut model = load(&LoadOptions::new(scratch.model("chat")));
    let keys = model.passkey(&config, &()).unwrap().rows.remove(0).keys;

    // A model whose every token is the first key: all its weights are 0, but the final norm and
    // that token's row.
    let id = model.add_tokens(&[format!("{}. ", keys[0])]).unwrap()[0] as usize;
    let folder = scratch.path("parrot");
    model.save(&folder, None).unwrap();
    edit_json(
        &folder.join("config.json"),
        &json!({"tie_word_embeddings": true}),
    );
    edit_tensors(&folder.join("model.safetensors"), |tensors| {
        tensors.remove("lm_head.weight");
        for (name, (_, values)) in tensors.iter_mut() {
            values.fill(f32::from(
                name == "model.norm.weight" || name.contains("embed_tokens"),
            ));
        }
        tensors.get_mut("model.embed_tokens.weight").unwrap().1[id * 24..][..24].fill(2.0);
    });

    let report = load(&LoadOptions::new(folder))
        .passkey(&config, &())
        .unwrap();
    let row = &report.rows[0];
    assert!(
        row.answers
            .iter()
            .all(|answer| answer.starts_with(&keys[0]))
    );
    assert_eq!((row.correct, row.trials, row.accuracy), (1, 2, 0.5));
    report.write(&scratch.path("out")).unwrap();
    let page = fs::read_to_string(scratch.path("out/passkey.html")).unwrap();
    assert_says(&page, &["1/2", &format!("key {}", keys[1])]);
    assert!(!page.contains(&format!("key {}", keys[0])));
}

#[test]
fn rope_flags_say_which_layers_they_change() {
    let scratch = Scratch::new();
    scratch.model("gemma3");
    let summary = scratch.run("inspect -m gemma3 --json").json();
    assert_eq!(summary["rope_layers"], json!([1]));
    assert_eq!(summary["window_rope_base"], 10_000.0);

    let notes = Notes::default();
    let rope = RopeOverride::default().with_base(500.0);
    for (name, words) in [
        ("gemma3", ["1 of 3 layers (1)", "keep base 10000"]),
        ("smollm3", ["3 of 4 layers (0, 1, 2)", "no RoPE"]),
    ] {
        LoadOptions::new(scratch.model(name))
            .with_rope(rope)
            .inspect(&notes)
            .unwrap();
        assert_says(&notes.take(), &words);
    }
    scratch.model_with("gemma3", &json!({"sliding_window_pattern": 6}));
    scratch
        .run("inspect -m gemma3 --rope-base 500")
        .refused(&["change nothing", "--rope-base"]);
}

#[test]
fn going_past_the_length_warns_once_and_cuts_nothing() {
    let scratch = Scratch::new();
    scratch.model_with("chat", &json!({"max_position_embeddings": 16}));
    scratch.write("a.txt", prose(90));
    let generate = "generate -m chat -p hi --raw -n 30 --ignore-eos --json";
    assert_eq!(
        list::<u32>(&scratch.run(generate).json()["tokens"]).len(),
        30
    );
    let others = [
        "perplexity -m chat --data a.txt --seq-len 30",
        "finetune -m chat --data a.txt --seq-len 30 --steps 1 --out out",
    ];
    for line in others.into_iter().chain([generate]) {
        let notes = scratch.run(line).ok().stderr;
        assert_eq!(
            notes.matches("--rope-scaling self-extend").count(),
            1,
            "{notes}"
        );
    }
}
