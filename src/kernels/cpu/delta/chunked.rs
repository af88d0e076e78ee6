//! The backward pass, which takes the rule a chunk of tokens at a time, by matmuls (Yang, Kautz and
//! Hatamizadeh, "Gated Delta Networks").
//!
//! Within a chunk, `Q`, `K`, `V` and `U` have a row for each token, and `S` is the state before it.
//! `D[i, j]` is the decay from token `j` to token `i`, `a` that from the start to each token, and `z`
//! that from each token to the end:
//!
//! ```text
//! A = K Kᵀ ∘ D, below the diagonal
//! P = Q Kᵀ ∘ D
//! U = (I + beta A)⁻¹ beta (V - a K S)
//! outputs    = a Q S + P U
//! next state = a[last] S + (z K)ᵀ U
//! ```

use std::ops::Range;

use super::tile::Tile;
use super::{DeltaRule, HeadInputs, flushed};
use crate::kernels::cpu::pool::{self, Shared};

const CHUNK: usize = 32;

impl DeltaRule<'_> {
    /// The gradients of `qkv`, `beta_logits`, `log_decays` and the first state, from those of the outputs
    /// and of the last state. Each head's chunks are computed again, so the forward pass keeps nothing.
    pub(crate) fn backward(
        &self,
        state: &[f32],
        grad_outputs: &[f32],
        grad_state: &[f32],
    ) -> [Vec<f32>; 4] {
        let heads = self.heads;
        let inputs = [self.qkv, self.beta_logits, self.log_decays, state];
        let mut grads = inputs.map(|input| pool::zeros(input.len()));
        let [qkv, beta_logits, log_decays, first_state] =
            grads.each_mut().map(|own| Shared::new(own));
        pool::run(heads.key_heads, |key_head| {
            for head in key_head * heads.group()..(key_head + 1) * heads.group() {
                let own_state = head * heads.state_len();
                let chunks = self.chunks(head, self.state_tile(&state[own_state..]));
                let mut grad_state = self.state_tile(&grad_state[own_state..]);
                for chunk in chunks.into_iter().rev() {
                    let (first, len) = (chunk.tokens.start, chunk.tokens.len());
                    let (width, dim) = (heads.value_width(), heads.value_dim);
                    let rows = &grad_outputs[first * width + head * dim..];
                    let own = chunk.backward(&Tile::read(rows, width, [len, dim]), grad_state);
                    grad_state = own.state;
                    // SAFETY: these columns belong to this task's heads.
                    unsafe {
                        for (tile, column) in own.qkv.iter().zip(heads.columns(head)) {
                            tile.add_to(qkv, first * heads.qkv_width() + column, heads.qkv_width());
                        }
                        for token in 0..len {
                            let at = (first + token) * heads.value_heads + head;
                            beta_logits.slice(at, 1)[0] = own.beta_logits[token];
                            log_decays.slice(at, 1)[0] = own.log_decays[token];
                        }
                    }
                }
                // SAFETY: each head has its own state.
                unsafe { grad_state.add_to(first_state, own_state, heads.value_dim) };
            }
        });
        grads
    }

    /// The chunks of a head, in order, from the state before the first.
    fn chunks(&self, head: usize, mut state: Tile) -> Vec<Chunk> {
        let mut chunks = Vec::new();
        for tokens in self.runs(CHUNK) {
            let chunk = Chunk::new(self.inputs(head, tokens.clone()), tokens, state);
            state = chunk.next_state();
            chunks.push(chunk);
        }
        chunks
    }

    fn state_tile(&self, values: &[f32]) -> Tile {
        let dim = self.heads.value_dim;
        Tile::read(values, dim, [self.heads.key_dim, dim])
    }
}

struct Chunk {
    tokens: Range<usize>,
    inputs: HeadInputs,
    /// `S`.
    state: Tile,
    /// `D`, which is 0 above the diagonal.
    decays: Tile,
    /// `a`.
    from_start: Vec<f32>,
    /// `A`. Its diagonal is never read.
    overlaps: Tile,
    /// `P`.
    scores: Tile,
    /// `(I + beta A)⁻¹`.
    inverse: Tile,
    /// `U`.
    updates: Tile,
}

struct ChunkGradients {
    /// Of the queries and the keys before they were normalized, and of the values.
    qkv: [Tile; 3],
    beta_logits: Vec<f32>,
    log_decays: Vec<f32>,
    state: Tile,
}

impl Chunk {
    fn new(inputs: HeadInputs, tokens: Range<usize>, state: Tile) -> Self {
        // Products of decays stay exact where differences of their summed logs would not.
        let mut decays = Tile::zeros([tokens.len(); 2]);
        let mut from_start = Vec::new();
        let mut row = Vec::new();
        for (token, &decay) in inputs.decays.iter().enumerate() {
            for earlier in &mut row {
                *earlier = flushed(*earlier * decay);
            }
            row.push(1.0);
            decays.row_mut(token)[..=token].copy_from_slice(&row);
            from_start.push(flushed(decay * from_start.last().unwrap_or(&1.0)));
        }
        let key_columns = inputs.keys.transposed();
        let overlaps = Tile::product(&inputs.keys, &key_columns).times(&decays);
        let scores = Tile::product(&inputs.queries, &key_columns).times(&decays);
        let inverse = overlaps
            .clone()
            .scale_rows(&inputs.betas)
            .unit_lower_inverse();
        let forgetting = inputs.keys.clone().scale_rows(&negated(&from_start));
        let errors = inputs.values.clone().add_product(&forgetting, &state);
        Self {
            updates: Tile::product(&inverse, &errors.scale_rows(&inputs.betas)),
            tokens,
            inputs,
            state,
            decays,
            from_start,
            overlaps,
            scores,
            inverse,
        }
    }

