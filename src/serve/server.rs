//! Starting and stopping a server.

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};

use itertools::Itertools;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Semaphore, oneshot};

use super::config::{MOST_LARGE_BODIES, ServerConfig};
use super::guard::Guard;
use super::listen::listen;
use super::model::ServedModel;
use super::routes::{Service, router};
use super::worker::Worker;
use crate::device::free_memory;
use crate::error::{Error, Result, Setting, diagnostic, ensure, invalid, size};
use crate::generate::{Engine, ModelId};
use crate::pretrained::Pretrained;
use crate::watcher::Watcher;

/// The threads that parse, tokenize and compile schemas.
const PREPARING_THREADS: usize = 4;
/// Templates and deeply nested JSON take more stack than a thread has by default.
const STACK_BYTES: usize = 8 << 20;

/// Serves models to OpenAI's clients. `docs/serving.md` in the repository has the fields and limits.
///
/// ```no_run
/// use rotary_lm::{Backend, LoadOptions, Pretrained, Server, ServerConfig};
///
/// let mut server = Server::bind(ServerConfig::default())?;
/// let options = LoadOptions::new("HuggingFaceTB/SmolLM2-135M-Instruct");
/// server.add_model("smol", Pretrained::load(&options, &Backend::Auto.open()?.device, &())?)?;
/// server.run(&())?;
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(derive_more::Debug)]
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    #[debug(skip)]
    guard: Guard,
    config: ServerConfig,
    models: Vec<(String, Pretrained)>,
    draft: Option<Pretrained>,
}

impl Server {
    /// Takes the port. Clients that connect now wait for [`Server::run`]. An address that other
    /// machines can reach needs `api_key` or `no_api_key`.
    pub fn bind(config: ServerConfig) -> Result<Self> {
        config.engine.check()?;
        ensure!(
            (1..=1 << 20).contains(&config.max_queue),
            "{} must be from 1 to 1048576"; Setting::MaxQueue
        );
        let ServerConfig { host, port, .. } = &config;
        let refused = |error| invalid!("cannot listen on {host:?}, port {port}: {error}");
        let listener = TcpListener::bind((host.as_str(), *port)).map_err(refused)?;
        listener.set_nonblocking(true).map_err(refused)?;
        let address = listener.local_addr().map_err(refused)?;
        Ok(Self {
            listener,
            address,
            guard: Guard::new(&config, address.ip())?,
            config,
            models: Vec::new(),
            draft: None,
        })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Offers a model under `name`. The first also answers requests that name none.
    /// [`Pretrained::load_with_adapters`] gives models that share their weights.
    pub fn add_model(&mut self, name: &str, model: Pretrained) -> Result<()> {
        ensure!(!name.is_empty(), "a model's name cannot be empty");
        ensure!(
            self.models.iter().all(|(other, _)| other != name),
            "two models are named {name:?}"
        );
        self.models.push((name.to_owned(), model));
        Ok(())
    }

    /// Sets a [draft model](Engine::with_draft) for all the models.
    pub fn set_draft(&mut self, draft: Pretrained) {
        self.draft = Some(draft);
    }

    /// Runs the models on this thread until `watcher` interrupts. The answers that are under way
    /// then get five seconds to end. It stops with an error if a model's file is written to.
    pub fn run(mut self, watcher: &dyn Watcher) -> Result<()> {
        let (engine, models) = self.start_engine(watcher)?;
        let (runtime, listener) = runtime(self.listener)
            .map_err(|error| Error::Device(diagnostic!("the server cannot start: {error}")))?;
        announce(&models, self.address, watcher);
        let (job_sender, jobs) = mpsc::channel();
        let routes = router(Service {
            guard: self.guard,
            models,
            jobs: job_sender,
            queue: Arc::new(Semaphore::new(self.config.max_queue)),
            config: self.config,
            large_bodies: Arc::new(Semaphore::new(MOST_LARGE_BODIES)),
            started: jiff::Timestamp::now().as_second(),
        });

        std::thread::scope(|scope| {
            let (accepting, stop_accepting) = oneshot::channel();
            let (_working, stop_working) = oneshot::channel();
            scope.spawn(move || {
                runtime.block_on(listen(listener, routes, stop_accepting, stop_working));
                runtime.shutdown_background();
            });
            let mut worker = Worker::new(engine, watcher);
            let result = worker.serve(jobs);
            drop(accepting);
            worker.finish();
            result
        })
    }

    /// An engine with all the models, and those models as requests see them.
    fn start_engine(&mut self, watcher: &dyn Watcher) -> Result<(Engine, Vec<Arc<ServedModel>>)> {
        ensure!(!self.models.is_empty(), "the server has no model");
        let (_, first) = &self.models[0];
        if self.config.engine.cache_bytes.is_none() {
            let free = free_memory(&first.decoder.device());
            self.config.engine.cache_bytes = free.map(|free| free / 2);
        }
        let mut engine = Engine::new(first, self.config.engine.clone())?;
        if let Some(draft) = &self.draft {
            engine = engine.with_draft(draft)?;
        }
        let mut models = Vec::new();
        for (name, model) in self.models.iter().cloned() {
            let id = if models.is_empty() {
                ModelId::default()
            } else {
                engine.add_model(&model)?
            };
            let max_length = self.max_length(&name, &model, watcher);
            let longest_token = model.tokenizer.longest_token();
            let served = ServedModel::new(name, id, model, max_length, longest_token);
            models.push(Arc::new(served));
        }
        Ok((engine, models))
    }

    /// The longest request, which must fit in the caches' memory when it is alone.
    fn max_length(&self, name: &str, model: &Pretrained, watcher: &dyn Watcher) -> usize {
        let config = &self.config;
        let wanted = config.max_request_tokens.unwrap_or(model.usual_length());
        let mut cache_size = model.decoder.cache_size();
        if let Some(draft) = &self.draft {
            cache_size = cache_size + draft.decoder.cache_size();
        }
        let bytes = config.engine.cache_bytes.unwrap_or(u64::MAX);
        let fitting = wanted.min(cache_size.tokens_in(bytes));
        if fitting < wanted {
            watcher.note(&format!(
                "{name} takes requests of up to {fitting} tokens, which is what {} of KV cache holds",
                size(bytes)
            ));
        }
        fitting
    }
}

fn announce(models: &[Arc<ServedModel>], address: SocketAddr, watcher: &dyn Watcher) {
    for model in models {
        if let Some(format) = &model.pretrained.record_format().prompt
            && model.pretrained.tokenizer.is_for_chat()
        {
            watcher.note(&format!(
                "{} was trained on prompts of the form {format}. Chats are put in that form; \
                 /v1/completions uses neither it nor the chat template",
                model.name
            ));
        }
    }
    let names = models.iter().map(|model| &model.name).join(", ");
    watcher.note(&format!("serving {names} at http://{address}/v1"));
}

/// What runs HTTP, on one thread.
fn runtime(listener: TcpListener) -> std::io::Result<(Runtime, tokio::net::TcpListener)> {
    let runtime = Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(PREPARING_THREADS)
        .thread_stack_size(STACK_BYTES)
        .build()?;
    let listener = {
        let _inside = runtime.enter();
        tokio::net::TcpListener::from_std(listener)?
    };
    Ok((runtime, listener))
}
