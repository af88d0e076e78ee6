//! A weight as a whole Burn module.
//!
//! Burn reaches parameters through visitors and mappers, and gives a module no other way to be
//! saved or optimized. Two kinds of them must see a weight differently from the rest:
//!
//! - Optimizers read the value of every parameter at every step, so they are not shown a packed
//!   weight. It is frozen, and they would do nothing with it.
//! - Records must not depend on the device, so they are shown a sharded weight as one matrix.
//!
//! Everything else sees a packed weight as a lazy parameter. It stays packed unless a mapper
//! changes or unfreezes it.
//!
//! The two kinds are recognized by their types' names, because Burn 0.22 offers nothing sounder.
//! Those types are private and have no `TypeId`, the traits do not say what a visitor is for, and a
//! derived module passes `into_record` on to its fields only as a visit. Tests guard the names.

use std::any::type_name;

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::tensor::Device;

use super::matrix::{Storage, Weight};
use super::packed::{Packed, PackedRows};
use super::parameter::shown;
use super::record;
use super::shards::{self, Shards};
use crate::kernels::cpu::matrix::Matrix;
use crate::ops::dispatch::stores;

/// Who is visiting or mapping a module.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    Optimizer,
    Record,
    Other,
}

/// A visitor or a mapper with this type parameter acts for an optimizer.
pub(crate) struct ForOptimizer;

/// A visitor or a mapper with this type parameter acts for a record.
pub(crate) struct ForRecord;

impl Caller {
    pub(crate) fn of<T>() -> Self {
        let name = type_name::<T>();
        if name.starts_with("burn_optim::") || name.contains(type_name::<ForOptimizer>()) {
            Self::Optimizer
        } else if name.starts_with("burn_core::store::")
            || name.starts_with("burn_store::")
            || name.starts_with(record::TYPE_PREFIX)
            || name.contains(type_name::<ForRecord>())
        {
            Self::Record
        } else {
            Self::Other
        }
    }
}

/// What a visitor or a mapper of type `T` is shown.
fn parts_for<T>(packed: &Packed) -> Vec<PackedRows> {
    if Caller::of::<T>() == Caller::Record {
        vec![packed.whole()]
    } else {
        packed.parts()
    }
}

fn map_packed<M: ModuleMapper>(packed: Packed, mapper: &mut M) -> Storage {
    let parts = parts_for::<M>(&packed);
    let lazy = Vec::from_iter(parts.iter().map(PackedRows::lazy));
    let mapped = Module::map(lazy.clone(), mapper);
    let mut pairs = lazy.into_iter().zip(&mapped).zip(&parts);
    if pairs.all(|((lazy, mapped), part)| part.is_unchanged(lazy, mapped)) {
        return Storage::Packed(Packed {
            id: mapped[0].id,
            ..packed
        });
    }
    if mapped.len() < packed.stored.len() {
        return Storage::Dense(shards::split_again(&mapped, &packed.device));
    }
    dense(mapped)
}

/// A dense weight is never held lazily, so that a lazy parameter is known to be frozen.
fn dense(shards: Shards) -> Storage {
    for shard in &shards {
        drop(shard.base());
    }
    Storage::Dense(shards)
}

fn load_sharded(shards: Shards, shape: [usize; 2], mapper: &mut impl ModuleMapper) -> Shards {
    let whole = Module::map(vec![shards::joined_on_host(&shards, shape)], mapper);
    if !whole[0].is_initialized() {
        // The record does not hold this weight.
        return shards;
    }
    shards::split_again(&whole, &shards[0].lazy_device())
}

impl Weight {
    /// Moves to `device`. As with Burn's own parameters, autodiff stays on or off as it was.
    fn moved(self, device: &Device, move_shards: fn(Shards, &Device) -> Shards) -> Self {
        let target = device.clone().with_autodiff_context_from(&self.device());
        let shape = self.shape;
        self.with_storage(|storage| match storage {
            Storage::Packed(packed) if packed.device == target => Storage::Packed(packed),
            Storage::Packed(packed) if stores(device, packed.raw.format) => {
                Storage::Packed(Packed::new(packed.raw, packed.id, &target))
            }
            Storage::Packed(packed) => {
                let matrix = Matrix::of(&packed.raw);
                Storage::Dense(shards::split(matrix, packed.id, &target, false))
            }
            Storage::Dense(shards) => {
                let counts = shards.iter().map(|shard| shard.lazy_shape()[0]);
                let wanted = shards::row_ranges(shape, device);
                if counts.eq(wanted.iter().map(|rows| rows.len())) {
                    Storage::Dense(move_shards(shards, device))
                } else {
                    Storage::Dense(shards::split_again(&shards, &target))
                }
            }
        })
    }

