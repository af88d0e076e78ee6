//! `metrics.jsonl` and the chart.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::objective::{ACCURACY, MARGIN};
use super::rollout::{ANSWER_LENGTH, ENTROPY, REWARD};
use super::save::Progress;
use super::step_log::StepLog;
use super::tally::has_rewards;
use crate::error::Result;
use crate::files;
use crate::report::{Chart, Series};
use crate::watcher::{NamedMetrics, StepMetrics};

const VERSION: u32 = 1;
pub(super) const FILE: &str = "metrics.jsonl";
/// The most points of the training curve. Longer runs are averaged down to it.
const POINTS: usize = 200;

/// One line per step. Step 0 has only the validation loss before training.
#[derive(Serialize, Deserialize)]
pub(super) struct Line {
    version: u32,
    #[serde(flatten)]
    pub(super) summary: StepMetrics,
    #[serde(default, skip_serializing_if = "NamedMetrics::is_empty")]
    pub(super) metrics: NamedMetrics,
    #[serde(default, skip_serializing_if = "NamedMetrics::is_empty")]
    pub(super) valid_metrics: NamedMetrics,
}

impl Line {
    /// Adds to the `training` metrics what `progress` knows of the same step.
    pub(super) fn new(training: StepMetrics, progress: &Progress) -> Self {
        let metrics = training.train_loss.map(|_| progress.train_metrics.clone());
        let metrics = metrics.unwrap_or_default();
        let valid_metrics = progress.valid_metrics.clone();
        let summary = StepMetrics {
            step: progress.step,
            valid_loss: progress.valid_loss,
            margin: metrics.get(MARGIN),
            accuracy: metrics.get(ACCURACY),
            valid_margin: valid_metrics.get(MARGIN),
            valid_accuracy: valid_metrics.get(ACCURACY),
            ..training
        };
        Self {
            version: VERSION,
            summary,
            metrics,
            valid_metrics,
        }
    }
}

/// The last step that a run's folder has metrics for: 0 if the file is there but has none.
pub(super) fn last_step(folder: &Path) -> Option<usize> {
    let all = std::fs::read(folder.join(FILE)).ok()?;
    let mut lines = all.rsplit(|&byte| byte == b'\n');
    let last = lines.find_map(|text| serde_json::from_slice::<Line>(text).ok());
    Some(last.map_or(0, |line| line.summary.step))
}

pub(super) struct MetricsFile {
    log: StepLog,
    lines: Vec<Line>,
}

impl MetricsFile {
    /// Keeps the lines up to a resumed step.
    pub(super) fn open(folder: &Path, resumed: usize) -> Result<Self> {
        let mut lines = Vec::new();
        let keep = |text: &[u8]| lines.extend(serde_json::from_slice::<Line>(text));
        let log = StepLog::open(folder.join(FILE), resumed, keep)?;
        Ok(Self { log, lines })
    }

    pub(super) fn add(&mut self, line: Line) -> Result<()> {
        self.log.add(&line)?;
        self.lines.push(line);
        Ok(())
    }

    /// Puts the lines safely on disk.
    pub(super) fn flush(&self) -> Result<()> {
        self.log.flush()
    }

    /// Draws the chart. Sampled answers add panels to it.
    pub(super) fn draw(&self) -> Result<()> {
        let mut charts = Vec::new();
        if !self.lines.iter().any(|line| has_rewards(&line.metrics)) {
            charts.push(self.chart("loss (nats)", |line| {
                [line.summary.train_loss, line.summary.valid_loss]
            }));
        }
        for (name, label) in [
            (REWARD, "reward"),
            (ANSWER_LENGTH, "answer length (tokens)"),
            (ENTROPY, "entropy (nats)"),
        ] {
            if self
                .lines
                .iter()
                .any(|line| line.metrics.get(name).is_some())
            {
                charts.push(self.chart(label, |line| {
                    [line.metrics.get(name), line.valid_metrics.get(name)]
                }));
            }
        }
        files::write(
            &self.log.path.with_file_name("loss.svg"),
            Chart::stacked_svg(&charts)?,
        )
    }

    /// `values` gives a line's value in training and in validation.
    fn chart(&self, y_label: &'static str, values: impl Fn(&Line) -> [Option<f64>; 2]) -> Chart {
        let [train, valid] = [0, 1].map(|side| {
            let point = |line: &Line| Some((line.summary.step as f64, values(line)[side]?));
            Vec::from_iter(self.lines.iter().filter_map(point))
        });
        let average = |run: &[(f64, f64)]| {
            let sum: f64 = run.iter().map(|(_, value)| value).sum();
            (run[run.len() / 2].0, sum / run.len() as f64)
        };
        let train = train.chunks(train.len().div_ceil(POINTS).max(1));
        let curve = |name: &str, colour, points| Series {
            name: name.into(),
            colour: Some(colour),
            points,
        };
        let mut series = vec![curve("training", 0, train.map(average).collect())];
        if !valid.is_empty() {
            series.push(curve("validation", 1, valid));
        }
        Chart::new("step", y_label, series)
    }
}
