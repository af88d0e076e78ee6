//! Self-extend in a whole model: its flags, generation, training, and what records it.

use rotary_lm::{
    Compute, DecoderCache, GenerateConfig, LoadOptions, Pretrained, RopeOverride, TokenLayout,
};
use serde_json::json;

use crate::conformance::picked;
use crate::support::*;

const FLAG: &str = "--rope-scaling self-extend";

/// A copy of a fixture model that was "trained" to 16 tokens.
fn short_model(scratch: &Scratch, name: &str) -> LoadOptions {
    LoadOptions::new(scratch.model_with(name, &json!({"max_position_embeddings": 16})))
}

fn extended(options: &LoadOptions) -> Pretrained {
    let rope = RopeOverride::default().with_self_extend(None);
    load(&options.clone().with_rope(rope))
}

#[test]
fn every_family_is_unchanged_inside_its_length_and_decodes_as_it_scores() {
    let tokens = tokens();
    for name in ["llama", "qwen3", "phi3", "gemma3", "smollm3", "olmo2"] {
        let scratch = Scratch::new();
        let options = short_model(&scratch, name);
        let plain = load(&options).decoder().log_probs(&tokens).unwrap();
        let mut model = extended(&options).into_decoder();
        let whole = model.log_probs(&tokens).unwrap();
        assert_eq!(whole[..16], plain[..16], "{name}");

        for (compute, tolerance) in [(Compute::F32, PARITY), (Compute::Bf16, 0.2)] {
            model.set_compute(compute);
            let mut cache = DecoderCache::default();
            let mut decoded = Vec::new();
            for at in 0..39 {
                let row = [&tokens[at..=at]];
                let logits = model.logits(&row, &TokenLayout::default(), Some(&mut cache));
                decoded.extend(picked(logits.unwrap(), &tokens[at + 1..]));
            }
            assert_close(&decoded, &whole, tolerance, format!("{name}, {compute}"));
        }
    }
}

#[test]
fn a_model_keeps_its_own_frequencies() {
    let scratch = Scratch::new();
    let scaling = json!({"rope_type": "linear", "factor": 2.0});
    let changes = json!({"max_position_embeddings": 16, "rope_scaling": scaling});
    let options = LoadOptions::new(scratch.model_with("llama", &changes));
    let [own, extended] = [load(&options), extended(&options)]
        .map(|model| model.decoder().log_probs(&tokens()).unwrap());
    assert_eq!(own[..16], extended[..16]);
    assert_ne!(own[16..], extended[16..]);
}

#[test]
fn a_batch_answers_each_prompt_as_it_would_alone() {
    let scratch = Scratch::new();
    let model = extended(&short_model(&scratch, "chat"));
    let prompts = [40, 5, 22].map(|len| tokens()[40 - len..].to_vec());
    let notes = Notes::default();
    let generate = |prompts: &[Vec<u32>], config: &GenerateConfig| {
        let answers = model.generate(prompts, config, &mut |_, _| {}, &notes);
        answers.unwrap()
    };
    let long = GenerateConfig::new()
        .with_max_tokens(20)
        .with_ignore_eos(true);
    // The first row stops early, and leaves the cache.
    let first = generate(&prompts[..1], &long).remove(0);
    let stop = model.tokenizer().decode(&first.tokens[..4]).unwrap();
    for config in [long.clone(), long.with_stop(vec![stop])] {
        for (prompt, answer) in prompts.iter().zip(generate(&prompts, &config)) {
            let all = [&prompt[..], &answer.tokens].concat();
            let scored = model.decoder().log_probs(&all).unwrap();
            let expected = &scored[prompt.len() - 1..];
            assert_close(&answer.logprobs, expected, PARITY, prompt.len());
        }
    }
    assert_eq!(notes.take(), "");
}

#[test]
fn a_fine_tune_records_it_and_an_export_names_the_way_out() {
    let scratch = Scratch::new();
    // The base has frequencies of its own, which the export must keep.
    let scaling = json!({"rope_type": "linear", "factor": 2.0});
    let changes = json!({"max_position_embeddings": 16, "rope_scaling": scaling});
    scratch.model_with("chat", &changes);
    scratch.write(
        "rope.toml",
        "version = 1\n[rope]\nscaling = 'self-extend'\nwindow = 5",
    );
    scratch.write("data/train.txt", prose(90));
    scratch.write(
        "data/valid.txt",
        "the sea says no to salt, and then the user says yes",
    );
    let run = "finetune -m chat --data data --steps 2 --lr 0.01 --json --config rope.toml";
    for (out, model) in [
        ("--out lora", "--adapter lora"),
        ("--out full --full --recompute", "-m full"),
    ] {
        let trained = scratch.run(&format!("{run} {out}"));
        assert_says(&trained.stderr, &["transformers and GGUF cannot express"]);
        let expected = trained.json()["valid_loss"].as_f64().unwrap();
        let loss = |flags: &str| {
            let line = format!("perplexity {model} --data data --seq-len 32 --json {flags}");
            scratch.run(&line).json()["loss"].as_f64().unwrap()
        };
        assert!((loss("") - expected).abs() < 1e-4);
        assert!((loss("--no-self-extend") - expected).abs() > 1e-3);
        let summary = scratch.run(&format!("inspect {model} --json")).json();
        assert!(summary["self_extend"]["window"] == 5 && summary["max_length"] == 16);
        let other_window = scratch.run(&format!("{run} {out} --rope-window 6 --resume"));
        other_window.refused(&["window of 5", "window of 6"]);

        let merge = format!("merge {model} --out merged");
        let refusal = scratch.run(&merge);
        let again = "--rope-scaling self-extend --rope-window 5";
        refusal.refused(&["transformers and GGUF", "--no-self-extend", again]);
        assert!(!scratch.path("merged").exists());
        scratch.run(&format!("{merge} --no-self-extend")).ok();
        let config = read_json(scratch.path("merged/config.json")).to_string();
        assert!(!config.contains("self_extend"));
        let line = format!("perplexity -m merged --data data --json {again}");
        let again = scratch.run(&line).json()["loss"].as_f64().unwrap();
        assert!((again - expected).abs() < 1e-4);
        std::fs::remove_dir_all(scratch.path("merged")).unwrap();
    }
}

#[test]
fn flags_that_do_not_fit_are_refused() {
    let scratch = Scratch::new();
    short_model(&scratch, "chat");
    for (flags, words) in [
        (
            format!("{FLAG} --rope-scale 4"),
            ["no factor", "--rope-scale"],
        ),
        (
            format!("{FLAG} --rope-window 0"),
            ["from 1 to 14", "--rope-window"],
        ),
        (
            format!("{FLAG} --rope-window 15"),
            ["16 tokens", "--rope-window"],
        ),
        (
            format!("{FLAG} --no-self-extend"),
            ["contradicts", "--no-self-extend"],
        ),
        ("--rope-window 4".into(), ["self-extend", "--rope-window"]),
    ] {
        let line = format!("inspect -m chat {flags}");
        scratch.run(&line).refused(&words);
    }
}
