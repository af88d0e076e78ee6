//! The settings of a server, and its fixed limits. `docs/serving.md` states them all.

use std::time::Duration;

use crate::error::Setting;
use crate::generate::EngineConfig;

pub(super) const MOST_CONNECTIONS: usize = 512;
pub(super) const MOST_BODY_BYTES: usize = 4 << 20;
/// Only [`MOST_LARGE_BODIES`] bodies beyond this size are in memory at a time.
pub(super) const LARGE_BODY_BYTES: usize = 64 << 10;
pub(super) const MOST_LARGE_BODIES: usize = 16;
/// In one body, counted by the commas and brackets that start them.
pub(super) const MOST_JSON_VALUES: usize = 300_000;
/// The prompts of one request, times its `n`.
pub(super) const MOST_CHOICES: usize = 64;
pub(super) const MOST_STOPS: usize = 16;
pub(super) const MOST_STOP_BYTES: usize = 256;
pub(super) const MOST_TOOLS: usize = 128;
pub(super) const MOST_TOP_LOGPROBS: usize = 20;
/// In one reply, counting each token and each of its `top_logprobs`.
pub(super) const MOST_LOGPROBS: usize = 500_000;
/// How long a client has to send its headers, to send its body, and to take more of its reply.
pub(super) const PATIENCE: Duration = Duration::from_secs(30);
/// How long the answers that are under way may go on, once the server is told to stop.
pub(super) const GRACE: Duration = Duration::from_secs(5);

/// Where a [`Server`](crate::Server) listens, and how much it takes on.
#[derive(Clone, derive_more::Debug)]
#[non_exhaustive]
pub struct ServerConfig {
    /// A name or an address. The default, 127.0.0.1, is this machine alone.
    pub host: String,
    /// 0 takes any free port. The default is 8080.
    pub port: u16,
    /// What clients must send, as `Authorization: Bearer KEY`.
    #[debug(skip)]
    pub api_key: Option<String>,
    /// Lets a server that other machines can reach run with no key. It is refused otherwise.
    pub no_api_key: bool,
    /// The origins of web pages that may call the server, such as `http://localhost:3000`.
    pub allowed_origins: Vec<String>,
    /// Names by which clients may reach the server besides `localhost` and `host`, such as
    /// `host.docker.internal`.
    pub allowed_hosts: Vec<String>,
    /// The most answers that are running or waiting. The default is 256.
    pub max_queue: usize,
    /// The most tokens in a prompt and its answer together. The default is each model's length, or
    /// twice that under self-extend.
    pub max_request_tokens: Option<usize>,
    /// The engine's settings. Here the default for `cache_bytes` is half of what is free.
    pub engine: EngineConfig,
    /// How an error that is sent to a client names a setting. The default is [`Setting::quoted`].
    pub spell_setting: fn(Setting) -> String,
}

impl Default for ServerConfig {
    fn default() -> Self {
        Self {
            host: "127.0.0.1".to_owned(),
            port: 8080,
            api_key: None,
            no_api_key: false,
            allowed_origins: Vec::new(),
            allowed_hosts: Vec::new(),
            max_queue: 256,
            max_request_tokens: None,
            engine: EngineConfig::new(),
            spell_setting: Setting::quoted,
        }
    }
}
