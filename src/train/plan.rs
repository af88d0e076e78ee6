//! The settings with every default filled in: what each step trains on, and at what rate.

use std::collections::BTreeSet;
use std::f64::consts::PI;

use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use super::job::Start;
use super::settings::{Export, Schedule};
use super::setup::Setup;
use super::source::RunData;
use crate::model::Decoder;

/// Validation data of fewer parts than this says too little about other data.
const LEAST_PARTS: usize = 10;

/// A step's items and rate depend on its number alone, so there is no generator to save and ranks
/// need not talk to agree.
#[derive(Clone, Debug)]
pub(super) struct Plan {
    pub(super) steps: usize,
    pub(super) items_per_step: usize,
    /// Set where the run is a whole number of passes, whose last step may be short.
    pub(super) epochs: Option<usize>,
    pub(super) lr: f64,
    pub(super) warmup: usize,
    pub(super) eval_every: usize,
    /// How many parts the validation data is scored in.
    pub(super) valid_parts: usize,
    pub(super) export: Export,
    schedule: Schedule,
    seed: u64,
    /// The shuffled items of one epoch, and which epoch that is.
    order: Vec<u32>,
    shuffled_for: Option<usize>,
}

impl Plan {
    /// `model` is the one that the run starts from.
    pub(super) fn new(setup: &Setup, model: &Decoder, data: &RunData) -> Self {
        let items = data.train.len();
        let settings = setup.settings;
        let items_per_step = settings.items_per_step();
        let epochs = settings.epochs.unwrap_or(data.epochs);
        let steps = settings
            .steps
            .unwrap_or((epochs * items).div_ceil(items_per_step));
        let lr = match setup.job.start {
            Start::Scratch => 1e-3,
            _ if model.lora_config().is_some() => 5e-4,
            _ => 5e-5,
        };
        // A run at a constant rate may be made longer, and then keeps the warm-up that it had.
        let constant = settings.schedule == Schedule::Constant;
        let saved_warmup = setup.saved_count("warmup_steps").filter(|_| constant);
        let warmup = saved_warmup.unwrap_or((steps / 10).min(100));
        let eval_every = (steps / 10).max(setup.format.least_eval_every);
        let valid_parts = data.valid.len().min(setup.format.most_valid_parts);
        let export = match settings.export {
            Export::Auto if valid_parts < LEAST_PARTS => Export::Last,
            asked => asked,
        };
        Self {
            steps,
            export,
            items_per_step,
            epochs: settings.steps.is_none().then_some(epochs),
            valid_parts,
            lr: settings.lr.unwrap_or(lr / data.lr_divisor),
            warmup: settings.warmup_steps.unwrap_or(warmup),
            eval_every: settings.eval_every.unwrap_or(eval_every),
            schedule: settings.schedule,
            seed: settings.seed,
            order: (0..items as u32).collect(),
            shuffled_for: None,
        }
    }

    /// The rate of a step, counted from 0. No step is wasted on a rate of zero.
    pub(super) fn rate(&self, step: usize) -> f64 {
        if step < self.warmup {
            return self.lr * (step + 1) as f64 / self.warmup as f64;
        }
        let progress = (step - self.warmup) as f64 / (self.steps - self.warmup) as f64;
        match self.schedule {
            Schedule::Cosine => self.lr * 0.5 * (1.0 + (PI * progress).cos()),
            Schedule::Linear => self.lr * (1.0 - progress),
            Schedule::Constant => self.lr,
        }
    }

    /// What decides a step's dropout.
    pub(super) fn dropout_seed(&self, step: usize) -> u64 {
        // The order of the data has the streams from 1 up.
        let mut generator = ChaCha8Rng::seed_from_u64(self.seed);
        generator.set_stream(u64::MAX - step as u64);
        generator.random()
    }

    /// What decides the answers to each of a step's items. With no step, they are the validation's, which
    /// are the same every time.
    pub(super) fn sampling_seeds(&self, step: Option<usize>, count: usize) -> Vec<u64> {
        let mut generator = ChaCha8Rng::seed_from_u64(self.seed);
        generator.set_stream((1 << 63) + step.map_or(0, |step| step as u64 + 1));
        (0..count).map(|_| generator.random()).collect()
    }

    /// The training items of the steps from `first` on.
    pub(super) fn items_from(&mut self, first: usize) -> BTreeSet<usize> {
        let mut items = BTreeSet::new();
        for step in first..self.steps {
            if items.len() == self.order.len() {
                break;
            }
            items.extend(self.items(step));
        }
        items
    }

    /// The items of a step, over all ranks.
    pub(super) fn items(&mut self, step: usize) -> Vec<usize> {
        let count = self.order.len();
        let end = ((step + 1) * self.items_per_step)
            .min(self.epochs.map_or(usize::MAX, |epochs| epochs * count));
        let item = |place: usize| {
            if self.shuffled_for.replace(place / count) != Some(place / count) {
                let mut generator = ChaCha8Rng::seed_from_u64(self.seed);
                generator.set_stream(1 + (place / count) as u64);
                self.order.sort_unstable();
                self.order.shuffle(&mut generator);
            }
            self.order[place % count] as usize
        };
        (step * self.items_per_step..end).map(item).collect()
    }
}
