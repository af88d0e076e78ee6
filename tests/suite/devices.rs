//! 16-bit matmuls, quantized weights and loss scaling on the backends that can drive a GPU.

use std::sync::atomic::{AtomicUsize, Ordering};

use burn::module::Module;
use burn::tensor::Device;
use rotary_lm::{
    Compute, Decoder, DecoderCache, FloatType, SelfExtend, StepMetrics, TokenLayout, Watcher,
    WeightType,
};

use crate::conformance::picked;
use crate::support::*;
use crate::training::{metric, reference_job};

/// The 16-bit types that `device` has, each with how far a log-probability may move in it.
fn half_types(device: &Device) -> Vec<(Compute, f32)> {
    let mut types = vec![(Compute::F16, 0.03), (Compute::Bf16, 0.2)];
    types.retain(|&(compute, _)| compute.used_on(device) == compute);
    assert!(!types.is_empty(), "the device has no 16-bit type");
    types
}

/// The log-probabilities of [`tokens`], from a prompt and then from a few tokens at a time.
fn decoded(model: &Decoder) -> Vec<f32> {
    let tokens = tokens();
    let mut cache = DecoderCache::default();
    let mut found = Vec::new();
    for piece in [30, 1, 1, 7] {
        let at = cache.len();
        let row = [&tokens[at..at + piece]];
        let logits = model.logits(&row, &TokenLayout::default(), Some(&mut cache));
        found.extend(picked(logits.unwrap(), &tokens[at + 1..]));
    }
    found
}

pub fn scores_in_16_bits(device: &Device) {
    for name in ["llama", "llama-bias", "qwen3", "phi3", "gemma3", "olmo2"] {
        let expected = expected_log_probs(name);
        let mut model = checkpoint(name).load(WeightType::Auto, device).unwrap();
        let exact = model.log_probs(&tokens()).unwrap();
        for (compute, tolerance) in half_types(device) {
            model.set_compute(compute);
            let found = model.log_probs(&tokens()).unwrap();
            assert_ne!(found, exact);
            assert_close(&found, &expected, tolerance, format!("{name}, {compute}"));
            assert_close(
                &decoded(&model),
                &expected,
                tolerance,
                format!("{name}, {compute}"),
            );
        }
    }
}

/// Keys are rotated inside a cache of 16 bits, and gradients flow through parts in 16 bits.
pub fn self_extend_in_16_bits(own_device: &Device) {
    let load = |device: &Device| {
        let model = checkpoint("llama").load_trainable(device).unwrap();
        let rule = SelfExtend::for_length(24);
        model.with_self_extend(Some(rule)).unwrap()
    };
    let gradient = |model: &Decoder| {
        let model = model.clone().train();
        let x = model.embed(&[tokens()]).unwrap().detach().require_grad();
        let hidden = model.hidden_states(x.clone(), &TokenLayout::default(), None);
        let hidden = hidden.unwrap();
        let grads = (noise(hidden.dims(), 1, &hidden.device()) * hidden).backward();
        values(x.grad(&grads).unwrap())
    };
    let exact = load(&device());
    let expected = exact.log_probs(&tokens()).unwrap();
    let expected_gradient = gradient(&exact);
    let largest = expected_gradient
        .iter()
        .fold(0.0, |top, x| x.abs().max(top));
    let mut model = load(own_device);
    for (compute, tolerance) in half_types(own_device) {
        model.set_compute(compute);
        assert_close(&decoded(&model), &expected, tolerance, compute);
        let found = gradient(&model);
        assert_close(
            &found,
            &expected_gradient,
            tolerance / 2.0 * largest,
            compute,
        );
    }
}

pub fn training_in_16_bits(device: &Device) {
    for (compute, tolerance) in half_types(device) {
        for case in cases("runs.jsonl") {
            let scratch = Scratch::new();
            let kind = text(&case["name"]);
            let mut job = reference_job(&scratch, kind, "out");
            job.config.training.compute = compute;
            job.config.training.recompute = kind == "full";
            job.run(device, &()).unwrap();
            let name = format!("{kind}, {compute}");
            let losses = metric(&job.out, "train_loss");
            assert_close(&losses, &list(&case["losses"]), tolerance / 2.0, &name);
            // After a step the weights differ, and this small model's gradients differ much more.
            let norms: Vec<f32> = list(&case["norms"]);
            let first = &metric(&job.out, "grad_norm")[..1];
            // PyTorch's own autocast is off by 0.2% in f16, and by 1.2% in bf16.
            let share = if compute == Compute::F16 { 0.01 } else { 0.03 };
            assert_close(first, &norms[..1], share * norms[0], &name);
        }
    }
}

