//! The model: attention, its cache, and a LLaMA-style decoder.
//!
//! Axes are called `batch`, `seq`, `width` (of the residual stream), `heads`, `key_heads`, `dim` (of one head) and
//! `vocab`. Between layers, activations are `[tokens, width]` with `tokens = batch * seq`.

mod attention;
mod attention_config;
mod block;
mod cache;
mod config;
mod decoder;
mod extension;
mod layers;
mod layout;
mod parts;

pub use attention::MultiHeadAttention;
pub use attention_config::{AttentionTensors, MultiHeadAttentionConfig};
pub use cache::{DecoderCache, KvCache};
pub use config::DecoderConfig;
pub use decoder::Decoder;
pub(crate) use decoder::PREFILL_CHUNK;
pub use extension::{RopeOverride, ScalingKind};
pub(crate) use layers::Lora;
pub use layout::TokenLayout;
pub(crate) use parts::{Holding, Part, Role, Slot, Spec};
