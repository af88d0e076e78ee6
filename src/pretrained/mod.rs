//! A decoder together with its tokenizer and settings: what a model folder holds, loaded.

mod export;
mod load;
mod model;
mod modelfile;
mod options;
mod save;

pub use export::ExportOptions;
pub use model::Pretrained;
pub use options::LoadOptions;
pub(crate) use options::Resolved;
