//! The keys of a tokenizer, and its list of tokens.

use std::collections::HashMap;

use crate::error::{Result, ensure, excerpt};
use crate::json::{Fields, required};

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
pub(super) const TEMPLATE: &str = "tokenizer.chat_template";
pub(super) const TOOL_TEMPLATE: &str = "tokenizer.chat_template.tool_use";
pub(super) const NAME: &str = "general.name";
/// The values of [`MODEL`].
pub(super) const BYTE_LEVEL: &str = "gpt2";
pub(super) const SENTENCEPIECE: &str = "llama";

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
        let others = [
            Self::Normal,
            Self::Unknown,
            Self::Special,
            Self::Added,
            Self::Byte,
        ];
        let found = others
            .into_iter()
            .find(|&own| f64::from(own as i32) == number);
        found.unwrap_or(Self::Unused)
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
        Ok(Self { tokens, ids })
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
