//! Who is answered: not other sites' pages, unless they are allowed, and not clients that lack the
//! key.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::{HeaderMap, Method, StatusCode};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer};
use url::{Host, Url};

use super::config::ServerConfig;
use super::error::{ApiError, ApiResult};
use crate::error::{Result, Setting, diagnostic, ensure, invalid};

pub(super) struct Guard {
    api_key: Option<String>,
    /// Whether the server listens on this machine alone.
    is_local: bool,
    /// The names that lead to the server.
    hosts: Vec<String>,
    /// Spelled as browsers send them.
    origins: Vec<String>,
}

impl Guard {
    /// For a server that listens on `address`.
    pub(super) fn new(config: &ServerConfig, address: IpAddr) -> Result<Self> {
        let is_usable =
            |key: &str| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            config.api_key.as_deref().is_none_or(is_usable),
            "{} must be ASCII with no spaces, and not empty"; Setting::ApiKey
        );
        let is_local = address.to_canonical().is_loopback();
        ensure!(
            is_local || config.api_key.is_some() || config.no_api_key,
            "anyone who can reach {address} could use the model; set {}, or {} if that is wanted";
            Setting::ApiKey, Setting::NoApiKey
        );
        let mut hosts = vec!["localhost".to_owned(), config.host.to_lowercase()];
        for name in &config.allowed_hosts {
            let host = host_of(name).filter(|_| !name.contains(['/', '*']));
            let host = host.ok_or_else(|| {
                invalid!("{} takes names such as host.docker.internal, not {name:?}"; Setting::AllowedHosts)
            })?;
            hosts.push(host.to_string());
        }
        let origins = config.allowed_origins.iter().map(|given| origin(given));
        Ok(Self {
            api_key: config.api_key.clone(),
            is_local,
            hosts,
            origins: origins.collect::<Result<_>>()?,
        })
    }

    /// What tells browsers that the allowed pages may read the replies, if there are any.
    pub(super) fn cors(&self) -> Option<CorsLayer> {
        let origins = self.origins.iter().filter_map(|origin| origin.parse().ok());
        let cors = CorsLayer::new()
            .allow_origin(AllowOrigin::list(origins))
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .allow_private_network(true);
        (!self.origins.is_empty()).then_some(cors)
    }

    pub(super) fn admit(&self, request: &Request) -> ApiResult<()> {
        self.check_origin(request.headers())?;
        match &self.api_key {
            Some(key) if request.uri().path() != "/health" => check_key(key, request.headers()),
            _ => Ok(()),
        }
    }

    /// A browser lets any page send requests to this machine, and says which page did.
    fn check_origin(&self, headers: &HeaderMap) -> ApiResult<()> {
        let refuse = |message| Err(ApiError::new(StatusCode::FORBIDDEN, "forbidden", message));
        let host = text(headers, "host");
        // A page can have its own site's name lead here, and is then of the same origin.
        let is_own_host = host.is_none_or(|host| self.is_own(host));
        if !is_own_host && self.is_local && self.api_key.is_none() {
            return refuse(diagnostic!(
                "this server answers to localhost and to addresses; to reach it by another name, start it with \
                 {} NAME or with an API key"; Setting::AllowedHosts
            ));
        }
        let origin = text(headers, "origin");
        if origin.is_some_and(|origin| self.origins.iter().any(|allowed| allowed == origin)) {
            return Ok(());
        }
        let is_own_origin = |origin: &str| {
            is_own_host && host.is_some_and(|host| origin.strip_prefix("http://") == Some(host))
        };
        let site = text(headers, "sec-fetch-site");
        if !origin.is_none_or(is_own_origin) || matches!(site, Some("cross-site" | "same-site")) {
            return refuse(diagnostic!(
                "this server does not answer pages from other origins, unless it is started with {} ORIGIN";
                Setting::AllowedOrigins
            ));
        }
        Ok(())
    }

    fn is_own(&self, header: &str) -> bool {
        match host_of(header) {
            Some(Host::Domain(name)) => self.hosts.contains(&name),
            other => other.is_some(),
        }
    }
}

fn check_key(key: &str, headers: &HeaderMap) -> ApiResult<()> {
    let given = text(headers, "authorization").unwrap_or_default();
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

/// A name or an address, without its port.
fn host_of(text: &str) -> Option<Host> {
    let url = Url::parse(&format!("http://{text}")).ok()?;
    url.host().map(|host| host.to_owned())
}

/// An origin as a browser sends it: in lower case, and with no path or default port.
fn origin(given: &str) -> Result<String> {
    let url = Url::parse(given).ok();
    let url = url.filter(|url| url.has_host() && url.path().len() <= 1 && !given.contains('*'));
    let url = url.ok_or_else(|| {
        invalid!("{} takes origins such as http://localhost:3000, not {given:?}"; Setting::AllowedOrigins)
    })?;
    Ok(format!("{}://{}", url.scheme(), url.authority()))
}

/// A header that is there and is not text counts as empty.
fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    Some(headers.get(name)?.to_str().unwrap_or_default())
}
