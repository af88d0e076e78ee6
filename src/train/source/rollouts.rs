//! Answers that the model in training samples for each prompt, for GRPO and on-policy distillation.
//!
//! The engine samples with the very weights that are trained. The answers to one prompt are a group. They
//! stay in one batch, so the prompt is computed once in the update, as it is in sampling.

use std::iter::zip;
use std::time::Instant;

use burn::module::Module;

use super::data::{Item, Reader, RunData, Sampling, record_limit};
use super::rewards::{Rewards, are_equal};
use super::sharing::Sharing;
use super::{BatchSource, Batches, Cost};
use crate::data::{Batch, Corpus, Prompt, Span};
use crate::error::Result;
use crate::generate::{
    Choices, Completion, Engine, EngineConfig, FinishReason, GenerateConfig, Request,
};
use crate::model::Decoder;
use crate::ops::{Compute, FEW_TOKENS, Host, Processor};
use crate::pretrained::Pretrained;
use crate::train::objective::{Prediction, advantages};
use crate::train::rollout::{ANSWER_LENGTH, ENTROPY, Rollout};
use crate::train::settings::ObjectiveKind;
use crate::train::tally::Tally;
use crate::watcher::Watcher;

/// GRPO's default number of answers to a prompt.
const GROUP_SIZE: usize = 8;
/// Few prompts are passed over until they have given this many steps.
const LEAST_STEPS: usize = 200;
const GRPO_LR_DIVISOR: f64 = 5.0;
/// The default limit on an answer is never below this.
const LEAST_MAX_TOKENS: usize = 64;
/// The default limit where no record has an answer to go by.
const USUAL_MAX_TOKENS: usize = 256;
/// The validation prompts are divided into at least this many items, if there are so many.
const VALID_ITEMS: usize = 10;

type Answer<'a> = (&'a Prompt, Completion);

pub(super) struct Rollouts {
    /// A training item is one record, and a validation item as many as are best answered together.
    data: RunData,
    sampling: Sampling,
    /// The most tokens of a prompt and its answer together.
    record_len: usize,
    sharing: Sharing,
    /// Distillation has none.
    rewards: Option<Rewards>,
    /// For GRPO's KL term. Under LoRA it shares the frozen weights.
    reference: Option<Decoder>,
    /// That of the latest batch.
    cost: Cost,
}

impl Rollouts {
    pub(super) fn new(
        reader: &Reader,
        corpora: Vec<Corpus>,
        [train, valid]: [Vec<Span>; 2],
    ) -> Result<Self> {
        let Reader {
            setup,
            model,
            seq_len,
            ..
        } = *reader;
        let settings = setup.settings;
        let is_grpo = settings.objective == ObjectiveKind::Grpo;
        let (record_len, _) = record_limit(setup, model, seq_len);
        let sampling = Sampling {
            samples: settings
                .samples
                .unwrap_or(if is_grpo { GROUP_SIZE } else { 1 }),
            max_tokens: settings
                .max_tokens
                .unwrap_or(usual_max_tokens(&corpora[0]))
                .min(record_len),
        };
        let (records, held) = (train.len(), valid.len());
        let prompts = train
            .iter()
            .filter_map(|&span| corpora[0].prompt(span))
            .count();
        let Sampling {
            samples,
            max_tokens,
        } = sampling;
        setup.watcher.note(&format!(
            "training on {records} records, of which {prompts} are prompts to sample from (answers to each: \
             {samples}, of up to {max_tokens} tokens); {held} held out"
        ));
        let reference = settings.beta.is_some_and(|beta| beta > 0.0).then(|| {
            let mut base = model.decoder.valid();
            base.detach_lora();
            base
        });
        let together = (held / VALID_ITEMS).clamp(1, FEW_TOKENS);
        Ok(Self {
            sampling,
            record_len,
            sharing: reader.sharing(&corpora, sampling.max_tokens, Sharing::Nothing),
            rewards: is_grpo
                .then(|| Rewards::start(setup, &corpora))
                .transpose()?,
            reference,
            cost: Cost::default(),
            data: RunData {
                corpora,
                train: train.into_iter().map(|span| vec![span]).collect(),
                valid: valid.chunks(together).map(<[Span]>::to_vec).collect(),
                seq_len,
                epochs: (LEAST_STEPS * settings.items_per_step())
                    .div_ceil(records)
                    .clamp(1, 10),
                lr_divisor: if is_grpo { GRPO_LR_DIVISOR } else { 1.0 },
                steps_wanted: None,
                sampling: Some(sampling),
            },
        })
    }

