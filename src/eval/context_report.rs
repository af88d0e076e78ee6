//! A comparison of scalings as a table, as CSV and as a page of charts.

use std::f64::consts::TAU;
use std::fmt;
use std::path::Path;

use super::context::{ContextReport, ContextRow, bands};
use super::mean;
use crate::error::{At, Result};
use crate::files;
use crate::report::{self, Chart, Page, Series};
use crate::rope::RotaryEncoding;

/// Rows whose loss is within this of the best are shown close up.
const CLOSE: f64 = 0.15;

impl ContextRow {
    fn label(&self) -> String {
        match self.scaling.as_str() {
            "base" => format!("base {}", self.base),
            name if self.scale == 1.0 => name.to_owned(),
            name => format!("{name} x{}", self.scale),
        }
    }
}

impl ContextReport {
    /// Writes `context.csv`, `context.html` and `context.svg` (loss against position) into
    /// `folder`.
    pub fn write(&self, folder: &Path) -> Result<()> {
        std::fs::create_dir_all(folder).at(folder)?;
        let names = [
            "scaling",
            "base",
            "scale",
            "loss",
            "inside_cost",
            "beyond_loss",
        ]
        .map(String::from);
        let mut table = vec![
            names
                .into_iter()
                .chain(self.band_names().map(|band| format!("band_{band}")))
                .collect(),
        ];
        for row in &self.rows {
            let losses = [row.loss, row.inside_cost, row.beyond_loss]
                .into_iter()
                .chain(row.bands.iter().copied());
            let settings = [
                row.scaling.clone(),
                row.base.to_string(),
                row.scale.to_string(),
            ];
            table.push(
                settings
                    .into_iter()
                    .chain(losses.map(|loss| format!("{loss:.5}")))
                    .collect(),
            );
        }
        files::write(&folder.join("context.csv"), report::csv(&table))?;
        files::write(&folder.join("context.svg"), self.loss_chart().svg()?)?;
        files::write(&folder.join("context.html"), self.page()?)
    }

    fn band_names(&self) -> impl Iterator<Item = String> {
        let count = self.rows.first().map_or(0, |row| row.bands.len());
        bands(self.seq_len, count).map(|band| format!("{}-{}", band.start, band.end - 1))
    }

    fn table(&self) -> Vec<Vec<String>> {
        let header = ["setting".to_owned()]
            .into_iter()
            .chain(self.band_names())
            .chain(["all", "cost inside"].map(String::from));
        let line = |row: &ContextRow| {
            let losses = row
                .bands
                .iter()
                .chain([&row.loss])
                .map(|loss| format!("{loss:.3}"));
            [row.label()]
                .into_iter()
                .chain(losses)
                .chain([format!("{:+.3}", row.inside_cost)])
                .collect()
        };
        [header.collect()]
            .into_iter()
            .chain(self.rows.iter().map(line))
            .collect()
    }

    /// The recommendation in words, and its flags.
    fn advice(&self) -> Option<(String, &str)> {
        let best = self.best()?;
        let mut text = if self.complete {
            String::new()
        } else {
            "The comparison is not finished. ".to_owned()
        };
        if let Some(restart) = self.rows.iter().find(|row| row.scaling == "restart") {
            text += &match restart.loss - best.loss {
                ..0.0 => format!(
                    "On this text, starting afresh every {} tokens is better than any scaling, by {:.3}: scale only if \
                     the model must see all of it at once. ",
                    self.trained_length,
                    best.loss - restart.loss
                ),
                gain => format!("The best setting beats starting afresh by {gain:.3}. "),
            };
        }
        text += &format!("Recommended for {} tokens:", self.seq_len);
        Some((
            text,
            if best.flags.is_empty() {
                "(no RoPE flags)"
            } else {
                &best.flags
            },
        ))
    }

    /// A line for each row that `points` gives any for.
    fn lines(&self, points: impl Fn(&ContextRow) -> Vec<(f64, f64)>) -> Vec<Series> {
        let all = self.rows.iter().enumerate().map(|(colour, row)| Series {
            name: row.label(),
            colour,
            points: points(row),
        });
        all.filter(|series| !series.points.is_empty()).collect()
    }

