//! The engine's public face, and its step.

use std::borrow::Cow;
use std::time::Instant;

use super::config::EngineConfig;
use super::guess::Draft;
use super::plan::{self, Feed};
use super::scheduler::Scheduler;
use super::sequence::{GUESSING_TOKENS, Sequence};
use crate::error::{Result, ensure, invalid};
use crate::generate::completion::{Completion, FinishReason};
use crate::generate::request::{ModelId, Request, RequestId, Update};
use crate::generate::throughput::Throughput;
use crate::model::{Decoder, Piece};
use crate::ops::has_kernels;
use crate::pretrained::Pretrained;
use crate::watcher::Watcher;

/// Scoring a prompt holds the logits of every token of a chunk, so its chunks are short.
const SCORED_CHUNK: usize = 128;

/// Answers many requests at once, each with its own length, sampler and limits. They join and leave
/// between steps.
///
/// ```
/// # use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig, Pretrained, Tokenizer};
/// # let config = DecoderConfig::new(257, 2, 48, MultiHeadAttentionConfig::new(16, 2));
/// # let model = Pretrained::new(config.init(7, &Backend::Auto.open()?.device)?, Tokenizer::bytes()?)?;
/// use rotary_lm::{Engine, EngineConfig, GenerateConfig, Request};
///
/// let mut engine = Engine::new(&model, EngineConfig::new())?;
/// let short = GenerateConfig::new().with_max_tokens(5);
/// engine.add(Request::new(model.prompt("Once", None)?, short.clone()))?;
/// engine.add(Request::new(model.prompt("It was late", None)?, short.with_temperature(0.8)))?;
/// while !engine.is_idle() {
///     for update in engine.step(&()) {
///         println!("{:?} wrote {:?}", update.id, update.text);
///         if let Some(outcome) = update.outcome {
///             println!("{:?} ended: {:?}", update.id, outcome?.finish_reason);
///         }
///     }
/// }
/// # Ok::<(), rotary_lm::Error>(())
/// ```
pub struct Engine<'a> {
    models: Vec<Model<'a>>,
    draft: Option<Model<'a>>,
    scheduler: Scheduler<'a>,
    throughput: Throughput,
    requests_added: u64,
    has_warned: bool,
}

struct Model<'a> {
    pretrained: &'a Pretrained,
    /// With autodiff off.
    decoder: Cow<'a, Decoder>,
    chat_ending: Option<Vec<u32>>,
    parameters: f32,
}

impl<'a> Model<'a> {
    fn new(pretrained: &'a Pretrained) -> Self {
        Self {
            pretrained,
            decoder: pretrained.decoder.for_inference(),
            chat_ending: pretrained.tokenizer.prompt_ending(),
            parameters: pretrained.decoder.config().parameters() as f32,
        }
    }
}

impl<'a> Engine<'a> {
    /// An engine with one model and no requests.
    pub fn new(model: &'a Pretrained, config: EngineConfig) -> Result<Self> {
        config.check()?;
        Ok(Self {
            models: vec![Model::new(model)],
            draft: None,
            scheduler: Scheduler::new(config),
            throughput: Throughput::default(),
            requests_added: 0,
            has_warned: false,
        })
    }

    /// Takes guesses from a smaller model with the same tokens, and not only from the context.
    pub fn with_draft(mut self, draft: &'a Pretrained) -> Result<Self> {
        ensure!(
            self.is_idle(),
            "a draft model must be set before any request"
        );
        for model in &self.models {
            check_draft(model.pretrained, draft)?;
        }
        self.scheduler.draft_bytes = draft.decoder.cache_bytes_per_token();
        self.draft = Some(Model::new(draft));
        Ok(self)
    }

    /// Adds a model that requests can [choose](Request::with_model), such as the first one under an
    /// adapter. All share the engine's limits, and each takes passes of its own.
    pub fn add_model(&mut self, model: &'a Pretrained) -> Result<ModelId> {
        if let Some(draft) = &self.draft {
            check_draft(model, draft.pretrained)?;
        }
        self.models.push(Model::new(model));
        Ok(ModelId(self.models.len() - 1))
    }

