//! Starting and stopping a server.

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};

use tokio::runtime::{Builder, Runtime};
use tokio::sync::{Semaphore, oneshot};

use super::config::ServerConfig;
use super::guard::Guard;
use super::listen::{Stop, listen};
use super::model::ServedModel;
use super::routes::{Service, router};
use super::worker::{Job, Worker};
use crate::device::free_memory;
use crate::error::{Error, Result, ensure, invalid, size};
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
#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
    setup: Setup,
}

#[derive(Debug)]
struct Setup {
    config: ServerConfig,
    address: SocketAddr,
    models: Vec<(String, Arc<Pretrained>)>,
    draft: Option<Pretrained>,
}

impl Server {
    /// Takes the port. Clients that connect now wait for [`Server::run`].
    pub fn bind(config: ServerConfig) -> Result<Self> {
        config.engine.check()?;
        ensure!(
            (1..=1 << 20).contains(&config.max_queue),
            "`max_queue` must be from 1 to 1048576"
        );
        let is_usable =
            |key: &str| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            config.api_key.as_deref().is_none_or(is_usable),
            "`api_key` must be ASCII with no spaces, and not empty"
        );
        let ServerConfig { host, port, .. } = &config;
        let refused = |error| invalid!("cannot listen on {host:?}, port {port}: {error}");
        let listener = TcpListener::bind((host.as_str(), *port)).map_err(refused)?;
        listener.set_nonblocking(true).map_err(refused)?;
        let setup = Setup {
            address: listener.local_addr().map_err(refused)?,
            config,
            models: Vec::new(),
            draft: None,
        };
        Ok(Self { listener, setup })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.setup.address
    }

    /// Offers a model under `name`. The first also answers requests that name none.
    /// [`Pretrained::load_with_adapters`] gives models that share their weights.
    pub fn add_model(&mut self, name: &str, model: Pretrained) -> Result<()> {
        ensure!(!name.is_empty(), "a model's name cannot be empty");
        ensure!(
            self.setup.models.iter().all(|(other, _)| other != name),
            "two models are named {name:?}"
        );
        self.setup.models.push((name.to_owned(), Arc::new(model)));
        Ok(())
    }

    /// Sets a [draft model](Engine::with_draft) for all the models.
    pub fn set_draft(&mut self, draft: Pretrained) {
        self.setup.draft = Some(draft);
    }

    /// Runs the models on this thread until `watcher` interrupts. The answers that are under way
    /// then get five seconds to end.
    pub fn run(self, watcher: &dyn Watcher) -> Result<()> {
        let Self {
            listener,
            mut setup,
        } = self;
        let (_, first) = setup
            .models
            .first()
            .ok_or_else(|| invalid!("the server has no model"))?;
        if setup.config.engine.cache_bytes.is_none() {
            let free = free_memory(&first.decoder.device());
            setup.config.engine.cache_bytes = free.map(|free| free / 2);
        }
        let (engine, ids) = setup.engine()?;
        let (job_sender, jobs) = mpsc::channel();
        let routes = router(setup.service(ids, job_sender, watcher));
        let (runtime, listener) = runtime(listener)
            .map_err(|error| Error::Device(format!("the server cannot start: {error}")))?;
        setup.announce(watcher);

        std::thread::scope(|scope| {
            let (accepting, stop_accepting) = oneshot::channel();
            let (_working, stop_working) = oneshot::channel();
            let stop = Stop {
                accepting: stop_accepting,
                engine: stop_working,
            };
            scope.spawn(move || {
                runtime.block_on(listen(listener, routes, stop));
                runtime.shutdown_background();
            });
            let mut worker = Worker::new(engine, watcher);
            worker.serve(jobs);
            drop(accepting);
            worker.finish();
        });
        Ok(())
    }
}

impl Setup {
    /// An engine with all the models, and their ids.
    fn engine(&self) -> Result<(Engine<'_>, Vec<ModelId>)> {
        let mut engine = Engine::new(&self.models[0].1, self.config.engine.clone())?;
        let mut ids = vec![ModelId::default()];
        for (_, model) in &self.models[1..] {
            ids.push(engine.add_model(model)?);
        }
        if let Some(draft) = &self.draft {
            engine = engine.with_draft(draft)?;
        }
        Ok((engine, ids))
    }

    fn service(
        &self,
        ids: Vec<ModelId>,
        jobs: mpsc::Sender<Job>,
        watcher: &dyn Watcher,
    ) -> Service {
        let config = &self.config;
        let mut models = Vec::new();
        for ((name, model), id) in self.models.iter().cloned().zip(ids) {
            let max_length = self.max_length(&name, &model, watcher);
            let served = ServedModel::new(name, id, model, max_length);
            models.push(Arc::new(served));
        }
        Service {
            guard: Guard {
                api_key: config.api_key.clone(),
                is_local: self.address.ip().is_loopback(),
                host: config.host.clone(),
            },
            models,
            jobs,
            queue: Arc::new(Semaphore::new(config.max_queue)),
            max_queue: config.max_queue,
            started: jiff::Timestamp::now().as_second(),
        }
    }

    /// The longest request, which must fit in the caches' memory when it is alone.
    fn max_length(&self, name: &str, model: &Pretrained, watcher: &dyn Watcher) -> usize {
        let wanted = self
            .config
            .max_request_tokens
            .unwrap_or(model.usual_length());
        let models = self.draft.iter().chain([model]);
        let per_token: u64 = models
            .map(|model| model.decoder.cache_bytes_per_token())
            .sum();
        let bytes = self.config.engine.cache_bytes.unwrap_or(u64::MAX);
        let fitting = wanted.min((bytes / per_token) as usize);
        if fitting < wanted {
            watcher.note(&format!(
                "{name} takes requests of up to {fitting} tokens, which is what {} of cache holds",
                size(bytes)
            ));
        }
        fitting
    }

    fn announce(&self, watcher: &dyn Watcher) {
        let address = self.address;
        if !address.ip().is_loopback() && self.config.api_key.is_none() {
            watcher.note(&format!(
                "warning: anyone who can reach {address} can use the model; set a key with --api-key"
            ));
        }
        let names = Vec::from_iter(self.models.iter().map(|(name, _)| name.as_str()));
        watcher.note(&format!(
            "serving {} at http://{address}/v1",
            names.join(", ")
        ));
    }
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
