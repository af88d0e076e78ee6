//! Texts, pairs and chats from files or records, packed into sequences.
//!
//! Packing is faster, but gives fewer optimizer steps, so small data sets are packed less. A model
//! that has much to learn, such as a new voice, repeats itself after too few steps. One that nearly
//! answers so already only memorises its examples in many. The starting loss tells the two apart.
//! Labels are a case of their own: they gain from more passes, in larger steps at a higher rate.

use super::data::{Item, Reader, RunData};
use super::sharing::Sharing;
use super::{BatchSource, Batches, Cost};
use crate::data::{self, AnswerKind, Batch, Corpus, Span};
use crate::error::Result;
use crate::model::Decoder;
use crate::pretrained::Pretrained;
use crate::train::manifest::STEPS_WANTED;
use crate::train::settings::Training;
use crate::watcher::Watcher;

/// The steps that answers get for each nat of their starting loss.
const STEPS_PER_NAT: usize = 50;
const MOST_NATS: usize = 4;
/// A short text is repeated until it has given this many steps.
const STEPS_FOR_TEXT: usize = 30;
/// The starting loss is of up to this many examples and this many inputs.
const SAMPLE: (usize, usize) = (32, 2048);
/// Labels are passed over until the run has seen this many examples, but at most this many times.
const LABEL_PASSES: (usize, usize) = (1600, 5);
/// LoRA learns labels at four times its usual rate.
const LABEL_LR_DIVISOR: f64 = 0.25;

pub(super) struct Examples {
    data: RunData,
    sharing: Sharing,
}

impl Examples {
    pub(super) fn new(
        reader: &Reader,
        corpora: Vec<Corpus>,
        [train, valid]: [Vec<Span>; 2],
    ) -> Result<Self> {
        let Reader { setup, seq_len, .. } = *reader;
        let settings = setup.settings;
        if setup.teacher.is_some() {
            setup.watcher.note(if corpora[0].has_answers() {
                "every record has an answer, so the teacher is matched on those and none is sampled"
            } else {
                "the teacher is matched on this text; to have answers sampled, give a table with a column `prompt`"
            });
        }
        let (examples, held) = (train.len(), valid.len());
        let has_labels = reader.answer_kind(&corpora[0]) == AnswerKind::Labels;
        let has_lora = reader.model.decoder.lora_config().is_some();
        let mut pace = None;
        if corpora[0].has_answers() && settings.steps.is_none() && setup.format.paces_answers {
            pace = Some(pace_for_answers(reader, &corpora[0], &train)?);
        }
        let pack =
            |spans, capacity| data::into_sequences(spans, settings.pack, capacity, settings.seed);
        let train = pack(train, pace.map_or(seq_len, |pace| pace.capacity));
        let valid_capacity = data::inputs(&valid).div_ceil(setup.format.most_valid_parts);
        let text_epochs = epochs_for(STEPS_FOR_TEXT, settings, train.len());
        let sharing = reader.sharing(&corpora, 0, Sharing::Nothing);
        let data = RunData {
            corpora,
            train,
            valid: pack(valid, valid_capacity.min(seq_len)),
            seq_len,
            epochs: pace.map_or(text_epochs, |pace| pace.epochs),
            lr_divisor: if has_labels && has_lora {
                LABEL_LR_DIVISOR
            } else {
                1.0
            },
            steps_wanted: pace.map(|pace| pace.wanted),
            sampling: None,
        };
        setup.watcher.note(&format!(
            "training on {examples} examples in {} sequences of up to {} tokens; {held} held out",
            data.train.len(),
            data.most_inputs()
        ));
        Ok(Self { data, sharing })
    }
}

impl BatchSource for Examples {
    fn data(&self) -> &RunData {
        &self.data
    }

