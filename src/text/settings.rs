//! What transformers does to a `tokenizer.json` because of the files beside it.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper};

use crate::error::{Result, excerpt, invalid};
use crate::formats::ModelFiles;
use crate::json::Fields;

pub(super) const SETTINGS: &str = "tokenizer_config.json";
const ADDED: &str = "added_tokens_decoder";
const LISTS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];
/// transformers takes these families' `tokenizer.json` as it is, whichever class it names.
const CLASS_IS_IGNORED: [&str; 7] = [
    "granite",
    "granitemoehybrid",
    "ministral3",
    "mistral",
    "mistral3",
    "olmo2",
    "phi3",
];
/// How Qwen's tokenizers split a text into words. The later one keeps combining marks with their letters.
pub(super) const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub(super) const QWEN35: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Reads `tokenizer_config.json`. One that does not list the added tokens is from a time when the
/// special ones had a file of their own, which then counts for more.
pub(super) fn read(files: &ModelFiles) -> Result<Fields> {
    let mut settings = files.fields(SETTINGS)?;
    let is_old = !settings.has(ADDED);
    for (name, token) in files.fields("special_tokens_map.json")?.0 {
        if is_old || (name.ends_with("_token") && settings.get(&name).is_none()) {
            settings.set(&name, in_settings_form(token));
        }
    }
    Ok(settings)
}

/// `tokenizer_config.json` marks a token that is more than its text.
fn in_settings_form(mut token: Value) -> Value {
    match &mut token {
        Value::Array(list) => return list.drain(..).map(in_settings_form).collect(),
        Value::Object(entry) if entry.contains_key("content") => {
            entry.insert("__type".to_owned(), "AddedToken".into());
        }
        _ => {}
    }
    token
}

/// The special tokens that have names, such as `eos_token`.
pub(super) fn named_tokens(settings: &Fields) -> impl Iterator<Item = (&str, &Value)> {
    let usual = settings
        .0
        .iter()
        .filter(|(name, _)| name.ends_with("_token"));
    let own = settings.get(LISTS[0]).and_then(Value::as_object);
    usual
        .chain(own.into_iter().flatten())
        .map(|(name, token)| (name.as_str(), token))
}

/// A token is given as its text, or as an object that holds it.
pub(super) fn token_text(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// Applies the settings in `files`. Returns whether that changed anything.
pub(super) fn apply(
    tokenizer: &mut tokenizers::Tokenizer,
    settings: &Fields,
    files: &ModelFiles,
) -> Result<bool> {
    let config = files.fields("config.json")?;
    let family = config.text("model_type")?.unwrap_or_default();
    let class = settings.text("tokenizer_class")?.unwrap_or_default();
    let before = steps(tokenizer);
    match class.trim_end_matches("Fast") {
        _ if CLASS_IS_IGNORED.contains(&family) => {}
        _ if family == "qwen3_5" || class.starts_with("Qwen3_5") => split_as_qwen35(tokenizer),
        "LlamaTokenizer" if !before.to_string().contains("ByteLevel") => {
            rebuild_as_llama(tokenizer, settings)?;
        }
        "GPT2Tokenizer" | "Qwen2Tokenizer" => {
            let prefix_space = settings.flag("add_prefix_space")?.unwrap_or(false);
            if let Some(mut step) = tokenizer.get_pre_tokenizer().cloned() {
                set_prefix_space(&mut step, prefix_space);
                tokenizer.with_pre_tokenizer(Some(step));
            }
        }
        _ => {}
    }
    tokenizer.set_encode_special_tokens(settings.flag("split_special_tokens")?.unwrap_or(false));

    let tokens = tokens_to_add(tokenizer, settings, files)?;
    let changed = !tokens.is_empty() || steps(tokenizer) != before;
    if !tokens.is_empty() {
        tokenizer
            .add_tokens(tokens)
            .map_err(|error| invalid!("cannot add its tokens: {error}"))?;
    }
    Ok(changed)
}

/// What happens to a text before and after the vocabulary.
fn steps(tokenizer: &tokenizers::Tokenizer) -> Value {
    json!([
        tokenizer.get_normalizer(),
        tokenizer.get_pre_tokenizer(),
        tokenizer.get_decoder()
    ])
}

/// This class keeps only the file's vocabulary. Unless it is `legacy`, it marks the start of a text
/// with `▁`, and not the start of each piece between special tokens.
fn rebuild_as_llama(tokenizer: &mut tokenizers::Tokenizer, settings: &Fields) -> Result<()> {
    let prefix_space = settings.flag("add_prefix_space")?.unwrap_or(true);
    let scheme = if !prefix_space {
        PrependScheme::Never
    } else if settings.flag("legacy")? == Some(true) {
        PrependScheme::Always
    } else {
        PrependScheme::First
    };
    let decoder: DecoderWrapper =
        serde_json::from_value(sentencepiece_decoder(prefix_space)).expect("a valid decoder");
    tokenizer
        .with_normalizer(None::<NormalizerWrapper>)
        .map_err(|error| invalid!("{error}"))?
        .with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)))
        .with_decoder(Some(decoder));
    Ok(())
}

