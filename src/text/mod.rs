//! Between text and tokens: the tokenizer, the chat template and streaming in both directions.

mod build;
mod conversation;
mod message;
mod pieces;
mod stream;
mod template;
mod tojson;
mod tokenizer;

pub use message::{Message, Role};
pub use stream::TextStream;
pub use template::ChatTemplate;
pub use tokenizer::Tokenizer;
