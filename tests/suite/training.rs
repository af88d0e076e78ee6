//! Whole runs against PyTorch's and PEFT's, and the loop's guards.

use std::path::Path;

use burn::module::Module;
use burn::tensor::Device;
use rotary_lm::eval::PerplexityConfig;
use rotary_lm::{
    Backend, DecoderConfig, Ending, Export, LoadOptions, ModelShape, MultiHeadAttentionConfig,
    Pairing, Pretrained, Record, RotaryEncodingConfig, Schedule, Source, Start, Tokenizer,
    TrainJob, Training,
};
use serde_json::json;

use crate::support::*;

/// The settings of `fixtures/make/training.py`. Each step takes all three chats.
pub fn reference_job(scratch: &Scratch, kind: &str, out: &str) -> TrainJob {
    let options = LoadOptions::new(scratch.model("chat"));
    let start = if kind == "full" {
        Start::Full(options)
    } else {
        Start::Lora(options.with_adapter(fixture("adapters/chat-lora")))
    };
    let mut job = TrainJob::new(start, fixture("chats.jsonl"), scratch.path(out));
    let settings = &mut job.config.training;
    settings.steps = Some(5);
    settings.warmup_steps = Some(2);
    settings.lr = Some(0.003);
    settings.weight_decay = 0.1;
    settings.clip_norm = 0.5;
    settings.valid_fraction = Some(0.0);
    settings.batch_size = 3;
    settings.pack = false;
    job
}

pub fn metric(run: &Path, name: &str) -> Vec<f32> {
    read_lines(run.join("metrics.jsonl"))
        .iter()
        .filter_map(|line| Some(line[name].as_f64()? as f32))
        .collect()
}

fn assert_matches_pytorch(device: &Device, change: impl Fn(&mut Training)) {
    for case in cases("runs.jsonl") {
        let scratch = Scratch::new();
        let kind = text(&case["name"]);
        let mut job = reference_job(&scratch, kind, "out");
        change(&mut job.config.training);
        assert_eq!(job.run(device, &()).unwrap().steps, 5);
        assert_close(
            &metric(&job.out, "train_loss"),
            &list(&case["losses"]),
            PARITY,
            "losses",
        );
        assert_close(
            &metric(&job.out, "grad_norm"),
            &list(&case["norms"]),
            1e-3,
            "norms",
        );
        let expected = read_tensors(fixture(&format!("trained/{kind}.safetensors")));
        assert_same_tensors(&folder_tensors(&job.out), &expected, 1e-4);
    }
}

pub fn training_steps(device: &Device) {
    assert_matches_pytorch(device, |_| {});
    assert_matches_pytorch(device, |settings| settings.recompute = true);
}

#[test]
fn accumulation_is_weighted_by_targets() {
    assert_matches_pytorch(&device(), |settings| {
        (settings.batch_size, settings.grad_accum) = (1, 3)
    });
}

#[test]
fn packed_examples_train_as_if_alone() {
    assert_matches_pytorch(&device(), |settings| {
        settings.batch_size = 1;
        settings.pack = true;
        settings.seq_len = Some(128);
    });
}

#[test]
fn small_steps_on_a_bf16_model_reach_the_saved_file() {
    let scratch = Scratch::new();
    let mut job = reference_job(&scratch, "full", "out");
    job.config.training.lr = Some(1e-5);
    job.config.training.weight_decay = 0.0;
    job.run(&device(), &()).unwrap();
    let [before, after] = ["chat", "out"].map(|name| {
        folder_tensors(&scratch.path(name))["model.norm.weight"]
            .1
            .clone()
    });
    assert!(
        before
            .iter()
            .zip(&after)
            .all(|(a, b)| a != b && (a - b).abs() < 1e-4)
    );
}

#[test]
fn a_new_adapter_starts_from_the_base_and_remembers_it() {
    let scratch = Scratch::new();
    let mut job = reference_job(&scratch, "full", "out");
    job.start = Start::Lora(LoadOptions::new(scratch.path("chat")));
    job.config.lora.targets = vec!["lm_head".into()];
    assert_refused(
        job.run(&device(), &()),
        &["lm_head", "q_proj", "`Start::Full`"],
    );
    assert!(!job.out.exists());
    job.config.lora.targets = vec!["v_proj".into(), "down_proj".into()];
    job.run(&device(), &()).unwrap();
    let losses = metric(&job.out, "train_loss");
    let base = list::<f32>(&cases("runs.jsonl")[0]["losses"])[0];
    assert!(
        (losses[0] - base).abs() < PARITY && losses[4] < base - 0.05,
        "{losses:?}"
    );
    assert_eq!(folder_tensors(&job.out).len(), 2 * 2 * 2);

    scratch.run("generate --adapter out -p hi -n 2").ok();
    reference_job(&scratch, "full", "other")
        .run(&device(), &())
        .unwrap();
    scratch
        .run("generate -m other --adapter out -p hi -n 2")
        .refused(&["another base", "--any-base"]);
    scratch
        .run("generate -m other --adapter out -p hi -n 2 --any-base")
        .ok();
}

