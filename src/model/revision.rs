//! Telling whether a model's parameters may have changed, without reading them.

use std::sync::atomic::{AtomicU64, Ordering};

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::tensor::Device;

/// A number that copies of a module share until one of them is mapped. Burn changes parameters
/// only through mappers, in optimizers and in loading a record too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Revision(u64);

impl Revision {
    /// One that nothing else has.
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl Module for Revision {
    fn map<M: ModuleMapper>(self, _: &mut M) -> Self {
        Self::new()
    }

    fn visit<V: ModuleVisitor>(&self, _: &mut V) {}

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn fork(self, _: &Device) -> Self {
        self
    }

    fn to_device(self, _: &Device) -> Self {
        self
    }

    fn train(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        *self
    }

    fn materialize(self) -> Self {
        self
    }
}

impl ModuleDisplayDefault for Revision {
    fn content(&self, _: Content) -> Option<Content> {
        None
    }
}

impl ModuleDisplay for Revision {}
