//! Writing text: the samplers, the stop rules, the generation loop and chat.

#[cfg(feature = "text")]
mod batch;
#[cfg(feature = "text")]
mod chat;
#[cfg(feature = "text")]
mod completion;
mod config;
#[cfg(feature = "text")]
mod prompt;
mod sampler;
#[cfg(feature = "text")]
mod throughput;
#[cfg(feature = "text")]
mod writer;

#[cfg(feature = "text")]
pub(crate) use batch::{PrefixCache, run as generate_after};
#[cfg(feature = "text")]
pub use chat::Chat;
#[cfg(feature = "text")]
pub use completion::{Completion, FinishReason};
pub use config::GenerateConfig;
pub use sampler::{Sample, Sampler};
