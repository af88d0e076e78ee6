//! What the first release saved must open, whole, in every later one. The files in `saved-v1` never
//! change.
//!
//! `model` was trained from `config.toml` for 4 steps. `run` is a LoRA run on it under YaRN,
//! stopped after step 3 of 6, with its adapter at the top level. `expected.json` holds what that
//! release computed from them. `decoder.json` came from Burn's `Config::save`. `runs` holds a full
//! run and one from scratch, each stopped after step 3 of 6, and `records` holds Burn records. The
//! programs in `fixtures/pin` had the release write those two, and `chats-v1` and `chats-v2`:
//! half-finished runs of each version of the run format. `self-extend` has the files that record
//! that rule, and `formatted` a DPO run with dropout and the two files that hold a record format.
//! `tables-v2` has runs of version 2 on folders and tables that are now read otherwise.
//! `long-v2` has runs of version 2 on data that a new run would refuse or read otherwise, and
//! `whole-v3` the run, the adapter and the histories that version 3 writes.

use burn::config::Config;
use burn::module::Module;
use burn::tensor::{Tensor, TensorData};
use rotary_lm::{
    DecoderConfig, MultiHeadAttentionConfig, RopeScaling, RotaryEncodingConfig, SelfExtend,
    TokenLayout, Yarn,
};

use crate::program::Outcome;
use crate::support::*;
use crate::training::metric;

fn saved() -> (Scratch, serde_json::Value) {
    let scratch = Scratch::new();
    copy_folder(&fixture("saved-v1"), &scratch.path(""));
    (scratch, read_json(fixture("saved-v1/expected.json")))
}

#[test]
fn the_model_and_the_adapter_give_the_same_scores() {
    let (scratch, expected) = saved();
    for (name, flags) in [("model", ""), ("adapter", "--adapter run")] {
        let found = scratch
            .run(&format!(
                "perplexity -m model {flags} --data data.txt --per-token --json"
            ))
            .json();
        assert_close(
            &list(&found["logprobs"]),
            &list(&expected[name]),
            PARITY,
            name,
        );
    }
}

#[test]
fn an_adapter_and_a_model_under_self_extend_give_the_same_scores() {
    let (scratch, _) = saved();
    let expected = read_json(fixture("self-extend/expected.json"));
    let check = |name: &str, flags: &str| {
        let line =
            "perplexity -m model --data data.txt --seq-len 48 --max-windows 1 --per-token --json";
        let found = scratch.run(&format!("{line} {flags}")).json();
        assert_close(
            &list(&found["logprobs"]),
            &list(&expected[name]),
            PARITY,
            name,
        );
    };
    copy_folder(&fixture("self-extend/adapter"), &scratch.path("adapter"));
    check("adapter", "--adapter adapter");
    let config = scratch.path("model/config.json");
    std::fs::copy(fixture("self-extend/config.json"), &config).unwrap();
    check("model", "");

    let saved_rule = || {
        let model = decoder(&scratch.path("model"), &device()).unwrap();
        model.config().attention.self_extend
    };
    let rule = SelfExtend::new(16, 5, 11);
    assert_eq!(saved_rule(), Some(rule));
    let saturates = |flags: &str| {
        let described = scratch.run(&format!("inspect -m model {flags}")).ok();
        described.stdout.contains("saturating at groups of 12")
    };
    assert!(!saturates("") && !saturates("--rope-window 4") && !saturates("--max-length 32"));
    let version_2 = std::fs::read_to_string(fixture("self-extend/config-v2.json")).unwrap();
    std::fs::write(&config, &version_2).unwrap();
    assert_eq!(saved_rule(), Some(rule.with_saturation_group(Some(12))));
    assert!(saturates("") && saturates("--rope-window 4"));
    std::fs::write(&config, version_2.replace("_group", "_groups")).unwrap();
    scratch
        .run("inspect -m model")
        .refused(&["saturation_groups"]);

    edit_json(
        &config,
        &serde_json::json!({"rotary_self_extend": {"version": 3}}),
    );
    let later = scratch.run("inspect -m model");
    later.refused(&["config.json", "rotary_self_extend", "upgrade"]);
}