    fn batches(
        &mut self,
        _: &Pretrained,
        items: &[Item],
        _: &[u64],
        _: &dyn Watcher,
    ) -> Result<Batches> {
        let sequences = items.iter().map(|&item| self.data.examples(item));
        let batch = Batch::of(self.data.corpus_of(items[0]), sequences);
        Ok(self.sharing.apply(batch).into())
    }

    fn cost(&self, items: &[Item], _: usize) -> Cost {
        let lengths = items
            .iter()
            .map(|&item| data::inputs(self.data.examples(item)));
        Cost {
            batch_inputs: (items.len() * lengths.max().unwrap_or(1)) as f64,
            ..Cost::default()
        }
    }
}

#[derive(Clone, Copy)]
struct Pace {
    /// The steps that the run should have at least.
    wanted: usize,
    epochs: usize,
    /// The inputs that a sequence is packed to.
    capacity: usize,
}

/// The passes over this many `items` that give `steps` steps, within 2 to 10.
fn epochs_for(steps: usize, settings: &Training, items: usize) -> usize {
    (steps * settings.items_per_step())
        .div_ceil(items)
        .clamp(2, 10)
}

/// The pace for `examples`, which are prompts with answers.
fn pace_for_answers(reader: &Reader, corpus: &Corpus, examples: &[Span]) -> Result<Pace> {
    let Reader { setup, seq_len, .. } = *reader;
    let settings = setup.settings;
    let inputs = data::inputs(examples);
    let has_labels = reader.answer_kind(corpus) == AnswerKind::Labels;
    let pace = |wanted: usize| {
        let mut enough = epochs_for(wanted, settings, examples.len());
        if has_labels {
            let (seen, most_passes) = LABEL_PASSES;
            enough = enough.max(seen.div_ceil(examples.len()).min(most_passes));
        }
        let epochs = settings.epochs.unwrap_or(enough);
        let sequences = wanted * settings.items_per_step();
        Pace {
            wanted,
            epochs,
            capacity: (inputs.saturating_mul(epochs) / sequences).min(seq_len),
        }
    };
    // A resume and the other ranks take the number as given, since a loss differs in its last
    // digits between machines.
    if let Some(wanted) = setup.saved_count(STEPS_WANTED) {
        return Ok(pace(wanted.clamp(1, MOST_NATS * STEPS_PER_NAT)));
    }
    let longest = pace(MOST_NATS * STEPS_PER_NAT);
    let is_settled = longest.capacity == seq_len || (!settings.pack && settings.epochs.is_some());
    if is_settled || has_labels {
        return Ok(longest);
    }
    let loss = starting_loss(&reader.model.decoder, corpus, examples)?;
    let loss = setup.ranks.share(0, &loss)?;
    let nats = loss.unwrap_or(0.0).round() as usize;
    let wanted = nats.clamp(1, MOST_NATS) * STEPS_PER_NAT;
    if let Some(loss) = loss {
        setup.watcher.note(&format!(
            "the answers start at a loss of {loss:.2}, which calls for about {wanted} steps"
        ));
    }
    Ok(pace(wanted))
}

/// The mean loss per target of a few examples from all over the data, if it is finite.
fn starting_loss(model: &Decoder, corpus: &Corpus, examples: &[Span]) -> Result<Option<f64>> {
    let (count, mut room) = SAMPLE;
    let mut loss = 0.0;
    let mut targets = 0;
    for &example in examples.iter().step_by(examples.len().div_ceil(count)) {
        // A truncated example lacks its prompt, so it is scored only if no whole one fits.
        if targets > 0 && data::inputs(&[example]) > room {
            break;
        }
        let batch = Batch::of(corpus, [&data::last_inputs(&[example], room)]);
        let sum = model.loss(&batch.inputs, &batch.targets, &batch.layout)?;
        loss += f64::from(sum.into_scalar::<f32>());
        targets += batch.target_count;
        room -= batch.token_count;
    }
    Ok(Some(loss / targets as f64).filter(|mean| mean.is_finite()))
}
