//! A comparison in tables and in words.

use std::fmt;

use super::report::{ContextReport, ContextRow, ENOUGH_WINDOWS, bands};
use crate::eval::estimate::Estimate;
use crate::eval::needle::blind_guess;
use crate::report;

/// The first row is the header.
type Table = Vec<Vec<String>>;

fn figure(mean: f64, margin: f64) -> Estimate {
    Estimate { mean, margin }
}

impl ContextReport {
    fn band_names(&self) -> impl Iterator<Item = String> {
        let count = self.rows.first().map_or(0, |row| row.bands.len());
        bands(self.seq_len, count).map(|band| format!("{}-{}", band.start, band.end - 1))
    }

    fn depth_names(&self) -> impl Iterator<Item = String> {
        let percent = |depth: &f64| format!("{:.0}", 100.0 * depth);
        self.recall_depths.iter().map(percent)
    }

    /// A line for each row, under `columns`.
    fn table(&self, columns: Vec<String>, cells: impl Fn(&ContextRow) -> Vec<String>) -> Table {
        let mut table = vec![[vec!["setting".to_owned()], columns].concat()];
        for row in &self.rows {
            table.push([vec![row.label()], cells(row)].concat());
        }
        table
    }

    /// The tables for a reader, each with its caption.
    pub(super) fn tables(&self) -> Vec<(String, Table)> {
        let mut tables = vec![self.summary_table(), self.band_table()];
        if !self.recall_depths.is_empty() {
            tables.push(self.recall_table());
        }
        tables
    }

    fn summary_table(&self) -> (String, Table) {
        let columns = ["all", "cost inside", "beyond", "against the leader"];
        let mut columns = columns.map(String::from).to_vec();
        if !self.recall_depths.is_empty() {
            columns.push("recall".into());
        }
        let lowest = self.lowest();
        let table = self.table(columns, |row| {
            let gap = figure(row.gap, row.gap_margin);
            let mut cells = vec![
                format!("{:.3}", figure(row.loss, row.loss_margin)),
                format!("{:+.3}", figure(row.inside_cost, row.inside_cost_margin)),
                format!("{:.3}", figure(row.beyond_loss, row.beyond_loss_margin)),
            ];
            cells.push(if lowest.is_some_and(|lowest| std::ptr::eq(lowest, row)) {
                "leader".into()
            } else if row.tied {
                format!("tie: {gap:+.3}")
            } else {
                format!("{gap:+.3}")
            });
            if !self.recall_depths.is_empty() {
                cells.push(format!("{:.1}", row.measured.recall()));
            }
            cells
        });
        let caption = format!(
            "Mean loss in nats, with 95% margins. The model was trained to {} tokens. The leader has the lowest loss \
             of the rows that read the whole text.",
            self.trained_length
        );
        (caption, table)
    }

    fn band_table(&self) -> (String, Table) {
        let table = self.table(self.band_names().collect(), |row| {
            let bands = row.bands.iter().zip(&row.band_margins);
            Vec::from_iter(bands.map(|(&loss, &margin)| format!("{:.3}", figure(loss, margin))))
        });
        ("Loss by position.".into(), table)
    }

    fn recall_table(&self) -> (String, Table) {
        let columns = self.depth_names().map(|depth| format!("key at {depth}%"));
        let table = self.table(columns.collect(), |row| {
            let depths = 0..self.recall_depths.len();
            Vec::from_iter(depths.map(|depth| format!("{:.1}", row.measured.recall_at(depth))))
        });
        let caption = format!(
            "Recall: the nats that a hidden five-digit key costs at the end. A blind guess costs {:.1}.",
            blind_guess()
        );
        (caption, table)
    }

    /// Every figure, for a program.
    pub(super) fn csv(&self) -> String {
        let mut header = Vec::from(["scaling", "base", "scale"].map(String::from));
        header.extend(["loss", "inside_cost", "beyond_loss"].map(String::from));
        header.extend(self.band_names().map(|band| format!("band_{band}")));
        header.extend(["gap", "recall"].map(String::from));
        let margins = Vec::from_iter(header[3..].iter().map(|name| format!("{name}_margin")));
        header.extend(margins);
        header.extend(self.depth_names().map(|depth| format!("recall_at_{depth}")));

        let mut table = vec![header];
        for row in &self.rows {
            let recall = row.measured.recall();
            let mut numbers = vec![row.loss, row.inside_cost, row.beyond_loss];
            numbers.extend(&row.bands);
            numbers.extend([row.gap, recall.mean]);
            numbers.extend([
                row.loss_margin,
                row.inside_cost_margin,
                row.beyond_loss_margin,
            ]);
            numbers.extend(&row.band_margins);
            numbers.extend([row.gap_margin, recall.margin]);
            numbers.extend(&row.recall_by_depth);
            let mut line = vec![
                row.scaling.clone(),
                row.base.to_string(),
                row.scale.to_string(),
            ];
            for number in numbers {
                line.push(if number.is_nan() {
                    String::new()
                } else {
                    format!("{number:.5}")
                });
            }
            table.push(line);
        }
        report::csv(&table)
    }

    /// What the figures show, a sentence or two at a time, and the flags to use.
    pub(super) fn advice(&self) -> Option<(Vec<String>, &str)> {
        let best = self.recommended()?;
        let mut lines = Vec::new();
        if !self.complete {
            lines.push("The comparison is not finished.".to_owned());
        }
        if self.windows < ENOUGH_WINDOWS {
            let plural = if self.windows == 1 { "" } else { "s" };
            lines.push(format!(
                "With {} window{plural}, the margins speak for this stretch of the text alone.",
                self.windows
            ));
        }
        let leaders = Vec::from_iter(self.leaders().into_iter().map(ContextRow::label));
        if leaders.len() > 1 {
            lines.push(format!("The loss is a tie between {}.", leaders.join(", ")));
        }
        if !self.recall_depths.is_empty() && !self.rows.iter().any(ContextRow::recalls) {
            lines.push("No setting recalls the keys better than a blind guess.".to_owned());
        }
        if let Some(baseline) = self.best_truncating() {
            lines.push(against_truncating(best, baseline));
        }
        lines.push(format!("Recommended for {} tokens:", self.seq_len));
        let flags = match best.flags.as_str() {
            "" => "(no RoPE flags)",
            flags => flags,
        };
        Some((lines, flags))
    }
}

fn against_truncating(best: &ContextRow, baseline: &ContextRow) -> String {
    let name = best.label();
    let truncating = format!("truncating the context ({})", baseline.label());
    let lead = baseline.behind(best);
    if lead.is_positive() {
        format!("On loss, {name} beats {truncating} by {lead:.3}.")
    } else if lead.excludes_zero() {
        let cost = best.behind(baseline);
        format!(
            "On loss, {truncating} beats {name} by {cost:.3}: read it whole only if the model must see all of it at once."
        )
    } else {
        format!("On loss, {name} ties with {truncating}.")
    }
}

impl fmt::Display for ContextReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (caption, table) in self.tables() {
            writeln!(f, "{caption}\n\n{}", report::aligned(&table))?;
        }
        if let Some((lines, flags)) = self.advice() {
            writeln!(f, "{}\n  {flags}", lines.join("\n"))?;
        } else if self.complete {
            writeln!(f, "No row reads the whole text, so none is recommended.")?;
        }
        Ok(())
    }
}
