//! One block of a transformer: a token mixer and a feed-forward network, each added to the residual
//! stream.

mod config;
mod module;

use burn::tensor::Tensor;
use itertools::Itertools;

pub use config::{BlockConfig, NormPlacement};

use super::checks::check_input;
use super::feed_forward::FeedForward;
use super::layout::TokenLayout;
use super::linear::on_rows;
use super::mixer::{LayerState, Mixer};
use super::norm::RmsNorm;
use super::plan::BatchPlan;
use crate::error::Result;
use crate::ops;

/// A token mixer, which is usually attention, and a gated feed-forward network. Each has a residual
/// connection and, depending on the model family, a norm before it, after it, or both.
///
/// [`BlockConfig`] makes a block with attention, and [`Block::new`] makes one around any
/// [`TokenMixer`](super::TokenMixer).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Block {
    /// The norm before the mixer.
    pub mixer_norm: Option<RmsNorm>,
    /// The only layer in which one token sees another.
    pub mixer: Mixer,
    /// The norm after the mixer.
    pub mixer_output_norm: Option<RmsNorm>,
    /// The norm before the feed-forward network.
    pub feed_forward_norm: Option<RmsNorm>,
    /// The feed-forward network, which takes each token by itself.
    pub feed_forward: FeedForward,
    /// The norm after the feed-forward network.
    pub feed_forward_output_norm: Option<RmsNorm>,
    /// What each of the two outputs is multiplied by before it is added to the residual stream.
    pub residual_scale: f32,
}

impl Block {
    /// Runs the block over `x`, which follows the tokens that `state` has seen. An error leaves the
    /// state as it was.
    ///
    /// # Shapes
    /// `x` and the result are `[batch, seq, width]`.
    pub fn forward(
        &self,
        x: Tensor<3>,
        layout: &TokenLayout,
        mut state: Option<&mut LayerState>,
    ) -> Result<Tensor<3>> {
        let down = &self.feed_forward.down;
        let shape = check_input(&x, down.outputs(), &down.weight.device())?;
        let cached = state.as_deref().map_or(0, LayerState::len);
        let mut plan = BatchPlan::new(layout, shape, cached)?;
        let states = state.as_mut_slice();
        self.mixer.prepare(&mut plan, states)?;
        Ok(on_rows(x, |x| self.forward_rows(x, &plan, states, None)))
    }

    /// Maps `[tokens, width]` to the same, or to `output_rows` of it if only those are needed.
    pub(crate) fn forward_rows(
        &self,
        mut x: Tensor<2>,
        plan: &BatchPlan,
        states: &mut [&mut LayerState],
        output_rows: Option<&[usize]>,
    ) -> Tensor<2> {
        // x = x + mixer(norm(x))
        let input = normed(&self.mixer_norm, x.clone());
        let mixed = self.mixer.mix(input, plan, states);
        let mut mixed = ops::scale(normed(&self.mixer_output_norm, mixed), self.residual_scale);
        let mut first_tokens = plan.first_tokens.clone();
        if let Some(rows) = output_rows {
            first_tokens = Vec::from_iter(rows.iter().positions(|row| first_tokens.contains(row)));
            x = ops::select_rows(x, rows);
            mixed = ops::select_rows(mixed, rows);
        }
        let [x, input] = add_then_norm(x, mixed, &self.feed_forward_norm);

        // x = x + feed_forward(norm(x))
        let output = self.feed_forward.forward_rows(input, &first_tokens);
        match &self.feed_forward_output_norm {
            Some(norm) if self.residual_scale == 1.0 => {
                ops::norm_and_add(x, output, norm.settings())
            }
            norm => ops::add(x, ops::scale(normed(norm, output), self.residual_scale)),
        }
    }
}

fn normed(norm: &Option<RmsNorm>, x: Tensor<2>) -> Tensor<2> {
    match norm {
        Some(norm) => norm.forward_rows(x),
        None => x,
    }
}

/// Returns `x + y` and its norm, from one fused kernel where the backend has one.
fn add_then_norm(x: Tensor<2>, y: Tensor<2>, norm: &Option<RmsNorm>) -> [Tensor<2>; 2] {
    match norm {
        Some(norm) => ops::add_and_norm(x, y, norm.settings()),
        None => {
            let sum = ops::add(x, y);
            [sum.clone(), sum]
        }
    }
}
