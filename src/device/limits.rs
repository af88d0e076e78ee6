//! What a device can hold.

use burn::tensor::Device;

use super::machine::available_memory;
use crate::error::{Error, Result, diagnostic, size};

/// Asking the system for its free memory takes a moment, which a tensor of up to this many bytes
/// need not spend.
const SMALL: u64 = 1 << 28;

/// Refuses an f32 tensor that `device` cannot hold, before it is allocated. `name` is plural.
pub(crate) fn check_tensor_size(
    shape: &[usize],
    device: &Device,
    name: &str,
    way_out: &str,
) -> Result<()> {
    let needed = f32_bytes(shape);
    let limit = tensor_limit(device) as u64;
    if needed > limit {
        return Err(Error::Device(diagnostic!(
            "{name} need {}, but one tensor on this device can have {}; {way_out}",
            size(needed),
            size(limit)
        )));
    }
    if needed > SMALL && !is_gpu(device) {
        check_host_size(shape, name, way_out)?;
    }
    Ok(())
}

/// Refuses f32 values that the host's free memory cannot hold.
pub(crate) fn check_host_size(shape: &[usize], name: &str, way_out: &str) -> Result<()> {
    let needed = f32_bytes(shape);
    let free = available_memory();
    if needed > free {
        return Err(Error::Device(diagnostic!(
            "{name} need {}, but {} of memory is free; {way_out}",
            size(needed),
            size(free)
        )));
    }
    Ok(())
}

fn f32_bytes(shape: &[usize]) -> u64 {
    shape
        .iter()
        .fold(4, |bytes, &len| bytes.saturating_mul(len as u64))
}

/// The most bytes that one tensor may hold. For wgpu this is the adapter's binding limit.
fn tensor_limit(device: &Device) -> usize {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "cube")]
        burn::backend::DispatchDevice::Cube(cube) => {
            (cube.client().properties().memory.max_page_size as usize).min(i32::MAX as usize)
        }
        #[allow(unreachable_patterns)]
        _ => usize::MAX,
    }
}

/// The most f32 values of one block of scores or logits: 64 MiB, or on a GPU, which needs larger
/// matmuls to be busy, 256 MiB.
pub(crate) fn scratch_limit(device: &Device) -> usize {
    let values = if is_gpu(device) { 1 << 26 } else { 1 << 24 };
    values.min(tensor_limit(device) / 8)
}

/// The most rows that one matrix of `width` f32 columns may have.
pub(crate) fn row_limit(device: &Device, width: usize) -> usize {
    // Mesa's software adapter ends any loop after 65,535 turns, with no error, and a sum may walk
    // all the rows.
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
        #[cfg(feature = "cube")]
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

pub(crate) fn is_libtorch_cpu(device: &Device) -> bool {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "tch")]
        #[allow(deprecated)]
        burn::backend::DispatchDevice::LibTorch(torch) => {
            matches!(torch, burn::backend::libtorch::LibTorchDevice::Cpu)
        }
        #[allow(unreachable_patterns)]
        _ => false,
    }
}
