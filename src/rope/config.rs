//! The settings of a rotary encoding.

use burn::config::Config;
use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::scaling::RopeScaling;
use crate::error::ensure;
use crate::ops::indices;

/// Which two elements of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pairing {
    /// Neighbours `(2i, 2i + 1)`, as in the RoFormer paper and Meta's LLaMA.
    Interleaved,
    /// `(i, i + d/2)`, as in Hugging Face checkpoints.
    HalfSplit,
}

/// Settings for a [`RotaryEncoding`](crate::RotaryEncoding).
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct RotaryEncodingConfig {
    /// The size of one attention head.
    pub head_dim: usize,
    /// Pair `i` of `d` turning elements has the frequency `base^(-2i/d)`.
    #[config(default = 10_000.0)]
    pub base: f64,
    /// Which elements turn together.
    #[config(default = "Pairing::HalfSplit")]
    pub pairing: Pairing,
    /// How many elements at the start of each head turn, if not all.
    pub rotary_dim: Option<usize>,
    /// How the frequencies are changed for a longer context.
    #[config(default = "RopeScaling::None")]
    pub scaling: RopeScaling,
}

impl RotaryEncodingConfig {
    /// Reorders the rows of a query or key weight made for the pairing `from`, so that it gives the
    /// same attention under this config's pairing. Meta's checkpoints are interleaved, and Hugging
    /// Face's are half-split.
    ///
    /// # Shapes
    /// A weight `[heads * head_dim, width]`, a bias `[heads * head_dim]` or a norm's gain
    /// `[head_dim]`.
    ///
    /// # Panics
    /// If the first axis is not a whole number of heads.
    pub fn convert_weight<const D: usize>(&self, weight: Tensor<D>, from: Pairing) -> Tensor<D> {
        let rows = weight.dims()[0];
        let half = self.rotary_size() / 2;
        let device = weight.device();
        assert!(
            rows.is_multiple_of(self.head_dim),
            "{rows} rows are not whole heads of {}",
            self.head_dim
        );
        let source = |i: usize| match self.pairing {
            _ if from == self.pairing || i >= 2 * half => i,
            Pairing::HalfSplit => 2 * (i % half) + i / half,
            Pairing::Interleaved => i / 2 + i % 2 * half,
        };
        weight.select(
            0,
            indices(
                (0..rows).map(|row| row - row % self.head_dim + source(row % self.head_dim)),
                &device,
            ),
        )
    }

    pub(crate) fn rotary_size(&self) -> usize {
        self.rotary_dim.unwrap_or(self.head_dim)
    }

    pub(crate) fn check(&self) -> crate::Result<()> {
        let rotary_dim = self.rotary_size();
        let head_dim = self.head_dim;
        let base = self.base;
        ensure!(
            rotary_dim > 0 && rotary_dim.is_multiple_of(2) && rotary_dim <= head_dim,
            "RoPE turns pairs, so it needs an even number of elements from 2 to the head size ({head_dim}), not {rotary_dim}"
        );
        ensure!(
            base > 1.0 && base.is_finite(),
            "the RoPE base must be a finite number above 1, not {base}"
        );
        self.scaling.check(rotary_dim)
    }
}
