//! The ids of trainable parameters. Burn's optimizers keep their state by these, so a model that is
//! saved and loaded again must get them back for that state to find its parameters.

use std::collections::BTreeMap;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::Tensor;

use crate::ops::is_trainable;

/// By the parameter's path in the module.
pub(crate) type ParamIds = BTreeMap<String, u64>;

#[derive(Default)]
struct Walk {
    path: Vec<String>,
    ids: ParamIds,
}

impl ModuleVisitor for Walk {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        // A lazy parameter is frozen.
        if param.is_initialized() && is_trainable(param) {
            self.ids.insert(self.path.join("."), param.id.val());
        }
    }
}

impl ModuleMapper for Walk {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, mut param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if let Some(&id) = self.ids.get(&self.path.join(".")) {
            param.id = id.into();
        }
        param
    }
}

pub(super) fn read(module: &impl Module) -> ParamIds {
    let mut walk = Walk::default();
    module.visit(&mut walk);
    walk.ids
}

pub(super) fn restore<M: Module>(module: M, ids: &ParamIds) -> M {
    module.map(&mut Walk {
        path: Vec::new(),
        ids: ids.clone(),
    })
}
