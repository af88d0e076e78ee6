//! The figures of a comparison, their uncertainty, and what follows from them.

use std::iter::zip;
use std::ops::Range;

use serde::Serialize;

use super::config::Candidate;
use super::scorer::{Losses, NEEDLES};
use crate::eval::estimate::Estimate;
use crate::eval::needle::blind_guess;
use crate::model::ScalingKind;
use crate::rope::{RotaryEncoding, raised_base};

/// From this many windows on, each window is one sample.
pub(super) const ENOUGH_WINDOWS: usize = 5;
/// With fewer, the positions are cut into stretches, which are dealt in turn to this many samples.
/// Every sample then covers early and late positions alike.
const SAMPLES: usize = 16;
const STRETCHES_IN_A_SAMPLE: usize = 8;

/// The figures under one [`Candidate`], in nats. A *margin* is half of a 95%
/// confidence interval.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ContextRow {
    /// The candidate's name, such as `yarn` or `base`.
    pub scaling: String,
    /// The base, before any scaling.
    pub base: f64,
    /// The scaling's factor, or 1.
    pub scale: f64,
    /// The flags that select this row. For `restart` and `sliding-window` they give its RoPE alone.
    pub flags: String,
    /// The mean over all positions.
    pub loss: f64,
    /// The margin of `loss`.
    pub loss_margin: f64,
    /// The mean in each band of positions.
    pub bands: Vec<f64>,
    /// The margins of `bands`.
    pub band_margins: Vec<f64>,
    /// What it adds to the loss inside the trained length, against no scaling.
    pub inside_cost: f64,
    /// The margin of `inside_cost`.
    pub inside_cost_margin: f64,
    /// The mean beyond the trained length.
    pub beyond_loss: f64,
    /// The margin of `beyond_loss`.
    pub beyond_loss_margin: f64,
    /// `loss`, less the lowest of the rows that flags select.
    pub gap: f64,
    /// The margin of `gap`. Both rows scored the same tokens, so it is far below `loss_margin`.
    pub gap_margin: f64,
    /// Whether `gap` is within its margin of zero.
    pub tied: bool,
    /// What a hidden five-digit key costs when it is asked for, on average. A blind guess costs 11.4.
    pub recall: Option<f64>,
    /// The margin of `recall`.
    pub recall_margin: Option<f64>,
    /// `recall` for each of the report's `recall_depths`.
    pub recall_by_depth: Vec<f64>,
    #[serde(skip)]
    pub(super) measured: Measured,
}

/// What was scored under one candidate.
#[derive(Clone, Debug)]
pub(super) struct Measured {
    pub(super) candidate: Candidate,
    pub(super) rope: RotaryEncoding,
    pub(super) losses: Losses,
    /// The nats of each key, window by window.
    pub(super) key_losses: Vec<f64>,
}

impl Measured {
    /// The cost of a key. It is NaN if recall was not measured.
    pub(super) fn recall(&self) -> Estimate {
        Estimate::of(self.key_losses.iter().copied())
    }

    /// The cost of the keys at the depth with this index.
    pub(super) fn recall_at(&self, depth: usize) -> Estimate {
        let keys = self.key_losses.iter().copied();
        Estimate::of(keys.skip(depth).step_by(NEEDLES.len()))
    }
}

/// The rows that have been scored so far.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ContextReport {
    /// The model's name.
    pub model: String,
    /// The text's path.
    pub data: String,
    /// The length before any scaling.
    pub trained_length: usize,
    /// The length that was scored.
    pub seq_len: usize,
    /// How many windows each row is the mean of.
    pub windows: usize,
    /// Where the keys were hidden, as shares of a window. Empty if recall was not measured.
    pub recall_depths: Vec<f64>,
    /// One row for each candidate, and for each base that the search tried.
    pub rows: Vec<ContextRow>,
    /// The flags of a row that ties for the lowest loss, leaving `restart` and `sliding-window`
    /// aside. Clearly better recall breaks a tie, and then the least change. Empty if that row
    /// needs no flags.
    pub recommendation: Option<String>,
    /// False until every row is there.
    pub complete: bool,
    #[serde(skip)]
    pub(super) unscaled: RotaryEncoding,
}

