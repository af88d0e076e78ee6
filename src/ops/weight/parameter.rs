//! Making Burn's parameters, asking about them without forcing a lazy one, and showing frozen ones as
//! lazy.
//!
//! A packed matrix is lazy by nature. Frozen parameters that are tensors already are made to look
//! the same, so that one test, `is_initialized`, tells a visitor or a mapper what is trainable.

use std::ops::Deref;

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
    Param, ParamId,
};
use burn::tensor::{DType, Device, Tensor};

use crate::ops::host::upload;

/// A parameter that has autodiff on if `device` does. If not, [`Module::train`] turns it on later.
pub(crate) fn parameter<const D: usize>(
    values: Vec<f32>,
    shape: [usize; D],
    device: &Device,
    trainable: bool,
) -> Param<Tensor<D>> {
    let tensor = with_autodiff_of(device, upload(values, shape, device));
    if trainable {
        Param::from_tensor(tensor)
    } else {
        Param::initialized(ParamId::new(), tensor)
    }
}

/// Gives a tensor that is outside any graph the autodiff settings of `device`.
pub(in crate::ops) fn with_autodiff_of<const D: usize>(
    device: &Device,
    tensor: Tensor<D>,
) -> Tensor<D> {
    match device.gradient_checkpointing_strategy() {
        Some(strategy) => tensor
            .autodiff()
            .with_gradient_checkpointing_strategy(strategy),
        None => tensor,
    }
}

/// Whether `param` gets a gradient once autodiff is on.
///
/// Burn keeps that flag private, but carries it over to a loaded value. So a one-value copy is
/// loaded and asked.
pub(crate) fn is_trainable<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    let device = param.lazy_device().without_autodiff();
    let one_value = Tensor::empty([1; D], (&device, DType::F32));
    let copy = param.clone().transform_for_load(one_value, param.id);
    copy.train().is_require_grad()
}

/// Whether `param` is computed from further parameters, as after Burn's own `apply_lora`.
pub(super) fn is_reparameterized<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    struct Nested(bool);
    impl ModuleVisitor for Nested {
        fn enter_module(&mut self, _name: &str, _container: &str) {
            self.0 = true;
        }
    }
    let mut nested = Nested(false);
    param.visit(&mut nested);
    nested.0
}

/// A parameter that is shown as lazy while it is frozen. It adds nothing to a path.
#[derive(Clone, Debug)]
pub(crate) struct Parameter<const D: usize>(Param<Tensor<D>>);

impl<const D: usize> From<Param<Tensor<D>>> for Parameter<D> {
    fn from(param: Param<Tensor<D>>) -> Self {
        Self(param)
    }
}

impl<const D: usize> Deref for Parameter<D> {
    type Target = Param<Tensor<D>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// `param` as a visitor or a mapper is given it.
pub(super) fn shown<const D: usize>(param: Param<Tensor<D>>) -> Param<Tensor<D>> {
    if param.is_require_grad() || is_trainable(&param) || is_reparameterized(&param) {
        return param;
    }
    let tensor = param.val();
    let (device, shape) = (tensor.device(), tensor.shape());
    let read = move |device: &Device, require_grad: bool| {
        tensor.to_device(device).set_require_grad(require_grad)
    };
    Param::uninitialized(param.id, read, device, false, shape)
}

impl<const D: usize> Module for Parameter<D> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        shown(self.0.clone()).visit(visitor);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let mapped = Module::map(shown(self.0), mapper);
        // What is held is never lazy.
        drop(mapped.base());
        Self(mapped)
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.0.collect_devices(devices)
    }

    fn fork(self, device: &Device) -> Self {
        Self(Module::fork(self.0, device))
    }

    fn to_device(self, device: &Device) -> Self {
        Self(Module::to_device(self.0, device))
    }

    fn train(self) -> Self {
        Self(self.0.train())
    }

    fn valid(&self) -> Self {
        Self(self.0.valid())
    }

    fn materialize(self) -> Self {
        Self(self.0.materialize())
    }
}

impl<const D: usize> ModuleDisplayDefault for Parameter<D> {
    fn content(&self, content: Content) -> Option<Content> {
        ModuleDisplayDefault::content(&self.0, content)
    }
}

impl<const D: usize> ModuleDisplay for Parameter<D> {}
