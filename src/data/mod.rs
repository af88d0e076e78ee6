//! From data files to batches: find, read, tokenize, store, split and pack.

mod batch;
mod batches;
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

pub use batch::Batch;
pub use batches::BatchConfig;
pub(crate) use corpus::{Corpus, Cutting};
pub(crate) use discover::DataFiles;
pub(crate) use example::{TARGET, id};
pub(crate) use read::{Dataset, sample_texts};
pub use record::Record;
pub(crate) use split::{PackedRow, hold_out, into_rows};
