//! What a model makes of a batch's targets.

use burn::tensor::Tensor;
use derive_new::new;

use crate::data::Batch;
use crate::device::check_tensor_size;
use crate::error::{Result, ensure};
use crate::model::{Decoder, Targets};
use crate::ops::{self, Divergence, Teacher};

/// A model's forward pass over a batch, up to its head. Each method does the rest, and is
/// differentiable if the model is. `targets` counts the batch's targets, row after row.
#[derive(Debug, new)]
#[new(visibility = "pub(crate)")]
pub struct Prediction<'a> {
    model: &'a Decoder,
    batch: &'a Batch,
    /// The last block's output, `[tokens, width]`.
    output: Tensor<2>,
}

impl<'a> Prediction<'a> {
    /// Runs `model`, which may be another than the one in training, such as its teacher.
    pub fn of(model: &'a Decoder, batch: &'a Batch) -> Result<Self> {
        let output = model.run_batch((&batch.inputs).into(), &batch.layout, None, |_| {})?;
        Ok(Self::new(model, batch, output))
    }

    /// [`Prediction::of`] for the model that the run made the batch for, which computes each
    /// shared prefix once.
    pub(in crate::train) fn in_run(model: &'a Decoder, batch: &'a Batch) -> Result<Self> {
        let mut plan = batch.plan()?;
        let x = model.embed_rows((&batch.inputs).into(), &plan)?;
        let shared = model.run_blocks(x, &mut plan, &mut [], |_| {})?;
        let output = plan.expand_prefixes(shared);
        Ok(Self::new(model, batch, output))
    }

    /// The batch.
    pub fn batch(&self) -> &'a Batch {
        self.batch
    }

    /// The output of the final norm at every position of the batch's inputs, padding included, as
    /// [`Decoder::hidden_states`] gives it: `[batch, seq, width]`.
    pub fn hidden_states(&self) -> Tensor<3> {
        let inputs = &self.batch.inputs;
        let shape = [inputs.len(), inputs[0].len(), self.output.dims()[1]];
        self.model
            .norm
            .forward_rows(self.output.clone())
            .reshape(shape)
    }

    /// The log-probability of each target, `[targets]`.
    pub fn token_log_probs(&self) -> Result<Tensor<1>> {
        let (x, ids) = self.at_targets()?;
        Ok(ops::log_probs(x, &self.model.head(), &ids))
    }

    /// The summed log-probability of each example's targets, `[examples]`.
    pub fn example_log_probs(&self) -> Result<Tensor<1>> {
        let tokens = self.token_log_probs()?;
        let counts = &self.batch.example_targets;
        ensure!(
            counts.iter().sum::<usize>() == tokens.dims()[0],
            "the batch's targets have been changed, so its examples are not known"
        );
        let mut sums = Vec::new();
        let mut start = 0;
        for &count in counts {
            sums.push(tokens.clone().narrow(0, start, count).sum());
            start += count;
        }
        Ok(Tensor::cat(sums, 0))
    }

    /// [`Prediction::example_log_probs`] under the model that the run started from. Only an
    /// objective that [takes preferences](super::Objective::takes_preferences) has these.
    pub fn starting_log_probs(&self) -> Result<Tensor<1>> {
        let values = self.batch.starting_log_probs.clone();
        let count = values.len();
        ensure!(
            count > 0,
            "only preferences come with the starting model's log-probabilities"
        );
        Ok(ops::upload(values, [count], &self.output.device()))
    }

    /// The negated sum of [`Prediction::token_log_probs`], and faster where the head is trained.
    pub fn cross_entropy(&self) -> Result<Tensor<1>> {
        let (x, ids) = self.at_targets()?;
        Ok(ops::cross_entropy(x, &self.model.head(), &ids))
    }

    /// `KL(teacher || model)` over the whole vocabulary, summed over the targets. `teacher` is another
    /// model's prediction [of](Prediction::of) the same batch, and gets no gradient.
    pub fn forward_kl(&self, teacher: &Prediction) -> Result<Tensor<1>> {
        self.divergence(teacher, Divergence::Forward)
    }

    /// [`Prediction::forward_kl`] the other way round: `KL(model || teacher)`.
    pub fn reverse_kl(&self, teacher: &Prediction) -> Result<Tensor<1>> {
        self.divergence(teacher, Divergence::Reverse)
    }

    fn divergence(&self, teacher: &Prediction, kind: Divergence) -> Result<Tensor<1>> {
        let ((x, ids), (teacher_x, teacher_ids)) = (self.at_targets()?, teacher.at_targets()?);
        ensure!(
            ids == teacher_ids,
            "the teacher's prediction is of another batch"
        );
        ensure!(
            teacher.model.config().vocab_size >= self.model.config().vocab_size,
            "the teacher has fewer logits than the model"
        );
        let teacher = Teacher {
            x: teacher_x,
            head: teacher.model.head(),
        };
        Ok(ops::divergence(x, &self.model.head(), &teacher, kind))
    }

    /// The logits where each target is predicted, `[targets, vocab]`. The other methods never hold
    /// this matrix whole.
    pub fn logits(&self) -> Result<Tensor<2>> {
        let (x, ids) = self.at_targets()?;
        let shape = [ids.len(), self.model.config().vocab_size];
        check_tensor_size(&shape, &x.device(), "the logits", "use smaller batches")?;
        Ok(self.model.head().project(x))
    }

    fn at_targets(&self) -> Result<(Tensor<2>, Vec<u32>)> {
        let shape = [self.batch.inputs.len(), self.batch.inputs[0].len()];
        let targets = Targets::from(&self.batch.targets);
        self.model.at_targets(self.output.clone(), targets, shape)
    }
}
