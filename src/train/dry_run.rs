//! Timing one batch, to say what a run would need.

use std::fmt;
use std::time::Instant;

use burn::module::Module;
use serde::Serialize;

use super::gradients::GradientSum;
use super::job::TrainJob;
use super::optimizer::{self, Optimizer};
use super::prepare::Prepared;
use super::ranks::Ranks;
use super::rows::inputs;
use crate::data::{TARGET, id};
use crate::error::{Result, size};

/// What a run would do and need.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DryRun {
    /// The data's first example, with its targets between `«` and `»`.
    pub example: String,
    /// Optimizer steps.
    pub steps: usize,
    /// Rows of training data.
    pub rows: usize,
    /// The parameters that would change.
    pub trainable_parameters: usize,
    /// The time of the steps and validations, from timing one batch.
    pub seconds: f64,
    /// An estimate of the peak memory.
    pub memory_bytes: u64,
    /// The most that the run's folder would hold.
    pub disk_bytes: u64,
}

pub(super) fn dry_run(
    job: &TrainJob,
    Prepared {
        model,
        data,
        mut plan,
        workload,
        ..
    }: Prepared,
) -> Result<DryRun> {
    let settings = &job.config.training;
    let marked: Vec<(bool, u32)> = data
        .example()
        .iter()
        .enumerate()
        .map(|(i, &token)| (i > 0 && token & TARGET != 0, id(token)))
        .collect();
    let mut example = String::new();
    for run in marked.chunk_by(|a, b| a.0 == b.0) {
        let text = model
            .tokenizer
            .decode_all(&Vec::from_iter(run.iter().map(|(_, id)| *id)))?;
        example += &if run[0].0 {
            format!("«{text}»")
        } else {
            text
        };
    }

    let batch = data.training_batch(
        plan.rows(0)
            .into_iter()
            .take(settings.batch_size)
            .map(|row| &data.train[row]),
    );
    let mut optimizer = Optimizer::new(&model.decoder);
    let mut decoder = model.decoder;
    let began = Instant::now();
    let mut batch_time = 0.0;
    let mut update_time = 0.0;
    // The first pass also faults memory in and compiles kernels, so a quick one is repeated.
    for _ in (0..4).take_while(|&pass| pass == 0 || began.elapsed().as_secs() < 10) {
        let clock = Instant::now();
        let mut sum = GradientSum::default();
        sum.add(&decoder, &batch, settings.recompute)?;
        batch_time = clock.elapsed().as_secs_f64();
        let grads = sum.total(&decoder, &Ranks::alone());
        let scale = optimizer::clip(optimizer::norm(&grads), 1.0);
        decoder = optimizer.step(decoder, (grads, scale), 1, 0.0, settings);
        update_time = clock.elapsed().as_secs_f64() - batch_time;
    }
    let clock = Instant::now();
    decoder
        .valid()
        .loss(&batch.inputs, &batch.targets, &batch.layout)?
        .into_data();
    let validations = 2 + plan
        .steps
        .saturating_sub(1)
        .checked_div(plan.eval_every)
        .unwrap_or(0);
    let valid_batches = (validations * data.valid.iter().map(inputs).sum::<usize>()) as f64
        / batch.token_count as f64;
    let steps_time = plan.steps as f64 * (settings.grad_accum as f64 * batch_time + update_time);
    Ok(DryRun {
        example,
        steps: plan.steps,
        rows: data.train.len(),
        trainable_parameters: workload.trainable,
        seconds: steps_time + valid_batches * clock.elapsed().as_secs_f64(),
        memory_bytes: workload.memory(),
        disk_bytes: workload.disk(),
    })
}

impl fmt::Display for DryRun {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let time = match self.seconds {
            ..120.0 => format!("{:.0} s", self.seconds.ceil()),
            ..7200.0 => format!("{:.0} min", self.seconds / 60.0),
            _ => format!("{:.1} h", self.seconds / 3600.0),
        };
        writeln!(
            f,
            "The first example, with its targets in « »:\n\n{}\n",
            self.example
        )?;
        writeln!(
            f,
            "steps   {} over {} rows, training {} parameters",
            self.steps, self.rows, self.trainable_parameters
        )?;
        writeln!(
            f,
            "time    about {time}\nmemory  about {}\ndisk    up to {}",
            size(self.memory_bytes),
            size(self.disk_bytes)
        )
    }
}
