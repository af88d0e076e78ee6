//! The backends by name, and what starting one gives.

use std::fmt;
use std::str::FromStr;

use burn::tensor::Device;

use crate::error::{Error, Result, invalid};

/// One of Burn's backends. Each is compiled in by the Cargo feature of its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// A real GPU if there is one, then the CPU backends from the fastest down, then a software
    /// adapter.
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

impl Backend {
    /// The backends in this build.
    pub fn compiled() -> Vec<Self> {
        BACKENDS
            .iter()
            .filter(|(_, _, compiled)| *compiled)
            .map(|(backend, ..)| *backend)
            .collect()
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(
            BACKENDS
                .iter()
                .find(|(backend, ..)| backend == self)
                .map_or("auto", |(_, name, _)| name),
        )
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
                "unknown backend {text:?}; choose auto, flex, ndarray, wgpu, tch, cuda or rocm"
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
}
