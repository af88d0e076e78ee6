//! The gradient of the summed loss, accumulated over batches and ranks.

use burn::module::{Flag, Module, ModuleVisitor, Param};
use burn::tensor::{Gradients, Tensor};

use super::objective::{Loss, Objective, Prediction};
use super::parameters;
use super::ranks::Ranks;
use crate::data::Batch;
use crate::error::{Result, ensure};
use crate::model::Decoder;
use crate::nn::Activations;
use crate::ops::{self, Host};

/// Values per message between ranks: 32 MiB, where latency no longer counts.
const BUCKET: usize = 8 << 20;

pub(super) struct GradientSum {
    /// One entry per trainable parameter.
    sums: Vec<Option<Tensor<1>>>,
    /// What the loss, and so every gradient, is multiplied by.
    scale: f32,
}

impl GradientSum {
    pub(super) fn new(scale: f64) -> Self {
        Self {
            sums: Vec::new(),
            scale: scale as f32,
        }
    }

    fn scaled(&self, loss: &Loss) -> Result<Tensor<1>> {
        ensure!(
            loss.sum.is_tracked(),
            "the objective's loss does not depend on the model in training"
        );
        Ok(ops::scale(loss.sum.clone(), self.scale))
    }

    /// Adds a batch's gradient, and returns its loss.
    pub(super) fn add(
        &mut self,
        model: &Decoder,
        batch: &Batch,
        objective: &dyn Objective,
        recompute: bool,
    ) -> Result<Loss> {
        if recompute {
            return self.add_with_checkpointing(model, batch, objective);
        }
        let loss = objective.loss(&Prediction::in_run(model, batch)?)?;
        self.absorb(model, &mut self.scaled(&loss)?.backward());
        Ok(loss)
    }

    /// Gradient checkpointing. The forward pass builds no graph, and keeps only each block's input. The
    /// backward pass recomputes one block at a time with a graph.
    fn add_with_checkpointing(
        &mut self,
        model: &Decoder,
        batch: &Batch,
        objective: &dyn Objective,
    ) -> Result<Loss> {
        ensure!(
            !has_training_mode(model),
            "gradient checkpointing computes each block twice, so it cannot be used with layers that act differently \
             in training, such as attention dropout"
        );
        let mut plan = batch.plan()?;
        let embedded = model.embed_rows((&batch.inputs).into(), &plan)?;
        let mut inputs = Vec::new();
        let keep = |input: &Activations| inputs.push(input.clone());
        let first = embedded.clone().map(Tensor::without_autodiff);
        let last = model.valid().run_blocks(first, &mut plan, &mut [], keep)?;

        let last = last.autodiff().require_grad();
        let output = plan.expand_prefixes(last.clone());
        let loss = objective.loss(&Prediction::new(model, batch, output))?;
        let mut upstream = self.back_to(model, &self.scaled(&loss)?, vec![last]);
        for (block, input) in model.blocks().iter().zip(inputs).rev() {
            let mut leaves = Vec::new();
            let input = input.map(|tensor| {
                let leaf = tensor.autodiff().require_grad();
                leaves.push(leaf.clone());
                leaf
            });
            let output = block.forward_rows(input, &plan, &mut [], None);
            let sum = weighted_sum(output, upstream).expect("the output depends on the input");
            upstream = self.back_to(model, &sum, leaves);
        }
        if let Some(sum) = weighted_sum(embedded, upstream) {
            self.absorb(model, &mut sum.backward());
        }
        Ok(loss)
    }

    /// Differentiates `output`, keeps the parameters' gradients, and returns those of `inputs`.
    fn back_to(
        &mut self,
        model: &Decoder,
        output: &Tensor<1>,
        inputs: Vec<Tensor<2>>,
    ) -> Vec<Option<Tensor<2>>> {
        let mut grads = output.backward();
        self.absorb(model, &mut grads);
        Vec::from_iter(inputs.iter().map(|input| input.grad_remove(&mut grads)))
    }

    fn absorb(&mut self, model: &Decoder, grads: &mut Gradients) {
        let new = parameters::gradients(model, grads);
        self.sums.resize(new.len(), None);
        for (sum, new) in self.sums.iter_mut().zip(new) {
            *sum = sum.take().into_iter().chain(new).reduce(ops::add);
        }
    }

    /// The sums over all ranks. A parameter that nothing reached gets zeros.
    pub(super) fn total(mut self, model: &Decoder, ranks: &Ranks) -> Vec<Tensor<1>> {
        let values = parameters::values(model);
        self.sums.resize(values.len(), None);
        let mut own = self
            .sums
            .into_iter()
            .zip(values)
            .map(|(sum, value)| sum.unwrap_or_else(|| value.zeros_like()))
            .peekable();
        if ranks.size() == 1 {
            return own.collect();
        }
        let mut totals = Vec::new();
        while own.peek().is_some() {
            let mut buffer = Vec::new();
            let mut lengths = Vec::new();
            while let Some(grad) = own.next_if(|_| buffer.len() < BUCKET) {
                lengths.push(grad.dims()[0]);
                buffer.extend_from_slice(&Host::take(grad));
            }
            let summed = ranks.sum(&buffer);
            let mut rest = &summed[..];
            for len in lengths {
                let part = rest.split_off(..len).expect("the buffer holds every part");
                totals.push(ops::upload(part.to_vec(), [len], &model.device()));
            }
        }
        totals
    }
}

/// A number whose gradient for each of the activations is the one in `grads`, unless none is tracked.
fn weighted_sum(activations: Activations, grads: Vec<Option<Tensor<2>>>) -> Option<Tensor<1>> {
    let pairs = activations.tensors().into_iter().zip(grads);
    let tracked = pairs.filter(|(tensor, _)| tensor.is_tracked());
    let terms = tracked.filter_map(|(tensor, grad)| Some(ops::to_f32((tensor * grad?).sum())));
    terms.reduce(Tensor::add)
}

/// Whether a layer such as Burn's `Dropout` is switched to its behaviour for training.
pub(super) fn has_training_mode(model: &Decoder) -> bool {
    struct AnyFlag(bool);
    impl ModuleVisitor for AnyFlag {
        fn visit_flag(&mut self, flag: &Param<Flag>) {
            self.0 |= flag.is_enabled();
        }
    }
    let mut found = AnyFlag(false);
    model.visit(&mut found);
    found.0
}
