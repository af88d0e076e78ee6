//! How the tokens of a batch relate to each other.

use crate::ops::{Angles, AttentionMask};
use crate::rope::{Positions, RotaryEncoding};

/// The positions and the mask of a batch. By default each row is one sequence that goes on from the cache.
#[derive(Clone, Debug, Default)]
pub struct TokenLayout {
    positions: Option<Positions>,
    mask: AttentionMask,
}

impl TokenLayout {
    /// Gives the tokens other positions than their places in the row.
    pub fn with_positions(self, positions: impl Into<Positions>) -> Self {
        Self {
            positions: Some(positions.into()),
            ..self
        }
    }

    /// Hides padding, or keeps packed examples apart.
    pub fn with_mask(self, mask: AttentionMask) -> Self {
        Self { mask, ..self }
    }

    pub(super) fn pass(
        &self,
        rope: Option<&RotaryEncoding>,
        [batch, seq]: [usize; 2],
        cached: usize,
    ) -> Pass {
        let following = Positions::offset(cached);
        let angles =
            rope.map(|rope| rope.angles(self.positions.as_ref().unwrap_or(&following), batch, seq));
        Pass {
            batch,
            seq,
            angles,
            mask: self.mask.clone(),
        }
    }
}

/// What all layers of one forward pass share.
pub(crate) struct Pass {
    pub(super) batch: usize,
    pub(super) seq: usize,
    pub(super) angles: Option<Angles>,
    pub(super) mask: AttentionMask,
}
