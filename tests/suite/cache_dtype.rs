//! The KV cache in f16 and in 8 bits: in scoring, in decoding, in the engine and in memory estimates.

use rotary_lm::{
    CacheDtype, Compute, Decoder, DecoderCache, DecoderConfig, Engine, EngineConfig,
    GenerateConfig, LoadOptions, MultiHeadAttentionConfig, Pretrained, Record, Request,
    RopeOverride, Start, TokenLayout, Tokenizer, TrainJob, WeightType,
};
use serde_json::json;

use crate::conformance::picked;
use crate::support::*;

/// Each type, and how far it may move a log-probability.
const TYPES: [(CacheDtype, f32); 2] = [(CacheDtype::F16, 3e-3), (CacheDtype::Q8, 6e-2)];

fn decoder(window: Option<usize>) -> Decoder {
    let attention = MultiHeadAttentionConfig::new(64, 2)
        .with_key_heads(Some(1))
        .with_window(window);
    let config = DecoderConfig::new(257, 2, 48, attention)
        .with_init_std(0.1)
        .with_max_length(24);
    config.init(7, &device()).unwrap()
}

#[test]
fn scoring_and_decoding_stay_near_f32_under_a_window_and_self_extend() {
    let tokens = Vec::from_iter((0..81).map(|i| i * i % 257));
    let mut extended = decoder(None);
    extended
        .override_rope(&RopeOverride::default().with_self_extend(None))
        .unwrap();
    for mut model in [decoder(None), decoder(Some(9)), extended] {
        let exact = model.log_probs(&tokens).unwrap();
        for (cache_dtype, tolerance) in TYPES {
            assert_eq!(model.set_cache_dtype(cache_dtype), cache_dtype);
            let mut cache = DecoderCache::default();
            let mut decoded = Vec::new();
            for piece in [19, 1, 1, 30, 5, 1, 23] {
                let rest = &tokens[cache.len()..];
                let logits =
                    model.logits(&[&rest[..piece]], &TokenLayout::default(), Some(&mut cache));
                decoded.extend(picked(logits.unwrap(), &rest[1..]));
            }
            for found in [decoded, model.log_probs(&tokens).unwrap()] {
                assert_close(&found, &exact, tolerance, cache_dtype);
                let moved = found
                    .iter()
                    .zip(&exact)
                    .any(|(a, b)| (a - b).abs() > tolerance / 50.0);
                assert!(moved, "nothing was rounded to {cache_dtype}");
            }
        }
    }
}

#[test]
fn a_request_gets_the_same_bits_with_drafts_a_cached_prefix_and_other_requests() {
    let prompt = |kind: u32| {
        Vec::from_iter(
            (0..70)
                .map(|i| i * i % 3)
                .chain((0..20).map(|i| (i * kind + i / 3) % 3)),
        )
    };
    let greedy = GenerateConfig::new()
        .with_max_tokens(12)
        .with_ignore_eos(true);
    let few = |_: &[u32], logits: &mut [f32]| {
        logits[3..].fill(f32::NEG_INFINITY);
        Ok(())
    };
    for (cache_dtype, _) in TYPES {
        let mut decoder = decoder(None);
        decoder.set_cache_dtype(cache_dtype);
        let model = Pretrained::new(decoder, Tokenizer::bytes().unwrap()).unwrap();
        let complete = |config: EngineConfig, kinds: &[u32]| {
            let requests = kinds
                .iter()
                .map(|&kind| Request::new(prompt(kind), greedy.clone()).with_hook(few));
            let mut engine = Engine::new(&model, config).unwrap();
            engine
                .complete(requests.collect(), &mut |_, _| {}, &())
                .unwrap()
        };
        let together = complete(
            EngineConfig::new()
                .with_chunk_tokens(32)
                .with_max_sequences(2),
            &[1, 2, 3],
        );
        assert!(together.iter().any(|own| own.guessed_tokens > 0));
        assert!(together[2].cached_tokens >= 64);
        for (found, kind) in together.iter().zip(1..) {
            let alone = complete(EngineConfig::new().with_speculate(false), &[kind]).remove(0);
            assert_eq!(
                (&found.tokens, &found.logprobs),
                (&alone.tokens, &alone.logprobs)
            );
        }
    }
}

#[test]
fn only_a_rounded_model_generates_with_a_rounded_cache_by_default() {
    let scratch = Scratch::new();
    let model = Pretrained::new(decoder(None), Tokenizer::bytes().unwrap()).unwrap();
    model.save(scratch.path("model"), None).unwrap();
    let in_f32 = LoadOptions::new(scratch.path("model"));
    let in_q8 = in_f32.clone().with_weight_type(WeightType::Q8);
    // Two layers each have one key and one value of 32.
    for (options, bytes_in_a_head) in [
        (in_f32.clone().for_generation(), 128),
        (in_q8.clone(), 128),
        (in_q8.clone().for_generation(), 64),
        (in_q8.for_generation().with_compute(Compute::F32), 128),
        (in_f32.with_cache_dtype(CacheDtype::Q8), 32 + 4),
    ] {
        let summary = json!(options.inspect(&()).unwrap());
        assert_eq!(
            summary["cache_bytes_per_token"],
            4 * bytes_in_a_head,
            "{options:?}"
        );
    }
}

#[test]
fn training_refuses_a_cache_dtype() {
    let scratch = Scratch::new();
    let options = LoadOptions::new(scratch.model("chat")).with_cache_dtype(CacheDtype::Q8);
    let records = vec![Record::pair("a", "b"), Record::pair("c", "d")];
    let job = TrainJob::from_records(Start::Lora(options), records, scratch.path("run"));
    assert_refused(job.run(&device(), &()), &["no KV cache", "cache_dtype"]);
}
