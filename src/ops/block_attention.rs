//! Attention that takes a block of queries at a time, over the keys that they see. With [`Plain`]
//! steps, it is the reference implementation.
//!
//! Only each query's log-sum-exp is kept, and the backward pass computes the scores again. So
//! memory is linear in the length.
//!
//! Both passes take the last block first, since it sees the most keys. CubeCL takes new pages for each
//! tensor that is the largest so far, and a block's small result keeps its page, so the other order
//! would hold every block's scores at once.

use burn::tensor::{DType, Tensor, s};

use super::autodiff::{Link, can_record};
use super::host::to_f32;
use super::partial::Attended;
use crate::kernels::fused::{BlockSteps, Softmax, cast, join};
use crate::kernels::visible::{BLOCK_LEN, QueryBlock, Visible, fold, unfold};

/// The queries and the result are `[batch, seq, heads, dim]`, in one type. The keys and the values
/// are `[batch, key_heads, keys, dim]`, in the type of the matmuls. A block has at most `budget`
/// scores. With `partial`, the result is in f32 and has each query's log-sum-exp.
pub(super) fn attend(
    [queries, keys, values]: [Tensor<4>; 3],
    visible: &Visible,
    steps: &'static dyn BlockSteps,
    budget: usize,
    partial: bool,
) -> Attended {
    let [batch, seq, heads, _] = queries.dims();
    let dtype = if partial { DType::F32 } else { queries.dtype() };
    let compute = keys.dtype();
    let key_heads = keys.dims()[1];
    let records = can_record(&keys.device());
    let scores_per_query = batch * heads * visible.whole().keys.len();
    let mut attention = Blocks {
        inputs: [fold(cast(queries, compute), key_heads), keys, values],
        blocks: visible.blocks((budget / scores_per_query).clamp(1, BLOCK_LEN)),
        group: heads / key_heads,
        steps,
    };
    let links = attention.inputs.each_ref().map(Link::to);
    if records {
        attention.inputs = attention.inputs.map(Tensor::without_autodiff);
    }
    let (out, log_sums) = attention.forward();
    let mut folded = Attended::new(out, partial.then(|| join(log_sums.clone(), 2)));
    if records {
        folded = folded.recorded(links, move |grads| {
            attention.backward(log_sums, cast(grads.out, compute), grads.log_sums)
        });
    }
    let log_sums = folded.log_sums.map(|log_sums| unfold(log_sums, seq));
    Attended::new(cast(unfold(folded.out, seq), dtype), log_sums)
}

struct Blocks {
    /// The folded queries, the keys and the values.
    inputs: [Tensor<4>; 3],
    blocks: Vec<QueryBlock>,
    group: usize,
    steps: &'static dyn BlockSteps,
}

impl Blocks {
    fn softmax<'a>(&self, block: &'a QueryBlock) -> Softmax<'a> {
        let queries = &self.inputs[0];
        Softmax {
            block,
            scale: (queries.dims()[3] as f32).sqrt().recip(),
            dtype: queries.dtype(),
        }
    }

    /// A block's queries, keys and values.
    fn inputs_of(&self, block: &QueryBlock) -> [Tensor<4>; 3] {
        let [queries, keys, values] = &self.inputs;
        [
            block.query_rows(queries, self.group),
            block.key_rows(keys),
            block.key_rows(values),
        ]
    }

    /// The folded result, and each block's log-sum-exp. With [`Plain`] steps, Burn can
    /// differentiate this by itself, though it then keeps all the scores.
    fn forward(&self) -> (Tensor<4>, Vec<Tensor<4>>) {
        let steps = self.steps;
        let mut parts = Vec::new();
        let mut all_log_sums = Vec::new();
        for block in self.blocks.iter().rev() {
            let softmax = self.softmax(block);
            let [queries, keys, values] = self.inputs_of(block);
            let scores = steps.matmul(queries, keys.transpose(), DType::F32);
            let [weights, log_sums] = steps.softmax(scores, &softmax);
            parts.push(steps.matmul(weights, values, softmax.dtype));
            all_log_sums.push(log_sums);
        }
        parts.reverse();
        all_log_sums.reverse();
        (join(parts, 2), all_log_sums)
    }

    fn backward(
        &self,
        log_sums: Vec<Tensor<4>>,
        grad: Tensor<4>,
        grad_log_sums: Option<Tensor<4>>,
    ) -> [Tensor<4>; 3] {
        let steps = self.steps;
        let dtype = grad.dtype();
        let zeros = || Tensor::zeros(self.inputs[1].dims(), (&grad.device(), DType::F32));
        let mut grad_queries = Vec::new();
        let mut grad_keys = zeros();
        let mut grad_values = zeros();
        for (block, log_sums) in self.blocks.iter().zip(log_sums).rev() {
            let [queries, keys, values] = self.inputs_of(block);
            let grad = block.query_rows(&grad, self.group);
            let scores = steps.matmul(queries.clone(), keys.clone().transpose(), DType::F32);
            let grad_weights = steps.matmul(grad.clone(), values.transpose(), DType::F32);
            let softmax = self.softmax(block);
            let [weights, mut grad_scores] =
                steps.softmax_backward(scores, log_sums, grad_weights, &softmax);
            if let Some(grad_log_sums) = &grad_log_sums {
                // The slope of a log-sum-exp in each score is that score's weight.
                let factors = block.query_rows(grad_log_sums, self.group) * softmax.scale;
                grad_scores = grad_scores + weights.clone() * cast(factors, softmax.dtype);
            }

            grad_queries.push(steps.matmul(grad_scores.clone(), keys, dtype));
            let part = steps.matmul(grad_scores.transpose(), queries, DType::F32);
            grad_keys = add_to_keys(grad_keys, block, part);
            let part = steps.matmul(weights.transpose(), grad, DType::F32);
            grad_values = add_to_keys(grad_values, block, part);
        }
        grad_queries.reverse();
        [
            join(grad_queries, 2),
            cast(grad_keys, dtype),
            cast(grad_values, dtype),
        ]
    }
}

