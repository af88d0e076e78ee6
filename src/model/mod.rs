//! A LLaMA-style decoder. `decoder.rs` has the forward pass, and the other files build it, read it and
//! change it.

mod adapter;
mod build;
mod cache;
mod config;
mod decoder;
mod edit;
mod extension;
mod fingerprint;
mod input;
mod origin;
mod outputs;
mod param_ids;
mod parts;
mod record_set;
mod revision;
mod slot;
mod storage;
mod token_rows;
mod weights;

pub use adapter::Adapter;
#[cfg(feature = "text")]
pub(crate) use cache::CacheSize;
pub use cache::DecoderCache;
pub use config::DecoderConfig;
pub(crate) use config::RopeSettings;
pub use decoder::Decoder;
pub use extension::{RopeOverride, ScalingKind};
#[cfg(feature = "text")]
pub(crate) use fingerprint::Checksums;
pub(crate) use fingerprint::{Fingerprint, SAMPLE, Sample};
#[cfg(feature = "serve")]
pub(crate) use input::checked_id;
pub use input::{Input, Targets};
pub(crate) use origin::Base;
#[cfg(feature = "text")]
pub(crate) use outputs::{PREFILL_CHUNK, SequenceInput};
pub(crate) use param_ids::ParamIds;
pub use parts::{DecoderParts, Embedding};
pub(crate) use record_set::RecordSet;
pub(crate) use revision::Revision;
pub(crate) use slot::{Site, Slot};
pub(crate) use token_rows::{AdaptedRows, TokenRows};
