//! Tokenizing a text of any size in bounded memory, with the result of tokenizing it whole.
//!
//! No place is safe to cut for every tokenizer. So consecutive blocks overlap, and we pass from one
//! block's tokens to the next's in the middle of a stretch where the two are seen to agree.

use std::io::Read;
use std::ops::ControlFlow;
use std::path::Path;

use rayon::prelude::*;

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
            read += piece.len() as u64;
            let near = |error| Error::file(path, format!("near byte {read}: {error}"));
            if piece.is_empty() {
                return emit(&[blocks.finish().map_err(near)?, after].concat(), read).map(drop);
            }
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
    /// From the start of the next block on.
    text: String,
    /// The length of the next block.
    target: usize,
    /// How many of its first tokens the block before it has already covered.
    covered: usize,
    /// How many blocks are tokenized side by side.
    threads: usize,
}

/// Where one block's tokens give way to the next's.
struct Handover {
    /// The byte of this block at which the next starts.
    restart: usize,
    /// How many tokens the overlap has, and how many of those are left to the next block.
    tail: usize,
    held: usize,
}

impl<'a> Blocks<'a> {
    fn new(tokenizer: &'a Tokenizer) -> Self {
        Self {
            tokenizer,
            text: String::new(),
            target: BLOCK,
            covered: 0,
            threads: rayon::current_num_threads(),
        }
    }

    /// Adds text, and returns any ids that no later text can change.
    fn push(&mut self, piece: &str) -> Result<Vec<u32>> {
        self.text.push_str(piece);
        let mut ids = Vec::new();
        while self.text.len() >= self.target + (self.threads - 1) * BLOCK {
            self.advance(&mut ids)?;
        }
        Ok(ids)
    }

    /// The remaining ids, if the text ends here.
    fn finish(mut self) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        while self.text.len() >= self.target {
            self.advance(&mut ids)?;
        }
        let last = self.tokenizer.encode_plain(&self.text)?;
        ids.extend(last.into_iter().skip(self.covered));
        Ok(ids)
    }

    /// Tokenizes the next block, and beside it those that follow if each handover works at its first try.
    fn advance(&mut self, ids: &mut Vec<u32>) -> Result<()> {
        let mut blocks = Vec::new();
        let (mut start, mut len) = (0, self.target);
        while blocks.len() < self.threads && start + len <= self.text.len() {
            let block = &self.text[start..self.text.floor_char_boundary(start + len)];
            blocks.push((start, block));
            start += block.ceil_char_boundary(block.len() - OVERLAP);
            len = BLOCK;
        }
        let encode = |&(start, block)| Ok((start, self.encode_block(block)?));
        let encoded: Vec<_> = blocks.par_iter().map(encode).collect::<Result<_>>()?;

        let mut done = 0;
        for (start, (own, handover)) in encoded {
            if start != done {
                break;
            }
            let Some(Handover {
                restart,
                tail,
                held,
            }) = handover
            else {
                ensure!(
                    self.target < LARGEST_BLOCK,
                    "megabytes pass with no break between words"
                );
                self.target *= 2;
                break;
            };
            ids.extend(own[..own.len() - held].iter().skip(self.covered));
            done += restart;
            self.covered = tail - held;
            self.target = BLOCK;
        }
        self.text.drain(..done);
        Ok(())
    }

    fn encode_block(&self, text: &str) -> Result<(Vec<u32>, Option<Handover>)> {
        let ids = self.tokenizer.encode_plain(text)?;
        // In a run of one character, only a start that is in step with the run's tokens agrees.
        let starts = (text.len() - OVERLAP..=text.len()).filter(|&at| text.is_char_boundary(at));
        for restart in starts.take(256) {
            let tail = self.tokenizer.encode_plain(&text[restart..])?;
            let from_end = tail.iter().rev().zip(ids.iter().rev());
            let agreed = from_end.take_while(|(a, b)| a == b).count();
            if agreed >= 8 && agreed >= tail.len() / 2 {
                let (tail, held) = (tail.len(), agreed / 2);
                return Ok((
                    ids,
                    Some(Handover {
                        restart,
                        tail,
                        held,
                    }),
                ));
            }
        }
        Ok((ids, None))
    }
}