/// Rounded weights give what the same values give as f32 on the CPU.
pub fn rounded_weights(own_device: &Device) {
    let checkpoint = checkpoint("llama");
    let floats = [FloatType::Bf16, FloatType::F16].map(WeightType::Float);
    for weight_type in floats.into_iter().chain([WeightType::Q8, WeightType::Q4]) {
        let loaded = checkpoint.load(weight_type, own_device);
        if weight_type.is_quantized() && format!("{own_device:?}").contains("LibTorch") {
            assert_refused(loaded, &[&format!("no {weight_type} weights")]);
            continue;
        }
        let mut model = loaded.unwrap();
        model.set_compute(Compute::F32);
        let widened = checkpoint.config().init(0, &device()).unwrap();
        let widened = widened.load_record(model.clone().into_record());
        let expected = widened.log_probs(&tokens()).unwrap();
        assert_ne!(expected, expected_log_probs("llama"));
        assert_scores(&model, &expected, weight_type);
        assert_close(&decoded(&model), &expected, PARITY, weight_type);
    }
}

/// Interrupts a run after some steps.
struct StopAfter(AtomicUsize);

impl Watcher for StopAfter {
    fn metrics(&self, _: &StepMetrics) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }

    fn interrupted(&self) -> bool {
        self.0.load(Ordering::Relaxed) == 0
    }
}

/// A step that overflows is taken again, and a resume goes on with the scale that was reached.
pub fn loss_scaling(device: &Device) {
    assert_eq!(Compute::F16.used_on(device), Compute::F16);
    let scratch = Scratch::new();
    let [mut exact, mut unbroken, mut resumed] =
        ["exact", "unbroken", "resumed"].map(|out| reference_job(&scratch, "lora", out));
    // A steep last norm makes every gradient large.
    edit_tensors(&scratch.path("chat/model.safetensors"), |tensors| {
        let (_, gains) = tensors.get_mut("model.norm.weight").unwrap();
        gains.iter_mut().for_each(|gain| *gain *= 500.0);
    });
    exact.config.training.compute = Compute::F32;
    unbroken.config.training.compute = Compute::F16;
    resumed.config.training.compute = Compute::F16;
    exact.run(device, &()).unwrap();
    let notes = Notes::default();
    unbroken.run(device, &notes).unwrap();
    assert_says(&notes.take(), &["step 1: the gradient overflowed f16"]);
    for name in ["train_loss", "grad_norm"] {
        let expected = metric(&exact.out, name);
        assert_close(
            &metric(&unbroken.out, name),
            &expected,
            0.03 * expected[0],
            name,
        );
    }

    assert_eq!(resumed.run(device, &StopAfter(2.into())).unwrap().steps, 2);
    resumed.resume = true;
    resumed.run(device, &notes).unwrap();
    assert!(!notes.take().contains("loss scale of 128"));
    let saved_scale = |run: &std::path::Path| {
        read_json(run.join("state/step-5/progress.json"))["loss_scale"].clone()
    };
    assert!(saved_scale(&resumed.out)["scale"].as_f64().unwrap() < 256.0);
    assert_eq!(saved_scale(&resumed.out), saved_scale(&unbroken.out));
    assert!(saved_scale(&exact.out).is_null());
    assert_same_tensors(
        &folder_tensors(&resumed.out),
        &folder_tensors(&unbroken.out),
        1e-5,
    );
}

#[cfg(all(feature = "wgpu", feature = "flex"))]
mod wgpu {
    use std::sync::Arc;
    use std::thread::{self, ThreadId};

    use burn_cubecl::cubecl::logging::{LaunchObservation, LaunchObserver};
    use rotary_lm::{
        Backend, Checkpoint, DecoderConfig, Engine, EngineConfig, GenerateConfig, LoadOptions,
        MultiHeadAttentionConfig, Pretrained, Request, Source,
    };

    use super::*;

    /// Other tests launch kernels too, on their own threads.
    struct Launches(ThreadId, AtomicUsize);

    impl LaunchObserver for Launches {
        fn launched(&self, _kernel: &'static str) {
            if thread::current().id() == self.0 {
                self.1.fetch_add(1, Ordering::Relaxed);
            }
        }
    }

    fn launches_in<T>(work: impl FnOnce() -> T) -> usize {
        // A process has one observer at a time.
        static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _turn = TURN.lock();
        let launches = Arc::new(Launches(thread::current().id(), 0.into()));
        let _observation = LaunchObservation::new(launches.clone());
        work();
        launches.1.load(Ordering::Relaxed)
    }

