//! A comparison as files: CSV, and a page of charts.

use std::f64::consts::TAU;
use std::ops::Range;
use std::path::Path;

use super::recall::blind_guess;
use super::report::{ContextReport, ContextRow, bands};
use crate::error::{At, Result};
use crate::eval::mean;
use crate::files;
use crate::model::ScalingKind;
use crate::report::{Chart, Page, Series};
use crate::rope::RotaryEncoding;

/// Rows whose loss is within this of the lowest are shown close up.
const CLOSE: f64 = 0.15;

type Points = Vec<(f64, f64)>;

impl ContextRow {
    /// The mean over the windows.
    fn loss_at(&self, position: usize) -> f64 {
        mean(self.measured.losses.iter().map(|losses| losses[position]))
    }
}

impl ContextReport {
    /// Writes `context.csv`, `context.html` and `context.svg` (loss against position) into
    /// `folder`.
    pub fn write(&self, folder: &Path) -> Result<()> {
        std::fs::create_dir_all(folder).at(folder)?;
        files::write(&folder.join("context.csv"), self.csv())?;
        files::write(&folder.join("context.svg"), self.loss_chart().svg()?)?;
        files::write(&folder.join("context.html"), self.page()?)
    }

    fn changes_frequencies(&self, row: &ContextRow) -> bool {
        row.measured.rope.config() != self.unscaled.config()
    }

    /// The rows that are drawn in colour: self-extend, the better rival, the best change of frequencies,
    /// the recommended row, and none. Each has the same place, and so colour, in every report.
    fn featured(&self) -> [Option<&ContextRow>; 5] {
        let of_kind = |kind| self.rows.iter().find(|row| row.is(kind));
        let scaled = self.rows.iter().filter(|row| self.changes_frequencies(row));
        [
            of_kind(ScalingKind::SelfExtend),
            self.rival(),
            scaled.min_by(|a, b| a.loss.total_cmp(&b.loss)),
            self.recommended().filter(|row| !row.is(ScalingKind::None)),
            of_kind(ScalingKind::None),
        ]
    }

    /// A line for each row that `points` gives any for.
    fn lines(&self, points: impl Fn(&ContextRow) -> Points) -> Vec<Series> {
        let featured = self.featured();
        let mut lines = Vec::new();
        for row in &self.rows {
            let is_row = |other: &Option<&ContextRow>| other.is_some_and(|o| std::ptr::eq(o, row));
            lines.push(Series {
                name: row.label(),
                colour: featured.iter().position(is_row),
                points: points(row),
            });
        }
        lines.retain(|line| !line.points.is_empty());
        lines
    }

    /// A line for each row that changes the frequencies, and one for those as trained.
    fn frequency_lines(&self, points: impl Fn(&RotaryEncoding) -> Points) -> Vec<Series> {
        let mut lines = self.lines(|row| {
            if self.changes_frequencies(row) {
                points(&row.measured.rope)
            } else {
                Vec::new()
            }
        });
        lines.push(Series {
            name: "as trained".into(),
            colour: Some(self.featured().len() - 1),
            points: points(&self.unscaled),
        });
        lines
    }

    /// The mean of `value` over each of about `count` bands of positions, placed at the band's
    /// middle.
    fn smoothed(&self, count: usize, value: impl Fn(usize) -> f64) -> Points {
        let point =
            |band: Range<usize>| ((band.start + band.end) as f64 / 2.0, mean(band.map(&value)));
        bands(self.seq_len, count.min(self.seq_len / 2))
            .map(point)
            .collect()
    }

