//! The twins for libtorch and the CubeCL backends: their kernels, joined to Burn's graph.
//!
//! Where the products are in 16 bits, so is what passes from one product to the next, and what the
//! backward pass keeps. A gradient has the type of its tensor.

pub(super) mod attention;
pub(super) mod head;
mod matrix;
pub(super) mod project;
pub(super) mod rows;
