//! Between text and tokens: the tokenizer, the chat template and streaming in both directions.

mod answer;
mod build;
mod files;
mod gguf;
mod jinja;
mod message;
mod omissions;
mod pieces;
mod placeholders;
mod reasoning;
mod record_format;
mod render;
mod settings;
mod stream;
mod template;
mod tokenizer;
mod tool_calls;
mod transcript;
mod untrusted;
mod window;

pub use message::{Conversation, Message, Role, ToolCall};
pub(crate) use placeholders::TextFormat;
#[cfg(feature = "schema")]
pub(crate) use reasoning::TAG_TOKENS;
#[cfg(feature = "serve")]
pub(crate) use reasoning::before_tag;
pub use reasoning::{ParsedText, ReasoningParser};
pub(crate) use reasoning::{ReasoningTags, split_reasoning};
pub use record_format::RecordFormat;
pub(crate) use record_format::check_choices;
pub use stream::TextStream;
pub use template::ChatTemplate;
pub use tokenizer::Tokenizer;
#[cfg(feature = "serve")]
pub(crate) use tool_calls::{ARGUMENTS_TAG, CallFormat, GEMMA_QUOTE};
pub(crate) use transcript::{Transcriber, Transcript, Transcripts};
