//! The number type that products run in: what a user asks for, and what a device then uses.

use std::fmt;
use std::str::FromStr;

use burn::tensor::Device;
use serde::{Deserialize, Serialize};

use super::host::has_kernels;
use crate::error::{Error, Result, invalid};
use crate::kernels::cpu::gemm::Arithmetic;
use crate::kernels::cpu::simd::{Bf16Set, Int8Set};

/// The number type of a model's products.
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
    /// No device computes in f16 yet, so this gives bf16 where that is fast, and f32 elsewhere.
    F16,
}

impl Compute {
    /// What `device` uses when it is asked for this. Where a type is missing or no faster than f32,
    /// that is f32, or bf16 in place of f16.
    ///
    /// ```
    /// use rotary_lm::{Backend, Compute};
    ///
    /// let device = Backend::Auto.open()?.device;
    /// let bf16_is_faster = Compute::Bf16.used_on(&device) == Compute::Bf16;
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn used_on(self, device: &Device) -> Self {
        match self.used_by_kernels() {
            Self::Bf16 if !has_kernels(device) => Self::F32,
            used => used,
        }
    }

    /// [`Compute::used_on`] for Flex and ndarray.
    pub(crate) fn used_by_kernels(self) -> Self {
        match self {
            Self::Auto | Self::F32 => self,
            Self::Bf16 | Self::F16 if Bf16Set::beats_f32() => Self::Bf16,
            Self::Bf16 | Self::F16 => Self::F32,
        }
    }

    /// What to tell the user if `device` does not use this type.
    pub(crate) fn replacement_note(self, device: &Device) -> Option<String> {
        let used = self.used_on(device);
        let reason = if !has_kernels(device) {
            format!("this backend has no {self} products")
        } else if self == Self::F16 {
            "the CPU kernels have no f16 products".to_owned()
        } else {
            format!(
                "{self} is missing or no faster than f32 with this processor and instruction set"
            )
        };
        (used != self).then(|| format!("{reason}, so the model computes in {used}"))
    }

    pub(crate) fn arithmetic(self, device: &Device) -> Arithmetic {
        match self.used_on(device) {
            Self::Auto if Int8Set::beats_f32() => Arithmetic::Int8,
            Self::Bf16 => Arithmetic::Bf16,
            _ => Arithmetic::F32,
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
