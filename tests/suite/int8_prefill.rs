//! When attention is in int8, and that a model then stays near its results in floats.

use rotary_lm::{
    CacheDtype, Compute, Decoder, DecoderConfig, LoadOptions, MultiHeadAttentionConfig, Pretrained,
    SelfExtend, Tokenizer, WeightType, instruction_set,
};

use crate::support::*;

/// The queries that see too few keys for int8.
const SHORT: usize = 1024;

fn has_int8() -> bool {
    Compute::Int8.used_on(&device()) == Compute::Int8 && instruction_set() != "amx"
}

fn load(scratch: &Scratch, weight_type: WeightType) -> Decoder {
    let attention = MultiHeadAttentionConfig::new(64, 2).with_key_heads(Some(1));
    let config = DecoderConfig::new(257, 1, 64, attention).with_init_std(0.1);
    let model = Pretrained::new(
        config.init(7, &device()).unwrap(),
        Tokenizer::bytes().unwrap(),
    );
    model.unwrap().save(scratch.path("model"), None).unwrap();
    let options = LoadOptions::new(scratch.path("model")).with_weight_type(weight_type);
    Pretrained::load(&options, &device(), &())
        .unwrap()
        .decoder()
        .clone()
}

/// The log-probabilities of a long text by default, and then with attention in f32.
fn by_default_and_in_f32(mut model: Decoder) -> [Vec<f32>; 2] {
    let tokens = Vec::from_iter((0..SHORT as u32 + 100).map(|i| i * i % 257));
    [CacheDtype::Auto, CacheDtype::F32].map(|cache_dtype| {
        model.set_cache_dtype(cache_dtype);
        model.log_probs(&tokens).unwrap()
    })
}

#[test]
fn a_quantized_model_attends_to_many_keys_in_int8_also_under_self_extend() {
    let plain = load(&Scratch::new(), WeightType::Q8);
    // The first rule has many far keys, and the second many near ones.
    let rules = [
        SelfExtend::new(64, 16, 40),
        SelfExtend::new(SHORT + 40, SHORT + 8, SHORT + 40),
    ];
    for rule in [None, Some(rules[0]), Some(rules[1])] {
        let model = plain.clone().with_self_extend(rule).unwrap();
        let [found, exact] = by_default_and_in_f32(model);
        assert_eq!(found[..SHORT], exact[..SHORT]);
        assert_eq!(found != exact, has_int8());
        assert_close(&found, &exact, 0.06, "int8 attention");
    }
}

#[test]
fn float_weights_attend_in_int8_only_if_they_compute_in_it() {
    let scratch = Scratch::new();
    let mut model = load(&scratch, WeightType::Auto);
    let [found, exact] = by_default_and_in_f32(model.clone());
    assert_eq!(found, exact);

    model.set_compute(Compute::Int8);
    let [found, exact] = by_default_and_in_f32(model);
    assert!(found[SHORT..] != exact[SHORT..] || !has_int8());
    assert_close(&found, &exact, 0.15, "int8 attention");
}
