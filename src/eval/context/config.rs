//! What a comparison covers.

use std::str::FromStr;

use burn::config::Config;
use serde::{Deserialize, Serialize};

use crate::data::DataOptions;
use crate::error::{Error, Setting, ensure, invalid};
use crate::model::{DecoderConfig, ScalingKind};
use crate::rope::RopeScaling;

/// The FLOPs that one row may spend on further windows. Two cores take about half a minute.
const CHEAP_FLOPS: f64 = 5e12;
const MOST_WINDOWS: usize = 32;

/// One way to read a text that is longer than the trained length.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Candidate {
    /// The model as it was loaded, with its own scaling. Written `own`.
    Own,
    /// A scaling, with any factor that it needs to reach the length asked for. Written as its name.
    Scaling(ScalingKind),
    /// No scaling and this base. Written `base=500000`.
    Base(f64),
    /// A search for the best base. Written `base`.
    BaseSearch,
    /// No scaling, starting afresh at each multiple of the trained length. Written `restart`.
    Restart,
    /// No scaling. Past the trained length a token sees only the last seven eighths of that length,
    /// and the first four tokens. Written `sliding-window`.
    SlidingWindow,
}

impl FromStr for Candidate {
    type Err = Error;

    fn from_str(text: &str) -> crate::Result<Self> {
        if let Some(Ok(base)) = text.strip_prefix("base=").map(str::parse) {
            return Ok(Self::Base(base));
        }
        let named = [
            Self::Own,
            Self::BaseSearch,
            Self::Restart,
            Self::SlidingWindow,
        ];
        let named = named.into_iter().find(|own| own.name() == text);
        named.or(text.parse().ok().map(Self::Scaling)).ok_or_else(|| {
            invalid!(
                "cannot compare {text:?}; choose none, sliding-window, self-extend, linear, ntk, dynamic, yarn, \
                 llama3, base, base=N, restart or own"
            )
        })
    }
}

impl Candidate {
    /// Its name in a report, which leaves out any base.
    pub(super) fn name(self) -> String {
        match self {
            Self::Own => "own".into(),
            Self::Scaling(kind) => kind.to_string(),
            Self::Base(_) | Self::BaseSearch => "base".into(),
            Self::Restart => "restart".into(),
            Self::SlidingWindow => "sliding-window".into(),
        }
    }

    /// Whether it is the unscaled model inside the trained length.
    pub(super) fn is_baseline(self) -> bool {
        matches!(
            self,
            Self::Scaling(ScalingKind::None) | Self::Restart | Self::SlidingWindow
        )
    }
}

/// Settings for [`Pretrained::compare_scalings`](crate::Pretrained::compare_scalings).
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct ContextConfig {
    /// The length to reach, which must be more than the trained length.
    pub seq_len: usize,
    /// What to compare, if not none, sliding-window, restart, self-extend, ntk, yarn, dynamic,
    /// linear and a search for the best base.
    pub compare: Option<Vec<Candidate>>,
    /// How many bases the search may score.
    #[config(default = 3)]
    pub search_budget: usize,
    /// How many windows of `seq_len` tokens to average over, if the text has so many. 0 takes as
    /// many as are cheap for this model and length, from 1 to 32.
    #[config(default = 0)]
    pub windows: usize,
    /// How many equal bands of positions to report.
    #[config(default = 4)]
    pub bands: usize,
    /// How to read the text, if not as UTF-8.
    pub data_options: Option<DataOptions>,
    /// Recall is measured unless this is false, which halves the time.
    pub recall: Option<bool>,
}

impl ContextConfig {
    pub(super) fn check(&self, trained_length: usize) -> crate::Result<()> {
        let seq_len = self.seq_len;
        ensure!(
            seq_len > trained_length,
            "{} {seq_len} is within the trained length of {trained_length}; ask for more than that";
            Setting::SeqLen
        );
        ensure!(
            (1..=(seq_len / 2).min(64)).contains(&self.bands),
            "the number of bands must be from 1 to 64, and fit the length"
        );
        ensure!(
            self.search_budget <= 100,
            "the search budget must be at most 100 bases"
        );
        Ok(())
    }

    /// The most windows to score.
    pub(super) fn window_limit(&self, model: &DecoderConfig) -> usize {
        if self.windows > 0 {
            return self.windows;
        }
        let tokens = self.seq_len as f64;
        let head_width = model.attention.heads * model.attention.head_size();
        let in_matmuls = 2.0 * model.parameters() as f64;
        let in_attention = 2.0 * (model.layers * head_width) as f64 * tokens;
        let cheap = CHEAP_FLOPS / (tokens * (in_matmuls + in_attention));
        (cheap as usize).clamp(1, MOST_WINDOWS)
    }

    /// What to score, in order: an unscaled row first where there is one, and the search last, once
    /// per base.
    pub(super) fn candidates(&self, own: &RopeScaling) -> Vec<Candidate> {
        let mut all = self.compare.clone().unwrap_or(usual_candidates(own));
        let searches = all.contains(&Candidate::BaseSearch);
        all.retain(|candidate| *candidate != Candidate::BaseSearch);
        all.sort_by_key(|candidate| !candidate.is_baseline());
        if searches {
            all.extend(vec![Candidate::BaseSearch; self.search_budget]);
        }
        all
    }
}

fn usual_candidates(own: &RopeScaling) -> Vec<Candidate> {
    use Candidate::{BaseSearch, Restart, SlidingWindow};
    use ScalingKind::{Dynamic, Linear, Ntk, SelfExtend, Yarn};
    let scalings = [ScalingKind::None, SelfExtend, Ntk, Yarn, Dynamic, Linear];
    let suited = scalings.into_iter().filter(|kind| kind.suits(own));
    let mut all = Vec::from_iter(suited.map(Candidate::Scaling));
    if own.is_scaled() {
        all.push(Candidate::Own);
    }
    all.extend([SlidingWindow, Restart, BaseSearch]);
    all
}