#[test]
fn the_config_trains_the_same_model() {
    let (scratch, _) = saved();
    scratch
        .run("train --config config.toml --data data.txt --out again")
        .ok();
    assert_same_tensors(
        &folder_tensors(&scratch.path("again")),
        &folder_tensors(&scratch.path("model")),
        1e-3,
    );
}

#[test]
fn the_layers_configs_load_as_they_were_saved() {
    let rope = RotaryEncodingConfig::new(8).with_scaling(RopeScaling::Yarn(Yarn::new(4.0, 16)));
    let expected = DecoderConfig::new(
        100,
        2,
        48,
        MultiHeadAttentionConfig::new(16, 2).with_rope(Some(rope)),
    );
    assert_eq!(
        DecoderConfig::load(fixture("saved-v1/decoder.json")).unwrap(),
        expected
    );
}

#[test]
fn the_run_resumes_to_the_same_end() {
    let (scratch, expected) = saved();
    let report = scratch
        .run(&format!("{} --resume --json", text(&expected["command"])))
        .json();
    assert!(report["resumed_from_step"] == 3 && report["steps"] == 6);
    assert_close(
        &metric(&scratch.path("run"), "train_loss"),
        &list(&expected["losses"]),
        PARITY,
        "losses",
    );
}

#[test]
fn the_full_run_and_the_run_from_scratch_resume_to_the_same_weights() {
    let (scratch, _) = saved();
    let runs = scratch.path("runs");
    for name in ["full", "scratch"] {
        let expected = &read_json(runs.join("expected.json"))[name];
        let mut command =
            scratch.command(&format!("{} --resume --json", text(&expected["command"])));
        let report = Outcome::of(command.current_dir(&runs).spawn().unwrap()).json();
        assert!(report["resumed_from_step"] == 3 && report["steps"] == 6);
        assert_close(
            &metric(&runs.join(name), "train_loss"),
            &list(&expected["losses"]),
            PARITY,
            name,
        );
        let end = read_tensors(runs.join(format!("{name}-end.safetensors")));
        assert_same_tensors(&folder_tensors(&runs.join(name)), &end, 1e-3);
    }
}

#[test]
fn runs_on_chats_keep_the_tokens_and_the_plan_of_their_own_version() {
    for version in ["chats-v1", "chats-v2", "tables-v2"] {
        let scratch = Scratch::new();
        for name in ["saved-v1/runs/base", version] {
            copy_folder(&fixture(name), &scratch.path(name));
        }
        let folder = scratch.path(version);
        for (name, expected) in read_json(folder.join("expected.json")).as_object().unwrap() {
            // The second time, a run of version 1 has a save of version 2.
            for _ in 0..2 {
                let mut command =
                    scratch.command(&format!("{} --resume --json", text(&expected["command"])));
                command.env("HF_HUB_CACHE", "cache");
                let report = Outcome::of(command.current_dir(&folder).spawn().unwrap()).json();
                assert!(report["resumed_from_step"].as_u64() > Some(0));
                assert_close(
                    &metric(&folder.join(name), "train_loss"),
                    &list(&expected["losses"]),
                    PARITY,
                    name,
                );
            }
        }
    }
}

