//! Choose a backend, check that it starts, and say what it is.

#[cfg(feature = "wgpu")]
mod adapter_memory;
mod backend;
#[cfg(feature = "text")]
mod bf16;
mod cores;
#[cfg(feature = "cube")]
mod cube;
#[cfg(any(feature = "wgpu", feature = "tch", feature = "cuda", feature = "rocm"))]
mod gpu;
mod limits;
mod machine;
mod memory;
#[cfg(any(feature = "text", feature = "cube", feature = "tch"))]
mod share;

pub use backend::{Backend, Opened, Placement};
#[cfg(feature = "text")]
pub(crate) use bf16::has_bf16_units;
pub(crate) use cores::cores;
#[cfg(any(feature = "text", feature = "cube"))]
pub(crate) use limits::is_gpu;
pub(crate) use limits::{
    check_host_size, check_tensor_size, is_libtorch_cpu, row_limit, scratch_limit,
};
pub use machine::set_threads;
pub(crate) use machine::threads;
pub(crate) use memory::free_memory;
#[cfg(feature = "text")]
pub(crate) use share::{gpu_count, processes_on_gpu};
