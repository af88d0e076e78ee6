//! Matrix products, with one [`Kernel`](kernel::Kernel) for each number type.

mod bf16;
mod dot;
mod float;
mod int8;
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
pub(super) use dot::Dots;
pub(super) use kernel::Output;
pub(crate) use kernel::Write;
pub(crate) use matmul::Arithmetic;
pub(super) use pack::pack_transposed;
pub(crate) use pack::transpose;
pub(super) use tile::{Left, PANEL, Product};
pub(crate) use word::Word;
