//! Activations that a backward pass will need.

use std::borrow::Cow;
use std::sync::Arc;

use super::host::Host;
use crate::kernels::cpu::gemm::{ComputeDtype, Rounded};
use crate::kernels::cpu::matrix::Matrix;

/// Rows of activations, in bf16 where the matmuls are. A clone shares them.
#[derive(Clone)]
pub(super) enum Saved {
    F32 { values: Host, cols: usize },
    Bf16(Arc<Rounded>),
}

impl Saved {
    pub(super) fn new(values: Host, cols: usize, compute_dtype: ComputeDtype) -> Self {
        if compute_dtype == ComputeDtype::Bf16 {
            Self::Bf16(Arc::new(Rounded::new(&values, cols)))
        } else {
            Self::F32 { values, cols }
        }
    }

    pub(super) fn matrix(&self) -> Matrix<'_> {
        match self {
            Self::F32 { values, cols } => Matrix::f32(values, *cols),
            Self::Bf16(rounded) => rounded.matrix(),
        }
    }

    pub(super) fn to_f32(&self) -> Cow<'_, [f32]> {
        match self {
            Self::F32 { values, .. } => Cow::Borrowed(values),
            Self::Bf16(rounded) => Cow::Owned(rounded.matrix().to_f32()),
        }
    }
}
