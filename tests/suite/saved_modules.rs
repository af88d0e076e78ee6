//! A module of the user's own as a safetensors file.

use std::fs;
use std::path::Path;

use burn::module::{Module, Param, ParamId};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, LinearLayout};
use burn::optim::GradientsParams;
use burn::tensor::{Bool, DType, Device, Int, Tensor};
use rotary_lm::{
    Decoder, FloatType, LoraConfig, TokenLayout, WeightType, load_safetensors, save_safetensors,
};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::support::*;

#[derive(Module, Debug)]
struct Head {
    norm: BatchNorm,
    linear: Linear,
    counts: Param<Tensor<1, Int>>,
    allowed: Param<Tensor<1, Bool>>,
}

impl Head {
    fn new(width: usize, seed: i32, device: &Device) -> Self {
        let counts = Tensor::from_data([seed, -7], (device, DType::I32));
        let allowed = Tensor::from_data([seed == 0, true, false], device);
        Self {
            norm: BatchNormConfig::new(width).init(device),
            // This layout is saved transposed.
            linear: LinearConfig::new(width, 3)
                .with_layout(LinearLayout::Col)
                .init(device),
            counts: Param::initialized(ParamId::new(), counts),
            allowed: Param::initialized(ParamId::new(), allowed),
        }
    }

    /// Every value that it holds.
    fn state(&self) -> Vec<f32> {
        let head = self.valid();
        [
            values(head.norm.running_mean.value()),
            values(head.linear.weight.val()),
            values(head.counts.val().float()),
            values(head.allowed.val().float()),
        ]
        .concat()
    }
}

#[derive(Module, Debug)]
struct Classifier {
    decoder: Decoder,
    head: Head,
}

impl Classifier {
    fn new(mut decoder: Decoder, seed: i32) -> Self {
        let config = LoraConfig::default().with_targets(["q_proj"]);
        decoder.attach_lora(&config, seed as u64).unwrap();
        let head = Head::new(decoder.config().attention.width, seed, &decoder.device());
        Self { decoder, head }
    }

    fn forward(&self) -> Tensor<2> {
        let hidden = self
            .decoder
            .hidden_states(&[&tokens()], &TokenLayout::default(), None);
        let rows: Tensor<2> = hidden.unwrap().flatten(0, 1);
        self.head.linear.forward(self.head.norm.forward(rows))
    }

    /// Runs a training pass, which also changes the running state.
    fn gradient_count(&self) -> usize {
        GradientsParams::from_grads(self.forward().sum().backward(), self).len()
    }
}

#[test]
fn a_module_with_a_loaded_decoder_comes_back_bit_for_bit() {
    let device = device().autodiff();
    let checkpoint = checkpoint("llama");
    for kind in [WeightType::Float(FloatType::Bf16), WeightType::Q8] {
        let scratch = Scratch::new();
        let path = scratch.path("classifier.safetensors");
        let saved = Classifier::new(checkpoint.load(kind, &device).unwrap(), 0);
        let trainable = saved.gradient_count();
        assert_eq!(trainable, 2 * checkpoint.config().layers + 4);
        save_safetensors(&saved, &path).unwrap();

        let mut loaded = Classifier::new(checkpoint.load(kind, &device).unwrap(), 1);
        // An update of the running state is still pending when the file is loaded.
        loaded.gradient_count();
        loaded.gradient_count();
        let id = loaded.head.linear.weight.id;
        load_safetensors(&mut loaded, &path).unwrap();
        assert_eq!(loaded.head.state(), saved.head.state());
        assert_eq!(
            values(loaded.valid().forward()),
            values(saved.valid().forward())
        );
        assert_eq!(loaded.head.linear.weight.id, id);
        assert_eq!(loaded.gradient_count(), trainable);
        // Only weights that are still held in the rounded type are refused as f32.
        loaded.decoder.detach_lora();
        let model = load(&rotary_lm::LoadOptions::new(scratch.model("llama")));
        let model = model.with_decoder(loaded.decoder).unwrap();
        if kind.is_quantized() {
            assert_refused(model.save(scratch.path("wide"), None), &["rounded to q8"]);
        }

        let mut other = Classifier::new(checkpoint.config().init(3, &device).unwrap(), 1);
        load_safetensors(&mut other, &path).unwrap();
        assert_same_tensors(&weights(&other.decoder), &weights(&saved.decoder), 0.0);
        assert_eq!(other.gradient_count(), trainable);
    }
}

