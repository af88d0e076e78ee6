//! Pairs of a chosen and a rejected answer, with their log-probabilities under the reference model.
//!
//! That is the model that the run starts from, and no second copy of it is kept. Under LoRA it
//! shares the frozen weights, so it scores each pair when that is first needed. A full fine-tune
//! changes those weights, so it scores its pairs before the first step. Either way a pair is scored
//! alone, which gives a resumed run the very same numbers.

use std::collections::{BTreeSet, HashMap};

use burn::module::Module;

use super::data::{Item, Reader, RunData};
use super::sharing::Sharing;
use super::{BatchSource, Batches, Cost};
use crate::data::{Batch, Span, Wanted, inputs};
use crate::error::Result;
use crate::model::{Decoder, RecordSet};
use crate::ops::Host;
use crate::pretrained::Pretrained;
use crate::train::objective::Prediction;
use crate::train::ranks::Ranks;
use crate::train::setup::Setup;
use crate::watcher::{Task, Watcher};

/// A second pass over preferences mostly memorises them, so only a run of fewer steps gets more.
const LEAST_STEPS: usize = 30;

pub(super) struct Preferences {
    /// Each item is one pair.
    data: RunData,
    sharing: Sharing,
    /// It is kept only under LoRA.
    reference: Option<Decoder>,
    /// The reference model's log-probabilities of the chosen and the rejected answer.
    known: HashMap<Item, Vec<f32>>,
}

impl Preferences {
    pub(super) fn read(reader: &Reader) -> Result<Self> {
        let Reader { setup, seq_len, .. } = *reader;
        // Preferences teach something new, even about answers that were learnt.
        let (corpora, examples) = reader.read(Wanted::Preferences, &RecordSet::default())?;
        let [train, valid] =
            examples.map(|spans| Vec::from_iter(spans.chunks(2).map(<[Span]>::to_vec)));
        let (pairs, held) = (train.len(), valid.len());
        setup
            .watcher
            .note(&format!("training on {pairs} pairs; {held} held out"));
        let sharing = reader.sharing(&corpora, 0, Sharing::Pairs);
        let epochs = (LEAST_STEPS * setup.settings.items_per_step()).div_ceil(pairs);
        Ok(Self {
            data: RunData {
                corpora,
                train,
                valid,
                seq_len,
                epochs: epochs.clamp(1, 10),
                lr_divisor: 10.0,
                steps_wanted: None,
                sampling: None,
            },
            sharing,
            reference: None,
            known: HashMap::new(),
        })
    }

    /// Pairs differ much in length, so they go end to end and need no padding.
    fn joined(&self, items: &[Item]) -> Batch {
        let examples = items.iter().flat_map(|&item| self.data.examples(item));
        let examples = examples.copied().collect();
        self.sharing
            .apply(Batch::of(self.data.corpus_of(items[0]), [&examples]))
    }

    fn score(&self, model: &Decoder, item: Item) -> Result<Vec<f32>> {
        let batch = self.joined(&[item]);
        let sums = Prediction::in_run(&model.for_inference(), &batch)?.example_log_probs()?;
        Ok(Host::take(sums).to_vec())
    }

    /// Each rank scores a share of `items`, and all get every result.
    fn score_all(
        &mut self,
        model: &Decoder,
        items: &[Item],
        ranks: &Ranks,
        watcher: &dyn Watcher,
    ) -> Result<()> {
        let count = items.len();
        watcher.note(&format!("scoring {count} pairs with the starting model"));
        let inputs = |item: &Item| inputs(self.data.examples(*item)) as u64;
        let total = items.iter().map(inputs).sum();
        let mut done = 0;
        let mut values = vec![0.0; 2 * count];
        for (index, (item, pair)) in items.iter().zip(values.chunks_mut(2)).enumerate() {
            if index % ranks.size() == ranks.rank() {
                watcher.check()?;
                pair.copy_from_slice(&self.score(model, *item)?);
            }
            done += inputs(item);
            watcher.advance(Task::Score, done, total, "");
        }
        let values = ranks.sum(&values);
        let pairs = values.chunks(2).map(<[f32]>::to_vec);
        self.known = items.iter().copied().zip(pairs).collect();
        Ok(())
    }
}

impl BatchSource for Preferences {
    fn data(&self) -> &RunData {
        &self.data
    }

    fn begin(
        &mut self,
        setup: &Setup,
        start: &Decoder,
        upcoming: &mut dyn FnMut() -> BTreeSet<usize>,
    ) -> Result<()> {
        let start = start.valid();
        if start.lora_config().is_some() {
            self.reference = Some(start);
            return Ok(());
        }
        let mut items = Vec::from_iter(upcoming().into_iter().map(Item::Train));
        items.extend((0..self.data.valid.len()).map(Item::Valid));
        let score = |watcher: &dyn Watcher| self.score_all(&start, &items, setup.ranks, watcher);
        setup
            .deadline
            .bound("scoring the pairs", setup.watcher, score)
    }

    fn batches(
        &mut self,
        model: &Pretrained,
        items: &[Item],
        _: &[u64],
        _: &dyn Watcher,
    ) -> Result<Batches> {
        let mut batch = self.joined(items);
        for &item in items {
            if !self.known.contains_key(&item) {
                // Before the run begins, `model` is still the reference.
                let reference = self.reference.as_ref().unwrap_or(&model.decoder);
                self.known.insert(item, self.score(reference, item)?);
            }
            batch.starting_log_probs.extend(&self.known[&item]);
        }
        Ok(batch.into())
    }

    /// The reference model scores each pair that is used once.
    fn cost(&self, items: &[Item], batches: usize) -> Cost {
        let all: f64 = self.data.train.iter().map(|pair| inputs(pair) as f64).sum();
        let batch_inputs = items.len() as f64 * all / self.data.train.len() as f64;
        Cost {
            batch_inputs,
            own_inputs: all.min(batches as f64 * batch_inputs) + self.data.valid_inputs() as f64,
            ..Cost::default()
        }
    }
}
