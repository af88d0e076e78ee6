//! The one weight type: an `[out, in]` matrix, however it is stored.

mod checksum;
mod matrix;
mod module;
mod packed;
mod parameter;
mod record;
mod shards;

pub(crate) use checksum::checksum;
#[cfg(feature = "text")]
pub(crate) use checksum::matrix_checksum;
pub(crate) use matrix::Weight;
pub(super) use matrix::WeightView;
pub(crate) use module::{Caller, ForOptimizer, ForRecord};
pub(super) use parameter::with_autodiff_of;
pub(crate) use parameter::{Parameter, is_trainable, parameter};
pub(crate) use record::{replace_tensors, visit_tensors};
