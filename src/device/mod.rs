//! Choose a backend, check that it starts, and say what it is.

mod backend;
#[cfg(any(feature = "wgpu", feature = "tch", feature = "cuda", feature = "rocm"))]
mod gpu;
mod limits;
mod machine;
mod open;

pub use backend::{Backend, Opened, Placement};
pub(crate) use limits::{check_host_size, check_tensor_size, is_gpu, row_limit};
pub use machine::set_threads;
pub(crate) use machine::{available_memory, cores, threads};
