//! Scoring one text under each way of reaching a longer context.

use std::ops::Range;
use std::path::Path;
use std::str::FromStr;

use burn::config::Config;
use serde::{Deserialize, Serialize};

use super::mean;
use crate::data::DataOptions;
use crate::data::id;
use crate::error::{Error, ensure, invalid};
use crate::model::{RopeOverride, ScalingKind};
use crate::pretrained::Pretrained;
use crate::rope::{RopeScaling, RotaryEncoding, raised_base};
use crate::watcher::{Task, Watcher};

/// One way to read a text that is longer than the trained length.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Candidate {
    /// The model as it was loaded, with its own scaling. Written `own`.
    Own,
    /// A scaling, with the factor that reaches the length asked for. Written as its name.
    Scaling(ScalingKind),
    /// No scaling and this base. Written `base=500000`.
    Base(f64),
    /// A search for the best base. Written `base`.
    BaseSearch,
    /// No scaling, starting afresh at each multiple of the trained length. Written `restart`.
    Restart,
}

impl FromStr for Candidate {
    type Err = Error;

    fn from_str(text: &str) -> crate::Result<Self> {
        let base = text
            .strip_prefix("base=")
            .and_then(|base| base.parse().ok())
            .map(Self::Base);
        match text {
            "own" => Ok(Self::Own),
            "base" => Ok(Self::BaseSearch),
            "restart" => Ok(Self::Restart),
            _ => base.or(text.parse().ok().map(Self::Scaling)).ok_or_else(|| {
                invalid!(
                    "cannot compare {text:?}; choose none, linear, ntk, dynamic, yarn, llama3, base, \
                     base=N, restart or own"
                )
            }),
        }
    }
}

/// Settings for [`Pretrained::compare_scalings`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct ContextConfig {
    /// The length to reach, which must be more than the trained length.
    pub seq_len: usize,
    /// What to compare, if not none, restart, ntk, yarn, dynamic, linear and a search for the best
    /// base.
    pub compare: Option<Vec<Candidate>>,
    /// How many bases the search may score.
    #[config(default = 3)]
    pub search_budget: usize,
    /// How many windows of `seq_len` tokens to average over, if the text has so many.
    #[config(default = 1)]
    pub windows: usize,
    /// How many equal bands of positions to report.
    #[config(default = 4)]
    pub bands: usize,
    /// How to read the text, if not as UTF-8.
    pub data_options: Option<DataOptions>,
}

/// The losses under one [`Candidate`], in nats.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ContextRow {
    /// The candidate's name, such as `yarn` or `base`.
    pub scaling: String,
    /// The base, before any scaling.
    pub base: f64,
    /// The scaling's factor, or 1.
    pub scale: f64,
    /// The flags that select this row.
    pub flags: String,
    /// The mean over all positions.
    pub loss: f64,
    /// The mean in each band of positions.
    pub bands: Vec<f64>,
    /// What it adds to the loss inside the trained length, against no scaling.
    pub inside_cost: f64,
    /// The mean beyond the trained length.
    pub beyond_loss: f64,
    /// The loss at each position. It is NaN where a window starts.
    #[serde(skip)]
    pub(super) losses: Vec<f64>,
    #[serde(skip)]
    pub(super) rope: RotaryEncoding,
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
    /// One row for each candidate, and for each base that the search tried.
    pub rows: Vec<ContextRow>,
    /// The flags of the row with the lowest loss, leaving `restart` aside. Empty if that row needs
    /// none.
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

impl ContextReport {
    pub(super) fn best(&self) -> Option<&ContextRow> {
        self.rows
            .iter()
            .filter(|row| row.scaling != "restart")
            .min_by(|a, b| a.loss.total_cmp(&b.loss))
    }

