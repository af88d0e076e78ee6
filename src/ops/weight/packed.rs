//! A frozen matrix that stays outside Burn, in the format that it was loaded in, for the CPU
//! kernels.

use std::sync::Arc;

use burn::module::{Param, ParamId};
use burn::tensor::{DType, Device, Tensor};

use super::parameter::{is_reparameterized, is_trainable, with_autodiff_of};
use crate::kernels::cpu::convert;
use crate::kernels::cpu::matrix::Matrix;
use crate::ops::host::{Host, upload};
use crate::quant::RawTensor;

#[derive(Clone, Debug)]
pub(super) struct Packed {
    pub(super) raw: Arc<RawTensor>,
    pub(super) id: ParamId,
    pub(super) device: Device,
}

impl Packed {
    /// An f32 copy.
    pub(super) fn widen(&self) -> Tensor<2> {
        let shape = [self.raw.rows(), self.raw.cols()];
        let tensor = upload(convert::to_f32(&self.raw), shape, &self.device);
        with_autodiff_of(&self.device, tensor)
    }

    /// A frozen parameter that widens the matrix if its value is asked for. The copy goes when the
    /// parameter does.
    pub(super) fn lazy(&self) -> Param<Tensor<2>> {
        let packed = self.clone();
        let widen = move |device: &Device, require_grad: bool| {
            let tensor = packed.widen().to_device(device);
            if require_grad {
                tensor.require_grad()
            } else {
                tensor
            }
        };
        let shape = [self.raw.rows(), self.raw.cols()];
        Param::uninitialized(self.id, widen, self.device.clone(), false, shape.into())
    }

    /// Whether `mapped`, which a mapper made from a clone of `lazy`, is still this frozen matrix.
    pub(super) fn is_unchanged(&self, lazy: Param<Tensor<2>>, mapped: &Param<Tensor<2>>) -> bool {
        if is_trainable(mapped) || is_reparameterized(mapped) || mapped.lazy_device() != self.device
        {
            return false;
        }
        if !mapped.is_initialized() {
            // The clones of a lazy parameter share one flag, so `mapped` is a clone if it follows a
            // change to `lazy`.
            let lazy = lazy.set_require_grad(true);
            let is_clone = is_trainable(mapped);
            drop(lazy.set_require_grad(false));
            if is_clone {
                return true;
            }
        }
        self.equals(mapped.val())
    }

    fn equals(&self, tensor: Tensor<2>) -> bool {
        if tensor.dtype() != DType::F32 || tensor.dims()[..] != self.raw.shape {
            return false;
        }
        let matrix = Matrix::of(&self.raw);
        let mut own = vec![0.0; self.raw.cols()];
        for (row, values) in Host::take(tensor).chunks_exact(own.len()).enumerate() {
            matrix.read_row(row, &mut own);
            if own != values {
                return false;
            }
        }
        true
    }
}
