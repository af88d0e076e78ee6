//! How much memory a wgpu adapter has. CubeCL asks only under the features `vulkan` and `metal`.

use std::sync::{Mutex, PoisonError};

use burn::tensor::Device;
use burn::tensor::wgpu::wgpu::{Adapter, DeviceType, hal};

use super::machine::available_memory;

/// Vulkan's flag for a heap that is on the card.
const DEVICE_LOCAL: u32 = 1;

static CAPACITIES: Mutex<Vec<(Device, u64)>> = Mutex::new(Vec::new());

/// Only the code that starts a device sees its adapter, so it leaves the answer here.
pub(super) fn note_capacity(device: &Device, adapter: &Adapter) {
    let bytes = match adapter.get_info().device_type {
        DeviceType::IntegratedGpu => Some(available_memory()),
        _ => largest_vulkan_heap(adapter),
    };
    let mut known = CAPACITIES.lock().unwrap_or_else(PoisonError::into_inner);
    known.extend(bytes.map(|bytes| (device.clone(), bytes)));
}

pub(super) fn capacity(device: &Device) -> Option<u64> {
    let known = CAPACITIES.lock().unwrap_or_else(PoisonError::into_inner);
    let (_, bytes) = known.iter().find(|(other, _)| other == device)?;
    Some(*bytes)
}

fn largest_vulkan_heap(adapter: &Adapter) -> Option<u64> {
    // SAFETY: the handles are only read, and `adapter` keeps them alive.
    let memory = unsafe {
        let vulkan = adapter.as_hal::<hal::api::Vulkan>()?;
        let instance = vulkan.shared_instance().raw_instance();
        instance.get_physical_device_memory_properties(vulkan.raw_physical_device())
    };
    let heaps = memory.memory_heaps_as_slice().iter();
    let on_card = heaps.filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL != 0);
    on_card.map(|heap| heap.size).max()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use crate::Backend;

    #[test]
    fn a_vulkan_adapter_tells_its_memory() {
        let device = Backend::Wgpu.open().unwrap().device;
        assert!(capacity(&device).is_some_and(|bytes| bytes >= 1 << 28));
    }
}
