//! The settings of a rotary encoding.

use burn::config::Config;
use burn::tensor::Tensor;
use serde::{Deserialize, Serialize};

use super::scaling::RopeScaling;
use crate::error::ensure;
use crate::ops::indices;

/// Which two elements of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Pairing {
    /// Neighbours `(2i, 2i + 1)`, as in the RoFormer paper and Meta's LLaMA.
    Interleaved,
    /// `(i, i + d/2)`, as in Hugging Face checkpoints.
    HalfSplit,
}

/// How the pairs of a head are divided among the axes of a position, such as the time, row and column of
/// a video's patch. Each number is how many pairs one axis rotates. The first axis takes the first pairs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum MultiAxis {
    /// Each axis has frequencies of its own, from the highest to the lowest, as if its pairs were a whole
    /// head. This is the axial RoPE of vision transformers.
    Axial(Vec<usize>),
    /// The usual frequencies are cut into one section for each axis, as in Qwen2-VL's M-RoPE. A token
    /// whose axes are all equal is rotated as by plain RoPE.
    Sections(Vec<usize>),
}

impl MultiAxis {
    pub(super) fn pairs(&self) -> &[usize] {
        match self {
            Self::Axial(pairs) | Self::Sections(pairs) => pairs,
        }
    }
}

/// Settings for a [`RotaryEncoding`](crate::RotaryEncoding).
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct RotaryEncodingConfig {
    /// The size of one attention head.
    pub head_dim: usize,
    /// Pair `i` of `d` rotated elements has the frequency `base^(-2i/d)`.
    #[config(default = 10_000.0)]
    pub base: f64,
    /// Which elements rotate together.
    #[config(default = "Pairing::HalfSplit")]
    pub pairing: Pairing,
    /// How many elements at the start of each head are rotated, if not all.
    pub rotary_dim: Option<usize>,
    /// How the frequencies are changed for a longer context.
    #[config(default = "RopeScaling::None")]
    pub scaling: RopeScaling,
    /// How the pairs are divided, for [positions on several axes](crate::Positions::per_axis).
    pub multi_axis: Option<MultiAxis>,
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

    /// Radians per position for each pair, in a sequence of `length` tokens.
    pub(super) fn frequencies(&self, length: usize) -> Vec<f64> {
        let of_size = |size| self.scaling.frequencies(self.base, size, length);
        match &self.multi_axis {
            Some(MultiAxis::Axial(axes)) => {
                axes.iter().flat_map(|pairs| of_size(2 * pairs)).collect()
            }
            _ => of_size(self.rotary_size()),
        }
    }

    pub(crate) fn check(&self) -> crate::Result<()> {
        let rotary_dim = self.rotary_size();
        let head_dim = self.head_dim;
        let base = self.base;
        ensure!(
            rotary_dim > 0 && rotary_dim.is_multiple_of(2) && rotary_dim <= head_dim,
            "RoPE rotates pairs, so it needs an even number of elements from 2 to the head size ({head_dim}), not {rotary_dim}"
        );
        ensure!(
            base > 1.0 && base.is_finite(),
            "the RoPE base must be a finite number above 1, not {base}"
        );
        if let Some(axes) = self.multi_axis.as_ref().map(MultiAxis::pairs) {
            let total = axes.iter().copied().try_fold(0, usize::checked_add);
            ensure!(
                total == Some(rotary_dim / 2) && !axes.contains(&0),
                "RoPE's axes must divide the {} pairs of a head among them, with at least one each, not {axes:?}",
                rotary_dim / 2
            );
        }
        match &self.multi_axis {
            Some(MultiAxis::Axial(axes)) => axes
                .iter()
                .try_for_each(|pairs| self.scaling.check(2 * pairs)),
            _ => self.scaling.check(rotary_dim),
        }
    }
}
