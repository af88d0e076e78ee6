//! Ways to change the frequencies for a longer context, as pure functions in f64.

use std::f64::consts::TAU;
use std::fmt;

use burn::config::Config;
use serde::{Deserialize, Serialize};

use crate::error::ensure;

/// How the frequencies of RoPE are changed to reach past the trained length.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
#[non_exhaustive]
pub enum RopeScaling {
    /// The frequencies as trained.
    None,
    /// Position interpolation: every frequency is divided by `factor`.
    Linear {
        /// How many times longer the context becomes.
        factor: f64,
    },
    /// Raises the base to `base * factor^(d/(d-2))`: the slowest pair slows by `factor`, and the
    /// fastest not at all.
    Ntk {
        /// How many times longer the context becomes.
        factor: f64,
    },
    /// [`RopeScaling::Ntk`] by an amount that grows with the sequence, and by none up to the
    /// original length.
    DynamicNtk {
        /// How fast the amount grows.
        factor: f64,
        /// The trained length.
        original_length: usize,
    },
    /// Interpolates the slow pairs, keeps the fast ones, and sharpens attention.
    Yarn(Yarn),
    /// Interpolates the slow pairs and keeps the fast ones, as Llama 3.1 does.
    Llama3(Llama3),
    /// A divisor for each pair, from one list up to the original length and from another beyond it.
    LongRope(LongRope),
    /// Only the fastest pairs rotate, as in Gemma 4. Unlike under
    /// [`rotary_dim`](crate::RotaryEncodingConfig::rotary_dim), they keep the frequencies and the partners
    /// that they have in a whole head.
    Proportional {
        /// The share of the pairs that rotate.
        fraction: f64,
        /// What their frequencies are divided by, as under [`RopeScaling::Linear`].
        factor: f64,
    },
}

/// Settings for [`RopeScaling::Yarn`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct Yarn {
    /// How many times longer the context becomes.
    pub factor: f64,
    /// The trained length.
    pub original_length: usize,
    /// Pairs that make more turns than this in the trained length are kept.
    #[config(default = 32.0)]
    pub beta_fast: f64,
    /// Pairs that make fewer turns than this in the trained length are interpolated.
    #[config(default = 1.0)]
    pub beta_slow: f64,
    /// Whether the blend between the two starts and ends on whole pairs.
    #[config(default = true)]
    pub truncate: bool,
    /// What cos and sin are multiplied by, if not `0.1 ln(factor) + 1`.
    pub magnitude: Option<f64>,
}

/// Settings for [`RopeScaling::Llama3`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct Llama3 {
    /// What the slow frequencies are divided by.
    pub factor: f64,
    /// The trained length.
    pub original_length: usize,
    /// Pairs that make fewer turns than this in the trained length are interpolated.
    #[config(default = 1.0)]
    pub low_frequency_factor: f64,
    /// Pairs that make more turns than this in the trained length are kept.
    #[config(default = 4.0)]
    pub high_frequency_factor: f64,
}

/// Settings for [`RopeScaling::LongRope`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct LongRope {
    /// How many times longer the context becomes. It sets the magnitude and nothing else.
    pub factor: f64,
    /// The trained length.
    pub original_length: usize,
    /// Each pair's divisor up to the original length.
    pub short_factors: Vec<f64>,
    /// Each pair's divisor beyond it.
    pub long_factors: Vec<f64>,
    /// What cos and sin are multiplied by, if not `sqrt(1 + ln(factor) / ln(original_length))`.
    pub magnitude: Option<f64>,
}

/// The base under which the slowest of `dim / 2` pairs turns `factor` times slower.
pub(crate) fn raised_base(base: f64, factor: f64, dim: usize) -> f64 {
    // A lone pair has the frequency 1 under any base.
    if dim > 2 {
        base * factor.powf(dim as f64 / (dim - 2) as f64)
    } else {
        base
    }
}

