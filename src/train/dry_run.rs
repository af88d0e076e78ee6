//! What a run would train on, and what it would need.

use std::fmt;
use std::time::Instant;

use burn::module::Module;
use burn::tensor::Device;
use serde::Serialize;

use super::clock::Deadline;
use super::gradients::GradientSum;
use super::manifest::Manifest;
use super::objective::{Objective, Prediction, Sft};
use super::optimizer::{self, Optimizer};
use super::prepare::{Prepared, prepare};
use super::ranks::Ranks;
use super::setup::Setup;
use super::source::{BatchSource, Item};
use super::state::States;
use super::{TrainJob, folder, rollout};
use crate::data::{self, Batch, TARGET, id, inputs};
use crate::error::{Result, size};
use crate::files;
use crate::model::Decoder;
use crate::pretrained::Pretrained;
use crate::text::Tokenizer;
use crate::watcher::Watcher;

/// The most examples that are shown.
const SHOWN: usize = 16;
/// The most inputs that are timed at once.
const MOST_TIMED: usize = 1024;

/// What a run would do and need.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DryRun {
    /// The data's first record, with its targets between `«` and `»`. If it became several
    /// examples, a blank line separates them.
    pub example: String,
    /// The same as tokens.
    pub examples: Vec<Example>,
    /// Optimizer steps.
    pub steps: usize,
    /// The packed sequences of the training data, or its pairs under DPO, or its records where answers are sampled.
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

/// A run of tokens that is trained on as one.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Example {
    /// The ids.
    pub tokens: Vec<u32>,
    /// For each token, whether the model learns to write it.
    pub targets: Vec<bool>,
}

impl Example {
    fn new(marked: &[u32]) -> Self {
        let mut targets = Vec::from_iter(marked.iter().map(|token| token & TARGET != 0));
        targets[0] = false;
        Self {
            tokens: marked.iter().copied().map(id).collect(),
            targets,
        }
    }

    /// The text with its targets marked. Each part is decoded after those before it, so that it
    /// keeps its first space.
    fn show(&self, tokenizer: &Tokenizer) -> Result<String> {
        let mut shown = String::new();
        let mut end = 0;
        let mut chars_before = 0;
        for part in self.targets.chunk_by(bool::eq) {
            end += part.len();
            let so_far = tokenizer.decode_all(&self.tokens[..end])?;
            let text = String::from_iter(so_far.chars().skip(chars_before));
            chars_before = so_far.chars().count();
            shown += &if part[0] { format!("«{text}»") } else { text };
        }
        Ok(shown)
    }
}

impl TrainJob {
    /// Reads the data and times one batch, to say what the run would need. Nothing is written to
    /// `out`.
    pub fn dry_run(&self, device: &Device, watcher: &dyn Watcher) -> Result<DryRun> {
        self.check()?;
        folder::check_usable(self)?;
        files::check_writable(&self.out)?;
        let alone = Ranks::alone();
        let mut setup = Setup::new(self, Manifest::read(&self.out)?, &alone, device, watcher);
        setup.deadline = Deadline::default();
        let prepared = prepare(&setup, &std::env::temp_dir())?;
        if let Some(saved) = &setup.saved {
            saved.check(&self.out, &prepared.identity)?;
            States::open(&self.out, setup.format, &prepared.layout, watcher)?;
        }
        estimate(&setup, prepared)
    }
}

