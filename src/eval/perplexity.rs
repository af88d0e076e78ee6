//! How well a model predicts a text or a set of records.

use std::path::Path;

use burn::config::Config;
use serde::Serialize;

use crate::data::{
    Corpus, CorpusConfig, DataFiles, DataOptions, Dataset, Purpose, TARGET, TooLong, Wanted, id,
};
use crate::error::{Error, Setting, ensure};
use crate::pretrained::Pretrained;
use crate::watcher::{Task, Watcher};

/// Settings for [`Pretrained::perplexity`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct PerplexityConfig {
    /// Tokens per window. The default is 2048, or the model's length if that is less. Self-extend
    /// doubles that length. A pair or a chat is scored up to this many tokens, or by default whole,
    /// up to the model's length.
    pub seq_len: Option<usize>,
    /// Stops after this many windows or records.
    pub max_windows: Option<usize>,
    /// Keeps each token's log-probability.
    #[config(default = false)]
    pub per_token: bool,
    /// How to read the data, if it has its own columns or encoding.
    pub data_options: Option<DataOptions>,
}

/// The score of some data.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Perplexity {
    /// The mean negative log-probability, in nats.
    pub loss: f64,
    /// `e^loss`.
    pub perplexity: f64,
    /// How many tokens were scored.
    pub tokens: usize,
    /// Each scored token's log-probability, if asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logprobs: Option<Vec<f32>>,
}

impl Pretrained {
    /// Scores a text file in windows that do not overlap, every token but each window's first; or
    /// records, on the tokens that training would use. Of a folder with splits, the validation data
    /// is scored, or else the test data.
    pub fn perplexity(
        &self,
        data: &Path,
        config: &PerplexityConfig,
        watcher: &dyn Watcher,
    ) -> crate::Result<Perplexity> {
        let seq_len = config.seq_len.unwrap_or(self.usual_length().min(2048));
        let corpus = self.corpus_to_score(
            data,
            config.data_options.as_ref(),
            [seq_len, config.seq_len.unwrap_or(self.reach)],
            config.max_windows.unwrap_or(usize::MAX),
            watcher,
        )?;
        let seq_len = corpus.seq_len;
        if corpus.has_records() {
            watcher.note(&corpus.summary());
        }
        let lengths = corpus.spans.iter().map(|span| span.len as usize);
        self.warn_if_past(lengths.clone().max().unwrap_or(0).min(seq_len), watcher);
        let total = lengths.map(|len| len as u64 - 1).sum();
        let mut done = 0;
        let mut sum = 0.0;
        let mut tokens = 0;
        let mut logprobs = config.per_token.then(Vec::new);
        for &span in &corpus.spans {
            let marked = corpus.tokens(span);
            let ids: Vec<u32> = marked.iter().copied().map(id).collect();
            let detail = if tokens > 0 {
                format!("loss {:.4}", -sum / tokens as f64)
            } else {
                String::new()
            };
            let scores =
                self.decoder
                    .log_probs_with(&ids, ids.len().min(seq_len), &mut |more| {
                        watcher.advance(Task::Score, done + more as u64, total, &detail);
                        watcher.check()
                    })?;
            done += scores.len() as u64;
            for (score, token) in scores.into_iter().zip(&marked[1..]) {
                if token & TARGET != 0 {
                    sum += f64::from(score);
                    tokens += 1;
                    logprobs.iter_mut().for_each(|all| all.push(score));
                }
            }
        }
        let loss = -sum / tokens as f64;
        Ok(Perplexity {
            loss,
            perplexity: loss.exp(),
            tokens,
            logprobs,
        })
    }

    /// Up to `limit` windows of exactly `seq_len` tokens, and at least one.
    pub(super) fn whole_windows(
        &self,
        data: &Path,
        options: Option<&DataOptions>,
        seq_len: usize,
        limit: usize,
        watcher: &dyn Watcher,
    ) -> crate::Result<Vec<Vec<u32>>> {
        let corpus = self.corpus_to_score(data, options, [seq_len; 2], limit, watcher)?;
        let mut windows = Vec::new();
        for &span in &corpus.spans {
            if let Some(tokens) = corpus.tokens(span).get(..seq_len) {
                windows.push(tokens.iter().copied().map(id).collect());
            }
        }
        if windows.is_empty() {
            let found = corpus.summary();
            let message =
                format!("no text here has the {seq_len} tokens that are needed ({found})");
            return Err(Error::file(data, message));
        }
        Ok(windows)
    }

    /// The two lengths are those of a text's windows, and the most of a pair or a chat.
    fn corpus_to_score(
        &self,
        data: &Path,
        options: Option<&DataOptions>,
        [seq_len, record_len]: [usize; 2],
        limit: usize,
        watcher: &dyn Watcher,
    ) -> crate::Result<Corpus> {
        ensure!(
            (2..=1 << 30).contains(&seq_len),
            "{} must be from 2 to 2^30, not {seq_len}"; Setting::SeqLen
        );
        ensure!(limit > 0, "the number of windows must be at least 1");
        let options = options.cloned().unwrap_or_default();
        let files = DataFiles::find_split(data, Purpose::Validation, &options, watcher)?;
        let config = CorpusConfig {
            seq_len,
            record_len,
            too_long: TooLong::Truncate,
            training: false,
            limit,
            wanted: Wanted::Answers,
        };
        let dataset = Dataset::new(&files, &[], &options);
        Corpus::build(self, dataset, &config, &std::env::temp_dir(), watcher)
    }
}

impl std::fmt::Display for Perplexity {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        for value in self.logprobs.iter().flatten() {
            writeln!(f, "{value}")?;
        }
        writeln!(
            f,
            "perplexity {:.4}, loss {:.4} nats over {} tokens",
            self.perplexity, self.loss, self.tokens
        )
    }
}