/// transformers has the pattern in its code, so it does not notice a file that was saved with Qwen2's.
fn split_as_qwen35(tokenizer: &mut tokenizers::Tokenizer) {
    let mut step = json!(tokenizer.get_pre_tokenizer());
    let pattern = step.pointer_mut("/pretokenizers/0/pattern/Regex");
    if let Some(pattern) = pattern.filter(|own| **own == QWEN2) {
        *pattern = QWEN35.into();
        let step: PreTokenizerWrapper = serde_json::from_value(step).expect("a valid pattern");
        tokenizer.with_pre_tokenizer(Some(step));
    }
}

/// SentencePiece's decoder, as `tokenizer.json` spells it.
pub(super) fn sentencepiece_decoder(prefix_space: bool) -> Value {
    let mut decoders = vec![
        json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if prefix_space {
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    json!({"type": "Sequence", "decoders": decoders})
}

/// The byte-level pre-tokenizer or decoder, as `tokenizer.json` spells it.
pub(super) fn byte_level_step(use_regex: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex})
}

fn set_prefix_space(step: &mut PreTokenizerWrapper, prefix_space: bool) {
    match step {
        PreTokenizerWrapper::ByteLevel(bytes) => bytes.add_prefix_space = prefix_space,
        PreTokenizerWrapper::Sequence(steps) => {
            for step in steps.as_mut() {
                set_prefix_space(step, prefix_space);
            }
        }
        _ => {}
    }
}

/// The tokens that the settings have otherwise than `tokenizer`, in the order that gives new ones
/// their ids.
fn tokens_to_add(
    tokenizer: &tokenizers::Tokenizer,
    settings: &Fields,
    files: &ModelFiles,
) -> Result<Vec<AddedToken>> {
    let added = tokenizer.get_added_vocabulary();
    let mut specials = Vec::from_iter(named_tokens(settings).map(|(_, token)| token));
    let lists = LISTS.map(|key| settings.get(key).and_then(Value::as_array));
    let list = lists.into_iter().flatten().find(|list| !list.is_empty());
    specials.extend(list.into_iter().flatten());

    let mut listed = BTreeMap::new();
    let old_file = "added_tokens.json";
    if let Some(Value::Object(entries)) = settings.get(ADDED) {
        for (id, entry) in entries {
            let (Ok(id), Some(token)) = (id.parse::<u32>(), added_token(entry, false)) else {
                return Err(invalid!("{ADDED:?} has a faulty entry {:?}", excerpt(id)));
            };
            listed.insert(id, token);
        }
    } else if files.has(old_file) {
        for (text, id) in files.json::<BTreeMap<String, u32>>(old_file)? {
            let special = specials
                .iter()
                .any(|token| token_text(token) == Some(&text));
            if !added.get_added_tokens_decoder().contains_key(&id) {
                listed.insert(id, AddedToken::from(text, special));
            }
        }
    }
    listed.retain(|id, token| added.get_added_tokens_decoder().get(id) != Some(token));

    let mut tokens = Vec::from_iter(listed.into_values());
    for special in specials
        .into_iter()
        .filter_map(|token| added_token(token, true))
    {
        let known = added.get_vocab().contains_key(&special.content)
            || tokens.iter().any(|token| token.content == special.content);
        if !known && !special.content.is_empty() {
            tokens.push(special);
        }
    }
    Ok(tokens)
}

fn added_token(entry: &Value, is_special: bool) -> Option<AddedToken> {
    let special = is_special || entry["special"] == true;
    let token = AddedToken::from(token_text(entry)?, special)
        .single_word(entry["single_word"] == true)
        .lstrip(entry["lstrip"] == true)
        .rstrip(entry["rstrip"] == true)
        .normalized(entry["normalized"].as_bool().unwrap_or(!special));
    Some(token)
}
