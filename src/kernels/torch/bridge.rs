//! Between Burn's tensors and libtorch's. Nothing is copied in either direction.
//!
//! Burn writes in place into any tensor whose handle it takes to be the only one, and it does not
//! count libtorch's own references. The two types here keep its count true.

use std::ops::Deref;

use burn::backend::LibTorch;
use burn::backend::libtorch::TchTensor;
use burn::tensor::{DType, Int, Tensor};
use tch::Kind;

/// One of Burn's tensors for libtorch to read. It counts as a handle while it lives.
pub(super) struct Operand(TchTensor);

impl Operand {
    pub(super) fn new<const D: usize>(tensor: Tensor<D>) -> Self {
        let primitive = tensor.try_into_primitive::<LibTorch>();
        Self(primitive.expect("a float tensor on libtorch, outside the graph"))
    }

    /// The tensor to write into: itself if this was the only handle, and otherwise a copy.
    pub(super) fn into_unshared(self) -> tch::Tensor {
        if self.0.can_mut() {
            self.0.tensor
        } else {
            self.0.tensor.copy()
        }
    }
}

impl Deref for Operand {
    type Target = tch::Tensor;

    fn deref(&self) -> &tch::Tensor {
        &self.0.tensor
    }
}

/// Hands Burn a result, which must share no memory with another of its tensors.
pub(super) fn wrap<const D: usize>(tensor: tch::Tensor) -> Tensor<D> {
    Tensor::from_primitive::<LibTorch>(TchTensor::new(tensor))
}

pub(super) fn ids(tensor: Tensor<1, Int>) -> tch::Tensor {
    let primitive = tensor.try_into_primitive::<LibTorch>();
    primitive.expect("an integer tensor on libtorch").tensor
}

pub(super) fn kind(dtype: DType) -> Kind {
    match dtype {
        DType::BF16 => Kind::BFloat16,
        DType::F16 => Kind::Half,
        _ => Kind::Float,
    }
}

/// How many of a tensor's rows a chain of operations should take at a time. On the CPU they then
/// stay in the cache from one operation to the next. A GPU takes them all, in fewer launches.
pub(super) fn rows_at_a_time(tensor: &tch::Tensor) -> i64 {
    const VALUES_IN_CACHE: i64 = 1 << 18;
    let rows = tensor.size()[0];
    if tensor.device() == tch::Device::Cpu {
        (VALUES_IN_CACHE * rows / tensor.numel() as i64).clamp(1, rows)
    } else {
        rows
    }
}
