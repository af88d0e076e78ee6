//! Who is answered: not other sites' pages, and not clients that lack the key.

use axum::http::{HeaderMap, StatusCode, header};
use subtle::ConstantTimeEq;
use url::{Host, Url};

use super::error::{ApiError, ApiResult};

pub(super) struct Guard {
    pub(super) api_key: Option<String>,
    /// Whether the server listens on this machine alone.
    pub(super) is_local: bool,
    /// The name that it was told to listen on.
    pub(super) host: String,
}

impl Guard {
    /// A browser lets any page send requests to this machine, and says which page did.
    pub(super) fn check_origin(&self, headers: &HeaderMap) -> ApiResult<()> {
        let refuse = |message| Err(ApiError::new(StatusCode::FORBIDDEN, "forbidden", message));
        let host = text(headers, header::HOST.as_str());
        // A page can have its own site's name lead here, and is then of the same origin.
        let is_own_host = host.is_none_or(|host| self.is_own(host));
        if !is_own_host && self.is_local && self.api_key.is_none() {
            return refuse(
                "this server answers to localhost and to addresses; behind a proxy that passes another name on, \
                 give it an API key",
            );
        }
        let is_own_origin = |origin: &str| {
            is_own_host && host.is_some_and(|host| origin.strip_prefix("http://") == Some(host))
        };
        let is_foreign = text(headers, "origin").is_some_and(|origin| !is_own_origin(origin))
            || matches!(
                text(headers, "sec-fetch-site"),
                Some("cross-site" | "same-site")
            );
        if is_foreign {
            return refuse("this server does not answer pages from other origins");
        }
        Ok(())
    }

    fn is_own(&self, host: &str) -> bool {
        let Ok(address) = Url::parse(&format!("http://{host}")) else {
            return false;
        };
        match address.host() {
            Some(Host::Domain(name)) => {
                name == "localhost" || name.eq_ignore_ascii_case(&self.host)
            }
            other => other.is_some(),
        }
    }

    pub(super) fn check_key(&self, headers: &HeaderMap) -> ApiResult<()> {
        let Some(key) = &self.api_key else {
            return Ok(());
        };
        let given = text(headers, header::AUTHORIZATION.as_str()).unwrap_or_default();
        let (scheme, given) = given.split_once(' ').unwrap_or_default();
        let is_right = bool::from(given.trim().as_bytes().ct_eq(key.as_bytes()));
        if is_right && scheme.eq_ignore_ascii_case("bearer") {
            return Ok(());
        }
        Err(ApiError::new(
            StatusCode::UNAUTHORIZED,
            "invalid_api_key",
            "the API key is missing or wrong; send it as \"Authorization: Bearer KEY\"",
        ))
    }
}

/// A header that is there and is not text counts as empty.
fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().unwrap_or_default())
}
