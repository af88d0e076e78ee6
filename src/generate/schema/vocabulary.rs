//! The bytes that each token stands for, which need not be whole characters.

use llguidance::toktrie::TokTrie;

use crate::error::{Result, invalid};
use crate::pretrained::Pretrained;

/// One entry for each of a model's logits. As llguidance has it, a special token's starts with a
/// marker byte, and a spare id's is empty.
pub(crate) struct Vocabulary(pub(super) Vec<Vec<u8>>);

impl Vocabulary {
    pub(crate) fn new(model: &Pretrained) -> Result<Self> {
        let description = model.tokenizer.description()?;
        let mut tokens =
            llguidance::token_bytes_from_tokenizer_json(&description).map_err(|error| {
                invalid!("the bytes of this tokenizer's tokens are not known: {error}")
            })?;
        tokens.resize(model.decoder.config().vocab_size, Vec::new());
        Ok(Self(tokens))
    }

    pub(crate) fn bytes(&self, id: u32) -> &[u8] {
        match &self.0[id as usize][..] {
            [TokTrie::SPECIAL_TOKEN_MARKER, spelling @ ..] if !spelling.is_empty() => spelling,
            bytes => bytes,
        }
    }

    /// How many characters start in a token.
    pub(crate) fn characters(&self, id: u32) -> usize {
        let is_continuation = |byte: u8| byte & 0xc0 == 0x80;
        let bytes = self.bytes(id).iter();
        bytes.filter(|&&byte| !is_continuation(byte)).count()
    }
}
