//! The token mixer: the half of a block in which tokens see each other.

mod erased;
mod recurrent;
mod state;

use std::any::Any;

use burn::module::{
    Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
};
use burn::tensor::{Device, Tensor};

use erased::ErasedMixer;
pub use recurrent::RecurrentMixerConfig;
pub(crate) use state::MAX_SNAPSHOTS;
pub use state::{LayerState, RecurrentState};

use super::attention::{MultiHeadAttention, SharedKeys};
use super::delta_net::GatedDeltaNet;
use super::plan::BatchPlan;
use super::short_conv::ShortConv;
use crate::error::Result;

/// A layer that can take the place of attention in a [`Block`](super::Block).
///
/// Implement it for a Burn module of your own, and pass that to [`Block::new`](super::Block::new) or
/// [`Decoder::set_mixer`](crate::Decoder::set_mixer). In a decoder, the mixer must be causal: a token's
/// output may depend only on that token and on those before it. `docs/architecture.md` in the
/// repository has a whole example.
pub trait TokenMixer: Module + Sync + 'static {
    /// Mixes the tokens of a forward pass. Work on single tokens, such as a projection, can take all
    /// rows at once. Work across tokens goes through [`BatchPlan::scan`], which takes `states` as they
    /// are given here.
    ///
    /// # Shapes
    /// `x` and the result are `[tokens, width]`, in f32.
    fn mix(&self, x: Tensor<2>, plan: &BatchPlan, states: &mut [&mut LayerState]) -> Tensor<2>;

    /// Refuses a pass that [`mix`](TokenMixer::mix) could not run. It is called for every layer before
    /// any state changes. A mixer that holds a [`MultiHeadAttention`] should pass the call on to it.
    fn prepare(&self, plan: &mut BatchPlan, states: &[&mut LayerState]) -> Result<()> {
        let _ = states;
        plan.check_no_blocked_keys()
    }
}

/// The [`TokenMixer`] of a block, of any type.
#[derive(Clone, Debug)]
pub struct Mixer(Layer);

#[derive(Clone, Debug)]
enum Layer {
    Attention(Box<MultiHeadAttention>),
    ShortConv(Box<ShortConv>),
    DeltaNet(Box<GatedDeltaNet>),
    Custom(ErasedMixer),
}

/// Evaluates `$body` with `$layer` bound to whichever layer there is.
macro_rules! with_layer {
    ($mixer:expr, $layer:ident => $body:expr) => {
        match $mixer {
            Layer::Attention($layer) => $body,
            Layer::ShortConv($layer) => $body,
            Layer::DeltaNet($layer) => $body,
            Layer::Custom($layer) => $body,
        }
    };
}

/// Replaces whichever layer there is by `$body`.
macro_rules! map_layer {
    ($mixer:expr, $layer:ident => $body:expr) => {
        Mixer(match $mixer {
            Layer::Attention($layer) => Layer::Attention(Box::new($body)),
            Layer::ShortConv($layer) => Layer::ShortConv(Box::new($body)),
            Layer::DeltaNet($layer) => Layer::DeltaNet(Box::new($body)),
            Layer::Custom($layer) => Layer::Custom($body),
        })
    };
}

impl Mixer {
    /// Wraps a mixer. Its float parameters may have up to four axes, and its others up to two.
    pub fn new(mixer: impl TokenMixer) -> Result<Self> {
        match (&mixer as &dyn Any).downcast_ref::<MultiHeadAttention>() {
            Some(attention) => Ok(attention.clone().into()),
            None => Self::custom(mixer),
        }
    }

    /// Wraps a mixer so that a decoder's settings leave it alone, even if it is attention.
    pub(crate) fn custom(mixer: impl TokenMixer) -> Result<Self> {
        Ok(Self(Layer::Custom(ErasedMixer::new(mixer)?)))
    }

    /// The layer itself, if it is of type `M`, such as [`MultiHeadAttention`].
    pub fn downcast_ref<M: TokenMixer>(&self) -> Option<&M> {
        match &self.0 {
            Layer::Attention(layer) => (&**layer as &dyn Any).downcast_ref(),
            Layer::ShortConv(layer) => (&**layer as &dyn Any).downcast_ref(),
            Layer::DeltaNet(layer) => (&**layer as &dyn Any).downcast_ref(),
            Layer::Custom(mixer) => mixer.as_any().downcast_ref(),
        }
    }

    /// The layer itself, if it is of type `M` and a config has made it.
    pub(crate) fn downcast_mut<M: TokenMixer>(&mut self) -> Option<&mut M> {
        match &mut self.0 {
            Layer::Attention(layer) => (&mut **layer as &mut dyn Any).downcast_mut(),
            Layer::ShortConv(layer) => (&mut **layer as &mut dyn Any).downcast_mut(),
            Layer::DeltaNet(layer) => (&mut **layer as &mut dyn Any).downcast_mut(),
            Layer::Custom(_) => None,
        }
    }

    /// [`TokenMixer::prepare`], after a check that each state fits its sequences.
    pub(crate) fn prepare(&self, plan: &mut BatchPlan, states: &[&mut LayerState]) -> Result<()> {
        for (state, group) in states.iter().zip(&plan.groups) {
            state.check(group.batch)?;
        }
        match &self.0 {
            Layer::Attention(attention) => attention.prepare_sharing(plan, states),
            other => with_layer!(other, layer => layer.prepare(plan, states)),
        }
    }

    /// [`TokenMixer::mix`], after which each state counts the new tokens as seen.
    pub(crate) fn mix(
        &self,
        x: Tensor<2>,
        plan: &BatchPlan,
        states: &mut [&mut LayerState],
        shared: &mut SharedKeys,
    ) -> Tensor<2> {
        let mixed = match &self.0 {
            Layer::Attention(attention) => attention.mix_sharing(x, plan, states, shared),
            other => with_layer!(other, layer => layer.mix(x, plan, states)),
        };
        for (state, group) in states.iter_mut().zip(&plan.groups) {
            state.advance(group.seq);
        }
        mixed
    }
}

impl From<MultiHeadAttention> for Mixer {
    fn from(attention: MultiHeadAttention) -> Self {
        Self(Layer::Attention(Box::new(attention)))
    }
}

// A derived module would put the variant's name into every record key.
impl Module for Mixer {
    fn collect_devices(&self, devices: Devices) -> Devices {
        with_layer!(&self.0, layer => layer.collect_devices(devices))
    }

    fn fork(self, device: &Device) -> Self {
        map_layer!(self.0, layer => layer.fork(device))
    }

    fn to_device(self, device: &Device) -> Self {
        map_layer!(self.0, layer => layer.to_device(device))
    }

    fn train(self) -> Self {
        map_layer!(self.0, layer => layer.train())
    }

    fn valid(&self) -> Self {
        map_layer!(&self.0, layer => layer.valid())
    }

    fn materialize(self) -> Self {
        map_layer!(self.0, layer => layer.materialize())
    }

    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        with_layer!(&self.0, layer => layer.visit(visitor));
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        map_layer!(self.0, layer => layer.map(mapper))
    }
}

impl ModuleDisplayDefault for Mixer {
    fn content(&self, content: Content) -> Option<Content> {
        match &self.0 {
            Layer::Attention(attention) => attention.content(content),
            Layer::ShortConv(layer) => layer.content(content),
            Layer::DeltaNet(layer) => layer.content(content),
            Layer::Custom(mixer) => content.add_formatted(&mixer.type_name()).optional(),
        }
    }
}

impl ModuleDisplay for Mixer {}
