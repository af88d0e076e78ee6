//! From data files to batches, in four stages. `find` says which files a path stands for, `read`
//! takes their rows, `records` gives a row its meaning, and `tokens` tokenizes, splits and packs
//! the records.
//!
//! A run resumes only on the very tokens that it began with. So each stage has a `legacy.rs`, which
//! does its work as runs of format versions 1 and 2 did, and which must never change.

mod answer_kind;
mod find;
mod held_out;
mod options;
mod prompts;
mod read;
mod records;
mod tokens;

pub use answer_kind::AnswerKind;
pub(crate) use answer_kind::{AnswerSurvey, label_key};
pub(crate) use find::{DataFiles, Purpose, fingerprint};
pub(crate) use held_out::HeldOut;
pub use options::DataOptions;
pub(crate) use options::Rules;
pub use prompts::Prompt;
pub(crate) use prompts::{Answers, Reading, all_trained_on};
pub(crate) use read::{Dataset, TypedCell, sample_texts, unnamed_column};
pub use records::Record;
pub(crate) use records::keys::is_key;
#[cfg(feature = "serve")]
pub(crate) use records::turns::{
    read as read_turns, tool_calls as read_tool_calls, tools as read_tools,
};
pub use tokens::{Batch, BatchConfig};
pub(crate) use tokens::{
    Corpus, CorpusConfig, Encoder, MAX_SEQ_LEN, PackedSequence, Span, TARGET, TooLong, Wanted, id,
    inputs, into_sequences, last_inputs,
};