    fn by_position<'a>(
        &self,
        x_label: &'a str,
        y_label: &'a str,
        series: Vec<Series>,
    ) -> Chart<'a> {
        Chart {
            x_label,
            y_label,
            series,
            x_mark: Some((self.trained_length as f64, "trained length")),
            ..Chart::default()
        }
    }

    fn loss_chart(&self) -> Chart<'static> {
        let lines = self.lines(|row| self.smoothed(32, |at| row.loss_at(at)));
        self.by_position("position (tokens)", "loss (nats)", lines)
    }

    fn page(&self) -> Result<String> {
        let Self {
            model,
            data,
            seq_len,
            windows,
            ..
        } = self;
        let mut page = Page::new(&format!("Ways to read {seq_len} tokens"));
        page.element("p", &format!("Model: {model}."));
        page.element(
            "p",
            &format!("Text: the first {windows} x {seq_len} tokens of {data}."),
        );
        if let Some((lines, flags)) = self.advice() {
            page.element("p", &lines.join(" ")).element("pre", flags);
        }
        page.element("h2", "Figures");
        for (caption, table) in self.tables() {
            page.element("p", &caption).table(&table, |_, _| None);
        }
        page.chart(
            "Loss against position",
            "Lower is better. Some passages are harder than others under every setting.",
            &self.loss_chart(),
        )?;
        self.add_close_up(&mut page)?;
        self.add_recall(&mut page)?;
        self.add_wavelengths(&mut page)?;
        self.add_decay(&mut page)?;
        Ok(page.finish())
    }

    fn add_close_up(&self, page: &mut Page) -> Result<()> {
        let Some(lowest) = self.lowest() else {
            return Ok(());
        };
        let close = self.lines(|row| {
            if row.gap < CLOSE {
                self.smoothed(16, |at| row.loss_at(at) - lowest.loss_at(at))
            } else {
                Vec::new()
            }
        });
        let caption = format!(
            "Each setting's loss minus that of {}, for those within {CLOSE} of it.",
            lowest.label()
        );
        let chart = self.by_position("position (tokens)", "extra loss (nats)", close);
        page.chart("The leaders, close up", &caption, &chart)
    }

    fn add_recall(&self, page: &mut Page) -> Result<()> {
        if self.recall_depths.is_empty() {
            return Ok(());
        }
        let series = self.lines(|row| {
            let percents = self.recall_depths.iter().map(|depth| 100.0 * depth);
            percents.zip(row.recall_by_depth.iter().copied()).collect()
        });
        let chart = Chart {
            x_label: "where the key was hidden (% of the text)",
            y_label: "nats to recall it",
            series,
            y_mark: Some((blind_guess(), "blind guess")),
            ..Chart::default()
        };
        let caption = "Lower is better. At the dashed line or above it, the key is lost.";
        page.chart("Recall against depth", caption, &chart)
    }

    fn add_wavelengths(&self, page: &mut Page) -> Result<()> {
        let waves = |rope: &RotaryEncoding| -> Points {
            let frequencies = rope.frequencies(self.seq_len).into_iter().enumerate();
            Vec::from_iter(frequencies.map(|(pair, frequency)| (pair as f64, TAU / frequency)))
        };
        let chart = Chart {
            x_label: "pair",
            y_label: "wavelength (tokens)",
            log_y: true,
            series: self.frequency_lines(waves),
            y_mark: Some((self.trained_length as f64, "trained length")),
            x_mark: None,
        };
        let caption = "Pairs above the dashed line made less than one turn in training, so a longer text brings them new angles.";
        page.chart("Wavelength of each pair, before and after", caption, &chart)?;

        let trained = waves(&self.unscaled);
        let slowing = |rope: &RotaryEncoding| -> Points {
            let pairs = waves(rope).into_iter().zip(&trained);
            Vec::from_iter(pairs.map(|((pair, now), (_, then))| (pair, now / then)))
        };
        let chart = Chart {
            x_label: "pair",
            y_label: "times slower",
            log_y: true,
            series: self.frequency_lines(slowing),
            ..Chart::default()
        };
        let caption = "The same wavelengths, divided by those as trained.";
        page.chart("How much each pair is slowed", caption, &chart)
    }

    fn add_decay(&self, page: &mut Page) -> Result<()> {
        let decay = |rope: &RotaryEncoding| {
            let frequencies = rope.frequencies(self.seq_len);
            let gain = rope.config().scaling.magnitude().powi(2);
            self.smoothed(16, |distance| {
                gain * mean(frequencies.iter().map(|f| (distance as f64 * f).cos()))
            })
        };
        let caption = "A query and a key whose elements are all equal. The score is 1 at distance 0 without scaling, \
                       and is averaged over each stretch of distances.";
        let lines = self.frequency_lines(decay);
        let chart = self.by_position("distance (tokens)", "relative score", lines);
        page.chart("Score against distance", caption, &chart)
    }
}
