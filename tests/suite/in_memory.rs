//! A model that is loaded from bytes is the model that its files on disk give.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rotary_lm::{
    Checkpoint, Decoder, LoadOptions, LoraConfig, Pretrained, Source, TokenLayout, Tokenizer,
    WeightType,
};
use serde_json::json;

use crate::support::*;

fn files_in(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let read = |entry: fs::DirEntry| (entry.file_name().into(), fs::read(entry.path()).unwrap());
    fs::read_dir(folder)
        .unwrap()
        .map(Result::unwrap)
        .map(read)
        .collect()
}

fn logits(decoder: &Decoder) -> Vec<u32> {
    let logits = decoder.logits(&[&tokens()], &TokenLayout::default(), None);
    values(logits.unwrap())
        .into_iter()
        .map(f32::to_bits)
        .collect()
}

#[track_caller]
fn assert_same_model(found: &Pretrained, expected: &Pretrained) {
    assert!(logits(found.decoder()) == logits(expected.decoder()));
    assert_eq!(
        found.prompt("say yes", None).unwrap(),
        expected.prompt("say yes", None).unwrap()
    );
    assert_eq!(found.generation_defaults(), expected.generation_defaults());
    assert_eq!(found.record_format(), expected.record_format());
}

#[test]
fn a_folders_files_give_the_same_model_under_the_same_options() {
    // qwen3 is in three shards.
    for name in ["chat", "qwen3"] {
        let scratch = Scratch::new();
        let folder = scratch.model(name);
        let settings = json!({"do_sample": true, "top_p": 0.5});
        fs::write(folder.join("generation_config.json"), settings.to_string()).unwrap();
        let source = Source::from_files("mine", files_in(&folder));
        let types = [WeightType::Auto, WeightType::Q8];
        let on_disk = types.map(|kind| load(&LoadOptions::new(&folder).with_weight_type(kind)));
        fs::rename(&folder, scratch.path("moved")).unwrap();
        for (kind, expected) in types.into_iter().zip(&on_disk) {
            let model = load(&LoadOptions::new(source.clone()).with_weight_type(kind));
            assert_same_model(&model, expected);
            assert_eq!(model.generation_defaults().top_p, 0.5);
            assert!(model.tokenizer().template().is_some());
        }
        let alone = Tokenizer::open(&source, &()).unwrap();
        assert_eq!(
            alone.encode("say yes").unwrap(),
            on_disk[0].tokenizer().encode("say yes").unwrap()
        );
    }
}

#[test]
fn a_gguf_file_gives_the_same_model() {
    for name in ["gguf/llama-cpp.gguf", "formatted/model.gguf"] {
        let source = Source::from_gguf("mine", fs::read(fixture(name)).unwrap());
        let on_disk = load(&LoadOptions::new(fixture(name)));
        assert_same_model(&load(&LoadOptions::new(source)), &on_disk);
    }
    let quantized = fixture("gguf/types.gguf");
    let source = Source::from_gguf("mine", fs::read(&quantized).unwrap());
    let [found, expected] = [source, Source::new(quantized)].map(|source| {
        let checkpoint = Checkpoint::open(&source, &()).unwrap();
        checkpoint
            .load(WeightType::Auto, &device())
            .unwrap()
            .log_probs(&[1, 5, 3, 7])
            .unwrap()
    });
    assert_eq!(found, expected);
}

/// The part of a shared buffer from some byte on.
struct Tail(Arc<Vec<u8>>, usize);

impl AsRef<[u8]> for Tail {
    fn as_ref(&self) -> &[u8] {
        &self.0[self.1..]
    }
}

