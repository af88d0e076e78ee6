//! Trying a request again.

use std::time::{Duration, Instant};

use ureq::Body;
use ureq::http::Response;

use crate::error::{Error, Result};
use crate::watcher::Watcher;

/// Failures in a row, with no progress between them, that end a download.
pub(super) const ATTEMPTS: u32 = 5;
/// The hub's rate limits count over five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(310);

pub(super) enum Failure {
    /// Worth another try, after the wait that the server asked for, if it did.
    Transient(String, Option<Duration>),
    /// The connection broke after the download got further than before, which resets the count.
    AfterProgress(String),
    Final(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

pub(super) fn transient(cause: impl ToString) -> Failure {
    Failure::Transient(cause.to_string(), None)
}

pub(super) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The wait in `Retry-After: 20`, or in the hub's `RateLimit: "resolvers";r=0;t=20`.
pub(super) fn asked_wait(response: &Response<Body>) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until_reset = || {
        let parts = header(response, "ratelimit")?
            .split([';', ','])
            .map(str::trim);
        let mut exhausted = parts.skip_while(|&part| part != "r=0");
        let left = exhausted.find_map(|part| part.strip_prefix("t="))?;
        // The count is rounded down.
        Some(seconds(left)?.saturating_add(Duration::from_secs(1)))
    };
    until_reset().or_else(|| seconds(header(response, "retry-after")?))
}

/// `what` names the file and where it comes from.
pub(super) fn retrying<T>(
    what: &str,
    attempts: u32,
    watcher: &dyn Watcher,
    mut attempt: impl FnMut() -> Result<T, Failure>,
) -> Result<T> {
    let mut failures = 0;
    loop {
        let (cause, asked) = match attempt() {
            Ok(value) => return Ok(value),
            Err(Failure::Final(error)) => return Err(error),
            Err(Failure::Transient(cause, asked)) => {
                failures += 1;
                (cause, asked)
            }
            Err(Failure::AfterProgress(cause)) => {
                failures = 0;
                (cause, None)
            }
        };
        if failures == attempts {
            return Err(Error::Hub(format!("cannot get {what}: {cause}")));
        }
        let usual = Duration::from_millis(125 << failures);
        let wait = asked.unwrap_or(usual).min(LONGEST_WAIT);
        let seconds = wait.as_secs_f64();
        watcher.note(&format!(
            "{what}: {cause}; waiting {seconds:.1} s to try again"
        ));
        let since = Instant::now();
        while since.elapsed() < wait {
            watcher.check()?;
            std::thread::sleep(Duration::from_millis(25));
        }
    }
}
