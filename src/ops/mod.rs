//! The few hot operations. Each has a reference implementation in plain `Tensor` code, called
//! `reference`, which runs and differentiates on every backend. On Flex and ndarray, a function called
//! `kernel` runs `kernels::cpu` instead, forward and backward. On libtorch and the CubeCL backends,
//! `fused` runs their kernels. The choice is made here, so the model never asks which backend it is
//! on.

#[cfg(any(feature = "text", test))]
mod adamw;
mod attend;
mod autodiff;
mod block_attention;
mod cache_dtype;
mod compute;
mod conv;
mod delta_rule;
mod dense_attention;
mod dropout;
mod elementwise;
mod embed;
mod fused;
mod gather;
mod head;
mod host;
mod keys;
mod linear;
mod mask;
mod partial;
mod project;
mod rotate;
mod saved;
mod split;

mod dispatch;
#[cfg(feature = "text")]
mod divergence;
#[cfg(test)]
mod tests;
mod token_matrix;
mod weight;

#[cfg(any(feature = "text", test))]
pub(crate) use adamw::{AdamStep, adamw, sum_of_squares};
pub(crate) use attend::{attend, attend_part, joint_attention, upload_mask};
pub use cache_dtype::CacheDtype;
pub use compute::Compute;
pub(crate) use conv::{Conv, causal_conv};
pub(crate) use delta_rule::{DeltaInputs, delta_rule};
pub(crate) use dense_attention::{ScoreTerms, attention_scores, attention_weights, mix_values};
pub(crate) use dispatch::{matmul_dtype, stores};
pub(crate) use dropout::Dropout;
pub(crate) use elementwise::{
    add, add_and_norm, gated, keep_and_norm, norm_and_add, rms_norm, scale,
};
pub(crate) use embed::embed;
pub(crate) use gather::{gather_rows, select_rows};
#[cfg(feature = "text")]
pub(crate) use head::logits;
pub(crate) use head::{cross_entropy, log_probs};
pub(crate) use host::{Host, has_kernels, indices, to_f32, upload};
pub(crate) use keys::{KeyLayout, Keys, append, pack, unpack};
pub(crate) use linear::{LowRank, Projection};
pub use mask::AttentionMask;
pub(crate) use mask::Reach;
pub(crate) use partial::{Partial, merge};
pub(crate) use project::{project, project_each};
pub(crate) use rotate::{Angles, rotate, rotate_each};
pub(crate) use split::{join_rows, split_columns, split_into, split_rows};
pub(crate) use token_matrix::{RowChanges, TokenMatrix};
pub(crate) use weight::{
    Caller, ForOptimizer, ForRecord, Parameter, Weight, checksum, is_trainable, parameter,
    replace_tensors, visit_tensors,
};
#[cfg(feature = "text")]
pub(crate) use {
    crate::kernels::cpu::divergence::Divergence,
    divergence::{Teacher, divergence},
};
#[cfg(feature = "text")]
pub(crate) use {compute::Processor, weight::matrix_checksum};

use crate::error::{Result, ensure};
pub(crate) use crate::kernels::cpu::attention::KvFormat;
pub(crate) use crate::kernels::cpu::delta::DeltaHeads;
pub(crate) use crate::kernels::cpu::gemm::ComputeDtype;
#[cfg(feature = "text")]
pub(crate) use crate::kernels::cpu::gemm::FEW_TOKENS;
use crate::kernels::cpu::simd::Level;
pub use crate::kernels::fused::Activation;
pub(crate) use crate::kernels::fused::{CacheRoom, FEW_TOKENS as DECODED_TOKENS, Norm};
#[cfg(feature = "text")]
pub(crate) use crate::kernels::visible::BLOCK_LEN;
pub(crate) use crate::kernels::visible::Visible;

/// The instruction set that the CPU kernels use: `amx`, `avx512`, `avx-vnni`, `avx2`, `i8mm`, `neon` or
/// `portable`.
pub fn instruction_set() -> &'static str {
    Level::current().name()
}

/// Makes the CPU kernels use another instruction set than the best, to compare speeds or to match
/// another machine. Call it before loading a model, which is when its [`Compute`] is settled, and never while
/// another thread computes.
pub fn set_instruction_set(name: &str) -> Result<()> {
    let available: Vec<&str> = Level::available()
        .iter()
        .map(|level| level.name())
        .collect();
    ensure!(
        Level::choose(name),
        "this processor has no instruction set {name:?}; it has {}",
        available.join(", ")
    );
    Ok(())
}
