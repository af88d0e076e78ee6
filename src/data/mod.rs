//! From data files to batches, in four stages. `find` says which files a path stands for, `read`
//! takes their rows, `records` gives a row its meaning, and `tokens` tokenizes, splits and packs
//! the records.
//!
//! A run resumes only on the very tokens that it began with. So each stage has a `legacy.rs`, which
//! does its work as runs of format versions 1 and 2 did, and which must never change.

mod find;
mod options;
mod prompts;
mod read;
mod records;
mod tokens;

pub(crate) use find::{DataFiles, Purpose, fingerprint};
pub use options::DataOptions;
pub(crate) use options::Rules;
pub use prompts::Prompt;
pub(crate) use prompts::{Reading, all_trained_on};
pub(crate) use read::{Dataset, sample_texts};
pub use records::Record;
#[cfg(feature = "serve")]
pub(crate) use records::turns::{
    read as read_turns, tool_calls as read_tool_calls, tools as read_tools,
};
pub use tokens::{Batch, BatchConfig};
pub(crate) use tokens::{
    Corpus, CorpusConfig, MAX_SEQ_LEN, PackedSequence, Span, TARGET, TooLong, hold_out, id, inputs,
    into_sequences, last_inputs,
};
