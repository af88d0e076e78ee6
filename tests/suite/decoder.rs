//! What goes into a decoder and what comes out: tensors, hidden states, log-probabilities and
//! refusals.

use burn::tensor::activation::log_softmax;
use burn::tensor::{Bool, Device, Int, Tensor, TensorData};
use proptest::prelude::*;
use rotary_lm::{
    AttentionMask, DecoderCache, GenerateConfig, Positions, Sampler, TokenLayout, WeightType,
};

use crate::conformance::check_gradients_of;
use crate::support::*;

fn id_tensor(ids: &[u32], device: &Device) -> Tensor<2, Int> {
    let ids = Vec::from_iter(ids.iter().map(|&id| id as i32));
    let shape = [1, ids.len()];
    Tensor::from_data(TensorData::new(ids, shape), device)
}

pub fn hidden_states(device: &Device) {
    let tokens = tokens();
    let layout = TokenLayout::default();
    for (name, (_, expected)) in read_tensors(fixture("hidden_states.safetensors")) {
        let model = checkpoint(&name).load(WeightType::Auto, device).unwrap();
        let ids = id_tensor(&tokens[..9], device);
        let all = model.all_hidden_states(ids.clone(), &layout, None).unwrap();
        assert_close(
            &values(Tensor::cat(all.clone(), 0)),
            &expected,
            PARITY,
            &name,
        );

        let embeddings = model.embed(ids.clone()).unwrap();
        let last = values(
            model
                .hidden_states(embeddings.clone(), &layout, None)
                .unwrap(),
        );
        assert_close(
            &last,
            &expected[expected.len() - last.len()..],
            PARITY,
            &name,
        );

        // A block taken out of its model keeps its RoPE.
        let second = values(
            model.blocks()[0]
                .forward(embeddings, &layout, None)
                .unwrap(),
        );
        assert_close(
            &second,
            &expected[last.len()..][..last.len()],
            PARITY,
            &name,
        );

        let logits = model.last_logits(ids, &layout, None).unwrap();
        let found = values(log_softmax(logits, 1))[tokens[9] as usize];
        assert_close(&[found], &expected_log_probs(&name)[8..9], PARITY, &name);
    }
}

pub fn token_log_probs(device: &Device) {
    let tokens = tokens();
    let layout = TokenLayout::default();
    for name in ["gemma3", "granite"] {
        let model = checkpoint(name).load_trainable(device).unwrap();
        let mut expected = expected_log_probs(name);
        let targets = id_tensor(&tokens[1..], device).slice_fill([0..1, 2..5], -100);
        expected[2..5].fill(0.0);
        let found = model.token_log_probs(id_tensor(&tokens[..39], device), targets, &layout);
        assert_close(&values(found.unwrap()), &expected, PARITY, name);

        let weights = folder_tensors(&fixture("models").join(name));
        check_gradients_of(model, name, &weights, |model, inputs, targets| {
            -model
                .token_log_probs(inputs, targets, &layout)
                .unwrap()
                .sum()
        });
    }
}

#[test]
fn embeddings_get_a_gradient_through_a_frozen_model() {
    let device = device().autodiff();
    let model = checkpoint("qwen3").load(WeightType::Auto, &device).unwrap();
    let tokens = tokens();
    let rows = [&tokens[..13], &tokens[13..26]];
    let targets = rows.map(|row| Vec::from_iter((1..13).map(|i| (i > 3).then_some(row[i]))));
    let inputs = rows.map(|row| &row[..12]);
    let embeddings = model.embed(&inputs).unwrap().require_grad();
    let log_probs = model.token_log_probs(embeddings.clone(), &targets, &TokenLayout::default());
    let grad = values(
        embeddings
            .grad(&(-log_probs.unwrap().sum()).backward())
            .unwrap(),
    );

    // The head is not tied, so the embedding's gradient is these rows, added up by token.
    let mut found = vec![0.0; 67 * 20];
    for (&id, row) in inputs.concat().iter().zip(grad.chunks(20)) {
        for (sum, value) in found[id as usize * 20..].iter_mut().zip(row) {
            *sum += value;
        }
    }
    let expected =
        &read_tensors(fixture("gradients/qwen3.safetensors"))["model.embed_tokens.weight"];
    assert_close(&found, &expected.1, 5e-4, "the gradient");
}

