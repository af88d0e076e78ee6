//! Attention that builds all its weights, for what `attend` cannot express: any mask, a bias, or
//! dropout.
//!
//! Its memory is quadratic in length, and it has no kernel.

use burn::tensor::{Bool, Tensor};

use super::host::to_f32;
use super::keys::Keys;
use crate::kernels::visible::{QueryBlock, Visible};

/// What a caller adds to the scores. Each broadcasts to `[batch, heads, seq, keys]`.
#[derive(Clone, Debug, Default)]
pub(crate) struct ScoreTerms {
    pub(crate) bias: Option<Tensor<4>>,
    /// True where a query must not see a key.
    pub(crate) blocked: Option<Tensor<4, Bool>>,
}

impl ScoreTerms {
    pub(crate) fn is_empty(&self) -> bool {
        self.bias.is_none() && self.blocked.is_none()
    }
}

/// The scaled scores of the first `count` keys, `[batch, heads, seq, count]`. They are minus
/// infinity where a key is not visible.
pub(crate) fn attention_scores(
    queries: Tensor<4>,
    keys: Keys,
    count: usize,
    visible: &Visible,
) -> Tensor<4> {
    let [batch, seq, heads, dim] = queries.dims();
    let shape = [batch, heads, seq, count];
    let device = queries.device();
    let [keys, _] = keys.by_head();
    let [queries, keys] = [queries, keys].map(to_f32);
    let key_heads = keys.dims()[1];

    // The query heads that share a key head go into the query axis, so that no key is repeated.
    let folded = [batch, key_heads, heads / key_heads * seq, dim];
    let queries = queries.swap_dims(1, 2).reshape(folded) * (dim as f32).sqrt().recip();
    let keys = keys.narrow(2, 0, count).swap_dims(2, 3);
    let scores = queries.matmul(keys).reshape(shape);
    let every_key = QueryBlock {
        keys: 0..count,
        ..visible.whole()
    };
    match every_key.blocked(1, &device) {
        Some(blocked) => scores.mask_fill(blocked.expand(shape), f32::NEG_INFINITY),
        None => scores,
    }
}

/// The softmax weights for [`attention_scores`]. A query that sees no key gets zeros.
pub(crate) fn attention_weights(mut scores: Tensor<4>, terms: &ScoreTerms) -> Tensor<4> {
    let shape = scores.dims();
    if let Some(bias) = &terms.bias {
        scores = scores + to_f32(bias.clone());
    }
    if let Some(blocked) = terms.blocked.clone() {
        scores = scores.mask_fill(blocked.expand(shape), f32::NEG_INFINITY);
    }

    // A row's sum is 1 at least, unless all of it is blocked. The two floors then make it 0 and not
    // NaN.
    let top = scores.clone().detach().max_dim(3).clamp_min(f32::MIN);
    let powers = (scores - top).exp();
    powers.clone() / powers.sum_dim(3).clamp_min(0.5)
}

/// The values mixed by [`attention_weights`], `[batch, seq, heads, dim]`.
pub(crate) fn mix_values(weights: Tensor<4>, keys: Keys) -> Tensor<4> {
    let [batch, heads, seq, count] = weights.dims();
    let [_, values] = keys.by_head();
    let [_, key_heads, _, dim] = values.dims();
    let folded = weights.reshape([batch, key_heads, heads / key_heads * seq, count]);
    let mixed = folded.matmul(to_f32(values.narrow(2, 0, count)));
    mixed.reshape([batch, heads, seq, dim]).swap_dims(1, 2)
}
