//! Fixtures, scratch folders and comparisons.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use burn::tensor::{Device, Tensor, TensorData};
use proptest::test_runner::{Config, RngSeed};
use rotary_lm::{
    Backend, Checkpoint, Decoder, FloatType, LoadOptions, Pretrained, Source, Watcher, WeightType,
};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The promise is 2e-3. On fixtures this small, f32 does far better, and a tighter bound finds
/// more.
pub const PARITY: f32 = 2e-4;

/// The backend that `ROTARY_TEST_BACKEND` names, or else the first in the build.
pub fn backend() -> Backend {
    match std::env::var("ROTARY_TEST_BACKEND") {
        Ok(name) => name.parse().unwrap(),
        Err(_) => Backend::compiled()[0],
    }
}

pub fn device() -> Device {
    backend().open().unwrap().device
}

/// q8, or bf16 on libtorch, which has no quantized weights.
pub fn rounded_type() -> WeightType {
    match backend() {
        Backend::Tch => WeightType::Float(FloatType::Bf16),
        _ => WeightType::Q8,
    }
}

pub fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(11),
        failure_persistence: None,
        ..Config::default()
    }
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures")
        .join(name)
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn read_lines(path: impl AsRef<Path>) -> Vec<Value> {
    let lines: Vec<Value> = fs::read_to_string(path)
        .unwrap()
        .lines()
        .map(|line| line.parse().unwrap())
        .collect();
    assert!(!lines.is_empty());
    lines
}

pub fn cases(name: &str) -> Vec<Value> {
    read_lines(fixture(name))
}

pub fn list<T: DeserializeOwned>(value: &Value) -> Vec<T> {
    serde_json::from_value(value.clone()).unwrap()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// The 40 tokens that most fixtures score.
pub fn tokens() -> Vec<u32> {
    list(&read_json(fixture("tokens.json")))
}

pub fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.without_autodiff().try_into_vec_as().unwrap()
}

/// Values with no pattern, the same on every backend.
pub fn noise<const D: usize>(shape: [usize; D], seed: usize, device: &Device) -> Tensor<D> {
    let value = |i: usize| ((i * i + 7 * i + 31 * seed) as f64 * 0.731).sin() as f32;
    Tensor::from_data(
        TensorData::new((0..shape.iter().product()).map(value).collect(), shape),
        device,
    )
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, what: impl std::fmt::Display) {
    assert!(
        found.len() == expected.len() && !found.is_empty(),
        "{what}: {} values, not {}",
        found.len(),
        expected.len()
    );
    for (i, (a, b)) in found.iter().zip(expected).enumerate() {
        assert!(
            (a - b).abs() <= tolerance,
            "{what}: element {i} is {a}, not {b}"
        );
    }
}

#[track_caller]
pub fn assert_says(message: &str, words: &[&str]) {
    assert!(
        words.iter().all(|word| message.contains(word)),
        "expected {words:?} in: {message}"
    );
}

#[track_caller]
pub fn assert_refused<T>(result: rotary_lm::Result<T>, words: &[&str]) {
    assert_says(
        &result
            .err()
            .unwrap_or_else(|| panic!("expected an error with {words:?}"))
            .to_string(),
        words,
    );
}

/// Shapes and values by name.
pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub fn read_tensors(path: impl AsRef<Path>) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let widen = |view: &TensorView| match view.dtype() {
        Dtype::F32 => bytemuck::pod_collect_to_vec(view.data()),
        Dtype::BF16 => bytemuck::pod_collect_to_vec::<_, half::bf16>(view.data())
            .into_iter()
            .map(f32::from)
            .collect(),
        _ => bytemuck::pod_collect_to_vec::<_, half::f16>(view.data())
            .into_iter()
            .map(f32::from)
            .collect(),
    };
    let all = SafeTensors::deserialize(&bytes).unwrap().tensors();
    all.into_iter()
        .map(|(name, view)| (name, (view.shape().to_vec(), widen(&view))))
        .collect()
}

/// The tensors of every safetensors file in a folder.
pub fn folder_tensors(folder: &Path) -> Tensors {
    let paths = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .filter(|path| path.extension().is_some_and(|kind| kind == "safetensors"))
        .flat_map(read_tensors)
        .collect()
}