#[test]
fn the_keys_are_paths_and_each_tensor_keeps_its_type_and_is_aligned() {
    let scratch = Scratch::new();
    let path = scratch.write("classifier.safetensors", "an older file");
    let model = Classifier::new(
        checkpoint("llama")
            .load(WeightType::Auto, &device())
            .unwrap(),
        5,
    );
    save_safetensors(&model, &path).unwrap();
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR")).join("module.safetensors");
    fs::copy(&path, kept).unwrap();

    let bytes = fs::read(&path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let stored = |key: &str| {
        let view = file.tensor(key).unwrap();
        (view.dtype(), view.data().to_vec())
    };
    assert_eq!(
        stored("head.counts"),
        (Dtype::I32, bytemuck::cast_slice(&[5, -7]).to_vec())
    );
    assert_eq!(stored("head.allowed"), (Dtype::BOOL, vec![0, 1, 0]));
    let original = folder_tensors(&fixture("models/llama"));
    let (_, embedding) = &original["model.embed_tokens.weight"];
    assert!(
        stored("decoder.embedding.0") == (Dtype::F32, bytemuck::cast_slice(embedding).to_vec())
    );
    for (key, view) in file.tensors() {
        let start = view.data().as_ptr().addr() - bytes.as_ptr().addr();
        assert!(start.is_multiple_of(view.dtype().bitsize() / 8), "{key}");
    }
}

/// Writes a copy of a file in which `key` is another tensor, or is absent.
fn with_tensor(from: &Path, to: &Path, key: &str, tensor: Option<(Dtype, &[usize], &[u8])>) {
    let bytes = fs::read(from).unwrap();
    let mut views = SafeTensors::deserialize(&bytes).unwrap().tensors();
    views.retain(|(own, _)| own != key);
    if let Some((dtype, shape, data)) = tensor {
        views.push((
            key.to_owned(),
            TensorView::new(dtype, shape.to_vec(), data).unwrap(),
        ));
    }
    fs::write(to, safetensors::serialize(views, None).unwrap()).unwrap();
}

#[test]
fn values_are_converted_to_the_modules_types() {
    let scratch = Scratch::new();
    let path = scratch.path("head.safetensors");
    let mut head = Head::new(2, 0, &device());
    save_safetensors(&head, &path).unwrap();
    let halves = [1.5, -2.0].map(half::bf16::from_f32);
    with_tensor(
        &path,
        &path,
        "norm.gamma",
        Some((Dtype::BF16, &[2], bytemuck::cast_slice(&halves))),
    );
    with_tensor(
        &path,
        &path,
        "counts",
        Some((Dtype::I64, &[2], bytemuck::cast_slice(&[3_i64, -4]))),
    );
    load_safetensors(&mut head, &path).unwrap();
    assert_eq!(
        [head.norm.gamma.dtype(), head.counts.dtype()],
        [DType::F32, DType::I32]
    );
    assert_eq!(values(head.norm.gamma.val()), [1.5, -2.0]);
    assert_eq!(values(head.counts.val().float()), [3.0, -4.0]);
}

#[test]
fn a_file_that_does_not_fit_is_refused_and_changes_nothing() {
    let scratch = Scratch::new();
    let [good, bad] = ["good", "bad"].map(|name| scratch.path(name));
    let device = device().autodiff();
    let saved = Head::new(2, 0, &device);
    saved.norm.forward(noise([4, 2], 1, &device));
    save_safetensors(&saved, &good).unwrap();
    let mut head = Head::new(2, 1, &device);
    let before = head.state();
    assert_ne!(before[..2], saved.state()[..2]);

    let large = [1_i64 << 40, 0];
    for (key, tensor, cause) in [
        ("allowed", None, "allowed is missing"),
        (
            "extra",
            Some((Dtype::U8, &[1][..], &[0][..])),
            "extra is not part",
        ),
        (
            "allowed",
            Some((Dtype::BOOL, &[1], &[0])),
            "allowed is [1], expected [3]",
        ),
        (
            "counts",
            Some((Dtype::F16, &[2], &[0; 4])),
            "counts is F16, expected I32",
        ),
        (
            "counts",
            Some((Dtype::I64, &[2], bytemuck::cast_slice(&large))),
            "does not fit in I32",
        ),
    ] {
        with_tensor(&good, &bad, key, tensor);
        assert_refused(load_safetensors(&mut head, &bad), &["bad", cause]);
        assert_eq!(head.state(), before);
    }
    let bytes = fs::read(&good).unwrap();
    for len in [0, 20, bytes.len() - 1] {
        fs::write(&bad, &bytes[..len]).unwrap();
        assert_refused(load_safetensors(&mut head, &bad), &["truncated"]);
        assert_eq!(head.state(), before);
    }
}

#[test]
fn a_failed_save_leaves_nothing_behind() {
    let scratch = Scratch::new();
    scratch.write("out/taken/file", "");
    let result = save_safetensors(&Head::new(2, 0, &device()), scratch.path("out/taken"));
    assert_refused(result, &["taken"]);
    assert_eq!(fs::read_dir(scratch.path("out")).unwrap().count(), 1);
}

/// lavapipe's loops end at 65,535, so 70,000 rows are three shards there.
#[cfg(feature = "wgpu")]
#[test]
fn a_matrix_that_wgpu_shards_is_one_tensor() {
    use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig};

    let scratch = Scratch::new();
    let path = scratch.path("decoder.safetensors");
    let wgpu = Backend::Wgpu.open().unwrap().device;
    let config = DecoderConfig::new(70_000, 1, 4, MultiHeadAttentionConfig::new(4, 1));
    let saved = config.init(1, &wgpu).unwrap();
    save_safetensors(&saved, &path).unwrap();
    assert_eq!(read_tensors(&path)["embedding.0"].0, [70_000, 4]);
    for device in [wgpu, device()] {
        let mut loaded = config.init(2, &device).unwrap();
        load_safetensors(&mut loaded, &path).unwrap();
        assert_same_tensors(&weights(&loaded), &weights(&saved), 0.0);
    }
}
