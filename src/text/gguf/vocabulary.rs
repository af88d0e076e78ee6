//! The keys of a tokenizer, its list of tokens, and what their spellings say about them.

use std::collections::HashMap;

use crate::error::{Result, ensure, excerpt};
use crate::json::{Fields, required};
use crate::text::Tokenizer;

pub(super) const MODEL: &str = "tokenizer.ggml.model";
pub(super) const SPLIT: &str = "tokenizer.ggml.pre";
pub(super) const TOKENS: &str = "tokenizer.ggml.tokens";
pub(super) const TYPES: &str = "tokenizer.ggml.token_type";
pub(super) const MERGES: &str = "tokenizer.ggml.merges";
pub(super) const SCORES: &str = "tokenizer.ggml.scores";
pub(super) const START: &str = "tokenizer.ggml.bos_token_id";
pub(super) const END: &str = "tokenizer.ggml.eos_token_id";
pub(super) const UNKNOWN: &str = "tokenizer.ggml.unknown_token_id";
pub(super) const PADDING: &str = "tokenizer.ggml.padding_token_id";
pub(super) const ADDS_START: &str = "tokenizer.ggml.add_bos_token";
pub(super) const ADDS_END: &str = "tokenizer.ggml.add_eos_token";
pub(super) const ADDS_SPACE: &str = "tokenizer.ggml.add_space_prefix";
pub(super) const COMPOSES: &str = "tokenizer.ggml.normalizer.nfc";
pub(super) const TEMPLATE: &str = "tokenizer.chat_template";
pub(super) const TOOL_TEMPLATE: &str = "tokenizer.chat_template.tool_use";
pub(super) const NAME: &str = "general.name";
/// The values of [`MODEL`].
pub(super) const BYTE_LEVEL: &str = "gpt2";
pub(super) const SENTENCEPIECE: &str = "llama";
/// SentencePiece's tokens with a list of merges.
pub(super) const GEMMA4: &str = "gemma4";

/// Finding a token's merges takes time that grows with the square of its length.
const LONGEST_TOKEN: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TokenType {
    Normal = 1,
    Unknown = 2,
    Special = 3,
    /// Matched in a text as a special token is, but kept by decoding.
    Added = 4,
    /// A row of the model that no text leads to.
    Unused = 5,
    /// One byte of a character that SentencePiece has no token for.
    Byte = 6,
}

impl TokenType {
    fn from_number(number: f64) -> Self {
        match number {
            1.0 => Self::Normal,
            2.0 => Self::Unknown,
            3.0 => Self::Special,
            4.0 => Self::Added,
            6.0 => Self::Byte,
            _ => Self::Unused,
        }
    }

    /// Whether a text is cut at such a token before anything else is done to it.
    pub(super) fn is_added(self) -> bool {
        matches!(self, Self::Unknown | Self::Special | Self::Added)
    }
}

pub(super) struct Vocabulary<'a> {
    /// By id.
    pub(super) tokens: Vec<(&'a str, TokenType)>,
    /// Of the tokens that are in use.
    pub(super) ids: HashMap<&'a str, usize>,
}

impl<'a> Vocabulary<'a> {
    pub(super) fn read(metadata: &'a Fields) -> Result<Self> {
        let texts = required(TOKENS, |key| metadata.texts(key))?;
        let types = metadata.numbers(TYPES)?;
        let types = types.unwrap_or_else(|| vec![1.0; texts.len()]);
        ensure!(
            types.len() >= texts.len(),
            "there are {} tokens, but {TYPES:?} has {} entries",
            texts.len(),
            types.len()
        );
        let mut tokens = Vec::new();
        let mut ids = HashMap::new();
        for (id, (text, number)) in texts.into_iter().zip(types).enumerate() {
            let kind = match text {
                "" => TokenType::Unused,
                _ => TokenType::from_number(number),
            };
            ensure!(
                text.len() <= LONGEST_TOKEN,
                "token {id} has {} bytes, where the limit is {LONGEST_TOKEN}",
                text.len()
            );
            ensure!(
                kind == TokenType::Unused || ids.insert(text, id).is_none(),
                "the token {:?} appears twice",
                excerpt(text)
            );
            tokens.push((text, kind));
        }
        let mut vocabulary = Self { tokens, ids };
        vocabulary.find_markers(metadata)?;
        Ok(vocabulary)
    }

