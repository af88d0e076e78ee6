//! The layers that a [`Decoder`](crate::Decoder) is made of, for models of your own.
//!
//! Each is a Burn module, made by `XConfig::new(..).with_y(..).init(&device)`. It computes in f32,
//! runs this crate's kernels on Flex and ndarray, and mixes freely with Burn's own layers.
//!
//! Axes are called `batch`, `seq`, `width` (of the residual stream), `heads`, `key_heads` and `dim`
//! (of one head).
//!
//! ```
//! use burn::module::Module;
//! use burn::tensor::{Distribution, Tensor};
//! use rotary_lm::nn::{Block, BlockConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig};
//! use rotary_lm::{Backend, MultiHeadAttentionConfig, TokenLayout};
//!
//! /// Forecasts a number from a series of measurements.
//! #[derive(Module, Debug)]
//! struct Forecaster {
//!     input: Linear,
//!     block: Block,
//!     norm: RmsNorm,
//!     output: Linear,
//! }
//!
//! let device = Backend::Auto.open()?.device.autodiff();
//! let attention = MultiHeadAttentionConfig::new(16, 2).with_dropout(Some(0.1));
//! let model = Forecaster {
//!     input: LinearConfig::new(3, 16).init(&device)?,
//!     block: BlockConfig::new(attention, 48).init(&device)?,
//!     norm: RmsNormConfig::new(16).init(&device)?,
//!     output: LinearConfig::new(16, 1).with_bias(true).init(&device)?,
//! };
//!
//! let series = Tensor::<3>::random([4, 10, 3], Distribution::Default, &device);
//! let x = model.input.forward(series);
//! let x = model.block.forward(x, &TokenLayout::default(), None)?;
//! let forecasts = model.output.forward(model.norm.forward(x));
//! assert_eq!(forecasts.dims(), [4, 10, 1]);
//! # Ok::<(), rotary_lm::Error>(())
//! ```

// Inside the layers, activations are `[tokens, width]`, and methods that take them are `forward_rows`.

mod activations;
mod attention;
mod block;
mod checks;
mod conv;
mod delta_net;
mod feed_forward;
mod layer_embedding;
mod layout;
mod linear;
mod lora;
mod mixer;
mod norm;
mod plan;
mod shared_prefixes;
mod short_conv;
mod spec;
mod state_dict;

pub use crate::ops::Activation;
pub(crate) use activations::Activations;
pub(crate) use attention::SharedKeys;
pub use attention::{
    AttentionTensors, KvCache, KvSharing, Memory, MultiHeadAttention, MultiHeadAttentionConfig,
    NormScope, QueryScaling,
};
pub use block::{Block, BlockConfig, NormPlacement};
pub(crate) use checks::{check_input, positive, within};
pub use delta_net::{GatedDeltaNet, GatedDeltaNetConfig};
pub use feed_forward::{FeedForward, FeedForwardConfig};
pub use layer_embedding::LayerEmbeddingGate;
pub(crate) use layer_embedding::LayerEmbeddings;
pub use layout::TokenLayout;
pub(crate) use linear::on_rows;
pub use linear::{Linear, LinearConfig};
pub(crate) use lora::Lora;
pub use lora::LoraConfig;
pub(crate) use mixer::MAX_SNAPSHOTS;
pub use mixer::{LayerState, Mixer, RecurrentMixerConfig, RecurrentState, TokenMixer};
pub use norm::{RmsNorm, RmsNormConfig};
pub use plan::BatchPlan;
#[cfg(feature = "text")]
pub(crate) use plan::SequenceGroup;
#[cfg(feature = "text")]
pub(crate) use shared_prefixes::SharedPrefixes;
pub use short_conv::{ShortConv, ShortConvConfig};
pub(crate) use spec::{BlockSlot, Kind, Spec};
pub(crate) use state_dict::{Mode, StateDict};
