//! Scoring the same windows again and again.

use crate::error::Result;
use crate::eval::needle::Quiz;
use crate::model::Decoder;
use crate::watcher::{Task, Watcher};

/// The names and depths of the keys that are hidden in each window, to measure recall.
pub(super) const NEEDLES: [(&str, f64); 3] = [
    ("pass key of the red door", 0.05),
    ("pass key of the iron chest", 0.3),
    ("pass key of the garden gate", 0.55),
];

/// The loss at each position of each window. It is NaN where the model starts afresh.
pub(super) type Losses = Vec<Vec<f64>>;

pub(super) struct Scorer<'a> {
    pub(super) windows: Vec<Vec<u32>>,
    /// One for each window, or none.
    pub(super) quizzes: Vec<Quiz>,
    /// The progress, in tokens.
    pub(super) done: usize,
    pub(super) total: usize,
    pub(super) watcher: &'a dyn Watcher,
}

impl Scorer<'_> {
    /// The losses at the first `len` positions, with the model starting afresh every `piece` tokens.
    pub(super) fn losses(
        &mut self,
        model: &Decoder,
        name: &str,
        len: usize,
        piece: usize,
    ) -> Result<Losses> {
        let mut all = Vec::new();
        for window in &self.windows {
            let mut losses = Vec::new();
            for tokens in window[..len].chunks(piece) {
                losses.extend(self.score(model, name, tokens)?);
                self.done += tokens.len();
            }
            all.push(losses);
        }
        Ok(all)
    }

    /// The nats that each key of each quiz costs, for a model that reads the last `piece` tokens.
    /// There are none if those cannot hold the questions.
    pub(super) fn recall(&mut self, model: &Decoder, name: &str, piece: usize) -> Result<Vec<f64>> {
        let mut nats = Vec::new();
        for quiz in &self.quizzes {
            let unread = quiz.tokens.len().saturating_sub(piece);
            let mut losses = vec![f64::NAN; unread];
            losses.extend(self.score(model, name, &quiz.tokens[unread..])?);
            self.done += quiz.tokens.len();
            for answer in &quiz.answers {
                nats.push(losses[answer.clone()].iter().sum());
            }
        }
        if nats.iter().any(|nats: &f64| nats.is_nan()) {
            nats.clear();
        }
        Ok(nats)
    }

    fn score(&self, model: &Decoder, name: &str, tokens: &[u32]) -> Result<Vec<f64>> {
        let log_probs = model.log_probs_with(tokens, tokens.len(), &mut |more| {
            let done = self.done + more + 1;
            self.watcher
                .advance(Task::Score, done as u64, self.total as u64, name);
            self.watcher.check()
        })?;
        let mut losses = vec![f64::NAN];
        losses.extend(log_probs.into_iter().map(|log_prob| -f64::from(log_prob)));
        Ok(losses)
    }
}
