//! From a file's keys to the `tokenizer.json` that gives llama.cpp's tokens.

use serde_json::{Map, Value, json};

use super::prompting::without_preamble;
use super::sentencepiece::{self, SPACE};
use super::split::Split;
use super::vocabulary::{
    ADDS_END, ADDS_SPACE, ADDS_START, BYTE_LEVEL, COMPOSES, END, GEMMA4, MERGES, MODEL, NAME,
    PADDING, SENTENCEPIECE, START, TEMPLATE, TOOL_TEMPLATE, TokenType, UNKNOWN, Vocabulary,
    strips_after,
};
use crate::error::{Result, excerpt, invalid};
use crate::json::{Fields, required};
use crate::text::settings::{byte_level_step, sentencepiece_decoder};
use crate::text::{ChatTemplate, Tokenizer};

const WHOLE: &str = "tokenizer.huggingface.json";
const NOT_SUPPORTED: [&str; 3] = [
    "tokenizer.ggml.normalizer.lowercase",
    "tokenizer.ggml.normalizer.strip_accents",
    "tokenizer.ggml.metaspace.prepend_scheme",
];

impl Tokenizer {
    pub(in crate::text) fn from_gguf(metadata: &Fields) -> Result<Self> {
        let vocabulary = Vocabulary::read(metadata)?;
        let mut settings = Fields::default();
        settings.set("clean_up_tokenization_spaces", false);
        for (key, name) in [
            (START, "bos_token"),
            (END, "eos_token"),
            (UNKNOWN, "unk_token"),
            (PADDING, "pad_token"),
        ] {
            if let Some((text, _)) = vocabulary.named(metadata, key)? {
                settings.set(name, text);
            }
        }
        let json = match metadata.text(WHOLE)? {
            Some(whole) => whole.to_owned(),
            None => tokenizer_json(metadata, &vocabulary)?.to_string(),
        };
        let tokenizer = Self::from_json(&json, settings)?;
        let Some(source) = metadata.text(TEMPLATE)? else {
            return Ok(tokenizer);
        };
        let template = |source: &str| ChatTemplate::new(without_preamble(source));
        let for_tools = metadata.text(TOOL_TEMPLATE)?.map(template);
        Ok(tokenizer.with_template(template(source).with_tool_template(for_tools)))
    }
}

fn tokenizer_json(metadata: &Fields, vocabulary: &Vocabulary) -> Result<Value> {
    let (mut description, adds_start) = match required(MODEL, |key| metadata.text(key))? {
        // Ollama's converter gives this name to any `tokenizer.json`.
        BYTE_LEVEL if vocabulary.ids.contains_key("<0x0A>") => {
            let merges = listed_merges(metadata)?;
            (sentencepiece(metadata, vocabulary, &merges)?, true)
        }
        BYTE_LEVEL => {
            let merges = listed_merges(metadata)?;
            let split = Split::of_file(metadata, &merges)?;
            let composes = metadata.flag(COMPOSES)? == Some(true);
            let description = json!({
                "version": "1.0",
                "normalizer": composes.then(|| json!({"type": "NFC"})),
                "pre_tokenizer": split.pre_tokenizer(),
                "decoder": byte_level_step(false),
                "model": {"type": "BPE", "merges": merges, "ignore_merges": split.ignores_merges},
            });
            // Where a file does not say, llama.cpp adds a start token for the splits that ignore merges.
            (description, split.ignores_merges)
        }
        GEMMA4 => (
            sentencepiece(metadata, vocabulary, &listed_merges(metadata)?)?,
            true,
        ),
        SENTENCEPIECE => {
            let merges = sentencepiece::merges(metadata, vocabulary)?;
            (sentencepiece(metadata, vocabulary, &merges)?, true)
        }
        _ => {
            let reason = "this tokenizer is not supported; gpt2, llama and gemma4 are";
            return Err(metadata.refuse(MODEL, reason));
        }
    };
    let reason = "this setting of the tokenizer is not supported";
    metadata.ensure_off(&NOT_SUPPORTED, reason)?;
    let model_name = metadata.text(NAME)?.unwrap_or_default();
    let mut ids = Map::new();
    let mut added = Vec::new();
    for (id, &(text, kind)) in vocabulary.tokens.iter().enumerate() {
        if kind != TokenType::Unused {
            ids.insert(text.to_owned(), id.into());
        }
        if kind.is_added() {
            added.push(json!({
                "id": id, "content": text, "special": kind != TokenType::Added, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": strips_after(model_name, text),
            }));
        }
    }
    description["model"]["vocab"] = ids.into();
    description["added_tokens"] = added.into();

    // Early files of Gemma 4 say false, which llama.cpp overrides.
    let is_gemma4 = metadata.text(MODEL)? == Some(GEMMA4);
    let adds_start = is_gemma4 || metadata.flag(ADDS_START)?.unwrap_or(adds_start);
    let adds_end = metadata.flag(ADDS_END)?.unwrap_or(false);
    let start = vocabulary.named(metadata, START)?.filter(|_| adds_start);
    let end = vocabulary.named(metadata, END)?.filter(|_| adds_end);
    description["post_processor"] = wrapping(start, end);
    Ok(description)
}

fn listed_merges(metadata: &Fields) -> Result<Vec<[&str; 2]>> {
    let pair = |merge| match str::split_once(merge, ' ') {
        Some((left, right)) => Ok([left, right]),
        None => Err(invalid!("the merge {:?} is not two tokens", excerpt(merge))),
    };
    let merges = required(MERGES, |key| metadata.texts(key))?;
    merges.into_iter().map(pair).collect()
}

fn sentencepiece(
    metadata: &Fields,
    vocabulary: &Vocabulary,
    merges: &[[&str; 2]],
) -> Result<Value> {
    let mut normalizers =
        vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": SPACE})];
    // Ollama's converter leaves the key out, and Gemma has never added a space.
    let is_gemma = matches!(
        metadata.text("general.architecture")?,
        Some("gemma3" | "gemma4")
    );
    let adds_space = metadata.flag(ADDS_SPACE)?.unwrap_or(!is_gemma);
    if adds_space {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE}));
    }
    let unknown = vocabulary.named(metadata, UNKNOWN)?.map(|(text, _)| text);
    Ok(json!({
        "version": "1.0",
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": sentencepiece_decoder(adds_space),
        "model": {
            "type": "BPE", "merges": merges,
            "byte_fallback": true, "unk_token": unknown, "fuse_unk": true,
        },
    }))
}

/// The `post_processor` that puts these tokens around a text.
fn wrapping(start: Option<(&str, usize)>, end: Option<(&str, usize)>) -> Value {
    if start.is_none() && end.is_none() {
        return Value::Null;
    }
    let mut special_tokens = Map::new();
    for (text, id) in start.into_iter().chain(end) {
        let entry = json!({"id": text, "ids": [id], "tokens": [text]});
        special_tokens.insert(text.to_owned(), entry);
    }
    let piece = |(text, _): (&str, usize)| json!({"SpecialToken": {"id": text, "type_id": 0}});
    let around = |name: &str| {
        let mut pieces = Vec::from_iter(start.map(piece));
        pieces.push(json!({"Sequence": {"id": name, "type_id": 0}}));
        pieces.extend(end.map(piece));
        pieces
    };
    let pair = [around("A"), around("B")].concat();
    json!({"type": "TemplateProcessing", "single": around("A"), "pair": pair, "special_tokens": special_tokens})
}
