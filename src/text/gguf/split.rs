//! How a byte-level tokenizer splits a text before it merges. A GGUF file holds only the name of
//! this pre-tokenizer.

use itertools::Itertools;
use serde_json::{Value, json};

use super::vocabulary::SPLIT;
use crate::error::Result;
use crate::json::{Fields, required};
use crate::text::settings::{QWEN2, QWEN35, byte_level_step};

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Clone, Copy, PartialEq)]
enum Words {
    /// By GPT-2's pattern.
    Gpt2,
    /// The same, after each digit has been set apart.
    Digits,
    Pattern(&'static str),
}

pub(super) struct Split {
    /// llama.cpp's names for it. An export writes the first.
    pub(super) names: &'static [&'static str],
    words: Words,
    /// Whether a word that is a token is taken whole.
    pub(super) ignores_merges: bool,
}

const fn split(names: &'static [&'static str], words: Words, ignores_merges: bool) -> Split {
    Split {
        names,
        words,
        ignores_merges,
    }
}

static SPLITS: [Split; 8] = [
    split(&["gpt-2", "olmo", "mpt", "phi-2"], Words::Gpt2, false),
    split(&["smollm", "refact", "starcoder"], Words::Digits, false),
    split(
        &["llama-bpe", "llama3", "llama-v3", "lfm2"],
        Words::Pattern(LLAMA3),
        true,
    ),
    split(&["dbrx", "smaug-bpe"], Words::Pattern(LLAMA3), false),
    split(&["qwen2", "deepseek-r1-qwen"], Words::Pattern(QWEN2), false),
    split(&["qwen35"], Words::Pattern(QWEN35), false),
    split(&["tekken"], Words::Pattern(TEKKEN), true),
    split(&["gpt-4o"], Words::Pattern(GPT4O), false),
];

impl Split {
    pub(super) fn of_file(metadata: &Fields, merges: &[[&str; 2]]) -> Result<&'static Self> {
        let mut name = required(SPLIT, |key| metadata.text(key))?;
        if name == "default" {
            let reason = "the file does not say how to split text; convert the model again with llama.cpp's converter";
            name = shown_by(merges).ok_or_else(|| metadata.refuse(SPLIT, reason))?;
        }
        let found = SPLITS.iter().find(|split| split.names.contains(&name));
        found.ok_or_else(|| {
            let known = SPLITS.iter().flat_map(|split| split.names).join(", ");
            let reason = format!("this way to split text is not supported; these are: {known}");
            metadata.refuse(SPLIT, &reason)
        })
    }

    /// The one that does what a `pre_tokenizer` of `tokenizer.json` does.
    pub(super) fn matching(pre_tokenizer: &Value, ignores_merges: bool) -> Option<&'static Self> {
        let (last, before) = steps_of(pre_tokenizer, "pretokenizers").split_last()?;
        if last["type"] != "ByteLevel" || last["add_prefix_space"] == true {
            return None;
        }
        let uses_gpt2 = last["use_regex"] != false;
        let fits = |words: Words| match (words, before) {
            (Words::Gpt2, []) => uses_gpt2,
            (Words::Digits, [step]) => uses_gpt2 && step["individual_digits"] == true,
            (Words::Pattern(pattern), [step]) => {
                // Each pattern matches all of any text, so these two are the same.
                let keeps_matches = step["behavior"] == "Isolated"
                    || (step["behavior"] == "Removed" && step["invert"] == true);
                !uses_gpt2 && keeps_matches && step["pattern"]["Regex"] == pattern
            }
            _ => false,
        };
        let mut fitting = SPLITS.iter().filter(|split| fits(split.words));
        let first = fitting.clone().next();
        // Where only the other choice exists, the comparison of tokens decides.
        fitting
            .find(|split| split.ignores_merges == ignores_merges)
            .or(first)
    }

    /// As `tokenizer.json` spells it.
    pub(super) fn pre_tokenizer(&self) -> Value {
        let steps = match self.words {
            Words::Gpt2 => return byte_level_step(true),
            Words::Digits => [
                json!({"type": "Digits", "individual_digits": true}),
                byte_level_step(true),
            ],
            Words::Pattern(pattern) => [
                json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
                byte_level_step(false),
            ],
        };
        json!({"type": "Sequence", "pretokenizers": steps})
    }
}

/// The steps of a part of `tokenizer.json`, which is one step or lists them under `key`.
pub(super) fn steps_of<'a>(part: &'a Value, key: &str) -> &'a [Value] {
    let listed = part[key].as_array();
    listed.map_or(std::slice::from_ref(part), Vec::as_slice)
}

/// The way to split that `merges` were learned under, if they show it. Ollama's converter names
/// none for the two that use GPT-2's pattern, under which punctuation joins no letter or line end.
fn shown_by(merges: &[[&str; 2]]) -> Option<&'static str> {
    const LINE_END: char = 'Ċ';
    let mut joins_digits = false;
    for [left, right] in merges {
        let (before, after) = (left.chars().last()?, right.chars().next()?);
        let is_punctuation = before.is_ascii_punctuation() && before != '\'';
        if is_punctuation && (after.is_ascii_alphabetic() || after == LINE_END) {
            return None;
        }
        joins_digits |= after.is_ascii_digit();
    }
    Some(if joins_digits { "gpt-2" } else { "smollm" })
}
