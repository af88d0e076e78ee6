//! `--compute`, and the quantized weights that go with it. Where the processor has no fast bf16,
//! these see the fall back to f32; the crate's own tests force bf16 everywhere.

use std::fs;

use rotary_lm::{
    Backend, Compute, Decoder, DecoderConfig, FloatType, LoadOptions, MultiHeadAttentionConfig,
    Pretrained, Start, TokenLayout, TrainJob, WeightType,
};

use crate::program::*;
use crate::resume::{RUN, assert_resumes_exactly, stop_with, workshop};
use crate::support::*;
use crate::training::{metric, reference_job};

fn mean_distance(found: &[f32], expected: &[f32]) -> f32 {
    let distances = found.iter().zip(expected).map(|(a, b)| (a - b).abs());
    distances.sum::<f32>() / expected.len() as f32
}

fn interrupt(scratch: &Scratch, line: &str) {
    stop_with(scratch, line, ("INT", 130));
}

#[test]
fn every_family_in_bf16_stays_near_transformers_and_goes_back_to_f32() {
    for name in [
        "llama",
        "llama-bias",
        "mistral",
        "qwen3",
        "phi3",
        "gemma3",
        "olmo2",
    ] {
        let expected = expected_log_probs(name);
        let mut model = checkpoint(name).load(WeightType::Auto, &device()).unwrap();
        let used = model.set_compute(Compute::Bf16);
        let found = model.log_probs(&tokens()).unwrap();
        assert_close(&found, &expected, 0.2, name);
        let changed = mean_distance(&found, &expected) > PARITY;
        assert_eq!(changed, used == Compute::Bf16, "{name}");
        model.set_compute(Compute::F32);
        assert_scores(&model, &expected, name);
    }
}

#[test]
fn quantized_weights_in_f32_are_a_float_model_of_their_values() {
    for weight_type in [WeightType::Q8, WeightType::Q4] {
        let mut model = checkpoint("llama").load(weight_type, &device()).unwrap();
        let in_integers = model.log_probs(&tokens()).unwrap();
        let scratch = Scratch::new();
        let folder = scratch.model("llama");
        edit_tensors(&folder.join("model.safetensors"), |all| {
            *all = weights(&model)
        });
        let expected = decoder(&folder, &device())
            .unwrap()
            .log_probs(&tokens())
            .unwrap();
        model.set_compute(Compute::F32);
        assert_scores(&model, &expected, weight_type);
        assert_close(&in_integers, &expected, 0.3, weight_type);
    }
}

#[test]
fn q4_holds_the_head_as_q8_does_and_is_not_saved() {
    let scratch = Scratch::new();
    let options = LoadOptions::new(scratch.model("chat"));
    let [q8, q4] =
        [WeightType::Q8, WeightType::Q4].map(|held| load(&options.clone().with_weight_type(held)));
    let head = if q4.decoder().config().tied {
        "model.embed_tokens.weight"
    } else {
        "lm_head.weight"
    };
    let [q8_weights, q4_weights] = [&q8, &q4].map(|model| weights(model.decoder()));
    for (name, (shape, values)) in &q4_weights {
        let same = *values == q8_weights[name].1;
        assert_eq!(same, name == head || shape.len() == 1, "{name}");
    }
    assert_refused(q4.save(scratch.path("out"), None), &["rounded to q4"]);
    scratch
        .run("merge -m chat --dtype q4 --out out")
        .refused(&["--dtype q4"]);
}

#[test]
fn a_type_that_a_device_lacks_is_replaced_with_a_note() {
    let scratch = Scratch::new();
    let options = LoadOptions::new(scratch.model("chat"));
    for backend in Backend::compiled() {
        let device = backend.open().unwrap().device;
        for compute in [
            Compute::Auto,
            Compute::F32,
            Compute::Bf16,
            Compute::F16,
            Compute::Int8,
        ] {
            let notes = Notes::default();
            Pretrained::load(&options.clone().with_compute(compute), &device, &notes).unwrap();
            let used = compute.used_on(&device);
            let said = notes.take().contains(&format!("computes in {used}"));
            assert_eq!(said, used != compute, "{backend}, {compute}");
        }
    }
    let line = "generate -m chat -p yes -n 2 --json";
    let slow = scratch
        .run(&format!("{line} --simd portable --compute bf16"))
        .ok();
    assert_says(
        &slow.stderr,
        &["bf16 is missing or no faster", "computes in f32"],
    );
    let exact = scratch.run(&format!("{line} --simd portable")).json();
    assert_eq!(slow.json()["logprobs"], exact["logprobs"]);
}

