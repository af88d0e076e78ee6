//! One block of a transformer: a token mixer and a feed-forward network, each added to the residual
//! stream.

mod config;
mod module;
mod slots;

use burn::tensor::Tensor;
use itertools::Itertools;

pub use config::{BlockConfig, NormPlacement};

use super::activations::Activations;
use super::checks::check_input;
use super::feed_forward::FeedForward;
use super::layer_embedding::LayerEmbeddingGate;
use super::layout::TokenLayout;
use super::linear::on_rows;
use super::mixer::{LayerState, Mixer};
use super::norm::RmsNorm;
use super::plan::BatchPlan;
use crate::error::{Result, ensure};
use crate::ops::{self, Parameter};

/// A token mixer, which is usually attention, and a gated feed-forward network. Each has a residual
/// connection and, depending on the model family, a norm before it, after it, or both.
///
/// [`BlockConfig`] makes a block from settings, and [`Block::new`] makes one around any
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
    /// What adds the block's per-layer embedding, in Gemma 4.
    pub embedding_gate: Option<LayerEmbeddingGate>,
    /// One number that the block's output is multiplied by, in Gemma 4.
    output_scale: Option<Parameter<1>>,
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
        ensure!(
            self.embedding_gate.is_none(),
            "this block takes a per-layer embedding, so it runs only inside its decoder"
        );
        let down = &self.feed_forward.down;
        let shape = check_input(&x, down.outputs(), &down.weight.device())?;
        let cached = state.as_deref().map_or(0, LayerState::len);
        let mut plan = BatchPlan::new(layout, shape, cached)?;
        let states = state.as_mut_slice();
        self.mixer.prepare(&mut plan, states)?;
        Ok(on_rows(x, |x| {
            let input = Activations::new(x, Vec::new());
            self.forward_rows(input, &plan, states, None).x
        }))
    }

    /// The result has a row for each token, or for each of `output_rows` if only those are needed.
    pub(crate) fn forward_rows(
        &self,
        input: Activations,
        plan: &BatchPlan,
        states: &mut [&mut LayerState],
        output_rows: Option<&[usize]>,
    ) -> Activations {
        let Activations {
            x,
            mut layer_embeddings,
            mut shared_keys,
        } = input;
        let wanted = |all| match output_rows {
            Some(rows) => ops::select_rows(all, rows),
            None => all,
        };
        let mut first_tokens = plan.first_tokens.clone();
        if let Some(rows) = output_rows {
            first_tokens = Vec::from_iter(rows.iter().positions(|row| first_tokens.contains(row)));
        }

        // x = x + mixer(norm(x))
        let [x, input] = keep_and_norm(x, &self.mixer_norm);
        let mixed = self.mixer.mix(input, plan, states, &mut shared_keys);
        let mixed = ops::scale(normed(&self.mixer_output_norm, mixed), self.residual_scale);
        let [x, input] = add_then_norm(wanted(x), wanted(mixed), &self.feed_forward_norm);

        // x = x + feed_forward(norm(x))
        let output = self.feed_forward.forward_rows(input, &first_tokens);
        let mut x = match &self.feed_forward_output_norm {
            Some(norm) if self.residual_scale == 1.0 => {
                ops::norm_and_add(x, output, norm.settings())
            }
            norm => ops::add(x, ops::scale(normed(norm, output), self.residual_scale)),
        };

        // Gemma 4 has two more steps. transformers does not train the scale.
        if let Some((gate, own)) = self
            .embedding_gate
            .as_ref()
            .zip(layer_embeddings.pop_front())
        {
            x = gate.forward_rows(x, wanted(own), &first_tokens);
        }
        if let Some(scale) = &self.output_scale {
            x = x * ops::to_f32(scale.val().without_autodiff()).unsqueeze();
        }
        Activations {
            x,
            layer_embeddings,
            shared_keys,
        }
    }
}

fn normed(norm: &Option<RmsNorm>, x: Tensor<2>) -> Tensor<2> {
    match norm {
        Some(norm) => norm.forward_rows(x),
        None => x,
    }
}

fn keep_and_norm(x: Tensor<2>, norm: &Option<RmsNorm>) -> [Tensor<2>; 2] {
    match norm {
        Some(norm) => ops::keep_and_norm(x, norm.settings()),
        None => [x.clone(), x],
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
