//! The settings of generation.

use burn::config::Config;

use crate::error::ensure;

/// How to choose tokens and when to stop. The steps run in the order of the fields, as in
/// transformers.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct GenerateConfig {
    /// Divides the positive logits of tokens already seen, the prompt's too, and multiplies their
    /// negative ones.
    #[config(default = 1.0)]
    pub repeat_penalty: f64,
    /// Divides the logits. 0 always takes the likeliest token.
    #[config(default = 0.0)]
    pub temperature: f64,
    /// Keeps this many of the likeliest tokens. 0 keeps all.
    #[config(default = 0)]
    pub top_k: usize,
    /// Keeps the fewest likeliest tokens that have this much probability together.
    #[config(default = 1.0)]
    pub top_p: f64,
    /// Drops tokens less likely than this fraction of the likeliest.
    #[config(default = 0.0)]
    pub min_p: f64,
    /// Makes sampling repeatable. Of several prompts, each takes the seed after the one before.
    #[config(default = 0)]
    pub seed: u64,
    /// The most new tokens.
    #[config(default = 256)]
    pub max_tokens: usize,
    /// The text ends just before the first of these.
    #[config(default = "Vec::new()")]
    pub stop: Vec<String>,
    /// Goes on past the model's end tokens.
    #[config(default = false)]
    pub ignore_eos: bool,
}

impl GenerateConfig {
    /// The settings for the prompt at `index` of several. Its seed is `index` more, so that equal
    /// prompts get independent samples.
    pub fn for_prompt(&self, index: usize) -> Self {
        self.clone().with_seed(self.seed.wrapping_add(index as u64))
    }

    pub(crate) fn check(&self) -> crate::Result<()> {
        let Self {
            repeat_penalty,
            temperature,
            top_p,
            min_p,
            ..
        } = *self;
        ensure!(
            temperature >= 0.0 && temperature.is_finite(),
            "the temperature must be 0 or more, not {temperature}"
        );
        ensure!(
            top_p > 0.0 && top_p <= 1.0,
            "top-p must be above 0 and at most 1, not {top_p}"
        );
        ensure!(
            (0.0..=1.0).contains(&min_p),
            "min-p must be from 0 to 1, not {min_p}"
        );
        ensure!(
            (1e-6..=1e6).contains(&repeat_penalty),
            "the repeat penalty must be above 0 (from 1e-6 to 1e6), not {repeat_penalty:?}"
        );
        ensure!(
            !self.stop.iter().any(String::is_empty),
            "a stop text cannot be empty"
        );
        Ok(())
    }
}