/// `count` nearly equal parts of `0..len`.
pub(super) fn bands(len: usize, count: usize) -> impl Iterator<Item = Range<usize>> {
    (0..count).map(move |band| band * len / count..(band + 1) * len / count)
}

/// The mean of `value(window, position)` over `positions` of each window.
fn estimate(
    windows: usize,
    positions: Range<usize>,
    value: impl Fn(usize, usize) -> f64,
) -> Estimate {
    let stretch = positions.len().div_ceil(SAMPLES * STRETCHES_IN_A_SAMPLE);
    let mut values = Vec::new();
    for window in 0..windows {
        for position in positions.clone() {
            let sample = if windows >= ENOUGH_WINDOWS {
                window
            } else {
                position / stretch % SAMPLES
            };
            values.push((sample, value(window, position)));
        }
    }
    Estimate::of_groups(values)
}

fn mean_loss(losses: &Losses, positions: Range<usize>) -> Estimate {
    estimate(losses.len(), positions, |window, at| losses[window][at])
}

/// How much higher `losses` are than `other`, token by token.
fn excess(losses: &Losses, other: &Losses, positions: Range<usize>) -> Estimate {
    estimate(losses.len(), positions, |window, at| {
        losses[window][at] - other[window][at]
    })
}

impl ContextRow {
    /// Whether it is a baseline that truncates the context, which no flag does.
    pub(super) fn truncates(&self) -> bool {
        matches!(
            self.measured.candidate,
            Candidate::Restart | Candidate::SlidingWindow
        )
    }

    pub(super) fn is(&self, kind: ScalingKind) -> bool {
        self.measured.candidate == Candidate::Scaling(kind)
    }

    /// Its name in the tables and charts, such as `yarn x4`.
    pub fn label(&self) -> String {
        let name = &self.scaling;
        let is_scaled = self.measured.rope.config().scaling.is_scaled();
        match self.measured.candidate {
            Candidate::Base(_) | Candidate::BaseSearch => format!("base {}", self.base),
            _ if !is_scaled => name.clone(),
            Candidate::Scaling(ScalingKind::SelfExtend) => format!("own + {name}"),
            _ => format!("{name} x{}", self.scale),
        }
    }

    /// Whether its keys cost less than a blind guess.
    pub(super) fn recalls(&self) -> bool {
        self.recall.is_some_and(|nats| nats < blind_guess())
    }

    /// How much higher its loss is than `other`'s.
    pub(super) fn behind(&self, other: &Self) -> Estimate {
        let losses = &self.measured.losses;
        excess(losses, &other.measured.losses, 0..losses[0].len())
    }

    /// How much more its keys cost than `other`'s.
    fn recall_behind(&self, other: &Self) -> Estimate {
        let pairs = zip(&self.measured.key_losses, &other.measured.key_losses);
        Estimate::of(pairs.map(|(own, other)| own - other))
    }

    /// Lower for a smaller change: none at all, then to far positions alone, then any other.
    fn rank(&self) -> usize {
        if self.flags.is_empty() || self.measured.candidate == Candidate::Own {
            0
        } else if self.is(ScalingKind::SelfExtend) {
            1
        } else {
            2
        }
    }
}

impl ContextReport {
    /// Adds a row, and weighs all rows again. `baseline` has the losses with no scaling.
    pub(super) fn add(
        &mut self,
        flags: String,
        measured: Measured,
        baseline: &Losses,
        band_count: usize,
    ) {
        let losses = &measured.losses;
        let all = mean_loss(losses, 0..self.seq_len);
        let inside_cost = excess(losses, baseline, 0..self.trained_length);
        let beyond = mean_loss(losses, self.trained_length..self.seq_len);
        let by_band = bands(self.seq_len, band_count).map(|band| mean_loss(losses, band));
        let by_band = Vec::from_iter(by_band);
        let recall = (!measured.key_losses.is_empty()).then(|| measured.recall());
        let by_depth = (0..self.recall_depths.len()).map(|depth| measured.recall_at(depth).mean);
        self.rows.push(ContextRow {
            scaling: measured.candidate.name(),
            base: measured.rope.config().base,
            scale: measured.rope.config().scaling.factor(),
            flags,
            loss: all.mean,
            loss_margin: all.margin,
            bands: by_band.iter().map(|band| band.mean).collect(),
            band_margins: by_band.iter().map(|band| band.margin).collect(),
            inside_cost: inside_cost.mean,
            inside_cost_margin: inside_cost.margin,
            beyond_loss: beyond.mean,
            beyond_loss_margin: beyond.margin,
            gap: 0.0,
            gap_margin: 0.0,
            tied: true,
            recall: recall.map(|recall| recall.mean),
            recall_margin: recall.map(|recall| recall.margin),
            recall_by_depth: by_depth.collect(),
            measured,
        });
        self.weigh();
    }

