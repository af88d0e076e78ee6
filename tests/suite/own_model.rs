//! From a decoder of one's own to a model that generates and saves, and training from memory.

use std::cell::RefCell;
use std::fs;
use std::path::Path;

use burn::module::Module;
use rotary_lm::{
    BatchConfig, DecoderConfig, GenerateConfig, LoadOptions, MultiHeadAttentionConfig, Pairing,
    Pretrained, Record, RotaryEncodingConfig, Source, Start, StepMetrics, Tokenizer, TrainJob,
    Watcher,
};
use serde_json::json;

use crate::support::*;

/// Keeps a saved folder and its log-probabilities of [`tokens`] for `tests/interop.py`, which opens
/// it in Python.
pub fn leave_for_transformers(name: &str, folder: &Path, log_probs: &[f32]) {
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR"))
        .join("interop")
        .join(name);
    if kept.exists() {
        fs::remove_dir_all(&kept).unwrap();
    }
    copy_folder(folder, &kept);
    fs::write(kept.join("logprobs.json"), json!(log_probs).to_string()).unwrap();
}

/// A tokenizer with few enough tokens for the fixture models.
fn letters(scratch: &Scratch) -> Tokenizer {
    let model = json!({"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"});
    let path = scratch.write(
        "letters/tokenizer.json",
        json!({"version": "1.0", "model": model}).to_string(),
    );
    Tokenizer::open(&Source::new(path), &()).unwrap()
}

#[test]
fn a_decoder_with_any_familys_settings_is_saved_as_that_family() {
    for (index, case) in variants().iter().enumerate() {
        let scratch = Scratch::new();
        let loaded = decoder(
            &scratch.model_with(text(&case["model"]), &case["config"]),
            &device(),
        )
        .unwrap();
        let own = loaded
            .config()
            .init(0, &device())
            .unwrap()
            .load_record(loaded.into_record());
        let out = scratch.path("out");
        Pretrained::new(own, letters(&scratch))
            .unwrap()
            .save(&out, None)
            .unwrap();
        let expected = list(&case["logprobs"][2]);
        assert_scores(
            &decoder(&out, &device()).unwrap(),
            &expected,
            &case["config"],
        );
        leave_for_transformers(&format!("variant-{index}"), &out, &expected);
    }
}

#[test]
fn settings_that_no_family_has_generate_but_are_not_saved() {
    let scratch = Scratch::new();
    let rope = RotaryEncodingConfig::new(4).with_pairing(Pairing::Interleaved);
    let config = DecoderConfig::new(
        257,
        1,
        8,
        MultiHeadAttentionConfig::new(8, 2).with_rope(Some(rope)),
    );
    let model = Pretrained::new(
        config.init(0, &device()).unwrap(),
        Tokenizer::bytes().unwrap(),
    )
    .unwrap();
    let settings = GenerateConfig::new()
        .with_max_tokens(3)
        .with_ignore_eos(true);
    let answers = model
        .generate(&[vec![7]], &settings, &mut |_, _| {}, &())
        .unwrap();
    assert_eq!(answers[0].tokens.len(), 3);
    assert_refused(
        model.save(scratch.path("out"), None),
        &["no family", "llama", "`pairing`", "Interleaved"],
    );
    assert!(!scratch.path("out").exists());

    let small = checkpoint("llama").load_trainable(&device()).unwrap();
    assert_refused(model.with_decoder(small.clone()), &["67", "257"]);
    assert_refused(
        Pretrained::new(small, Tokenizer::bytes().unwrap()),
        &["257", "67"],
    );
}

#[test]
fn a_model_in_training_generates_as_it_does_outside() {
    let scratch = Scratch::new();
    let model = load(&LoadOptions::new(scratch.model("chat")));
    let mut config = model.decoder().config().clone();
    config.attention.dropout = Some(0.5);
    let record = model.decoder().clone().into_record();
    let training = config
        .init(0, &device().autodiff())
        .unwrap()
        .load_record(record);
    let answer = |model: &Pretrained| {
        let prompt = model.prompt("say yes", None).unwrap();
        let settings = GenerateConfig::new().with_max_tokens(8);
        model
            .generate(&[prompt], &settings, &mut |_, _| {}, &())
            .unwrap()
            .remove(0)
            .tokens
    };
    assert_eq!(
        answer(&model),
        answer(&model.clone().with_decoder(training).unwrap())
    );
}

