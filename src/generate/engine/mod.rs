//! Continuous batching. This file is the engine's interface, and `step` is its loop. `scheduler` decides
//! which requests run, `prefix_cache` what need not be computed again, `speculation` which draft tokens
//! to try, and `batching` which tokens share a forward pass.

mod batching;
mod complete;
mod config;
mod model;
mod prefix_cache;
mod scheduler;
mod sequence;
mod speculation;
mod step;

use std::sync::Arc;

pub use config::EngineConfig;
use model::Model;
use scheduler::Scheduler;
use sequence::Sequence;

use super::completion::FinishReason;
use super::request::{ModelId, Request, RequestId, Update};
use super::throughput::Throughput;
use crate::error::{Result, ensure, invalid};
use crate::pretrained::Pretrained;

/// Answers many requests at once, each with its own length, sampler and limits. Requests join
/// and leave between steps (continuous batching).
///
/// An engine owns its models, so a struct of yours can hold it. It shares the weights of the
/// [`Pretrained`] that it is given, which you may then drop. Models can be added and removed while it runs.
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
pub struct Engine {
    /// Those that take new requests, the oldest first. There is always one.
    models: Vec<Arc<Model>>,
    draft: Option<Model>,
    scheduler: Scheduler,
    throughput: Throughput,
    models_added: usize,
    requests_added: u64,
    has_warned: bool,
}

impl Engine {
    /// An engine with one model, whose id is `ModelId::default()`, and no requests.
    pub fn new(model: &Pretrained, config: EngineConfig) -> Result<Self> {
        config.check()?;
        model.generation.check_supported(false)?;
        Ok(Self {
            models: vec![Arc::new(Model::new(ModelId::default(), model))],
            draft: None,
            scheduler: Scheduler::new(config),
            throughput: Throughput::default(),
            models_added: 1,
            requests_added: 0,
            has_warned: false,
        })
    }

    /// Sets a draft model for speculative decoding: a smaller model with the same tokens. Without one,
    /// draft tokens come from prompt lookup alone.
    pub fn with_draft(mut self, draft: &Pretrained) -> Result<Self> {
        ensure!(
            self.is_idle(),
            "a draft model must be set before any request"
        );
        for model in &self.models {
            check_draft(&model.pretrained, draft)?;
        }
        self.scheduler.draft_cache_size = draft.decoder.cache_size();
        self.draft = Some(Model::new(ModelId::default(), draft));
        Ok(self)
    }

    /// Adds a model that requests can [choose](Request::with_model), such as the first one under an
    /// adapter. All models share the engine's limits, and each has forward passes of its own.
    pub fn add_model(&mut self, model: &Pretrained) -> Result<ModelId> {
        if let Some(draft) = &self.draft {
            check_draft(model, &draft.pretrained)?;
        }
        let id = ModelId(self.models_added);
        self.models.push(Arc::new(Model::new(id, model)));
        self.models_added += 1;
        Ok(id)
    }

    /// Stops offering a model. The requests that it already has run to their ends, and then its memory is
    /// freed. Its id is never used again. The only model cannot be removed, so add its successor first.
    pub fn remove_model(&mut self, id: ModelId) -> Result<()> {
        self.find(id)?;
        ensure!(
            self.models.len() > 1,
            "an engine needs a model; add another before you remove this one"
        );
        self.models.retain(|model| model.id != id);
        self.scheduler.prefixes.remove_model(id);
        Ok(())
    }

    /// The oldest model. It answers the requests that choose none.
    pub fn model(&self) -> &Pretrained {
        &self.models[0].pretrained
    }

    /// The model with this id, unless it has been removed.
    pub fn get_model(&self, id: ModelId) -> Option<&Pretrained> {
        self.find(id).ok().map(|model| &*model.pretrained)
    }

    fn find(&self, id: ModelId) -> Result<&Arc<Model>> {
        let found = self.models.iter().find(|model| model.id == id);
        found.ok_or_else(|| invalid!("the model has been removed, or is another engine's model"))
    }

    /// Queues a request. It is refused if its settings are out of range or its prompt cannot fit.
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        let model = self.find(request.model.unwrap_or(self.models[0].id))?;
        request.config.check()?;
        let is_sampling = request.config.temperature > 0.0;
        model.pretrained.generation.check_supported(is_sampling)?;
        ensure!(!request.prompt.is_empty(), "the prompt is empty");
        model.pretrained.check_tokens(&request.prompt)?;
        let id = RequestId(self.requests_added);
        let sequence = Sequence::new(id, model.clone(), request)?;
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
        self.retire(sequence);
        update
    }

    /// Fails if a file that one of the models reads in place has been written to. Every request to
    /// that model fails from then on, so a server should stop.
    pub fn check_files(&self) -> Result<()> {
        let mut models = self.models.iter().map(Arc::as_ref).chain(&self.draft);
        models.try_for_each(|model| model.decoder().check_files())
    }

    /// Whether every request has had its last update.
    pub fn is_idle(&self) -> bool {
        self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty()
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
}

fn check_draft(model: &Pretrained, draft: &Pretrained) -> Result<()> {
    ensure!(
        model.tokenizer.shares_ids_with(&draft.tokenizer),
        "the draft model has other tokens than the model; use a smaller one of the same family"
    );
    Ok(())
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Engine")
            .field("config", &self.scheduler.config)
            .field("running", &self.scheduler.running.len())
            .field("waiting", &self.scheduler.waiting.len())
            .finish_non_exhaustive()
    }
}