#[test]
fn what_does_not_fit_is_an_error_and_leaves_the_cache_usable() {
    let device = device();
    let load = |name| checkpoint(name).load(WeightType::Auto, &device).unwrap();
    let model = load("llama");
    let tokens = tokens();
    let plain = TokenLayout::default;
    let mut cache = DecoderCache::default();
    model
        .logits(&[&tokens[..5]], &plain(), Some(&mut cache))
        .unwrap();

    let next = [&tokens[5..7]];
    let blocked = Tensor::<4, Bool>::full([1, 4, 2, 7], false, &device);
    for (layout, words) in [
        (
            plain().with_mask(AttentionMask::left_padded(&[0, 0])),
            "mask has 2 rows",
        ),
        (
            plain().with_positions(Positions::per_token(vec![vec![5]])),
            "one position",
        ),
        (
            plain().with_positions(Positions::per_token(vec![])),
            "0 rows",
        ),
        (
            plain().with_positions(Positions::offset(5).with_lengths(vec![9, 9])),
            "2 rows",
        ),
        (
            plain().with_positions(usize::MAX),
            "a position must be below",
        ),
        (
            plain().with_bias(Tensor::zeros([1, 1, 2, 2], &device)),
            "[1, 6, 2, 7]",
        ),
        (plain().with_blocked(blocked), "`blocked` is [1, 4, 2, 7]"),
    ] {
        assert_refused(model.logits(&next, &layout, Some(&mut cache)), &[words]);
    }
    assert_refused(
        model.logits(&[[1], [2]], &plain(), Some(&mut cache)),
        &["1 rows", "has 2"],
    );
    assert_refused(model.logits(&[[67]], &plain(), Some(&mut cache)), &["67"]);
    let negative = Tensor::<2, Int>::from_ints([[-1]], &device);
    assert_refused(model.logits(negative, &plain(), Some(&mut cache)), &["-1"]);
    let narrow = Tensor::<3>::zeros([1, 2, 5], &device);
    assert_refused(
        model.logits(narrow, &plain(), Some(&mut cache)),
        &["width of 5"],
    );
    assert_refused(
        load("qwen3").logits(&next, &plain(), Some(&mut cache)),
        &["another model"],
    );
    assert_refused(
        load("smollm3").logits(&next, &plain(), Some(&mut cache)),
        &["2 layers"],
    );
    cache.reserve(usize::MAX);
    assert_refused(
        model.logits(&[&tokens[5..]], &plain(), Some(&mut cache)),
        &["reserve"],
    );
    cache.reserve(0);

    assert_eq!(cache.len(), 5);
    let logits = model
        .last_logits(&[&tokens[5..39]], &plain(), Some(&mut cache))
        .unwrap();
    let found = values(log_softmax(logits, 1))[tokens[39] as usize];
    assert_close(
        &[found],
        &expected_log_probs("llama")[38..],
        PARITY,
        "after the errors",
    );

    assert_refused(
        model.token_log_probs(&next, &[[Some(1)]], &plain()),
        &["shape"],
    );
    assert_refused(
        model.token_log_probs(&next, &[[None, Some(99)]], &plain()),
        &["99"],
    );
    assert_refused(model.weight("q_proj"), &["q_proj", "weight_names"]);
}

#[test]
fn weights_are_read_by_transformers_names() {
    for name in ["llama-bias", "phi3", "gemma3", "olmo2", "granite"] {
        let model = checkpoint(name).load(WeightType::Auto, &device()).unwrap();
        assert_same_tensors(
            &weights(&model),
            &folder_tensors(&fixture("models").join(name)),
            0.0,
        );
    }
}

#[test]
fn the_sampler_alone_gives_what_generation_does() {
    let scratch = Scratch::new();
    let model = load(&rotary_lm::LoadOptions::new(scratch.model("chat")));
    let config = GenerateConfig::new()
        .with_temperature(1.5)
        .with_top_p(0.9)
        .with_repeat_penalty(1.3)
        .with_seed(5)
        .with_max_tokens(10)
        .with_ignore_eos(true);
    let mut next = model.prompt("say yes", None).unwrap();
    let answers = model
        .generate(&[next.clone()], &config, &mut |_, _| {}, &())
        .unwrap();

    let mut sampler = Sampler::new(&config, &next).unwrap();
    let mut cache = DecoderCache::default();
    for &expected in &answers[0].tokens {
        let logits =
            model
                .decoder()
                .last_logits(&[next], &TokenLayout::default(), Some(&mut cache));
        assert_eq!(
            sampler.sample_tensor(logits.unwrap()).unwrap().token,
            expected
        );
        next = vec![expected];
    }
    assert_refused(sampler.sample(&[]), &["no logits"]);
    assert_refused(sampler.sample(&[0.0; 3]), &["only 3 logits"]);
    assert_refused(
        sampler.sample_tensor(noise([2, 290], 0, &device())),
        &["one position"],
    );
    assert_refused(Sampler::new(&config.with_top_p(0.0), &[]), &["top-p"]);
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn no_layout_of_any_size_panics(
        batch in 1..3_usize,
        positions in proptest::option::of(prop::collection::vec(prop::collection::vec(0..50_usize, 1..4), 0..3)),
        starts in prop::collection::vec(prop::collection::vec(0..6_usize, 0..3), 0..3),
        bias in proptest::option::of([1..3_usize, 1..3_usize, 1..3_usize, 2..4_usize]),
    ) {
        let model = checkpoint("gemma3").load(WeightType::Auto, &device()).unwrap();
        let mut layout = TokenLayout::default().with_mask(AttentionMask::segments(starts));
        if let Some(rows) = positions {
            layout = layout.with_positions(Positions::per_token(rows));
        }
        if let Some(shape) = bias {
            layout = layout.with_bias(noise(shape, 0, &device()));
        }
        let mut cache = DecoderCache::default();
        model.logits(&vec![[1]; batch], &TokenLayout::default(), Some(&mut cache)).unwrap();
        match model.logits(&vec![[2, 3]; batch], &layout, Some(&mut cache)) {
            Ok(logits) => prop_assert!(cache.len() == 3 && values(logits).iter().all(|value| value.is_finite())),
            Err(_) => prop_assert_eq!(cache.len(), 1),
        }
    }
}
