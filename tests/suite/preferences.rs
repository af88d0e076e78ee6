//! DPO against PyTorch, the forms of its records, objectives of one's own, and LoRA's dropout.

use std::cell::RefCell;
use std::fs;
use std::sync::Arc;

use burn::module::{Module, Param};
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::activation::log_softmax;
use burn::tensor::{Device, Int, Tensor};
use rotary_lm::{
    Decoder, LoadOptions, LoraConfig, Loss, NamedMetrics, Objective, ObjectiveKind, Prediction,
    Pretrained, Record, RopeOverride, ScalingKind, Source, Start, TrainJob, Training, Watcher,
};
use serde_json::{Value, json};

use crate::resume::{assert_resumes_exactly, stop_with};
use crate::support::*;
use crate::training::{metric, reference_job};

pub const DPO_RUN: &str = "finetune -m chat --data preferences.jsonl --objective dpo --valid-fraction 0 --lr 0.001 --steps 24 --json";

pub fn dpo_workshop() -> Scratch {
    let scratch = Scratch::new();
    scratch.model("chat");
    for name in ["preferences.jsonl", "chats.jsonl"] {
        fs::copy(fixture(name), scratch.path(name)).unwrap();
    }
    scratch
}

/// The settings of `fixtures/make/preferences.py`.
fn dpo_job(scratch: &Scratch, kind: &str) -> TrainJob {
    let mut job = reference_job(scratch, kind, "out");
    job.data = fixture("preferences.jsonl");
    // Validation data is never trained on, so it has each pair the other way round.
    for mut pair in cases("preferences.jsonl") {
        let chosen = pair["chosen"].take();
        pair["chosen"] = std::mem::replace(&mut pair["rejected"], chosen);
        job.valid_records.push(Record::from_json(pair).unwrap());
    }
    let settings = &mut job.config.training;
    settings.objective = ObjectiveKind::Dpo;
    settings.beta = Some(0.3);
    settings.valid_fraction = None;
    settings.eval_every = Some(0);
    job
}

fn assert_matches_pytorch(device: &Device, change: impl Fn(&mut Training)) {
    for case in cases("dpo_runs.jsonl") {
        let scratch = Scratch::new();
        let kind = text(&case["name"]);
        let mut job = dpo_job(&scratch, kind);
        change(&mut job.config.training);
        let report = job.run(device, &()).unwrap();
        for (name, key, tolerance) in [
            ("train_loss", "losses", PARITY),
            ("margin", "margins", 2e-3),
            ("grad_norm", "norms", 1e-3),
        ] {
            assert_close(&metric(&job.out, name), &list(&case[key]), tolerance, name);
        }
        let expected = read_tensors(fixture(&format!("trained/dpo-{kind}.safetensors")));
        assert_same_tensors(&folder_tensors(&job.out), &expected, 2e-4);

        let margin = list::<f64>(&case["final_margins"]).iter().sum::<f64>() / 3.0;
        assert!((report.valid_margin.unwrap() + margin).abs() < 2e-3);
        assert_eq!(
            [report.accuracy, report.valid_accuracy],
            [Some(1.0), Some(0.0)]
        );
    }
}

pub fn dpo_steps(device: &Device) {
    assert_matches_pytorch(device, |_| {});
}

#[test]
fn dpo_is_a_mean_over_pairs_however_a_step_is_computed() {
    assert_matches_pytorch(&device(), |settings| {
        settings.batch_size = 1;
        settings.grad_accum = 3;
        settings.recompute = true;
    });
}

/// Holds a run's log-probabilities to those of a model that reads each answer with its own prompt.
#[derive(Debug)]
struct SameAs(Decoder);

impl Objective for SameAs {
    fn name(&self) -> String {
        "same".to_owned()
    }

    fn takes_preferences(&self) -> bool {
        true
    }

