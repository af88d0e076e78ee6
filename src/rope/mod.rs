//! Rotary position embedding (RoPE): each pair of a query or key is rotated by an angle proportional to
//! its position.

mod config;
mod encoding;
mod positions;
mod scaling;
mod self_extend;
mod table;

pub use config::{MultiAxis, Pairing, RotaryEncodingConfig};
pub use encoding::{Axes, RotaryEncoding};
pub use positions::Positions;
#[cfg(feature = "text")]
pub(crate) use scaling::raised_base;
pub use scaling::{Llama3, LongRope, RopeScaling, Yarn};
pub(crate) use self_extend::SINKS;
pub use self_extend::SelfExtend;
