//! Names for a decoder's tensors, which tie a config to a file or to a random generator.

use std::collections::HashMap;
use std::fmt;

use burn::module::Param;
use burn::tensor::{Device, Tensor};

use super::layers::{Projection, RmsNorm};
use crate::error::Result;
use crate::ops::Weight;
use crate::quant::{RawTensor, WeightType};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Slot {
    Embedding,
    Block(usize, Part),
    FinalNorm,
    Head,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Part {
    AttentionNorm,
    Query,
    Key,
    Value,
    Qkv,
    QueryNorm,
    KeyNorm,
    Output,
    FeedForwardNorm,
    Gate,
    Up,
    GateUp,
    Down,
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Block(_, part) => write!(f, "{part:?}"),
            other => write!(f, "{other:?}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Matrix,
    Bias,
    Gain,
}

/// One tensor that a config calls for.
#[derive(Clone, Debug)]
pub(crate) struct Spec {
    pub(crate) slot: Slot,
    pub(crate) role: Role,
    pub(crate) shape: Vec<usize>,
}

impl Spec {
    pub(super) fn gain(slot: Slot, size: usize) -> Self {
        Self {
            slot,
            role: Role::Gain,
            shape: vec![size],
        }
    }

    pub(super) fn projection(
        slot: Slot,
        shape: [usize; 2],
        bias: bool,
    ) -> impl Iterator<Item = Self> {
        let bias = bias.then(|| Self {
            slot,
            role: Role::Bias,
            shape: vec![shape[0]],
        });
        std::iter::once(Self {
            slot,
            role: Role::Matrix,
            shape: shape.to_vec(),
        })
        .chain(bias)
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holding {
    Trainable,
    Frozen(WeightType),
}

/// Tensors on a device, waiting to be put into layers.
#[derive(Default)]
pub(super) struct Parts {
    pub(super) matrices: HashMap<Slot, Weight>,
    pub(super) vectors: HashMap<Slot, Param<Tensor<1>>>,
}

impl Parts {
    pub(super) fn add(
        &mut self,
        spec: &Spec,
        stored: RawTensor,
        holding: Holding,
        device: &Device,
    ) -> Result<()> {
        if spec.role != Role::Matrix {
            self.vectors.insert(
                spec.slot,
                crate::ops::parameter(
                    stored.row(0),
                    [spec.len()],
                    device,
                    holding == Holding::Trainable,
                ),
            );
            return Ok(());
        }
        let weight = match holding {
            Holding::Trainable => Weight::trainable(&stored, device),
            Holding::Frozen(held_as) => Weight::frozen(stored, held_as, device)?,
        };
        self.matrices.insert(spec.slot, weight);
        Ok(())
    }

    pub(super) fn projection(&mut self, slot: Slot) -> Projection {
        let weight = self.matrices.remove(&slot).expect("the config lists it");
        Projection {
            weight,
            bias: self.vectors.remove(&slot),
            lora: None,
        }
    }

    /// Those of `candidates` that the config has.
    pub(super) fn projections(&mut self, block: usize, candidates: &[Part]) -> Vec<Projection> {
        let slots = candidates.iter().map(|&part| Slot::Block(block, part));
        let present: Vec<Slot> = slots
            .filter(|slot| self.matrices.contains_key(slot))
            .collect();
        present
            .into_iter()
            .map(|slot| self.projection(slot))
            .collect()
    }

    pub(super) fn norm(&mut self, slot: Slot, epsilon: f64) -> RmsNorm {
        RmsNorm {
            gain: self.vectors.remove(&slot).expect("the config lists it"),
            epsilon: epsilon as f32,
        }
    }
}
