//! Attention under [`SelfExtend`](crate::SelfExtend).
//!
//! A query past the trained length attends in three parts, which merge into one softmax: its near keys,
//! the first four keys (the attention sinks), and the other far keys. The KV cache holds one copy of
//! each key. Once all queries of a pass have seen their near keys, the keys that have become far are
//! re-rotated to their far positions, where they stay. Decoding therefore re-rotates one key for each
//! token, and all of them only when the group size `G` grows.

mod plan;
mod rerotated;
mod run;

pub(super) use plan::SelfExtendPlan;
pub(super) use rerotated::RerotatedKeys;
