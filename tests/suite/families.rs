//! What the families with layers of their own need beyond `conformance`: packing, gradient checkpointing,
//! the engine, quantized weights, their wrappers, and the refusals.

use std::fs;

use burn::module::Module;
use rotary_lm::{
    AttentionMask, Compute, Decoder, DecoderCache, Engine, EngineConfig, GenerateConfig,
    LoadOptions, LoraConfig, ObjectiveKind, Positions, Pretrained, Record, Request, RopeOverride,
    ScalingKind, Source, Start, TokenLayout, Tokenizer, TrainJob, WeightType,
};
use serde_json::{Value, json};

use crate::conformance::picked;
use crate::lora::trained;
use crate::own_model::leave_for_transformers;
use crate::support::*;

/// Those in which a block has something that LLaMA's lacks.
const HYBRIDS: [&str; 3] = ["lfm2", "qwen3_5", "gemma4"];
const WRAPPED: [&str; 4] = ["gemma3-wrapped", "ministral3", "qwen3_5", "gemma4"];

fn frozen(name: &str) -> Decoder {
    checkpoint(name).load(WeightType::Auto, &device()).unwrap()
}

/// A fixture with enough rows for a tokenizer of bytes.
fn with_bytes(name: &str) -> Pretrained {
    let mut decoder = checkpoint(name).load_trainable(&device()).unwrap();
    decoder.grow_vocabulary(257).unwrap();
    Pretrained::new(decoder, Tokenizer::bytes().unwrap()).unwrap()
}

#[test]
fn no_state_passes_between_packed_sequences() {
    let tokens = tokens();
    for name in HYBRIDS {
        let expected = expected_log_probs(name);
        let row = [
            &tokens[20..21],
            &tokens[..17],
            &tokens[30..37],
            &tokens[..16],
        ]
        .concat();
        let positions = [0..1, 0..17, 0..7, 0..16].into_iter().flatten().collect();
        let layout = TokenLayout::default()
            .with_positions(Positions::per_token(vec![positions]))
            .with_mask(AttentionMask::segments(vec![vec![1, 18, 25]]));
        let with_graph = checkpoint(name)
            .load_trainable(&device().autodiff())
            .unwrap();
        for model in [frozen(name), with_graph] {
            let logits = model.logits(&[&row], &layout, None).unwrap();
            for start in [1, 25] {
                let own = picked(logits.clone().narrow(1, start, 15), &tokens[1..]);
                assert_close(&own, &expected[..15], PARITY, name);
            }
        }
    }
}

#[test]
fn gradient_checkpointing_and_shared_prefixes_change_no_result() {
    let scratch = Scratch::new();
    let pair = |n: usize| Record::pair(format!("Add one to {n}: "), (n + 1).to_string());
    let preference = |n: usize| {
        json!({"prompt": format!("{n}+1="), "chosen": (n + 1).to_string(), "rejected": "no"})
            .to_string()
            + "\n"
    };
    let preferences = scratch.write("pairs.jsonl", String::from_iter((0..8).map(preference)));
    for name in HYBRIDS {
        let base = with_bytes(name);
        let before = base.decoder().log_probs(&tokens()).unwrap();
        for (objective, has_lora) in [(ObjectiveKind::Sft, false), (ObjectiveKind::Dpo, true)] {
            let mut decoder = base.decoder().clone();
            if has_lora {
                decoder
                    .attach_lora(&LoraConfig::default().with_dropout(0.1), 0)
                    .unwrap();
            }
            let [plain, checkpointed] = [false, true].map(|recompute| {
                let start = Start::from(base.clone().with_decoder(decoder.clone()).unwrap());
                let out = scratch.path(&format!("{name} {objective:?} {recompute}"));
                let mut job = match objective {
                    ObjectiveKind::Sft => TrainJob::from_records(start, (0..8).map(pair), out),
                    _ => TrainJob::new(start, &preferences, out),
                };
                let settings = &mut job.config.training;
                settings.objective = objective;
                settings.recompute = recompute;
                settings.steps = Some(2);
                settings.lr = Some(1e-2);
                settings.valid_fraction = Some(0.0);
                job.run(&device(), &())
                    .unwrap()
                    .model
                    .unwrap()
                    .into_decoder()
            });
            assert_same_tensors(&weights(&checkpointed), &weights(&plain), 2e-3);
            let after = plain.log_probs(&tokens()).unwrap();
            assert!(
                after.iter().zip(&before).any(|(a, b)| (a - b).abs() > 0.02),
                "{name}"
            );
        }
    }
}

