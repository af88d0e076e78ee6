//! Making a weight, and reading it.

use std::sync::{Arc, OnceLock};

use burn::module::{Param, ParamId};
use burn::tensor::{Device, Tensor};

use super::checksum::{checksum, matrix_checksum};
use super::packed::{Packed, PackedRows};
use super::parameter::is_trainable;
use super::shards::{self, Shards};
use crate::error::{Error, Result, diagnostic};
use crate::kernels::cpu::convert;
use crate::kernels::cpu::gemm::{ComputeDtype, Int8Columns, Operand};
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::fused::{Shard, StoredRows};
use crate::ops::autodiff::Link;
use crate::ops::compute::Compute;
use crate::ops::dispatch::stores;
use crate::ops::host::{Host, to_f32};
use crate::quant::{Format, RawTensor, WeightType};

#[derive(Clone, Debug)]
pub(crate) struct Weight {
    pub(super) shape: [usize; 2],
    pub(super) storage: Storage,
    /// Of the values that it was loaded with. A packed weight cannot change, so it gets one only if
    /// it is widened.
    pub(super) checksum: Option<u64>,
    /// What it is multiplied in.
    compute_dtype: ComputeDtype,
}

#[derive(Clone, Debug)]
pub(super) enum Storage {
    Dense(Shards),
    Packed(Packed),
}

/// A weight's values, kept alive for a kernel.
pub(in crate::ops) enum WeightView {
    Dense { values: Host, cols: usize },
    Packed(Arc<RawTensor>, Arc<OnceLock<Int8Columns>>),
}

impl WeightView {
    pub(in crate::ops) fn matrix(&self) -> Matrix<'_> {
        match self {
            Self::Dense { values, cols } => Matrix::f32(values, *cols),
            Self::Packed(raw, _) => Matrix::of(raw),
        }
    }

    /// The weight as the right side of the input gradient's matmul. Any copy is made at its first use.
    pub(in crate::ops) fn for_backward(&self, compute_dtype: ComputeDtype) -> Operand<'_> {
        let matrix = self.matrix();
        match self {
            Self::Packed(raw, copy) if keeps_copy(raw, compute_dtype) => {
                matrix.with_copy(copy.get_or_init(|| Int8Columns::new(matrix.into())))
            }
            _ => matrix.into(),
        }
    }
}

/// The backward pass reads a weight down its columns, which is slow to quantize. So under int8, a frozen
/// float weight keeps a quantized copy. A quantized weight was chosen to save memory, and keeps none.
fn keeps_copy(raw: &RawTensor, compute_dtype: ComputeDtype) -> bool {
    compute_dtype == ComputeDtype::Int8 && matches!(raw.format, Format::Float(_))
}

impl Weight {
    /// A trainable weight from a tensor.
    pub(crate) fn from_tensor(tensor: Tensor<2>) -> Self {
        let shape = tensor.dims();
        let device = tensor.device();
        let mut shards = vec![Param::from_tensor(to_f32(tensor).detach())];
        if !shape.contains(&0) && shards::row_ranges(shape, &device).len() > 1 {
            shards = shards::split_again(&shards, &device);
        }
        Self {
            shape,
            storage: Storage::Dense(shards),
            checksum: None,
            compute_dtype: Compute::Auto.compute_dtype(&device),
        }
    }

    /// A trainable weight in f32.
    pub(crate) fn trainable(raw: &RawTensor, device: &Device) -> Self {
        Self::dense(raw, device, true)
    }

    /// A frozen weight: packed, or in f32 on a backend that no feature of ours names.
    pub(crate) fn frozen(raw: RawTensor, weight_type: WeightType, device: &Device) -> Result<Self> {
        Self::check_type(weight_type, device)?;
        let format = weight_type.format(raw.format);
        if stores(device, format) {
            Ok(Self::packed(convert::to_format(raw, format)?, device))
        } else {
            Ok(Self::dense(&raw, device, false))
        }
    }

    /// Refuses a quantized type that `device` cannot multiply.
    pub(crate) fn check_type(weight_type: WeightType, device: &Device) -> Result<()> {
        if weight_type.is_quantized() && !stores(device, weight_type.format(Format::F32)) {
            return Err(Error::Device(diagnostic!(
                "this backend has no {weight_type} weights; flex, ndarray and wgpu do"
            )));
        }
        Ok(())
    }

    fn dense(raw: &RawTensor, device: &Device, trainable: bool) -> Self {
        let shards = shards::split(Matrix::of(raw), ParamId::new(), device, trainable);
        Self {
            shape: [raw.rows(), raw.cols()],
            storage: Storage::Dense(shards),
            checksum: Some(matrix_checksum(Matrix::of(raw))),
            compute_dtype: Compute::Auto.compute_dtype(device),
        }
    }

    fn packed(raw: RawTensor, device: &Device) -> Self {
        raw.prefault();
        let shape = [raw.rows(), raw.cols()];
        let packed = Packed::new(Arc::new(raw), ParamId::new(), device);
        Self {
            shape,
            storage: Storage::Packed(packed),
            checksum: None,
            compute_dtype: Compute::Auto.compute_dtype(device),
        }
    }

