//! Train, fine-tune, extend and run small LLaMA-style models on [Burn](https://burn.dev).
//!
//! The layers work alone, in any Burn model and on any backend: [`RotaryEncoding`],
//! [`MultiHeadAttention`] with its [`KvCache`], and the rest of [`nn`]. A [`Decoder`] is made of
//! them, and [`Checkpoint`] fills one from Hugging Face's files. It is a Burn module either way, so
//! Burn's optimizers train it, whole or through [LoRA](Decoder::attach_lora). Any Burn device will
//! do; [`Backend`] opens one for programs that let their user choose.
//!
//! With the `text` feature, which is on by default, `Pretrained` adds the tokenizer, generation and
//! scoring, `Engine` answers many requests at once, and `TrainJob` is a whole training run, with
//! any `Objective`. The `hub` feature lets models and data sets be named as on the hub, `parquet`
//! and `xlsx` add those files, `schema` makes answers fit a JSON schema, and `serve` adds a `Server` for
//! OpenAI's clients.
//!
//! `docs/library.md` in the repository goes from the `[dependencies]` line to a training loop of
//! your own.
#![warn(missing_docs, clippy::undocumented_unsafe_blocks)]

// The order is the order of imports: a module uses only those above it.
mod error;

mod files;
mod json;
mod watcher;

mod device;

mod quant;

mod kernels;

mod ops;

mod rope;

pub mod nn;

mod model;

mod hub;

mod formats;

#[cfg(feature = "text")]
mod text;

#[cfg(feature = "text")]
mod pretrained;

#[cfg(feature = "text")]
mod data;

mod generate;

#[cfg(feature = "serve")]
mod serve;

#[cfg(feature = "text")]
mod report;

#[cfg(feature = "text")]
mod answer_file;

#[cfg(feature = "text")]
pub mod eval;

#[cfg(feature = "text")]
mod train;

pub use burn;
pub use device::{Backend, Opened, Placement, set_threads};
pub use error::{Diagnostic, Error, Result, Setting};
pub use files::Encoding;
pub use formats::{
    Checkpoint, GgufType, Source, load_safetensors, read_sharded_record, save_safetensors,
};
pub use generate::{GenerateConfig, Sample, Sampler};
#[cfg(feature = "schema")]
pub use generate::{JsonSchema, SchemaCompiler};
pub use model::{
    Adapter, Decoder, DecoderCache, DecoderConfig, DecoderParts, Embedding, Input, RopeOverride,
    ScalingKind, Targets,
};
pub use nn::{
    AttentionTensors, KvCache, LoraConfig, MultiHeadAttention, MultiHeadAttentionConfig,
    TokenLayout,
};
pub use ops::{AttentionMask, CacheDtype, Compute, instruction_set, set_instruction_set};
pub use quant::{FloatType, WeightType};
pub use rope::{
    Axes, Llama3, LongRope, MultiAxis, Pairing, Positions, RopeScaling, RotaryEncoding,
    RotaryEncodingConfig, SelfExtend, Yarn,
};
#[cfg(feature = "serve")]
pub use serve::{Server, ServerConfig};
pub use watcher::{NamedMetrics, StepMetrics, Task, Watcher};
#[cfg(feature = "text")]
pub use {
    answer_file::AnsweredFile,
    data::{AnswerKind, Batch, BatchConfig, DataOptions, Prompt, Record},
    generate::{
        AnswerOptions, Chat, Choices, Completion, Engine, EngineConfig, FinishReason, LogitsHook,
        ModelId, Request, RequestBuilder, RequestId, SamplingOptions, TokenScore, Update,
    },
    pretrained::{ExportOptions, LoadOptions, Pretrained},
    text::{
        ChatTemplate, Conversation, Message, ParsedText, ReasoningParser, RecordFormat, Role,
        TextStream, Tokenizer, ToolCall,
    },
    train::{
        DryRun, Ending, Example, Export, Loss, ModelShape, Objective, ObjectiveKind, Prediction,
        Ranks, SampleAnswer, Schedule, Start, TokenizerChoice, TrainConfig, TrainJob, TrainReport,
        Training,
    },
};

/// The manual's Rust examples run as tests.
#[cfg(all(doctest, feature = "text"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/architecture.md")]
#[doc = include_str!("../docs/grpo.md")]
#[doc = include_str!("../docs/layers.md")]
#[doc = include_str!("../docs/library.md")]
#[doc = include_str!("../docs/models.md")]
#[doc = include_str!("../docs/rope.md")]
#[cfg_attr(feature = "serve", doc = include_str!("../docs/engine.md"))]
struct Manual;
