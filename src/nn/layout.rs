//! How the tokens of a batch relate to each other.

use burn::tensor::{Bool, Tensor};

use crate::ops::{AttentionMask, ScoreTerms};
use crate::rope::Positions;

/// The positions and the masks of a batch. By default each row is one sequence that goes on from
/// the cache.
///
/// ```
/// use burn::tensor::{Bool, Distribution, Tensor};
/// use rotary_lm::{Backend, MultiHeadAttentionConfig, TokenLayout};
///
/// let device = Backend::Auto.open()?.device;
/// let config = MultiHeadAttentionConfig::new(8, 2).with_causal(false).with_scale(Some(1.0));
/// let attention = config.init(&device)?;
///
/// // No token sees the second one, and every head favours the third.
/// let blocked = Tensor::<4, Bool>::from_data([[[[false, true, false]]]], &device);
/// let bias = Tensor::<4>::from_floats([[[[0.0, 0.0, 50.0]]]], &device);
/// let layout = TokenLayout::default().with_blocked(blocked).with_bias(bias);
///
/// let x = Tensor::random([1, 3, 8], Distribution::Default, &device);
/// let (_, weights) = attention.forward_with_weights(x, &layout, None);
/// assert_eq!(weights.clone().narrow(3, 1, 1).max().into_scalar::<f32>(), 0.0);
/// assert!(weights.narrow(3, 2, 1).min().into_scalar::<f32>() > 0.99);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct TokenLayout {
    pub(super) positions: Option<Positions>,
    pub(super) mask: AttentionMask,
    pub(super) terms: ScoreTerms,
}

impl TokenLayout {
    /// Gives the tokens other positions than their places in the row.
    pub fn with_positions(self, positions: impl Into<Positions>) -> Self {
        Self {
            positions: Some(positions.into()),
            ..self
        }
    }

    /// Hides padding, or keeps packed examples apart. Memory stays linear in length.
    pub fn with_mask(self, mask: AttentionMask) -> Self {
        Self { mask, ..self }
    }

    /// Hides a key from a query wherever `blocked` is true, beside what the layer and the mask
    /// hide. A query that is left with no key mixes no value. Memory becomes quadratic in length.
    ///
    /// # Shapes
    /// `[batch, heads, seq, cached + seq]`. Any of the first three may be 1, for all.
    pub fn with_blocked(mut self, blocked: Tensor<4, Bool>) -> Self {
        self.terms.blocked = Some(blocked);
        self
    }

    /// Adds `bias` to the scaled scores, as ALiBi does. It may be trainable. Memory becomes
    /// quadratic in length.
    ///
    /// # Shapes
    /// As for [`TokenLayout::with_blocked`].
    pub fn with_bias(mut self, bias: Tensor<4>) -> Self {
        self.terms.bias = Some(bias);
        self
    }
}
