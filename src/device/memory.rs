//! The memory that a device has left.

use burn::tensor::Device;

use super::limits::is_gpu;
use super::machine::available_memory;

/// The bytes that tensors on `device` can still take. `None` for a GPU whose driver does not say.
pub(crate) fn free_memory(device: &Device) -> Option<u64> {
    if !is_gpu(device) {
        return Some(available_memory());
    }
    let device = device.clone().without_autodiff();
    match device.as_dispatch() {
        // CubeCL knows the card's size and its own use of it, but not that of other programs.
        #[cfg(feature = "cube")]
        burn::backend::DispatchDevice::Cube(cube) => {
            let capacity = cube.client().properties().memory.max_memory();
            #[cfg(feature = "wgpu")]
            let capacity = capacity.or_else(|| super::adapter_memory::capacity(&device));
            let used = device
                .memory_pool_usage()
                .map_or(0, |usage| usage.bytes_in_use);
            Some(capacity?.saturating_sub(used))
        }
        // tch has no call for this. But libtorch gives the figure when it refuses an allocation.
        #[cfg(feature = "tch")]
        &burn::backend::DispatchDevice::LibTorch(card) => {
            let too_much = tch::Tensor::f_empty([1_i64 << 46], (tch::Kind::Uint8, card.into()));
            free_in_refusal(&too_much.err()?.to_string())
        }
        #[allow(unreachable_patterns)]
        _ => None,
    }
}

/// Reads "... of which 3.50 GiB is free".
#[cfg(any(feature = "tch", test))]
fn free_in_refusal(message: &str) -> Option<u64> {
    let (before, _) = message.split_once(" is free")?;
    let mut words = before.rsplit(' ');
    let unit = words.next()?;
    let number: f64 = words.next()?.parse().ok()?;
    let power = ["bytes", "KiB", "MiB", "GiB"]
        .iter()
        .position(|&known| known == unit)?;
    Some((number * 1024_f64.powi(power as i32)) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libtorchs_refusal_gives_the_free_memory() {
        let refusal = |free| {
            format!(
                "CUDA out of memory. Tried to allocate 65536.00 GiB. GPU 0 has a total capacity of \
                 23.56 GiB of which {free} is free. Including non-PyTorch memory, this process has \
                 1.25 GiB memory in use."
            )
        };
        assert_eq!(free_in_refusal(&refusal("3.50 GiB")), Some(7 << 29));
        assert_eq!(free_in_refusal(&refusal("51.00 MiB")), Some(51 << 20));
        assert_eq!(free_in_refusal(&refusal("0 bytes")), Some(0));
        assert_eq!(free_in_refusal("CUDA error: no kernel image"), None);
    }
}
