//! `metrics.jsonl` and the loss chart.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::folder::VERSION;
use crate::error::{At, Result};
use crate::files;
use crate::report::{Chart, Series};

/// The most points of the training curve. Longer runs are averaged down to it.
const POINTS: usize = 200;

/// One line per step. Step 0 has only the validation loss before training.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Line {
    version: u32,
    pub(super) step: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) train_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) valid_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) lr: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) grad_norm: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) tokens_per_second: Option<f64>,
}

impl Line {
    pub(super) fn at(step: usize) -> Self {
        Self {
            version: VERSION,
            step,
            ..Self::default()
        }
    }
}

pub(super) struct Metrics {
    path: PathBuf,
    file: File,
    lines: Vec<Line>,
}

impl Metrics {
    /// Keeps the lines up to a resumed step, and drops those that a killed run wrote after its last save.
    pub(super) fn open(folder: &Path, resumed: usize) -> Result<Self> {
        let path = folder.join("metrics.jsonl");
        let old = if path.exists() && resumed > 0 {
            std::fs::read(&path).at(&path)?
        } else {
            Vec::new()
        };
        let parsed = old
            .split_inclusive(|&byte| byte == b'\n')
            .filter_map(|text| Some((serde_json::from_slice::<Line>(text).ok()?, text)));
        let (lines, texts): (Vec<Line>, Vec<&[u8]>) =
            parsed.filter(|(line, _)| line.step <= resumed).unzip();
        files::write(&path, texts.concat())?;
        Ok(Self {
            file: File::options().append(true).open(&path).at(&path)?,
            path,
            lines,
        })
    }

    pub(super) fn add(&mut self, line: Line) -> Result<()> {
        self.file
            .write_all(format!("{}\n", serde_json::json!(line)).as_bytes())
            .at(&self.path)?;
        self.lines.push(line);
        Ok(())
    }

    /// Puts the lines safely on disk and draws the chart.
    pub(super) fn flush(&self) -> Result<()> {
        self.file.sync_all().at(&self.path)?;
        let points = |loss: fn(&Line) -> Option<f64>| {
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
            colour: 0,
            points: train,
        }];
        series.extend((!valid.is_empty()).then(|| Series {
            name: "validation".into(),
            colour: 1,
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