    /// `count` answers to each prompt in turn. A greedy one is that which the result would give, so it is among
    /// any labels.
    fn sample<'a>(
        &self,
        model: &Pretrained,
        prompts: &[(&'a Prompt, u64)],
        count: usize,
        is_greedy: bool,
        watcher: &dyn Watcher,
    ) -> Result<Vec<Answer<'a>>> {
        let labels = if is_greedy { Choices::of(model)? } else { None };
        let mut asked = Vec::new();
        let mut requests = Vec::new();
        for &(prompt, seed) in prompts {
            let config = GenerateConfig::new()
                .with_temperature(if is_greedy { 0.0 } else { 1.0 })
                .with_max_tokens(
                    self.sampling
                        .max_tokens
                        .min(self.record_len - prompt.tokens.len()),
                )
                .with_seed(seed);
            for index in 0..count {
                asked.push(prompt);
                let request = Request::new(prompt.tokens.clone(), config.for_prompt(index));
                requests.push(request.with_choices(&labels));
            }
        }
        let config = EngineConfig::for_batches(requests.len().max(1)).with_speculate(false);
        let answers = Engine::new(&for_sampling(model), config)?.complete(
            requests,
            &mut |_, _| {},
            watcher,
        )?;
        watcher.check()?;
        Ok(zip(asked, answers).collect())
    }

    /// Puts groups end to end, as many in a batch as fit in `seq_len`. Each has its answers' advantages,
    /// under GRPO.
    fn pack(&self, groups: &[(&[Answer], Vec<f32>)]) -> Vec<Batch> {
        let mut packs: Vec<Vec<_>> = Vec::new();
        let mut room = 0;
        for group @ (answers, _) in groups {
            let written: usize = answers.iter().map(|(_, answer)| answer.tokens.len()).sum();
            let tokens = answers[0].0.tokens.len() + written;
            match packs.last_mut() {
                Some(pack) if tokens <= room => pack.push(group),
                _ => {
                    packs.push(vec![group]);
                    room = self.data.seq_len;
                }
            }
            room = room.saturating_sub(tokens);
        }
        let batch_of = |pack: Vec<&(&[Answer], Vec<f32>)>| {
            let answers = pack.iter().flat_map(|(answers, _)| *answers);
            let mut batch = Batch::of_samples(
                answers.map(|(prompt, answer)| [&prompt.tokens[..], &answer.tokens]),
            );
            batch.advantages = pack
                .iter()
                .flat_map(|(_, advantages)| advantages)
                .copied()
                .collect();
            self.sharing.apply(batch)
        };
        packs.into_iter().map(batch_of).collect()
    }

    /// GRPO's batches. A group whose rewards are all equal has no gradient but that of the KL term.
    fn add_groups(&self, answers: &[Answer], rewards: &[f64], out: &mut Batches) -> Result<()> {
        let size = self.sampling.samples;
        let (mut learnt, mut skipped) = (Vec::new(), Vec::new());
        for (answers, rewards) in zip(answers.chunks(size), rewards.chunks(size)) {
            out.tally
                .add_metric("equal_groups", [f64::from(are_equal(rewards))]);
            let is_skipped = are_equal(rewards) && self.reference.is_none();
            let groups = if is_skipped {
                &mut skipped
            } else {
                &mut learnt
            };
            groups.push((answers, advantages(rewards)));
        }
        out.batches = self.pack(&learnt);
        out.skipped = self.pack(&skipped);
        if let Some(reference) = &self.reference {
            for batch in &mut out.batches {
                let log_probs = Prediction::in_run(reference, batch)?.token_log_probs()?;
                batch.reference_log_probs = Host::take(log_probs).to_vec();
            }
        }
        Ok(())
    }
}

impl BatchSource for Rollouts {
    fn data(&self) -> &RunData {
        &self.data
    }