    fn loss(&self, prediction: &Prediction) -> rotary_lm::Result<Loss> {
        let shared = prediction.token_log_probs()?;
        let apart = Prediction::of(&self.0, prediction.batch())?.token_log_probs()?;
        let difference = (shared.clone().inner() - apart).abs().max();
        assert!(difference.into_scalar::<f32>() < PARITY);
        Ok(Loss::new(-shared.sum(), 1))
    }
}

#[test]
fn a_shared_prompt_changes_no_value_past_the_trained_length() {
    let prompt = "the salt in the sea says no, ".repeat(20);
    let pair = Record::preference(prompt, "yes", "the user says yes ".repeat(10));
    for kind in [ScalingKind::Dynamic, ScalingKind::SelfExtend] {
        let scratch = Scratch::new();
        let rope = RopeOverride::default().with_scaling(kind, 4.0);
        let options = LoadOptions::new(scratch.model("chat")).with_rope(rope);
        let model = Pretrained::load(&options, &device(), &()).unwrap();
        let mut job =
            TrainJob::from_records(Start::Full(options), [pair.clone()], scratch.path("out"));
        job.objective = Some(Arc::new(SameAs(model.decoder().clone())));
        job.config.training.steps = Some(1);
        job.config.training.seq_len = Some(512);
        let examples = job.dry_run(&device(), &()).unwrap().examples;
        assert!(examples[0].tokens.len() > 128 && examples[1].tokens.len() < 512);
        assert_eq!(job.run(&device(), &()).unwrap().steps, 1);
    }
}

#[test]
fn every_form_of_a_preference_gives_the_tokens_of_two_completions() {
    let scratch = Scratch::new();
    let examples = |record: &Value, objective| {
        let mut job = reference_job(&scratch, "lora", "out");
        job.data = scratch.write("a.jsonl", record.to_string());
        job.config.training.objective = objective;
        let dry_run = job.dry_run(&device(), &());
        let examples = dry_run
            .unwrap_or_else(|error| panic!("{record}: {error}"))
            .examples;
        Vec::from_iter(examples.into_iter().map(|one| (one.tokens, one.targets)))
    };
    let completions = [" yes", " no"].map(|answer| json!({"prompt": "say", "completion": answer}));
    let expected = completions
        .map(|record| examples(&record, ObjectiveKind::Sft))
        .concat();

    let user = json!({"role": "user", "content": "say"});
    let [yes, no] = [" yes", " no"].map(|text| json!({"role": "assistant", "content": text}));
    let [gpt_yes, gpt_no] = [" yes", " no"].map(|text| json!({"from": "gpt", "value": text}));
    for record in [
        json!({"prompt": "say", "chosen": " yes", "rejected": " no"}),
        json!({"system": "", "Question": "say", "Chosen": " yes", "Rejected": " no"}),
        json!({"chosen": "say yes", "rejected": "say no"}),
        json!({"chosen": "\n\nHuman: say\n\nAssistant:  yes", "rejected": "\n\nHuman: say\n\nAssistant:  no"}),
        json!({"prompt": [user], "chosen": [yes], "rejected": [no]}),
        json!({"chosen": [user, yes], "rejected": [user, no]}),
        json!({"prompt": "say", "messages": [user, yes], "chosen": [user, yes], "rejected": [user, no]}),
        json!({"conversations": [{"from": "human", "value": "say"}], "chosen": gpt_yes, "rejected": gpt_no}),
    ] {
        assert_eq!(examples(&record, ObjectiveKind::Dpo), expected, "{record}");
    }
    let record = json!({"prompt": "say", "chosen": "yes", "rejected": "no"});
    assert_eq!(
        Record::from_json(record).unwrap(),
        Record::preference("say", "yes", "no")
    );
}