    /// The mean of `value` over each of about `count` bands of positions, placed at the band's
    /// middle.
    fn smoothed(&self, count: usize, value: impl Fn(usize) -> f64) -> Vec<(f64, f64)> {
        let point = |band: std::ops::Range<usize>| {
            ((band.start + band.end) as f64 / 2.0, mean(band.map(&value)))
        };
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
        self.by_position(
            "position (tokens)",
            "loss (nats)",
            self.lines(|row| self.smoothed(32, |at| row.losses[at])),
        )
    }

    fn page(&self) -> Result<String> {
        let Self {
            model,
            data,
            seq_len,
            trained_length,
            windows,
            ..
        } = self;
        let mut page = Page::new(&format!("RoPE scalings at {seq_len} tokens"));
        page.element(
            "p",
            &format!("Model: {model}, trained to {trained_length} tokens."),
        );
        page.element(
            "p",
            &format!("Text: the first {windows} x {seq_len} tokens of {data}."),
        );
        if let Some((text, flags)) = self.advice() {
            page.element("p", &text).element("pre", flags);
        }
        page.element("h2", "Mean loss by band of positions")
            .table(&self.table(), |_, _| None);
        page.chart(
            "Loss against position",
            "Lower is better. Some passages are harder than others under every setting.",
            &self.loss_chart(),
        )?;

        if let Some(best) = self.best() {
            let close = self.lines(|row| {
                if row.loss - best.loss < CLOSE {
                    self.smoothed(16, |at| row.losses[at] - best.losses[at])
                } else {
                    Vec::new()
                }
            });
            let caption = format!(
                "Each setting's loss minus that of {}, for those within {CLOSE} of it.",
                best.label()
            );
            page.chart(
                "The leaders, close up",
                &caption,
                &self.by_position("position (tokens)", "extra loss (nats)", close),
            )?;
        }

        let waves = |rope: &RotaryEncoding| -> Vec<(f64, f64)> {
            rope.frequencies(*seq_len)
                .iter()
                .enumerate()
                .map(|(pair, frequency)| (pair as f64, TAU / frequency))
                .collect()
        };
        let changed = |points: &dyn Fn(&RotaryEncoding) -> Vec<(f64, f64)>| {
            let colour = self
                .rows
                .iter()
                .position(|row| row.scaling == "none")
                .unwrap_or(self.rows.len());
            let mut all = self.lines(|row| {
                if row.rope.config() == self.unscaled.config() {
                    Vec::new()
                } else {
                    points(&row.rope)
                }
            });
            all.push(Series {
                name: "as trained".into(),
                colour,
                points: points(&self.unscaled),
            });
            all
        };
        let y_mark = Some((*trained_length as f64, "trained length"));
        let chart = Chart {
            x_label: "pair",
            y_label: "wavelength (tokens)",
            log_y: true,
            series: changed(&waves),
            y_mark,
            x_mark: None,
        };
        let caption = "Pairs above the dashed line made less than one turn in training, so a longer text brings them new angles.";
        page.chart("Wavelength of each pair, before and after", caption, &chart)?;

        let trained = waves(&self.unscaled);
        let slowing = |rope: &RotaryEncoding| -> Vec<(f64, f64)> {
            waves(rope)
                .into_iter()
                .zip(&trained)
                .map(|((pair, now), (_, then))| (pair, now / then))
                .collect()
        };
        let chart = Chart {
            x_label: "pair",
            y_label: "times slower",
            series: changed(&slowing),
            ..Chart::default()
        };
        page.chart(
            "How much each pair is slowed",
            "The same wavelengths, divided by those as trained.",
            &chart,
        )?;

        let decay = |rope: &RotaryEncoding| {
            let frequencies = rope.frequencies(*seq_len);
            let gain = rope.config().scaling.magnitude().powi(2);
            self.smoothed(16, |distance| {
                gain * mean(frequencies.iter().map(|f| (distance as f64 * f).cos()))
            })
        };
        let caption = "A query and a key whose elements are all equal. The score is 1 at distance 0 without scaling, \
                       and is averaged over each stretch of distances.";
        page.chart(
            "Score against distance",
            caption,
            &self.by_position("distance (tokens)", "relative score", changed(&decay)),
        )?;
        Ok(page.finish())
    }
}

impl fmt::Display for ContextReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(
            f,
            "Mean loss in nats by position; the model was trained to {} tokens.\n",
            self.trained_length
        )?;
        f.write_str(&report::aligned(&self.table()))?;
        self.advice()
            .map_or(Ok(()), |(text, flags)| writeln!(f, "\n{text}\n  {flags}"))
    }
}