    /// Some converters give tokens such as `<start_of_turn>` the type of a word, and a prompt would
    /// then spell them letter by letter. A marker is known by its spelling, by a key that names it,
    /// or by being in the chat template when no merge could make it.
    fn find_markers(&mut self, metadata: &Fields) -> Result<()> {
        let templates = [metadata.text(TEMPLATE)?, metadata.text(TOOL_TEMPLATE)?];
        let named = [metadata.count(START)?, metadata.count(END)?];
        for id in 0..self.tokens.len() {
            let (text, kind) = self.tokens[id];
            if kind != TokenType::Normal || !is_bracketed(text) {
                continue;
            }
            let in_template = || templates.iter().flatten().any(|own| own.contains(text));
            if is_control(text) || named.contains(&Some(id)) {
                self.tokens[id].1 = TokenType::Special;
            } else if self.halves(text).next().is_none() && in_template() {
                self.tokens[id].1 = TokenType::Added;
            }
        }
        Ok(())
    }

    /// Every way to cut `text` into two tokens.
    pub(super) fn halves(&self, text: &'a str) -> impl Iterator<Item = [&'a str; 2]> {
        let cuts = text.char_indices().skip(1);
        cuts.map(|(at, _)| <[&str; 2]>::from(text.split_at(at)))
            .filter(|pair| pair.iter().all(|half| self.ids.contains_key(half)))
    }

    /// The text and the id of the token that `key` names, if it is in use.
    pub(super) fn named(&self, metadata: &Fields, key: &str) -> Result<Option<(&'a str, usize)>> {
        let Some(id) = metadata.count(key)? else {
            return Ok(None);
        };
        match self.tokens.get(id) {
            Some((_, TokenType::Unused)) => Ok(None),
            Some(&(text, _)) => Ok(Some((text, id))),
            // Some converters write -1 for a token that is absent.
            None if id == u32::MAX as usize => Ok(None),
            None => Err(metadata.refuse(key, "there is no such token")),
        }
    }
}

/// In a model whose name says that it is a Phi-3, llama.cpp drops the white space after most added
/// tokens.
pub(super) fn strips_after(model_name: &str, token: &str) -> bool {
    let name = model_name.to_lowercase();
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token)
}

/// llama.cpp's converter writes one end token, and llama.cpp knows the others by these spellings.
const ENDS_OF_TURNS: [&str; 13] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<end_of_utterance>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
];
/// Where a model of code has finished a file.
const ENDS_OF_FILES: [&str; 5] = [
    "<|fim_pad|>",
    "<fim_pad>",
    "<|repo_name|>",
    "<reponame>",
    "<|file_sep|>",
];
/// These end an answer only as special tokens. Qwen and Gemma have `</s>` as the tag of HTML.
const ENDS_IF_SPECIAL: [&str; 4] = ["</s>", "<eos>", "[EOS]", "[EOT]"];

/// Whether `text` is one tag, such as `<think>`, `<|user|>` or `[INST]`.
fn is_bracketed(text: &str) -> bool {
    let between = |open, close| text.strip_prefix(open)?.strip_suffix(close);
    let inside = between('<', '>').or(between('[', ']'));
    inside.is_some_and(|inside| {
        inside.contains(|c: char| c.is_ascii_alphabetic())
            && !inside.contains(['<', '>', '[', ']'])
            && !inside.starts_with("0x")
    })
}

/// Whether a tag is one that no ordinary text holds.
fn is_control(tag: &str) -> bool {
    let has_bars = tag.starts_with("<|") || tag.starts_with("<｜");
    has_bars || tag == "<start_of_turn>" || ENDS_OF_TURNS.contains(&tag)
}

impl Tokenizer {
    /// The tokens that end an answer in llama.cpp, whatever a file says.
    pub(crate) fn spelled_end_tokens(&self) -> Vec<u32> {
        let added = self.inner.get_added_vocabulary();
        let special = ENDS_IF_SPECIAL
            .iter()
            .filter(|text| added.is_special_token(text));
        let spellings = ENDS_OF_TURNS.iter().chain(&ENDS_OF_FILES).chain(special);
        spellings
            .filter_map(|text| self.inner.token_to_id(text))
            .collect()
    }
}
