//! Reading GGUF files. `tests/gguf_interop.py` has llama.cpp on the other side.

use std::fs;
use std::path::PathBuf;

use burn::tensor::Device;
use proptest::prelude::*;
use rotary_lm::{
    Checkpoint, Compute, Engine, EngineConfig, FinishReason, FloatType, GenerateConfig,
    LoadOptions, Pretrained, Request, Source, Tokenizer, WeightType,
};
use serde_json::json;

use crate::generation::script;
use crate::support::*;

/// A matrix of every type, written by the `gguf` package.
pub fn every_type() -> PathBuf {
    fixture("gguf/types.gguf")
}

/// transformers' log-probabilities of [`tokens`] under that file's values. With `int8`, what meets
/// a quantized matrix is rounded first.
fn every_type_scores(arithmetic: &str) -> Vec<f32> {
    list(&read_json(fixture("gguf/logprobs.json"))[arithmetic])
}

fn open(bytes: &[u8]) -> rotary_lm::Result<Pretrained> {
    let scratch = Scratch::new();
    let options = LoadOptions::new(scratch.write("model.gguf", bytes));
    Pretrained::load(&options, &device(), &())
}

/// The fixture, with the bytes from `skip` after the first `text` overwritten.
fn patched(text: &str, skip: usize, new: &[u8]) -> Vec<u8> {
    let mut bytes = fs::read(every_type()).unwrap();
    let at = bytes
        .windows(text.len())
        .position(|own| own == text.as_bytes());
    bytes[at.unwrap() + text.len() + skip..][..new.len()].copy_from_slice(new);
    bytes
}

#[test]
fn every_type_has_the_values_of_the_gguf_package() {
    let expected = read_tensors(fixture("gguf/types.safetensors"));
    let checkpoint = Checkpoint::open(&Source::new(every_type()), &()).unwrap();
    let frozen = checkpoint.load(WeightType::Auto, &device()).unwrap();
    assert_same_tensors(&weights(&frozen), &expected, 0.0);
    let trainable = checkpoint.load_trainable(&device()).unwrap();
    assert_same_tensors(&weights(&trainable), &expected, 0.0);
}

/// A whole pass and a short one, which take different kernels.
pub fn gguf_types(device: &Device) {
    let mut model = decoder(&every_type(), device).unwrap();
    model.set_compute(Compute::F32);
    let expected = every_type_scores("f32");
    assert_scores(&model, &expected, "whole");
    let short = model.log_probs(&tokens()[..3]).unwrap();
    assert_close(&short, &expected[..2], PARITY, "short");
}

#[test]
fn in_integers_it_has_transformers_scores_of_rounded_activations() {
    let model = decoder(&every_type(), &device()).unwrap();
    let found = model.log_probs(&tokens()).unwrap();
    // An activation on the edge between two integers may round either way. Unrounded ones are 0.07 off.
    assert_close(&found, &every_type_scores("int8"), 0.03, "int8");
}

#[test]
fn converted_to_f16_it_stays_near_transformers() {
    let options = LoadOptions::new(every_type());
    let model = load(&options.with_weight_type(WeightType::Float(FloatType::F16)));
    let found = model.decoder().log_probs(&tokens()).unwrap();
    assert_close(&found, &every_type_scores("f32"), 0.02, "f16");
}

#[test]
fn sentencepiece_merges_the_highest_score_first() {
    let tokenizer = Tokenizer::open(&Source::new(every_type()), &()).unwrap();
    // "bc" outscores "ab", which outscores "▁a". An unknown character is token 0.
    let [start, space, ab, bc, space_a] = [1, 3, 30, 31, 32];
    assert_eq!(tokenizer.encode("abc").unwrap(), [start, space_a, bc]);
    assert_eq!(tokenizer.encode("ab?").unwrap(), [start, space, ab, 0]);
    assert_eq!(
        tokenizer.encode("a</s>a").unwrap(),
        [start, space_a, 2, space_a]
    );
    assert_eq!(
        tokenizer
            .decode(&[start, space_a, bc, 60, space, ab])
            .unwrap(),
        "abc ab"
    );
}