impl RopeScaling {
    /// The frequency of each of `dim / 2` pairs, in a sequence of `length` tokens.
    pub(super) fn frequencies(&self, base: f64, dim: usize, length: usize) -> Vec<f64> {
        let base = match *self {
            Self::Ntk { factor } => raised_base(base, factor, dim),
            Self::DynamicNtk {
                factor,
                original_length,
            } if length > original_length => raised_base(
                base,
                factor * length as f64 / original_length as f64 - (factor - 1.0),
                dim,
            ),
            _ => base,
        };
        // From the frequency as trained at 0, to the frequency divided by `factor` at 1.
        let blend = |plain: f64, factor: f64, amount: f64| {
            plain * (1.0 + amount.clamp(0.0, 1.0) * (1.0 / factor - 1.0))
        };
        let scaled = |pair: usize| {
            let plain = base.powf(-2.0 * pair as f64 / dim as f64);
            match self {
                Self::None | Self::Ntk { .. } | Self::DynamicNtk { .. } => plain,
                Self::Linear { factor } => plain / factor,
                Self::Yarn(yarn) => {
                    let (first, last) = yarn.blended_pairs(base, dim);
                    blend(plain, yarn.factor, (pair as f64 - first) / (last - first))
                }
                Self::Llama3(llama) => {
                    let low = llama.low_frequency_factor;
                    let high = llama.high_frequency_factor;
                    blend(
                        plain,
                        llama.factor,
                        (high - llama.original_length as f64 * plain / TAU) / (high - low),
                    )
                }
                Self::LongRope(long) if length > long.original_length => {
                    plain / long.long_factors[pair]
                }
                Self::LongRope(long) => plain / long.short_factors[pair],
                Self::Proportional { fraction, factor } => {
                    let rotates = pair < (fraction * dim as f64 / 2.0) as usize;
                    if rotates { plain / factor } else { 0.0 }
                }
            }
        };
        (0..dim / 2).map(scaled).collect()
    }

    /// The scaling under which a model with this one was trained, before any change for a longer context.
    pub(crate) fn unscaled(&self) -> Self {
        match *self {
            Self::Proportional { fraction, .. } => Self::Proportional {
                fraction,
                factor: 1.0,
            },
            _ => Self::None,
        }
    }

    #[cfg(feature = "text")]
    pub(crate) fn is_scaled(&self) -> bool {
        *self != self.unscaled()
    }

    /// What each pair's frequency is divided by, in a short sequence.
    pub(crate) fn divisors(&self, base: f64, dim: usize) -> Vec<f64> {
        let plain = Self::None.frequencies(base, dim, 0);
        let scaled = self.frequencies(base, dim, 0);
        plain
            .iter()
            .zip(scaled)
            .map(|(plain, scaled)| plain / scaled)
            .collect()
    }

    /// What cos and sin are multiplied by, at every length.
    pub(crate) fn magnitude(&self) -> f64 {
        match self {
            Self::Yarn(yarn) => yarn
                .magnitude
                .unwrap_or(0.1 * yarn.factor.max(1.0).ln() + 1.0),
            Self::LongRope(long) => long.magnitude.unwrap_or(
                (1.0 + long.factor.max(1.0).ln() / (long.original_length as f64).ln()).sqrt(),
            ),
            _ => 1.0,
        }
    }

    /// Lengths with the same number have the same frequencies. It is 0 up to the trained length.
    pub(crate) fn regime(&self, length: usize) -> usize {
        match self {
            Self::DynamicNtk {
                original_length, ..
            } if length > *original_length => length,
            Self::LongRope(long) => usize::from(length > long.original_length),
            _ => 0,
        }
    }

    /// The longest sequence that keeps the usual frequencies, if longer ones get others.
    #[cfg(feature = "text")]
    pub(crate) fn threshold(&self) -> Option<usize> {
        self.original_length()
            .filter(|&length| self.regime(length + 1) != 0)
    }

    /// Whether all sequences of `length` tokens or more have the same frequencies.
    pub(crate) fn is_settled_past(&self, length: usize) -> bool {
        self.regime(length) == self.regime(usize::MAX)
    }

