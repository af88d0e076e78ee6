//! AdamW as PyTorch computes it, with clipping by the norm of all gradients together.

use std::mem::take;

use burn::tensor::Tensor;
use itertools::izip;

use super::{Training, parameters};
use crate::model::Decoder;
use crate::ops::{self, AdamStep, Host};

const EPSILON: f32 = 1e-8;

pub(super) struct Optimizer {
    pub(super) means: Vec<Tensor<1>>,
    pub(super) variances: Vec<Tensor<1>>,
}

pub(super) fn norm(grads: &[Tensor<1>]) -> f64 {
    let squares = Host::take(Tensor::cat(
        grads.iter().map(ops::sum_of_squares).collect(),
        0,
    ));
    squares.iter().copied().map(f64::from).sum::<f64>().sqrt()
}

/// What to multiply gradients of this norm by. A limit of 0 is no limit.
pub(super) fn clip(norm: f64, limit: f64) -> f64 {
    if limit > 0.0 {
        (limit / (norm + 1e-6)).min(1.0)
    } else {
        1.0
    }
}

impl Optimizer {
    pub(super) fn new(model: &Decoder) -> Self {
        let zeros = || {
            parameters::values(model)
                .iter()
                .map(|value| ops::upload(vec![0.0; value.dims()[0]], value.dims(), &value.device()))
                .collect()
        };
        Self {
            means: zeros(),
            variances: zeros(),
        }
    }

    /// Takes step number `count`, from 1, on `grads * scale`.
    pub(super) fn step(
        &mut self,
        model: Decoder,
        (grads, scale): (Vec<Tensor<1>>, f64),
        count: usize,
        rate: f64,
        settings: &Training,
    ) -> Decoder {
        let Training { beta1, beta2, .. } = *settings;
        let step = AdamStep {
            grad_scale: scale as f32,
            beta1,
            beta2,
            epsilon: EPSILON,
            keep: (1.0 - rate * settings.weight_decay) as f32,
            step_size: (rate / (1.0 - beta1.powf(count as f64))) as f32,
            correction: (1.0 - beta2.powf(count as f64)).sqrt().recip() as f32,
        };
        let mut old = izip!(take(&mut self.means), take(&mut self.variances), grads);
        parameters::update(model, |weight, is_matrix| {
            let (mean, variance, grad) = old.next().expect("one entry per parameter");
            let keep = if is_matrix { step.keep } else { 1.0 };
            let step = AdamStep { keep, ..step };
            let [weight, mean, variance] = ops::adamw([weight, mean, variance], grad, step);
            self.means.push(mean);
            self.variances.push(variance);
            weight
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clipping_uses_the_norm_of_all_gradients_together() {
        let device = crate::Backend::Auto.open().unwrap().device;
        let length = norm(&[3.0, 4.0].map(|value| ops::upload(vec![value], [1], &device)));
        assert!(
            (3.0 * clip(length, 1.0) - 0.6).abs() < 1e-6
                && (4.0 * clip(length, 1.0) - 0.8).abs() < 1e-6
        );
        assert_eq!([clip(length, 6.0), clip(length, 0.0)], [1.0, 1.0]);
    }
}
