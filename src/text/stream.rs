//! Decoding tokens as they come.

use super::Tokenizer;
use crate::error::Result;

/// Turns tokens into text one at a time. The pieces never split a character, and join to
/// [`Tokenizer::decode`] of all.
#[derive(Debug)]
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens of the last piece, which decide whether the next starts with a space, then those
    /// held back.
    window: Vec<u32>,
    shown: usize,
}

impl<'a> TextStream<'a> {
    /// An empty stream.
    pub fn new(tokenizer: &'a Tokenizer) -> Self {
        Self {
            tokenizer,
            window: Vec::new(),
            shown: 0,
        }
    }

    /// A stream that goes on from other text, so that its first word keeps the space before it.
    pub fn continuing(tokenizer: &'a Tokenizer) -> Result<Self> {
        let window = tokenizer.encode_plain("a")?;
        Ok(Self {
            tokenizer,
            shown: window.len(),
            window,
        })
    }

    /// Adds a token and returns the text that is now certain, which may be none.
    pub fn push(&mut self, id: u32) -> Result<String> {
        // Special and spare ids have no text. Decoding drops them before it looks at their
        // neighbours.
        let inner = &self.tokenizer.inner;
        let Some(token) = inner
            .id_to_token(id)
            .filter(|token| !inner.get_added_vocabulary().is_special_token(token))
        else {
            return Ok(String::new());
        };
        self.window.push(id);
        // A run of fallback bytes is decoded as a whole: one bad byte later would change all of it.
        if token.len() == 6 && token.starts_with("<0x") {
            return Ok(String::new());
        }
        let piece = self.held()?;
        if piece.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.window.drain(..self.shown);
        self.shown = self.window.len();
        Ok(piece)
    }

    /// The text still held back, with U+FFFD for a character that was never finished.
    pub fn finish(self) -> Result<String> {
        self.held()
    }

    fn held(&self) -> Result<String> {
        let before = self.tokenizer.decode(&self.window[..self.shown])?;
        let all = self.tokenizer.decode(&self.window)?;
        Ok(all.chars().skip(before.chars().count()).collect())
    }
}
