//! A loaded model as a Burn module: records, optimizers, devices and threads.

use burn::module::{Module, ModuleMapper, Param, ParamGroup};
use burn::optim::{GradientsParams, SgdConfig};
use burn::tensor::{Device, Tensor};
use rotary_lm::{
    Backend, Compute, Decoder, DecoderCache, FloatType, Pretrained, TokenLayout, WeightType,
};

use crate::support::*;

fn devices() -> Vec<Device> {
    let open = |backend: Backend| backend.open().unwrap().device;
    Backend::compiled().into_iter().map(open).collect()
}

/// Records go from a loaded model to a new one and back, and from this backend to the first.
pub fn records(own_device: &Device) {
    for name in ["llama", "gemma3", "olmo2"] {
        let scratch = Scratch::new();
        let path = scratch.path("model.bpk");
        let expected = expected_log_probs(name);
        let checkpoint = checkpoint(name);
        let loaded = checkpoint.load(WeightType::Auto, own_device).unwrap();
        assert_eq!(loaded.num_params(), checkpoint.config().parameters());
        loaded.clone().save_file(&path).unwrap();

        let new = checkpoint.config().init(3, &device()).unwrap();
        let new_weights = weights(&new);
        assert_scores(&new.clone().load_file(&path), &expected, name);
        let overwritten = loaded.load_record(new.into_record());
        assert_same_tensors(&weights(&overwritten), &new_weights, 0.0);
        assert_scores(&overwritten.load_file(&path), &expected, name);
    }
}

/// The model after one step of SGD at a rate of 1 on the batch that the fixtures' gradients are
/// for.
fn stepped(model: Decoder) -> Decoder {
    let tokens = tokens();
    let rows = [&tokens[..13], &tokens[13..26]];
    let targets = rows.map(|row| Vec::from_iter((1..13).map(|i| (i > 3).then_some(row[i]))));
    let inputs = rows.map(|row| &row[..12]);
    let loss = model
        .loss(&inputs, &targets, &TokenLayout::default())
        .unwrap();
    let grads = GradientsParams::from_grads(loss.backward(), &model);
    SgdConfig::new().init().step(1.0, model, grads)
}

/// A fixture's weights, less transformers' gradient wherever `trained` says so.
fn after_a_step(name: &str, trained: impl Fn(&str) -> bool) -> Tensors {
    let mut expected = folder_tensors(&fixture("models").join(name));
    let grads = read_tensors(fixture(&format!("gradients/{name}.safetensors")));
    for (name, (_, values)) in expected.iter_mut().filter(|(name, _)| trained(name)) {
        for (value, grad) in values.iter_mut().zip(&grads[name].1) {
            *value -= grad;
        }
    }
    expected
}

pub fn burns_optimizer(device: &Device) {
    let checkpoint = checkpoint("qwen3");
    let load = |device: &Device| checkpoint.load(WeightType::Auto, device).unwrap();
    let with_autodiff = device.clone().autodiff();
    let all = after_a_step("qwen3", |_| true);
    for model in [
        load(&with_autodiff).unfreeze(),
        load(device).unfreeze().train(),
        load(device).train().unfreeze().fork(device),
    ] {
        assert_same_tensors(&weights(&stepped(model)), &all, 5e-4);
    }
    let some = load(&with_autodiff).unfreeze_group(ParamGroup::from_predicate("blocks.1."));
    let expected = after_a_step("qwen3", |name| name.contains("layers.1."));
    assert_same_tensors(&weights(&stepped(some)), &expected, 5e-4);
}

#[test]
fn a_model_moves_between_any_two_backends() {
    let expected = expected_log_probs("qwen3");
    let all = after_a_step("qwen3", |_| true);
    for from in devices() {
        let frozen = checkpoint("qwen3").load(WeightType::Auto, &from).unwrap();
        for to in devices() {
            let moved = frozen.clone().to_device(&to);
            assert_eq!(moved.devices(), std::slice::from_ref(&to));
            assert_scores(&moved, &expected, format!("{from:?} to {to:?}"));
            let forked = frozen.clone().unfreeze().train().fork(&to);
            assert_same_tensors(&weights(&stepped(forked)), &all, 5e-4);
        }
    }
}

#[test]
fn a_record_holds_rounded_weights_as_they_compute() {
    let checkpoint = checkpoint("llama");
    for weight_type in [WeightType::Q8, WeightType::Float(FloatType::F16)] {
        let mut rounded = checkpoint.load(weight_type, &device()).unwrap();
        // The record's weights are floats, which are never multiplied in integers.
        rounded.set_compute(Compute::F32);
        let expected = rounded.log_probs(&tokens()).unwrap();
        assert_ne!(expected, expected_log_probs("llama"));
        let new = checkpoint.config().init(0, &device()).unwrap();
        assert_scores(
            &new.load_record(rounded.into_record()),
            &expected,
            weight_type,
        );
    }
}

