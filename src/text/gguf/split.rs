//! How a byte-level tokenizer splits a text before it merges. A file only names the way.

use serde_json::{Value, json};

use super::vocabulary::SPLIT;
use crate::error::Result;
use crate::json::{Fields, required};

const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN2: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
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

static SPLITS: [Split; 7] = [
    split(&["gpt-2", "olmo", "mpt", "phi-2"], Words::Gpt2, false),
    split(&["smollm", "refact", "starcoder"], Words::Digits, false),
    split(
        &["llama-bpe", "llama3", "llama-v3"],
        Words::Pattern(LLAMA3),
        true,
    ),
    split(&["dbrx", "smaug-bpe"], Words::Pattern(LLAMA3), false),
    split(&["qwen2", "deepseek-r1-qwen"], Words::Pattern(QWEN2), false),
    split(&["tekken"], Words::Pattern(TEKKEN), true),
    split(&["gpt-4o"], Words::Pattern(GPT4O), false),
];

impl Split {
    /// Whether llama.cpp adds a start token where a file does not say. It does for the same names.
    pub(super) fn adds_start(&self) -> bool {
        self.ignores_merges
    }

    pub(super) fn of_file(metadata: &Fields) -> Result<&'static Self> {
        let name = required(SPLIT, |key| metadata.text(key))?;
        let found = SPLITS.iter().find(|split| split.names.contains(&name));
        found.ok_or_else(|| {
            let known = SPLITS
                .each_ref()
                .map(|split| split.names.join(", "))
                .join(", ");
            let reason = format!("this way to split text is not supported; these are: {known}");
            metadata.refuse(SPLIT, &reason)
        })
    }

    /// The one that does what a `pre_tokenizer` of `tokenizer.json` does.
    pub(super) fn matching(pre_tokenizer: &Value, ignores_merges: bool) -> Option<&'static Self> {
        let steps = match pre_tokenizer["pretokenizers"].as_array() {
            Some(steps) => steps.as_slice(),
            None => std::slice::from_ref(pre_tokenizer),
        };
        let (last, before) = steps.split_last()?;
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
        let bytes = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex});
        let steps = match self.words {
            Words::Gpt2 => return bytes(true),
            Words::Digits => [
                json!({"type": "Digits", "individual_digits": true}),
                bytes(true),
            ],
            Words::Pattern(pattern) => [
                json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
                bytes(false),
            ],
        };
        json!({"type": "Sequence", "pretokenizers": steps})
    }
}
