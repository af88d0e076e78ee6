//! Changing a model's RoPE to reach a longer context.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::DecoderConfig;
use crate::error::{Error, Result, Setting, ensure, invalid};
use crate::rope::{Llama3, RopeScaling, SelfExtend, Yarn};

/// A way to a longer context that needs no more than a factor and the model's trained length.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ScalingKind {
    /// [`RopeScaling::None`].
    None,
    /// [`RopeScaling::Linear`].
    Linear,
    /// [`RopeScaling::Ntk`].
    Ntk,
    /// [`RopeScaling::DynamicNtk`].
    Dynamic,
    /// [`RopeScaling::Yarn`].
    Yarn,
    /// [`RopeScaling::Llama3`].
    Llama3,
    /// [`SelfExtend`], which takes no factor. The model keeps its frequencies.
    #[serde(rename = "self-extend")]
    SelfExtend,
}

impl ScalingKind {
    fn takes_factor(self) -> bool {
        !matches!(self, Self::None | Self::SelfExtend)
    }

    /// Whether it can be applied to a model whose scaling is `own`.
    pub(crate) fn suits(self, own: &RopeScaling) -> bool {
        !matches!(own, RopeScaling::Proportional { .. })
            || matches!(self, Self::None | Self::Linear | Self::SelfExtend)
    }
}

impl fmt::Display for ScalingKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::SelfExtend => f.pad("self-extend"),
            _ => f.pad(&format!("{self:?}").to_lowercase()),
        }
    }
}

impl FromStr for ScalingKind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let all = [
            Self::None,
            Self::Linear,
            Self::Ntk,
            Self::Dynamic,
            Self::Yarn,
            Self::Llama3,
            Self::SelfExtend,
        ];
        let found = all.into_iter().find(|kind| kind.to_string() == text);
        found.ok_or_else(|| {
            invalid!("unknown scaling {text:?}; choose none, self-extend, linear, ntk, dynamic, yarn or llama3")
        })
    }
}

/// Changes to a model's RoPE, in the blocks that [`DecoderConfig::rope_layers`] lists. The default
/// changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RopeOverride {
    /// Replaces the base.
    pub base: Option<f64>,
    /// Replaces the scaling.
    pub scaling: Option<ScalingKind>,
    /// The factor of `scaling`: how many times the trained length to reach.
    pub scale: Option<f64>,
    /// Replaces the maximum length, which a new base alone does not change.
    pub max_length: Option<usize>,
    /// Under self-extend, how many of the nearest tokens keep their true distance.
    pub window: Option<usize>,
    /// Removes a model's or an adapter's own self-extend, and keeps its frequencies.
    pub no_self_extend: bool,
}

impl RopeOverride {
    /// Replaces the base.
    pub fn with_base(self, base: f64) -> Self {
        Self {
            base: Some(base),
            ..self
        }
    }

    /// Replaces the scaling. `scale` is not used by a kind that takes no factor.
    pub fn with_scaling(self, kind: ScalingKind, scale: f64) -> Self {
        Self {
            scaling: Some(kind),
            scale: kind.takes_factor().then_some(scale),
            window: None,
            ..self
        }
    }

    /// Turns self-extend on, with the usual window unless one is given.
    pub fn with_self_extend(self, window: Option<usize>) -> Self {
        Self {
            window,
            ..self.with_scaling(ScalingKind::SelfExtend, 1.0)
        }
    }

    /// These changes, and those of `other` where these make none.
    pub fn or(self, other: Self) -> Self {
        let wants_scale = self.scaling.is_none_or(ScalingKind::takes_factor);
        let wants_window =
            matches!(self.scaling, None | Some(ScalingKind::SelfExtend)) && !self.no_self_extend;
        let other_may_remove = self.scaling.is_none() && self.window.is_none();
        Self {
            base: self.base.or(other.base),
            scaling: self.scaling.or(other.scaling),
            scale: self.scale.or(other.scale.filter(|_| wants_scale)),
            max_length: self.max_length.or(other.max_length),
            window: self.window.or(other.window.filter(|_| wants_window)),
            no_self_extend: self.no_self_extend || (other.no_self_extend && other_may_remove),
        }
    }

