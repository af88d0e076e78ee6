//! Choose a backend, check that it starts, and say what it is.

mod backend;
#[cfg(any(feature = "wgpu", feature = "tch", feature = "cuda", feature = "rocm"))]
mod gpu;
mod limits;
mod machine;
mod memory;
mod open;
mod share;

pub use backend::{Backend, Opened, Placement};
pub(crate) use limits::{
    check_host_size, check_tensor_size, is_gpu, is_libtorch_cpu, row_limit, scratch_limit,
};
pub use machine::set_threads;
pub(crate) use machine::{cores, threads};
pub(crate) use memory::free_memory;
pub(crate) use share::{gpu_count, processes_on_gpu};
