//! The one weight type: an `[out, in]` matrix, however it is stored.

mod checksum;
mod matrix;
mod module;
mod packed;
mod parameter;
mod shards;

pub(crate) use checksum::checksum;
pub(crate) use matrix::Weight;
pub(super) use matrix::WeightView;
pub(super) use parameter::with_autodiff_of;
pub(crate) use parameter::{is_trainable, parameter};
