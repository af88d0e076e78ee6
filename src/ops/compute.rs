//! The number type that matmuls run in: what a user asks for, and what a device then uses.

use std::fmt;
use std::str::FromStr;

use burn::tensor::{DType, Device};
use serde::{Deserialize, Serialize};

use super::dispatch::multiplies_in;
use super::host::has_kernels;
use crate::device::is_libtorch_cpu;
use crate::error::{Error, Result, invalid};
use crate::kernels::cpu::gemm::ComputeDtype;
use crate::kernels::cpu::simd::{Bf16Set, Int8Set};

/// The number type of a model's matmuls.
///
/// Sums, norms, softmax, RoPE, residuals, the loss, trained weights and optimizer state are f32
/// whichever is chosen, and so is every tensor that a model returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Compute {
    /// f32 for float weights, and 8-bit integers for quantized weights where the processor has
    /// vector instructions for them.
    #[default]
    Auto,
    /// f32 always.
    F32,
    /// bf16, also for attention, the cache and what the backward pass keeps.
    Bf16,
    /// f16, as [`Compute::Bf16`] is bf16. It is finer but has a narrow range, so a `TrainJob` scales
    /// its loss, and a training loop of your own should too. Flex and ndarray do not have it.
    F16,
}

impl Compute {
    /// What `device` uses when it is asked for this. Where a 16-bit type is missing, that is the
    /// other one, or else f32. Flex and ndarray count bf16 as missing where it is no faster than f32.
    ///
    /// ```
    /// use rotary_lm::{Backend, Compute};
    ///
    /// let device = Backend::Auto.open()?.device;
    /// let bf16_is_faster = Compute::Bf16.used_on(&device) == Compute::Bf16;
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn used_on(self, device: &Device) -> Self {
        if has_kernels(device) {
            return self.used_by_kernels();
        }
        let has_bf16 = multiplies_in(device, DType::BF16);
        let has_f16 = multiplies_in(device, DType::F16);
        match self {
            Self::Auto | Self::F32 => self,
            Self::F16 if has_f16 => Self::F16,
            _ if has_bf16 => Self::Bf16,
            _ if has_f16 => Self::F16,
            _ => Self::F32,
        }
    }

    /// Whether this type is known to be faster than f32 on `device`. Of GPUs, nothing is known.
    #[doc(hidden)] // For the program's hint about bf16.
    pub fn beats_f32_on(self, device: &Device) -> bool {
        let is_cpu = has_kernels(device) || is_libtorch_cpu(device);
        self == Self::Bf16 && is_cpu && Bf16Set::beats_f32()
    }

    /// [`Compute::used_on`] for Flex and ndarray.
    pub(crate) fn used_by_kernels(self) -> Self {
        match self {
            Self::Auto | Self::F32 => self,
            Self::Bf16 | Self::F16 if Bf16Set::beats_f32() => Self::Bf16,
            Self::Bf16 | Self::F16 => Self::F32,
        }
    }

    /// What to tell the user if `device` does not use this type, or may be slow in it.
    #[cfg(feature = "text")]
    pub(crate) fn replacement_note(self, device: &Device) -> Option<String> {
        let used = self.used_on(device);
        let in_16_bits = matches!(used, Self::Bf16 | Self::F16);
        if in_16_bits && is_libtorch_cpu(device) && !used.beats_f32_on(device) {
            return Some(format!(
                "on this processor, libtorch may be slower in {used} than in f32"
            ));
        }
        let reason = if !has_kernels(device) {
            format!("this device has no {self} matmuls")
        } else if self == Self::F16 {
            "the CPU kernels have no f16 matmuls".to_owned()
        } else {
            format!(
                "{self} is missing or no faster than f32 with this processor and instruction set"
            )
        };
        (used != self).then(|| format!("{reason}, so the model computes in {used}"))
    }

    pub(crate) fn compute_dtype(self, device: &Device) -> ComputeDtype {
        match self.used_on(device) {
            Self::Auto if Int8Set::beats_f32() => ComputeDtype::Int8,
            Self::Bf16 => ComputeDtype::Bf16,
            Self::F16 => ComputeDtype::F16,
            _ => ComputeDtype::F32,
        }
    }
}

impl fmt::Display for Compute {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for Compute {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::Auto, Self::F32, Self::Bf16, Self::F16]
            .into_iter()
            .find(|compute| compute.to_string() == text);
        found.ok_or_else(|| invalid!("unknown type {text:?}; choose auto, f32, bf16 or f16"))
    }
}
