//! Sharing a machine's GPUs between its processes.

#[cfg(any(feature = "text", feature = "cube"))]
use burn::tensor::Device;

/// How many GPUs the machine has of the kind that `device` is. It starts none of them.
#[cfg(any(feature = "text", feature = "cube"))]
pub(crate) fn gpu_count(device: &Device) -> usize {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "cube")]
        burn::backend::DispatchDevice::Cube(cube) => {
            burn_cubecl::CubeDevice::enumerate(cube.to_id()).len()
        }
        #[cfg(feature = "tch")]
        burn::backend::DispatchDevice::LibTorch(_) => tch::Cuda::device_count() as usize,
        #[allow(unreachable_patterns)]
        _ => 0,
    }
}

/// The GPU of a machine's process number `slot`. They take turns.
pub(crate) fn gpu_of(slot: usize, gpus: usize) -> usize {
    slot % gpus.max(1)
}

/// How many of a machine's `processes` run on the GPU of the one at `slot`.
#[cfg(any(feature = "text", test))]
pub(crate) fn processes_on_gpu(slot: usize, processes: usize, gpus: usize) -> usize {
    let shares = |&other: &usize| gpu_of(other, gpus) == gpu_of(slot, gpus);
    (0..processes).filter(shares).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_share_the_gpus_evenly() {
        let gpus = Vec::from_iter((0..5).map(|slot| gpu_of(slot, 2)));
        assert_eq!(gpus, [0, 1, 0, 1, 0]);
        let sharing = Vec::from_iter((0..5).map(|slot| processes_on_gpu(slot, 5, 2)));
        assert_eq!(sharing, [3, 2, 3, 2, 3]);
        assert_eq!(processes_on_gpu(1, 2, 8), 1);
    }
}