    /// `config` with these changes. A scaling also multiplies the maximum length, except for
    /// dynamic NTK and self-extend, whose maximum length is the threshold where they start.
    pub(crate) fn apply(&self, config: &DecoderConfig) -> Result<DecoderConfig> {
        let rotates =
            self.base.is_some() || self.scaling.is_some_and(|kind| kind != ScalingKind::None);
        ensure!(
            !rotates || !config.rope_layers().is_empty(),
            "{} and {} would change nothing: every layer of this model keeps its own RoPE or has none";
            Setting::RopeBase, Setting::RopeScaling
        );
        let original_length = config.trained_length();
        let mut config = config.clone();
        let mut rope = config.attention.rope_config();
        rope.base = self.base.unwrap_or(rope.base);
        let factor = self.factor()?;
        if let Some(kind) = self.scaling {
            ensure!(
                kind.suits(&rope.scaling),
                "this model's RoPE is proportional, which transformers and llama.cpp cannot combine with {} {kind}; \
                 choose linear or self-extend, or raise {}"; Setting::RopeScaling, Setting::RopeBase
            );
            rope.scaling = match kind {
                ScalingKind::None => rope.scaling.unscaled(),
                ScalingKind::Linear => match rope.scaling {
                    RopeScaling::Proportional { fraction, .. } => {
                        RopeScaling::Proportional { fraction, factor }
                    }
                    _ => RopeScaling::Linear { factor },
                },
                ScalingKind::Ntk => RopeScaling::Ntk { factor },
                ScalingKind::Dynamic => RopeScaling::DynamicNtk {
                    factor,
                    original_length,
                },
                ScalingKind::Yarn => RopeScaling::Yarn(Yarn::new(factor, original_length)),
                ScalingKind::Llama3 => RopeScaling::Llama3(Llama3::new(factor, original_length)),
                // Dynamic NTK acts only past the maximum length, where self-extend takes over.
                ScalingKind::SelfExtend => match rope.scaling {
                    RopeScaling::DynamicNtk { .. } => RopeScaling::None,
                    own => own,
                },
            };
            config.max_length = match kind {
                ScalingKind::SelfExtend => config.max_length,
                ScalingKind::Dynamic => original_length,
                _ => (original_length as f64 * factor).round() as usize,
            };
        }
        if let Some(length) = self.max_length {
            let dynamic = matches!(rope.scaling, RopeScaling::DynamicNtk { .. });
            ensure!(
                !dynamic,
                "under dynamic NTK the maximum length is where scaling starts; leave out {}"; Setting::MaxLength
            );
            config.max_length = length;
        }
        config.attention.rope = Some(rope);
        config.attention.self_extend = self.self_extend(&config)?;
        config.check()?;
        Ok(config)
    }

    fn factor(&self) -> Result<f64> {
        let factor = match (self.scaling, self.scale) {
            (Some(kind), None) if kind.takes_factor() => {
                return Err(invalid!(
                    "{} {kind} needs its factor, {}"; Setting::RopeScaling, Setting::RopeScale
                ));
            }
            (_, None) => 1.0,
            (Some(ScalingKind::None) | None, Some(_)) => {
                return Err(invalid!("{} needs a {}"; Setting::RopeScale, Setting::RopeScaling));
            }
            (Some(ScalingKind::SelfExtend), Some(_)) => {
                return Err(invalid!(
                    "self-extend reaches any length with no factor; leave out {}"; Setting::RopeScale
                ));
            }
            (Some(_), Some(factor)) => factor,
        };
        ensure!(
            (1.0..=65_536.0).contains(&factor),
            "{} must be from 1 to 65536, not {factor}"; Setting::RopeScale
        );
        Ok(factor)
    }

