//! Hugging Face's model folders and PEFT's adapters. Their spellings stay in this module.

mod checkpoint;
mod config;
mod describe;
mod family;
mod generation;
mod lora;
mod names;
mod peft;
mod peft_config;
mod record;
mod rope;
mod safetensors;
mod source;

pub use checkpoint::Checkpoint;
pub(crate) use checkpoint::write_weights;
pub(crate) use config::ModelFile;
pub(crate) use generation::GenerationFile;
pub(crate) use peft::AdapterFolder;
pub use record::read_sharded_record;
pub(crate) use safetensors::{TensorFiles, write as write_tensors};
pub use source::Source;
pub(crate) use source::TOKENIZER_FILES;
