//! The engine's thread: it takes jobs between steps, and sends each update to its client.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use derive_new::new;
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
    /// One place in the queue for each request.
    pub(super) permits: OwnedSemaphorePermit,
    /// Told whether the engine took them all.
    pub(super) accepted: oneshot::Sender<ApiResult<()>>,
    /// It has no limit, so that a slow reader holds up nobody. The answers' own limits bound it.
    pub(super) updates: UnboundedSender<Delivery>,
}

/// Who waits for one request.
struct Client {
    index: usize,
    updates: UnboundedSender<Delivery>,
    _permit: Option<OwnedSemaphorePermit>,
}

#[derive(new)]
pub(super) struct Worker<'a> {
    engine: Engine,
    #[new(default)]
    clients: HashMap<RequestId, Client>,
    watcher: &'a dyn Watcher,
}

impl Worker<'_> {
    /// Works until the watcher interrupts, or a model's file changes.
    pub(super) fn serve(&mut self, jobs: Receiver<Job>) -> crate::Result<()> {
        while !self.watcher.interrupted() {
            self.engine.check_files()?;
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
        Ok(())
    }

    /// Gives the answers that are under way a moment to end.
    pub(super) fn finish(mut self) {
        let deadline = Instant::now() + GRACE;
        while !self.engine.is_idle() && Instant::now() < deadline {
            self.step();
        }
    }

    fn take(&mut self, mut job: Job) {
        for (index, request) in job.requests.into_iter().enumerate() {
            let id = match self.engine.add(request) {
                Ok(id) => id,
                Err(error) => {
                    // The client then leaves, which cancels those that were added.
                    let _ = job.accepted.send(Err(error.into()));
                    return;
                }
            };
            let client = Client {
                index,
                updates: job.updates.clone(),
                _permit: job.permits.split(1),
            };
            self.clients.insert(id, client);
        }
        let _ = job.accepted.send(Ok(()));
    }

    fn step(&mut self) {
        for (id, _) in self
            .clients
            .extract_if(|_, client| client.updates.is_closed())
        {
            self.engine.cancel(id);
        }
        // Burn's backends report a full or lost device by panicking.
        let updates = match catch_unwind(AssertUnwindSafe(|| self.engine.step(self.watcher))) {
            Ok(updates) => updates,
            Err(panic) => return self.restart(panic.downcast_ref::<String>()),
        };
        for update in updates {
            let Some(client) = self.clients.get(&update.id) else {
                continue;
            };
            let index = client.index;
            let updates = client.updates.clone();
            // The permit is free before the client hears, so that its next request finds it.
            if update.outcome.is_some() {
                self.clients.remove(&update.id);
            }
            let _ = updates.send(Ok((index, update)));
        }
    }

    /// After a panic no cache can be trusted, so everything in the engine fails.
    fn restart(&mut self, cause: Option<&String>) {
        let cause = cause.map_or("its cause is not known", String::as_str);
        self.watcher.note(&format!(
            "warning: a step failed, and with it every request: {cause}"
        ));
        let failure = ApiError::internal("a step of the engine failed");
        for (_, client) in self.clients.drain() {
            let _ = client.updates.send(Err(failure.clone()));
        }
        self.engine.clear();
    }
}
