//! The inputs of a projection.

use burn::tensor::Tensor;

use super::dropout::Dropout;
use super::host::{to_f32, upload};
use super::weight::Weight;

pub(crate) struct Projection<'a> {
    pub(crate) weight: &'a Weight,
    pub(crate) lora: Option<LowRank>,
}

/// Adds `scale * x * down^T * up^T` to a projection, as two thin matmuls.
pub(crate) struct LowRank {
    /// `[rank, in]`.
    pub(crate) down: Tensor<2>,
    /// `[out, rank]`.
    pub(crate) up: Tensor<2>,
    pub(crate) scale: f32,
    /// Applies to `x` in these matmuls alone.
    pub(crate) dropout: Option<Dropout>,
}

impl LowRank {
    /// What is added, in plain tensor code.
    pub(super) fn change(self, x: Tensor<2>) -> Tensor<2> {
        let mut x = to_f32(x);
        if let Some(dropout) = &self.dropout {
            let mask = upload(dropout.mask(x.dims()), x.dims(), &x.device());
            x = x * mask;
        }
        (x.matmul(self.down.transpose()) * self.scale).matmul(self.up.transpose())
    }
}

/// The type that a caller takes a projection's result in.
#[derive(Clone, Copy)]
pub(super) enum Output {
    F32,
    /// That of the matmuls, or f32.
    Rounded,
}
