//! Recognising a model's weights wherever they are kept, and whichever type they are rounded to.
//!
//! A fine-tune may move a weight by less than rounding does. So two models count as one only if
//! they differ by no more than the types that they are really held in account for.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use super::config::DecoderConfig;
use super::slot::Slot;
use crate::nn::{Kind, Spec};
use crate::quant::FloatType;

/// How many weights of a matrix are sampled.
pub(crate) const SAMPLE: usize = 32;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Fingerprint {
    /// Of [`DecoderConfig::sampled_matrices`], or of the first of them. It is empty if the weights
    /// are not known.
    pub(crate) samples: Vec<Sample>,
    /// Only where the whole file has been read for them.
    pub(crate) checksums: Option<Checksums>,
}

/// The first values of a matrix.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sample {
    pub(crate) values: Vec<f32>,
    /// The bits that a quantized file has rounded them to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) bits: Option<usize>,
}

/// Of every tensor's values, in a file of floats.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Checksums {
    pub(crate) stored_as: FloatType,
    pub(crate) tensors: Vec<u64>,
}

impl DecoderConfig {
    /// Every matrix, from the last block down to the embedding, and then any head. So the one
    /// matrix that older adapters sample is first, and one that a copy may lack is last.
    pub(crate) fn sampled_matrices(&self) -> Vec<Spec<Slot>> {
        let mut specs = self.specs();
        specs.retain(|spec| spec.kind == Kind::Matrix);
        let head = specs.pop_if(|spec| spec.place == Slot::Head);
        specs.reverse();
        specs.extend(head);
        specs
    }
}

impl Fingerprint {
    /// Whether the samples are those of the same weights, up to rounding.
    pub(crate) fn matches(&self, other: &Self) -> bool {
        let mut errors = Vec::new();
        for (ours, theirs) in self.samples.iter().zip(&other.samples) {
            if ours.values.len() != theirs.values.len() {
                return false;
            }
            if ours.bits.is_some() || theirs.bits.is_some() {
                // An outlier nearby can make one block far coarser than its sample suggests.
                errors.push(ours.error_in_steps(theirs).min(16.0));
            } else if !ours.equals_as_float(theirs) {
                return false;
            }
        }
        // Rounding to the nearest step gives a mean square of 1/12.
        errors.iter().sum::<f32>() <= 0.3 * errors.len() as f32 + 2.0
    }

    /// Whether the checksums show a change that the samples have missed. `checksums` reads those of
    /// `other`, which is stored as `float`. They can tell only where no value has been rounded.
    #[cfg(feature = "text")]
    pub(crate) fn differs_elsewhere(
        &self,
        other: &Self,
        float: FloatType,
        checksums: impl FnOnce() -> Vec<u64>,
    ) -> bool {
        let Some(own) = &self.checksums else {
            return false;
        };
        let is_widened = (own.stored_as, float) == (FloatType::Bf16, FloatType::F32);
        (own.stored_as == float || is_widened)
            && self.has_the_samples_of(other)
            && own.tensors.iter().zip(checksums()).any(|(&a, b)| a != b)
    }

    fn has_the_samples_of(&self, other: &Self) -> bool {
        let mut pairs = self.samples.iter().zip(&other.samples);
        pairs.all(|(ours, theirs)| ours.values == theirs.values)
    }

    /// The bits of the blocks' matrices, if a file holds them quantized.
    pub(crate) fn bits(&self) -> Option<usize> {
        self.samples.iter().filter_map(|sample| sample.bits).min()
    }

    /// Whether one of the two is rounded so coarsely that a fine-tune could pass for the other.
    pub(crate) fn is_blurred_beside(&self, other: &Self) -> bool {
        let is_coarse = |own: &Self| own.bits().is_some_and(|bits| bits < 8);
        (is_coarse(self) || is_coarse(other)) && !self.has_the_samples_of(other)
    }
}

impl Sample {
    /// The relative spacing of the coarsest float type that holds these values exactly.
    fn spacing(&self) -> f32 {
        let fits = |round: fn(f32) -> f32| self.values.iter().all(|&value| round(value) == value);
        if fits(|value| bf16::from_f32(value).into()) {
            bf16::EPSILON.into()
        } else if fits(|value| f16::from_f32(value).into()) {
            f16::EPSILON.into()
        } else {
            0.0
        }
    }

    fn equals_as_float(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(Self::spacing);
        // Two copies in one type have been rounded alike.
        let spacing = if ours == theirs {
            0.0
        } else {
            ours.max(theirs)
        };
        // Near zero, f16 has steps of 6e-8.
        let is_near = |(a, b): (&f32, &f32)| (a - b).abs() <= spacing * a.abs() + 1e-7;
        self.values.iter().zip(&other.values).all(is_near)
    }

    /// The mean square of the differences, in steps of the quantization.
    fn error_in_steps(&self, other: &Self) -> f32 {
        let values = self.values.iter().chain(&other.values);
        let largest = values.fold(0.0, |top, value| value.abs().max(top));
        let step_of = |bits: usize| 2.0 * largest / 2_f32.powi(bits as i32);
        let step = self.bits.map_or(0.0, step_of) + other.bits.map_or(0.0, step_of) + 1e-7;
        let pairs = self.values.iter().zip(&other.values);
        let squares: f32 = pairs.map(|(a, b)| ((a - b) / step).powi(2)).sum();
        squares / self.values.len() as f32
    }
}