    /// The next base to try: the one that NTK implies, then upwards while that helps, then into the
    /// wider gap beside the best. The loss is taken to have one dip in the logarithm of the base.
    fn next_base(&self, factor: f64) -> Option<f64> {
        let own = self.unscaled.config().base;
        let dim = self.unscaled.config().rotary_size();
        let raised = self
            .rows
            .iter()
            .filter(|row| ["ntk", "base"].contains(&&*row.scaling));
        let mut tried: Vec<(f64, f64)> = raised
            .map(|row| (raised_base(row.base, row.scale, dim), row.loss))
            .collect();
        tried.push((own, f64::INFINITY));
        tried.sort_by(|a, b| a.0.total_cmp(&b.0));
        let best = (0..tried.len()).min_by(|&a, &b| tried[a].1.total_cmp(&tried[b].1))?;
        let below = tried[best.saturating_sub(1)].0;
        let here = tried[best].0;
        let next = match tried.get(best + 1) {
            _ if tried.len() == 1 => raised_base(own, factor, dim),
            None => here * factor.max(2.0),
            Some(&(above, _)) => (here
                * if above / here >= 0.9 * here / below {
                    above
                } else {
                    below
                })
            .sqrt(),
        };
        let rounded: f64 = format!("{next:.2e}").parse().ok()?;
        tried
            .iter()
            .all(|(base, _)| (base / rounded - 1.0).abs() > 0.01)
            .then_some(rounded)
    }
}

/// Scores the same windows again and again, and keeps count for the progress bar.
struct Scorer<'a> {
    model: &'a Pretrained,
    windows: Vec<Vec<u32>>,
    done: u64,
    total: u64,
    watcher: &'a dyn Watcher,
}

impl Scorer<'_> {
    /// The loss at each of the first `len` positions, with the model starting afresh every `piece`
    /// tokens.
    fn losses(
        &mut self,
        change: RopeOverride,
        name: &str,
        len: usize,
        piece: usize,
    ) -> crate::Result<(Vec<f64>, RotaryEncoding)> {
        let config = change.apply(self.model.decoder.config())?;
        let rope = config.attention.rope_config();
        let decoder = self
            .model
            .decoder
            .clone()
            .with_rope(rope.clone(), config.max_length)?;
        let mut losses = vec![0.0; len];
        for window in &self.windows {
            for (tokens, losses) in window[..len].chunks(piece).zip(losses.chunks_mut(piece)) {
                let scores = decoder.log_probs_with(tokens, tokens.len(), &mut |more| {
                    self.watcher.advance(
                        Task::Score,
                        self.done + more as u64 + 1,
                        self.total,
                        name,
                    );
                    self.watcher.check()
                })?;
                self.done += tokens.len() as u64;
                losses[0] = f64::NAN;
                losses[1..]
                    .iter_mut()
                    .zip(scores)
                    .for_each(|(loss, score)| {
                        *loss -= f64::from(score) / self.windows.len() as f64
                    });
            }
        }
        Ok((losses, rope.init()?))
    }
}