#[test]
fn a_model_from_scratch_learns_and_reloads_with_its_validation_loss() {
    let scratch = Scratch::new();
    scratch.write("data/train.txt", "abcd".repeat(99));
    scratch.write("data/valid.txt", "cdab".repeat(4));
    let mut job = TrainJob::new(Start::Scratch, scratch.path("data"), scratch.path("out"));
    job.config.model.insert(ModelShape::new(1, 16, 2)).tied = Some(false);
    let settings = &mut job.config.training;
    settings.steps = Some(40);
    settings.seq_len = Some(16);
    settings.lr = Some(0.02);
    let loss = job.run(&device(), &()).unwrap().valid_loss.unwrap();
    assert!(
        (metric(&job.out, "valid_loss")[0] - 257_f32.ln()).abs() < 0.2 && loss < 0.5,
        "{loss}"
    );
    let again = load(&LoadOptions::new(&job.out))
        .perplexity(&job.data, &PerplexityConfig::new(), &())
        .unwrap();
    assert!((again.loss - loss).abs() < 1e-5);
    assert_says(
        &std::fs::read_to_string(job.out.join("loss.svg")).unwrap(),
        &["<svg", "validation"],
    );
}

#[test]
fn the_best_state_can_be_exported() {
    let scratch = Scratch::new();
    let mut job = reference_job(&scratch, "full", "out");
    scratch.write("data/train.jsonl", json!({"text": "aaaaaaaa"}).to_string());
    scratch.write("data/valid.jsonl", json!({"text": "abcdefgh"}).to_string());
    job.data = scratch.path("data");
    let settings = &mut job.config.training;
    settings.steps = Some(8);
    settings.eval_every = Some(1);
    settings.valid_fraction = None;
    settings.lr = Some(0.1);
    settings.export = Export::Best;
    let report = job.run(&device(), &()).unwrap();
    let lowest = metric(&job.out, "valid_loss")[1..]
        .iter()
        .copied()
        .fold(f32::MAX, f32::min);
    let exported = load(&LoadOptions::new(&job.out))
        .perplexity(&job.data, &PerplexityConfig::new(), &())
        .unwrap();
    assert!(
        report.exported_step < 8 && (exported.loss as f32 - lowest).abs() < 1e-4,
        "{report:?}"
    );
}

#[test]
fn a_loss_that_is_not_finite_stops_the_run_with_a_good_save() {
    let scratch = Scratch::new();
    let mut job = reference_job(&scratch, "full", "out");
    job.config.training.lr = Some(1e30);
    job.config.training.save_every = 1;
    assert_refused(job.run(&device(), &()), &["not finite", "`lr`"]);
    let step = &read_json(job.out.join("state/latest.json"))["step"];
    let saved = read_tensors(
        job.out
            .join(format!("state/step-{step}/weights.safetensors")),
    );
    assert_eq!(saved["embedding"].0, [290, 24]);
    let mut values = saved.values().flat_map(|(_, values)| values);
    assert!(values.all(|value| value.is_finite()));
}

#[test]
fn a_time_limit_ends_the_run_with_a_result() {
    let scratch = Scratch::new();
    let mut job = reference_job(&scratch, "full", "out");
    job.config.training.steps = Some(1_000_000);
    job.config.training.max_time = Some(1.0);
    assert_eq!(job.run(&device(), &()).unwrap().ending, Ending::TimeLimit);
    assert_eq!(
        load(&LoadOptions::new(&job.out))
            .decoder()
            .config()
            .vocab_size,
        290
    );
}

#[test]
fn a_run_too_large_for_memory_is_given_flags_that_fit() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("a.txt", prose(2000));
    let line = "finetune -m chat --data a.txt --out out --seq-len 128 --max-memory";
    let hopeless = scratch.run(&format!("{line} 50M"));
    assert_eq!(hopeless.stderr.contains("q8"), backend() != Backend::Tch);
    hopeless.refused(&["use a smaller model"]);

    // The libraries of the other backends take memory of their own.
    let mib = match backend() {
        Backend::Flex | Backend::NdArray => 97,
        _ => 200,
    };
    let line = format!("{line} {mib}M");
    let refusal = scratch.run(&format!("{line} --batch-size 64"));
    let flags = refusal
        .stderr
        .split_once("would fit with")
        .expect(&refusal.stderr)
        .1
        .to_owned();
    refusal.refused(&["of memory"]);
    assert!(
        scratch
            .run(&format!("{line} {flags} --dry-run --json"))
            .json()["memory_bytes"]
            .as_u64()
            <= Some(mib << 20)
    );
}

