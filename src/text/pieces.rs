//! Tokenizing a text of any size in bounded memory, with the result of tokenizing it whole.
//!
//! No place is safe to cut for every tokenizer. So consecutive blocks overlap, and we pass from one
//! block's tokens to the next's in the middle of a stretch where the two are seen to agree.

use std::io::Read;
use std::ops::ControlFlow;
use std::path::Path;

use super::tokenizer::Tokenizer;
use crate::error::{At, Error, Result, ensure};
use crate::files::TextReader;

const BLOCK: usize = 128 << 10;
const OVERLAP: usize = 4 << 10;
const LARGEST_BLOCK: usize = 4 << 20;

impl Tokenizer {
    /// Hands `emit` the ids that [`Tokenizer::encode`] would give for the whole text, with or
    /// without the start token, and the bytes read so far.
    pub(crate) fn encode_stream(
        &self,
        mut reader: TextReader<impl Read>,
        path: &Path,
        add_start: bool,
        emit: &mut impl FnMut(&[u32], u64) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let (before, after) = self.wrapping()?;
        let mut blocks = Blocks::new(self);
        let mut read = 0;
        let mut flow = emit(if add_start { &before } else { &[] }, 0)?;
        while flow.is_continue() {
            let piece = reader.next_piece().at(path)?;
            if piece.is_empty() {
                return emit(&[blocks.finish()?, after].concat(), read).map(drop);
            }
            read += piece.len() as u64;
            let near = |error| Error::file(path, format!("near byte {read}: {error}"));
            flow = emit(&blocks.push(piece).map_err(near)?, read)?;
        }
        Ok(())
    }

    /// [`Tokenizer::encode_plain`] without the library's 200 bytes of working memory for every
    /// token.
    pub(crate) fn encode_long(&self, mut text: &str) -> Result<Vec<u32>> {
        let mut blocks = Blocks::new(self);
        let mut ids = Vec::new();
        while !text.is_empty() {
            let (piece, rest) = text.split_at(text.floor_char_boundary(BLOCK));
            ids.extend(blocks.push(piece)?);
            text = rest;
        }
        ids.extend(blocks.finish()?);
        Ok(ids)
    }
}

struct Blocks<'a> {
    tokenizer: &'a Tokenizer,
    text: String,
    /// The length at which the block is next tried.
    target: usize,
    /// How many of the block's first tokens the block before it has already covered.
    covered: usize,
}

impl<'a> Blocks<'a> {
    fn new(tokenizer: &'a Tokenizer) -> Self {
        Self {
            tokenizer,
            text: String::new(),
            target: BLOCK,
            covered: 0,
        }
    }

    /// Adds text, and returns the ids that no later text can change.
    fn push(&mut self, piece: &str) -> Result<Vec<u32>> {
        self.text.push_str(piece);
        if self.text.len() < self.target {
            return Ok(Vec::new());
        }
        let mut ids = self.finish()?;
        let Some((restart, tail, held)) = self.handover(&ids)? else {
            ensure!(
                self.target < LARGEST_BLOCK,
                "megabytes pass with no break between words"
            );
            self.target *= 2;
            return Ok(Vec::new());
        };
        ids.truncate(ids.len() - held);
        self.text.drain(..restart);
        self.covered = tail - held;
        self.target = BLOCK;
        Ok(ids)
    }

    /// The remaining ids, if the text ends here.
    fn finish(&self) -> Result<Vec<u32>> {
        let ids = self.tokenizer.encode_plain(&self.text)?;
        Ok(ids.into_iter().skip(self.covered).collect())
    }

    /// Where the next block starts, how many tokens the overlap has, and how many of those are left
    /// to the next block.
    fn handover(&self, ids: &[u32]) -> Result<Option<(usize, usize, usize)>> {
        let text = &self.text;
        // In a run of one character, only a start that is in step with the run's tokens agrees.
        let starts = (text.len() - OVERLAP..).filter(|&at| text.is_char_boundary(at));
        for restart in starts.take(256) {
            let tail = self.tokenizer.encode_plain(&text[restart..])?;
            let from_end = tail.iter().rev().zip(ids.iter().rev());
            let agreed = from_end.take_while(|(a, b)| a == b).count();
            if agreed >= 8 && agreed >= tail.len() / 2 {
                return Ok(Some((restart, tail.len(), agreed / 2)));
            }
        }
        Ok(None)
    }
}
