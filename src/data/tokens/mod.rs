//! From records to batches: tokenizing, holding out and packing.

mod batch;
mod batches;
mod build;
mod corpus;
pub(super) mod counts;
pub(super) mod example;
mod hold_out;
mod legacy;
mod pack;

pub use batch::Batch;
pub use batches::BatchConfig;
pub(crate) use corpus::{Corpus, CorpusConfig, MAX_SEQ_LEN, Span, TooLong, Wanted};
pub(crate) use example::{Encoder, TARGET, id};
pub(crate) use pack::{PackedSequence, inputs, into_sequences, last_inputs};
