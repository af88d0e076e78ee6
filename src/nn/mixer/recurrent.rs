//! The settings of the mixers that a block may have in place of attention.

use serde::{Deserialize, Serialize};

use super::{Layer, Mixer};
use crate::error::Result;
use crate::nn::spec::Spec;
use crate::nn::state_dict::StateDict;
use crate::nn::{GatedDeltaNetConfig, ShortConvConfig};

/// A token mixer whose state has a fixed size, unlike attention's KV cache.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum RecurrentMixerConfig {
    /// As in LFM2.
    ShortConv(ShortConvConfig),
    /// As in Qwen3.5.
    GatedDeltaNet(GatedDeltaNetConfig),
}

impl RecurrentMixerConfig {
    pub(in crate::nn) fn width(&self) -> usize {
        match self {
            Self::ShortConv(own) => own.width,
            Self::GatedDeltaNet(own) => own.width,
        }
    }

    /// The values in the state of one sequence.
    #[cfg(feature = "text")]
    pub(crate) fn state_len(&self) -> usize {
        match self {
            Self::ShortConv(own) => own.state_len(),
            Self::GatedDeltaNet(own) => own.state_len(),
        }
    }

    pub(in crate::nn) fn check(&self) -> Result<()> {
        match self {
            Self::ShortConv(own) => own.check(),
            Self::GatedDeltaNet(own) => own.check(),
        }
    }

    pub(in crate::nn) fn specs(&self) -> Vec<Spec> {
        match self {
            Self::ShortConv(own) => own.specs(),
            Self::GatedDeltaNet(own) => own.specs(),
        }
    }

    pub(in crate::nn) fn assemble(&self, tensors: &mut StateDict) -> Mixer {
        Mixer(match self {
            Self::ShortConv(own) => Layer::ShortConv(own.assemble(tensors).into()),
            Self::GatedDeltaNet(own) => Layer::DeltaNet(own.assemble(tensors).into()),
        })
    }
}