#[test]
fn a_request_gets_the_same_bits_with_drafts_a_cached_prefix_and_other_requests() {
    let prompt = |kind: u32| {
        let shared = (0..70).map(|i| i * i % 5);
        Vec::from_iter(shared.chain((0..20 + kind).map(|i| (i * kind + i / 3) % 5)))
    };
    let greedy = GenerateConfig::new()
        .with_max_tokens(12)
        .with_ignore_eos(true);
    // With three tokens to choose from, prompt lookup is often right and often wrong.
    let few = |_: &[u32], logits: &mut [f32]| {
        logits[3..].fill(f32::NEG_INFINITY);
        Ok(())
    };
    for name in HYBRIDS {
        let model = with_bytes(name);
        let complete = |engine: &mut Engine, kinds: &[u32]| {
            let request = |&kind| Request::new(prompt(kind), greedy.clone()).with_hook(few);
            engine
                .complete(kinds.iter().map(request).collect(), &mut |_, _| {}, &())
                .unwrap()
        };
        let busy = EngineConfig::new()
            .with_chunk_tokens(32)
            .with_max_sequences(2);
        let mut busy = Engine::new(&model, busy)
            .unwrap()
            .with_draft(&with_bytes("lfm2"))
            .unwrap();
        let together = complete(&mut busy, &[1, 2, 3]);
        assert!(
            together
                .iter()
                .any(|own| own.accepted_tokens < own.guessed_tokens),
            "{name}"
        );
        assert!(together[2].cached_tokens >= 32, "{name}");
        for (found, kind) in together.iter().zip(1..) {
            let mut plain = Engine::new(&model, EngineConfig::new().with_speculate(false)).unwrap();
            let alone = complete(&mut plain, &[kind]).remove(0);
            assert_eq!(found.tokens, alone.tokens, "{name}");
            let tolerance = if backend() == rotary_lm::Backend::Tch {
                PARITY
            } else {
                0.0
            };
            assert_close(&found.logprobs, &alone.logprobs, tolerance, name);
            let scores = model
                .decoder()
                .log_probs(&[prompt(kind), alone.tokens].concat())
                .unwrap();
            assert_close(&scores[scores.len() - 12..], &alone.logprobs, PARITY, name);
        }
    }
}

#[test]
fn memory_estimates_count_recurrent_state_and_no_shared_keys() {
    let scratch = Scratch::new();
    // A layer's state is its convolution's inputs, and in Qwen3.5 a matrix for each value head.
    for (name, state, per_token) in [
        ("lfm2", 2 * (3 * 20), 2 * 8),
        ("qwen3_5", 2 * (2 * (10 + 10 + 18) + 6 * 5 * 3), 2 * 8),
        ("gemma4", 0, 2 * (6 + 6 + 8)),
    ] {
        let options = LoadOptions::new(scratch.model(name)).with_compute(Compute::F32);
        let summary = options.inspect(&()).unwrap();
        assert_eq!(
            [summary.state_bytes, summary.cache_bytes_per_token],
            [4 * state, 8 * per_token]
        );

        let model = with_bytes(name);
        let run = |bytes| {
            let mut engine =
                Engine::new(&model, EngineConfig::new().with_cache_bytes(Some(bytes)))?;
            let config = GenerateConfig::new()
                .with_max_tokens(3)
                .with_ignore_eos(true);
            engine.complete(vec![Request::new(tokens(), config)], &mut |_, _| {}, &())
        };
        let needed = 5 * summary.state_bytes + 43 * summary.cache_bytes_per_token;
        assert_eq!(run(needed).unwrap()[0].tokens.len(), 3);
        assert_refused(
            run(needed - 4 * summary.cache_bytes_per_token),
            &["does not fit"],
        );
    }
}

