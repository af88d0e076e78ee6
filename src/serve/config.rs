//! The settings of a server, and its fixed limits. `docs/serving.md` states them all.

use std::time::Duration;

use crate::generate::EngineConfig;

pub(super) const MOST_CONNECTIONS: usize = 512;
pub(super) const MOST_BODY_BYTES: usize = 4 << 20;
/// The prompts of one request, times its `n`.
pub(super) const MOST_CHOICES: usize = 64;
pub(super) const MOST_STOPS: usize = 16;
pub(super) const MOST_STOP_BYTES: usize = 256;
pub(super) const MOST_TOOLS: usize = 128;
pub(super) const MOST_TOP_LOGPROBS: usize = 20;
/// In one reply, counting each token and each of its rivals.
pub(super) const MOST_LOGPROBS: usize = 500_000;
/// How long a client has to send its headers, to send its body, and to take more of its reply.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);
/// How long the answers that are under way may go on, once the server is told to stop.
pub(super) const GRACE: Duration = Duration::from_secs(5);

/// Where a [`Server`](crate::Server) listens, and how much it takes on.
#[derive(Clone)]
#[non_exhaustive]
pub struct ServerConfig {
    /// A name or an address. The default, 127.0.0.1, is this machine alone.
    pub host: String,
    /// 0 takes any free port. The default is 8080.
    pub port: u16,
    /// What clients must send, as `Authorization: Bearer KEY`.
    pub api_key: Option<String>,
    /// The most answers that are running or waiting. The default is 256.
    pub max_queue: usize,
    /// The most tokens in a prompt and its answer together. The default is each model's length, or
    /// twice that under self-extend.
    pub max_request_tokens: Option<usize>,
    /// The engine's settings. Here the default for `cache_bytes` is half of what is free.
    pub engine: EngineConfig,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".to_owned(),
            port: 8080,
            api_key: None,
            max_queue: 256,
            max_request_tokens: None,
            engine: EngineConfig::new(),
        }
    }
}

/// It leaves out the key.
impl std::fmt::Debug for ServerConfig {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("ServerConfig")
            .field("host", &self.host)
            .field("port", &self.port)
            .field("max_queue", &self.max_queue)
            .field("max_request_tokens", &self.max_request_tokens)
            .field("engine", &self.engine)
            .finish_non_exhaustive()
    }
}