#[test]
fn broken_preferences_and_the_wrong_objective_are_refused() {
    let turn = |role: &str, text: &str| json!({"role": role, "content": text});
    let sides = ["a", "b"].map(|text| json!([turn("user", text), turn("assistant", "c")]));
    for (record, cause) in [
        (
            json!({"prompt": "a", "chosen": "b"}),
            "\"rejected\" is empty",
        ),
        (json!({"chosen": "yes", "rejected": "no"}), "no prompt"),
        (
            json!({"chosen": sides[0], "rejected": sides[1]}),
            "part at turn 1",
        ),
        (
            json!({"messages": sides[0], "chosen": "b", "rejected": "c"}),
            "must end with a turn",
        ),
    ] {
        assert_refused(Record::from_json(record), &[cause]);
    }
    let scratch = dpo_workshop();
    let run = |flags: &str| scratch.run(&format!("finetune -m chat --out out --steps 1 {flags}"));
    run("--data preferences.jsonl").refused(&["line 1", "--objective"]);
    run("--data chats.jsonl --objective dpo").refused(&["line 1", "no preference"]);
    run("--data chats.jsonl --beta 0.2").refused(&["--beta", "--objective"]);
    run("--data preferences.jsonl --objective dpo --beta 0").refused(&["beta"]);
    run("--data preferences.jsonl --columns completion=chosen").ok();
}

#[test]
fn dpo_and_dropout_resume_exactly() {
    for kind in ["--full", "--lora-dropout 0.3"] {
        let scratch = dpo_workshop();
        let line = format!("{DPO_RUN} {kind}");
        stop_with(&scratch, &line, ("TERM", 143));
        let other_beta = scratch.run(&format!("{line} --out out --resume --beta 0.2"));
        other_beta.refused(&["objective", "beta 0.1"]);
        assert_resumes_exactly(&scratch, &line);
    }
}

/// Cross-entropy, with each token's loss as a metric, and two metrics that have no mean.
#[derive(Debug)]
struct Measured;

impl Objective for Measured {
    fn name(&self) -> String {
        "measured".to_owned()
    }

    fn loss(&self, prediction: &Prediction) -> rotary_lm::Result<Loss> {
        let losses = -prediction.token_log_probs()?;
        let count = prediction.batch().target_count;
        Ok(Loss::new(losses.clone().sum(), count)
            .with_metric("surprise", values(losses))
            .with_metric("undefined", vec![f32::NAN])
            .with_metric("unseen", Vec::new()))
    }
}

#[derive(Default)]
struct Surprises(RefCell<Vec<f32>>);

impl Watcher for Surprises {
    fn named_metrics(&self, _: usize, training: &NamedMetrics, _: &NamedMetrics) {
        let surprise = training.get("surprise");
        self.0.borrow_mut().extend(surprise.map(|mean| mean as f32));
    }
}

#[test]
fn a_named_metric_is_a_mean_over_batches_and_is_reported_everywhere() {
    let scratch = Scratch::new();
    let mut job = reference_job(&scratch, "full", "out");
    job.objective = Some(Arc::new(Measured));
    job.valid_records = vec![
        Record::pair("say", "no"),
        Record::pair("sea", "salt, says the user"),
    ];
    job.resume = true;
    let settings = &mut job.config.training;
    (settings.batch_size, settings.grad_accum) = (1, 3);
    settings.valid_fraction = None;
    let watcher = Surprises::default();
    let report = job.run(&device(), &watcher).unwrap();

    let case = cases("runs.jsonl")
        .into_iter()
        .find(|case| case["name"] == "full");
    let expected = list(&case.unwrap()["losses"]);
    assert_close(&watcher.0.take(), &expected, PARITY, "the watcher's");
    let lines = read_lines(job.out.join("metrics.jsonl"));
    let logged = lines
        .iter()
        .filter_map(|line| line["metrics"]["surprise"].as_f64());
    let logged = Vec::from_iter(logged.map(|mean| mean as f32));
    assert_close(&logged, &expected, PARITY, "the file's");
    let valid = report.valid_metrics.get("surprise").unwrap();
    assert!((valid - report.valid_loss.unwrap()).abs() < 1e-5);
    assert_eq!(json!(report)["valid_metrics"], json!({"surprise": valid}));
    assert_eq!(lines[5]["valid_metrics"], json!({"surprise": valid}));
    assert_says(&report.to_string(), &[&format!("(surprise {valid:.2})")]);

    let resumed = job.run(&device(), &()).unwrap();
    assert_eq!(
        (resumed.resumed_from_step, resumed.metrics),
        (5, report.metrics)
    );
}

