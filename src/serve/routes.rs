//! The paths, and a request's way from its body to its reply.

use std::convert::Infallible;
use std::sync::{Arc, mpsc};

use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::timeout;

use super::config::{MOST_BODY_BYTES, PATIENCE};
use super::error::{ApiError, ApiResult};
use super::guard::Guard;
use super::model::ServedModel;
use super::reply::{Endpoint, Prepared, Reply};
use super::worker::{Delivery, Job};
use super::{chat, completions};
use crate::error::{excerpt, invalid, size};
use crate::json::Fields;

pub(super) struct Service {
    pub(super) guard: Guard,
    pub(super) models: Vec<Arc<ServedModel>>,
    pub(super) jobs: mpsc::Sender<Job>,
    /// One permit for each answer that may run or wait, of `max_queue` in all.
    pub(super) queue: Arc<Semaphore>,
    pub(super) max_queue: usize,
    pub(super) started: i64,
}

type Shared = State<Arc<Service>>;

pub(super) fn router(service: Service) -> Router {
    let service = Arc::new(service);
    let chat = |service: Shared, request| answer(service, request, Endpoint::Chat);
    let text = |service: Shared, request| answer(service, request, Endpoint::Text);
    Router::new()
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
        .with_state(service)
}

async fn admit(service: Shared, request: Request, next: Next) -> ApiResult<Response> {
    service.guard.check_origin(request.headers())?;
    if request.uri().path() != "/health" {
        service.guard.check_key(request.headers())?;
    }
    Ok(next.run(request).await)
}

async fn list_models(service: Shared) -> Json<Value> {
    let models = service.models.iter().map(|model| service.describe(model));
    Json(json!({"object": "list", "data": Vec::from_iter(models)}))
}

async fn show_model(service: Shared, request: Request) -> ApiResult<Json<Value>> {
    let name = request
        .uri()
        .path()
        .strip_prefix("/v1/models/")
        .unwrap_or_default();
    let name = percent_encoding::percent_decode_str(name).decode_utf8_lossy();
    Ok(Json(service.describe(service.model(&name)?)))
}

async fn answer(
    State(service): Shared,
    request: Request,
    endpoint: Endpoint,
) -> ApiResult<Response> {
    let body = read_body(request).await?;
    let permit = service.take_permits(1)?;
    let (updates, deliveries) = unbounded_channel();
    let (accepted, acceptance) = oneshot::channel();
    // Parsing, tokenizing and compiling a schema can take a while, and must not stop other replies.
    let prepare = move || {
        let Prepared { requests, reply } = service.prepare(&body, endpoint)?;
        let job = Job {
            permits: service.widen(permit, requests.len())?,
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
    if answering.reply.is_stream {
        return Ok(answering.into_events());
    }
    while !answering.reply.is_finished() {
        answering.receive().await?;
    }
    Ok(Json(answering.reply.whole()?).into_response())
}

async fn read_body(request: Request) -> ApiResult<Vec<u8>> {
    let declared = request.body().size_hint().lower() as usize;
    let mut chunks = request.into_body().into_data_stream();
    let mut body = Vec::new();
    let read = async {
        while declared.max(body.len()) <= MOST_BODY_BYTES
            && let Some(chunk) = chunks.next().await
        {
            body.extend(chunk.map_err(|error| invalid!("the body cannot be read: {error}"))?);
        }
        ApiResult::Ok(())
    };
    timeout(PATIENCE, read).await.map_err(|_| {
        let message = format!("the body did not arrive within {} s", PATIENCE.as_secs());
        ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", message)
    })??;
    if declared.max(body.len()) <= MOST_BODY_BYTES {
        return Ok(body);
    }
    // Most clients read the refusal only after they have sent everything.
    let discard = async move { while let Some(Ok(_)) = chunks.next().await {} };
    tokio::spawn(timeout(PATIENCE, discard));
    let message = format!(
        "the body is over the limit of {}",
        size(MOST_BODY_BYTES as u64)
    );
    Err(ApiError::new(
        StatusCode::PAYLOAD_TOO_LARGE,
        "body_too_large",
        message,
    ))
}

impl Service {
    fn prepare(&self, body: &[u8], endpoint: Endpoint) -> ApiResult<Prepared> {
        let value = serde_json::from_slice(body);
        let fields =
            Fields::from_json(value.map_err(|error| invalid!("the body is not JSON: {error}"))?)?;
        let model = match fields.text("model")? {
            None | Some("") => &self.models[0],
            Some(name) => self.model(name)?,
        };
        match endpoint {
            Endpoint::Chat => chat::prepare(&fields, model),
            Endpoint::Text => completions::prepare(&fields, model),
        }
    }

    /// A name is only ever compared with those on offer.
    fn model(&self, name: &str) -> ApiResult<&Arc<ServedModel>> {
        let found = self.models.iter().find(|model| model.name == name);
        found.ok_or_else(|| {
            let names = Vec::from_iter(self.models.iter().map(|model| &model.name));
            let message = format!(
                "there is no model {:?}; this server has {names:?}",
                excerpt(name)
            );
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
            let message = format!(
                "the queue of {} answers is full; try again soon",
                self.max_queue
            );
            ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
        })
    }

    /// Makes one permit into `count`.
    fn widen(
        &self,
        mut permit: OwnedSemaphorePermit,
        count: usize,
    ) -> ApiResult<OwnedSemaphorePermit> {
        if count > self.max_queue {
            let most = self.max_queue;
            return Err(invalid!(
                "{count} answers are asked for, and the whole queue holds {most}"
            )
            .into());
        }
        permit.merge(self.take_permits(count - 1)?);
        Ok(permit)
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
        let received = self.receive().await;
        let chunks = match received.and_then(|index| self.reply.take_chunks(index)) {
            Ok(chunks) => chunks,
            Err(error) => return (vec![error.body().to_string()], None),
        };
        let mut lines = Vec::from_iter(chunks.iter().map(Value::to_string));
        if self.reply.is_finished() {
            lines.push("[DONE]".to_owned());
            return (lines, None);
        }
        (lines, Some(self))
    }

    fn into_events(self) -> Response {
        let next = |answering: Option<Self>| async { Some(answering?.next_lines().await) };
        let lines = stream::unfold(Some(self), next).flat_map(stream::iter);
        let events = lines.map(|line| Ok::<_, Infallible>(Event::default().data(line)));
        Sse::new(events)
            .keep_alive(KeepAlive::default())
            .into_response()
    }
}
