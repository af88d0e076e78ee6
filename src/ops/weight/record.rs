//! Reading and replacing the tensors of any module, one at a time. They have the paths that Burn's
//! records give them, and a packed or sharded weight is one f32 matrix here too.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, Parameter};
use burn::tensor::kind::Basic;
use burn::tensor::{Bool, DType, Int, Tensor, TensorData};

/// How the type names of this file's visitor and mapper start.
pub(super) const TYPE_PREFIX: &str = module_path!();

/// A parameter or a running state.
pub(crate) struct ModuleTensor<'a> {
    pub(crate) path: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) dtype: DType,
    /// Copies the values from the device.
    pub(crate) read: &'a dyn Fn() -> TensorData,
}

pub(crate) fn visit_tensors(module: &impl Module, mut visit: impl FnMut(ModuleTensor)) {
    module.visit(&mut Reader(Vec::new(), &mut visit));
}

/// Gives each tensor the values that `values_of` has for its path, converted to the type that comes
/// with them. A parameter keeps its id and its device, and stays trainable or frozen.
pub(crate) fn replace_tensors<M: Module>(
    module: M,
    values_of: impl Fn(&str) -> (TensorData, DType),
) -> M {
    module.map(&mut Replacer(Vec::new(), &values_of))
}

struct Reader<'a>(Vec<String>, &'a mut dyn FnMut(ModuleTensor));

impl Reader<'_> {
    fn show<const D: usize, K: Basic>(&mut self, tensor: Tensor<D, K>) {
        (self.1)(ModuleTensor {
            path: self.0.join("."),
            shape: tensor.dims().to_vec(),
            dtype: tensor.dtype(),
            read: &|| tensor.to_data(),
        });
    }
}

impl ModuleVisitor for Reader<'_> {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.0.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.0.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.show(param.transform_for_save().val());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.show(param.transform_for_save().val());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.show(param.transform_for_save().val());
    }
}

struct Replacer<'a>(Vec<String>, &'a dyn Fn(&str) -> (TensorData, DType));

impl Replacer<'_> {
    fn replace<const D: usize, K: Basic>(&self, param: Param<Tensor<D, K>>) -> Param<Tensor<D, K>>
    where
        Tensor<D, K>: Parameter,
    {
        let (values, dtype) = (self.1)(&self.0.join("."));
        let tensor = Tensor::from_data(values, (&param.lazy_device(), dtype));
        let id = param.id;
        param.transform_for_load(tensor, id)
    }
}

impl ModuleMapper for Replacer<'_> {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.0.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.0.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.replace(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.replace(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.replace(param)
    }
}

#[cfg(test)]
mod tests {
    use super::super::matrix::{Storage, Weight};
    use super::super::parameter::parameter;
    use super::*;
    use crate::Backend;

    #[test]
    fn a_sharded_weight_is_one_tensor() {
        let device = Backend::Auto.open().unwrap().device;
        let shard = |values: [f32; 2]| parameter(values.to_vec(), [1, 2], &device, true);
        let mut weight = Weight::from_tensor(Tensor::zeros([2, 2], &device));
        weight.storage = Storage::Dense(vec![shard([1.0, 2.0]), shard([3.0, 4.0])]);

        let mut seen = Vec::new();
        visit_tensors(&weight, |tensor| seen.push(((tensor.read)(), tensor.path)));
        let whole = TensorData::from([[1.0_f32, 2.0], [3.0, 4.0]]);
        assert_eq!(seen, [(whole, "0".to_owned())]);

        let other = TensorData::from([[5.0_f32, 6.0], [7.0, 8.0]]);
        let weight = replace_tensors(weight, |_| (other.clone(), DType::F32));
        assert_eq!(weight.to_f32(), [5.0, 6.0, 7.0, 8.0]);
    }
}