/// `LLAMA_CPP_MODELS` is the folder `models` of llama.cpp's source.
#[test]
#[ignore = "needs llama.cpp's test vocabularies"]
fn llama_cpps_test_vocabularies() {
    let folder = PathBuf::from(std::env::var_os("LLAMA_CPP_MODELS").unwrap());
    for name in [
        "llama-spm",
        "llama-bpe",
        "phi-3",
        "qwen2",
        "gpt-2",
        "refact",
        "starcoder",
        "mpt",
    ] {
        let path = |ending: &str| folder.join(format!("ggml-vocab-{name}.gguf{ending}"));
        let tokenizer = Tokenizer::open(&Source::new(path("")), &()).unwrap();
        let start = tokenizer.encode("").unwrap();
        let [texts, lines] =
            [".inp", ".out"].map(|ending| fs::read_to_string(path(ending)).unwrap());
        let texts = Vec::from_iter(texts.split_terminator("\n__ggml_vocab_test__\n"));
        assert!(texts.len() > 40 && texts.len() == lines.lines().count());
        for (text, line) in texts.into_iter().zip(lines.lines()) {
            let expected = line.split_whitespace().map(|id| id.parse::<u32>().unwrap());
            let found = tokenizer.encode(text).unwrap();
            assert_eq!(
                found[start.len()..],
                Vec::from_iter(expected),
                "{name}: {text:?}"
            );
        }
    }
}

/// One Gemma 3, as `tests/fixtures/make/converters.py` has each converter write it.
#[test]
fn every_converters_file_has_transformers_tokens_and_scores() {
    let expected = read_json(fixture("gguf/converters.json"));
    let [eos, end_of_turn, eom, done] = [1, 4, 5, 6];
    for name in [
        "llama-cpp",
        "listed-heads",
        "untyped",
        "ollama",
        "ollama-merges",
        "ollama-old",
    ] {
        let model = load(&LoadOptions::new(fixture(&format!("gguf/{name}.gguf"))));
        assert_scores(model.decoder(), &list(&expected["logprobs"]), name);
        let prompt = model.prompt(text(&expected["prompt"]), None).unwrap();
        assert_eq!(prompt, list::<u32>(&expected["prompt_tokens"]), "{name}");
        assert_eq!(model.tokenizer().encode("b").unwrap(), [2, 14], "{name}");

        // The file names `<eos>`, and Ollama's list `<done>` too. `</s>` is HTML here.
        let mut ends = vec![eos, end_of_turn, eom];
        ends.extend(["ollama", "ollama-merges"].contains(&name).then_some(done));
        let config = GenerateConfig::new().with_max_tokens(2);
        let requests =
            (0..10).map(|id| Request::new(vec![2], config.clone()).with_hook(script(&[id; 2])));
        let mut engine = Engine::new(&model, EngineConfig::new()).unwrap();
        let answers = engine.complete(requests.collect(), &mut |_, _| {}, &());
        let stopped = answers
            .unwrap()
            .into_iter()
            .filter(|own| own.finish_reason == FinishReason::Stop);
        assert_eq!(
            Vec::from_iter(stopped.map(|own| own.tokens[0])),
            ends,
            "{name}"
        );
    }
}

#[test]
fn a_file_that_names_no_way_to_split_text_is_judged_by_its_merges() {
    let tokenizer = |text: &str| {
        let scratch = Scratch::new();
        let own = Tokenizer::train_bpe(&[text.repeat(9)], 270).unwrap();
        let config = rotary_lm::MultiHeadAttentionConfig::new(8, 2);
        let decoder = rotary_lm::DecoderConfig::new(270, 1, 8, config).init(0, &device());
        let model = Pretrained::new(decoder.unwrap(), own.clone()).unwrap();
        let path = scratch.path("a.gguf");
        model
            .export_gguf(&path, rotary_lm::GgufType::F16, &())
            .unwrap();
        (own, fs::read(path).unwrap())
    };
    let replace = |bytes: &mut Vec<u8>, old: &[u8], new: &[u8]| {
        let at = bytes.windows(old.len()).position(|own| own == old).unwrap();
        bytes.splice(at..at + old.len(), new.iter().copied());
    };
    let unnamed = |mut bytes: Vec<u8>| {
        // Two more bytes here, and two fewer in a key that nothing reads.
        replace(
            &mut bytes,
            b"\x05\0\0\0\0\0\0\0gpt-2",
            b"\x07\0\0\0\0\0\0\0default",
        );
        replace(
            &mut bytes,
            b"\x11\0\0\0\0\0\0\0general.file_type",
            b"\x0f\0\0\0\0\0\0\0general.file_ty",
        );
        bytes
    };
    let (own, bytes) = tokenizer("at 1900 it's 19 ");
    let mut bytes = unnamed(bytes);
    let text = "it's  1900.";
    assert_eq!(
        open(&bytes).unwrap().tokenizer().encode(text).unwrap(),
        own.encode(text).unwrap()
    );
    replace(&mut bytes, b"\0a t", b"\0( t");
    assert_refused(open(&bytes), &["does not say how to split"]);
}

#[test]
fn layers_of_different_sizes_are_refused() {
    let mut bytes = fs::read(fixture("gguf/listed-heads.gguf")).unwrap();
    let key = b"head_count_kv";
    let at = bytes.windows(key.len()).position(|own| own == key).unwrap();
    // After the key come the type of a list, that of its values, and its length.
    bytes[at + key.len() + 16] = 2;
    assert_refused(open(&bytes), &["head_count_kv", "[2,1]", "every layer"]);
}