    pub(crate) fn factor(&self) -> f64 {
        match self {
            Self::None => 1.0,
            Self::Linear { factor }
            | Self::Ntk { factor }
            | Self::DynamicNtk { factor, .. }
            | Self::Proportional { factor, .. }
            | Self::Yarn(Yarn { factor, .. })
            | Self::Llama3(Llama3 { factor, .. })
            | Self::LongRope(LongRope { factor, .. }) => *factor,
        }
    }

    pub(crate) fn original_length(&self) -> Option<usize> {
        match self {
            Self::None | Self::Linear { .. } | Self::Ntk { .. } | Self::Proportional { .. } => None,
            Self::DynamicNtk {
                original_length, ..
            }
            | Self::Yarn(Yarn {
                original_length, ..
            })
            | Self::Llama3(Llama3 {
                original_length, ..
            })
            | Self::LongRope(LongRope {
                original_length, ..
            }) => Some(*original_length),
        }
    }

    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Linear { .. } => "linear",
            Self::Ntk { .. } => "ntk",
            Self::DynamicNtk { .. } => "dynamic",
            Self::Yarn(_) => "yarn",
            Self::Llama3(_) => "llama3",
            Self::LongRope(_) => "longrope",
            Self::Proportional { .. } => "proportional",
        }
    }

    pub(super) fn check(&self, dim: usize) -> crate::Result<()> {
        let mut numbers = vec![("factor", self.factor())];
        match self {
            Self::Yarn(yarn) => {
                numbers.extend([("beta_fast", yarn.beta_fast), ("beta_slow", yarn.beta_slow)])
            }
            Self::Llama3(llama) => {
                let low = llama.low_frequency_factor;
                let high = llama.high_frequency_factor;
                ensure!(
                    low < high,
                    "llama3's high frequency factor ({high}) must be above its low one ({low})"
                );
                numbers.extend([
                    ("low frequency factor", low),
                    ("high frequency factor", high),
                ]);
            }
            Self::LongRope(long) => {
                for (name, list) in [
                    ("short factor", &long.short_factors),
                    ("long factor", &long.long_factors),
                ] {
                    let needed = dim / 2;
                    let found = list.len();
                    ensure!(
                        found == needed,
                        "longrope needs one {name} for each of {needed} pairs, but has {found}"
                    );
                    numbers.extend(list.iter().map(|&value| (name, value)));
                }
            }
            Self::Proportional { fraction, .. } => {
                ensure!(
                    (0.0..=1.0).contains(fraction),
                    "proportional RoPE rotates a fraction of the pairs from 0 to 1, not {fraction}"
                );
            }
            _ => {}
        }
        let kind = self.name();
        let original = self.original_length().unwrap_or(2);
        ensure!(
            (2..=1 << 40).contains(&original),
            "{kind} scaling cannot have an original length of {original}"
        );
        for (name, value) in numbers.into_iter().chain([("magnitude", self.magnitude())]) {
            ensure!(
                value > 0.0 && value.is_finite(),
                "the {name} of {kind} scaling must be above 0, not {value}"
            );
        }
        Ok(())
    }
}

impl Yarn {
    /// The pairs, counted continuously, where the blend starts and ends.
    fn blended_pairs(&self, base: f64, dim: usize) -> (f64, f64) {
        let pair_making = |turns: f64| {
            dim as f64 * (self.original_length as f64 / (turns * TAU)).ln() / (2.0 * base.ln())
        };
        let first = pair_making(self.beta_fast);
        let last = pair_making(self.beta_slow);
        let (first, last) = if self.truncate {
            (first.floor(), last.ceil())
        } else {
            (first, last)
        };
        let first = first.max(0.0);
        let last = last.min(dim as f64 - 1.0);
        (first, if first == last { last + 0.001 } else { last })
    }
}

impl fmt::Display for RopeScaling {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self, self.original_length()) {
            (Self::None, _) => f.write_str("none"),
            (Self::Proportional { fraction, factor }, _) => {
                write!(f, "proportional x{factor} on {fraction} of the pairs")
            }
            (_, None) => write!(f, "{} x{}", self.name(), self.factor()),
            (_, Some(length)) => {
                write!(f, "{} x{} from {length} tokens", self.name(), self.factor())
            }
        }
    }
}
