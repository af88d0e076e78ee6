//! What a projection is given.

use burn::tensor::Tensor;

use super::weight::Weight;

pub(crate) struct Projection<'a> {
    pub(crate) weight: &'a Weight,
    pub(crate) lora: Option<LowRank>,
}

/// Adds `scale * x * down^T * up^T` to a projection, as two thin products.
pub(crate) struct LowRank {
    /// `[rank, in]`.
    pub(crate) down: Tensor<2>,
    /// `[out, rank]`.
    pub(crate) up: Tensor<2>,
    pub(crate) scale: f32,
}

/// The type that a caller takes a projection's result in.
#[derive(Clone, Copy)]
pub(super) enum Output {
    F32,
    /// That of the products, or f32.
    Rounded,
}