#[test]
fn a_model_in_memory_trains_as_pytorch_does_and_is_returned() {
    for kind in ["full", "lora"] {
        let scratch = Scratch::new();
        let mut job = reference_job(&scratch, kind, "out");
        let loaded = load(&LoadOptions::new(scratch.path("chat")));
        let mut decoder = loaded.decoder().clone();
        if kind == "full" {
            decoder = decoder.unfreeze();
        } else {
            let adapter = Source::new(fixture("adapters/chat-lora"));
            decoder.load_lora(&adapter, &()).unwrap();
        }
        let before = weights(&decoder);
        job.start = loaded.with_decoder(decoder.clone()).unwrap().into();
        assert_eq!(job.dry_run(&device(), &()).unwrap().steps, 5);
        let report = job.run(&device(), &()).unwrap();

        let expected = read_tensors(fixture(&format!("trained/{kind}.safetensors")));
        assert_same_tensors(&folder_tensors(&job.out), &expected, 1e-4);
        let written = match kind {
            "full" => LoadOptions::new(&job.out),
            _ => LoadOptions::new(scratch.path("chat")).with_adapter(&job.out),
        };
        let returned = weights(report.model.unwrap().decoder());
        assert_same_tensors(&returned, &weights(load(&written).decoder()), 0.0);
        assert_same_tensors(&weights(&decoder), &before, 0.0);
    }
}

#[test]
fn a_frozen_model_in_memory_gets_the_adapter_that_its_files_would() {
    let scratch = Scratch::new();
    let mut options = LoadOptions::new(scratch.model("chat"));
    options.weight_type = rounded_type();
    let [from_files, from_memory] = [
        ("files", Start::Lora(options.clone())),
        ("memory", load(&options).into()),
    ]
    .map(|(out, start)| {
        let mut job = TrainJob::new(start, fixture("chats.jsonl"), scratch.path(out));
        job.config.training.steps = Some(3);
        job.run(&device(), &()).unwrap();
        folder_tensors(&job.out)
    });
    assert_same_tensors(&from_memory, &from_files, 0.0);
}

#[test]
fn an_adapter_with_unfrozen_weights_is_returned_and_not_written() {
    let scratch = Scratch::new();
    let mut job = reference_job(&scratch, "full", "out");
    let loaded = load(&LoadOptions::new(scratch.path("chat")));
    let mut decoder = loaded.decoder().clone();
    decoder.attach_lora(&job.config.lora, 0).unwrap();
    job.start = loaded.with_decoder(decoder.unfreeze()).unwrap().into();
    let report = job.run(&device(), &()).unwrap();
    assert!(!report.is_exported && !job.out.join("adapter_model.safetensors").exists());
    report
        .model
        .unwrap()
        .save(scratch.path("whole"), None)
        .unwrap();

    job.out = scratch.path("other");
    job.config.lora.rank += 1;
    assert_refused(job.run(&device(), &()), &["no new adapter"]);
}

#[test]
fn a_model_of_no_family_is_returned_and_resumes_exactly() {
    let scratch = Scratch::new();
    let rope = RotaryEncodingConfig::new(4).with_pairing(Pairing::Interleaved);
    let attention = MultiHeadAttentionConfig::new(8, 2).with_rope(Some(rope));
    let config = DecoderConfig::new(257, 1, 8, attention);
    let notes = Notes::default();
    let run = |seed: u64, out: &str, steps: usize| {
        let model = Pretrained::new(config.init(seed, &device())?, Tokenizer::bytes()?)?;
        let records = (0..20).map(|n| Record::pair(format!("{n}+1="), (n + 1).to_string()));
        let mut job = TrainJob::from_records(model.into(), records, scratch.path(out));
        job.resume = true;
        let settings = &mut job.config.training;
        settings.steps = Some(steps);
        settings.lr = Some(0.01);
        settings.schedule = Schedule::Constant;
        settings.warmup_steps = Some(0);
        job.run(&device(), &notes)
    };
    let whole = run(0, "whole", 6).unwrap();
    assert_says(&notes.take(), &["not written", "no family"]);
    assert!(!scratch.path("whole/model.safetensors").exists());
    assert_says(&whole.to_string(), &["step 6 are in memory"]);
    let losses = metric(&scratch.path("whole"), "valid_loss");
    assert!(losses[losses.len() - 1] < losses[0]);

    run(0, "parts", 3).unwrap();
    assert_refused(run(1, "parts", 6), &["cannot resume", "model weights"]);
    let resumed = run(0, "parts", 6).unwrap();
    assert_eq!(resumed.resumed_from_step, 3);
    let [whole, resumed] = [whole, resumed].map(|report| weights(report.model.unwrap().decoder()));
    assert_same_tensors(&resumed, &whole, 0.0);
}
