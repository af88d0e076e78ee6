//! Attention under [`SelfExtend`](crate::SelfExtend).
//!
//! A query past the trained length attends in parts, which merge into one softmax: its near keys,
//! the first four, and the other far ones. There is one copy of the keys. Once all of a pass's
//! queries have seen their near keys, those that have become far are turned to their far positions,
//! where they stay. So decoding turns one key a token, and all of them only when `G` grows.

mod plan;
mod run;
mod turned;

pub(super) use plan::Remap;
pub(super) use turned::TurnedKeys;
