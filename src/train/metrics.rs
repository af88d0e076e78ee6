//! `metrics.jsonl` and the loss chart.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{At, Result};
use crate::files;
use crate::report::{Chart, Series};
use crate::watcher::StepMetrics;

const VERSION: u32 = 1;
const FILE: &str = "metrics.jsonl";
/// The most points of the training curve. Longer runs are averaged down to it.
const POINTS: usize = 200;

/// One line per step. Step 0 has only the validation loss before training.
#[derive(Serialize, Deserialize)]
struct Line {
    version: u32,
    #[serde(flatten)]
    figures: StepMetrics,
}

/// The last step that a run's folder has figures for: 0 if the file is there but has none.
pub(super) fn last_step(folder: &Path) -> Option<usize> {
    let all = std::fs::read(folder.join(FILE)).ok()?;
    let mut lines = all.rsplit(|&byte| byte == b'\n');
    let last = lines.find_map(|text| serde_json::from_slice::<Line>(text).ok());
    Some(last.map_or(0, |line| line.figures.step))
}

pub(super) struct Metrics {
    path: PathBuf,
    file: File,
    lines: Vec<StepMetrics>,
}

impl Metrics {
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
            if let Ok(Line { figures, .. }) = serde_json::from_slice(text)
                && figures.step <= resumed
            {
                lines.push(figures);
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

    pub(super) fn add(&mut self, figures: StepMetrics) -> Result<()> {
        let line = Line {
            version: VERSION,
            figures,
        };
        self.file
            .write_all(format!("{}\n", serde_json::json!(line)).as_bytes())
            .at(&self.path)?;
        self.lines.push(figures);
        Ok(())
    }

    /// Puts the lines safely on disk and draws the chart.
    pub(super) fn flush(&self) -> Result<()> {
        self.file.sync_all().at(&self.path)?;
        let points = |loss: fn(&StepMetrics) -> Option<f64>| {
            Vec::from_iter(
                self.lines
                    .iter()
                    .filter_map(|line| Some((line.step as f64, loss(line)?))),
            )
        };
        let train = points(|line| line.train_loss);
        let valid = points(|line| line.valid_loss);
        let average = |run: &[(f64, f64)]| {
            (
                run[run.len() / 2].0,
                run.iter().map(|point| point.1).sum::<f64>() / run.len() as f64,
            )
        };
        let train = train
            .chunks(train.len().div_ceil(POINTS).max(1))
            .map(average)
            .collect();
        let mut series = vec![Series {
            name: "training".into(),
            colour: Some(0),
            points: train,
        }];
        series.extend((!valid.is_empty()).then(|| Series {
            name: "validation".into(),
            colour: Some(1),
            points: valid,
        }));
        let chart = Chart {
            x_label: "step",
            y_label: "loss (nats)",
            series,
            ..Chart::default()
        };
        files::write(&self.path.with_file_name("loss.svg"), chart.svg()?)
    }
}
