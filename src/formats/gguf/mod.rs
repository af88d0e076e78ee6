//! GGUF, the single file that llama.cpp and Ollama run. Its tokenizer keys are in `text::gguf`.

mod architecture;
mod config;
#[cfg(feature = "text")]
mod export;
#[cfg(feature = "text")]
mod generation;
mod layers;
mod ollama;
mod read;
mod rope;
mod types;
#[cfg(feature = "text")]
mod write;

pub(super) use config::open_model;
#[cfg(feature = "text")]
pub(crate) use export::Export;
#[cfg(feature = "text")]
pub(super) use generation::read_generation;
#[cfg(feature = "text")]
pub(crate) use generation::{END_TOKENS, describe_generation};
pub(crate) use read::{GgufFile, MAGIC};
pub use types::GgufType;
#[cfg(feature = "text")]
pub(crate) use types::identify;
#[cfg(feature = "text")]
pub(crate) use write::Metadata;