/// A model in bf16 that is wide enough for int8, and its twin in f32.
fn wide_models(scratch: &Scratch) {
    let tokenizer = load(&LoadOptions::new(scratch.path("chat")))
        .tokenizer()
        .clone();
    let attention = MultiHeadAttentionConfig::new(256, 4);
    let config = DecoderConfig::new(tokenizer.vocab_size(), 1, 16, attention);
    let model = Pretrained::new(config.init(3, &device()).unwrap(), tokenizer).unwrap();
    for (name, float) in [("wide", FloatType::Bf16), ("wide-f32", FloatType::F32)] {
        model.save(scratch.path(name), Some(float)).unwrap();
    }
}

#[test]
fn with_no_flag_each_verb_takes_the_fastest_safe_type() {
    let scratch = workshop();
    wide_models(&scratch);
    scratch.write("a.txt", prose(20));
    let [bf16, int8] = [Compute::Bf16, Compute::Int8].map(|asked| asked.used_on(&device()));
    let generate = "generate -p the,sea,says,no,to,salt -n 2";
    let finetune = "finetune --data chats.jsonl --steps 1 --valid-fraction 0";
    for (index, (verb, model, expected)) in [
        (generate, "wide", bf16),
        (generate, "wide --dtype q8", int8),
        (generate, "wide-f32", Compute::F32),
        ("perplexity --data a.txt", "wide", Compute::F32),
        (finetune, "wide", int8),
        (finetune, "wide --full", int8),
        (finetune, "wide-f32 --dtype q4", int8),
        (finetune, "wide-f32", Compute::F32),
        (finetune, "chat", Compute::F32),
    ]
    .into_iter()
    .enumerate()
    {
        let run = |name: &str, flags: &str| {
            let out = if verb == finetune {
                format!("--out {name}{index}")
            } else {
                String::new()
            };
            let backend = backend();
            scratch
                .run(&format!(
                    "{verb} -m {model} {out} {flags} --backend {backend} --json"
                ))
                .ok()
        };
        let chosen = run("auto", "");
        let is_said = chosen.stderr.contains(&format!("computing in {expected};"));
        assert!(is_said == (expected != Compute::F32), "{}", chosen.stderr);
        let figures = |outcome: Outcome| {
            let report = outcome.json();
            ["logprobs", "loss", "train_loss"].map(|key| report[key].clone())
        };
        let asked = run("asked", &format!("--compute {expected}"));
        assert_eq!(figures(chosen), figures(asked), "{verb} -m {model}");
    }
}

#[test]
fn a_model_in_memory_trains_as_its_files_do_and_comes_back_in_its_own_type() {
    let scratch = workshop();
    wide_models(&scratch);
    let options = LoadOptions::new(scratch.path("wide"));
    let train = |start: Start, out: &str| {
        let mut job = TrainJob::new(start, scratch.path("chats.jsonl"), scratch.path(out));
        job.config.training.steps = Some(2);
        job.run(&device(), &()).unwrap().model
    };
    train(Start::Lora(options.clone()), "files");
    let returned = train(load(&options).into(), "memory").unwrap();
    let [files, memory] = ["files", "memory"].map(|name| folder_tensors(&scratch.path(name)));
    assert_same_tensors(&memory, &files, 0.0);
    let saved = load(&options.with_adapter(scratch.path("memory")));
    let expected = saved.decoder().log_probs(&tokens()).unwrap();
    assert_scores(returned.decoder(), &expected, "in f32 again");
}

#[test]
fn in_int8_a_record_has_the_same_bits_wherever_it_stands_in_a_batch() {
    let scratch = Scratch::new();
    scratch.model("chat");
    let pair = |words: usize| {
        let pair = serde_json::json!({"prompt": prose(words), "chosen": prose(words + 3), "rejected": "no"});
        format!("{pair}\n")
    };
    scratch.write("pairs.jsonl", [9, 14, 15, 22].map(pair).concat());
    // The reference scores each pair alone, and the policy all four in one pass.
    let line = "finetune -m chat --data pairs.jsonl --out out --objective dpo --steps 1 --batch-size 4 --valid-fraction 0";
    scratch
        .run(&format!("{line} --seq-len 512 --compute int8"))
        .ok();
    let is_int8 = Compute::Int8.used_on(&device()) == Compute::Int8;
    let tolerance = if is_int8 { 0.0 } else { PARITY };
    assert_close(
        &metric(&scratch.path("out"), "margin"),
        &[0.0],
        tolerance,
        "margin",
    );
}