/// The run's texts are inside the model's length, so only its record of the rule has to be changed.
#[test]
fn a_run_of_version_2_resumes_under_self_extend_with_no_saturation_group() {
    let scratch = Scratch::new();
    for name in ["saved-v1/runs/base", "chats-v2"] {
        copy_folder(&fixture(name), &scratch.path(name));
    }
    let folder = scratch.path("chats-v2");
    let manifest = folder.join("full/run.json");
    let mut identity = read_json(&manifest)["identity"].take();
    identity["rope scaling"] =
        "none, and self-extend past 32768 tokens, with a window of 8192 and distances below \
                                20480 (damping 0.25, sharpness 1.25, far keys true)"
            .into();
    edit_json(&manifest, &serde_json::json!({"identity": identity}));

    let expected = read_json(folder.join("expected.json"));
    let line = text(&expected["full"]["command"]);
    let mut command = scratch.command(&format!("{line} --rope-scaling self-extend --resume"));
    Outcome::of(command.current_dir(&folder).spawn().unwrap()).ok();
    let rule = &read_json(folder.join("full/config.json"))["rotary_self_extend"];
    assert_eq!(rule["window"], 8192);
    assert!(rule["saturation_group"].is_null());
}

#[test]
fn runs_of_version_2_keep_their_truncated_records_and_end_with_their_last_step() {
    assert_runs_resume("long-v2");
}

#[cfg(any(feature = "flex", feature = "ndarray"))]
#[test]
fn a_run_of_version_3_resumes_to_its_best_step_and_its_results_keep_their_history() {
    assert_runs_resume("whole-v3");

    let scratch = Scratch::new();
    copy_folder(&fixture("saved-v1/runs/base"), &scratch.path("base"));
    copy_folder(&fixture("whole-v3"), &scratch.path(""));
    let with_adapter = |line: &str| scratch.run(&format!("{line} -m base --adapter adapter"));
    let scores = with_adapter("perplexity --data valid.jsonl --compute f32 --json").json();
    let expected = &read_json(scratch.path("expected.json"))["run"]["valid_loss"];
    assert!((scores["loss"].as_f64().unwrap() - expected.as_f64().unwrap()).abs() < 1e-5);
    let scored = with_adapter("evaluate --data train.jsonl -n 1 --json").json();
    assert_eq!(scored["records"], 1);

    let history = scratch.path("base/rotary_history.json");
    std::fs::rename(scratch.path("merged-history.json"), &history).unwrap();
    with_adapter("generate -p a").refused(&["merged into the model already"]);
    edit_json(&history, &serde_json::json!({"version": 2}));
    let later = scratch.run("inspect -m base");
    later.refused(&["rotary_history.json", "version 2"]);
}

#[test]
fn a_result_of_version_2_is_not_scored_on_its_training_file() {
    let scratch = Scratch::new();
    for name in ["saved-v1/model", "formatted"] {
        copy_folder(&fixture(name), &scratch.path(name));
    }
    let run = scratch.path("formatted/run");
    copy_folder(&scratch.path("formatted/adapter"), &run);
    let line = "evaluate -m saved-v1/model --adapter formatted/run --data formatted/data.csv -n 1";
    scratch.run(line).refused(&["--include-trained"]);
    scratch.run(&format!("{line} --include-trained")).ok();
}

/// Finishes each run of a fixture that `pin/long_runs.py` or its like wrote.
fn assert_runs_resume(version: &str) {
    let scratch = Scratch::new();
    for name in ["saved-v1/runs/base", version] {
        copy_folder(&fixture(name), &scratch.path(name));
    }
    let folder = scratch.path(version);
    for (name, expected) in read_json(folder.join("expected.json")).as_object().unwrap() {
        let line = format!("{} --resume --json", text(&expected["command"]));
        let report =
            Outcome::of(scratch.command(&line).current_dir(&folder).spawn().unwrap()).json();
        assert!(report["resumed_from_step"].as_u64() > Some(0));
        assert_eq!(report["exported_step"], expected["exported_step"], "{name}");
        let run = folder.join(name);
        assert_close(
            &metric(&run, "train_loss"),
            &list(&expected["losses"]),
            PARITY,
            name,
        );
        let valid_loss =
            |report: &serde_json::Value| [report["valid_loss"].as_f64().unwrap_or(0.0) as f32];
        assert_close(&valid_loss(&report), &valid_loss(expected), PARITY, name);
        let end = read_tensors(folder.join(format!("{name}-end.safetensors")));
        assert_same_tensors(&folder_tensors(&run), &end, 1e-3);
    }
}

