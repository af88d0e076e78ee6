//! One pass for several sequences of any lengths. Each has its own cache, so nothing is padded.

use super::cache::DecoderCache;
use super::decoder::{Decoder, PassMember, select_rows};
use super::input::Input;
use crate::error::Result;
use crate::nn::{Context, TokenLayout};
use crate::ops;
use crate::rope::Positions;

/// The next tokens of one sequence.
pub(crate) struct Piece<'a> {
    pub(crate) tokens: &'a [u32],
    /// For how many of the last tokens the logits are wanted: at least one.
    pub(crate) wanted: usize,
    /// The length that chooses RoPE's frequencies.
    pub(crate) rope_length: usize,
    pub(crate) cache: &'a mut DecoderCache,
}

impl Decoder {
    /// The wanted logits of each piece in turn, on the host, where no limit for one tensor applies.
    /// An error leaves every cache as it was.
    pub(crate) fn run_pieces(&self, pieces: Vec<Piece>) -> Result<Vec<f32>> {
        let mut tokens = Vec::new();
        let mut wanted = Vec::new();
        let mut layouts = Vec::new();
        for piece in &pieces {
            tokens.extend_from_slice(piece.tokens);
            wanted.extend(tokens.len() - piece.wanted..tokens.len());
            let positions = Positions::offset(piece.cache.len());
            let positions = positions.with_lengths(vec![piece.rope_length]);
            layouts.push(TokenLayout::default().with_positions(positions));
        }
        let mut members = Vec::new();
        for (piece, layout) in pieces.into_iter().zip(&layouts) {
            members.push(PassMember {
                context: Context::new(layout, [1, piece.tokens.len()], piece.cache.len())?,
                caches: piece.cache.layers(self.blocks.len())?,
            });
        }
        let x = self.embed_rows(Input::from(&[tokens]))?;
        let x = self.run_members(x, members, |_| {}, |all| select_rows(all, &wanted))?;
        Ok(ops::logits(self.head_input(x), &self.head()))
    }
}
