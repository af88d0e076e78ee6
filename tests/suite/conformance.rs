//! One suite for every backend in the build, against transformers and PEFT. A backend that cannot
//! start fails.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::activation::log_softmax;
use burn::tensor::{Device, Gradients, Tensor, TensorData};
use rotary_lm::{
    AttentionMask, AttentionTensors, Backend, Checkpoint, Decoder, DecoderCache, LoadOptions,
    MultiHeadAttentionConfig, Positions, Pretrained, Source, TokenLayout,
};

use crate::support::*;

macro_rules! on_each_backend {
    ($($feature:literal, $module:ident, $backend:ident $(, $more:ident)*;)*) => {$(
        #[cfg(feature = $feature)]
        mod $module {
            on_each_backend!($backend: full_pass, cached_decode, padded_batch, bidirectional_layer, gradients);
            on_each_backend!($backend: adapters, greedy_answers, training_steps, self_extend, gguf_types);
            on_each_backend!($backend: requests_among_others, dpo_steps, dropout_steps, rollout_steps);
            on_each_backend!($backend: biased_layer, hidden_states, token_log_probs, records, burns_optimizer);
            on_each_backend!($backend: $($more),*);
        }
    )*};
    ($backend:ident: $($check:ident),*) => {$(
        #[test]
        fn $check() {
            super::$check(&super::Backend::$backend.open().unwrap().device);
        }
    )*};
}

on_each_backend! {
    "flex", flex, Flex;
    "ndarray", ndarray, NdArray;
    "wgpu", wgpu, Wgpu, scores_in_16_bits, training_in_16_bits, rounded_weights, loss_scaling, self_extend_in_16_bits;
    "tch", tch, Tch, scores_in_16_bits, training_in_16_bits, rounded_weights, loss_scaling, self_extend_in_16_bits;
    "cuda", cuda, Cuda, scores_in_16_bits, training_in_16_bits, rounded_weights, loss_scaling, self_extend_in_16_bits;
    "rocm", rocm, Rocm, scores_in_16_bits, training_in_16_bits, rounded_weights, loss_scaling, self_extend_in_16_bits;
}

use crate::decoder::{hidden_states, token_log_probs};
#[cfg(any(feature = "cube", feature = "tch"))]
use crate::devices::{
    loss_scaling, rounded_weights, scores_in_16_bits, self_extend_in_16_bits, training_in_16_bits,
};
use crate::engine::requests_among_others;
use crate::generation::greedy_answers;
use crate::gguf_read::gguf_types;
use crate::layers::biased_layer;
use crate::module::{burns_optimizer, records};
use crate::preferences::{dpo_steps, dropout_steps};
use crate::rollouts::rollout_steps;
use crate::self_extend::self_extend;
use crate::training::training_steps;

/// Every family under every spelling of every setting, with its expected log-probabilities for 16,
/// 17 and 40 tokens.
fn variants(device: &Device) -> impl Iterator<Item = (Decoder, Vec<Vec<f32>>, String)> {
    crate::support::variants().into_iter().map(move |case| {
        let scratch = Scratch::new();
        let model = decoder(
            &scratch.model_with(text(&case["model"]), &case["config"]),
            device,
        )
        .unwrap();
        (
            model,
            list(&case["logprobs"]),
            format!("{} {}", case["model"], case["config"]),
        )
    })
}

/// The log-probability that each row of `[1, seq, vocab]` logits gives to its token of `next`.
pub fn picked(logits: Tensor<3>, next: &[u32]) -> Vec<f32> {
    let vocab = logits.dims()[2];
    values(log_softmax(logits, 2))
        .chunks(vocab)
        .zip(next)
        .map(|(row, &id)| row[id as usize])
        .collect()
}

fn full_pass(device: &Device) {
    for (model, expected, name) in variants(device) {
        for expected in expected {
            assert_close(
                &model.log_probs(&tokens()[..=expected.len()]).unwrap(),
                &expected,
                PARITY,
                &name,
            );
        }
    }
}

fn cached_decode(device: &Device) {
    let tokens = tokens();
    for (model, expected, name) in variants(device) {
        let mut cache = DecoderCache::default();
        let mut found = Vec::new();
        for piece in [4, 3, 2, 1, 1, 21, 1, 6] {
            let at = cache.len();
            let layout =
                TokenLayout::default().with_positions(Positions::offset(at).with_lengths(vec![40]));
            let logits = model
                .logits(&[&tokens[at..at + piece]], &layout, Some(&mut cache))
                .unwrap();
            found.extend(picked(logits, &tokens[at + 1..]));
        }
        assert_close(&found, &expected[2], PARITY, name);
    }
}

