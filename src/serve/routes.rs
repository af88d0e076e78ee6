//! The paths, and a request's way from its body to its reply.

use std::convert::Infallible;
use std::sync::{Arc, mpsc};

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::body::Body;
use super::config::ServerConfig;
use super::error::{ApiError, ApiResult};
use super::guard::Guard;
use super::model::ServedModel;
use super::reply::{Endpoint, Prepared, Reply};
use super::worker::{Delivery, Job};
use super::{chat, completions};
use crate::error::{excerpt, invalid};

pub(super) struct Service {
    pub(super) config: ServerConfig,
    pub(super) guard: Guard,
    pub(super) models: Vec<Arc<ServedModel>>,
    pub(super) jobs: mpsc::Sender<Job>,
    /// One permit for each answer that may run or wait, of `max_queue` in all.
    pub(super) queue: Arc<Semaphore>,
    /// One permit for each large body that may be in memory.
    pub(super) large_bodies: Arc<Semaphore>,
    pub(super) started: i64,
}

type Shared = State<Arc<Service>>;

pub(super) fn router(service: Service) -> Router {
    let service = Arc::new(service);
    let chat = |service: Shared, request| complete(service, request, Endpoint::Chat);
    let text = |service: Shared, request| complete(service, request, Endpoint::Text);
    let cors = service.guard.cors();
    let router = Router::new()
        .route("/health", get(async || Json(json!({"status": "ok"}))))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(show_model))
        .route("/v1/chat/completions", post(chat))
        .route("/v1/completions", post(text))
        .fallback(async || {
            let paths =
                "the paths are /v1/chat/completions, /v1/completions, /v1/models and /health";
            ApiError::new(StatusCode::NOT_FOUND, "unknown_url", paths)
        })
        .method_not_allowed_fallback(async || {
            let methods = "completions take POST, and the other paths GET";
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", methods)
        })
        .layer(middleware::from_fn_with_state(service.clone(), admit))
        .with_state(service);
    match cors {
        // A browser asks first, with no key, whether a page may send its request.
        Some(cors) => router.layer(cors),
        None => router,
    }
}

async fn admit(service: Shared, request: Request, next: Next) -> ApiResult<Response> {
    let admitted = service.guard.admit(&request);
    admitted.map_err(|error| error.spelled(service.config.spell_setting))?;
    Ok(next.run(request).await)
}

async fn list_models(service: Shared) -> Json<Value> {
    let models = service.models.iter().map(|model| service.describe(model));
    Json(json!({"object": "list", "data": Vec::from_iter(models)}))
}

async fn show_model(service: Shared, request: Request) -> ApiResult<Json<Value>> {
    let path = request.uri().path();
    let name = path.strip_prefix("/v1/models/").unwrap_or_default();
    let name = percent_encoding::percent_decode_str(name).decode_utf8_lossy();
    Ok(Json(service.describe(service.model(&name)?)))
}

async fn complete(service: Shared, request: Request, endpoint: Endpoint) -> ApiResult<Response> {
    let response = answer(service.0.clone(), request, endpoint).await;
    response.map_err(|error| error.spelled(service.config.spell_setting))
}

