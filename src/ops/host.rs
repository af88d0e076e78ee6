//! Between Burn's tensors and slices. On Flex and ndarray nothing is copied in either direction.
#![allow(deprecated)] // ndarray

use std::ops::Deref;

#[cfg(any(feature = "flex", feature = "ndarray"))]
use burn::backend::DispatchDevice;
#[cfg(feature = "flex")]
use burn::backend::{Flex, flex::FlexTensor};
#[cfg(feature = "ndarray")]
use burn::backend::{
    NdArray,
    ndarray::{NdArrayTensor, SharedArray},
};
use burn::tensor::{DType, Device, Int, Tensor, TensorData};

/// Whether tensors on this device live where our CPU kernels can reach them.
pub(crate) fn has_kernels(device: &Device) -> bool {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "flex")]
        DispatchDevice::Flex(_) => true,
        #[cfg(feature = "ndarray")]
        DispatchDevice::NdArray(_) => true,
        #[allow(unreachable_patterns)]
        _ => false,
    }
}

/// A tensor's values as contiguous f32, outside any graph.
#[derive(Clone)]
pub(crate) enum Host {
    #[cfg(feature = "flex")]
    Flex(FlexTensor),
    #[cfg(feature = "ndarray")]
    NdArray(SharedArray<f32>),
    Copied(Vec<f32>, Vec<usize>, Device),
}

impl Host {
    /// Holds `values` for `device`.
    pub(super) fn new(values: Vec<f32>, shape: &[usize], device: &Device) -> Self {
        let device = device.clone().without_autodiff();
        match device.as_dispatch() {
            #[cfg(feature = "flex")]
            DispatchDevice::Flex(_) => Self::Flex(FlexTensor::from_data(TensorData::new(
                values,
                shape.to_vec(),
            ))),
            // `from_data` would give borrowed storage, which ndarray copies whenever the tensor is
            // cloned.
            #[cfg(feature = "ndarray")]
            DispatchDevice::NdArray(_) => Self::NdArray(
                SharedArray::from_shape_vec(shape, values).expect("the values fill the shape"),
            ),
            #[allow(unreachable_patterns)]
            _ => Self::Copied(values, shape.to_vec(), device),
        }
    }

    pub(crate) fn read<const D: usize>(tensor: &Tensor<D>) -> Self {
        Self::take(tensor.clone())
    }

    /// Like [`Host::read`], but if this was the last handle, [`Host::make_mut`] then works in
    /// place.
    pub(crate) fn take<const D: usize>(tensor: Tensor<D>) -> Self {
        let tensor = to_f32(tensor.without_autodiff());
        let device = tensor.device();
        let shape = tensor.dims();
        match device.as_dispatch() {
            #[cfg(feature = "flex")]
            DispatchDevice::Flex(_) => {
                let tensor = tensor
                    .try_into_primitive::<Flex>()
                    .expect("a float tensor on Flex");
                Self::Flex(if tensor.as_slice::<f32>().is_some() {
                    tensor
                } else {
                    tensor.to_contiguous()
                })
            }
            #[cfg(feature = "ndarray")]
            DispatchDevice::NdArray(_) => {
                let Ok(NdArrayTensor::F32(storage)) = tensor.try_into_primitive::<NdArray>() else {
                    unreachable!("an f32 tensor on ndarray")
                };
                match storage.into_shared() {
                    array if array.is_standard_layout() => Self::NdArray(array),
                    array => Self::NdArray(array.as_standard_layout().into_owned().into_shared()),
                }
            }
            #[allow(unreachable_patterns)]
            _ => match tensor.try_into_vec_as::<f32>() {
                Ok(values) => Self::Copied(values, shape.to_vec(), device),
                Err(error) => panic!("the device failed: {error}"),
            },
        }
    }

    /// Whether [`Host::make_mut`] would copy.
    pub(super) fn is_shared(&self) -> bool {
        match self {
            #[cfg(feature = "flex")]
            Self::Flex(tensor) => !tensor.is_unique(),
            #[cfg(feature = "ndarray")]
            Self::NdArray(array) => !array.is_unique(),
            Self::Copied(..) => false,
        }
    }

    pub(crate) fn make_mut(&mut self) -> &mut [f32] {
        match self {
            #[cfg(feature = "flex")]
            Self::Flex(tensor) => {
                let (start, end) = tensor
                    .layout()
                    .contiguous_offsets()
                    .expect("made contiguous");
                &mut tensor.storage_mut()[start..end]
            }
            #[cfg(feature = "ndarray")]
            Self::NdArray(array) => array.as_slice_mut().expect("made contiguous"),
            Self::Copied(values, ..) => values,
        }
    }

    pub(crate) fn into_tensor<const D: usize>(self) -> Tensor<D> {
        match self {
            #[cfg(feature = "flex")]
            Self::Flex(tensor) => Tensor::from_primitive::<Flex>(tensor),
            #[cfg(feature = "ndarray")]
            Self::NdArray(array) => {
                Tensor::from_primitive::<NdArray>(NdArrayTensor::F32(array.into()))
            }
            Self::Copied(values, shape, device) => {
                Tensor::from_data(TensorData::new(values, shape), (&device, DType::F32))
            }
        }
    }
}

impl Deref for Host {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        match self {
            #[cfg(feature = "flex")]
            Self::Flex(tensor) => tensor.as_slice().expect("made contiguous"),
            #[cfg(feature = "ndarray")]
            Self::NdArray(array) => array.as_slice().expect("made contiguous"),
            Self::Copied(values, ..) => values,
        }
    }
}

pub(crate) fn to_f32<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    match tensor.dtype() {
        DType::F32 => tensor,
        DType::QFloat(_) => to_f32(tensor.dequantize()),
        _ => tensor.cast(DType::F32),
    }
}

/// An f32 tensor on `device`, outside any graph.
pub(crate) fn upload<const D: usize>(
    values: Vec<f32>,
    shape: [usize; D],
    device: &Device,
) -> Tensor<D> {
    Host::new(values, &shape, device).into_tensor()
}

pub(crate) fn indices(values: impl IntoIterator<Item = usize>, device: &Device) -> Tensor<1, Int> {
    let values: Vec<i64> = values.into_iter().map(|value| value as i64).collect();
    let shape = [values.len()];
    Tensor::from_data(
        TensorData::new(values, shape),
        &device.clone().without_autodiff(),
    )
}
