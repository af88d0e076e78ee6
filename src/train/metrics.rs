//! `metrics.jsonl` and the loss chart.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::objective::{ACCURACY, MARGIN};
use super::save::Progress;
use crate::error::{At, Result};
use crate::files;
use crate::report::{Chart, Series};
use crate::watcher::{NamedMetrics, StepMetrics};

const VERSION: u32 = 1;
const FILE: &str = "metrics.jsonl";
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
    path: PathBuf,
    file: File,
    lines: Vec<StepMetrics>,
}

impl MetricsFile {
    /// Keeps the lines up to a resumed step, and drops those that a killed run wrote after its last
    /// save.
    pub(super) fn open(folder: &Path, resumed: usize) -> Result<Self> {
        let path = folder.join(FILE);
        let old = if path.exists() && resumed > 0 {
            std::fs::read(&path).at(&path)?
        } else {
            Vec::new()
        };
        let mut lines = Vec::new();
        let mut kept = Vec::new();
        for text in old.split_inclusive(|&byte| byte == b'\n') {
            if let Ok(Line { summary, .. }) = serde_json::from_slice(text)
                && summary.step <= resumed
            {
                lines.push(summary);
                kept.extend_from_slice(text);
            }
        }
        files::write(&path, kept)?;
        Ok(Self {
            file: File::options().append(true).open(&path).at(&path)?,
            path,
            lines,
        })
    }

    pub(super) fn add(&mut self, line: &Line) -> Result<()> {
        self.file
            .write_all(format!("{}\n", serde_json::json!(line)).as_bytes())
            .at(&self.path)?;
        self.lines.push(line.summary);
        Ok(())
    }

    /// Puts the lines safely on disk and draws the chart.
    pub(super) fn flush(&self) -> Result<()> {
        self.file.sync_all().at(&self.path)?;
        let points = |loss: fn(&StepMetrics) -> Option<f64>| {
            let point = |line: &StepMetrics| Some((line.step as f64, loss(line)?));
            Vec::from_iter(self.lines.iter().filter_map(point))
        };
        let average = |run: &[(f64, f64)]| {
            let sum: f64 = run.iter().map(|(_, loss)| loss).sum();
            (run[run.len() / 2].0, sum / run.len() as f64)
        };
        let train = points(|line| line.train_loss);
        let train = train.chunks(train.len().div_ceil(POINTS).max(1));
        let valid = points(|line| line.valid_loss);
        let curve = |name: &str, colour, points| Series {
            name: name.into(),
            colour: Some(colour),
            points,
        };
        let mut series = vec![curve("training", 0, train.map(average).collect())];
        if !valid.is_empty() {
            series.push(curve("validation", 1, valid));
        }
        let chart = Chart {
            x_label: "step",
            y_label: "loss (nats)",
            series,
            ..Chart::default()
        };
        files::write(&self.path.with_file_name("loss.svg"), chart.svg()?)
    }
}
