//! The forward pass, token by token. A token's result has the same bits however the sequence is cut into
//! passes, which the engine relies on.
//!
//! No column of the state depends on another, so a strip of columns stays in the first-level cache
//! while a run of tokens goes by.

use std::array::from_fn;

use super::{DeltaRule, HeadInputs};
use crate::kernels::cpu::pool::{self, Shared};
use crate::kernels::cpu::scratch::with_scratch;
use crate::kernels::cpu::simd::{LANES, Simd, simd};

/// How many tokens' queries and keys are normalized at a time.
const RUN: usize = 128;

impl DeltaRule<'_> {
    /// Advances `state`, and returns the outputs, `[tokens, value_width]`.
    pub(crate) fn forward(&self, state: &mut [f32]) -> Vec<f32> {
        let heads = self.heads;
        let (width, dim) = (heads.value_width(), heads.value_dim);
        let mut out = pool::zeros(self.tokens() * width);
        let (outputs, states) = (Shared::new(&mut out), Shared::new(state));
        pool::run(heads.value_heads, |head| {
            // SAFETY: each head has its own state.
            let state = unsafe { states.slice(head * heads.state_len(), heads.state_len()) };
            for tokens in self.runs(RUN) {
                let inputs = self.inputs(head, tokens.clone());
                let output = |token: usize| {
                    // SAFETY: each head has its own columns, and one row is in use at a time.
                    unsafe { outputs.slice((tokens.start + token) * width + head * dim, dim) }
                };
                with_scratch([heads.key_dim * 4 * LANES], |[strip]| {
                    simd!(s => advance(s, &inputs, state, strip, output));
                });
            }
        });
        out
    }
}

#[inline(always)]
fn advance<'o, S: Simd>(
    s: S,
    inputs: &HeadInputs,
    state: &mut [f32],
    strip: &mut [f32],
    output: impl Fn(usize) -> &'o mut [f32],
) {
    if S::WIDE {
        advance_by_strips::<S, 4>(s, inputs, state, strip, output);
    } else {
        advance_by_strips::<S, 1>(s, inputs, state, strip, output);
    }
}

/// Takes `W` vectors of columns at a time.
#[inline(always)]
fn advance_by_strips<'o, S: Simd, const W: usize>(
    s: S,
    inputs: &HeadInputs,
    state: &mut [f32],
    strip: &mut [f32],
    output: impl Fn(usize) -> &'o mut [f32],
) {
    let [key_dim, value_dim] = [&inputs.keys, &inputs.values].map(|tile| tile.row(0).len());
    let strip = &mut strip.as_chunks_mut().0.as_chunks_mut::<W>().0[..key_dim];
    let tokens = inputs.betas.len();
    let zeros = [s.splat(0.0); W];
    for first in (0..value_dim).step_by(W * LANES) {
        // `Sᵀk` of each token is summed while the token before it writes the state.
        let mut recalled = zeros;
        let rows = state.chunks_exact(value_dim).zip(inputs.keys.row(0));
        for (copy, (row, &key)) in strip.iter_mut().zip(rows) {
            let row = load::<S, W>(s, &row[first..]);
            for i in 0..W {
                s.store(&mut copy[i], row[i]);
                recalled[i] = s.fma(row[i], s.splat(key), recalled[i]);
            }
        }
        for token in 0..tokens {
            let decay = s.splat(inputs.decays[token]);
            let mut update = load::<S, W>(s, &inputs.values.row(token)[first..]);
            for i in 0..W {
                let error = s.sub(update[i], s.mul(decay, recalled[i]));
                update[i] = s.mul(s.splat(inputs.betas[token]), error);
            }
            let mut out = zeros;
            recalled = zeros;
            let next_keys = inputs.keys.row((token + 1).min(tokens - 1));
            let keys = inputs.keys.row(token).iter().zip(next_keys);
            let factors = keys.zip(inputs.queries.row(token));
            for (row, ((&key, &next_key), &query)) in strip.iter_mut().zip(factors) {
                for i in 0..W {
                    let value = s.fma(s.splat(key), update[i], s.mul(decay, s.load(&row[i])));
                    s.store(&mut row[i], value);
                    out[i] = s.fma(value, s.splat(query), out[i]);
                    recalled[i] = s.fma(value, s.splat(next_key), recalled[i]);
                }
            }
            store(s, &mut output(token)[first..], out);
        }
        for (copy, row) in strip.iter().zip(state.chunks_exact_mut(value_dim)) {
            let mut values = zeros;
            for i in 0..W {
                values[i] = s.load(&copy[i]);
            }
            store(s, &mut row[first..], values);
        }
    }
}

/// The first values of `row`, and zeros where it ends.
#[inline(always)]
fn load<S: Simd, const W: usize>(s: S, row: &[f32]) -> [S::V; W] {
    from_fn(
        #[inline(always)]
        |i| s.load_some(row.get(i * LANES..).unwrap_or_default(), 0.0),
    )
}

/// Stores as many values as fit.
#[inline(always)]
fn store<S: Simd, const W: usize>(s: S, row: &mut [f32], values: [S::V; W]) {
    for (to, value) in row.chunks_mut(LANES).zip(values) {
        s.store_some(to, value);
    }
}