#[test]
fn int8_stays_near_transformers_and_leaves_a_first_token_in_f32() {
    for name in ["llama", "llama-bias", "phi3", "gemma3"] {
        let expected = expected_log_probs(name);
        let mut model = checkpoint(name).load(WeightType::Auto, &device()).unwrap();
        let hidden = |model: &Decoder| {
            let rows = [&tokens()[..16], &tokens()[1..17]];
            model
                .hidden_states(&rows, &TokenLayout::default(), None)
                .unwrap()
        };
        let exact = hidden(&model);
        let used = model.set_compute(Compute::Int8);
        let distance = mean_distance(&model.log_probs(&tokens()).unwrap(), &expected);
        assert!(distance < 0.15, "{name}: {distance}");
        assert_eq!(distance > PARITY, used == Compute::Int8, "{name}");

        // Attention may be in bf16, and then rounds the first token too.
        let errors = values((hidden(&model) - exact).abs().mean_dim(2).mean_dim(0));
        let later = errors[1..].iter().sum::<f32>() / 15.0;
        assert!(errors[0] <= 0.3 * later, "{name}: {errors:?}");
    }
}

#[test]
fn int8_gives_pytorchs_losses_and_gradients_to_its_rounding() {
    for case in cases("runs.jsonl") {
        let scratch = Scratch::new();
        let kind = text(&case["name"]);
        let mut job = reference_job(&scratch, kind, "out");
        job.config.training.compute = Compute::Int8;
        job.run(&device(), &()).unwrap();
        assert_close(
            &metric(&job.out, "train_loss"),
            &list(&case["losses"]),
            0.05,
            kind,
        );
        // Later gradients are of other weights.
        let norm = list::<f32>(&case["norms"])[0];
        assert_close(
            &metric(&job.out, "grad_norm")[..1],
            &[norm],
            0.05 * norm,
            kind,
        );
    }
}

#[test]
fn runs_in_the_cheaper_types_learn_and_resume_bit_for_bit_on_other_threads() {
    for flags in [
        "--compute bf16",
        "--compute bf16 --full --recompute",
        "--dtype q4 --compute int8",
        "--compute int8 --full --recompute",
    ] {
        let scratch = workshop();
        let line = format!("{RUN} {flags}");
        interrupt(&scratch, &format!("{line} --threads 3"));
        assert_resumes_exactly(&scratch, &line);
        let losses = metric(&scratch.path("out"), "train_loss");
        assert!(losses[23] < 0.8 * losses[0], "{flags}: {losses:?}");
    }
}

#[test]
fn a_run_keeps_its_type() {
    let scratch = workshop();
    scratch.write("half.toml", "[training]\ncompute = \"bf16\"\n");
    interrupt(&scratch, &format!("{RUN} --config half.toml"));
    let resume = format!("{RUN} --out out --resume");
    scratch
        .run(&format!("{resume} --compute int8"))
        .refused(&[r#"compute: "bf16" then, "int8" now"#]);
    assert_says(&scratch.run(&resume).ok().stderr, &["compute dtype bf16"]);
    scratch
        .run(&format!("{RUN} --compute bf16 --out unbroken"))
        .ok();
    let [resumed, unbroken] = ["out", "unbroken"].map(|name| folder_tensors(&scratch.path(name)));
    assert_same_tensors(&resumed, &unbroken, 0.0);
}

#[test]
fn a_run_on_q8_that_names_no_type_goes_on_in_f32() {
    let scratch = workshop();
    let line = format!("{RUN} --dtype q8");
    interrupt(&scratch, &format!("{line} --compute f32"));
    let path = scratch.path("out/run.json");
    let mut manifest = read_json(&path);
    manifest["identity"]
        .as_object_mut()
        .unwrap()
        .remove("compute")
        .unwrap();
    fs::write(path, manifest.to_string()).unwrap();

    let resume = format!("{line} --out out --resume");
    scratch
        .run(&format!("{resume} --compute bf16"))
        .refused(&[r#""f32" then, "bf16" now"#]);
    scratch.run(&resume).ok();
    scratch
        .run(&format!("{line} --compute f32 --out unbroken"))
        .ok();
    let [resumed, unbroken] = ["out", "unbroken"].map(|name| folder_tensors(&scratch.path(name)));
    assert_same_tensors(&resumed, &unbroken, 0.0);
}
