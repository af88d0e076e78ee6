//! Between Burn's tensors and CubeCL's buffers.

use burn::backend::Cube;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, TensorMetadata};
use burn::tensor::{DType, Int, Tensor};
use burn_cubecl::CubeBackend;
use burn_cubecl::cubecl::prelude::*;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use burn_fusion::custom::{OperationIr, OperationOutput, StreamId};
use burn_fusion::{Fusion, FusionBackend, NoOp, get_client};

/// Burn wraps its CubeCL backend in [`Fusion`] if any crate of the build asks for that, which ours
/// cannot know. So both forms give up and take back a plain tensor.
trait Unwrap: Backend {
    fn float(tensor: FloatTensor<Self>) -> CubeTensor;
    fn int(tensor: IntTensor<Self>) -> CubeTensor;
    fn wrap(tensor: CubeTensor) -> FloatTensor<Self>;
}

impl Unwrap for CubeBackend {
    fn float(tensor: CubeTensor) -> CubeTensor {
        tensor
    }

    fn int(tensor: CubeTensor) -> CubeTensor {
        tensor
    }

    fn wrap(tensor: CubeTensor) -> CubeTensor {
        tensor
    }
}

impl<B: FusionBackend + Unwrap> Unwrap for Fusion<B> {
    fn float(tensor: FloatTensor<Self>) -> CubeTensor {
        B::float(tensor.client.clone().resolve_tensor_float::<B>(tensor))
    }

    fn int(tensor: IntTensor<Self>) -> CubeTensor {
        B::int(tensor.client.clone().resolve_tensor_int::<B>(tensor))
    }

    fn wrap(tensor: CubeTensor) -> FloatTensor<Self> {
        let tensor = B::wrap(tensor);
        let client = get_client::<B>(&tensor.device());
        let shape = tensor.shape();
        let dtype = tensor.dtype();
        let register = || client.register_tensor_handle(B::float_tensor_handle(tensor));
        let init = OperationIr::Init(burn_ir::InitOperationIr::create(shape, dtype, register));
        client
            .register(StreamId::current(), init, NoOp::<B>::new())
            .output()
    }
}

/// The tensor as it lies, perhaps transposed or as part of a larger one.
pub(super) fn strided<const D: usize>(tensor: Tensor<D>) -> CubeTensor {
    let primitive = tensor.try_into_primitive::<Cube>();
    <Cube as Unwrap>::float(primitive.expect("a float tensor on CubeCL, outside the graph"))
}

/// A tensor whose values lie in order with no gaps, as our kernels index them.
#[derive(Clone)]
pub(super) struct Buffer(pub(super) CubeTensor);

impl Buffer {
    pub(super) fn new<const D: usize>(tensor: Tensor<D>) -> Self {
        Self(into_contiguous(strided(tensor)))
    }

    /// One to write into: the tensor itself if this was its only handle, and otherwise a copy.
    pub(super) fn unshared<const D: usize>(tensor: Tensor<D>) -> Self {
        let Self(tensor) = Self::new(tensor);
        if tensor.can_mut() {
            Self(tensor)
        } else {
            Self(into_contiguous(tensor.copy()))
        }
    }

    /// Integers as i32, whatever the device's default is.
    pub(super) fn integers<const D: usize>(tensor: Tensor<D, Int>) -> Self {
        let primitive = tensor.cast(DType::I32).try_into_primitive::<Cube>();
        let tensor = <Cube as Unwrap>::int(primitive.expect("an integer tensor on CubeCL"));
        Self(into_contiguous(tensor))
    }

    /// Room on the same device, not yet written.
    pub(super) fn empty<const D: usize>(&self, shape: [usize; D], dtype: DType) -> Self {
        let CubeTensor { client, device, .. } = &self.0;
        Self(empty_device_contiguous_dtype(
            client.clone(),
            device.clone(),
            shape.into(),
            dtype,
        ))
    }

    pub(super) fn into_tensor<const D: usize>(self) -> Tensor<D> {
        Tensor::from_primitive::<Cube>(<Cube as Unwrap>::wrap(self.0))
    }

    pub(super) fn client(&self) -> &Client {
        &self.0.client
    }

    pub(super) fn arg(&self) -> BufferArg {
        self.0.clone().into_buffer_arg()
    }

    /// The same memory, for a kernel that reads it as 32-bit words.
    pub(super) fn words(&self) -> BufferArg {
        let len = self.0.shape().num_elements() * self.0.dtype.size() / size_of::<u32>();
        // SAFETY: the buffer holds that many words.
        unsafe { BufferArg::from_raw_parts(self.0.handle.clone(), len) }
    }

    /// What a kernel's type parameter is for these values.
    pub(super) fn element(&self) -> ElemType {
        burn::backend::cubecl::dtype_to_storage_type(self.0.dtype)
    }
}
