//! From a file's keys to the `tokenizer.json` that gives llama.cpp's tokens.

use serde_json::{Map, Value, json};

use super::sentencepiece::{self, SPACE};
use super::split::Split;
use super::vocabulary::{
    ADDS_END, ADDS_SPACE, ADDS_START, BYTE_LEVEL, END, MERGES, MODEL, NAME, PADDING, SCORES,
    SENTENCEPIECE, START, TEMPLATE, TOOL_TEMPLATE, TokenType, UNKNOWN, Vocabulary, strips_after,
};
use crate::error::{Result, ensure, excerpt, invalid};
use crate::json::{Fields, required};
use crate::text::{ChatTemplate, Tokenizer};

const WHOLE: &str = "tokenizer.huggingface.json";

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
        let tokenizer = match metadata.text(WHOLE)? {
            Some(whole) => Self::from_json(whole, settings)?,
            None => {
                let json = tokenizer_json(metadata, &vocabulary)?.to_string();
                Self::from_json(&json, settings)?
            }
        };
        let Some(source) = metadata.text(TEMPLATE)? else {
            return Ok(tokenizer);
        };
        let for_tools = metadata.text(TOOL_TEMPLATE)?.map(ChatTemplate::new);
        Ok(tokenizer.with_template(ChatTemplate::new(source).with_tool_template(for_tools)))
    }
}

fn tokenizer_json(metadata: &Fields, vocabulary: &Vocabulary) -> Result<Value> {
    let (mut description, adds_start) = match required(MODEL, |key| metadata.text(key))? {
        BYTE_LEVEL => {
            let split = Split::of_file(metadata)?;
            (byte_level(metadata, split)?, split.adds_start())
        }
        SENTENCEPIECE => (sentencepiece(metadata, vocabulary)?, true),
        _ => {
            let reason = "this tokenizer is not supported; gpt2 and llama are";
            return Err(metadata.refuse(MODEL, reason));
        }
    };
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

    let adds_start = metadata.flag(ADDS_START)?.unwrap_or(adds_start);
    let adds_end = metadata.flag(ADDS_END)?.unwrap_or(false);
    let start = vocabulary.named(metadata, START)?.filter(|_| adds_start);
    let end = vocabulary.named(metadata, END)?.filter(|_| adds_end);
    description["post_processor"] = wrapping(start, end);
    Ok(description)
}

fn byte_level(metadata: &Fields, split: &Split) -> Result<Value> {
    let mut merges = Vec::new();
    for merge in required(MERGES, |key| metadata.texts(key))? {
        let pair = merge.split_once(' ');
        merges.push(
            pair.ok_or_else(|| invalid!("the merge {:?} is not two tokens", excerpt(merge)))?,
        );
    }
    Ok(json!({
        "version": "1.0",
        "pre_tokenizer": split.pre_tokenizer(),
        "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
        "model": {"type": "BPE", "merges": merges, "ignore_merges": split.ignores_merges},
    }))
}

fn sentencepiece(metadata: &Fields, vocabulary: &Vocabulary) -> Result<Value> {
    let scores = required(SCORES, |key| metadata.numbers(key))?;
    ensure!(
        scores.len() >= vocabulary.tokens.len(),
        "there are {} tokens, but {SCORES:?} has {} entries",
        vocabulary.tokens.len(),
        scores.len()
    );
    let mut normalizers =
        vec![json!({"type": "Replace", "pattern": {"String": " "}, "content": SPACE})];
    let mut decoders = vec![
        json!({"type": "Replace", "pattern": {"String": SPACE}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if metadata.flag(ADDS_SPACE)?.unwrap_or(true) {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    let unknown = vocabulary.named(metadata, UNKNOWN)?.map(|(text, _)| text);
    Ok(json!({
        "version": "1.0",
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE", "merges": sentencepiece::merges(vocabulary, &scores),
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