fn estimate(setup: &Setup, prepared: Prepared) -> Result<DryRun> {
    let Prepared {
        model,
        mut source,
        mut plan,
        workload,
        ..
    } = prepared;
    let settings = setup.settings;
    let corpus = &source.data().corpora[0];
    let first = corpus.first_examples().iter().take(SHOWN);
    let examples = Vec::from_iter(first.map(|&span| Example::new(corpus.tokens(span))));
    let shown = examples.iter().map(|own| own.show(&model.tokenizer));
    let example = shown.collect::<Result<Vec<_>>>()?.join("\n\n");

    let items = plan.items(0).into_iter().take(settings.batch_size);
    let items = Vec::from_iter(items.map(Item::Train));
    let seeds = plan.sampling_seeds(Some(0), items.len());
    let times = time_batch(setup, model, &mut *source, &items, &seeds)?;
    let cost = source.cost(&items, plan.steps * settings.grad_accum);

    let data = source.data();
    let batch = cost.batch_seconds + cost.batch_inputs * times.training;
    let step = settings.grad_accum as f64 * batch + times.update;
    let between = plan.steps.saturating_sub(1).checked_div(plan.eval_every);
    let validations = 2 + between.unwrap_or(0);
    let validation = match data.sampling {
        Some(_) => cost.validation_seconds,
        None => data.valid_inputs() as f64 * times.validation,
    };
    let in_source = cost.own_inputs * times.validation;
    Ok(DryRun {
        example,
        examples,
        steps: plan.steps,
        rows: data.train.len(),
        trainable_parameters: workload.trainable,
        seconds: plan.steps as f64 * step + validations as f64 * validation + in_source,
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
        let Self { steps, rows, .. } = self;
        let example = &self.example;
        let trained = self.trainable_parameters;
        let is_prompt = !self.examples.iter().any(|own| own.targets.contains(&true));
        let (title, unit) = if is_prompt {
            ("The first prompt", "records")
        } else {
            ("The first record, with its targets in « »", "sequences")
        };
        writeln!(f, "{title}:\n\n{example}\n")?;
        writeln!(
            f,
            "steps   {steps} over {rows} {unit}, training {trained} parameters"
        )?;
        writeln!(f, "time    about {time}")?;
        writeln!(f, "memory  about {}", size(self.memory_bytes))?;
        writeln!(f, "disk    up to {}", size(self.disk_bytes))
    }
}

/// In seconds.
struct Times {
    /// The forward and backward pass, for each input.
    training: f64,
    /// The forward pass, for each input.
    validation: f64,
    /// The optimizer's update.
    update: f64,
}

/// Times a batch without training. A large one is timed in part.
fn time_batch(
    setup: &Setup,
    model: Pretrained,
    source: &mut dyn BatchSource,
    items: &[Item],
    seeds: &[u64],
) -> Result<Times> {
    let watcher = setup.watcher;
    if source.data().sampling.is_some() {
        let sampled = source.batches(&model, items, seeds, watcher)?;
        if let Some(shown) = rollout::show(&sampled.rollouts) {
            watcher.note(&format!("sampled answers:\n{shown}"));
        }
        let batch = sampled
            .batches
            .iter()
            .chain(&sampled.skipped)
            .next()
            .expect("a step has items");
        return Ok(time(setup, model.decoder, batch, &*setup.objective)?.1);
    }
    let data = source.data();
    let all = items.iter().map(|&item| data.examples(item));
    let longest = all
        .max_by_key(|item| inputs(item))
        .expect("a step has items");
    if let fitting @ 1.. = MOST_TIMED / inputs(longest) {
        let batches = source
            .batches(&model, &items[..items.len().min(fitting)], seeds, watcher)?
            .batches;
        return Ok(time(setup, model.decoder, &batches[0], &*setup.objective)?.1);
    }
    // Cross-entropy stands in for an objective that needs whole items, as its targets cost the same.
    let objective: &dyn Objective = if setup.objective.takes_preferences() {
        &Sft
    } else {
        &*setup.objective
    };
    let last = |count: usize| Batch::of(&data.corpora[0], [&data::last_inputs(longest, count)]);
    let (model, half) = time(setup, model.decoder, &last(MOST_TIMED / 2), objective)?;
    let (_, whole) = time(setup, model, &last(MOST_TIMED), objective)?;
    // Attention makes the time for each input grow in a straight line with an example's length.
    let lengths = longest.iter().map(|span| span.len as usize);
    let length = lengths.max().unwrap_or(0);
    let halves = length.saturating_sub(MOST_TIMED) as f64 / (MOST_TIMED / 2) as f64;
    let stretch = |half: f64, whole: f64| whole + (whole - half).max(0.0) * halves;
    Ok(Times {
        training: stretch(half.training, whole.training),
        validation: stretch(half.validation, whole.validation),
        update: whole.update,
    })
}

fn time(
    setup: &Setup,
    mut model: Decoder,
    batch: &Batch,
    objective: &dyn Objective,
) -> Result<(Decoder, Times)> {
    let Setup {
        settings, watcher, ..
    } = *setup;
    let count = batch.inputs.len() * batch.inputs[0].len();
    watcher.note(&format!("timing a step on {count} tokens"));
    let mut optimizer = Optimizer::new(&model);
    let began = Instant::now();
    let mut passes = 0.0;
    let mut update = 0.0;
    // The first pass also faults memory in and compiles kernels, so a quick one is repeated.
    for _ in (0..4).take_while(|&pass| pass == 0 || began.elapsed().as_secs() < 5) {
        watcher.check()?;
        let clock = Instant::now();
        let mut sum = GradientSum::new(1.0);
        let keys = Some(batch.dropout_keys.as_slice().into());
        sum.add(
            &model.with_dropout_by(0, keys),
            batch,
            objective,
            settings.recompute,
        )?;
        passes = clock.elapsed().as_secs_f64();
        let grads = sum.total(&model, &Ranks::alone());
        let scale = optimizer::clip(optimizer::norm(&grads), 1.0);
        model = optimizer.step(model, (grads, scale), 1, 0.0, settings);
        update = clock.elapsed().as_secs_f64() - passes;
    }
    let clock = Instant::now();
    let loss = objective.loss(&Prediction::in_run(&model.valid(), batch)?)?;
    loss.sum.into_data();
    let times = Times {
        training: passes / count as f64,
        validation: clock.elapsed().as_secs_f64() / count as f64,
        update,
    };
    Ok((model, times))
}
