//! Errors in OpenAI's shape.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use derive_new::new;
use serde_json::{Value, json};

use crate::error::{Diagnostic, Error, Setting};

pub(super) type ApiResult<T> = Result<T, ApiError>;

#[derive(Clone, Debug, new)]
#[new(visibility = "pub(super)")]
pub(super) struct ApiError {
    status: StatusCode,
    code: &'static str,
    #[new(into)]
    message: Diagnostic,
}

impl ApiError {
    pub(super) fn internal(message: impl ToString) -> Self {
        let status = StatusCode::INTERNAL_SERVER_ERROR;
        Self::new(status, "internal_error", message.to_string())
    }

    pub(super) fn stopping() -> Self {
        let status = StatusCode::SERVICE_UNAVAILABLE;
        Self::new(status, "shutting_down", "the server is shutting down")
    }

    pub(super) fn too_long(message: String) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "context_length_exceeded", message)
    }

    /// The same error, with each setting under the name that `spell` gives it.
    pub(super) fn spelled(mut self, spell: fn(Setting) -> String) -> Self {
        self.message = self.message.spelled(spell).into();
        self
    }

    pub(super) fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": *self.message, "type": kind, "param": null, "code": self.code}})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(message) => Self::new(StatusCode::BAD_REQUEST, "invalid_value", message),
            other => Self::internal(other),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let headers = response.headers_mut();
        if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        if self.status == StatusCode::TOO_MANY_REQUESTS {
            headers.insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
        }
        response
    }
}
