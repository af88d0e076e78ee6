//! GRPO and distillation against TRL, and what their runs have in common with any other.

use std::fs;
use std::path::Path;

use burn::tensor::Device;
use rotary_lm::{
    Engine, EngineConfig, GenerateConfig, LoadOptions, ObjectiveKind, Pretrained, Record, Request,
    Schedule, TrainJob, Training,
};
use serde_json::{Value, json};

use crate::support::*;
use crate::training::{metric, reference_job};

pub const GRPO_RUN: &str = "finetune -m chat --data prompts.txt --objective grpo --check regex:e --samples 4 --max-tokens 6 --valid-fraction 0.3 --lr 0.001 --log-samples --steps 24 --json";
pub const DISTILL_RUN: &str = "finetune -m chat --adapter lora --data mixed.jsonl --teacher chat --max-tokens 6 --valid-fraction 0.3 --log-samples --steps 24 --json";
const PAIRS: [(&str, &str); 3] = [
    ("say yes", "yes"),
    ("the sea", "the salt in the sea"),
    ("then", "the user says no"),
];

/// It has ten prompts, and the same again with an answer to every third.
pub fn rollout_workshop() -> Scratch {
    let scratch = Scratch::new();
    scratch.model("chat");
    copy_folder(&fixture("adapters/chat-lora"), &scratch.path("lora"));
    scratch.write(
        "prompts.txt",
        String::from_iter((0..10).map(|n| format!("say {n}\n"))),
    );
    let record = |n: usize| match n % 3 {
        0 => format!("{{\"prompt\": \"say {n}\", \"completion\": \"yes\"}}\n"),
        _ => format!("{{\"prompt\": \"say {n}\"}}\n"),
    };
    scratch.write("mixed.jsonl", String::from_iter((0..10).map(record)));
    scratch
}

pub fn named_metric(run: &Path, name: &str) -> Vec<f32> {
    let lines = read_lines(run.join("metrics.jsonl"));
    lines
        .iter()
        .filter_map(|line| Some(line["metrics"][name].as_f64()? as f32))
        .collect()
}

/// The settings of `fixtures/make/rollouts.py` for the run of this name. That file says how the seed was chosen.
fn trl_job(scratch: &Scratch, name: &str, device: &Device) -> TrainJob {
    let kind = if name.contains("full") {
        "full"
    } else {
        "lora"
    };
    let mut job = reference_job(scratch, kind, "out");
    job.data.clear();
    if name != "distill-answers" {
        // With more end tokens, the answers differ in length.
        let ends = Vec::from_iter([2, 4].into_iter().chain(100..125));
        edit_json(
            &scratch.path("chat/config.json"),
            &json!({"eos_token_id": ends}),
        );
    }
    job.records = match name {
        "distill-answers" => PAIRS
            .map(|(prompt, answer)| Record::pair(prompt, answer))
            .into(),
        _ => PAIRS.map(|(prompt, _)| Record::prompt(prompt)).into(),
    };
    let settings = &mut job.config.training;
    settings.seed = 26;
    settings.steps = Some(3);
    settings.schedule = Schedule::Constant;
    settings.warmup_steps = Some(0);
    settings.weight_decay = 0.0;
    settings.max_tokens = Some(6);
    settings.log_samples = name != "distill-answers";
    if name.starts_with("grpo") {
        settings.objective = ObjectiveKind::Grpo;
        settings.checks = vec!["regex:e".parse().unwrap(), "regex:[0-9]".parse().unwrap()];
        settings.check_weights = vec![1.0, -0.5];
        settings.samples = Some(4);
        settings.beta = name.ends_with("kl").then_some(0.3);
    } else {
        settings.objective = ObjectiveKind::Distill;
        let teacher = LoadOptions::new(scratch.path("chat"));
        job.teacher = Some(Pretrained::load(&teacher, device, &()).unwrap());
    }
    job
}