    fn launches_for_a_token(model: &Decoder) -> usize {
        let layout = TokenLayout::default();
        let mut cache = DecoderCache::default();
        // So long a cache is attended in spans, which takes a second launch.
        model
            .last_logits(&[[1; 260]], &layout, Some(&mut cache))
            .unwrap();
        launches_in(|| {
            model
                .last_logits(&[[1]], &layout, Some(&mut cache))
                .unwrap()
        })
    }

    #[test]
    fn a_decoded_token_takes_at_most_15_launches_a_layer() {
        let wgpu = Backend::Wgpu.open().unwrap().device;
        for name in ["llama", "qwen2", "qwen3", "olmo2", "granite", "gemma3"] {
            // The fixtures have every setting that their family allows. These are the published ones.
            let mut config = checkpoint(name).config().clone();
            config.attention.width = 24;
            config.attention.qkv_bias = name == "qwen2";
            config.attention.output_bias = false;
            config.attention.scale = config.attention.scale.filter(|_| name == "granite");
            config.feed_forward_bias = false;
            config.unwindowed_layers.clear();
            config.window_rope_base = None;
            let [one, two] = [1, 2].map(|layers| {
                config.layers = layers;
                let mut model = config.init(0, &wgpu).unwrap();
                model.set_compute(Compute::F16);
                launches_for_a_token(&model)
            });
            assert!((8..=15).contains(&(two - one)), "{name}: {}", two - one);
        }
    }

    /// lavapipe binds the caches of 12 sequences in one launch.
    #[test]
    fn more_sequences_take_no_more_launches() {
        let wgpu = Backend::Wgpu.open().unwrap().device;
        let scratch = Scratch::new();
        let options = LoadOptions::new(scratch.model("chat"));
        let model = Pretrained::load(&options, &wgpu, &()).unwrap();
        let [two, twelve] = [2, 12].map(|sequences| {
            let mut engine =
                Engine::new(&model, EngineConfig::new().with_speculate(false)).unwrap();
            for token in 0..sequences {
                let config = GenerateConfig::new()
                    .with_ignore_eos(true)
                    .with_max_tokens(9);
                engine.add(Request::new(vec![5 + token], config)).unwrap();
            }
            engine.step(&());
            launches_in(|| assert_eq!(engine.step(&()).len(), sequences as usize))
        });
        assert!(two > 0 && twelve == two, "{two} and {twelve}");
    }

    /// lavapipe's loops end at 65,535, so 70,000 rows are three shards there.
    #[test]
    fn a_frozen_matrix_in_shards_scores_and_goes_through_records() {
        let wgpu = Backend::Wgpu.open().unwrap().device;
        let attention = MultiHeadAttentionConfig::new(8, 1);
        let config = DecoderConfig::new(70_000, 1, 4, attention).with_init_std(0.5);
        let scratch = Scratch::new();
        let tokenizer = load(&rotary_lm::LoadOptions::new(scratch.model("chat")))
            .tokenizer()
            .clone();
        let model = rotary_lm::Pretrained::new(config.init(1, &device()).unwrap(), tokenizer);
        model.unwrap().save(scratch.path("large"), None).unwrap();
        let checkpoint = Checkpoint::open(&Source::new(scratch.path("large")), &()).unwrap();
        let ids = [3, 69_999, 40_000, 7];
        let other = config.init(2, &device()).unwrap();
        for weight_type in [WeightType::Float(FloatType::Bf16), WeightType::Q4] {
            let mut on_cpu = checkpoint.load(weight_type, &device()).unwrap();
            on_cpu.set_compute(Compute::F32);
            let expected = on_cpu.log_probs(&ids).unwrap();
            let loaded = checkpoint.load(weight_type, &wgpu).unwrap();
            let recorded = other.clone().load_record(loaded.clone().into_record());
            let kept = loaded.clone().load_record(loaded.clone().into_record());
            let unfrozen = loaded.clone().unfreeze();
            for model in [
                &loaded,
                &recorded,
                &kept,
                &unfrozen,
                &on_cpu.to_device(&wgpu),
            ] {
                assert_close(
                    &model.log_probs(&ids).unwrap(),
                    &expected,
                    PARITY,
                    weight_type,
                );
            }
            let replaced = loaded.load_record(other.clone().into_record());
            let expected = other.log_probs(&ids).unwrap();
            assert_close(
                &replaced.log_probs(&ids).unwrap(),
                &expected,
                PARITY,
                "replaced",
            );
        }
    }
}
