//! The backends by name, and starting one.

use std::fmt;
use std::str::FromStr;

use burn::tensor::Device;

#[cfg(any(feature = "wgpu", feature = "tch", feature = "cuda", feature = "rocm"))]
use super::gpu;
use crate::error::{Error, Result, diagnostic, invalid};

/// One of Burn's backends. Each is compiled in by the Cargo feature of its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// A graphics card or Apple silicon's GPU if there is one, then Flex or ndarray, any other
    /// GPU, libtorch on the CPU, and last a software adapter.
    #[default]
    Auto,
    /// Pure Rust on the CPU, with this crate's kernels.
    Flex,
    /// Burn's ndarray backend, with this crate's kernels.
    NdArray,
    /// Vulkan, Metal or DirectX 12 through wgpu.
    Wgpu,
    /// libtorch.
    Tch,
    /// NVIDIA GPUs through CubeCL.
    Cuda,
    /// AMD GPUs through CubeCL.
    Rocm,
}

/// Each backend, its feature and whether that is on, in the order that [`Backend::Auto`] tries them
/// on the CPU.
const BACKENDS: [(Backend, &str, bool); 6] = [
    (Backend::Flex, "flex", cfg!(feature = "flex")),
    (Backend::NdArray, "ndarray", cfg!(feature = "ndarray")),
    (Backend::Tch, "tch", cfg!(feature = "tch")),
    (Backend::Wgpu, "wgpu", cfg!(feature = "wgpu")),
    (Backend::Cuda, "cuda", cfg!(feature = "cuda")),
    (Backend::Rocm, "rocm", cfg!(feature = "rocm")),
];

const APPLE_SILICON: bool = cfg!(all(target_os = "macos", target_arch = "aarch64"));

impl Backend {
    /// The backends in this build.
    pub fn compiled() -> Vec<Self> {
        BACKENDS
            .iter()
            .filter(|(_, _, compiled)| *compiled)
            .map(|(backend, ..)| *backend)
            .collect()
    }

    /// Starts this backend on its default device.
    pub fn open(self) -> Result<Opened> {
        self.open_on(&Placement::Any(0))
    }

    /// Starts this backend on a chosen device.
    pub fn open_on(self, placement: &Placement) -> Result<Opened> {
        let cpu = |device: Device, name: &str| match placement {
            Placement::Named(other) if other != "cpu" => Err(Error::Device(diagnostic!(
                "the {self} backend runs on the CPU alone, so it has no device {other:?}; GPUs need wgpu, tch or cuda"
            ))),
            _ => Ok(Opened::new(device, self, name.to_owned(), false)),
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
            _ => Err(Error::Device(diagnostic!(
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
    let mut passed_over = Vec::new();
    for backend in [Backend::Cuda, Backend::Rocm, Backend::Tch, Backend::Wgpu] {
        if compiled.contains(&backend) {
            match backend.open_on(placement) {
                Ok(opened) if prefers_cpu_to(&opened, placement, &compiled) => {
                    passed_over.push(format!(
                        "{} is integrated, or not known to be a graphics card; choose the {backend} backend to use it",
                        opened.name
                    ));
                }
                Ok(opened) if opened.is_gpu => return Ok(opened.after(passed_over)),
                Ok(_) => {}
                Err(error) => passed_over.push(error.to_string()),
            }
        }
    }
    let mut refusals = Vec::new();
    for backend in compiled {
        match backend.open_on(placement) {
            // Someone who has named a device is not looking for any other.
            Ok(opened) if matches!(placement, Placement::Named(_)) => return Ok(opened),
            Ok(opened) => return Ok(opened.after(passed_over)),
            Err(error) => refusals.push(format!("\n  {error}")),
        }
    }
    Err(Error::Device(diagnostic!(
        "no backend of this build can start:{}",
        refusals.concat()
    )))
}

/// An integrated GPU reads the same memory as the CPU, and would multiply in f32 where the CPU kernels take int8
/// or bf16. Apple silicon's is large enough to make up for that.
fn prefers_cpu_to(gpu: &Opened, placement: &Placement, compiled: &[Backend]) -> bool {
    let has_cpu_kernels = compiled.contains(&Backend::Flex) || compiled.contains(&Backend::NdArray);
    let is_small = gpu.is_gpu && !gpu.is_card && !APPLE_SILICON;
    is_small && has_cpu_kernels && matches!(placement, Placement::Any(_))
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let found = BACKENDS.iter().find(|(backend, ..)| backend == self);
        f.pad(found.map_or("auto", |(_, name, _)| name))
    }
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = BACKENDS
            .iter()
            .map(|(backend, ..)| *backend)
            .chain([Self::Auto])
            .find(|b| b.to_string() == text);
        found.ok_or_else(|| {
            invalid!(
                "unknown backend {text:?}; choose auto, flex, ndarray, wgpu, tch, cuda or rocm (Vulkan and Metal are wgpu)"
            )
        })
    }
}

/// Which of a backend's devices to use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Placement {
    /// The best there is. Processes that share a machine pass 0, 1, 2 and so on to share its GPUs
    /// evenly.
    Any(usize),
    /// `cpu`, or a GPU's number. libtorch also takes `cuda:N` and `mps`, and wgpu `discrete:N` and
    /// `integrated:N`.
    Named(String),
}

/// A backend that has started.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Opened {
    /// What to pass to `init` and `load`.
    pub device: Device,
    /// The backend, which is never [`Backend::Auto`].
    pub backend: Backend,
    /// The hardware, in words.
    pub name: String,
    /// False for the CPU and for software adapters.
    pub is_gpu: bool,
    /// Why each backend or GPU that was tried before this one was not chosen.
    pub passed_over: Vec<String>,
    /// False for an integrated or a virtual GPU too, and for one whose driver does not say.
    pub(super) is_card: bool,
}

impl Opened {
    pub(super) fn new(device: Device, backend: Backend, name: String, is_gpu: bool) -> Self {
        Self {
            device,
            backend,
            name,
            is_gpu,
            passed_over: Vec::new(),
            is_card: is_gpu,
        }
    }

    pub(super) fn after(mut self, passed_over: Vec<String>) -> Self {
        self.passed_over.splice(0..0, passed_over);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_integrated_gpu_is_used_if_it_is_named_or_the_build_has_no_cpu_kernels() {
        let gpu = |is_integrated: bool| Opened {
            is_card: !is_integrated,
            ..Opened::new(Device::default(), Backend::Wgpu, "a GPU".to_owned(), true)
        };
        let (any, named) = (Placement::Any(0), Placement::Named("0".to_owned()));
        let with_kernels = [Backend::Flex, Backend::Wgpu];
        assert_ne!(
            prefers_cpu_to(&gpu(true), &any, &with_kernels),
            APPLE_SILICON
        );
        assert!(!prefers_cpu_to(&gpu(false), &any, &with_kernels));
        assert!(!prefers_cpu_to(&gpu(true), &named, &with_kernels));
        assert!(!prefers_cpu_to(
            &gpu(true),
            &any,
            &[Backend::Tch, Backend::Wgpu]
        ));
    }
}