fn padded_batch(device: &Device) {
    let tokens = tokens();
    for (model, expected, name) in variants(device) {
        let rows = [[&[2; 24], &tokens[..16]].concat(), tokens.clone()];
        let layout = TokenLayout::default()
            .with_positions(Positions::per_token(vec![
                [0; 24].into_iter().chain(0..16).collect(),
                (0..40).collect(),
            ]))
            .with_mask(AttentionMask::left_padded(&[24, 0]));
        let logits = model.logits(&rows, &layout, None).unwrap();
        assert!(
            values(logits.clone()).iter().all(|value| value.is_finite()),
            "{name}"
        );
        let short = logits.clone().narrow(0, 0, 1).narrow(1, 24, 15);
        assert_close(&picked(short, &tokens[1..]), &expected[0], PARITY, &name);
        assert_close(
            &picked(logits.narrow(0, 1, 1), &tokens[1..]),
            &expected[2],
            PARITY,
            &name,
        );
    }
}

fn bidirectional_layer(device: &Device) {
    let file = read_tensors(fixture("encoder_layer.safetensors"));
    let data = |name: &str| TensorData::new(file[name].1.clone(), file[name].0.clone());
    let [q, k, v, o] = ["q", "k", "v", "o"]
        .map(|name| Tensor::from_data(data(&format!("{name}_proj.weight")), device));
    let bias = |name: &str| Tensor::from_data(data(&format!("{name}_proj.bias")), device);
    let tensors = AttentionTensors::new(q, k, v, o)
        .with_qkv_bias(bias("q"), bias("k"), bias("v"))
        .with_output_bias(bias("o"));
    let config = MultiHeadAttentionConfig::new(24, 6)
        .with_key_heads(Some(2))
        .with_head_dim(Some(8))
        .with_causal(false);
    let layer = config
        .with_qkv_bias(true)
        .with_output_bias(true)
        .init_with(tensors)
        .unwrap();
    let layout = TokenLayout::default().with_mask(AttentionMask::right_padded(&[9, 5]));
    let (out, weights) =
        layer.forward_with_weights(Tensor::from_data(data("x"), device), &layout, None);
    let real = (9 + 5) * 24;
    assert_close(
        &values(out)[..real],
        &file["out"].1[..real],
        PARITY,
        "output",
    );
    for (row, (found, expected)) in values(weights)
        .chunks(9)
        .zip(file["weights"].1.chunks(9))
        .enumerate()
    {
        if row < 6 * 9 || row % 9 < 5 {
            assert_close(found, expected, 1e-5, "weights");
        }
    }
}

/// Compares the loss and the gradient of every tensor of `weights`, which it finds in the model by
/// its values.
fn check_gradients(model: Decoder, name: &str, weights: &Tensors) {
    check_gradients_of(model, name, weights, |model, inputs, targets| {
        model
            .loss(inputs, targets, &TokenLayout::default())
            .unwrap()
    });
}

/// [`check_gradients`], where `summed_loss` is given the model, two rows of inputs and their
/// targets.
pub fn check_gradients_of(
    model: Decoder,
    name: &str,
    weights: &Tensors,
    summed_loss: impl Fn(&Decoder, &[&[u32]], &[Vec<Option<u32>>]) -> Tensor<1>,
) {
    /// A parameter is known by its values. Trained token rows are held as changes, so those are
    /// known by their number of values.
    fn name_of<'a>(weights: &'a Tensors, own: &[f32]) -> Option<&'a String> {
        let mut all = weights.iter();
        let found = all.find(|(name, (_, other))| {
            other == own || (name.ends_with("tokens_delta") && other.len() == own.len())
        });
        found.map(|(name, _)| name)
    }
    struct Unfreeze<'a>(&'a Tensors);
    impl ModuleMapper for Unfreeze<'_> {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if name_of(self.0, &values(param.val())).is_some() {
                Param::from_tensor(param.val().without_autodiff().autodiff())
            } else {
                param
            }
        }
    }
    struct Collect<'a>(&'a Tensors, Gradients, Tensors);
    impl ModuleVisitor for Collect<'_> {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            if let Some(name) = name_of(self.0, &values(param.val())) {
                self.2.insert(
                    name.clone(),
                    (
                        self.0[name].0.clone(),
                        values(param.val().grad(&self.1).unwrap()),
                    ),
                );
            }
        }
    }
    let expected = by_tap(read_tensors(fixture(&format!(
        "gradients/{name}.safetensors"
    ))));
    let mut weights = by_tap(weights.clone());
    // transformers does not train Gemma 4's scale.
    weights.retain(|name, _| !name.ends_with("layer_scalar"));
    let weights = &weights;
    let model = model.map(&mut Unfreeze(weights));
    let tokens = tokens();
    let rows = [&tokens[..13], &tokens[13..26]];
    let targets = rows.map(|row| Vec::from_iter((1..13).map(|i| (i > 3).then_some(row[i]))));
    let loss = summed_loss(&model, &rows.map(|row| &row[..12]), &targets);
    let mut collect = Collect(
        weights,
        loss.backward(),
        [("loss".to_owned(), (vec![1], values(loss)))].into(),
    );
    model.visit(&mut collect);
    assert_same_tensors(&collect.2, &expected, 5e-4);
}

