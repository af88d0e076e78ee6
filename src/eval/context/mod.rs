//! Scoring one text under each way of reaching a longer context.

mod config;
mod page;
mod report;
mod scorer;
mod tables;

use std::path::Path;

pub use config::{Candidate, ContextConfig};
pub use report::{ContextReport, ContextRow};

use self::report::Measured;
use self::scorer::{Losses, NEEDLES, Scorer};
use crate::error::{Error, Result};
use crate::eval::needle::{self, Needle, Quiz};
use crate::model::{Decoder, RopeOverride, ScalingKind};
use crate::pretrained::Pretrained;
use crate::rope::SelfExtend;
use crate::watcher::Watcher;

impl Pretrained {
    /// Scores the start of a text under several RoPE settings. `on_row` sees the report after each
    /// row, so that it can be kept. If the watcher interrupts, the rows finished so far are
    /// returned.
    pub fn compare_scalings(
        &self,
        data: &Path,
        config: &ContextConfig,
        on_row: &mut dyn FnMut(&ContextReport) -> Result<()>,
        watcher: &dyn Watcher,
    ) -> Result<ContextReport> {
        let model = self.decoder.config();
        if let Some(note) = model.rope_layers_note() {
            watcher.note(&note);
        }
        config.check(model.trained_length())?;
        let own = model.attention.rope_config();
        let candidates = config.candidates(&own.scaling);
        for candidate in &candidates {
            match *candidate {
                Candidate::Base(base) => unscaled().with_base(base).apply(model)?,
                Candidate::Scaling(kind) => unscaled().with_scaling(kind, 2.0).apply(model)?,
                _ => continue,
            };
        }
        let (options, limit) = (config.data_options.as_ref(), config.window_limit(model));
        let windows = self.whole_windows(data, options, config.seq_len, limit, watcher)?;
        let quizzes = self.quizzes(&windows, config, watcher)?;

        let mut recall_depths = Vec::new();
        if !quizzes.is_empty() {
            recall_depths.extend(NEEDLES.map(|(_, depth)| depth));
        }
        let report = ContextReport {
            model: self.name().to_owned(),
            data: data.display().to_string(),
            trained_length: model.trained_length(),
            seq_len: config.seq_len,
            windows: windows.len(),
            recall_depths,
            rows: Vec::new(),
            recommendation: None,
            complete: false,
            unscaled: own.clone().with_scaling(own.scaling.unscaled()).init()?,
        };
        let mut comparison = Comparison {
            model: &self.decoder,
            loaded_with: self.rope_changes,
            bands: config.bands,
            scorer: Scorer {
                done: 0,
                total: candidates.len() * (windows.len() + quizzes.len()) * config.seq_len,
                windows,
                quizzes,
                watcher,
            },
            baseline: None,
            report,
        };
        match comparison.run(candidates, on_row) {
            Ok(()) | Err(Error::Interrupted) => Ok(comparison.report),
            Err(error) => Err(error),
        }
    }

    /// One for each window, or none.
    fn quizzes(
        &self,
        windows: &[Vec<u32>],
        config: &ContextConfig,
        watcher: &dyn Watcher,
    ) -> Result<Vec<Quiz>> {
        if config.recall == Some(false) {
            return Ok(Vec::new());
        }
        let mut quizzes = Vec::new();
        for (seed, window) in (0..).zip(windows) {
            let mut needles = Vec::new();
            for ((name, depth), key) in NEEDLES.into_iter().zip(needle::keys(seed)) {
                needles.push(Needle::new(name, &key, depth));
            }
            let Some(quiz) = Quiz::new(&self.tokenizer, window, &needles)? else {
                let seq_len = config.seq_len;
                watcher.note(&format!(
                    "recall is not measured: {seq_len} tokens are too few to hide three keys in"
                ));
                return Ok(Vec::new());
            };
            quizzes.push(quiz);
        }
        Ok(quizzes)
    }
}

fn unscaled() -> RopeOverride {
    RopeOverride::default().with_scaling(ScalingKind::None, 1.0)
}

