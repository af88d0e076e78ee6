//! Tokenizing a text of any size in bounded memory, with the result of tokenizing it whole.
//!
//! No place is safe to cut for every tokenizer. So consecutive blocks overlap, and we pass from one block's tokens to
//! the next's in the middle of a stretch where the two are seen to agree.

use std::io::Read;
use std::ops::ControlFlow;
use std::path::Path;

use super::Tokenizer;
use crate::error::{At, Error, Result};
use crate::files::TextReader;

const BLOCK: usize = 128 << 10;
const OVERLAP: usize = 4 << 10;
const LARGEST_BLOCK: usize = 16 << 20;

impl Tokenizer {
    /// Hands `emit` the ids that [`Tokenizer::encode`] would give for the whole text, and the bytes read so far.
    pub(crate) fn encode_stream(
        &self,
        mut reader: TextReader<impl Read>,
        path: &Path,
        emit: &mut impl FnMut(&[u32], u64) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let (before, after) = self.wrapping()?;
        let (mut text, mut read, mut target) = (String::new(), 0, BLOCK);
        // How many of the block's first tokens the block before it has already covered.
        let mut covered = 0;
        let mut flow = emit(&before, 0)?;
        while flow.is_continue() {
            let piece = reader.next_piece().at(path)?;
            let ended = piece.is_empty();
            read += piece.len() as u64;
            text.push_str(piece);
            if text.len() < target && !ended {
                continue;
            }
            let ids = self.encode_plain(&text)?;
            if ended {
                return emit(&[&ids[covered.min(ids.len())..], &after].concat(), read).map(drop);
            }
            match self.handover(&text, &ids[covered.min(ids.len())..])? {
                Some((restart, tail, held)) => {
                    flow = emit(&ids[covered..ids.len() - held], read)?;
                    text.drain(..restart);
                    (covered, target) = (tail - held, BLOCK);
                }
                None if target < LARGEST_BLOCK => target *= 2,
                None => {
                    return Err(Error::file(
                        path,
                        format!("near byte {read}, megabytes pass with no break between words"),
                    ));
                }
            }
        }
        Ok(())
    }

    /// Where the next block starts, how many tokens the overlap has, and how many of those are left to the next block.
    fn handover(&self, text: &str, ids: &[u32]) -> Result<Option<(usize, usize, usize)>> {
        // In a run of one character, only a start that is in step with the run's tokens agrees.
        for restart in (text.len() - OVERLAP..).filter(|&at| text.is_char_boundary(at)).take(256) {
            let tail = self.encode_plain(&text[restart..])?;
            let agreed = tail.iter().rev().zip(ids.iter().rev()).take_while(|(a, b)| a == b).count();
            if agreed >= 8 && agreed >= tail.len() / 2 {
                return Ok(Some((restart, tail.len(), agreed / 2)));
            }
        }
        Ok(None)
    }
}