/// The tensors with each convolution's `[channels, 1, taps]` in the order in which a layer holds it.
fn by_tap(mut tensors: Tensors) -> Tensors {
    for (shape, values) in tensors.values_mut() {
        if let [channels, 1, taps] = shape[..] {
            *values = Vec::from_iter(
                (0..values.len()).map(|i| values[i % channels * taps + i / channels]),
            );
        }
    }
    tensors
}

fn gradients(device: &Device) {
    for name in [
        "llama",
        "llama-bias",
        "qwen2",
        "qwen3",
        "phi3",
        "gemma3",
        "olmo2",
        "granite",
        "granite4",
        "gemma3-wrapped",
        "ministral3",
        "lfm2",
        "qwen3_5",
        "gemma4",
    ] {
        let folder = fixture("models").join(name);
        let model = Checkpoint::open(&Source::new(&folder), &())
            .unwrap()
            .load_trainable(device)
            .unwrap();
        check_gradients(model, name, &folder_tensors(&folder));
    }
}

fn adapters(device: &Device) {
    let files = [
        "adapters.jsonl",
        "wider_adapters.jsonl",
        "family_adapters.jsonl",
    ];
    for case in files.map(cases).concat() {
        let scratch = Scratch::new();
        let name = text(&case["adapter"]);
        let folder = fixture("adapters").join(name);
        let expected = list(&case["logprobs"]);
        let options = LoadOptions::new(scratch.model(text(&case["model"]))).with_adapter(&folder);
        let model = Pretrained::load(&options, device, &()).unwrap();
        assert_close(
            &model.decoder().log_probs(&tokens()).unwrap(),
            &expected,
            PARITY,
            name,
        );
        model.save(scratch.path("merged"), None).unwrap();
        let merged = decoder(&scratch.path("merged"), device).unwrap();
        assert_close(
            &merged.log_probs(&tokens()).unwrap(),
            &expected,
            PARITY,
            "merged",
        );
        let layout = rotary_lm::TokenLayout::default();
        let [logits, merged] = [model.decoder(), &merged]
            .map(|model| values(model.logits(&[tokens()], &layout, None).unwrap()));
        assert_close(&logits, &merged, PARITY, "logits");
        if fixture(&format!("gradients/{name}.safetensors")).exists() {
            check_gradients(model.decoder().clone(), name, &folder_tensors(&folder));
        }
    }
}

/// lavapipe binds 128 MiB at most, which the first embedding exceeds, and loops 65,535 times, which
/// the second does.
#[cfg(all(feature = "wgpu", feature = "flex"))]
#[test]
fn wgpu_splits_a_vocabulary_above_its_limits() {
    for (vocab, width) in [(22_000, 1536), (70_000, 24)] {
        let scratch = Scratch::new();
        let folder = scratch.model_with("llama", &serde_json::json!({ "hidden_size": width }));
        edit_tensors(&folder.join("model.safetensors"), |tensors| {
            for (shape, all) in tensors.values_mut() {
                shape
                    .iter_mut()
                    .filter(|size| **size == 24)
                    .for_each(|size| *size = width);
                let shrink = if shape.len() == 2 {
                    (24.0 / width as f32).sqrt()
                } else {
                    1.0
                };
                *all = values(noise([shape.iter().product()], all.len(), &device()) * 0.4 * shrink);
            }
        });
        let ids = &tokens()[..4];
        let logits = values(
            decoder(&folder, &device())
                .unwrap()
                .logits(&[ids], &TokenLayout::default(), None)
                .unwrap(),
        );

        // The 67 rows of that model come first and again last, with zeros between. The tokens use
        // both copies.
        let large = scratch.path("large");
        copy_folder(&folder, &large);
        edit_json(
            &large.join("config.json"),
            &serde_json::json!({ "vocab_size": vocab }),
        );
        edit_tensors(&large.join("model.safetensors"), |tensors| {
            let (shape, rows) = tensors.get_mut("model.embed_tokens.weight").unwrap();
            shape[0] = vocab;
            *rows = [&rows[..], &vec![0.0; (vocab - 2 * 67) * width], rows].concat();
        });
        let large = decoder(&large, &Backend::Wgpu.open().unwrap().device).unwrap();
        let moved: Vec<u32> = ids
            .iter()
            .zip([0, 1, 1, 0])
            .map(|(id, far)| id + far * (vocab as u32 - 67))
            .collect();
        let log_prob = |(row, &id): (&[f32], &u32)| {
            let total = 2.0 * row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>()
                + (vocab - 2 * 67) as f64;
            row[id as usize] - total.ln() as f32
        };
        let expected: Vec<f32> = logits.chunks(67).zip(&ids[1..]).map(log_prob).collect();
        assert_close(&large.log_probs(&moved).unwrap(), &expected, 2e-3, "split");
        let wide = values(
            large
                .logits(&[&moved[..2]], &TokenLayout::default(), None)
                .unwrap(),
        );
        assert_close(
            &wide[2 * vocab - 67..],
            &logits[67..2 * 67],
            PARITY,
            "logits",
        );
    }
}
