//! The one weight type: an `[out, in]` matrix, however it is held.

use std::sync::Arc;

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
    Param, ParamId,
};
use burn::tensor::{Device, Tensor};

use super::autodiff::Link;
use super::host::{Host, has_kernels, to_f32, upload};
use crate::device::row_limit;
use crate::error::{Error, Result};
use crate::kernels::cpu::convert;
use crate::kernels::cpu::matrix::Matrix;
use crate::quant::{RawTensor, WeightType};

#[derive(Clone, Debug)]
pub(crate) struct Weight {
    shape: [usize; 2],
    held: Held,
}

type Shards = Vec<Param<Tensor<2>>>;

#[derive(Clone, Debug)]
enum Held {
    /// f32 parameters, each a block of rows. There are several only above a device's limit for one tensor.
    Dense(Shards),
    /// Frozen, outside Burn, for the CPU kernels alone. Burn's visitors and records do not see it.
    Packed(Arc<RawTensor>, Device),
}

/// A weight's values, kept alive for a kernel.
pub(super) struct Borrowed([usize; 2], Lender);

enum Lender {
    Dense(Host),
    Packed(Arc<RawTensor>),
}

impl Borrowed {
    pub(super) fn matrix(&self) -> Matrix<'_> {
        let cols = self.0[1];
        match &self.1 {
            Lender::Dense(host) => Matrix::f32(host, cols),
            Lender::Packed(packed) => Matrix::of(packed),
        }
    }
}

impl Weight {
    /// A trainable weight from a tensor.
    pub(crate) fn from_tensor(tensor: Tensor<2>) -> Self {
        Self {
            shape: tensor.dims(),
            held: Held::Dense(vec![Param::from_tensor(to_f32(tensor).detach())]),
        }
    }

    /// A trainable weight in f32.
    pub(crate) fn trainable(stored: &RawTensor, device: &Device) -> Self {
        Self::dense(
            Matrix::of(stored),
            [stored.shape[0], stored.shape[1]],
            device,
            true,
        )
    }

    pub(crate) fn frozen(stored: RawTensor, held_as: WeightType, device: &Device) -> Result<Self> {
        let shape = [stored.shape[0], stored.shape[1]];
        let packed = match (held_as, has_kernels(device)) {
            (WeightType::Q8, false) => {
                return Err(Error::Device(
                    "q8 weights need the flex or ndarray backend; this one holds f32".into(),
                ));
            }
            (_, false) => return Ok(Self::dense(Matrix::of(&stored), shape, device, false)),
            (_, true) => {
                let format = held_as.format(stored.format);
                convert::to_format(stored, format)?
            }
        };
        packed.prefault();
        Ok(Self {
            shape,
            held: Held::Packed(Arc::new(packed), device.clone()),
        })
    }

    fn dense(matrix: Matrix, [rows, cols]: [usize; 2], device: &Device, trainable: bool) -> Self {
        let per_shard = row_limit(device, cols).min(rows);
        let shard = |first: usize| {
            let count = per_shard.min(rows - first);
            let mut values = vec![0.0; count * cols];
            matrix.read_rows(first, &mut values);
            parameter(upload(values, [count, cols], device), device, trainable)
        };
        Self {
            shape: [rows, cols],
            held: Held::Dense((0..rows).step_by(per_shard).map(shard).collect()),
        }
    }

    /// A vector that goes with the matrices: a bias or a norm's gain.
    pub(crate) fn vector(values: Vec<f32>, device: &Device, trainable: bool) -> Param<Tensor<1>> {
        let shape = [values.len()];
        parameter(upload(values, shape, device), device, trainable)
    }

    pub(crate) fn shape(&self) -> [usize; 2] {
        self.shape
    }

    pub(crate) fn bytes_per_value(&self) -> f64 {
        match &self.held {
            Held::Dense(_) => 4.0,
            Held::Packed(packed, _) => {
                packed.bytes().len() as f64 / Module::num_params(self) as f64
            }
        }
    }