/// Cross-entropy from the hidden states and a copy of the frozen head, `[width, vocab]`.
#[derive(Debug)]
struct OwnHead(Tensor<2>);

impl Objective for OwnHead {
    fn name(&self) -> String {
        "own head".to_owned()
    }

    fn loss(&self, prediction: &Prediction) -> rotary_lm::Result<Loss> {
        let batch = prediction.batch();
        let hidden = prediction.hidden_states();
        let mut terms = Vec::new();
        for (row, targets) in batch.targets.iter().enumerate() {
            let states: Tensor<2> = hidden.clone().narrow(0, row, 1).squeeze_dim(0);
            let log_probs = log_softmax(states.matmul(self.0.clone()), 1);
            for (at, target) in targets.iter().enumerate() {
                let of = |id: u32| log_probs.clone().narrow(0, at, 1).narrow(1, id as usize, 1);
                terms.extend(target.map(of));
            }
        }
        Ok(Loss::new(-Tensor::cat(terms, 0).sum(), batch.target_count))
    }
}

#[test]
fn a_loss_on_hidden_states_trains_as_pytorch_does() {
    for recompute in [false, true] {
        let scratch = Scratch::new();
        let mut job = reference_job(&scratch, "lora", "out");
        let stored = folder_tensors(&scratch.path("chat"));
        let head = stored.get("lm_head.weight");
        let (shape, head) = head.unwrap_or(&stored["model.embed_tokens.weight"]);
        let head = Tensor::<1>::from_floats(&head[..], &device()).reshape([shape[0], shape[1]]);
        job.objective = Some(Arc::new(OwnHead(head.transpose())));
        job.config.training.recompute = recompute;
        job.run(&device(), &()).unwrap();
        let expected = read_tensors(fixture("trained/lora.safetensors"));
        assert_same_tensors(&folder_tensors(&job.out), &expected, 1e-4);
    }
}

