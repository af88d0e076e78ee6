//! A comparison as files: CSV, and a page of charts.

use std::f64::consts::TAU;
use std::ops::Range;
use std::path::Path;

use super::report::{ContextReport, ContextRow, bands};
use crate::error::Result;
use crate::eval::needle::blind_guess;
use crate::model::ScalingKind;
use crate::report::{self, Chart, Page, Series};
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
    /// Refuses a folder in which [`ContextReport::write`] would replace anything but an earlier,
    /// unedited report.
    pub fn check_folder(folder: &Path) -> Result<()> {
        let mut names = ["context.csv", "context.svg", "context.html"].into_iter();
        names.try_for_each(|name| report::check_replaceable(&folder.join(name)))
    }

    /// Writes `context.csv`, `context.html` and `context.svg` (loss against position) into
    /// `folder`.
    pub fn write(&self, folder: &Path) -> Result<()> {
        report::write(&folder.join("context.csv"), self.csv())?;
        report::write(&folder.join("context.svg"), &self.loss_chart().svg()?)?;
        report::write(&folder.join("context.html"), &self.page()?)
    }

    fn changes_frequencies(&self, row: &ContextRow) -> bool {
        row.measured.rope.config() != self.unscaled.config()
    }

    /// The rows that are drawn in colour: self-extend, the better truncating baseline, the best change of frequencies,
    /// the recommended row, and none. Each has the same place, and so colour, in every report.
    fn featured(&self) -> [Option<&ContextRow>; 5] {
        let of_kind = |kind| self.rows.iter().find(|row| row.is(kind));
        let scaled = self.rows.iter().filter(|row| self.changes_frequencies(row));
        [
            of_kind(ScalingKind::SelfExtend),
            self.best_truncating(),
            scaled.min_by(|a, b| a.loss.total_cmp(&b.loss)),
            self.recommended().filter(|row| !row.is(ScalingKind::None)),
            of_kind(ScalingKind::None),
        ]
    }

    /// A line for each row that `points` gives any for.
    fn lines(&self, points: impl Fn(&ContextRow) -> Option<Points>) -> Vec<Series> {
        let featured = self.featured();
        let mut lines = Vec::new();
        for row in &self.rows {
            let is_row = |other: &Option<&ContextRow>| other.is_some_and(|o| std::ptr::eq(o, row));
            lines.push(Series {
                name: row.label(),
                colour: featured.iter().position(is_row),
                points: points(row).unwrap_or_default(),
            });
        }
        lines.retain(|line| !line.points.is_empty());
        lines
    }

    /// A line for each row that changes the frequencies, and one for those as trained.
    fn frequency_lines(&self, points: impl Fn(&RotaryEncoding) -> Points) -> Vec<Series> {
        let mut lines = self.lines(|row| {
            self.changes_frequencies(row)
                .then(|| points(&row.measured.rope))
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

    fn by_position(&self, y_label: &'static str, lines: Vec<Series>) -> Chart {
        let mut chart = Chart::new("position (tokens)", y_label, lines);
        chart.x_mark = Some((self.trained_length as f64, "trained length"));
        chart
    }

    fn loss_chart(&self) -> Chart {
        let lines = self.lines(|row| Some(self.smoothed(32, |at| row.loss_at(at))));
        self.by_position("loss (nats)", lines)
    }

    fn page(&self) -> Result<String> {
        let (seq_len, windows, data) = (self.seq_len, self.windows, &self.data);
        let text = format!("Text: the first {windows} x {seq_len} tokens of {data}.");
        let mut page = Page::new(&format!("Ways to read {seq_len} tokens"));
        page.element("p", &format!("Model: {}.", self.model));
        page.element("p", &text);
        if let Some((lines, flags)) = self.advice() {
            page.element("p", &lines.join(" ")).element("pre", flags);
        }
        page.element("h2", "Figures");
        for (caption, table) in self.tables() {
            page.element("p", &caption).table(&table, |_, _| None);
        }
        let caption = "Lower is better. Some passages are harder than others under every setting.";
        page.chart("Loss against position", caption, &self.loss_chart())?;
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
            let excess = |at| row.loss_at(at) - lowest.loss_at(at);
            (row.gap < CLOSE).then(|| self.smoothed(16, excess))
        });
        let caption = format!(
            "Each setting's loss minus that of {}, for those within {CLOSE} of it.",
            lowest.label()
        );
        let chart = self.by_position("extra loss (nats)", close);
        page.chart("The leaders, close up", &caption, &chart)
    }

    fn add_recall(&self, page: &mut Page) -> Result<()> {
        if self.recall_depths.is_empty() {
            return Ok(());
        }
        let series = self.lines(|row| {
            let percents = self.recall_depths.iter().map(|depth| 100.0 * depth);
            Some(percents.zip(row.recall_by_depth.clone()).collect())
        });
        let x_label = "where the key was hidden (% of the text)";
        let mut chart = Chart::new(x_label, "nats to recall it", series);
        chart.y_mark = Some((blind_guess(), "blind guess"));
        let caption = "Lower is better. At the dashed line or above it, the key is lost.";
        page.chart("Recall against depth", caption, &chart)
    }

    fn add_wavelengths(&self, page: &mut Page) -> Result<()> {
        let waves = |rope: &RotaryEncoding| -> Points {
            let frequencies = rope.frequencies(self.seq_len).into_iter().enumerate();
            let rotating = frequencies.filter(|&(_, frequency)| frequency > 0.0);
            Vec::from_iter(rotating.map(|(pair, frequency)| (pair as f64, TAU / frequency)))
        };
        let mut chart = Chart::new("pair", "wavelength (tokens)", self.frequency_lines(waves));
        chart.log_y = true;
        chart.y_mark = Some((self.trained_length as f64, "trained length"));
        let caption = "Pairs above the dashed line made less than one turn in training, so a longer text brings them new angles.";
        page.chart("Wavelength of each pair, before and after", caption, &chart)?;

        let trained = waves(&self.unscaled);
        let slowing = |rope: &RotaryEncoding| -> Points {
            let pairs = waves(rope).into_iter().zip(&trained);
            Vec::from_iter(pairs.map(|((pair, now), (_, then))| (pair, now / then)))
        };
        let mut chart = Chart::new("pair", "times slower", self.frequency_lines(slowing));
        chart.log_y = true;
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
        let mut chart = self.by_position("relative score", self.frequency_lines(decay));
        chart.x_label = "distance (tokens)";
        page.chart("Score against distance", caption, &chart)
    }
}

/// The mean of the values that are not NaN.
fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let numbers = values.into_iter().filter(|value| !value.is_nan());
    let (sum, count) = numbers.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}