    fn batches(
        &mut self,
        model: &Pretrained,
        items: &[Item],
        seeds: &[u64],
        watcher: &dyn Watcher,
    ) -> Result<Batches> {
        let began = Instant::now();
        let is_training = matches!(items[0], Item::Train(_));
        let corpus = self.data.corpus_of(items[0]);
        let mut prompts = Vec::new();
        let mut answered = Vec::new();
        for (&item, &seed) in zip(items, seeds) {
            for (index, &span) in zip(0.., self.data.examples(item)) {
                match corpus.prompt(span) {
                    Some(prompt) => prompts.push((prompt, seed.wrapping_add(index))),
                    None => answered.push(span),
                }
            }
        }
        let size = if is_training {
            self.sampling.samples
        } else {
            1
        };
        let is_greedy = !is_training && self.rewards.is_some();
        let answers = self.sample(model, &prompts, size, is_greedy, watcher)?;

        let mut out = Batches::default();
        let mut rewards = Vec::new();
        match &mut self.rewards {
            Some(checks) if is_training => {
                rewards = checks.of(&answers, &mut out.tally, watcher)?;
                for (answers, rewards) in zip(answers.chunks(size), rewards.chunks(size)) {
                    checks.watch(answers, rewards, watcher);
                }
                self.add_groups(&answers, &rewards, &mut out)?;
            }
            Some(checks) => {
                rewards = checks.of(&answers, &mut out.tally, watcher)?;
                // The best step is that with the lowest validation loss, so this is the negated reward.
                out.tally
                    .add_terms(-rewards.iter().sum::<f64>(), rewards.len());
            }
            // Distillation.
            None => {
                out.batches = self.pack(&Vec::from_iter(
                    answers.chunks(size).map(|group| (group, Vec::new())),
                ));
                let alone = |&span: &Span| self.sharing.apply(Batch::of(corpus, [&vec![span]]));
                out.batches.extend(answered.iter().map(alone));
            }
        }
        measure(&answers, is_training, &mut out.tally);
        for (index, (prompt, answer)) in answers.into_iter().enumerate() {
            out.rollouts.push(Rollout {
                prompt: prompt.text.clone(),
                answer: answer.text,
                prompt_tokens: answer.prompt_tokens,
                tokens: answer.tokens,
                reward: rewards.get(index).copied(),
            });
        }

        let seconds = began.elapsed().as_secs_f64();
        let held: usize = self.data.valid.iter().map(Vec::len).sum();
        self.cost = Cost {
            batch_inputs: out
                .batches
                .iter()
                .chain(&out.skipped)
                .map(|batch| batch.token_count as f64)
                .sum(),
            batch_seconds: seconds,
            validation_seconds: seconds * held as f64 / (items.len() * size) as f64,
            ..Cost::default()
        };
        Ok(out)
    }

    /// Only sampling shows how long the answers are, so this is the cost of the latest batch.
    fn cost(&self, _: &[Item], _: usize) -> Cost {
        self.cost
    }
}

fn usual_max_tokens(corpus: &Corpus) -> usize {
    let answered = corpus.prompts().filter(|prompt| prompt.expected.is_some());
    let longest = answered.map(|prompt| prompt.expected_tokens).max();
    longest.map_or(USUAL_MAX_TOKENS, |longest| {
        LEAST_MAX_TOKENS.max(2 * longest)
    })
}

/// The model with autodiff off. It samples from its plain distribution, which is the one that is trained.
fn for_sampling(model: &Pretrained) -> Pretrained {
    let mut model = model.clone();
    model.generation.make_plain();
    model.decoder = model.decoder.valid();
    // int8 pays for its rounding of the weights only over many tokens.
    if model.decoder.compute() == Compute::Int8 {
        model.decoder.set_compute(Compute::for_generation(
            model.decoder.matrix_type(),
            Processor::CpuKernels,
        ));
    }
    model
}

fn measure(answers: &[Answer], is_training: bool, tally: &mut Tally) {
    let answers = || answers.iter().map(|(_, answer)| answer);
    tally.add_metric(ANSWER_LENGTH, answers().map(|own| own.tokens.len() as f64));
    let reached_limit = |own: &Completion| f64::from(own.finish_reason == FinishReason::Length);
    tally.add_metric("reached_max_tokens", answers().map(reached_limit));
    if is_training {
        // The mean surprise at tokens that a distribution gave is an estimate of its entropy.
        let log_probs = answers().flat_map(|own| &own.logprobs);
        tally.add_metric(ENTROPY, log_probs.map(|&log_prob| -f64::from(log_prob)));
    }
}
