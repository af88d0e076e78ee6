//! The number type of the KV cache: what a user asks for, and what a device then uses.

use std::fmt;
use std::str::FromStr;

use burn::tensor::Device;

use super::host::has_kernels;
use crate::error::{Error, Result, invalid};
use crate::kernels::cpu::attention::KvFormat;
use crate::kernels::cpu::gemm::ComputeDtype;

/// The number type of a model's KV cache. Only Flex and ndarray offer a choice.
///
/// A forward pass without a cache rounds its keys and values in the same way, unless autodiff is on, so a
/// model's loss shows what the type costs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheDtype {
    /// The float type that attention [computes in](crate::Compute). A 16-bit or quantized model that is
    /// loaded `for_generation` gets f16 where that would be f32, unless you ask to compute in f32.
    #[default]
    Auto,
    /// f32. Attention over the cache then computes in f32 too.
    F32,
    /// f16, in half the memory.
    F16,
    /// 8-bit integers with one scale for each head of a token, after a Hadamard rotation. A head whose size
    /// is not a multiple of 16 gets f16.
    Q8,
}

impl CacheDtype {
    /// What `device` uses when it is asked for this.
    pub fn used_on(self, device: &Device) -> Self {
        if has_kernels(device) {
            self
        } else {
            Self::Auto
        }
    }

    /// How a head of `dim` values is stored, by a layer whose attention is in `compute_dtype`.
    pub(crate) fn format(self, compute_dtype: ComputeDtype, dim: usize) -> KvFormat {
        let format = match (self, compute_dtype) {
            (Self::Q8, _) => KvFormat::Q8,
            (Self::F16, _) | (Self::Auto, ComputeDtype::F16) => KvFormat::F16,
            (Self::Auto, ComputeDtype::Bf16) => KvFormat::Bf16,
            _ => KvFormat::F32,
        };
        format.fitting(dim)
    }
}

impl fmt::Display for CacheDtype {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for CacheDtype {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut all = [Self::Auto, Self::F32, Self::F16, Self::Q8].into_iter();
        let found = all.find(|own| own.to_string() == text);
        found.ok_or_else(|| invalid!("unknown type {text:?}; choose auto, f32, f16 or q8"))
    }
}