/// Cross-entropy, by each of the ways that a prediction offers.
#[derive(Debug)]
struct Spelt(&'static str);

impl Objective for Spelt {
    fn name(&self) -> String {
        self.0.to_owned()
    }

    fn loss(&self, prediction: &Prediction) -> rotary_lm::Result<Loss> {
        let batch = prediction.batch();
        let log_probs = match self.0 {
            "tokens" => prediction.token_log_probs()?,
            "examples" => prediction.example_log_probs()?,
            "detached" => prediction.token_log_probs()?.detach(),
            _ => {
                let all = log_softmax(prediction.logits()?, 1);
                let ids = batch.targets.iter().flatten().flatten();
                let ids = Vec::from_iter(ids.map(|&id| i64::from(id)));
                let ids = Tensor::<1, Int>::from_ints(&ids[..], &all.device());
                all.gather(1, ids.unsqueeze_dim(1)).squeeze_dim(1)
            }
        };
        Ok(Loss::new(-log_probs.sum(), batch.target_count))
    }
}

#[test]
fn an_objective_of_ones_own_trains_as_pytorch_does() {
    for (way, recompute) in [("tokens", false), ("examples", true), ("logits", false)] {
        let scratch = Scratch::new();
        let mut job = reference_job(&scratch, "full", "out");
        job.objective = Some(Arc::new(Spelt(way)));
        job.config.training.recompute = recompute;
        job.run(&device(), &()).unwrap();
        let expected = read_tensors(fixture("trained/full.safetensors"));
        assert_same_tensors(&folder_tensors(&job.out), &expected, 1e-4);
    }
    let scratch = Scratch::new();
    let mut job = reference_job(&scratch, "full", "out");
    job.objective = Some(Arc::new(Spelt("detached")));
    assert_refused(job.run(&device(), &()), &["does not depend"]);
}

/// Cross-entropy of the logits times a parameter.
#[derive(Debug)]
struct Tempered(Param<Tensor<1>>);

impl Objective for Tempered {
    fn name(&self) -> String {
        "tempered".to_owned()
    }

    fn loss(&self, prediction: &Prediction) -> rotary_lm::Result<Loss> {
        let sum = prediction.cross_entropy()? * self.0.val();
        Ok(Loss::new(sum, prediction.batch().target_count))
    }
}

#[test]
fn an_objective_with_a_trainable_parameter_is_refused() {
    let scratch = Scratch::new();
    let mut job = reference_job(&scratch, "lora", "out");
    let scale = Param::from_tensor(Tensor::ones([1], &device().autodiff()));
    job.objective = Some(Arc::new(Tempered(scale.clone())));
    assert_refused(
        job.run(&device(), &()),
        &["trainable parameters", "no_grad"],
    );
    assert!(!job.out.exists());
    job.objective = Some(Arc::new(Tempered(scale.no_grad())));
    assert_eq!(job.run(&device(), &()).unwrap().steps, 5);
}

pub fn dropout_steps(device: &Device) {
    let run = |dropout: f64, change: &dyn Fn(&mut Training)| {
        let scratch = Scratch::new();
        let mut job = reference_job(&scratch, "lora", "out");
        job.config.lora.dropout = dropout;
        job.valid_records = vec![Record::pair("say", "the sea")];
        job.config.training.valid_fraction = None;
        change(&mut job.config.training);
        job.run(device, &()).unwrap();
        let config = read_json(job.out.join("adapter_config.json"));
        assert_eq!(config["lora_dropout"], dropout);
        let losses = ["train_loss", "valid_loss"].map(|name| metric(&job.out, name)[0]);
        (losses, folder_tensors(&job.out))
    };
    let ([train, valid], weights) = run(0.4, &|_| {});
    let without = list::<f32>(&cases("runs.jsonl")[1]["losses"])[0];
    assert_eq!(valid, run(0.0, &|_| {}).0[1], "validation has no dropout");
    assert!((train - without).abs() > 10.0 * PARITY, "training has");

    let (_, one_by_one) = run(0.4, &|settings| {
        settings.batch_size = 1;
        settings.grad_accum = 3;
        settings.recompute = true;
    });
    assert_same_tensors(&one_by_one, &weights, 1e-4);
}

#[test]
fn a_loop_of_ones_own_turns_dropout_on_for_a_step() {
    let mut model = decoder(&fixture("models/llama"), &device().autodiff()).unwrap();
    model
        .load_lora(&Source::new(fixture("adapters/llama-lora")), &())
        .unwrap();
    assert_eq!(values(loss(&model.with_dropout(1))), values(loss(&model)));

    model.detach_lora();
    assert_refused(
        model.attach_lora(&LoraConfig::default().with_dropout(1.0), 0),
        &["dropout"],
    );
    model
        .attach_lora(&LoraConfig::default().with_dropout(0.5), 0)
        .unwrap();
    let step = |seed: u64| {
        let grads = GradientsParams::from_grads(loss(&model.with_dropout(seed)).backward(), &model);
        values(loss(&SgdConfig::new().init().step(
            0.01,
            model.clone(),
            grads,
        )))
    };
    assert_eq!(step(1), step(1));
    assert_ne!(step(1), step(2));
    assert!(step(1)[0] < values(loss(&model))[0]);
}

#[test]
fn a_stepped_copy_with_dropout_has_none_without_autodiff() {
    let mut model = decoder(&fixture("models/llama"), &device().autodiff()).unwrap();
    let config = LoraConfig::default().with_dropout(0.5);
    model.attach_lora(&config, 0).unwrap();
    let model = crate::lora::trained(model.with_dropout(1));
    let mut merged = model.clone();
    merged.merge_lora().unwrap();
    let expected = merged.log_probs(&tokens()).unwrap();
    assert_scores(&model, &expected, "scoring");
    let sum = -expected.iter().sum::<f32>();
    assert_close(&values(loss(&model.valid())), &[sum], 1e-2, "valid");
    assert!(
        (values(loss(&model))[0] - sum).abs() > 0.1,
        "training has it"
    );
}