async fn answer(
    service: Arc<Service>,
    request: Request,
    endpoint: Endpoint,
) -> ApiResult<Response> {
    let body = Body::read(request, &service.large_bodies).await?;
    // The first permit is taken before the work of parsing, and the others once their number is known.
    let mut permits = service.take_permits(1)?;
    let (updates, deliveries) = unbounded_channel();
    let (accepted, acceptance) = oneshot::channel();
    // Parsing, tokenizing and compiling a schema can take a while, and must not stop other replies.
    let prepare = move || {
        let Prepared { requests, reply } = service.prepare(&body, endpoint)?;
        permits.merge(service.take_permits(requests.len() - 1)?);
        let job = Job {
            permits,
            requests,
            accepted,
            updates,
        };
        service.jobs.send(job).map_err(|_| ApiError::stopping())?;
        ApiResult::Ok(reply)
    };
    let prepared = tokio::task::spawn_blocking(prepare).await;
    let reply = prepared.map_err(ApiError::internal)??;
    acceptance.await.map_err(|_| ApiError::stopping())??;

    let mut answering = Answering { reply, deliveries };
    if answering.reply.options.stream {
        return Ok(answering.into_events());
    }
    while !answering.reply.is_finished() {
        answering.receive().await?;
    }
    // A long list of log-probabilities takes a while to write.
    let whole = tokio::task::spawn_blocking(|| answering.reply.whole()).await;
    let text = whole.map_err(ApiError::internal)?;
    Ok(([(header::CONTENT_TYPE, "application/json")], text).into_response())
}

impl Service {
    fn prepare(&self, body: &Body, endpoint: Endpoint) -> ApiResult<Prepared> {
        let fields = body.parse()?;
        let model = match fields.text("model")? {
            None | Some("") => &self.models[0],
            Some(name) => self.model(name)?,
        };
        let prepared = match endpoint {
            Endpoint::Chat => chat::prepare(&fields, model)?,
            Endpoint::Text => completions::prepare(&fields, model)?,
        };
        let (count, most) = (prepared.requests.len(), self.config.max_queue);
        if count > most {
            let error = invalid!("{count} answers are asked for, and the whole queue holds {most}");
            return Err(error.into());
        }
        Ok(prepared)
    }

    /// A name is only ever compared with those on offer.
    fn model(&self, name: &str) -> ApiResult<&Arc<ServedModel>> {
        let found = self.models.iter().find(|model| model.name == name);
        found.ok_or_else(|| {
            let names = Vec::from_iter(self.models.iter().map(|model| &model.name));
            let name = excerpt(name);
            let message = format!("there is no model {name:?}; this server has {names:?}");
            ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message)
        })
    }

    fn describe(&self, model: &ServedModel) -> Value {
        json!({
            "id": model.name,
            "object": "model",
            "created": self.started,
            "owned_by": "rotary",
            "max_model_len": model.max_length,
        })
    }

    fn take_permits(&self, count: usize) -> ApiResult<OwnedSemaphorePermit> {
        let permits = self.queue.clone().try_acquire_many_owned(count as u32);
        permits.map_err(|_| {
            let most = self.config.max_queue;
            let message = format!("the queue of {most} answers is full; try again soon");
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })
    }
}

/// A reply that the engine is working on. Dropping it cancels the work.
struct Answering {
    reply: Reply,
    deliveries: UnboundedReceiver<Delivery>,
}

impl Answering {
    /// Absorbs the next update, and returns the index of its choice.
    async fn receive(&mut self) -> ApiResult<usize> {
        let delivery = self.deliveries.recv().await;
        let (index, update) = delivery.ok_or_else(ApiError::stopping)??;
        self.reply.absorb(index, update)?;
        Ok(index)
    }

    /// The next lines of the stream, and itself if there will be more.
    async fn next_lines(mut self) -> (Vec<String>, Option<Self>) {
        let mut lines = match self.receive().await {
            Ok(index) => self.reply.take_chunks(index),
            Err(error) => return (vec![error.body().to_string()], None),
        };
        if self.reply.is_finished() {
            lines.push("[DONE]".to_owned());
            return (lines, None);
        }
        (lines, Some(self))
    }

    fn into_events(self) -> Response {
        let opening = stream::iter(self.reply.opening_chunks());
        let next = |answering: Option<Self>| async { Some(answering?.next_lines().await) };
        let lines = opening.chain(stream::unfold(Some(self), next).flat_map(stream::iter));
        let events = lines.map(|line| Ok::<_, Infallible>(Event::default().data(line)));
        let events = Sse::new(events).keep_alive(KeepAlive::default());
        events.into_response()
    }
}
