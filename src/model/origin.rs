//! What a decoder remembers of where it came from, so that an adapter can name its base.

use super::config::RopeSettings;
use crate::nn::LoraConfig;
use crate::quant::WeightType;

/// How many weights identify a model.
pub(crate) const SAMPLE: usize = 32;

/// Which model an adapter belongs to.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Base {
    /// The hub name or the folder. It is empty for weights that no file holds.
    pub(crate) name: String,
    pub(crate) revision: Option<String>,
    /// A few weights, which identify the model wherever it is kept and in whichever float type.
    pub(crate) sample: Vec<f32>,
    /// The bits that a quantized file has rounded them to.
    pub(crate) sample_bits: Option<usize>,
}

impl Base {
    pub(crate) fn has_the_weights_of(&self, other: &Self) -> bool {
        // Rounding to bf16 moves a weight by less than 0.4%. Quantizing moves it by half a step, or
        // by more at the ends of the range.
        let largest = self
            .sample
            .iter()
            .fold(0.0, |top, value| value.abs().max(top));
        let step = other
            .sample_bits
            .map_or(0.0, |bits| 2.0 * largest / (1 << bits) as f32);
        let near = |(a, b): (&f32, &f32)| (a - b).abs() <= 0.01 * a.abs() + 1.5 * step + 1e-7;
        self.sample.len() == other.sample.len() && self.sample.iter().zip(&other.sample).all(near)
    }

    /// Whether `other` is rounded so coarsely that a fine-tune of these weights could pass for them.
    pub(crate) fn is_blurred_in(&self, other: &Self) -> bool {
        let is_coarse = other.sample_bits.is_some_and(|bits| bits < 8);
        is_coarse && !self.sample.is_empty() && self.sample != other.sample
    }
}

/// The model as it was loaded or made.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub(crate) base: Base,
    pub(crate) rope: RopeSettings,
    /// Of the gains and biases. Each matrix keeps its own.
    pub(super) vector_checksum: u64,
    /// Whether an adapter has been merged in or has replaced a module, or tokens have been added.
    pub(crate) edited: bool,
    /// The type that the matrices were loaded as, if they lost precision by it.
    pub(super) rounded: Option<WeightType>,
}

/// The adapter whose factors are in the blocks.
#[derive(Clone, Debug)]
pub(super) struct Attached {
    pub(super) config: LoraConfig,
    /// The RoPE to go back to, if the adapter brought its own.
    pub(super) rope_before: Option<RopeSettings>,
}
