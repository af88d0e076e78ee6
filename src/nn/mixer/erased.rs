//! A user's mixer behind a trait object, so that a decoder is one type whatever it holds.
//!
//! Burn's `Module`, `ModuleVisitor` and `ModuleMapper` have generic methods, so none of them can be a
//! trait object. Each gets a counterpart here that passes parameters as `dyn Any`.

use std::any::{Any, type_name};
use std::fmt::Debug;
use std::marker::PhantomData;

use burn::module::{Devices, Flag, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Bool, Device, Int, Tensor};

use super::{LayerState, TokenMixer};
use crate::error::{Result, ensure};
use crate::nn::plan::BatchPlan;
use crate::ops::{Caller, ForOptimizer, ForRecord};

/// Calls `$action!(visitor's method, mapper's method, type)` for each type of parameter that is passed.
macro_rules! for_each_parameter_type {
    ($action:ident) => {
        $action!(visit_float, map_float, Tensor<1>);
        $action!(visit_float, map_float, Tensor<2>);
        $action!(visit_float, map_float, Tensor<3>);
        $action!(visit_float, map_float, Tensor<4>);
        $action!(visit_int, map_int, Tensor<1, Int>);
        $action!(visit_int, map_int, Tensor<2, Int>);
        $action!(visit_bool, map_bool, Tensor<1, Bool>);
        $action!(visit_bool, map_bool, Tensor<2, Bool>);
        $action!(visit_flag, map_flag, Flag);
    };
}

/// What a visitor or a mapper is shown, in the order of the module's fields.
enum Event<'a> {
    Enter(&'a str, &'a str),
    Exit(&'a str, &'a str),
    /// An `Option<Param<_>>`, which a mapper takes and puts back.
    Parameter(&'a mut dyn Any),
}

type Listener<'a> = &'a mut dyn FnMut(Event);

/// A visitor and mapper that passes everything on. `C` tells our weights whom it stands for.
struct Relay<'a, C>(Listener<'a>, PhantomData<C>);

impl<C> Relay<'_, C> {
    fn pass<P: 'static>(&mut self, param: P) -> P {
        let mut slot = Some(param);
        (self.0)(Event::Parameter(&mut slot));
        slot.expect("the listener puts it back")
    }
}

impl<C> ModuleVisitor for Relay<'_, C> {
    fn enter_module(&mut self, name: &str, container: &str) {
        (self.0)(Event::Enter(name, container));
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        (self.0)(Event::Exit(name, container));
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.pass(param.clone());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.pass(param.clone());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.pass(param.clone());
    }

    fn visit_flag(&mut self, flag: &Param<Flag>) {
        self.pass(flag.clone());
    }
}

