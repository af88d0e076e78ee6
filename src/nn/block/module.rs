//! A block as a Burn module. This is written out, because a derived one would take its record keys
//! from the names of the fields, and users' records and saved runs call the mixer `attention`.

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::tensor::Device;

use super::Block;

const CONTAINER: &str = "Struct:Block";

/// Calls `$action!(field, key)` for each layer, in the order in which a version 1 run saved them.
macro_rules! for_each_layer {
    ($action:ident) => {
        $action!(mixer_norm, "attention_norm");
        $action!(mixer, "attention");
        $action!(mixer_output_norm, "attention_output_norm");
        $action!(feed_forward_norm, "feed_forward_norm");
        $action!(feed_forward, "feed_forward");
        $action!(feed_forward_output_norm, "feed_forward_output_norm");
        $action!(embedding_gate, "embedding_gate");
        $action!(output_scale, "output_scale");
    };
}

/// Implements a method that changes each layer by the method of the same name.
macro_rules! on_each_layer {
    ($method:ident($($device:ident)?)) => {
        fn $method(mut self $(, $device: &Device)?) -> Self {
            macro_rules! change {
                ($field:ident, $key:literal) => {
                    self.$field = self.$field.$method($($device)?)
                };
            }
            for_each_layer!(change);
            self
        }
    };
}

impl Module for Block {
    on_each_layer!(fork(device));
    on_each_layer!(to_device(device));
    on_each_layer!(train());
    on_each_layer!(materialize());

    fn valid(&self) -> Self {
        let mut block = self.clone();
        macro_rules! valid {
            ($field:ident, $key:literal) => {
                block.$field = self.$field.valid()
            };
        }
        for_each_layer!(valid);
        block
    }

    fn collect_devices(&self, mut devices: Devices) -> Devices {
        macro_rules! collect {
            ($field:ident, $key:literal) => {
                devices = self.$field.collect_devices(devices)
            };
        }
        for_each_layer!(collect);
        devices
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        macro_rules! visit {
            ($field:ident, $key:literal) => {
                visitor.enter_module($key, CONTAINER);
                self.$field.visit(visitor);
                visitor.exit_module($key, CONTAINER);
            };
        }
        for_each_layer!(visit);
    }

    fn map<M: ModuleMapper>(mut self, mapper: &mut M) -> Self {
        macro_rules! map {
            ($field:ident, $key:literal) => {
                mapper.enter_module($key, CONTAINER);
                self.$field = Module::map(self.$field, mapper);
                mapper.exit_module($key, CONTAINER);
            };
        }
        for_each_layer!(map);
        self
    }
}

impl ModuleDisplayDefault for Block {
    fn content(&self, content: Content) -> Option<Content> {
        let mut content = content.set_top_level_type("Block");
        macro_rules! show {
            ($field:ident, $key:literal) => {
                content = content.add($key, &self.$field)
            };
        }
        for_each_layer!(show);
        content.optional()
    }

    fn num_params(&self) -> usize {
        Module::num_params(self)
    }
}

impl ModuleDisplay for Block {}

impl std::fmt::Display for Block {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.format(Default::default()))
    }
}
