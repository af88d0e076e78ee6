//! How weights are stored: floats and block formats, one file a format. Nothing here knows Burn.

pub(crate) mod float;
mod format;
pub(crate) mod q8;
mod raw;

pub use float::FloatType;
pub(crate) use format::Format;
pub use format::WeightType;
pub(crate) use raw::RawTensor;
