//! What the losses and the metrics of some batches add up to.

use super::objective::Loss;
use super::ranks::Ranks;
use super::rollout::{ANSWER_LENGTH, REWARD};
use crate::data::Batch;
use crate::error::{Result, ensure};
use crate::ops::Host;
use crate::watcher::NamedMetrics;

#[derive(Clone, Default)]
pub(super) struct Tally {
    loss: f64,
    /// The number of terms in `loss`.
    pub(super) count: f64,
    pub(super) tokens: f64,
    /// Each metric's name, the sum of its values, and their number.
    metrics: Vec<(String, [f64; 2])>,
}

impl Tally {
    pub(super) fn add(&mut self, loss: Loss, batch: &Batch) -> Result<()> {
        ensure!(
            loss.sum.dims() == [1] && loss.count > 0,
            "an objective's loss must be one number, which sums one term or more"
        );
        self.add_terms(f64::from(Host::take(loss.sum)[0]), loss.count);
        self.tokens += batch.token_count as f64;
        for (name, values) in loss.metrics {
            self.add_metric(&name, values.into_iter().map(f64::from));
        }
        Ok(())
    }

    /// Counts a batch whose loss is known to be zero.
    pub(super) fn add_skipped(&mut self, batch: &Batch) {
        self.add_terms(0.0, batch.target_count);
        self.tokens += batch.token_count as f64;
    }

    pub(super) fn add_terms(&mut self, loss: f64, count: usize) {
        self.loss += loss;
        self.count += count as f64;
    }

    pub(super) fn add_metric(&mut self, name: &str, values: impl IntoIterator<Item = f64>) {
        let [sum, count] = self.metric(name);
        for value in values {
            *sum += value;
            *count += 1.0;
        }
    }

    fn metric(&mut self, name: &str) -> &mut [f64; 2] {
        let found = self.metrics.iter().position(|(own, _)| own == name);
        let index = found.unwrap_or_else(|| {
            self.metrics.push((name.to_owned(), [0.0; 2]));
            self.metrics.len() - 1
        });
        &mut self.metrics[index].1
    }

    pub(super) fn absorb(&mut self, other: &Self) {
        self.loss += other.loss;
        self.count += other.count;
        self.tokens += other.tokens;
        for (name, [other_sum, other_count]) in &other.metrics {
            let [sum, count] = self.metric(name);
            *sum += other_sum;
            *count += other_count;
        }
    }

    /// Adds the tallies of the other ranks. A rank may lack a metric, as it does when it had no
    /// batch, so all keep the same list of the `names` that any has seen, and sum in that order.
    pub(super) fn sum_over_ranks(&mut self, names: &mut Vec<String>, ranks: &Ranks) -> Result<()> {
        let own = Vec::from_iter(self.metrics.iter().map(|(name, _)| name.clone()));
        if ranks.any([own.iter().any(|name| !names.contains(name))]) == [true] {
            for rank in 0..ranks.size() {
                let mut theirs = ranks.share(rank, &own)?;
                theirs.retain(|name| !names.contains(name));
                names.extend(theirs);
            }
        }
        let mut values = vec![self.loss, self.count, self.tokens];
        values.extend(names.iter().flat_map(|name| *self.metric(name)));
        let totals = ranks.sum(&values);
        [self.loss, self.count, self.tokens] = [totals[0], totals[1], totals[2]];
        let metrics = totals[3..].chunks(2).map(|pair| [pair[0], pair[1]]);
        self.metrics = names.iter().cloned().zip(metrics).collect();
        Ok(())
    }

    pub(super) fn mean_loss(&self) -> f64 {
        self.loss / self.count
    }

    pub(super) fn mean_metrics(&self) -> NamedMetrics {
        let metrics = self.metrics.iter().cloned();
        metrics
            .map(|(name, [sum, count])| (name, sum / count))
            .collect()
    }
}

/// Whether these are the metrics of sampled answers with rewards, whose loss tells a person nothing.
pub(super) fn has_rewards(metrics: &NamedMetrics) -> bool {
    metrics.get(REWARD).is_some() && metrics.get(ANSWER_LENGTH).is_some()
}

/// A loss and its metrics, for a person to read.
pub(super) fn describe(loss: f64, metrics: &NamedMetrics) -> String {
    if has_rewards(metrics) {
        return metrics.to_string();
    }
    if metrics.is_empty() {
        return format!("loss {loss:.4}");
    }
    format!("loss {loss:.4} ({metrics})")
}
