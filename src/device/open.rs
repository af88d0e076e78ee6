//! Starting a backend.

use burn::tensor::Device;

use super::backend::{Backend, Opened, Placement};
#[cfg(any(feature = "wgpu", feature = "tch", feature = "cuda", feature = "rocm"))]
use super::gpu;
use crate::error::{Error, Result};

impl Backend {
    /// Starts this backend on its default device.
    pub fn open(self) -> Result<Opened> {
        self.open_on(&Placement::Any(0))
    }

    /// Starts this backend on a chosen device.
    pub fn open_on(self, placement: &Placement) -> Result<Opened> {
        let cpu = |device: Device, name: &str| match placement {
            Placement::Named(other) if other != "cpu" => Err(Error::Device(format!(
                "the {self} backend runs on the CPU alone, so it has no device {other:?}; GPUs need wgpu, tch or cuda"
            ))),
            _ => Ok(Opened {
                device,
                backend: self,
                name: name.to_owned(),
                is_gpu: false,
            }),
        };
        let _ = &cpu;
        match self {
            Self::Auto => best(placement),
            #[cfg(feature = "flex")]
            Self::Flex => cpu(Device::flex(), "CPU"),
            #[cfg(feature = "ndarray")]
            #[allow(deprecated)]
            Self::NdArray => cpu(Device::ndarray(), "CPU"),
            #[cfg(feature = "wgpu")]
            Self::Wgpu => gpu::wgpu(placement),
            #[cfg(feature = "tch")]
            Self::Tch => gpu::libtorch(placement),
            #[cfg(feature = "cuda")]
            Self::Cuda => gpu::numbered(self, placement, Device::cuda),
            #[cfg(feature = "rocm")]
            Self::Rocm => gpu::numbered(self, placement, Device::rocm),
            #[allow(unreachable_patterns)]
            _ => Err(Error::Device(format!(
                "the {self} backend is not in this build; rebuild with `cargo build --release --features {self}`"
            ))),
        }
    }
}

fn best(placement: &Placement) -> Result<Opened> {
    let compiled = Backend::compiled();
    if let [only] = compiled[..] {
        return only.open_on(placement);
    }
    let gpus = [Backend::Cuda, Backend::Rocm, Backend::Tch, Backend::Wgpu]
        .into_iter()
        .filter(|b| compiled.contains(b));
    if let Some(gpu) = gpus
        .filter_map(|backend| backend.open_on(placement).ok())
        .find(|opened| opened.is_gpu)
    {
        return Ok(gpu);
    }
    let mut refusals = Vec::new();
    for backend in compiled {
        match backend.open_on(placement) {
            Ok(opened) => return Ok(opened),
            Err(error) => refusals.push(format!("\n  {error}")),
        }
    }
    Err(Error::Device(format!(
        "no backend of this build can start:{}",
        refusals.concat()
    )))
}
