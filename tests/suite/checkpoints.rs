//! Model and adapter folders as people have them, whole or broken.

use std::fs;

use rotary_lm::{Checkpoint, Compute, FloatType, LoadOptions, Pretrained, Source, WeightType};
use serde_json::json;

use crate::support::*;

fn scores(folder: &std::path::Path) -> Vec<f32> {
    decoder(folder, &device())
        .unwrap()
        .log_probs(&tokens())
        .unwrap()
}

#[test]
fn settings_that_cannot_be_honoured_are_refused_by_name() {
    for (changes, words) in [
        (
            json!({"rope_scaling": {"type": "banana"}}),
            ["config.json", "banana"],
        ),
        (
            json!({"rope_parameters": {"full_attention": {"rope_theta": 5}}}),
            ["rope_parameters", "full_attention"],
        ),
        (
            json!({"rope_scaling": {"type": "yarn", "factor": -1}}),
            ["factor", "-1"],
        ),
        (json!({"model_type": "gemma"}), ["gemma", "qwen3"]),
        (json!({"hidden_act": "gelu"}), ["hidden_act", "gelu"]),
        (
            json!({"quantization_config": {"bits": 4}}),
            ["quantization_config", "`weight_type` q8"],
        ),
        (
            json!({"attn_logit_softcapping": 30}),
            ["attn_logit_softcapping", "30"],
        ),
        (json!({"hidden_size": "wide"}), ["hidden_size", "wide"]),
        (
            json!({"num_hidden_layers": 1e12}),
            ["layers", "1000000000000"],
        ),
        (
            json!({"vocab_size": 1e14}),
            ["vocabulary", "100000000000000"],
        ),
        (json!({"num_attention_heads": 0}), ["heads", "not 0"]),
        (json!({"num_key_value_heads": 0}), ["heads", "0 key heads"]),
        (
            json!({"tie_word_embeddings": false}),
            ["lm_head.weight", "missing"],
        ),
    ] {
        assert_refused(
            decoder(&Scratch::new().model_with("llama", &changes), &device()),
            &words,
        );
    }
}

#[test]
fn settings_of_gemma_and_granite_that_cannot_be_honoured_are_refused_by_name() {
    let scaled_window = json!({"sliding_attention": {"rope_type": "linear", "factor": 2}});
    for (name, key, value) in [
        ("gemma3", "final_logit_softcapping", json!(30)),
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("gemma3", "hidden_activation", json!("gelu")),
        ("gemma3", "sliding_window_pattern", json!(0)),
        ("gemma3", "query_pre_attn_scalar", json!(0)),
        ("gemma3", "rope_parameters", json!({"rope_theta": 5})),
        ("gemma3", "rope_parameters", scaled_window),
        ("granite", "logits_scaling", json!(0)),
    ] {
        let scratch = Scratch::new();
        let folder = scratch.model_with(name, &json!({key: value}));
        assert_refused(decoder(&folder, &device()), &["config.json", key]);
    }
}

#[test]
fn missing_and_misshapen_tensors_are_reported_together() {
    let scratch = Scratch::new();
    let folder = scratch.model("llama");
    edit_tensors(&folder.join("model.safetensors"), |tensors| {
        tensors.remove("model.norm.weight");
        tensors
            .get_mut("model.layers.1.mlp.up_proj.weight")
            .unwrap()
            .0
            .reverse();
    });
    let words = [
        "model.norm.weight is missing",
        "layers.1.mlp.up_proj.weight is [24, 28], expected [28, 24]",
    ];
    assert_refused(decoder(&folder, &device()), &words);
}

#[test]
fn ordinary_variations_load_the_same_model() {
    let scratch = Scratch::new();
    let expected = scores(&fixture("models/llama"));
    let folder = scratch.model("llama");
    assert_eq!(scores(&folder.join("model.safetensors")), expected);
    edit_tensors(&folder.join("model.safetensors"), |tensors| {
        tensors.insert(
            "lm_head.weight".into(),
            tensors["model.embed_tokens.weight"].clone(),
        );
    });
    let config = fs::read_to_string(folder.join("config.json"))
        .unwrap()
        .replace("hidden_size", "Hidden_Size");
    let utf16 = format!("\u{FEFF}{}", config.replace('\n', "\r\n"));
    fs::write(
        folder.join("config.json"),
        Vec::from_iter(utf16.encode_utf16().flat_map(u16::to_le_bytes)),
    )
    .unwrap();
    assert_eq!(scores(&folder), expected);
}

