//! Hugging Face's model folders, PEFT's adapters and GGUF files. Their spellings stay in this module.

mod change;
mod checkpoint;
mod config;
#[cfg(feature = "text")]
mod describe;
mod family;
#[cfg(feature = "text")]
mod generation;
pub(crate) mod gguf;
mod history;
mod layers;
mod lora;
mod model_files;
mod module;
mod names;
mod peft;
mod peft_config;
mod record;
mod rope;
mod safetensors;
mod source;
mod tensors;
#[cfg(feature = "text")]
mod token_rules;
mod wrapper;

pub use checkpoint::Checkpoint;
#[cfg(feature = "text")]
pub(crate) use checkpoint::write_weights;
#[cfg(feature = "text")]
pub(crate) use config::ConfigFile;
#[cfg(feature = "text")]
pub(crate) use config::NAME as CONFIG_FILE;
#[cfg(feature = "text")]
pub(crate) use generation::GenerationFile;
pub use gguf::GgufType;
#[cfg(feature = "text")]
pub(crate) use history::{GGUF_KEY as HISTORY_KEY, History};
#[cfg(feature = "text")]
pub(crate) use model_files::ModelFiles;
pub use module::{load_safetensors, save_safetensors};
#[cfg(feature = "text")]
pub(crate) use peft::{AdapterFolder, write as write_adapter};
pub use record::read_sharded_record;
#[cfg(feature = "text")]
pub(crate) use safetensors::write as write_tensors;
pub use source::Source;
#[cfg(feature = "text")]
pub(crate) use source::{
    RECORD_FORMAT_FILE, RUN_FILE, TOKENIZER_FILES, TOOL_TEMPLATE_FILE, has_gguf_extension,
};
#[cfg(feature = "text")]
pub(crate) use tensors::TensorFiles;
#[cfg(feature = "text")]
pub(crate) use token_rules::SoFar;
