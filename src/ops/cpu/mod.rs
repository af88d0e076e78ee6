//! The tuned twins: kernels on slices. They know nothing of Burn, and all SIMD and `unsafe` arithmetic is here.
//!
//! Every sum runs in an order that depends on shapes alone, so results do not change with the thread count.

pub(super) mod attention;
pub(super) mod attention_backward;
mod dot;
pub(super) mod matmul;
pub(super) mod matrix;
pub(super) mod pool;
mod read_ahead;
pub(super) mod rotate;
pub(super) mod rows;
mod scratch;
pub(super) mod simd;
pub(super) mod softmax;
mod tile;
pub(super) mod update;
