//! Making Burn's parameters, and asking about them without forcing a lazy one.

use burn::module::{Module, ModuleVisitor, Param, ParamId};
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
pub(super) fn is_reparameterized(param: &Param<Tensor<2>>) -> bool {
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