fn assert_matches_trl(device: &Device, names: &[&str], change: impl Fn(&mut Training)) {
    for name in names {
        let scratch = Scratch::new();
        let mut job = trl_job(&scratch, name, device);
        change(&mut job.config.training);
        job.run(device, &()).unwrap();
        if job.config.training.log_samples {
            let [found, expected] = [
                job.out.join("samples.jsonl"),
                fixture(&format!("samples-v1/{name}.jsonl")),
            ];
            if fs::read(&found).ok() != fs::read(expected).ok() {
                std::mem::forget(scratch);
                panic!("{name} has sampled other answers than TRL was given: {found:?}");
            }
        }
        let runs = cases("rollout_runs.jsonl");
        let case = runs.iter().find(|case| case["name"] == *name).unwrap();
        assert_close(
            &metric(&job.out, "train_loss"),
            &list(&case["loss"]),
            PARITY,
            name,
        );
        assert_close(
            &metric(&job.out, "grad_norm"),
            &list(&case["grad_norm"]),
            1e-3,
            name,
        );
        if let Some(kl) = case.get("kl") {
            assert_close(&named_metric(&job.out, "kl"), &list(kl), PARITY, name);
        }
        let expected = read_tensors(fixture(&format!("trained/{name}.safetensors")));
        assert_same_tensors(&folder_tensors(&job.out), &expected, 2e-4);
    }
}

pub fn rollout_steps(device: &Device) {
    assert_matches_trl(device, &["grpo-lora-kl", "distill-prompts"], |_| {});
}

#[test]
fn each_loss_and_its_updates_are_trls_however_a_step_is_computed() {
    let names = [
        "grpo-lora",
        "grpo-lora-kl",
        "grpo-full-kl",
        "distill-answers",
        "distill-prompts",
    ];
    assert_matches_trl(&device(), &names, |_| {});
    assert_matches_trl(&device(), &names, |settings| {
        settings.batch_size = 1;
        settings.grad_accum = 3;
        settings.recompute = true;
    });
    // TRL's updates include groups that we skip.
    let samples = cases("samples-v1/grpo-lora.jsonl");
    let is_equal = |group: &[Value]| group.iter().all(|own| own["reward"] == group[0]["reward"]);
    assert!(samples.chunks(4).any(is_equal) && !samples.chunks(4).all(is_equal));
}

#[test]
fn a_dry_run_samples_and_the_memory_check_counts_the_answers() {
    let scratch = rollout_workshop();
    let memory = |line: &str| {
        let outcome = scratch.run(&format!("{line} --out out --dry-run"));
        assert_says(&outcome.stderr, &["sampled answers"]);
        outcome.json()["memory_bytes"].as_u64().unwrap()
    };
    let many = GRPO_RUN.replace("--samples 4", "--samples 40");
    let least = memory(GRPO_RUN);
    assert!(memory(&many) > least && !scratch.path("out").exists());
    let tight = scratch.run(&format!("{many} --out out --max-memory {least}"));
    tight.refused(&["--max-tokens", "--samples"]);
}

#[test]
fn a_teacher_may_be_quantized_and_must_have_the_same_tokens() {
    let scratch = rollout_workshop();
    let line = format!(
        "{DISTILL_RUN} --teacher-dtype {} --lr 0.003 --out out",
        rounded_type()
    );
    let report = scratch.run(&line).json();
    let [first, last] = ["first_valid_loss", "valid_loss"].map(|key| report[key].as_f64().unwrap());
    assert!(last < first / 2.0, "{report}");

    let other = scratch.path("other");
    copy_folder(&fixture("models/chat"), &other);
    copy_folder(&fixture("tokenizers/byte-fallback"), &other);
    let line = DISTILL_RUN.replace("--teacher chat", "--teacher other");
    scratch
        .run(&format!("{line} --out refused"))
        .refused(&["another vocabulary", "generate --out"]);
    assert!(!scratch.path("refused").exists());
}

#[test]
fn equal_prompts_are_prefilled_once_and_answered_as_if_alone() {
    let scratch = Scratch::new();
    let model = load(&LoadOptions::new(scratch.model("chat")));
    let config = GenerateConfig::new()
        .with_temperature(1.0)
        .with_max_tokens(5);
    let prompt = model.prompt(&prose(20), None).unwrap();
    let complete = |seeds: std::ops::Range<usize>| {
        let requests = seeds.map(|seed| Request::new(prompt.clone(), config.for_prompt(seed)));
        let mut engine = Engine::new(&model, EngineConfig::new().with_chunk_tokens(32)).unwrap();
        engine
            .complete(requests.collect(), &mut |_, _| {}, &())
            .unwrap()
    };
    for (seed, answer) in complete(0..4).into_iter().enumerate() {
        assert_eq!(answer.tokens, complete(seed..seed + 1)[0].tokens);
        assert_eq!(
            answer.cached_tokens,
            if seed == 0 { 0 } else { prompt.len() }
        );
    }
}