    fn with_autodiff(
        self,
        change_shards: fn(Shards) -> Shards,
        change_device: fn(Device) -> Device,
    ) -> Self {
        self.with_storage(|storage| match storage {
            Storage::Dense(shards) => Storage::Dense(change_shards(shards)),
            Storage::Packed(packed) => Storage::Packed(Packed {
                device: change_device(packed.device),
                ..packed
            }),
        })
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
        self.with_autodiff(Module::train, Device::autodiff)
    }

    fn valid(&self) -> Self {
        self.clone()
            .with_autodiff(|shards| shards.valid(), Device::without_autodiff)
    }

    fn materialize(mut self) -> Self {
        if let Storage::Dense(shards) = self.storage {
            self.storage = Storage::Dense(shards.materialize());
        }
        self
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        match &self.storage {
            Storage::Packed(_) if Caller::of::<V>() == Caller::Optimizer => {}
            Storage::Packed(packed) => {
                Vec::from_iter(parts_for::<V>(packed).iter().map(PackedRows::lazy)).visit(visitor);
            }
            Storage::Dense(shards) if shards.len() > 1 && Caller::of::<V>() == Caller::Record => {
                vec![shards::joined_on_host(shards, self.shape)].visit(visitor);
            }
            Storage::Dense(shards) => {
                Vec::from_iter(shards.iter().cloned().map(shown)).visit(visitor)
            }
        }
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let shape = self.shape;
        self.with_storage(|storage| match storage {
            Storage::Packed(packed) if Caller::of::<M>() == Caller::Optimizer => {
                Storage::Packed(packed)
            }
            Storage::Packed(packed) => map_packed(packed, mapper),
            Storage::Dense(shards) if shards.len() > 1 && Caller::of::<M>() == Caller::Record => {
                Storage::Dense(load_sharded(shards, shape, mapper))
            }
            Storage::Dense(shards) => {
                let shards = Vec::from_iter(shards.into_iter().map(shown));
                dense(Module::map(shards, mapper))
            }
        })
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

#[cfg(all(test, any(feature = "flex", feature = "ndarray")))]
mod tests {
    use burn::module::Param;
    use burn::optim::{AdamWConfig, GradientsParams};
    use burn::tensor::Tensor;

    use super::*;
    use crate::Backend;
    use crate::quant::{RawTensor, WeightType};

    fn packed() -> Weight {
        let device = Backend::compiled()[0].open().unwrap().device;
        let raw = RawTensor::from_f32((0..12).map(|i| i as f32).collect(), vec![3, 4]);
        Weight::frozen(raw, WeightType::Q8, &device.autodiff()).unwrap()
    }

    #[test]
    fn a_weight_stays_packed_until_it_is_changed_or_unfrozen() {
        let weight = packed();
        assert!(Weight::is_packed(&weight.clone().freeze().valid().train()));
        assert!(Weight::is_packed(
            &weight.clone().load_record(weight.clone().into_record())
        ));
        assert!(!Weight::is_packed(&weight.clone().unfreeze()));
        assert!(!Weight::is_packed(&weight.valid().unfreeze()));

        struct DoubleLazily;
        impl ModuleMapper for DoubleLazily {
            fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
                param.init_mapper(|value| value * 2.0)
            }
        }
        let doubled: Vec<f32> = weight.to_f32().iter().map(|value| 2.0 * value).collect();
        assert_eq!(weight.map(&mut DoubleLazily).to_f32(), doubled);
    }

    /// Guards the names in [`Caller::of`] against a change in Burn.
    #[test]
    fn burns_optimizers_do_not_read_a_packed_weight() {
        let mut weight = packed();
        let device = weight.device();
        // Widening this would panic: its bytes are too few for its shape.
        if let Storage::Packed(packed) = &mut weight.storage {
            std::sync::Arc::make_mut(&mut packed.raw).shape = vec![300, 4];
        }
        let grads = Tensor::<1>::ones([1], &device)
            .require_grad()
            .sum()
            .backward();
        let grads = GradientsParams::from_grads(grads, &weight);
        assert!(Weight::is_packed(
            &AdamWConfig::new().init().step(0.1, weight, grads)
        ));
    }
}
