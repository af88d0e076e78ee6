//! The settings of an engine.

use burn::config::Config;

use crate::error::ensure;
use crate::model::PREFILL_CHUNK;

/// The fewest tokens in a chunk of a prompt.
pub(super) const SHORTEST_CHUNK: usize = 32;

/// How an [`Engine`](crate::Engine) shares time and memory between requests.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct EngineConfig {
    /// The most requests that run together. Others wait, in order.
    #[config(default = 24)]
    pub max_sequences: usize,
    /// About how many tokens of prompts a step prefills, which is how long they hold up the answers.
    /// More are faster in all.
    #[config(default = 128)]
    pub chunk_tokens: usize,
    /// The most memory for all KV caches together. The default is what the device has free. When it
    /// runs out, prefixes go first, and then the newest requests wait.
    pub cache_bytes: Option<u64>,
    /// The most memory for the prefix cache: the KV caches of finished requests, which
    /// serve later ones that start the
    /// same way. The latest is kept whatever its size, until another request needs memory.
    #[config(default = "1 << 30")]
    pub prefix_bytes: u64,
    /// Turns speculative decoding on. It changes the speed, and never an answer.
    #[config(default = true)]
    pub speculate: bool,
}

impl EngineConfig {
    /// For a caller that wants `size` answers at a time, each as a whole: prompts go in large
    /// chunks, and only the latest cache is kept.
    pub fn for_batches(size: usize) -> Self {
        Self::new()
            .with_max_sequences(size)
            .with_chunk_tokens(PREFILL_CHUNK)
            .with_prefix_bytes(0)
    }

    pub(crate) fn check(&self) -> crate::Result<()> {
        ensure!(self.max_sequences > 0, "`max_sequences` must be at least 1");
        ensure!(
            self.chunk_tokens >= SHORTEST_CHUNK,
            "`chunk_tokens` must be at least {SHORTEST_CHUNK}, not {}",
            self.chunk_tokens
        );
        Ok(())
    }
}