impl<C> ModuleMapper for Relay<'_, C> {
    fn enter_module(&mut self, name: &str, container: &str) {
        (self.0)(Event::Enter(name, container));
    }

    fn exit_module(&mut self, name: &str, container: &str) {
        (self.0)(Event::Exit(name, container));
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.pass(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.pass(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.pass(param)
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.pass(flag)
    }
}

/// A change that `Module` makes to a whole module.
enum Change<'a> {
    Fork(&'a Device),
    ToDevice(&'a Device),
    Train,
    Valid,
    Materialize,
    Map(Caller, Listener<'a>),
}

/// [`TokenMixer`] without its generic methods.
trait DynMixer: Any + Debug + Send + Sync {
    fn dyn_mix(&self, x: Tensor<2>, plan: &BatchPlan, states: &mut [&mut LayerState]) -> Tensor<2>;
    fn dyn_prepare(&self, plan: &mut BatchPlan, states: &[&mut LayerState]) -> Result<()>;
    fn dyn_devices(&self, devices: Devices) -> Devices;
    fn dyn_visit(&self, caller: Caller, listener: Listener);
    fn changed(self: Box<Self>, change: Change) -> ErasedMixer;
    fn cloned(&self) -> ErasedMixer;
    fn type_name(&self) -> &'static str;
}

impl<M: TokenMixer> DynMixer for M {
    fn dyn_mix(&self, x: Tensor<2>, plan: &BatchPlan, states: &mut [&mut LayerState]) -> Tensor<2> {
        self.mix(x, plan, states)
    }

    fn dyn_prepare(&self, plan: &mut BatchPlan, states: &[&mut LayerState]) -> Result<()> {
        self.prepare(plan, states)
    }

    fn dyn_devices(&self, devices: Devices) -> Devices {
        self.collect_devices(devices)
    }

    fn dyn_visit(&self, caller: Caller, listener: Listener) {
        match caller {
            Caller::Optimizer => self.visit(&mut Relay::<ForOptimizer>(listener, PhantomData)),
            Caller::Record => self.visit(&mut Relay::<ForRecord>(listener, PhantomData)),
            Caller::Other => self.visit(&mut Relay::<()>(listener, PhantomData)),
        }
    }

    fn changed(self: Box<Self>, change: Change) -> ErasedMixer {
        let mixer = *self;
        ErasedMixer(Box::new(match change {
            Change::Fork(device) => mixer.fork(device),
            Change::ToDevice(device) => mixer.to_device(device),
            Change::Train => mixer.train(),
            Change::Valid => mixer.valid(),
            Change::Materialize => mixer.materialize(),
            Change::Map(caller, listener) => match caller {
                Caller::Optimizer => mixer.map(&mut Relay::<ForOptimizer>(listener, PhantomData)),
                Caller::Record => mixer.map(&mut Relay::<ForRecord>(listener, PhantomData)),
                Caller::Other => mixer.map(&mut Relay::<()>(listener, PhantomData)),
            },
        }))
    }

    fn cloned(&self) -> ErasedMixer {
        ErasedMixer(Box::new(self.clone()))
    }

    fn type_name(&self) -> &'static str {
        type_name::<M>()
    }
}

/// A mixer of any type, with the methods of `TokenMixer` and `Module`.
#[derive(Debug)]
pub(super) struct ErasedMixer(Box<dyn DynMixer>);

impl Clone for ErasedMixer {
    fn clone(&self) -> Self {
        self.0.cloned()
    }
}

impl ErasedMixer {
    /// Refuses a mixer with a parameter that optimizers and records would not be shown.
    pub(super) fn new(mixer: impl TokenMixer) -> Result<Self> {
        let mut are_all_known = true;
        mixer.dyn_visit(Caller::Optimizer, &mut |event| {
            if let Event::Parameter(slot) = event {
                let mut is_known = false;
                macro_rules! recognize {
                    ($visit:ident, $map:ident, $value:ty) => {
                        is_known |= slot.is::<Option<Param<$value>>>()
                    };
                }
                for_each_parameter_type!(recognize);
                are_all_known &= is_known;
            }
        });
        ensure!(
            are_all_known,
            "a mixer's float parameters may have up to 4 axes, and its others up to 2; hold a larger one flat, and \
             reshape it in `mix`"
        );
        Ok(Self(Box::new(mixer)))
    }

    pub(super) fn as_any(&self) -> &dyn Any {
        &*self.0
    }

    pub(super) fn type_name(&self) -> &'static str {
        self.0.type_name()
    }

    pub(super) fn mix(
        &self,
        x: Tensor<2>,
        plan: &BatchPlan,
        states: &mut [&mut LayerState],
    ) -> Tensor<2> {
        self.0.dyn_mix(x, plan, states)
    }

    pub(super) fn prepare(&self, plan: &mut BatchPlan, states: &[&mut LayerState]) -> Result<()> {
        self.0.dyn_prepare(plan, states)
    }

    pub(super) fn collect_devices(&self, devices: Devices) -> Devices {
        self.0.dyn_devices(devices)
    }

    pub(super) fn fork(self, device: &Device) -> Self {
        self.0.changed(Change::Fork(device))
    }

    #[expect(clippy::wrong_self_convention, reason = "the name is Burn's")]
    pub(super) fn to_device(self, device: &Device) -> Self {
        self.0.changed(Change::ToDevice(device))
    }

    pub(super) fn train(self) -> Self {
        self.0.changed(Change::Train)
    }

    pub(super) fn valid(&self) -> Self {
        self.clone().0.changed(Change::Valid)
    }

    pub(super) fn materialize(self) -> Self {
        self.0.changed(Change::Materialize)
    }

    pub(super) fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        let listener: Listener = &mut |event| match event {
            Event::Enter(name, container) => visitor.enter_module(name, container),
            Event::Exit(name, container) => visitor.exit_module(name, container),
            Event::Parameter(slot) => {
                macro_rules! visit {
                    ($visit:ident, $map:ident, $value:ty) => {
                        if let Some(Some(param)) = slot.downcast_ref::<Option<Param<$value>>>() {
                            visitor.$visit(param);
                        }
                    };
                }
                for_each_parameter_type!(visit);
            }
        };
        self.0.dyn_visit(Caller::of::<V>(), listener);
    }

    pub(super) fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let listener: Listener = &mut |event| match event {
            Event::Enter(name, container) => mapper.enter_module(name, container),
            Event::Exit(name, container) => mapper.exit_module(name, container),
            Event::Parameter(slot) => {
                macro_rules! map {
                    ($visit:ident, $map:ident, $value:ty) => {
                        if let Some(slot) = slot.downcast_mut::<Option<Param<$value>>>() {
                            *slot = slot.take().map(|param| mapper.$map(param));
                        }
                    };
                }
                for_each_parameter_type!(map);
            }
        };
        self.0.changed(Change::Map(Caller::of::<M>(), listener))
    }
}
