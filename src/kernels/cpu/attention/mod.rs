//! Attention that never builds the score matrix, and reads keys and values where they lie.
//!
//! The query heads that share a key head are folded into the query axis. A tile of 64 folded
//! queries lies across the vector lanes, so the running softmax needs no horizontal operation, and
//! walks only the keys that it can see. `forward` chooses between such tiles in floats, those of `int8`,
//! and `decode` for a few queries.

mod backward;
mod chunk;
mod decode;
mod format;
mod forward;
mod inputs;
mod int8;
mod int8_keys;
#[cfg(test)]
mod tests;
mod tile;

pub(crate) use backward::Outcome;
pub(crate) use format::KvFormat;
pub(crate) use inputs::Attention;
