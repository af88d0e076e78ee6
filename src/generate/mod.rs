//! Writing text: the samplers, the stop rules, the generation loop and chat.

mod batch;
mod chat;
mod completion;
mod config;
mod prompt;
mod sampler;
mod throughput;
mod writer;

pub use chat::Chat;
pub use completion::{Completion, FinishReason};
pub use config::GenerateConfig;
