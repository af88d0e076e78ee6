//! Tensors by their slots, on a device, from which layers are assembled.

use std::collections::HashMap;
use std::hash::Hash;

use burn::module::Param;
use burn::tensor::{Device, Tensor};

use super::linear::{Linear, random_values};
use super::norm::RmsNorm;
use super::spec::{BlockSlot, Kind, Spec};
use crate::error::Result;
use crate::kernels::cpu::gemm::transpose;
use crate::kernels::cpu::matrix::Matrix;
use crate::ops::{Host, Parameter, Weight, parameter};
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
    /// `[taps, channels]`.
    filters: HashMap<P, Param<Tensor<2>>>,
}

impl<P: Copy + Eq + Hash> StateDict<P> {
    pub(crate) fn new() -> Self {
        Self {
            matrices: HashMap::new(),
            vectors: HashMap::new(),
            filters: HashMap::new(),
        }
    }

    /// Trainable tensors, with matrices from the device's generator.
    pub(super) fn random(specs: &[Spec<P>], device: &Device) -> Self {
        let mut tensors = Self::new();
        for spec in specs {
            if spec.kind == Kind::Matrix {
                let weight = random_values([spec.shape[0], spec.shape[1]], device);
                tensors
                    .matrices
                    .insert(spec.place, Weight::from_tensor(weight));
            } else if spec.kind == Kind::Filter {
                let (channels, taps) = (spec.shape[0], spec.shape[2]);
                let filter = random_values([channels, taps], device).transpose();
                let filter = Host::take(filter).to_vec();
                let filter = parameter(filter, [taps, channels], device, true);
                tensors.filters.insert(spec.place, filter);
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
        let trainable = mode == Mode::Trainable;
        if spec.kind == Kind::Filter {
            let by_tap = transpose(Matrix::of(&raw));
            let filter = parameter(by_tap, [raw.cols(), raw.rows()], device, trainable);
            self.filters.insert(spec.place, filter);
            return Ok(());
        }
        if spec.kind != Kind::Matrix {
            let vector = parameter(raw.row(0), [spec.len()], device, trainable);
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

    pub(super) fn vector(&mut self, place: P) -> Option<Parameter<1>> {
        self.vectors.remove(&place).map(Into::into)
    }

    pub(super) fn filter(&mut self, place: P) -> Option<Parameter<2>> {
        self.filters.remove(&place).map(Into::into)
    }

    /// The linear layer at `place`, if the specs had one.
    pub(crate) fn linear(&mut self, place: P) -> Option<Linear> {
        Some(Linear {
            weight: self.matrices.remove(&place)?,
            bias: self.vector(place),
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
            gain: self.vector(place)?,
            epsilon: epsilon as f32,
            offset: offset as f32,
        })
    }
}