#[test]
fn rounded_weights_and_int8_stay_near_f32() {
    for name in HYBRIDS.into_iter().chain(["granite4"]) {
        let mut model = checkpoint(name)
            .load(rounded_type(), &device().autodiff())
            .unwrap();
        model.set_compute(Compute::Int8);
        let expected = expected_log_probs(name);
        let found = model.log_probs(&tokens()).unwrap();
        let errors = found.iter().zip(&expected).map(|(a, b)| (a - b).abs());
        assert!(errors.sum::<f32>() / 39.0 < 0.08, "{name}");
        model.attach_lora(&LoraConfig::default(), 0).unwrap();
        let learnt = trained(model).log_probs(&tokens()).unwrap();
        assert!(
            learnt.iter().sum::<f32>() > found.iter().sum::<f32>() + 2.0,
            "{name}"
        );
    }
}

#[test]
fn a_saved_model_keeps_its_wrapper_and_an_adapter_is_named_for_it() {
    for name in WRAPPED.into_iter().chain(["granite4", "lfm2"]) {
        let scratch = Scratch::new();
        let base = scratch.model(name);
        fs::write(base.join("processor_config.json"), "{\"patch_size\": 2}").unwrap();
        let device = device().autodiff();
        let mut decoder = checkpoint(name).load(WeightType::Auto, &device).unwrap();
        decoder.attach_lora(&LoraConfig::default(), 0).unwrap();
        let decoder = trained(decoder);
        let scores = decoder.log_probs(&tokens()).unwrap();
        let [adapter, merged] = ["adapter", "merged"].map(|own| scratch.path(own));
        decoder.save_lora(&adapter).unwrap();
        leave_for_transformers(&format!("{name}-adapter"), &adapter, &scores);

        let longer = RopeOverride::default().with_scaling(ScalingKind::Linear, 2.0);
        let model = load(&LoadOptions::new(&base).with_adapter(&adapter));
        assert_scores(model.decoder(), &scores, name);
        let model = load(
            &LoadOptions::new(&base)
                .with_adapter(&adapter)
                .with_rope(longer),
        );
        let scores = model.decoder().log_probs(&tokens()).unwrap();
        model.save(&merged, None).unwrap();
        assert_scores(load(&LoadOptions::new(&merged)).decoder(), &scores, name);
        leave_for_transformers(&format!("{name}-merged"), &merged, &scores);

        let [before, after] = [&base, &merged].map(|folder| folder_tensors(folder));
        assert!(before.keys().eq(after.keys()), "{name}");
        if WRAPPED.contains(&name) {
            let towers =
                Vec::from_iter(before.keys().filter(|key| !key.contains("language_model")));
            assert!(towers.len() > 5 && towers.iter().all(|&key| before[key] == after[key]));
            let [before, after] =
                [&base, &merged].map(|folder| read_json(folder.join("config.json")));
            assert_eq!(before["vision_config"], after["vision_config"]);
            assert_eq!(
                read_json(merged.join("processor_config.json"))["patch_size"],
                2
            );
        }
    }
}

#[test]
fn an_adapter_that_has_changed_a_tower_is_refused() {
    let scratch = Scratch::new();
    let adapter = scratch.path("adapter");
    copy_folder(&fixture("adapters/ministral3-lora"), &adapter);
    edit_tensors(&adapter.join("adapter_model.safetensors"), |tensors| {
        let mut all = tensors.iter_mut();
        let is_in_tower = |name: &str| name.contains("vision_tower") && name.contains("lora_B");
        all.find(|(name, _)| is_in_tower(name)).unwrap().1.1[0] = 0.5;
    });
    let loaded = frozen("ministral3").load_lora(&Source::new(adapter), &());
    assert_refused(loaded, &["vision_tower", "text model"]);
}

