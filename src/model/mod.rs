//! A LLaMA-style decoder, and its config resolved into settings for each block.

mod adapter;
mod build;
mod cache;
mod compute;
mod config;
mod decoder;
mod extension;
mod input;
mod origin;
mod pieces;
mod score;
mod slot;
mod storage;
mod token_rows;
mod weights;

pub use adapter::Adapter;
pub use cache::DecoderCache;
pub use config::DecoderConfig;
pub(crate) use config::RopeSettings;
pub use decoder::Decoder;
pub use extension::{RopeOverride, ScalingKind};
pub(crate) use input::checked_id;
pub use input::{Input, Targets};
pub(crate) use origin::{Base, SAMPLE};
pub(crate) use pieces::Piece;
pub(crate) use score::PREFILL_CHUNK;
pub(crate) use slot::{Site, Slot};
pub(crate) use token_rows::{AdaptedRows, TokenRows};