#[test]
fn broken_folders_name_their_cause() {
    let whole = fs::read(fixture("models/llama/model.safetensors")).unwrap();
    let climbing = json!({"weight_map": {"a": "../secret.safetensors"}}).to_string();
    let cases: [(&str, &[u8], &str); 7] = [
        ("model.safetensors", &whole[..whole.len() - 9], "truncated"),
        ("model.safetensors", b"", "truncated"),
        (
            "model.safetensors",
            b"version https://git-lfs.github.com/spec/v1\n",
            "git lfs pull",
        ),
        ("pytorch_model.bin", b"x", "save_pretrained"),
        ("model.gguf", b"GGUF", "GGUF"),
        (
            "model.safetensors.index.json",
            climbing.as_bytes(),
            "outside the model's folder",
        ),
        ("adapter_config.json", b"{}", "`adapter`"),
    ];
    for (name, content, cause) in cases {
        let scratch = Scratch::new();
        let folder = scratch.model("llama");
        fs::remove_file(folder.join("model.safetensors")).unwrap();
        fs::write(folder.join(name), content).unwrap();
        assert_refused(decoder(&folder, &device()), &[cause]);
    }
}

#[test]
fn damaged_weights_are_an_error_and_not_token_zero() {
    let scratch = Scratch::new();
    let folder = scratch.model("chat");
    edit_tensors(&folder.join("model.safetensors"), |all| {
        all.get_mut("model.norm.weight").unwrap().1[3] = f32::NAN
    });
    scratch
        .run("generate -m chat -p hi")
        .refused(&["not finite"]);
    assert_refused(
        decoder(&folder, &device()).unwrap().log_probs(&tokens()),
        &["not finite"],
    );
}

#[test]
fn each_weight_type_stays_near_the_file() {
    let checkpoint = Checkpoint::open(&Source::new(fixture("models/llama")), &()).unwrap();
    let exact: Vec<f32> = list(&cases("variants.jsonl")[0]["logprobs"][2]);
    let float = WeightType::Float;
    for (held_as, tolerance) in [
        (float(FloatType::F16), 0.02),
        (float(FloatType::Bf16), 0.15),
        (rounded_type(), 0.3),
    ] {
        let mut model = checkpoint.load(held_as, &device()).unwrap();
        // This bounds the weights' rounding. `precision.rs` bounds what integer products add.
        model.set_compute(Compute::F32);
        let found = model.log_probs(&tokens()).unwrap();
        assert_close(&found, &exact, tolerance, held_as);
        assert!(
            found
                .iter()
                .zip(&exact)
                .any(|(a, b)| (a - b).abs() > PARITY),
            "{held_as} changed nothing"
        );
    }
}

#[test]
fn every_family_is_saved_as_it_was_read() {
    for name in [
        "llama",
        "llama-bias",
        "mistral",
        "qwen2",
        "qwen3",
        "smollm3",
        "phi3",
    ] {
        let scratch = Scratch::new();
        let model = load(&LoadOptions::new(scratch.model(name)));
        let out = scratch.path("out");
        model.save(&out, None).unwrap();
        assert_same_tensors(
            &folder_tensors(&out),
            &folder_tensors(&scratch.path(name)),
            0.0,
        );
        assert_eq!(scores(&out), scores(&scratch.path(name)));
        assert_refused(model.save(&out, None), &["already holds files"]);
    }
}

#[test]
fn adapters_that_do_not_fit_are_refused() {
    let scratch = Scratch::new();
    let model = scratch.model("llama");
    let adapter = scratch.path("adapter");
    let open = |model| {
        Pretrained::load(
            &LoadOptions::new(model).with_adapter(&adapter),
            &device(),
            &(),
        )
    };
    for (changes, key) in [
        (json!({"use_dora": true}), "use_dora"),
        (json!({"modules_to_save": ["lm_head"]}), "modules_to_save"),
        (json!({"rank_pattern": {"q_proj": 2}}), "rank_pattern"),
        (json!({"peft_type": "IA3"}), "IA3"),
        (json!({"r": 5}), "expected [5, 24]"),
    ] {
        copy_folder(&fixture("adapters/llama-lora"), &adapter);
        edit_json(&adapter.join("adapter_config.json"), &changes);
        assert_refused(open(model.clone()), &[key]);
    }
    copy_folder(&fixture("adapters/llama-lora"), &adapter);
    assert_refused(open(scratch.model("qwen2")), &["does not fit this model"]);
    edit_tensors(&adapter.join("adapter_model.safetensors"), |tensors| {
        let (name, tensor) = tensors.pop_first().unwrap();
        tensors.insert(name.replace("down_proj", "side_proj"), tensor);
    });
    assert_refused(
        open(model),
        &["side_proj", "down_proj.lora_A.weight is missing"],
    );
}
