//! An adapter runs on the weights that it was trained on, once, and held as they were.

use rotary_lm::{FloatType, LoadOptions, Pretrained, Source};

use crate::resume::workshop;
use crate::support::*;

const FINETUNE: &str =
    "finetune --data chats.jsonl --valid-fraction 0 --lora-targets q_proj,v_proj";

fn with_adapter(scratch: &Scratch, model: &str, adapter: &str) -> rotary_lm::Result<Pretrained> {
    let options = LoadOptions::new(scratch.path(model)).with_adapter(scratch.path(adapter));
    Pretrained::load(&options, &device(), &())
}

/// Adds `change` to the last 100 weights of one matrix, which no sample holds.
fn edit_100_weights(scratch: &Scratch, model: &str, change: f32) {
    edit_tensors(&scratch.path(model).join("model.safetensors"), |tensors| {
        let (_, values) = tensors
            .get_mut("model.layers.0.mlp.up_proj.weight")
            .unwrap();
        for value in values.iter_mut().rev().take(100) {
            *value += change;
        }
    });
}

#[test]
fn an_adapter_is_refused_on_its_own_merge_in_every_type() {
    let scratch = workshop();
    scratch
        .run(&format!("{FINETUNE} -m chat --steps 1 --out ours"))
        .ok();
    copy_folder(&fixture("adapters/chat-lora"), &scratch.path("peft"));
    for adapter in ["ours", "peft"] {
        for (verb, name) in [
            ("merge", "f32"),
            ("merge --save-dtype bf16", "bf16"),
            ("export --type q4_0", "q4.gguf"),
        ] {
            let merged = format!("{adapter}-{name}");
            scratch
                .run(&format!(
                    "{verb} -m chat --adapter {adapter} --out {merged}"
                ))
                .ok();
            assert_refused(with_adapter(&scratch, &merged, adapter), &["any_base"]);
        }
    }
    let again = "export -m peft-f32 --adapter peft --out twice.gguf";
    scratch.run(again).refused(&["merged", "--any-base"]);
    scratch.run(&format!("{again} --any-base")).ok();

    // Another program's merge has no history, but its weights differ.
    std::fs::remove_file(scratch.path("ours-f32/rotary_history.json")).unwrap();
    assert_refused(
        with_adapter(&scratch, "ours-f32", "ours"),
        &["another base"],
    );

    let mut decoder = load(&LoadOptions::new(scratch.path("chat"))).into_decoder();
    let source = Source::new(scratch.path("peft"));
    decoder.load_lora(&source, &()).unwrap();
    decoder.merge_lora().unwrap();
    assert_refused(decoder.load_lora(&source, &()), &["merged"]);
}

#[test]
fn an_adapter_fits_its_base_in_every_type() {
    let scratch = workshop();
    let model = load(&LoadOptions::new(scratch.path("chat")));
    // Random weights, which neither 16-bit type holds exactly.
    let decoder = model.decoder().config().init(1, &device()).unwrap();
    let model = model.with_decoder(decoder).unwrap();
    let floats = [FloatType::F32, FloatType::Bf16, FloatType::F16];
    let mut copies = Vec::new();
    for float in floats {
        model
            .save(scratch.path(&float.to_string()), Some(float))
            .unwrap();
        copies.push(float.to_string());
    }
    for (verb, name) in [
        ("merge -m bf16 --save-dtype f32", "widened"),
        ("export -m f32 --type f16", "f16.gguf"),
        ("export -m f32 --type q8_0", "q8.gguf"),
    ] {
        scratch.run(&format!("{verb} --out {name}")).ok();
        copies.push(name.to_owned());
    }
    for base in floats {
        let adapter = format!("on-{base}");
        scratch
            .run(&format!("{FINETUNE} -m {base} --steps 1 --out {adapter}"))
            .ok();
        for copy in &copies {
            let loaded = with_adapter(&scratch, copy, &adapter);
            loaded.unwrap_or_else(|error| panic!("{adapter} on {copy}: {error}"));
        }
    }
}

#[test]
fn a_base_with_a_few_weights_changed_takes_neither_the_adapter_nor_a_resume() {
    let scratch = workshop();
    let line = format!("{FINETUNE} -m chat --schedule constant --out out --resume --steps");
    scratch.run(&format!("{line} 1")).ok();
    // This only widens the file to f32.
    edit_100_weights(&scratch, "chat", 0.0);
    scratch.run(&format!("{line} 2")).ok();
    with_adapter(&scratch, "chat", "out").unwrap();

    edit_100_weights(&scratch, "chat", 1e-3);
    scratch
        .run(&format!("{line} 3"))
        .refused(&["model weights"]);
    assert_refused(with_adapter(&scratch, "chat", "out"), &["another base"]);
}

#[cfg(any(feature = "flex", feature = "ndarray"))]
#[test]
fn an_adapter_runs_and_merges_on_the_type_that_it_was_trained_on() {
    let scratch = workshop();
    scratch
        .run(&format!(
            "{FINETUNE} -m chat --steps 3 --lr 0.01 --dtype q4 --out out"
        ))
        .ok();
    let scores = |flags: &str| {
        let line =
            format!("perplexity {flags} --data chats.jsonl --compute f32 --per-token --json");
        list::<f32>(&scratch.run(&line).json()["logprobs"])
    };
    let as_trained = scores("--adapter out --dtype q4");
    assert_eq!(scores("--adapter out"), as_trained);
    assert_ne!(scores("--adapter out --dtype f32"), as_trained);
    scratch.run("merge --adapter out --out merged").ok();
    assert_close(&scores("-m merged"), &as_trained, PARITY, "merged");
    scratch
        .run("export --adapter out --out a.gguf --type f16")
        .ok();
    assert_close(&scores("-m a.gguf"), &as_trained, 0.02, "exported");

    let adapters = [Source::new(scratch.path("out"))];
    let all = Pretrained::load_with_adapters(&LoadOptions::default(), &adapters, &device(), &());
    let q4 = LoadOptions::default().with_adapter(scratch.path("out"));
    let q4 = load(&q4.with_weight_type(rotary_lm::WeightType::Q4));
    assert_same_tensors(
        &weights(all.unwrap().1[0].decoder()),
        &weights(q4.decoder()),
        0.0,
    );

    scratch
        .run("merge --adapter out --dtype bf16 --out half")
        .ok();
    assert_eq!(
        read_json(scratch.path("half/config.json"))["dtype"],
        "bfloat16"
    );
    scratch
        .run("merge --adapter out --dtype q8 --out other")
        .refused(&["rounded to q8"]);
}