    /// The rule for `config`, which already has the other changes.
    fn self_extend(&self, config: &DecoderConfig) -> Result<Option<SelfExtend>> {
        let own = config.attention.self_extend;
        let is_on = match self.scaling {
            Some(kind) => kind == ScalingKind::SelfExtend,
            None => own.is_some() && !self.no_self_extend,
        };
        ensure!(
            !(is_on && self.no_self_extend),
            "{} contradicts {} self-extend"; Setting::NoSelfExtend, Setting::RopeScaling
        );
        if !is_on {
            ensure!(
                self.window.is_none(),
                "{} needs {} self-extend"; Setting::RopeWindow, Setting::RopeScaling
            );
            return Ok(None);
        }
        let length = config.max_length;
        // No flag names the saturation group, so none changes a model's own.
        let with_own_saturation = |rule: SelfExtend| match own {
            Some(own) => rule.with_saturation_group(own.saturation_group),
            None => rule,
        };
        let Some(window) = self.window else {
            let kept = own.filter(|_| self.max_length.is_none());
            return Ok(kept.or(Some(with_own_saturation(SelfExtend::for_length(length)))));
        };
        let widest = SelfExtend::widest_window(length);
        ensure!(
            (1..=widest).contains(&window),
            "{} must be from 1 to {widest}, which is seven eighths of the model's {length} tokens, not {window}";
            Setting::RopeWindow
        );
        Ok(Some(with_own_saturation(SelfExtend::for_window(
            length, window,
        ))))
    }
}

#[cfg(feature = "text")]
impl SelfExtend {
    /// The change that turns this rule's window on in a model of its length.
    pub(crate) fn as_override(&self) -> RopeOverride {
        let usual = Self::for_length(self.trained_length).window;
        RopeOverride::default().with_self_extend(Some(self.window).filter(|&own| own != usual))
    }
}

/// These changes as the `rotary` program's flags, which is how the saved reports of a comparison
/// of scalings record them. Errors and notes do not use it.
impl fmt::Display for RopeOverride {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let flags = [
            self.base.map(|base| format!("--rope-base {base}")),
            self.scaling.map(|kind| format!("--rope-scaling {kind}")),
            self.scale.map(|scale| format!("--rope-scale {scale}")),
            self.window.map(|window| format!("--rope-window {window}")),
            self.no_self_extend.then(|| "--no-self-extend".to_owned()),
            self.max_length
                .map(|length| format!("--max-length {length}")),
        ];
        f.pad(&flags.into_iter().flatten().collect::<Vec<_>>().join(" "))
    }
}

impl DecoderConfig {
    /// The length before any scaling, where the scaling records it.
    pub(crate) fn trained_length(&self) -> usize {
        self.attention
            .rope_config()
            .scaling
            .original_length()
            .unwrap_or(self.max_length)
    }
}

#[cfg(feature = "text")]
impl DecoderConfig {
    /// Which layers a change to RoPE reaches, in words, unless it reaches them all.
    pub(crate) fn rope_layers_note(&self) -> Option<String> {
        let layers = self.rope_layers();
        if layers.len() == self.layers {
            return None;
        }
        let list = Vec::from_iter(layers.iter().map(usize::to_string)).join(", ");
        let others = match self.window_rope_base {
            Some(base) => format!("have a window, and keep base {base} with no scaling"),
            None => "have no RoPE".to_owned(),
        };
        Some(format!(
            "RoPE settings apply to {} of {} layers ({list}); the others {others}",
            layers.len(),
            self.layers
        ))
    }

    /// The longest sequence that these settings are meant for. Self-extend has no such limit.
    pub(crate) fn reach(&self) -> usize {
        if self.attention.self_extend.is_some() {
            return usize::MAX;
        }
        match self.attention.rope_config().scaling {
            RopeScaling::DynamicNtk {
                factor,
                original_length,
            } => (original_length as f64 * factor.max(1.0)) as usize,
            _ => self.max_length,
        }
    }

    /// The length to train or test at, if none is asked for.
    pub(crate) fn usual_length(&self) -> usize {
        match self.attention.self_extend {
            Some(rule) => rule.trained_length.saturating_mul(2),
            None => self.reach(),
        }
    }

    /// Records that the model was trained on sequences of `length`, unless the maximum length is a
    /// threshold.
    pub(crate) fn lengthen(&mut self, length: usize) {
        let scaling = self.attention.rope_config().scaling;
        let is_dynamic = matches!(scaling, RopeScaling::DynamicNtk { .. });
        if !is_dynamic && self.attention.self_extend.is_none() {
            self.max_length = self.max_length.max(length);
        }
    }
}
