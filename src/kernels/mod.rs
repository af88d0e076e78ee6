//! The kernels behind the operations in `ops`, with one module for each kind of hardware.

pub(crate) mod cpu;
#[cfg(feature = "cube")]
pub(crate) mod cube;
#[cfg_attr(not(any(feature = "cube", feature = "tch")), allow(dead_code))]
pub(crate) mod fused;
#[cfg(feature = "tch")]
pub(crate) mod torch;
pub(crate) mod visible;
