//! Starting the backends that can drive a GPU.

use burn::tensor::Device;

use super::backend::{Backend, Opened, Placement};
#[cfg(feature = "cube")]
use super::cube::{keep_compiled_kernels, probe};
#[cfg(feature = "cube")]
use super::share::gpu_count;
use super::share::gpu_of;
use crate::error::{Error, Result, diagnostic};

#[cfg(feature = "wgpu")]
pub(super) fn wgpu(placement: &Placement) -> Result<Opened> {
    use burn::tensor::DeviceKind::{Cpu, DefaultDevice, DiscreteGpu, IntegratedGpu};

    keep_compiled_kernels();
    let kinds = match placement {
        Placement::Any(slot) => {
            // A lone process need not count the GPUs.
            let number = match slot {
                0 => 0,
                _ => gpu_of(*slot, gpu_count(&Device::wgpu(DiscreteGpu(0)))),
            };
            vec![DiscreteGpu(number), IntegratedGpu(0), DefaultDevice]
        }
        Placement::Named(name) => {
            let (kind, number) = name.split_once(':').unwrap_or(("", name));
            match (kind, number.parse()) {
                _ if name == "cpu" => vec![Cpu],
                ("", Ok(number)) => vec![DiscreteGpu(number), IntegratedGpu(number)],
                ("discrete", Ok(number)) => vec![DiscreteGpu(number)],
                ("integrated", Ok(number)) => vec![IntegratedGpu(number)],
                _ => {
                    let hint = "use a number, discrete:N, integrated:N or cpu";
                    return Err(Error::Device(diagnostic!(
                        "wgpu has no device called {name:?}; {hint}"
                    )));
                }
            }
        }
    };
    let mut cause = String::new();
    let mut failures = Vec::new();
    for kind in kinds {
        match wgpu_adapter(kind).map(|opened| (probe(&opened.device), opened)) {
            Ok((Ok(()), opened)) => return Ok(opened.after(failures)),
            Ok((Err(error), Opened { name, .. })) => {
                failures.push(format!("wgpu cannot run a kernel on {name} ({error})"));
            }
            Err(error) => cause = error,
        }
    }
    if let Some(first) = failures.into_iter().next() {
        return Err(Error::Device(first.into()));
    }
    if let Placement::Named(name) = placement
        && let Ok(Opened { name: other, .. }) = wgpu_adapter(DefaultDevice)
    {
        return Err(Error::Device(diagnostic!(
            "wgpu has no device {name:?}; its default is {other}"
        )));
    }
    let hint = "install a Vulkan, Metal or DirectX 12 driver (Debian: mesa-vulkan-drivers), or choose another backend";
    Err(Error::Device(diagnostic!(
        "wgpu found no adapter ({cause}); {hint}"
    )))
}

/// wgpu starts each adapter once per process, so the answer is kept.
#[cfg(feature = "wgpu")]
fn wgpu_adapter(kind: burn::tensor::DeviceKind) -> Result<Opened, String> {
    use std::collections::BTreeMap;
    use std::sync::{Mutex, PoisonError};

    use burn::tensor::wgpu::wgpu::DeviceType;

    static STARTED: Mutex<BTreeMap<String, Result<Opened, String>>> = Mutex::new(BTreeMap::new());
    let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
    let answer = started.entry(format!("{kind:?}")).or_insert_with(|| {
        let (device, setup) = Device::wgpu_options()
            .device_kind(kind)
            .init_with_setup()
            .map_err(|e| e.to_string())?;
        let adapter = setup.adapter.get_info();
        let is_gpu = adapter.device_type != DeviceType::Cpu;
        let name = format!(
            "{}, {}{}",
            adapter.name,
            adapter.backend,
            if is_gpu { "" } else { ", software adapter" }
        );
        super::adapter_memory::note_capacity(&device, &setup.adapter);
        Ok(Opened {
            is_card: adapter.device_type == DeviceType::DiscreteGpu,
            ..Opened::new(device, Backend::Wgpu, name, is_gpu)
        })
    });
    answer.clone()
}

#[cfg(feature = "tch")]
#[allow(deprecated)]
pub(super) fn libtorch(placement: &Placement) -> Result<Opened> {
    let cards = tch::Cuda::device_count() as usize;
    let name = match placement {
        Placement::Any(slot) if cards > 0 => format!("cuda:{}", gpu_of(*slot, cards)),
        Placement::Any(_) if tch::utils::has_mps() => "mps".to_owned(),
        Placement::Any(_) => "cpu".to_owned(),
        Placement::Named(name) if name == "cuda" => "cuda:0".to_owned(),
        Placement::Named(name) => name.clone(),
    };
    let device = match (
        name.as_str(),
        name.trim_start_matches("cuda:").parse::<usize>(),
    ) {
        ("cpu", _) => Device::libtorch(),
        ("mps", _) if tch::utils::has_mps() => Device::libtorch_mps(),
        (_, Ok(card)) if card < cards => Device::libtorch_cuda(card),
        _ => {
            let mut found = vec!["cpu".to_owned()];
            found.extend((0..cards).map(|card| format!("cuda:{card}")));
            found.extend(tch::utils::has_mps().then(|| "mps".to_owned()));
            return Err(Error::Device(diagnostic!(
                "this libtorch has no device {name:?}; it has {}",
                found.join(", ")
            )));
        }
    };
    let is_gpu = name != "cpu";
    let name = if is_gpu { name } else { "CPU".to_owned() };
    Ok(Opened::new(device, Backend::Tch, name, is_gpu))
}

/// Starts CUDA or ROCm, whose GPUs have numbers.
#[cfg(any(feature = "cuda", feature = "rocm"))]
pub(super) fn numbered(
    backend: Backend,
    placement: &Placement,
    device: fn(usize) -> Device,
) -> Result<Opened> {
    keep_compiled_kernels();
    let count = gpu_count(&device(0));
    let number = match placement {
        _ if count == 0 => {
            return Err(Error::Device(diagnostic!(
                "{backend} found no GPU; check that one is installed, with its driver"
            )));
        }
        Placement::Any(slot) => gpu_of(*slot, count),
        Placement::Named(name) => match name.trim_start_matches(&format!("{backend}:")).parse() {
            Ok(number) if number < count => number,
            _ => {
                return Err(Error::Device(diagnostic!(
                    "{backend} has no device {name:?}; its GPUs have numbers below {count}"
                )));
            }
        },
    };
    let device = device(number);
    probe(&device).map_err(|cause| {
        Error::Device(diagnostic!(
            "{backend} cannot run a kernel on GPU {number} ({cause}); check that it has free memory, and that the toolkit is installed"
        ))
    })?;
    let name = device.identity().map_or("GPU".to_owned(), |gpu| gpu.name);
    Ok(Opened::new(device, backend, name, true))
}
