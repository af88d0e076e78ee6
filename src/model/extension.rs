//! Changing a model's RoPE to reach a longer context.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::DecoderConfig;
use crate::error::{Error, Result, ensure, invalid};
use crate::rope::{Llama3, RopeScaling, Yarn};

/// A scaling that needs nothing but a factor and the model's trained length.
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
}

impl fmt::Display for ScalingKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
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
        ];
        let found = all.into_iter().find(|kind| kind.to_string() == text);
        found.ok_or_else(|| {
            invalid!("unknown scaling {text:?}; choose none, linear, ntk, dynamic, yarn or llama3")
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
}

impl RopeOverride {
    /// Replaces the base.
    pub fn with_base(self, base: f64) -> Self {
        Self {
            base: Some(base),
            ..self
        }
    }

    /// Replaces the scaling.
    pub fn with_scaling(self, kind: ScalingKind, scale: f64) -> Self {
        Self {
            scaling: Some(kind),
            scale: (kind != ScalingKind::None).then_some(scale),
            ..self
        }
    }

    /// These changes, and those of `other` where these make none.
    pub fn or(self, other: Self) -> Self {
        Self {
            base: self.base.or(other.base),
            scaling: self.scaling.or(other.scaling),
            scale: self.scale.or(other
                .scale
                .filter(|_| self.scaling != Some(ScalingKind::None))),
            max_length: self.max_length.or(other.max_length),
        }
    }

    /// `config` with these changes. A scaling also multiplies the maximum length, except for
    /// dynamic NTK, whose maximum length is the threshold where it starts.
    pub(crate) fn apply(&self, config: &DecoderConfig) -> Result<DecoderConfig> {
        let rotates =
            self.base.is_some() || self.scaling.is_some_and(|kind| kind != ScalingKind::None);
        ensure!(
            !rotates || !config.rope_layers().is_empty(),
            "`rope.base` and `rope.scaling` would change nothing: every layer of this model keeps its own RoPE or has none"
        );
        let original_length = config.trained_length();
        let mut config = config.clone();
        let mut rope = config.attention.rope_config();
        rope.base = self.base.unwrap_or(rope.base);
        let factor = match (self.scaling, self.scale) {
            (None | Some(ScalingKind::None), None) => 1.0,
            (Some(ScalingKind::None) | None, Some(_)) => {
                return Err(invalid!("`rope.scale` needs a `rope.scaling`"));
            }
            (Some(kind), None) => {
                return Err(invalid!(
                    "a `rope.scaling` of {kind} needs its factor, `rope.scale`"
                ));
            }
            (Some(_), Some(factor)) => factor,
        };
        ensure!(
            (1.0..=65_536.0).contains(&factor),
            "`rope.scale` must be from 1 to 65536, not {factor}"
        );
        if let Some(kind) = self.scaling {
            rope.scaling = match kind {
                ScalingKind::None => RopeScaling::None,
                ScalingKind::Linear => RopeScaling::Linear { factor },
                ScalingKind::Ntk => RopeScaling::Ntk { factor },
                ScalingKind::Dynamic => RopeScaling::DynamicNtk {
                    factor,
                    original_length,
                },
                ScalingKind::Yarn => RopeScaling::Yarn(Yarn::new(factor, original_length)),
                ScalingKind::Llama3 => RopeScaling::Llama3(Llama3::new(factor, original_length)),
            };
            let stretch = if kind == ScalingKind::Dynamic {
                1.0
            } else {
                factor
            };
            config.max_length = (original_length as f64 * stretch).round() as usize;
        }
        if let Some(length) = self.max_length {
            let dynamic = matches!(rope.scaling, RopeScaling::DynamicNtk { .. });
            ensure!(
                !dynamic,
                "under dynamic NTK the maximum length is where scaling starts; leave out `rope.max_length`"
            );
            config.max_length = length;
        }
        config.attention.rope = Some(rope);
        config.check()?;
        Ok(config)
    }
}

/// The flags that make these changes.
impl fmt::Display for RopeOverride {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let flags = [
            self.base.map(|base| format!("--rope-base {base}")),
            self.scaling.map(|kind| format!("--rope-scaling {kind}")),
            self.scale.map(|scale| format!("--rope-scale {scale}")),
            self.max_length
                .map(|length| format!("--max-length {length}")),
        ];
        f.pad(&flags.into_iter().flatten().collect::<Vec<_>>().join(" "))
    }
}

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

    /// The length before any scaling, where the scaling records it.
    pub(crate) fn trained_length(&self) -> usize {
        self.attention
            .rope_config()
            .scaling
            .original_length()
            .unwrap_or(self.max_length)
    }

    /// The longest sequence that these settings are meant for.
    pub(crate) fn reach(&self) -> usize {
        match self.attention.rope_config().scaling {
            RopeScaling::DynamicNtk {
                factor,
                original_length,
            } => (original_length as f64 * factor.max(1.0)) as usize,
            _ => self.max_length,
        }
    }

    /// Records that the model was trained on sequences of `length`.
    pub(crate) fn lengthen(&mut self, length: usize) {
        if !matches!(
            self.attention.rope_config().scaling,
            RopeScaling::DynamicNtk { .. }
        ) {
            self.max_length = self.max_length.max(length);
        }
    }
}
