//! The CPU kernels, which work on slices. They know nothing of Burn, and all SIMD and `unsafe`
//! arithmetic is here.
//!
//! Every sum runs in an order that depends on shapes alone, so results do not change with the
//! thread count.

pub(crate) mod attention;
pub(crate) mod conv;
pub(crate) mod convert;
pub(crate) mod delta;
#[cfg(feature = "text")]
pub(crate) mod divergence;
pub(crate) mod gemm;
pub(crate) mod matrix;
pub(crate) mod pool;
pub(crate) mod rotate;
pub(crate) mod rows;
mod scratch;
pub(crate) mod simd;
pub(crate) mod softmax;
mod strips;
#[cfg(any(feature = "text", test))]
pub(crate) mod update;

pub(crate) use pool::zeros;
