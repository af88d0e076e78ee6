//! The hub's HTTP protocol: metadata, redirects, retries and checked downloads.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::time::Duration;

use sha2::{Digest, Sha256};
use ureq::http::{Method, Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

use super::Kind;
use super::cache::is_hex;
use super::environment::{self, variable};
use super::retry::{ATTEMPTS, Failure, asked_wait, header, retrying, transient};
use crate::error::{At, Error, Result};
use crate::watcher::{Task, Watcher};

const REDIRECTS: usize = 10;
/// The most bytes of a repository's description.
#[cfg(feature = "text")]
const LISTING_LIMIT: u64 = 64 << 20;

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    /// As in the repository's address.
    repo: String,
    kind: Kind,
    token: Option<String>,
    /// Whether the hub has refused the token, which is then sent no more.
    token_refused: Cell<bool>,
}

/// A file as the hub describes it.
pub(super) struct Remote {
    pub(super) commit: String,
    /// The SHA-256 of a large file, or the Git hash of a small one.
    pub(super) etag: String,
    /// A proxy that compresses may leave it out.
    size: Option<u64>,
    name: String,
    url: Url,
}

/// What the hub says of a file.
pub(super) enum Lookup {
    Found(Remote),
    /// The commit with this hash has no such file.
    Absent(String),
    /// A bare 404, which may be a proxy's transient fault.
    Unknown,
}