#[test]
fn added_tokens_get_mean_rows_and_survive_a_save() {
    let scratch = Scratch::new();
    let folder = scratch.model("chat");
    let mut model = load(&LoadOptions::new(&folder));
    let known = model.tokenizer().vocab_size() as u32;
    // The model has spare rows, which are used first.
    let new = Vec::from_iter((0..40).map(|i| format!("<new {i}>")));
    assert_eq!(
        model.add_tokens(&new).unwrap(),
        Vec::from_iter(known..known + 40)
    );
    assert_eq!(model.add_tokens(&["<new 1>"]).unwrap(), [known + 1]);
    assert_refused(model.add_tokens(&[""]), &["empty"]);
    assert_refused(model.add_tokens(&["café"]), &["café", "ASCII"]);
    model
        .save(scratch.path("out"), Some(rotary_lm::FloatType::F32))
        .unwrap();

    let saved = load(&LoadOptions::new(scratch.path("out")));
    let ids = saved.tokenizer().encode("a<new 39>").unwrap();
    assert!(ids.contains(&(known + 39)));
    assert_eq!(saved.tokenizer().decode(&ids).unwrap(), "a<new 39>");
    let old = &folder_tensors(&folder)["model.embed_tokens.weight"].1[..known as usize * 24];
    let (shape, grown) = &weights(saved.decoder())["model.embed_tokens.weight"];
    assert_eq!(*shape, [known as usize + 40, 24]);
    assert_eq!(grown[..old.len()], old[..]);
    let mean =
        (0..24).map(|column| old.iter().skip(column).step_by(24).sum::<f32>() / known as f32);
    let expected = Vec::from_iter(mean).repeat(40);
    assert_close(&grown[old.len()..], &expected, 5e-4, "the new rows");
    let scores = saved.decoder().log_probs(&tokens()).unwrap();
    leave_for_transformers("added-tokens", &scratch.path("out"), &scores);

    let mut untied = checkpoint("qwen3")
        .load_trainable(&device().autodiff())
        .unwrap();
    untied.grow_vocabulary(70).unwrap();
    assert_eq!(weights(&untied)["lm_head.weight"].0, [70, 20]);
    assert_refused(untied.grow_vocabulary(69), &["70", "69"]);
}

#[derive(Default)]
struct Figures(RefCell<Vec<StepMetrics>>);

impl Watcher for Figures {
    fn metrics(&self, metrics: &StepMetrics) {
        self.0.borrow_mut().push(*metrics);
    }
}

#[test]
fn records_in_memory_train_as_their_file_does() {
    let scratch = Scratch::new();
    let start = Start::Lora(LoadOptions::new(scratch.model("chat")));
    let chats = fs::read(fixture("chats.jsonl")).unwrap();
    scratch.write("data/train.jsonl", &chats);
    scratch.write(
        "data/valid.jsonl",
        r#"{"prompt": "say", "completion": "no"}"#,
    );
    let records = Record::read_all(fixture("chats.jsonl")).unwrap();
    let from_files = TrainJob::new(start.clone(), scratch.path("data"), scratch.path("files"));
    let mut from_memory =
        TrainJob::from_records(start.clone(), records.clone(), scratch.path("memory"));
    from_memory.valid_records = vec![Record::pair("say", "no")];

    for mut job in [from_files.clone(), from_memory] {
        job.config.training.steps = Some(3);
        let figures = Figures::default();
        job.run(&device(), &figures).unwrap();
        let lines = read_lines(job.out.join("metrics.jsonl"));
        let logged: Vec<StepMetrics> = list(&json!(lines));
        assert_eq!(figures.0.take(), logged);
        assert_eq!(
            Vec::from_iter(logged.iter().map(|line| line.step)),
            [0, 1, 2, 3]
        );
    }
    assert_same_tensors(
        &folder_tensors(&scratch.path("memory")),
        &folder_tensors(&scratch.path("files")),
        0.0,
    );

    let empty = TrainJob::from_records(start, [], scratch.path("empty"));
    assert_refused(empty.run(&device(), &()), &["no records"]);
    let mut both = from_files;
    both.out = scratch.path("both");
    both.records = records;
    assert_refused(both.run(&device(), &()), &["not both"]);
}

#[test]
fn batches_give_transformers_loss_however_they_are_packed() {
    let scratch = Scratch::new();
    let model = load(&LoadOptions::new(scratch.model("chat")));
    let records = Record::read_all(fixture("chats.jsonl")).unwrap();
    let run = &cases("runs.jsonl")[0];
    for (config, count) in [
        (BatchConfig::new(), 1),
        (BatchConfig::new().with_pack(false), 2),
    ] {
        let batches = model.batches(&records, &config, &()).unwrap();
        assert_eq!(batches.len(), count);
        let mut total = 0.0;
        let mut targets = 0;
        for batch in batches {
            let loss = model
                .decoder()
                .loss(&batch.inputs, &batch.targets, &batch.layout);
            total += values(loss.unwrap())[0];
            targets += batch.target_count;
        }
        assert_eq!(run["targets"], targets);
        assert_close(
            &[total / targets as f32],
            &list(&run["losses"])[..1],
            PARITY,
            "the loss",
        );
    }
    assert_refused(model.batches(&[], &BatchConfig::new(), &()), &["empty"]);
    drop(model);
    let base = load(&LoadOptions::new(scratch.base_model()));
    assert_refused(
        base.batches(&records, &BatchConfig::new(), &()),
        &["index 0", "no chat template"],
    );
}