#[test]
fn a_lying_file_is_refused_by_its_cause() {
    let huge = &(1_u64 << 60).to_le_bytes()[..];
    // After a tensor's name come its number of axes, the two sizes, its type and its offset.
    let query = "blk.0.attn_q.weight";
    let cases: [(Vec<u8>, &[&str]); 16] = [
        (Vec::new(), &["truncated or not GGUF"]),
        (b"<html>".to_vec(), &["not GGUF"]),
        (b"version https://git-lfs".to_vec(), &["git lfs pull"]),
        (patched("GGUF", 0, &[1]), &["version 1"]),
        (patched("GGUF", 0, &[0, 0, 0, 3]), &["big-endian"]),
        (patched("GGUF", 4, huge), &["claims", "tensors"]),
        (patched("GGUF", 20, huge), &["claims", "bytes of text"]),
        (
            patched("tokenizer.ggml.tokens", 8, huge),
            &["tokenizer.ggml.tokens", "claims"],
        ),
        (
            patched("general.architecture", 12, b"mamba"),
            &["mamba", "not supported", "qwen3"],
        ),
        (patched("llama.block_count", 4, &[0, 0, 0, 64]), &["layers"]),
        (
            patched("llama.block_count", 4, &[1]),
            &["blk.1.attn_q.weight", "not supported"],
        ),
        (
            patched("llama.feed_forward_length", 4, &[0, 0, 1]),
            &["blk.0.ffn_gate.weight", "expected"],
        ),
        (patched(query, 20, &[11]), &[query, "Q3_K is not supported"]),
        (patched(query, 12, huge), &[query, "shape"]),
        (patched(query, 24, &[0; 8]), &["overlaps"]),
        (
            patched("tokenizer.ggml.model", 12, b"bert!"),
            &["bert!", "not supported"],
        ),
    ];
    for (bytes, words) in cases {
        assert_refused(open(&bytes), &[&["model.gguf"], words].concat());
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn a_truncated_file_is_refused(len in prop_oneof![0..3000_usize, 3000..40_000_usize]) {
        assert_refused(open(&fs::read(every_type()).unwrap()[..len]), &["truncated"]);
    }

    #[test]
    fn a_damaged_header_is_refused_or_still_scores(at in 0..3000_usize, byte: u8) {
        let mut bytes = fs::read(every_type()).unwrap();
        bytes[at] = byte;
        match open(&bytes).and_then(|model| model.decoder().log_probs(&[1, 2])) {
            Ok(scores) => prop_assert_eq!(scores.len(), 1),
            Err(error) => prop_assert!(!error.to_string().is_empty()),
        }
    }
}

#[test]
fn a_file_is_known_by_its_content_and_ignores_its_neighbours() {
    let scratch = Scratch::new();
    scratch.write("blobs/generation_config.json", "not JSON");
    scratch.write("blobs/chat_template.jinja", "{{ messages }}");
    scratch.write("blobs/sha256-0a1b", fs::read(every_type()).unwrap());
    let summary = scratch.run("inspect -m blobs/sha256-0a1b --json").json();
    assert_eq!(summary["chat_template"], false);
    assert_eq!(summary["stored_blocks"].as_array().unwrap().len(), 10);
    let answer = scratch
        .run("generate -m blobs/sha256-0a1b -p abc -n 2 --json")
        .json();
    assert_eq!(answer["prompt_tokens"], json!([1, 32, 31]));

    scratch
        .run("generate -m blobs/typo.gguf -p a")
        .refused(&["no such file"]);
    scratch
        .run("generate --adapter blobs/sha256-0a1b -p a")
        .refused(&["PEFT folder"]);
}

#[test]
fn a_quantized_file_is_a_base_for_lora() {
    let scratch = Scratch::new();
    scratch.write("base.gguf", fs::read(every_type()).unwrap());
    scratch.write("text.txt", "abc ab the sea ".repeat(20));
    let loss = |model: &str| {
        let report = scratch
            .run(&format!("perplexity {model} --data text.txt --json"))
            .json();
        report["perplexity"].as_f64().unwrap().ln()
    };
    let steps = "--steps 6 --lr 0.01 --seq-len 32 --batch-size 1 --valid-fraction 0";
    scratch
        .run(&format!(
            "finetune -m base.gguf --data text.txt {steps} --out lora"
        ))
        .ok();
    let tuned = loss("--adapter lora --compute f32");
    assert!(tuned < loss("-m base.gguf") - 0.3);

    scratch.run("merge --adapter lora --out merged").ok();
    assert!((loss("-m merged") - tuned).abs() < 1e-4);
}