#[test]
fn self_extend_decodes_as_it_scores_and_keeps_the_trained_length_as_it_was() {
    let tokens = tokens();
    for name in HYBRIDS {
        let mut model = frozen(name);
        model
            .override_rope(&RopeOverride::default().with_self_extend(Some(4)))
            .unwrap();
        let whole = model.log_probs(&tokens).unwrap();
        let plain = expected_log_probs(name);
        assert_close(&whole[..16], &plain[..16], PARITY, name);
        assert!(
            whole.iter().zip(&plain).any(|(a, b)| (a - b).abs() > 1e-3),
            "{name}"
        );
        let mut cache = DecoderCache::default();
        let mut decoded = Vec::new();
        for piece in [18, 1, 1, 12, 1, 6] {
            let rest = &tokens[cache.len()..];
            let logits = model.logits(&[&rest[..piece]], &TokenLayout::default(), Some(&mut cache));
            decoded.extend(picked(logits.unwrap(), &rest[1..]));
        }
        assert_close(&decoded, &whole, PARITY, name);
    }
}

#[test]
fn what_gemma4_cannot_do_is_refused() {
    let mut model = frozen("gemma4");
    let yarn = RopeOverride::default().with_scaling(ScalingKind::Yarn, 4.0);
    assert_refused(
        model.override_rope(&yarn),
        &["proportional", "linear or self-extend"],
    );
    let embeddings = model.embed(&[[5, 17]]).unwrap();
    let layout = TokenLayout::default();
    assert_refused(
        model.logits(embeddings.clone(), &layout, None),
        &["token ids"],
    );
    assert_refused(
        model.blocks()[0].forward(embeddings, &layout, None),
        &["inside its decoder"],
    );
    assert_eq!(model.num_params(), model.config().parameters());

    let attention = rotary_lm::MultiHeadAttentionConfig::new(14, 7).init(&device());
    model.set_mixer(2, attention.unwrap()).unwrap();
    assert_refused(model.logits(&[[5]], &layout, None), &["reuses the keys"]);
}

#[test]
fn experts_mamba_and_fp8_are_refused() {
    let in_text = |name: &str, changes: Value| {
        let mut text =
            read_json(fixture("models").join(name).join("config.json"))["text_config"].take();
        text.as_object_mut()
            .unwrap()
            .extend(changes.as_object().unwrap().clone());
        json!({"text_config": text})
    };
    let per_layer = json!({"per_layer_config": {"2": {"num_key_value_heads": 1}}});
    for (name, changes, words) in [
        ("granite4", json!({"num_local_experts": 8}), "experts"),
        (
            "granite4",
            json!({"layer_types": ["mamba", "attention"]}),
            "Mamba",
        ),
        (
            "granite4",
            json!({"layer_types": ["linear_attention", "full_attention"]}),
            "Mamba",
        ),
        ("granite4", json!({"layer_types": null}), "Mamba"),
        ("lfm2", json!({"model_type": "lfm2_moe"}), "experts"),
        ("lfm2", json!({"layer_types": ["conv"]}), "for each layer"),
        ("lfm2", json!({"block_multiple_of": 0}), "block_multiple_of"),
        ("lfm2", json!({"conv_L_cache": 1e9}), "kernel size"),
        (
            "ministral3",
            json!({"quantization_config": {"quant_method": "fp8"}}),
            "BF16 release",
        ),
        ("ministral3", json!({"text_config": null}), "text_config"),
        ("qwen3_5", json!({"model_type": "qwen3_5_moe"}), "experts"),
        (
            "qwen3_5",
            in_text("qwen3_5", json!({"linear_num_key_heads": 4})),
            "do not divide",
        ),
        (
            "gemma4",
            in_text("gemma4", json!({"enable_moe_block": true})),
            "experts",
        ),
        (
            "gemma4",
            in_text("gemma4", json!({"attention_k_eq_v": true})),
            "attention_k_eq_v",
        ),
        (
            "gemma4",
            in_text("gemma4", json!({"num_kv_shared_layers": 3})),
            "shares keys",
        ),
        ("gemma4", in_text("gemma4", per_layer), "per_layer_config"),
    ] {
        let scratch = Scratch::new();
        assert_refused(
            decoder(&scratch.model_with(name, &changes), &device()),
            &["config.json", words],
        );
    }
}
