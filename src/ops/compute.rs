//! The number type that matmuls run in: what a user asks for, and what a device then uses.

use std::fmt;
use std::str::FromStr;

use burn::tensor::{DType, Device};
use serde::{Deserialize, Serialize};

use super::dispatch::multiplies_in;
use super::host::has_kernels;
#[cfg(feature = "text")]
use crate::device::{has_bf16_units, is_libtorch_cpu};
#[cfg(feature = "text")]
use crate::error::{Diagnostic, Setting, diagnostic};
use crate::error::{Error, Result, invalid};
use crate::kernels::cpu::gemm::ComputeDtype;
use crate::kernels::cpu::simd::{Bf16Set, Int8Set};
#[cfg(feature = "text")]
use crate::quant::{FloatType, WeightType};

/// The number type of a model's matmuls.
///
/// Sums, norms, softmax, RoPE, residuals, the loss, trained weights and optimizer state are f32
/// whichever is chosen, and so is every tensor that a model returns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Compute {
    /// For a model that you call, f32 for float weights, and for quantized weights integers with a
    /// scale for each 32 activations, and the attention of [`Compute::Int8`] over many keys. A `TrainJob`,
    /// and a model that is loaded `for_generation`, take the fastest type that keeps their results.
    #[default]
    Auto,
    /// f32 always.
    F32,
    /// bf16, also for attention, the cache and what the backward pass keeps.
    Bf16,
    /// f16, as [`Compute::Bf16`] is bf16. It is finer but has a narrow range, so a `TrainJob` scales
    /// its loss, and a training loop of your own should too. Flex and ndarray do not have it.
    F16,
    /// int8 with one scale for each row, after a Hadamard rotation, for the projections and the head
    /// in both passes, and for the attention of a prompt over more than 1,024 cached keys. Other attention
    /// and the cache are in bf16 where that is faster than f32. Only Flex and ndarray have it.
    Int8,
}

/// What [`Compute::Auto`] tells devices apart by.
#[cfg(feature = "text")]
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Processor {
    /// Flex and ndarray.
    CpuKernels,
    /// A GPU whose matrix units multiply bf16. f16 is never chosen, since a model may overflow in it.
    Bf16Gpu,
    Other,
}

#[cfg(feature = "text")]
impl Processor {
    pub(crate) fn of(device: &Device) -> Self {
        if has_kernels(device) {
            Self::CpuKernels
        } else if multiplies_in(device, DType::BF16) && has_bf16_units(device) {
            Self::Bf16Gpu
        } else {
            Self::Other
        }
    }
}

impl Compute {
    /// What `device` uses when it is asked for this. Where a 16-bit type is missing, that is the
    /// other one, or else f32. Flex and ndarray count bf16 as missing where it is no faster than f32.
    /// Where int8 is missing, it is f32.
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
            Self::Int8 => Self::F32,
            Self::F16 if has_f16 => Self::F16,
            _ if has_bf16 => Self::Bf16,
            _ if has_f16 => Self::F16,
            _ => Self::F32,
        }
    }

    /// The fastest type that keeps the answers of a model whose weights are held as `weights`.
    #[cfg(feature = "text")]
    pub(crate) fn for_generation(weights: WeightType, processor: Processor) -> Self {
        match (weights, processor) {
            (WeightType::Float(FloatType::F32), _) => Self::Auto,
            (_, Processor::Bf16Gpu) => Self::Bf16,
            (WeightType::Float(_), Processor::CpuKernels) if Bf16Set::beats_f32() => Self::Bf16,
            (WeightType::Q8 | WeightType::Q4, Processor::CpuKernels) if Int8Set::beats_f32() => {
                Self::Int8
            }
            _ => Self::Auto,
        }
    }

    /// The fastest type that has been shown to keep the held-out loss of a training run. `weights` is the
    /// type of those that the run is given, if it is given any.
    #[cfg(feature = "text")]
    pub(crate) fn for_training(
        weights: Option<WeightType>,
        processor: Processor,
        may_round: bool,
    ) -> Self {
        match (weights, processor) {
            (Some(WeightType::Float(FloatType::F32)), _) => Self::F32,
            (_, Processor::CpuKernels) if may_round && Int8Set::beats_f32() => Self::Int8,
            (_, Processor::Bf16Gpu) if may_round => Self::Bf16,
            (Some(weights), _) if weights.is_quantized() => Self::Auto,
            _ => Self::F32,
        }
    }

    /// [`Compute::used_on`] for Flex and ndarray.
    pub(crate) fn used_by_kernels(self) -> Self {
        match self {
            Self::Auto | Self::F32 => self,
            Self::Bf16 | Self::F16 if Bf16Set::beats_f32() => Self::Bf16,
            Self::Int8 if Int8Set::beats_f32() => Self::Int8,
            Self::Bf16 | Self::F16 | Self::Int8 => Self::F32,
        }
    }

    /// What to tell a user for whom this type was chosen.
    #[cfg(feature = "text")]
    pub(crate) fn choice_note(self) -> Diagnostic {
        diagnostic!("computing in {self}; {} chooses another type"; Setting::Compute)
    }

    /// What to tell the user if `device` does not use this type, or may be slow in it.
    #[cfg(feature = "text")]
    pub(crate) fn replacement_note(self, device: &Device) -> Option<String> {
        let used = self.used_on(device);
        let in_16_bits = matches!(used, Self::Bf16 | Self::F16);
        if in_16_bits && is_libtorch_cpu(device) && !(used == Self::Bf16 && Bf16Set::beats_f32()) {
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
        self.used_on(device).kernel_dtype()
    }

    /// What the kernels are told, for a type that they use.
    pub(crate) fn kernel_dtype(self) -> ComputeDtype {
        match self {
            Self::Auto if Int8Set::beats_f32() => ComputeDtype::Int8Groups,
            Self::Int8 => ComputeDtype::Int8,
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
        let found = [Self::Auto, Self::F32, Self::Bf16, Self::F16, Self::Int8]
            .into_iter()
            .find(|compute| compute.to_string() == text);
        found.ok_or_else(|| invalid!("unknown type {text:?}; choose auto, f32, bf16, f16 or int8"))
    }
}

#[cfg(all(test, feature = "text"))]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_with_bf16_rounds_where_the_cpu_does() {
        let [f32, f16] = [FloatType::F32, FloatType::F16].map(WeightType::Float);
        let on_gpu = |weights| Compute::for_generation(weights, Processor::Bf16Gpu);
        assert_eq!(
            [f32, f16, WeightType::Q4].map(on_gpu),
            [Compute::Auto, Compute::Bf16, Compute::Bf16]
        );
        assert_eq!(
            Compute::for_generation(f16, Processor::Other),
            Compute::Auto
        );

        let on_gpu = |weights| Compute::for_training(weights, Processor::Bf16Gpu, true);
        assert_eq!(
            [Some(f32), Some(f16), None].map(on_gpu),
            [Compute::F32, Compute::Bf16, Compute::Bf16]
        );
        assert_eq!(
            Compute::for_training(Some(f16), Processor::Bf16Gpu, false),
            Compute::F32
        );
        assert_eq!(
            Compute::for_training(Some(f16), Processor::Other, true),
            Compute::F32
        );
    }
}
