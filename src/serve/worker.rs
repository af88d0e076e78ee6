//! The engine's thread: it takes jobs between steps, and sends each update to its client.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::config::GRACE;
use super::error::{ApiError, ApiResult};
use crate::generate::{Engine, Request, RequestId, Update};
use crate::watcher::Watcher;

/// How often an idle engine looks whether it should stop.
const POLL: Duration = Duration::from_millis(50);

/// An update, with the index of its request in the job.
pub(super) type Delivery = ApiResult<(usize, Update)>;

pub(super) struct Job {
    pub(super) requests: Vec<Request>,
    /// Told whether the engine took them all.
    pub(super) verdict: oneshot::Sender<ApiResult<()>>,
    pub(super) client: Client,
}

pub(super) struct Client {
    /// It has no limit, so that a slow reader holds up nobody. The answers' own limits bound it.
    pub(super) updates: UnboundedSender<Delivery>,
    /// The job's places in the queue, which are free again when it is dropped.
    pub(super) _places: OwnedSemaphorePermit,
}

pub(super) struct Worker<'a> {
    engine: Engine<'a>,
    clients: HashMap<RequestId, (usize, Rc<Client>)>,
    watcher: &'a dyn Watcher,
}

impl<'a> Worker<'a> {
    pub(super) fn new(engine: Engine<'a>, watcher: &'a dyn Watcher) -> Self {
        Self {
            engine,
            clients: HashMap::new(),
            watcher,
        }
    }

    /// Works until the watcher interrupts.
    pub(super) fn serve(&mut self, jobs: Receiver<Job>) {
        while !self.watcher.interrupted() {
            if self.engine.is_idle()
                && let Ok(job) = jobs.recv_timeout(POLL)
            {
                self.take(job);
            }
            for job in jobs.try_iter() {
                self.take(job);
            }
            self.step();
        }
    }

    /// Gives the answers that are under way a moment to end.
    pub(super) fn finish(mut self) {
        let deadline = Instant::now() + GRACE;
        while !self.engine.is_idle() && Instant::now() < deadline {
            self.step();
        }
    }

    fn take(&mut self, job: Job) {
        let client = Rc::new(job.client);
        let mut verdict = Ok(());
        for (index, request) in job.requests.into_iter().enumerate() {
            match self.engine.add(request) {
                Ok(id) => _ = self.clients.insert(id, (index, client.clone())),
                Err(error) => {
                    // The client then leaves, which cancels those that were added.
                    verdict = Err(error.into());
                    break;
                }
            }
        }
        let _ = job.verdict.send(verdict);
    }

    fn step(&mut self) {
        for (id, _) in self
            .clients
            .extract_if(|_, (_, client)| client.updates.is_closed())
        {
            self.engine.cancel(id);
        }
        // Burn's backends report a full or lost device by panicking.
        let Ok(updates) = catch_unwind(AssertUnwindSafe(|| self.engine.step(self.watcher))) else {
            return self.restart();
        };
        for update in updates {
            let id = update.id;
            let Some((index, client)) = self.clients.get(&id) else {
                continue;
            };
            let (index, updates) = (*index, client.updates.clone());
            // The place is free before the client hears, so that its next request finds it.
            if update.outcome.is_some() {
                self.clients.remove(&id);
            }
            let _ = updates.send(Ok((index, update)));
        }
    }

    /// After a panic no cache can be trusted, so everything in the engine fails.
    fn restart(&mut self) {
        let message = "the device failed in a step, perhaps for lack of memory";
        self.watcher.note(&format!("warning: {message}"));
        for (_, (_, client)) in self.clients.drain() {
            let _ = client.updates.send(Err(ApiError::internal(message)));
        }
        self.engine.clear();
    }
}
