//! Reading a request's body in bounded time and memory.

use std::sync::Arc;

use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::config::{LARGE_BODY_BYTES, MOST_BODY_BYTES, MOST_JSON_VALUES, PATIENCE};
use super::error::{ApiError, ApiResult};
use crate::error::{Result, ensure, invalid, size};
use crate::json::{self, Fields};

#[derive(Default)]
pub(super) struct Body {
    bytes: Vec<u8>,
    /// A large body holds one until it is dropped.
    permit: Option<OwnedSemaphorePermit>,
}

impl Body {
    /// The rest of a large body waits for one of the permits of `large_bodies`.
    pub(super) async fn read(request: Request, large_bodies: &Arc<Semaphore>) -> ApiResult<Self> {
        let declared = request.body().size_hint().lower() as usize;
        let mut chunks = request.into_body().into_data_stream();
        let mut body = Self::default();
        let read = async {
            while declared.max(body.bytes.len()) <= MOST_BODY_BYTES
                && let Some(chunk) = chunks.next().await
            {
                let chunk = chunk.map_err(|error| invalid!("the body cannot be read: {error}"))?;
                body.bytes.extend(chunk);
                if body.bytes.len() > LARGE_BODY_BYTES && body.permit.is_none() {
                    body.permit = large_bodies.clone().acquire_owned().await.ok();
                }
            }
            ApiResult::Ok(())
        };
        timeout(PATIENCE, read).await.map_err(|_| {
            let message = format!("the body was not read within {} s", PATIENCE.as_secs());
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "timeout", message)
        })??;
        if declared.max(body.bytes.len()) <= MOST_BODY_BYTES {
            return Ok(body);
        }
        // Most clients read the refusal only after they have sent everything.
        let discard = async move { while let Some(Ok(_)) = chunks.next().await {} };
        tokio::spawn(timeout(PATIENCE, discard));
        let limit = size(MOST_BODY_BYTES as u64);
        let message = format!("the body is over the limit of {limit}");
        let status = StatusCode::PAYLOAD_TOO_LARGE;
        Err(ApiError::new(status, "body_too_large", message))
    }

    pub(super) fn parse(&self) -> Result<Fields> {
        // Two bytes of JSON can become a hundred in memory, so the values are counted first. Those
        // inside strings count too, as a tool call's arguments are JSON in a string.
        let separators = self.bytes.iter().filter(|byte| b",[{".contains(byte));
        ensure!(
            separators.count() <= MOST_JSON_VALUES,
            "the body has more than the limit of {MOST_JSON_VALUES} JSON values, such as token ids"
        );
        let not_json = |error: &dyn std::fmt::Display| invalid!("the body is not JSON: {error}");
        let text = str::from_utf8(&self.bytes).map_err(|error| not_json(&error))?;
        Fields::from_json(json::parse(text).map_err(|error| not_json(&error))?)
    }
}