#[test]
fn burns_own_lora_trains_a_loaded_model() {
    let model = checkpoint("llama")
        .load(WeightType::Auto, &device().autodiff())
        .unwrap();
    let model = model.apply_lora(burn::module::Lora::new(2, 4.0));
    assert_scores(&model, &expected_log_probs("llama"), "before a step");
    let before = loss(&model);
    let grads = GradientsParams::from_grads(before.backward(), &model);
    let model = SgdConfig::new().init().step(1e-4, model, grads);
    assert!(values(loss(&model))[0] < values(before)[0]);
}

/// lavapipe's loops end at 65,535, so 70,000 rows are three shards there.
#[cfg(all(feature = "wgpu", feature = "flex"))]
#[test]
fn a_large_matrix_is_split_for_wgpu_and_whole_in_records() {
    use rotary_lm::{DecoderConfig, MultiHeadAttentionConfig};

    let wgpu = Backend::Wgpu.open().unwrap().device;
    let config =
        DecoderConfig::new(70_000, 1, 4, MultiHeadAttentionConfig::new(4, 1)).with_init_std(0.5);
    let ids = [3, 69_999, 40_000, 7];
    let original = config.init(1, &device()).unwrap();
    let expected = original.log_probs(&ids).unwrap();
    let moved = original.clone().fork(&wgpu);
    let loaded = config
        .init(2, &wgpu)
        .unwrap()
        .load_record(original.clone().into_record());
    let back = config
        .init(2, &device())
        .unwrap()
        .load_record(moved.clone().into_record());
    let joined = loaded.clone().to_device(&device());
    for model in [&moved, &loaded, &back, &joined] {
        assert_close(&model.log_probs(&ids).unwrap(), &expected, PARITY, "scores");
    }
    let expected = weights(&stepped(original.train()));
    for model in [moved, loaded] {
        assert_same_tensors(&weights(&stepped(model.train())), &expected, 2e-3);
    }
}

#[test]
fn two_threads_share_one_model() {
    fn is_shared<T: Send + Sync>() {}
    is_shared::<Decoder>();
    is_shared::<Pretrained>();

    let scratch = Scratch::new();
    let model = load(&rotary_lm::LoadOptions::new(scratch.model("chat")));
    let config = rotary_lm::GenerateConfig::new()
        .with_max_tokens(12)
        .with_ignore_eos(true);
    let work = |text: &str| {
        let prompt = model.prompt(text, None).unwrap();
        let mut cache = DecoderCache::default();
        let logits =
            model
                .decoder()
                .last_logits(&[&prompt], &TokenLayout::default(), Some(&mut cache));
        let answers = model
            .generate(&[prompt], &config, &mut |_, _| {}, &())
            .unwrap();
        (values(logits.unwrap()), answers[0].logprobs.clone())
    };
    let texts = ["say yes", "the salt in the sea"];
    let alone = texts.map(work);
    let barrier = std::sync::Barrier::new(2);
    std::thread::scope(|scope| {
        for (text, expected) in texts.iter().zip(&alone) {
            scope.spawn(|| {
                barrier.wait();
                for _ in 0..3 {
                    assert_eq!(work(text), *expected);
                }
            });
        }
    });
}

#[test]
fn a_mapper_that_passes_over_lazy_parameters_leaves_every_frozen_one_alone() {
    struct Halve(usize);
    impl ModuleMapper for Halve {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if !param.is_initialized() {
                return param;
            }
            self.0 += 1;
            param.map(|value| value / 2.0)
        }
    }
    let checkpoint = checkpoint("llama-bias");
    for device in [device(), device().autodiff()] {
        let packed = checkpoint.load(WeightType::Auto, &device);
        for model in [packed, checkpoint.load_trainable(&device)] {
            let mut model = model.unwrap();
            let before = weights(&model);
            let config = rotary_lm::LoraConfig::default().with_targets(["q_proj"]);
            model.attach_lora(&config, 0).unwrap();
            model.log_probs(&tokens()).unwrap();
            let mut halve = Halve(0);
            let mut model = model.map(&mut halve);
            assert_eq!(halve.0, 2 * checkpoint.config().layers);
            model.detach_lora();
            assert_same_tensors(&weights(&model), &before, 0.0);
        }
    }
}
