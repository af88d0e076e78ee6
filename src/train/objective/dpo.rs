//! Direct preference optimization (Rafailov et al., 2023).
//!
//! An answer's log-ratio is its summed log-probability less that under the reference model, which
//! is the model that the run started from. A pair's margin is the chosen answer's log-ratio less the
//! rejected one's, and its loss is `-log sigmoid(beta * margin)`.

use burn::tensor::activation::log_sigmoid;

use super::{Loss, Objective, Prediction};
use crate::error::Result;
use crate::ops::Host;

#[derive(Debug)]
pub(super) struct Dpo {
    pub(super) beta: f64,
}

impl Objective for Dpo {
    fn name(&self) -> String {
        format!("dpo with beta {}", self.beta)
    }

    fn takes_preferences(&self) -> bool {
        true
    }

    fn loss(&self, prediction: &Prediction) -> Result<Loss> {
        let log_ratios = prediction.example_log_probs()? - prediction.starting_log_probs()?;
        let pairs = log_ratios.dims()[0] / 2;
        let log_ratios = log_ratios.reshape([pairs, 2]);
        let margins = log_ratios.clone().narrow(1, 0, 1) - log_ratios.narrow(1, 1, 1);
        let sum = -log_sigmoid(margins.clone() * self.beta).sum();
        Ok(Loss::new(sum, pairs).with_margins(Host::read(&margins).to_vec()))
    }
}