impl Client {
    pub(super) fn new(request: &super::Request) -> Self {
        // This fails only if the program has installed a provider of its own, which is then used.
        // The `ring` provider builds without CMake. It is deprecated for lacking post-quantum key
        // exchange.
        #[allow(deprecated)]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None)
            .tls_config(tls.build())
            .user_agent(concat!("rotary-lm/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(Duration::from_secs(10)))
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_per_read(Some(Duration::from_secs(60)));
        let endpoint =
            variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        Self {
            agent: config.build().into(),
            endpoint,
            repo: match request.kind {
                Kind::Model => request.repo.to_owned(),
                Kind::Dataset => format!("datasets/{}", request.repo),
            },
            kind: request.kind,
            token: environment::token(),
            token_refused: Cell::new(false),
        }
    }

    fn url<'a>(&self, path: impl IntoIterator<Item = &'a str>) -> Result<Url> {
        let endpoint = &self.endpoint;
        let bad_endpoint = || {
            Error::Hub(format!(
                "HF_ENDPOINT is {endpoint:?}, which is not a web address"
            ))
        };
        let mut url = Url::parse(endpoint).map_err(|_| bad_endpoint())?;
        url.path_segments_mut()
            .map_err(|()| bad_endpoint())?
            .pop_if_empty()
            .extend(path);
        Ok(url)
    }

    /// The hub's JSON on a data set at `revision`.
    #[cfg(feature = "text")]
    pub(super) fn describe_repository(
        &self,
        revision: &str,
        watcher: &dyn Watcher,
    ) -> Result<Vec<u8>> {
        let path = ["api"].into_iter().chain(self.repo.split('/'));
        let url = self.url(path.chain(["revision", revision]))?;
        retrying(&self.describe("the file list"), ATTEMPTS, watcher, || {
            let mut response = self.send(Method::GET, &url, 0, None)?;
            self.check_status(&response, revision)?;
            let body = response.body_mut().with_config().limit(LISTING_LIMIT);
            body.read_to_vec().map_err(transient)
        })
    }

    /// Asks about a file. Unless `patient` is set, it makes one attempt, with a short timeout.
    pub(super) fn look_up(
        &self,
        revision: &str,
        file: &str,
        patient: bool,
        watcher: &dyn Watcher,
    ) -> Result<Lookup> {
        let path = self.repo.split('/').chain(["resolve", revision]);
        let url = self.url(path.chain(file.split('/')))?;
        let attempts = if patient { ATTEMPTS } else { 1 };
        let limit = (!patient).then_some(Duration::from_secs(5));
        retrying(&self.describe(file), attempts, watcher, || {
            let response = self.send(Method::HEAD, &url, 0, limit)?;
            let commit = header(&response, "x-repo-commit").filter(|commit| is_hex(commit, 40));
            let code = header(&response, "x-error-code");
            match (response.status().as_u16(), code, commit) {
                (404, Some("EntryNotFound"), Some(commit)) => {
                    return Ok(Lookup::Absent(commit.into()));
                }
                (404, Some("EntryNotFound") | None, _) => return Ok(Lookup::Unknown),
                _ => {}
            }
            self.check_status(&response, revision)?;
            let either =
                |linked: &str, plain: &str| header(&response, linked).or(header(&response, plain));
            let etag = either("x-linked-etag", "etag")
                .map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
            let etag = etag.filter(|etag| {
                !etag.is_empty() && etag.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-')
            });
            let size = either("x-linked-size", "content-length").and_then(|size| size.parse().ok());
            let (Some(etag), Some(commit)) = (etag, commit) else {
                let endpoint = &self.endpoint;
                let cause = format!("{endpoint} gave no commit or etag for {file}; is it a hub?");
                return Err(Error::Hub(cause).into());
            };
            Ok(Lookup::Found(Remote {
                commit: commit.into(),
                etag: etag.into(),
                size,
                name: file.into(),
                url: url.clone(),
            }))
        })
    }

    /// Completes `partial`, and returns only if it has the size and the checksum that the hub
    /// stated.
    pub(super) fn download(
        &self,
        remote: &Remote,
        partial: &Path,
        watcher: &dyn Watcher,
    ) -> Result<()> {
        let mut file = File::options()
            .create(true)
            .truncate(false)
            .read(true)
            .write(true)
            .open(partial)
            .at(partial)?;
        let mut furthest = file.metadata().at(partial)?.len();
        retrying(&self.describe(&remote.name), ATTEMPTS, watcher, || {
            let received = self.receive(remote, &mut file, partial, watcher);
            let have = file.metadata().at(partial)?.len();
            let progressed = have > furthest;
            furthest = furthest.max(have);
            match received {
                Err(Failure::Transient(cause, None)) if progressed => {
                    return Err(Failure::AfterProgress(cause));
                }
                other => other?,
            }
            let mut hasher = Sha256::new();
            file.rewind()
                .and_then(|()| io::copy(&mut file, &mut hasher))
                .at(partial)?;
            if remote.size.is_some_and(|size| size != have)
                || (is_hex(&remote.etag, 64) && format!("{:x}", hasher.finalize()) != remote.etag)
            {
                file.set_len(0).at(partial)?;
                return Err(transient("what arrived does not match the hub's checksum"));
            }
            Ok(file.sync_all().at(partial)?)
        })
    }

    /// Adds the rest of the file to `file`, over one connection.
    fn receive(
        &self,
        remote: &Remote,
        file: &mut File,
        path: &Path,
        watcher: &dyn Watcher,
    ) -> Result<(), Failure> {
        let mut have = file.seek(io::SeekFrom::End(0)).at(path)?;
        if remote.size.is_some_and(|size| have >= size) {
            return Ok(());
        }
        let mut response = self.send(Method::GET, &remote.url, have, None)?;
        // With no size to go by, a file that is whole already shows as a range past its end.
        if response.status() == 416 {
            file.set_len(0).at(path)?;
            return Err(transient("HTTP 416"));
        }
        self.check_status(&response, &remote.commit)?;
        let range = header(&response, "content-range").unwrap_or_default();
        if !range.starts_with(&format!("bytes {have}-")) {
            file.set_len(0).and_then(|()| file.rewind()).at(path)?;
            have = 0;
        }
        let announced = response.body().content_length().map(|rest| have + rest);
        let size = remote.size.or(announced);
        let mut body = response.body_mut().as_reader();
        let mut block = vec![0; 1 << 18];
        while size.is_none_or(|size| have < size) {
            watcher.check()?;
            let count = body.read(&mut block).map_err(transient)?;
            if count == 0 {
                let Some(size) = size else { break };
                let cause = format!("the connection closed after {have} of {size} bytes");
                return Err(transient(cause));
            }
            file.write_all(&block[..count]).at(path)?;
            have += count as u64;
            watcher.advance(Task::Download, have, size.unwrap_or(have), &remote.name);
        }
        Ok(())
    }

    /// The hub refuses an expired token even for a public repository, so that is asked again without.
    fn send(
        &self,
        method: Method,
        url: &Url,
        from: u64,
        limit: Option<Duration>,
    ) -> Result<Response<Body>, Failure> {
        let token = self.token.as_deref().filter(|_| !self.token_refused.get());
        let response = self.follow(&method, url, token, from, limit)?;
        if token.is_none() || response.status() != 401 {
            return Ok(response);
        }
        self.token_refused.set(true);
        self.follow(&method, url, None, from, limit)
    }

    /// Follows redirects by hand, so that the token goes to the hub and to no other host.
    fn follow(
        &self,
        method: &Method,
        start: &Url,
        token: Option<&str>,
        from: u64,
        limit: Option<Duration>,
    ) -> Result<Response<Body>, Failure> {
        let mut url = start.clone();
        for _ in 0..REDIRECTS {
            let mut request = Request::builder()
                .method(method)
                .uri(url.as_str())
                .header("accept-encoding", "identity");
            if let Some(token) = token.filter(|_| url.origin() == start.origin()) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if from > 0 {
                request = request.header("range", format!("bytes={from}-"));
            }
            let request = request
                .body(())
                .map_err(|error| Error::Hub(format!("bad token or address: {error}")))?;
            let request = self.agent.configure_request(request).timeout_global(limit);
            let request = request.proxy(environment::proxy(&url)?).build();
            let response = self.agent.run(request).map_err(transient)?;
            // The redirect to a large file's storage already says all that a HEAD request is after.
            let described = method == Method::HEAD && header(&response, "x-linked-size").is_some();
            match header(&response, "location")
                .filter(|_| response.status().is_redirection() && !described)
            {
                Some(location) => url = url.join(location).map_err(transient)?,
                None => return Ok(response),
            }
        }
        Err(Error::Hub(format!("{start} redirects without end")).into())
    }

    fn check_status(&self, response: &Response<Body>, revision: &str) -> Result<(), Failure> {
        let repo = &self.repo;
        let status = response.status().as_u16();
        // A model's name may have been meant as a folder's.
        let no_folder = match self.kind {
            Kind::Model => " is not a folder and",
            Kind::Dataset => "",
        };
        let mut cause = match (status, header(response, "x-error-code")) {
            (..=399, _) => return Ok(()),
            (408 | 429 | 500.., _) => {
                let wait = asked_wait(response);
                return Err(Failure::Transient(format!("HTTP {status}"), wait));
            }
            (_, Some("GatedRepo")) => {
                format!(
                    "{repo} is gated: accept its terms at https://huggingface.co/{repo}, then set HF_TOKEN"
                )
            }
            (_, Some("RevisionNotFound")) => {
                format!("{repo} has no revision {revision:?} on the hub")
            }
            (401 | 404, _) => {
                format!(
                    "{repo}{no_folder} was not found on the hub; check the name, or set HF_TOKEN if it is private"
                )
            }
            _ => format!(
                "{repo}{no_folder} was refused by the hub (HTTP {status}); check the name and HF_TOKEN"
            ),
        };
        if self.token_refused.get() {
            cause += "; the token that was sent was refused, and may have expired";
        }
        Err(Error::Hub(cause).into())
    }

    fn describe(&self, file: &str) -> String {
        format!("{file} of {} from {}", self.repo, self.endpoint)
    }
}