fn add_to_keys(all: Tensor<4>, block: &QueryBlock, part: Tensor<4>) -> Tensor<4> {
    let sum = part + block.key_rows(&all);
    all.slice_assign(s![.., .., block.keys.clone(), ..], sum)
}

/// The steps in plain `Tensor` code.
pub(super) struct Plain;

impl Plain {
    /// Scaled, and minus infinity where a query must not see a key.
    fn masked(scores: Tensor<4>, softmax: &Softmax) -> Tensor<4> {
        let shape = scores.dims();
        let group = shape[2] / softmax.block.queries.len();
        let scaled = scores * softmax.scale;
        match softmax.block.blocked(group, &scaled.device()) {
            Some(blocked) => scaled.mask_fill(blocked.expand(shape), f32::NEG_INFINITY),
            None => scaled,
        }
    }
}

impl BlockSteps for Plain {
    fn matmul(&self, left: Tensor<4>, right: Tensor<4>, output: DType) -> Tensor<4> {
        cast(to_f32(left).matmul(to_f32(right)), output)
    }

    fn softmax(&self, scores: Tensor<4>, softmax: &Softmax) -> [Tensor<4>; 2] {
        let scores = Self::masked(scores, softmax);
        let top = scores.clone().detach().max_dim(3);
        let powers = (scores - top.clone()).exp();
        let sums = powers.clone().sum_dim(3);
        [cast(powers / sums.clone(), softmax.dtype), sums.log() + top]
    }

    fn softmax_backward(
        &self,
        scores: Tensor<4>,
        log_sums: Tensor<4>,
        grad_weights: Tensor<4>,
        softmax: &Softmax,
    ) -> [Tensor<4>; 2] {
        let weights = (Self::masked(scores, softmax) - log_sums).exp();
        let mean_grad = (weights.clone() * grad_weights.clone()).sum_dim(3);
        let grad_scores = (grad_weights - mean_grad) * weights.clone() * softmax.scale;
        [weights, grad_scores].map(|tensor| cast(tensor, softmax.dtype))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::Backend;

    /// Notes how many keys each block of scores has.
    struct Noting(Mutex<Vec<usize>>);

    impl BlockSteps for Noting {
        fn matmul(&self, left: Tensor<4>, right: Tensor<4>, output: DType) -> Tensor<4> {
            Plain.matmul(left, right, output)
        }

        fn softmax(&self, scores: Tensor<4>, softmax: &Softmax) -> [Tensor<4>; 2] {
            self.0.lock().unwrap().push(scores.dims()[3]);
            Plain.softmax(scores, softmax)
        }

        fn softmax_backward(
            &self,
            scores: Tensor<4>,
            log_sums: Tensor<4>,
            grad: Tensor<4>,
            softmax: &Softmax,
        ) -> [Tensor<4>; 2] {
            self.0.lock().unwrap().push(scores.dims()[3]);
            Plain.softmax_backward(scores, log_sums, grad, softmax)
        }
    }

    #[test]
    fn the_largest_scores_come_first_in_both_passes() {
        static STEPS: Noting = Noting(Mutex::new(Vec::new()));
        let device = Backend::Auto.open().unwrap().device.autodiff();
        let ones = |shape| Tensor::<4>::ones(shape, &device).require_grad();
        let inputs = [[1, 6, 1, 4], [1, 1, 6, 4], [1, 1, 6, 4]].map(ones);
        let causal = Visible::new(Vec::from_iter((1..=6).map(|end| 0..end)), 6);
        attend(inputs, &causal, &STEPS, 12, false)
            .out
            .sum()
            .backward();
        assert_eq!(*STEPS.0.lock().unwrap(), [6, 4, 2, 6, 4, 2]);
    }
}
