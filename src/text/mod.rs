//! Between text and tokens: the tokenizer, the chat template and streaming in both directions.

mod build;
mod conversation;
mod pieces;
mod stream;
mod template;
mod tojson;
mod tokenizer;

pub use conversation::{Message, Role};
pub use stream::TextStream;
pub use template::ChatTemplate;
pub use tokenizer::Tokenizer;