    /// A weight with other rows, which is frozen if this one is. If it is packed, it is stored as
    /// `weight_type`.
    pub(crate) fn with_values(&self, values: Vec<f32>, weight_type: WeightType) -> Result<Self> {
        let [_, cols] = self.shape;
        let shape = vec![values.len() / cols, cols];
        let raw = RawTensor::from_f32(values, shape);
        let mut weight = match &self.storage {
            Storage::Dense(shards) => Self::dense(&raw, &self.device(), is_trainable(&shards[0])),
            Storage::Packed(packed) => Self::frozen(raw, weight_type, &packed.device)?,
        };
        weight.compute_dtype = self.compute_dtype;
        Ok(weight)
    }

    pub(crate) fn compute_dtype(&self) -> ComputeDtype {
        self.compute_dtype
    }

    pub(crate) fn set_compute_dtype(&mut self, compute_dtype: ComputeDtype) {
        self.compute_dtype = compute_dtype;
    }

    /// Whether the values are still those that it was loaded with. It reads all of a dense weight.
    pub(crate) fn is_unchanged(&self) -> bool {
        self.is_packed() || self.checksum == Some(checksum(&self.to_f32()))
    }

    /// This weight after a move or a mapper, which may widen it.
    pub(super) fn with_storage(self, change: impl FnOnce(Storage) -> Storage) -> Self {
        let raw = match &self.storage {
            Storage::Packed(packed) => Some(packed.raw.clone()),
            Storage::Dense(_) => None,
        };
        let storage = change(self.storage);
        let checksum = match (raw, &storage) {
            (Some(raw), Storage::Dense(_)) => Some(matrix_checksum(Matrix::of(&raw))),
            _ => self.checksum,
        };
        Self {
            shape: self.shape,
            storage,
            checksum,
            compute_dtype: self.compute_dtype,
        }
    }

    pub(super) fn is_packed(&self) -> bool {
        matches!(self.storage, Storage::Packed(_))
    }

    /// How the values are stored.
    pub(crate) fn weight_type(&self) -> WeightType {
        match &self.storage {
            Storage::Dense(_) => Format::F32.into(),
            Storage::Packed(packed) => packed.raw.format.into(),
        }
    }

    pub(crate) fn shape(&self) -> [usize; 2] {
        self.shape
    }

    /// The memory of the values, and of any copy [for the backward pass](WeightView::for_backward).
    #[cfg(any(test, feature = "text"))]
    pub(crate) fn bytes_in_training(&self) -> usize {
        let len = self.shape[0] * self.shape[1];
        match &self.storage {
            Storage::Dense(_) => size_of::<f32>() * len,
            Storage::Packed(Packed { raw, .. }) if keeps_copy(raw, self.compute_dtype) => {
                raw.bytes().len() + len
            }
            Storage::Packed(Packed { raw, .. }) => raw.bytes().len(),
        }
    }

    pub(crate) fn device(&self) -> Device {
        match &self.storage {
            Storage::Dense(shards) => shards[0].lazy_device(),
            Storage::Packed(packed) => packed.device.clone(),
        }
    }

    /// The weight as tensors, for the reference implementations. A packed weight is widened.
    pub(in crate::ops) fn shards(&self) -> Vec<Tensor<2>> {
        match &self.storage {
            Storage::Dense(shards) => shards.iter().map(|shard| to_f32(shard.val())).collect(),
            Storage::Packed(packed) => packed.parts().iter().map(PackedRows::widen).collect(),
        }
    }

    /// The shards of a packed weight, on a backend that has fused kernels.
    pub(in crate::ops) fn stored(&self) -> Option<&[StoredRows]> {
        match &self.storage {
            Storage::Dense(_) => None,
            Storage::Packed(packed) => Some(&packed.stored),
        }
    }

    /// The weight for the fused kernels, and the places of its shards in the graph.
    pub(in crate::ops) fn device_shards(&self) -> (Vec<Shard>, Vec<Link>) {
        if let Some(stored) = self.stored() {
            return (
                stored.iter().cloned().map(Shard::Stored).collect(),
                Vec::new(),
            );
        }
        let tensors = self.shards();
        let links = tensors.iter().map(Link::to).collect();
        let plain = tensors.into_iter().map(Tensor::without_autodiff);
        (plain.map(Shard::Dense).collect(), links)
    }

    /// The weight for a CPU kernel, and its place in the graph.
    pub(in crate::ops) fn view(&self) -> (WeightView, Link) {
        let whole = match &self.storage {
            Storage::Packed(packed) => {
                return (
                    WeightView::Packed(packed.raw.clone(), packed.for_backward.clone()),
                    Link::default(),
                );
            }
            Storage::Dense(shards) if shards.len() == 1 => to_f32(shards[0].val()),
            Storage::Dense(_) => Tensor::cat(self.shards(), 0),
        };
        let view = WeightView::Dense {
            values: Host::read(&whole),
            cols: self.shape[1],
        };
        (view, Link::to(&whole))
    }

    pub(crate) fn to_f32(&self) -> Vec<f32> {
        match &self.storage {
            Storage::Dense(shards) => shards::join(shards),
            Storage::Packed(packed) => convert::to_f32(&packed.raw),
        }
    }
}
