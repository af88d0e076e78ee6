//! From data files to batches: find, read, tokenize, store, split and pack.

mod batch;
mod corpus;
mod discover;
mod example;
mod json;
mod prompts;
mod read;
mod record;
mod split;
mod table;
mod visit;

pub(crate) use batch::Batch;
pub(crate) use corpus::{Corpus, Cutting, Span};
pub(crate) use discover::DataFiles;
pub(crate) use example::{TARGET, id};
pub(crate) use read::sample_texts;
pub(crate) use split::{PackedRow, hold_out, pack};
