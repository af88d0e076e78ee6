//! Tensors by their slots, on a device, from which layers are assembled.

use std::collections::HashMap;
use std::hash::Hash;

use burn::module::Param;
use burn::tensor::{Device, Tensor};

use super::linear::{Linear, random_weight};
use super::norm::RmsNorm;
use super::spec::{BlockSlot, Kind, Spec};
use crate::error::Result;
use crate::ops::{Weight, parameter};
use crate::quant::{RawTensor, WeightType};

/// Whether weights are loaded to be trained.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    Trainable,
    Frozen(WeightType),
}

pub(crate) struct StateDict<P = BlockSlot> {
    pub(crate) matrices: HashMap<P, Weight>,
    pub(super) vectors: HashMap<P, Param<Tensor<1>>>,
}

impl<P: Copy + Eq + Hash> StateDict<P> {
    pub(crate) fn new() -> Self {
        Self {
            matrices: HashMap::new(),
            vectors: HashMap::new(),
        }
    }

    /// Trainable tensors, with matrices from the device's generator.
    pub(super) fn random(specs: &[Spec<P>], device: &Device) -> Self {
        let mut tensors = Self::new();
        for spec in specs {
            if spec.kind == Kind::Matrix {
                let weight = random_weight([spec.shape[0], spec.shape[1]], device);
                tensors.matrices.insert(spec.place, weight);
            } else {
                let vector = parameter(vec![spec.fill; spec.len()], [spec.len()], device, true);
                tensors.vectors.insert(spec.place, vector);
            }
        }
        tensors
    }

    pub(crate) fn add(
        &mut self,
        spec: &Spec<P>,
        raw: RawTensor,
        mode: Mode,
        device: &Device,
    ) -> Result<()> {
        if spec.kind != Kind::Matrix {
            let vector = parameter(raw.row(0), [spec.len()], device, mode == Mode::Trainable);
            self.vectors.insert(spec.place, vector);
            return Ok(());
        }
        let weight = match mode {
            Mode::Trainable => Weight::trainable(&raw, device),
            Mode::Frozen(weight_type) => Weight::frozen(raw, weight_type, device)?,
        };
        self.matrices.insert(spec.place, weight);
        Ok(())
    }

    /// The linear layer at `place`, if the specs had one.
    pub(super) fn linear(&mut self, place: P) -> Option<Linear> {
        Some(Linear {
            weight: self.matrices.remove(&place)?,
            bias: self.vectors.remove(&place).map(Into::into),
            lora: None,
        })
    }

    /// The linear layers at those of `places` where the specs had one.
    pub(super) fn linears(&mut self, places: &[P]) -> Vec<Linear> {
        places
            .iter()
            .filter_map(|&place| self.linear(place))
            .collect()
    }

    /// The norm at `place`, if the specs had one.
    pub(crate) fn norm(&mut self, place: P, epsilon: f64, offset: f64) -> Option<RmsNorm> {
        Some(RmsNorm {
            gain: self.vectors.remove(&place)?.into(),
            epsilon: epsilon as f32,
            offset: offset as f32,
        })
    }
}
