//! The tokens that mark a text's structure, and tokenizing next to them.

use super::tokenizer::Tokenizer;
use crate::error::Result;

impl Tokenizer {
    /// The spelling of an added token, such as `<|im_end|>`, unless it is only white space.
    pub(crate) fn marker(&self, id: u32) -> Option<&str> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let text = added.get(&id)?.content.as_str();
        (!text.trim().is_empty()).then_some(text)
    }

    /// The markers that `text` spells, in order.
    pub(crate) fn markers_in(&self, text: &str) -> Vec<u32> {
        let mut ids = self.encode_plain(text).unwrap_or_default();
        ids.retain(|&id| self.marker(id).is_some_and(|marker| text.contains(marker)));
        ids
    }

    /// The spellings of the special tokens, which decoding drops.
    pub(crate) fn special_spellings(&self) -> Vec<&str> {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let special = added.values().filter(|token| token.special);
        special.map(|token| token.content.as_str()).collect()
    }

    /// The ids of a text that a model is to go on from. Unlike [`Tokenizer::encode`], it adds no
    /// end token, and no start token to a text that has its own.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let (start, _) = self.wrapping()?;
        let ids = self.encode_long(text)?;
        if ids.starts_with(&start) {
            return Ok(ids);
        }
        Ok([start, ids].concat())
    }

    /// The ids of `text` in the middle of another: without the space that some tokenizers put at a
    /// text's start.
    pub(crate) fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        // The first of these that does not merge with the text will do.
        for before in ["\n", "0", "a"] {
            let joined = self.encode_long(&format!("{before}{text}"))?;
            if let Some(ids) = joined.strip_prefix(&self.encode_plain(before)?[..]) {
                return Ok(ids.to_vec());
            }
        }
        self.encode_long(text)
    }
}