    pub(crate) fn device(&self) -> Device {
        match &self.held {
            Held::Dense(shards) => shards[0].lazy_device(),
            Held::Packed(_, device) => device.clone(),
        }
    }

    /// The weight as tensors, for the portable ops. A packed weight is widened.
    pub(super) fn shards(&self) -> Vec<Tensor<2>> {
        match &self.held {
            Held::Dense(shards) => shards.iter().map(Param::val).collect(),
            Held::Packed(_, device) => vec![upload(self.to_f32(), self.shape, device)],
        }
    }

    /// The weight for a kernel, and its place in the graph.
    pub(super) fn borrow(&self) -> (Borrowed, Link) {
        match &self.held {
            Held::Packed(packed, _) => (
                Borrowed(self.shape, Lender::Packed(packed.clone())),
                Link::default(),
            ),
            Held::Dense(shards) => {
                let whole = to_f32(if let [only] = &shards[..] {
                    only.val()
                } else {
                    Tensor::cat(self.shards(), 0)
                });
                (
                    Borrowed(self.shape, Lender::Dense(Host::read(&whole))),
                    Link::to(&whole),
                )
            }
        }
    }

    pub(crate) fn to_f32(&self) -> Vec<f32> {
        match &self.held {
            Held::Dense(shards) => shards.iter().map(|shard| Host::take(shard.val())).fold(
                Vec::new(),
                |mut all, part| {
                    all.extend_from_slice(&part);
                    all
                },
            ),
            Held::Packed(..) => {
                let mut values = vec![0.0; self.shape[0] * self.shape[1]];
                self.borrow().0.matrix().read_rows(0, &mut values);
                values
            }
        }
    }

    fn with_shards(self, change: impl FnOnce(Shards) -> Shards) -> Self {
        match self.held {
            Held::Dense(shards) => Self {
                shape: self.shape,
                held: Held::Dense(change(shards)),
            },
            Held::Packed(..) => self,
        }
    }

    fn moved(self, device: &Device, change: fn(Shards, &Device) -> Shards) -> Self {
        match &self.held {
            Held::Dense(_) => self.with_shards(|shards| change(shards, device)),
            Held::Packed(packed, _) if has_kernels(device) => Self {
                shape: self.shape,
                held: Held::Packed(packed.clone(), device.clone()),
            },
            Held::Packed(..) => Self::dense(self.borrow().0.matrix(), self.shape, device, false),
        }
    }
}

fn parameter<const D: usize>(
    tensor: Tensor<D>,
    device: &Device,
    trainable: bool,
) -> Param<Tensor<D>> {
    let tensor = if device.is_autodiff() {
        tensor.to_device(device).autodiff()
    } else {
        tensor
    };
    let tensor = match device.gradient_checkpointing_strategy() {
        Some(strategy) => tensor.with_gradient_checkpointing_strategy(strategy),
        None => tensor,
    };
    if trainable {
        Param::from_tensor(tensor)
    } else {
        Param::initialized(ParamId::new(), tensor)
    }
}

impl Module for Weight {
    fn collect_devices(&self, mut devices: Devices) -> Devices {
        if !devices.contains(&self.device()) {
            devices.push(self.device());
        }
        devices
    }

    fn fork(self, device: &Device) -> Self {
        self.moved(device, Module::fork)
    }

    fn to_device(self, device: &Device) -> Self {
        self.moved(device, Module::to_device)
    }

    fn train(self) -> Self {
        self.with_shards(Module::train)
    }

    fn valid(&self) -> Self {
        self.clone().with_shards(|shards| shards.valid())
    }

    fn materialize(self) -> Self {
        self.with_shards(Module::materialize)
    }

    fn num_params(&self) -> usize {
        self.shape[0] * self.shape[1]
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        if let Held::Dense(shards) = &self.held {
            shards.visit(visitor);
        }
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        self.with_shards(|shards| Module::map(shards, mapper))
    }
}

impl ModuleDisplayDefault for Weight {
    fn content(&self, content: Content) -> Option<Content> {
        content
            .add_formatted(&format!("Weight {:?}", self.shape))
            .optional()
    }
}

impl ModuleDisplay for Weight {}
