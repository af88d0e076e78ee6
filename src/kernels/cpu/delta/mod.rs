//! The gated delta rule. Each value head has a matrix `S` of state, and each token does this:
//!
//! ```text
//! S = decay * S
//! u = beta * (v - Sᵀk)
//! S = S + k uᵀ
//! output = Sᵀq
//! ```
//!
//! Before that, `k` is scaled to a length of 1, and `q` to `1 / sqrt(key_dim)`.
//!
//! `recurrent` is the forward pass, and `chunked` the backward pass. The chunked form has as many
//! multiplications, so on a CPU it is the faster one only for gradients.

mod chunked;
mod recurrent;
mod tile;

use std::ops::Range;

use tile::Tile;

/// Added to a query's or a key's squared length, under the root.
pub(crate) const LENGTH_EPSILON: f32 = 1e-6;
/// A smaller decay counts as 0. It is far below f32's rounding, and keeps products from being denormal.
const LEAST_DECAY: f32 = 1e-13;

/// The heads of a gated delta net. Consecutive value heads share one head of queries and keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeltaHeads {
    pub(crate) key_heads: usize,
    pub(crate) value_heads: usize,
    pub(crate) key_dim: usize,
    pub(crate) value_dim: usize,
}

impl DeltaHeads {
    pub(crate) fn key_width(self) -> usize {
        self.key_heads * self.key_dim
    }

    pub(crate) fn value_width(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// The width of a token's queries, keys and values, side by side.
    pub(crate) fn qkv_width(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// The matrices of all value heads, one below the other.
    pub(crate) fn state_shape(self) -> [usize; 2] {
        [self.value_heads * self.key_dim, self.value_dim]
    }

    /// How many value heads share a key head.
    pub(crate) fn group(self) -> usize {
        self.value_heads / self.key_heads
    }

    fn state_len(self) -> usize {
        self.key_dim * self.value_dim
    }

    /// Where the query, the key and the value of a value head start in a token's row.
    fn columns(self, head: usize) -> [usize; 3] {
        let query = head / self.group() * self.key_dim;
        let value = 2 * self.key_width() + head * self.value_dim;
        [query, self.key_width() + query, value]
    }
}

/// The tokens of one sequence.
pub(crate) struct DeltaRule<'a> {
    pub(crate) heads: DeltaHeads,
    /// `[tokens, qkv_width]`.
    pub(crate) qkv: &'a [f32],
    /// These two are `[tokens, value_heads]`.
    pub(crate) beta_logits: &'a [f32],
    pub(crate) log_decays: &'a [f32],
}

/// What one value head is given for some of the tokens, with a row or an entry for each.
struct HeadInputs {
    queries: Tile,
    keys: Tile,
    values: Tile,
    /// What the queries and the keys were multiplied by.
    query_factors: Vec<f32>,
    key_factors: Vec<f32>,
    betas: Vec<f32>,
    decays: Vec<f32>,
}

impl DeltaRule<'_> {
    fn tokens(&self) -> usize {
        self.log_decays.len() / self.heads.value_heads
    }

    /// The tokens, in runs of at most `len`.
    fn runs(&self, len: usize) -> impl Iterator<Item = Range<usize>> {
        let tokens = self.tokens();
        let run = move |first: usize| first..tokens.min(first + len);
        (0..tokens).step_by(len).map(run)
    }

    fn inputs(&self, head: usize, tokens: Range<usize>) -> HeadInputs {
        let heads = self.heads;
        let width = heads.qkv_width();
        let read = |column: usize, cols| {
            let values = &self.qkv[tokens.start * width + column..];
            Tile::read(values, width, [tokens.len(), cols])
        };
        let normalize = |rows: Tile, length: f32| {
            let factor = |square: f32| length / (square + LENGTH_EPSILON).sqrt();
            let factors = Vec::from_iter(rows.row_dots(&rows).into_iter().map(factor));
            (rows.scale_rows(&factors), factors)
        };
        let gates = |all: &[f32], apply: fn(f32) -> f32| {
            let own = |token| apply(all[token * heads.value_heads + head]);
            Vec::from_iter(tokens.clone().map(own))
        };
        let [query, key, value] = heads.columns(head);
        let query_length = (heads.key_dim as f32).sqrt().recip();
        let (queries, query_factors) = normalize(read(query, heads.key_dim), query_length);
        let (keys, key_factors) = normalize(read(key, heads.key_dim), 1.0);
        HeadInputs {
            queries,
            keys,
            values: read(value, heads.value_dim),
            query_factors,
            key_factors,
            betas: gates(self.beta_logits, |logit| (1.0 + (-logit).exp()).recip()),
            decays: gates(self.log_decays, |log| flushed(log.exp())),
        }
    }
}

fn flushed(decay: f32) -> f32 {
    if decay < LEAST_DECAY { 0.0 } else { decay }
}
