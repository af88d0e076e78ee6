//! A frozen matrix that stays outside Burn's parameters, in the format that it was loaded in.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use burn::module::{Param, ParamId};
use burn::tensor::{DType, Device, Tensor};

use super::parameter::{is_reparameterized, is_trainable, with_autodiff_of};
use super::shards::{host_device, row_ranges, shard_id};
use crate::kernels::cpu::convert;
use crate::kernels::cpu::gemm::Int8Columns;
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::fused::StoredRows;
use crate::ops::dispatch::fused_kernels;
use crate::ops::host::{Host, upload};
use crate::quant::RawTensor;

#[derive(Clone, derive_more::Debug)]
pub(super) struct Packed {
    /// What the CPU kernels read.
    pub(super) raw: Arc<RawTensor>,
    /// See [`WeightView::for_backward`](super::WeightView::for_backward).
    #[debug(skip)]
    pub(super) for_backward: Arc<OnceLock<Int8Columns>>,
    /// What any other backend reads, shard by shard.
    pub(super) stored: Vec<StoredRows>,
    pub(super) id: ParamId,
    pub(super) device: Device,
}

impl Packed {
    /// `device` must store the matrix's format.
    pub(super) fn new(raw: Arc<RawTensor>, id: ParamId, device: &Device) -> Self {
        let mut stored = Vec::new();
        if let Some(kernels) = fused_kernels(device) {
            for rows in row_ranges([raw.rows(), raw.cols()], device) {
                stored.push(kernels.store(&raw, rows, device));
            }
        }
        Self {
            raw,
            for_backward: Arc::default(),
            stored,
            id,
            device: device.clone(),
        }
    }

    /// The shards that the matrix would have as parameters.
    pub(super) fn parts(&self) -> Vec<PackedRows> {
        let ranges = row_ranges([self.raw.rows(), self.raw.cols()], &self.device);
        let part = |(index, rows)| PackedRows {
            raw: self.raw.clone(),
            rows,
            id: shard_id(self.id, index),
            device: self.device.clone(),
        };
        ranges.into_iter().enumerate().map(part).collect()
    }

    /// The matrix as one part. If the device has no room for that, it is on the host.
    pub(super) fn whole(&self) -> PackedRows {
        let device = if self.stored.len() > 1 {
            host_device(&self.device)
        } else {
            self.device.clone()
        };
        PackedRows {
            raw: self.raw.clone(),
            rows: 0..self.raw.rows(),
            id: self.id,
            device,
        }
    }
}

/// Some rows of a packed matrix, as Burn is shown them.
#[derive(Clone)]
pub(super) struct PackedRows {
    raw: Arc<RawTensor>,
    rows: Range<usize>,
    id: ParamId,
    device: Device,
}

impl PackedRows {
    fn shape(&self) -> [usize; 2] {
        [self.rows.len(), self.raw.cols()]
    }

    /// An f32 copy.
    pub(super) fn widen(&self) -> Tensor<2> {
        let values = if self.rows.len() == self.raw.rows() {
            convert::to_f32(&self.raw)
        } else {
            let mut values = vec![0.0; self.rows.len() * self.raw.cols()];
            Matrix::of(&self.raw).read_rows(self.rows.start, &mut values);
            values
        };
        with_autodiff_of(&self.device, upload(values, self.shape(), &self.device))
    }

    /// A frozen parameter that widens the rows if its value is asked for. The copy goes when the
    /// parameter does.
    pub(super) fn lazy(&self) -> Param<Tensor<2>> {
        let part = self.clone();
        let widen = move |device: &Device, require_grad: bool| {
            let tensor = part.widen().to_device(device);
            if require_grad {
                tensor.require_grad()
            } else {
                tensor
            }
        };
        let shape = self.shape().into();
        Param::uninitialized(self.id, widen, self.device.clone(), false, shape)
    }

    /// Whether `mapped`, which a mapper made from a clone of `lazy`, is still these frozen rows.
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
        if tensor.dtype() != DType::F32 || tensor.dims() != self.shape() {
            return false;
        }
        let matrix = Matrix::of(&self.raw);
        let mut own = vec![0.0; self.raw.cols()];
        for (row, values) in self
            .rows
            .clone()
            .zip(Host::take(tensor).chunks_exact(own.len()))
        {
            matrix.read_row(row, &mut own);
            if own != values {
                return false;
            }
        }
        true
    }
}