#[test]
fn weights_are_read_in_place_if_they_are_aligned_and_copied_if_not() {
    let scratch = Scratch::new();
    let folder = scratch.model("llama");
    let weights = fs::read(folder.join("model.safetensors")).unwrap();
    for (offset, kind, is_in_place) in [
        (0, WeightType::Auto, true),
        (1, WeightType::Auto, false),
        (0, WeightType::Q8, false),
    ] {
        let buffer = Arc::new([&vec![0; offset], &weights[..]].concat());
        assert!(buffer.as_ptr().addr().is_multiple_of(4));
        let files = files_in(&folder).into_iter().map(|(name, content)| {
            let content = match name.to_str() {
                Some("model.safetensors") => Tail(buffer.clone(), offset),
                _ => Tail(content.into(), 0),
            };
            (name, content)
        });
        let model =
            load(&LoadOptions::new(Source::from_files("mine", files)).with_weight_type(kind));
        let on_disk = load(&LoadOptions::new(&folder).with_weight_type(kind));
        assert_same_model(&model, &on_disk);
        // Only a model that reads the buffer keeps it alive.
        assert_eq!(
            Arc::strong_count(&buffer) > 1,
            is_in_place,
            "{offset} {kind}"
        );
        drop(model);
        assert!(Arc::into_inner(buffer).unwrap()[offset..] == weights);
    }
}

#[test]
fn an_adapter_goes_between_memory_and_disk() {
    let scratch = Scratch::new();
    let folder = scratch.model("chat");
    let adapter = fixture("adapters/chat-lora");
    let base = Source::from_files("owner/chat", files_in(&folder));
    let in_memory = Source::from_files("lora", files_in(&adapter));
    let expected = load(&LoadOptions::new(&folder).with_adapter(&adapter));
    let options = LoadOptions::new(base.clone());
    assert_same_model(
        &load(&options.clone().with_adapter(in_memory.clone())),
        &expected,
    );
    let mut decoder = load(&options).into_decoder();
    assert!(logits(&decoder) != logits(expected.decoder()));
    decoder.load_lora(&in_memory, &()).unwrap();
    assert!(logits(&decoder) == logits(expected.decoder()));

    // An adapter knows a base that was rounded in memory as the same model on disk.
    let mut rounded = load(&options.with_weight_type(WeightType::Q8)).into_decoder();
    rounded.attach_lora(&LoraConfig::default(), 0).unwrap();
    rounded.save_lora(scratch.path("new")).unwrap();
    let config = read_json(scratch.path("new/adapter_config.json"));
    assert_eq!(config["base_model_name_or_path"], "owner/chat");
    let again = load(&LoadOptions::new(&folder).with_adapter(scratch.path("new")));
    assert!(logits(again.decoder()) == logits(&rounded));
}

#[test]
fn a_model_from_memory_is_saved_with_its_tokenizers_other_files() {
    let scratch = Scratch::new();
    let mut files = files_in(&scratch.model("chat"));
    files.push(("merges.txt".into(), b"a b".to_vec()));
    let model = load(&LoadOptions::new(Source::from_files("mine", files)));
    model.save(scratch.path("saved"), None).unwrap();
    assert_eq!(fs::read(scratch.path("saved/merges.txt")).unwrap(), b"a b");
    assert_same_model(&load(&LoadOptions::new(scratch.path("saved"))), &model);
}

#[test]
fn missing_and_damaged_files_are_refused_by_name() {
    let scratch = Scratch::new();
    // The name is that of a whole folder on disk, which must not fill the gaps.
    let folder = scratch.model("qwen3");
    let open = |source| Pretrained::load(&LoadOptions::new(source), &device(), &());
    for name in [
        "config.json",
        "tokenizer.json",
        "model-00002-of-00003.safetensors",
    ] {
        let mut files = files_in(&folder);
        let index = files
            .iter()
            .position(|(own, _)| own == Path::new(name))
            .unwrap();
        files[index].1.truncate(100);
        assert_refused(open(Source::from_files(&folder, files.clone())), &[name]);
        files.remove(index);
        assert_refused(open(Source::from_files(&folder, files)), &[name]);
    }
    assert_refused(
        open(Source::from_gguf("mine", b"GGU")),
        &["mine", "not GGUF"],
    );
    assert_refused(
        open(Source::from_files("", files_in(&folder))),
        &["need a name"],
    );
}
