//! Which kernels a device runs, and in which types. `host::has_kernels` answers that for the CPU
//! kernels.

use burn::tensor::{DType, Device};

use super::host::has_kernels;
use crate::kernels::cpu::gemm::ComputeDtype;
use crate::kernels::fused::Fused;
use crate::quant::Format;

/// The kernels of libtorch or of the CubeCL backends, if `device` is theirs.
pub(super) fn fused_kernels(device: &Device) -> Option<&'static dyn Fused> {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "tch")]
        burn::backend::DispatchDevice::LibTorch(_) => Some(&crate::kernels::torch::Torch),
        #[cfg(feature = "cube")]
        burn::backend::DispatchDevice::Cube(_) => Some(&crate::kernels::cube::Cube),
        #[allow(unreachable_patterns)]
        _ => None,
    }
}

/// Whether `device` holds a frozen weight in `format`, and need not widen it.
pub(crate) fn stores(device: &Device, format: Format) -> bool {
    has_kernels(device) || fused_kernels(device).is_some_and(|kernels| kernels.stores(format))
}

/// Whether tensors on `device` can be multiplied in this 16-bit type. The CPU kernels round by
/// themselves, and their tensors stay f32.
pub(super) fn multiplies_in(device: &Device, dtype: DType) -> bool {
    fused_kernels(device).is_some() && device.supports_dtype(dtype)
}

/// The type of the tensors that go into a matmul.
pub(crate) fn matmul_dtype(compute_dtype: ComputeDtype, device: &Device) -> DType {
    match compute_dtype {
        ComputeDtype::Bf16 if multiplies_in(device, DType::BF16) => DType::BF16,
        ComputeDtype::F16 if multiplies_in(device, DType::F16) => DType::F16,
        _ => DType::F32,
    }
}
