//! Decoding tokens as they come.

use super::tokenizer::Tokenizer;
use crate::error::Result;

/// Turns tokens into text one at a time. The pieces never split a character, and join to
/// [`Tokenizer::decode`] of all.
#[derive(Debug)]
pub struct TextStream {
    tokenizer: Tokenizer,
    /// The tokens of the last piece, which decide whether the next starts with a space, then those
    /// held back.
    window: Vec<u32>,
    shown: usize,
}

impl TextStream {
    /// An empty stream.
    pub fn new(tokenizer: &Tokenizer) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            window: Vec::new(),
            shown: 0,
        }
    }

    /// A stream that goes on from other text, so that its first word keeps the space before it.
    pub fn continuing(tokenizer: &Tokenizer) -> Result<Self> {
        let window = tokenizer.encode_plain("a")?;
        Ok(Self {
            tokenizer: tokenizer.clone(),
            shown: window.len(),
            window,
        })
    }

    /// Adds a token and returns the text that is now certain, which may be none.
    pub fn push(&mut self, id: u32) -> Result<String> {
        // Special and spare ids have no text. Decoding drops them before it looks at their
        // neighbours.
        let token = self.tokenizer.inner.id_to_token(id);
        let Some(token) = token.filter(|_| !self.tokenizer.is_special(id)) else {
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

    /// The text that is held back, for a caller that is about to put text of its own after it.
    pub(crate) fn flush(&mut self) -> Result<String> {
        let piece = self.held()?;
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
