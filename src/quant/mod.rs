//! How weights are stored: floats and block formats, one file a format. Nothing here knows Burn.

pub(crate) mod float;
mod format;
pub(crate) mod gguf;
pub(crate) mod q4;
pub(crate) mod q8;
mod raw;
pub(crate) mod strip;

pub use float::FloatType;
pub use format::WeightType;
pub(crate) use format::{BlockFormat, Format};
pub(crate) use gguf::GgufBlock;
pub(crate) use raw::RawTensor;
