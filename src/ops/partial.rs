//! Attention over some of the keys, in a form that merges with attention over the others.

use burn::tensor::Tensor;

use super::autodiff::{Link, record_tensors};
use super::host::to_f32;

/// The result of attention over a part of the keys, in f32.
#[derive(Clone)]
pub(crate) struct Partial {
    /// `[batch, seq, heads, dim]`.
    pub(crate) out: Tensor<4>,
    /// The log-sum-exp of each query's scores, `[batch, seq, heads, 1]`.
    pub(crate) log_sums: Tensor<4>,
}

impl Partial {
    pub(super) fn new([out, log_sums]: [Tensor<4>; 2]) -> Self {
        Self {
            out: to_f32(out),
            log_sums,
        }
    }

    /// The results of `len` queries from `first` on.
    pub(crate) fn narrow(&self, first: usize, len: usize) -> Self {
        Self {
            out: self.out.clone().narrow(1, first, len),
            log_sums: self.log_sums.clone().narrow(1, first, len),
        }
    }

    /// Makes both results functions of the queries, keys and values. `backward` is given the
    /// results and their gradients, and returns those of the three.
    pub(super) fn recorded(
        self,
        inputs: [Link; 3],
        backward: impl FnOnce(Self, Self) -> [Tensor<4>; 3] + Send + 'static,
    ) -> Self {
        if !inputs.iter().any(Link::is_autodiff) {
            return self;
        }
        // A node of Burn's graph has one output.
        let joined = Tensor::cat(vec![self.out, self.log_sums], 3);
        Self::split(record_tensors(inputs.into(), joined.clone(), |grad| {
            let grads = backward(Self::split(joined), Self::split(grad));
            grads.map(|grad| Some(grad.into_dispatch())).into()
        }))
    }

    fn split(joined: Tensor<4>) -> Self {
        let dim = joined.dims()[3] - 1;
        Self {
            out: joined.clone().narrow(3, 0, dim),
            log_sums: joined.narrow(3, dim, 1),
        }
    }
}

/// The result of one softmax over the keys of all `parts`. Each query must see one part at least.
pub(crate) fn merge(parts: Vec<Partial>) -> Tensor<4> {
    let add = |a: Tensor<4>, b: Tensor<4>| a + b;
    let tops = parts.iter().map(|part| part.log_sums.clone().detach());
    let top = tops.reduce(Tensor::max_pair).expect("there is a part");
    let power = |part: &Partial| (part.log_sums.clone() - top.clone()).exp();
    let powers = Vec::from_iter(parts.iter().map(power));
    let total = powers.iter().cloned().reduce(add).expect("there is a part");
    let weighted = parts
        .into_iter()
        .zip(powers)
        .map(|(part, power)| part.out * (power / total.clone()));
    weighted.reduce(add).expect("there is a part")
}