    /// The first model.
    pub fn model(&self) -> &'a Pretrained {
        self.models[0].pretrained
    }

    /// Queues a request. It is refused if its settings are out of range or its prompt cannot fit.
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        let model = self.models.get(request.model.0);
        let model = model.ok_or_else(|| invalid!("the request is for another engine's model"))?;
        request.config.check()?;
        ensure!(!request.prompt.is_empty(), "the prompt is empty");
        model.pretrained.check_tokens(&request.prompt)?;
        let id = RequestId(self.requests_added);
        let chat_ending = model.chat_ending.as_deref();
        let sequence = Sequence::new(id, model.pretrained, request, chat_ending)?;
        self.scheduler.add(sequence)?;
        self.requests_added += 1;
        Ok(id)
    }

    /// Ends a request now, as [`FinishReason::Interrupted`], and returns its last update. There is
    /// none if it has had that already.
    pub fn cancel(&mut self, id: RequestId) -> Option<Update> {
        let is_it = |sequence: &Sequence| sequence.id == id;
        let mut sequence = match self.scheduler.running.iter().position(is_it) {
            Some(index) => self.scheduler.running.remove(index),
            None => {
                let index = self.scheduler.waiting.iter().position(is_it)?;
                self.scheduler.waiting.remove(index)?
            }
        };
        sequence.ending.get_or_insert(Ok(FinishReason::Interrupted));
        let update = sequence.take_update(&self.throughput);
        self.scheduler.retire(sequence);
        update
    }

    /// Whether every request has had its last update.
    pub fn is_idle(&self) -> bool {
        self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty()
    }

    /// Adds at least one token to each answer that is under way, and reads a chunk of the prompts.
    /// `watcher` is told once if a request goes past its model's length.
    pub fn step(&mut self, watcher: &dyn Watcher) -> Vec<Update> {
        self.scheduler.prepare();
        for sequence in &mut self.scheduler.running {
            sequence.started.get_or_insert(self.throughput);
            if !self.has_warned && sequence.ending.is_none() {
                self.has_warned = sequence.model.warn_if_past(sequence.tokens.len(), watcher);
            }
        }
        self.decode();
        self.read_prompts();

        let mut updates = Vec::new();
        for mut sequence in std::mem::take(&mut self.scheduler.running) {
            let has_ended = sequence.ending.is_some();
            updates.extend(sequence.take_update(&self.throughput));
            if has_ended {
                self.scheduler.retire(sequence);
            } else {
                self.scheduler.running.push(sequence);
            }
        }
        updates
    }

    /// Runs `requests` to their ends on an idle engine, and returns the answers in their order.
    /// `on_text` is given a request's index and each new piece of its answer. One failure fails all.
    /// If the watcher interrupts, the answers so far are returned.
    pub fn complete(
        &mut self,
        requests: Vec<Request>,
        on_text: &mut dyn FnMut(usize, &str),
        watcher: &dyn Watcher,
    ) -> Result<Vec<Completion>> {
        ensure!(self.is_idle(), "the engine still has other requests");
        let answers = self.try_complete(requests, on_text, watcher);
        self.cancel_all();
        answers
    }

    fn try_complete(
        &mut self,
        requests: Vec<Request>,
        on_text: &mut dyn FnMut(usize, &str),
        watcher: &dyn Watcher,
    ) -> Result<Vec<Completion>> {
        let first = self.requests_added;
        let mut answers = vec![None; requests.len()];
        for request in requests {
            self.add(request)?;
        }
        while !self.is_idle() {
            let updates = if watcher.interrupted() {
                self.cancel_all()
            } else {
                self.step(watcher)
            };
            for update in updates {
                let index = (update.id.0 - first) as usize;
                if !update.text.is_empty() {
                    on_text(index, &update.text);
                }
                answers[index] = update.outcome.transpose()?;
            }
        }
        Ok(answers.into_iter().flatten().collect())
    }

    /// [`Engine::cancel`] for every request.
    pub fn cancel_all(&mut self) -> Vec<Update> {
        let sequences = self.scheduler.running.iter().chain(&self.scheduler.waiting);
        let ids = Vec::from_iter(sequences.map(|sequence| sequence.id));
        ids.into_iter().filter_map(|id| self.cancel(id)).collect()
    }

    /// Forgets every request and every cache. No more updates come for them.
    pub fn clear(&mut self) {
        self.scheduler.clear();
    }

    /// Feeds each answer's last token, and any guesses at the next ones.
    fn decode(&mut self) {
        let began = Instant::now();
        let written = self.tokens_written();
        let config = &self.scheduler.config;
        let running = &mut self.scheduler.running;
        let count = running.iter().filter(|own| own.is_decoding()).count();
        let mut feeds = Vec::new();
        for (index, sequence) in running.iter_mut().enumerate() {
            if !sequence.is_decoding() {
                continue;
            }
            let mut tokens = sequence.unread().to_vec();
            if config.speculate {
                // Many answers fill a pass by themselves, and a guess is then no cheaper than a token.
                let most = (GUESSING_TOKENS / count).saturating_sub(1);
                let draft = self.draft.as_ref().map(|draft| Draft {
                    decoder: &draft.decoder,
                    cost: draft.parameters / self.models[sequence.model_id().0].parameters,
                    vocab_size: sequence.model.decoder.config().vocab_size,
                    chunk_tokens: config.chunk_tokens,
                });
                tokens.extend(sequence.guess(most, draft));
            }
            feeds.push(Feed {
                index,
                model: sequence.model_id(),
                wanted: tokens.len(),
                tokens,
            });
        }
        self.run(feeds);
        let tokens = self.tokens_written() - written;
        self.throughput.decode.record(tokens, began);
    }

    fn tokens_written(&self) -> usize {
        let running = self.scheduler.running.iter();
        running.map(|sequence| sequence.answer.tokens.len()).sum()
    }

    /// Feeds the next chunks of the prompts. One that is read to its end gets its first token.
    fn read_prompts(&mut self) {
        let began = Instant::now();
        self.scheduler.share_prefixes();
        let running = self.scheduler.running.iter().enumerate();
        let readers = Vec::from_iter(running.filter(|(_, sequence)| sequence.is_reading()));
        let unread = Vec::from_iter(readers.iter().map(|(_, own)| own.unread().len()));
        let chunks = plan::chunks(&unread, self.scheduler.config.chunk_tokens);
        let mut feeds = Vec::new();
        for ((index, sequence), mut count) in readers.into_iter().zip(chunks) {
            if count == 0 {
                continue;
            }
            let mut wanted = 1;
            if sequence.is_scoring() {
                count = plan::chunk(count, SCORED_CHUNK);
                wanted = count;
            }
            feeds.push(Feed {
                index,
                model: sequence.model_id(),
                tokens: sequence.unread()[..count].to_vec(),
                wanted,
            });
        }
        let tokens = feeds.iter().map(|feed| feed.tokens.len()).sum();
        self.run(feeds);
        self.throughput.prefill.record(tokens, began);
    }

    fn run(&mut self, feeds: Vec<Feed>) {
        let on_cpu_kernels = |id: ModelId| has_kernels(&self.models[id.0].decoder.device());
        for pass in plan::passes(feeds, on_cpu_kernels) {
            if self.run_pass(&pass).is_ok() {
                continue;
            }
            // A refused pass has changed nothing, so each sequence can show whose fault it was.
            for feed in pass {
                let index = feed.index;
                if let Err(error) = self.run_pass(&[feed]) {
                    self.scheduler.running[index].ending = Some(Err(error));
                }
            }
        }
    }

    /// `feeds` are for one model, and in the order of their sequences.
    fn run_pass(&mut self, feeds: &[Feed]) -> Result<()> {
        let decoder = &self.models[feeds[0].model.0].decoder;
        let mut pieces = Vec::new();
        for (index, sequence) in self.scheduler.running.iter_mut().enumerate() {
            if let Some(feed) = feeds.iter().find(|feed| feed.index == index) {
                sequence.memory.cache.reserve(sequence.memory.room);
                pieces.push(Piece {
                    tokens: &feed.tokens,
                    wanted: feed.wanted,
                    rope_length: sequence.rope_length(),
                    cache: &mut sequence.memory.cache,
                });
            }
        }
        let logits = decoder.run_pieces(pieces)?;
        let mut rest = &logits[..];
        for feed in feeds {
            let own;
            (own, rest) = rest.split_at(feed.wanted * decoder.config().vocab_size);
            self.scheduler.running[feed.index].absorb(&feed.tokens, own);
        }
        Ok(())
    }
}

fn check_draft(model: &Pretrained, draft: &Pretrained) -> Result<()> {
    ensure!(
        model.tokenizer.shares_ids_with(&draft.tokenizer),
        "the draft model has other tokens than the model; use a smaller one of the same family"
    );
    Ok(())
}

impl std::fmt::Debug for Engine<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Engine")
            .field("config", &self.scheduler.config)
            .field("running", &self.scheduler.running.len())
            .field("waiting", &self.scheduler.waiting.len())
            .finish_non_exhaustive()
    }
}
