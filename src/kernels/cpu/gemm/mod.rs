//! Matmuls, with one [`Kernel`](kernel::Kernel) for each number type.
//!
//! `matmul` picks the kernel: `float`, `bf16` or `int8_groups`. `schedule` has it pack the left side, and
//! shares the rest between threads in one of two ways:
//!
//! - Many tokens go in panels. For floats, `pack` and `word` lay out 64 columns of the right side,
//!   and `tile` multiplies them.
//! - A few tokens stream the weight as it is stored: floats by `dot`, and quantized weights by
//!   `strip_dot`.
//!
//! `int8_groups` has a tile of its own, which serves both. `int8_rows` is for many tokens only. It shares
//! out the same panels, but goes over the depth in parts.

#[cfg(target_arch = "x86_64")]
mod amx_tile;
mod bf16;
mod dot;
mod float;
mod int8_groups;
mod int8_rows;
mod kernel;
mod matmul;
mod pack;
mod schedule;
mod strip_dot;
#[cfg(test)]
mod tests;
mod tile;
mod word;

pub(crate) use bf16::Rounded;
pub(super) use int8_rows::rotate_rows;
pub(crate) use int8_rows::{Int8Columns, Int8Rows};
pub(crate) use kernel::{Operand, Write};
pub(crate) use matmul::{ComputeDtype, LeftSide};
pub(super) use pack::pack_transposed;
pub(crate) use pack::transpose;
pub(crate) use schedule::FEW_TOKENS;
pub(super) use tile::{Bytes, Left, PANEL, TileMatmul};
pub(crate) use word::Word;
