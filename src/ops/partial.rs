//! Attention over some of the keys, in a form that merges with attention over the others.

use burn::tensor::Tensor;

use super::autodiff::{Link, record_tensors};
use super::host::to_f32;
use crate::kernels::fused::join;

/// The result of attention over a part of the keys, in f32.
#[derive(Clone)]
pub(crate) struct Partial {
    /// `[batch, seq, heads, dim]`.
    pub(crate) out: Tensor<4>,
    /// The log-sum-exp of each query's scores, `[batch, seq, heads, 1]`.
    pub(crate) log_sums: Tensor<4>,
}

impl Partial {
    /// The results of `len` queries from `first` on.
    pub(crate) fn narrow(&self, first: usize, len: usize) -> Self {
        Self {
            out: self.out.clone().narrow(1, first, len),
            log_sums: self.log_sums.clone().narrow(1, first, len),
        }
    }
}

/// What an attention kernel returns, or its gradient. Only a [`Partial`] needs `log_sums`.
pub(super) struct Attended {
    pub(super) out: Tensor<4>,
    pub(super) log_sums: Option<Tensor<4>>,
}

impl Attended {
    /// A partial result is widened to f32.
    pub(super) fn new(out: Tensor<4>, log_sums: Option<Tensor<4>>) -> Self {
        let out = if log_sums.is_some() { to_f32(out) } else { out };
        Self { out, log_sums }
    }

    pub(super) fn into_partial(self) -> Partial {
        let log_sums = self.log_sums.expect("they were asked for");
        Partial {
            out: self.out,
            log_sums,
        }
    }

    /// Makes the results functions of the queries, keys and values. `backward` is given the results'
    /// gradients, and returns those of the three.
    pub(super) fn recorded(
        self,
        inputs: [Link; 3],
        backward: impl FnOnce(Self) -> [Tensor<4>; 3] + Send + 'static,
    ) -> Self {
        if !inputs.iter().any(Link::is_autodiff) {
            return self;
        }
        // A node of Burn's graph has one output, so any log-sum-exp goes in a further column.
        let dim = self.out.dims()[3];
        let split = move |joined: Tensor<4>| {
            if joined.dims()[3] == dim {
                return Self::new(joined, None);
            }
            Self::new(
                joined.clone().narrow(3, 0, dim),
                Some(joined.narrow(3, dim, 1)),
            )
        };
        let joined = join([self.out].into_iter().chain(self.log_sums).collect(), 3);
        split(record_tensors(inputs.into(), joined, move |grad| {
            backward(split(grad)).map(Some).into()
        }))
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
