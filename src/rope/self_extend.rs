//! Self-Extend: far keys share positions, so that no distance is longer than a trained one.

use burn::config::Config;

use crate::error::{Result, ensure};

/// How many keys at the start of a sequence are never lowered or hidden. Models park attention on
/// them.
pub(crate) const SINKS: usize = 4;
/// With the usual window, `G` passes this at nearly five times the trained length.
const SATURATION_GROUP: usize = 12;

/// Lets attention read past its trained length with no training, and changes nothing inside it.
///
/// Tokens are counted from the start of their row, or of their segment of an
/// [`AttentionMask`](crate::AttentionMask). For a query at `i >= trained_length`, the nearest
/// `window` keys keep their true distance. The other keys stand in groups of `G`: key `j` at
/// `j / G`, and the query at `i / G + window - window / G`, in whole numbers. Their scores, but
/// for the first four keys', are then sharpened and lowered, and all keys share one softmax.
///
/// ```
/// use rotary_lm::{Backend, MultiHeadAttentionConfig, SelfExtend};
///
/// let rule = SelfExtend::for_length(8192);
/// assert_eq!(rule.distance(8000, 0), 8000);
/// assert_eq!(rule.distance(65_000, 64_900), 100);
/// assert!(rule.distance(65_000, 0) < rule.distance_limit);
///
/// let config = MultiHeadAttentionConfig::new(32, 4).with_self_extend(Some(rule));
/// let attention = config.init(&Backend::Auto.open()?.device)?;
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Config, Debug, Copy, PartialEq)]
#[non_exhaustive]
pub struct SelfExtend {
    /// Nothing changes for this many tokens.
    pub trained_length: usize,
    /// How many of the nearest keys keep their true distance, the query's own included.
    pub window: usize,
    /// `G` is the smallest whole number that keeps every distance below this. All far keys turn
    /// once in `distance_limit - window` tokens, so a small difference costs time and memory.
    pub distance_limit: usize,
    /// Far scores are lowered by `damping * ln G`, since `G` keys share a position.
    #[config(default = 0.25)]
    pub damping: f64,
    /// Far scores are multiplied by this, and then shifted so that their log-sum-exp is divided by it
    /// again. A key that stands out keeps its score, and a crowd of like keys loses weight. 1
    /// changes nothing.
    #[config(default = 1.25)]
    pub sharpness: f64,
    /// Past this `G`, far scores are lowered further, so that more far keys of the same kind get no more
    /// weight together. Without it, they drown the near keys in a very long text.
    pub saturation_group: Option<usize>,
    /// False hides the far keys, except the first four. That leaves a sliding window.
    #[config(default = true)]
    pub sees_far_keys: bool,
}

impl SelfExtend {
    /// The usual settings for a model that was trained to `trained_length`.
    pub fn for_length(trained_length: usize) -> Self {
        Self::for_window(trained_length, (trained_length / 4).max(1))
    }

    /// The same with another window, and a `distance_limit` to suit it.
    pub(crate) fn for_window(trained_length: usize, window: usize) -> Self {
        let far_positions = (trained_length / 8 * 3).max(1);
        let distance_limit = window.saturating_add(far_positions).min(trained_length);
        Self::new(trained_length, window, distance_limit)
            .with_saturation_group(Some(SATURATION_GROUP))
    }

    /// Seven eighths of the length. A wider window leaves the far keys so few positions that `G`
    /// would grow every few tokens.
    pub(crate) fn widest_window(trained_length: usize) -> usize {
        trained_length - trained_length.div_ceil(8)
    }

    /// The distance at which the token at `query` sees the one at `key`.
    ///
    /// # Panics
    /// If `key` is after `query`, or `distance_limit` is not above `window`.
    pub fn distance(&self, query: usize, key: usize) -> usize {
        assert!(key <= query, "a query sees no later key");
        match self.group(query) {
            Some(group) if query - key >= self.window => {
                self.query_position(query, group) - key / group
            }
            _ => query - key,
        }
    }

    /// `G` for the token at `query`, or nothing inside the trained length. It never falls as
    /// `query` rises.
    pub(crate) fn group(&self, query: usize) -> Option<usize> {
        if query < self.trained_length {
            return None;
        }
        // No smaller group can fit, and rounding may call for a slightly larger one.
        let mut group = (query - self.window) / (self.distance_limit - self.window) + 1;
        while self.query_position(query, group) >= self.distance_limit {
            group += 1;
        }
        Some(group)
    }

    /// Where a query stands for its far keys.
    pub(crate) fn query_position(&self, query: usize, group: usize) -> usize {
        query / group + self.window - self.window / group
    }

    /// What is added to the scores of far keys.
    pub(crate) fn score_offset(&self, group: usize) -> f32 {
        let log = |group: usize| (group as f64).ln();
        let log_excess = log(group) - log(self.saturation_group.unwrap_or(group).min(group));
        // A crowd's weight grows as this power of its size.
        let growth = (self.sharpness.recip() - self.damping).max(0.0);
        (-self.damping * log(group) - growth * log_excess) as f32
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self {
            trained_length,
            window,
            distance_limit,
            damping,
            sharpness,
            saturation_group,
            ..
        } = *self;
        ensure!(
            (1..trained_length).contains(&window),
            "self-extend's window must be at least 1 and below the trained length of {trained_length}, not {window}"
        );
        ensure!(
            window < distance_limit && distance_limit <= trained_length,
            "self-extend's distance limit must be above its window ({window}) and at most the trained length \
             ({trained_length}), not {distance_limit}"
        );
        ensure!(
            (0.0..=100.0).contains(&damping),
            "self-extend's damping must be from 0 to 100, not {damping}"
        );
        ensure!(
            (1.0..=100.0).contains(&sharpness),
            "self-extend's sharpness must be from 1 to 100, not {sharpness}"
        );
        ensure!(
            saturation_group != Some(0),
            "self-extend's saturation group must be at least 1"
        );
        Ok(())
    }

    /// The settings in words.
    #[cfg(feature = "text")]
    pub(crate) fn describe(&self) -> String {
        let Self {
            trained_length,
            window,
            distance_limit,
            ..
        } = *self;
        let saturation = self
            .saturation_group
            .map(|group| format!(", saturating at groups of {group}"));
        format!(
            "self-extend past {trained_length} tokens, with a window of {window} and distances below {distance_limit}{}",
            saturation.unwrap_or_default()
        )
    }
}