    fn weigh(&mut self) {
        let Some(lowest) = self.lowest() else {
            return;
        };
        let gaps = Vec::from_iter(self.rows.iter().map(|row| row.behind(lowest)));
        for (row, gap) in self.rows.iter_mut().zip(gaps) {
            row.gap = gap.mean;
            row.gap_margin = gap.margin;
            row.tied = !gap.excludes_zero();
        }
        self.recommendation = self.recommended().map(|row| row.flags.clone());
    }

    /// The row with the lowest loss, among those that flags select if there are any.
    pub(super) fn lowest(&self) -> Option<&ContextRow> {
        self.rows.iter().min_by(|a, b| {
            let truncating_last = a.truncates().cmp(&b.truncates());
            truncating_last.then(a.loss.total_cmp(&b.loss))
        })
    }

    /// The rows that flags select, and that the loss cannot tell from the lowest.
    pub(super) fn leaders(&self) -> Vec<&ContextRow> {
        Vec::from_iter(self.rows.iter().filter(|row| row.tied && !row.truncates()))
    }

    pub(super) fn recommended(&self) -> Option<&ContextRow> {
        let leaders = self.leaders();
        let recalls_well = |row: &&ContextRow| {
            let others = leaders.iter().filter(|other| other.recalls());
            let mut gaps = others.map(|other| row.recall_behind(other));
            !gaps.any(Estimate::is_positive)
        };
        let contenders = leaders.iter().copied().filter(recalls_well);
        contenders.min_by(|a, b| a.rank().cmp(&b.rank()).then(a.loss.total_cmp(&b.loss)))
    }

    /// The best of the rows that truncate the context.
    pub(super) fn best_truncating(&self) -> Option<&ContextRow> {
        let truncating = self.rows.iter().filter(|row| row.truncates());
        truncating.min_by(|a, b| a.loss.total_cmp(&b.loss))
    }

    /// The next base to try: the one that NTK implies, then upwards while that helps, then into the
    /// wider gap beside the best. The loss is taken to have one dip in the logarithm of the base.
    pub(super) fn next_base(&self, factor: f64) -> Option<f64> {
        let own = self.unscaled.config().base;
        let dim = self.unscaled.config().rotary_size();
        let is_raised = |row: &&ContextRow| row.scaling == "ntk" || row.scaling == "base";
        let trial = |row: &ContextRow| (raised_base(row.base, row.scale, dim), row.loss);
        let mut tried = Vec::from_iter(self.rows.iter().filter(is_raised).map(trial));
        tried.push((own, f64::INFINITY));
        tried.sort_by(|a, b| a.0.total_cmp(&b.0));
        let best = (0..tried.len()).min_by(|&a, &b| tried[a].1.total_cmp(&tried[b].1))?;
        let below = tried[best.saturating_sub(1)].0;
        let here = tried[best].0;
        let next = match tried.get(best + 1) {
            _ if tried.len() == 1 => raised_base(own, factor, dim),
            None => here * factor.max(2.0),
            Some(&(above, _)) if above / here >= 0.9 * here / below => (here * above).sqrt(),
            Some(_) => (here * below).sqrt(),
        };
        let rounded: f64 = format!("{next:.2e}").parse().ok()?;
        let is_new = |(base, _): &(f64, f64)| (base / rounded - 1.0).abs() > 0.01;
        tried.iter().all(is_new).then_some(rounded)
    }
}