#[test]
fn record_formats_open_and_a_dpo_run_with_dropout_goes_on() {
    let scratch = Scratch::new();
    for name in ["saved-v1/model", "formatted"] {
        copy_folder(&fixture(name), &scratch.path(name));
    }
    let folder = scratch.path("formatted");
    let expected = read_json(folder.join("expected.json"));
    let run = |line: &str| {
        let mut command = scratch.command(&format!("{line} --json"));
        Outcome::of(command.current_dir(&folder).spawn().unwrap()).json()
    };
    for model in ["--adapter adapter", "-m model.gguf"] {
        let answer = run(&format!("generate {model} -p a -n 1"));
        assert_eq!(answer["prompt_tokens"], expected["prompt_tokens"]);
    }
    let report = run(&format!("{} --resume", text(&expected["command"])));
    assert_eq!(report["resumed_from_step"], 4);
    let margins = metric(&folder.join("run"), "margin");
    assert_close(&margins, &list(&expected["margins"]), PARITY, "margins");

    let later = serde_json::json!({"version": 3});
    edit_json(&folder.join("adapter/rotary_data.json"), &later);
    let line = "generate -m saved-v1/model --adapter formatted/adapter -p a";
    scratch
        .run(line)
        .refused(&["rotary_data.json", "version 3"]);
}

#[test]
fn the_records_of_decoders_load_whole() {
    for name in ["decoder", "decoder-fused"] {
        let case = &read_json(fixture("saved-v1/records/expected.json"))[name];
        let config: DecoderConfig = serde_json::from_value(case["config"].clone()).unwrap();
        let record = fixture(&format!("saved-v1/records/{name}.bpk"));
        let model = config
            .init(0, &device())
            .unwrap()
            .try_load_file(record)
            .unwrap();
        assert_close(
            &model.log_probs(&list(&case["tokens"])).unwrap(),
            &list(&case["logprobs"]),
            PARITY,
            name,
        );
    }
}

#[test]
fn a_record_that_wgpu_saved_in_parts_loads_once_it_is_joined() {
    let case = &read_json(fixture("saved-v1/records/expected.json"))["decoder-split"];
    let config: DecoderConfig = serde_json::from_value(case["config"].clone()).unwrap();
    let path = fixture("saved-v1/records/decoder-split.bpk");
    for backend in rotary_lm::Backend::compiled() {
        let model = config.init(0, &backend.open().unwrap().device).unwrap();
        assert!(model.clone().try_load_file(&path).is_err());
        let model = model.load_record(rotary_lm::read_sharded_record(&path).unwrap());
        let found = model.log_probs(&list(&case["tokens"])).unwrap();
        assert_close(&found, &list(&case["logprobs"]), PARITY, backend);
    }
}

#[test]
fn the_record_of_an_attention_layer_loads_whole() {
    let case = &read_json(fixture("saved-v1/records/expected.json"))["attention"];
    let config: MultiHeadAttentionConfig = serde_json::from_value(case["config"].clone()).unwrap();
    let record = fixture("saved-v1/records/attention.bpk");
    let layer = config
        .init(&device())
        .unwrap()
        .try_load_file(record)
        .unwrap();
    let x = Tensor::from_data(
        TensorData::new(list::<f32>(&case["x"]), [1, 3, 8]),
        &device(),
    );
    let out = layer.forward(x, &TokenLayout::default(), None);
    assert_close(&values(out), &list(&case["out"]), PARITY, "output");
}

#[test]
fn files_from_a_later_version_are_refused() {
    let (scratch, expected) = saved();
    for file in ["run/run.json", "run/rotary_adapter.json"] {
        edit_json(&scratch.path(file), &serde_json::json!({"version": 99}));
    }
    scratch
        .run("inspect -m model --adapter run")
        .refused(&["rotary_adapter.json", "version 99"]);
    scratch
        .run(&format!("{} --resume", text(&expected["command"])))
        .refused(&["run.json", "version 99"]);
}