pub fn edit_tensors(path: &Path, edit: impl FnOnce(&mut Tensors)) {
    let mut tensors = read_tensors(path);
    edit(&mut tensors);
    let views = tensors.iter().map(|(name, (shape, values))| {
        (
            name,
            TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap(),
        )
    });
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

#[track_caller]
pub fn assert_same_tensors(found: &Tensors, expected: &Tensors, tolerance: f32) {
    assert!(found.keys().eq(expected.keys()) && !found.is_empty());
    for (name, (shape, values)) in found {
        assert_eq!(*shape, expected[name].0, "the shape of {name}");
        assert_close(values, &expected[name].1, tolerance, name);
    }
}

/// Sets keys of a JSON file.
pub fn edit_json(path: &Path, changes: &Value) {
    let mut all = read_json(path);
    all.as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    fs::write(path, all.to_string()).unwrap();
}

pub fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let from = entry.path();
        let to = to.join(entry.file_name());
        if from.is_dir() {
            copy_folder(&from, &to)
        } else {
            fs::copy(from, to).map(drop).unwrap()
        }
    }
}

pub fn decoder(folder: &Path, device: &Device) -> rotary_lm::Result<Decoder> {
    Checkpoint::open(&Source::new(folder), &())?.load(WeightType::Auto, device)
}

pub fn checkpoint(name: &str) -> Checkpoint {
    Checkpoint::open(&Source::new(fixture("models").join(name)), &()).unwrap()
}

/// Every family under every spelling of every setting.
pub fn variants() -> Vec<Value> {
    [cases("variants.jsonl"), cases("family_variants.jsonl")].concat()
}

/// transformers' log-probabilities of [`tokens`] under a fixture model as it is.
pub fn expected_log_probs(name: &str) -> Vec<f32> {
    let all = variants();
    let plain = all.iter().find(|case| case["model"] == name).unwrap();
    list(&plain["logprobs"][2])
}

#[track_caller]
pub fn assert_scores(model: &Decoder, expected: &[f32], what: impl std::fmt::Display) {
    assert_close(&model.log_probs(&tokens()).unwrap(), expected, PARITY, what);
}

/// Every weight of a model, by transformers' names.
pub fn weights(model: &Decoder) -> Tensors {
    let mut all = Tensors::new();
    for name in model.weight_names() {
        let data = model.weight(&name).unwrap();
        all.insert(name, (data.shape().to_vec(), data.iter::<f32>().collect()));
    }
    all
}

/// The summed loss on [`tokens`].
pub fn loss(model: &Decoder) -> Tensor<1> {
    let tokens = tokens();
    let targets = Vec::from_iter(tokens[1..].iter().copied().map(Some));
    model
        .loss(&[&tokens[..39]], &[targets], &Default::default())
        .unwrap()
}

pub fn load(options: &LoadOptions) -> Pretrained {
    Pretrained::load(options, &device(), &()).unwrap()
}

/// A temporary folder, with a space and an accent in its name.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(
            tempfile::Builder::new()
                .prefix("rotary tést ")
                .tempdir()
                .unwrap(),
        )
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// A fresh copy of a fixture model, with the byte-level tokenizer.
    pub fn model(&self, name: &str) -> PathBuf {
        let folder = self.path(name);
        copy_folder(&fixture("models").join(name), &folder);
        copy_folder(&fixture("tokenizers/byte-level"), &folder);
        folder
    }

    /// The same, with keys of its config set.
    pub fn model_with(&self, name: &str, changes: &Value) -> PathBuf {
        let folder = self.model(name);
        edit_json(&folder.join("config.json"), changes);
        folder
    }

    /// The chat model without its template.
    pub fn base_model(&self) -> PathBuf {
        let folder = self.model("chat");
        fs::remove_file(folder.join("chat_template.jinja")).unwrap();
        folder
    }
}

/// Keeps the notes.
#[derive(Default)]
pub struct Notes(RefCell<String>);

impl Notes {
    pub fn take(&self) -> String {
        self.0.take()
    }
}

impl Watcher for Notes {
    fn note(&self, message: &str) {
        *self.0.borrow_mut() += &format!("{message}\n");
    }
}

/// About `words` words of varied text.
pub fn prose(words: usize) -> String {
    let known = [
        "the", "sea", "says", "no", "to", "salt", "and", "then", "yes,", "é\n", "user",
    ];
    (0..words)
        .flat_map(|i| [known[(i * i + i / 7) % known.len()], " "])
        .collect()
}
