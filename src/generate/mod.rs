//! Writing text: the samplers, the engine that runs many requests, constraints and chat.

#[cfg(feature = "text")]
mod answer;
#[cfg(feature = "text")]
mod chat;
#[cfg(feature = "text")]
mod choices;
#[cfg(feature = "text")]
mod completion;
mod config;
#[cfg(feature = "text")]
mod engine;
#[cfg(feature = "text")]
mod prompt;
#[cfg(feature = "text")]
mod request;
#[cfg(feature = "text")]
mod request_builder;
mod sampler;
#[cfg(feature = "schema")]
mod schema;
#[cfg(feature = "text")]
mod score;
#[cfg(feature = "text")]
mod throughput;
#[cfg(feature = "text")]
mod writer;

#[cfg(feature = "serve")]
pub(crate) use completion::as_object;
pub use config::GenerateConfig;
pub use sampler::{Sample, Sampler};
#[cfg(feature = "serve")]
pub(crate) use schema::Vocabulary;
#[cfg(feature = "schema")]
pub use schema::{JsonSchema, SchemaCompiler};
#[cfg(feature = "text")]
pub use {
    chat::Chat,
    choices::Choices,
    completion::{Completion, FinishReason},
    engine::{Engine, EngineConfig},
    prompt::SamplingOptions,
    request::{LogitsHook, ModelId, Request, RequestId, Update},
    request_builder::{AnswerOptions, RequestBuilder},
    score::TokenScore,
};
