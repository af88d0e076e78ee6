//! The kernels of libtorch and of the CubeCL backends, joined to Burn's graph.
//!
//! Where the matmuls are in 16 bits, so is what passes from one matmul to the next, and what the
//! backward pass keeps. A gradient has the type of its tensor.

pub(super) mod head;
mod matrix;
pub(super) mod project;
pub(super) mod rows;