struct Comparison<'a> {
    model: &'a Decoder,
    loaded_with: RopeOverride,
    bands: usize,
    scorer: Scorer<'a>,
    /// The losses with no scaling, inside the trained length at least.
    baseline: Option<Losses>,
    report: ContextReport,
}

impl Comparison<'_> {
    fn run(
        &mut self,
        candidates: Vec<Candidate>,
        on_row: &mut dyn FnMut(&ContextReport) -> Result<()>,
    ) -> Result<()> {
        if !candidates.iter().any(|candidate| candidate.is_baseline()) {
            let trained = self.report.trained_length;
            self.scorer.total += self.report.windows * trained;
            let model = self.changed(unscaled())?;
            self.baseline = Some(self.scorer.losses(&model, "none", trained, trained)?);
        }
        for candidate in candidates {
            if let Some(change) = self.change(candidate) {
                self.add_row(candidate, change)?;
                on_row(&self.report)?;
            }
        }
        self.report.complete = true;
        on_row(&self.report)
    }

    /// A candidate's change to RoPE. A search that has ended has none.
    fn change(&self, candidate: Candidate) -> Option<RopeOverride> {
        let ratio = self.report.seq_len as f64 / self.report.trained_length as f64;
        let factor = (ratio * 1e4).ceil() / 1e4;
        let as_loaded = RopeOverride::default();
        Some(match candidate {
            Candidate::Own => as_loaded,
            Candidate::Scaling(ScalingKind::SelfExtend) => {
                match self.model.config().attention.self_extend {
                    Some(rule) => rule.as_override(),
                    None => as_loaded.with_self_extend(None),
                }
            }
            Candidate::Scaling(kind) => as_loaded.with_scaling(kind, factor),
            Candidate::Restart | Candidate::SlidingWindow => unscaled(),
            Candidate::Base(base) => unscaled().with_base(base),
            Candidate::BaseSearch => unscaled().with_base(self.report.next_base(factor)?),
        })
    }

    fn changed(&self, change: RopeOverride) -> Result<Decoder> {
        let mut model = self.model.clone();
        model.override_rope(&change)?;
        Ok(model)
    }

    fn add_row(&mut self, candidate: Candidate, change: RopeOverride) -> Result<()> {
        let name = &candidate.name();
        let seq_len = self.report.seq_len;
        let trained = self.report.trained_length;
        let mut model = self.changed(change)?;
        if candidate == Candidate::SlidingWindow {
            let window = SelfExtend::widest_window(trained);
            let rule = SelfExtend::new(trained, window, trained).with_sees_far_keys(false);
            model = model.with_self_extend(Some(rule))?;
        }
        let piece = match candidate {
            Candidate::Restart => trained,
            _ => seq_len,
        };
        let measured = Measured {
            candidate,
            rope: model.config().attention.rope_config().init()?,
            losses: self.scorer.losses(&model, name, seq_len, piece)?,
            key_losses: self.scorer.recall(&model, name, piece)?,
        };
        let flags = self.flags(change);
        let baseline = self.baseline.get_or_insert_with(|| measured.losses.clone());
        self.report.add(flags, measured, baseline, self.bands);
        Ok(())
    }

    /// The flags for `change`, with those that the model was loaded with and that it keeps. There is
    /// none to remove a scaling that the model does not have.
    fn flags(&self, mut change: RopeOverride) -> String {
        match change.scaling {
            None => change = self.loaded_with,
            Some(ScalingKind::SelfExtend | ScalingKind::None) => {
                change.max_length = self.loaded_with.max_length;
            }
            Some(_) => {}
        }
        change.base = change.base.or(self.loaded_with.base);
        let attention = &self.model.config().attention;
        let is_plain =
            !attention.rope_config().scaling.is_scaled() && attention.self_extend.is_none();
        if is_plain
            && self.loaded_with.scaling.is_none()
            && change.scaling == Some(ScalingKind::None)
        {
            change.scaling = None;
        }
        change.to_string()
    }
}