impl Pretrained {
    /// Scores the start of a text under several RoPE settings. `on_row` sees the report after each
    /// row, so that it can be kept. If the watcher interrupts, the rows finished so far are
    /// returned.
    pub fn compare_scalings(
        &self,
        data: &Path,
        config: &ContextConfig,
        on_row: &mut dyn FnMut(&ContextReport) -> crate::Result<()>,
        watcher: &dyn Watcher,
    ) -> crate::Result<ContextReport> {
        let seq_len = config.seq_len;
        if let Some(note) = self.decoder.config().rope_layers_note() {
            watcher.note(&note);
        }
        let trained = self.decoder.config().trained_length();
        ensure!(
            seq_len > trained,
            "--seq-len {seq_len} is within the trained length of {trained}; ask for more than that"
        );
        ensure!(
            (1..=(seq_len / 2).min(64)).contains(&config.bands),
            "the number of bands must be from 1 to 64, and fit the length"
        );
        ensure!(
            config.search_budget <= 100,
            "the search budget must be at most 100 bases"
        );
        let corpus = self.corpus_to_score(
            data,
            config.data_options.as_ref(),
            seq_len,
            config.windows,
            watcher,
        )?;
        let whole = corpus
            .spans
            .iter()
            .filter(|span| span.len as usize >= seq_len);
        let windows: Vec<Vec<u32>> = whole
            .map(|&span| {
                corpus.tokens(span)[..seq_len]
                    .iter()
                    .copied()
                    .map(id)
                    .collect()
            })
            .collect();
        if windows.is_empty() {
            return Err(Error::file(
                data,
                format!(
                    "no text here has the {seq_len} tokens of one window ({})",
                    corpus.summary()
                ),
            ));
        }

        let own = self.decoder.config().attention.rope_config();
        let candidates = candidates(config, &own.scaling);
        let scaled = own.scaling != RopeScaling::None;
        let plain = RopeOverride::default().with_scaling(ScalingKind::None, 1.0);
        for candidate in &candidates {
            if let Candidate::Base(base) = candidate {
                plain.with_base(*base).apply(self.decoder.config())?;
            }
        }
        let mut report = ContextReport {
            model: self.name().to_owned(),
            data: data.display().to_string(),
            trained_length: trained,
            seq_len,
            windows: windows.len(),
            rows: Vec::new(),
            recommendation: None,
            complete: false,
            unscaled: own.clone().with_scaling(RopeScaling::None).init()?,
        };
        let has_baseline = matches!(
            candidates.first(),
            Some(Candidate::Scaling(ScalingKind::None) | Candidate::Restart)
        );
        let total = (windows.len()
            * (candidates.len() * seq_len + if has_baseline { 0 } else { trained }))
            as u64;
        let mut scorer = Scorer {
            model: self,
            windows,
            done: 0,
            total,
            watcher,
        };
        let factor = (seq_len as f64 / trained as f64 * 1e4).ceil() / 1e4;

        let score_all = || {
            let mut baseline = (!has_baseline)
                .then(|| scorer.losses(plain, "none", trained, trained))
                .transpose()?
                .map(|(l, _)| mean(l));
            for candidate in candidates {
                let (name, mut change) = match candidate {
                    Candidate::Own => ("own".to_owned(), RopeOverride::default()),
                    Candidate::Scaling(kind) => {
                        (kind.to_string(), plain.with_scaling(kind, factor))
                    }
                    Candidate::Restart => ("restart".to_owned(), plain),
                    Candidate::Base(base) => ("base".to_owned(), plain.with_base(base)),
                    Candidate::BaseSearch => match report.next_base(factor) {
                        Some(base) => ("base".to_owned(), plain.with_base(base)),
                        None => continue,
                    },
                };
                let piece = if candidate == Candidate::Restart {
                    trained
                } else {
                    seq_len
                };
                let (losses, rope) = scorer.losses(change, &name, seq_len, piece)?;
                change.scaling = change
                    .scaling
                    .filter(|&kind| scaled || kind != ScalingKind::None);
                let over = |range: Range<usize>| mean(losses[range].iter().copied());
                report.rows.push(ContextRow {
                    scaling: name,
                    base: rope.config().base,
                    scale: rope.config().scaling.factor(),
                    flags: change.to_string(),
                    loss: over(0..seq_len),
                    bands: bands(seq_len, config.bands).map(over).collect(),
                    inside_cost: over(0..trained) - *baseline.get_or_insert(over(0..trained)),
                    beyond_loss: over(trained..seq_len),
                    losses,
                    rope,
                });
                report.recommendation = report.best().map(|row| row.flags.clone());
                on_row(&report)?;
            }
            report.complete = true;
            on_row(&report)
        };
        match { score_all }() {
            Ok(()) | Err(Error::Interrupted) => Ok(report),
            Err(error) => Err(error),
        }
    }
}

/// What to score, in order: an unscaled row first where there is one, and the search last, once per
/// base.
fn candidates(config: &ContextConfig, own: &RopeScaling) -> Vec<Candidate> {
    use ScalingKind::{Dynamic, Linear, Ntk, Yarn};
    let mut all = config.compare.clone().unwrap_or_else(|| {
        let scalings = [ScalingKind::None, Ntk, Yarn, Dynamic, Linear].map(Candidate::Scaling);
        let own = (*own != RopeScaling::None).then_some(Candidate::Own);
        scalings
            .into_iter()
            .chain(own)
            .chain([Candidate::Restart, Candidate::BaseSearch])
            .collect()
    });
    let search = all
        .extract_if(.., |candidate| *candidate == Candidate::BaseSearch)
        .count()
        > 0;
    all.sort_by_key(|candidate| {
        !matches!(
            candidate,
            Candidate::Scaling(ScalingKind::None) | Candidate::Restart
        )
    });
    all.extend(std::iter::repeat_n(
        Candidate::BaseSearch,
        if search { config.search_budget } else { 0 },
    ));
    all
}
