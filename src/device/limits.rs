//! What a device can hold.

use burn::tensor::Device;

/// The most bytes that one tensor may hold. For wgpu this is the adapter's binding limit.
pub(crate) fn tensor_limit(device: &Device) -> usize {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm"))]
        burn::backend::DispatchDevice::Cube(cube) => {
            (cube.client().properties().memory.max_page_size as usize).min(i32::MAX as usize)
        }
        #[allow(unreachable_patterns)]
        _ => usize::MAX,
    }
}

/// The most rows that one matrix of `width` f32 columns may have.
pub(crate) fn row_limit(device: &Device, width: usize) -> usize {
    // Mesa's software adapter ends any loop after 65,535 turns, with no error, and a sum may walk all the rows.
    let loops = if tensor_limit(device) < usize::MAX && !is_gpu(device) {
        1 << 15
    } else {
        usize::MAX
    };
    (tensor_limit(device) / (4 * width)).clamp(1, loops)
}

/// Whether tensors on this device live in a card's memory and not in the host's.
pub(crate) fn is_gpu(device: &Device) -> bool {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm"))]
        burn::backend::DispatchDevice::Cube(_) => device
            .identity()
            .is_some_and(|found| found.physical.is_some()),
        #[cfg(feature = "tch")]
        #[allow(deprecated)]
        burn::backend::DispatchDevice::LibTorch(torch) => {
            matches!(torch, burn::backend::libtorch::LibTorchDevice::Cuda(_))
        }
        #[allow(unreachable_patterns)]
        _ => false,
    }
}