    /// `z`.
    fn to_end(&self) -> &[f32] {
        self.decays.row(self.tokens.len() - 1)
    }

    fn whole_decay(&self) -> f32 {
        self.from_start[self.tokens.len() - 1]
    }

    fn next_state(&self) -> Tile {
        let keys = self.inputs.keys.clone().scale_rows(self.to_end());
        let state = self.state.clone().scale(self.whole_decay());
        state.add_product(keys.t(), &self.updates)
    }

    /// `grad_next` is the gradient of the next state.
    fn backward(&self, grad_outputs: &Tile, grad_next: Tile) -> ChunkGradients {
        let HeadInputs {
            queries,
            keys,
            betas,
            ..
        } = &self.inputs;
        let grad_updates = Tile::product(keys, &grad_next)
            .scale_rows(self.to_end())
            .add_product(self.scores.t(), grad_outputs);
        // An update also changes the later ones of its chunk.
        let grad_updates = Tile::product(self.inverse.t(), &grad_updates);
        let dots = grad_updates.row_dots(&self.updates);
        let beta_logits = dots.iter().zip(betas).map(|(dot, beta)| dot * (1.0 - beta));
        let grad_values = grad_updates.scale_rows(betas);

        // Through the states before and after the chunk.
        let reads = grad_outputs.clone().scale_rows(&self.from_start);
        let recalls = grad_values.clone().scale_rows(&negated(&self.from_start));
        let state_columns = self.state.transposed();
        let grad_queries = Tile::product(&reads, &state_columns);
        let grad_recalling = Tile::product(&recalls, &state_columns);
        let grad_writing = Tile::product(&self.updates, &grad_next.transposed());

        // Through `P` and `A`.
        let update_columns = self.updates.transposed();
        let grad_scores = Tile::product(grad_outputs, &update_columns);
        let mut grad_overlaps = Tile::product(&grad_values, &update_columns).scale(-1.0);
        for token in 0..self.tokens.len() {
            grad_overlaps.row_mut(token)[token] = 0.0;
        }

        // Each term below is the gradient of one decay's log. That is also the gradient of the log of
        // each token's own decay that it spans.
        let mut log_decays = vec![self.whole_decay() * grad_next.dot(&self.state); betas.len()];
        let mut add = |span: Range<usize>, grad: f32| {
            log_decays[span].iter_mut().for_each(|sum| *sum += grad);
        };
        let read = grad_queries.row_dots(queries);
        let recalled = grad_recalling.row_dots(keys);
        let written = grad_writing.row_dots(keys);
        for token in 0..betas.len() {
            add(0..token + 1, read[token] + recalled[token]);
            add(
                token + 1..betas.len(),
                written[token] * self.to_end()[token],
            );
        }
        let by_scores = grad_scores.clone().times(&self.scores);
        let by_overlaps = grad_overlaps.clone().times(&self.overlaps);
        for token in 0..betas.len() {
            let mut spanning = 0.0;
            for earlier in 0..token {
                spanning += by_scores.row(token)[earlier] + by_overlaps.row(token)[earlier];
                log_decays[earlier + 1] += spanning;
            }
        }

        let grad_scores = grad_scores.times(&self.decays);
        let grad_overlaps = grad_overlaps.times(&self.decays);
        let grad_queries = grad_queries.add_product(&grad_scores, keys);
        let grad_keys = grad_recalling
            .add_scaled_rows(&grad_writing, self.to_end())
            .add_product(grad_scores.t(), queries)
            .add_product(&grad_overlaps, keys)
            .add_product(grad_overlaps.t(), keys);
        let key_dim = keys.row(0).len() as f32;
        ChunkGradients {
            qkv: [
                back_through_norm(
                    grad_queries,
                    queries,
                    &self.inputs.query_factors,
                    key_dim.recip(),
                ),
                back_through_norm(grad_keys, keys, &self.inputs.key_factors, 1.0),
                grad_values,
            ],
            beta_logits: beta_logits.collect(),
            log_decays,
            state: grad_next
                .scale(self.whole_decay())
                .add_product(queries.t(), &reads)
                .add_product(keys.t(), &recalls),
        }
    }
}

/// The gradient of rows before `factors` gave them this squared length.
fn back_through_norm(grad: Tile, rows: &Tile, factors: &[f32], squared_length: f32) -> Tile {
    let along = grad.row_dots(rows).into_iter();
    let along = Vec::from_iter(along.map(|dot| -dot / squared_length));
    grad.add_scaled_rows(rows, &along).scale_rows(factors)
}

fn negated(values: &[f32]) -> Vec<f32> {
    values.iter().map(|value| -value).collect()
}
