//! The bytes that each token stands for, which need not be whole characters.

#[cfg(feature = "serve")]
use llguidance::toktrie::TokTrie;
use serde_json::Value;

use crate::error::{Result, invalid};
use crate::pretrained::Pretrained;
use crate::text::{TextStream, Tokenizer};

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
        // llguidance takes an added token as it is spelled, but the decoder treats it like any other.
        for added in description["added_tokens"].as_array().into_iter().flatten() {
            if let Some(id) = added["id"].as_u64().filter(|_| added["special"] != true) {
                tokens[id as usize] = decoded(&model.tokenizer, id as u32, &added["content"])?;
            }
        }
        tokens.resize(model.decoder.config().vocab_size, Vec::new());
        Ok(Self(tokens))
    }

    #[cfg(feature = "serve")]
    pub(crate) fn bytes(&self, id: u32) -> &[u8] {
        match &self.0[id as usize][..] {
            [TokTrie::SPECIAL_TOKEN_MARKER, spelling @ ..] if !spelling.is_empty() => spelling,
            bytes => bytes,
        }
    }

    /// How many characters start in a token.
    #[cfg(feature = "serve")]
    pub(crate) fn characters(&self, id: u32) -> usize {
        let is_continuation = |byte: u8| byte & 0xc0 == 0x80;
        let bytes = self.bytes(id).iter();
        bytes.filter(|&&byte| !is_continuation(byte)).count()
    }
}

/// What an added token puts into an answer.
fn decoded(tokenizer: &Tokenizer, id: u32, spelling: &Value) -> Result<Vec<u8>> {
    let mut stream = TextStream::continuing(tokenizer)?;
    let text = stream.push(id)? + &stream.finish()?;
    // A fallback byte, such as `<0xE2>`, need not be a character.
    let digits = spelling.as_str().filter(|own| *own != text);
    let digits = digits.and_then(|own| own.strip_prefix("<0x")?.strip_suffix('>'));
    Ok(match digits.map(|digits| u8::from_str_radix(digits, 16)) {
        Some(Ok(byte)) => vec![byte],
        _ => text.into_bytes(),
    })
}
