//! Hugging Face's model folders and PEFT's adapters. Their spellings stay in this module.

mod checkpoint;
mod config;
mod family;
mod generation;
mod peft;
mod record;
mod rope;
mod safetensors;
mod source;

pub use checkpoint::Checkpoint;
pub(crate) use checkpoint::write_weights;
pub(crate) use config::ModelFile;
pub(crate) use generation::GenerationFile;
pub use peft::LoraConfig;
pub(crate) use peft::{Adapter, Base};
pub use record::read_sharded_record;
pub use source::Source;
pub(crate) use source::TOKENIZER_FILES;
