//! The type that each frozen matrix is held in, and the memory that they take together.

use burn::tensor::Device;

use super::config::DecoderConfig;
use super::slot::Slot;
use crate::device::{free_memory, is_libtorch_cpu};
use crate::error::{Error, Result, diagnostic, size};
use crate::nn::{BlockSlot, Kind, Mode, Spec};
use crate::ops::{has_kernels, stores};
use crate::quant::{Format, WeightType};

/// With this share of its weights in q8, a q4 block is still under the 4.5 bits of GGUF's Q4_0.
const SPARE_SHARE: f64 = 0.035;

/// The format in which a file holds each tensor.
pub(super) type Stored<'a> = &'a dyn Fn(&Spec<Slot>) -> Format;

impl DecoderConfig {
    /// The type of the matrix at `place` in a model of `weight_type`. Under q4, the matrices where
    /// an error costs the most are in q8.
    pub(super) fn held_as(&self, place: Slot, weight_type: WeightType) -> WeightType {
        if weight_type != WeightType::Q4 {
            return weight_type;
        }
        let finer = match place {
            Slot::Head => true,
            Slot::Embedding => self.tied,
            Slot::Block(index, BlockSlot::Value) => self.value_share(index) <= SPARE_SHARE,
            // These have a row for each head, and so cost next to nothing.
            Slot::Block(_, BlockSlot::DeltaBeta | BlockSlot::DeltaStep) => true,
            _ => false,
        };
        if finer {
            WeightType::Q8
        } else {
            WeightType::Q4
        }
    }

    /// The share of a block's weights that project values. It is small where heads are grouped.
    fn value_share(&self, index: usize) -> f64 {
        let mut values = 0.0;
        let mut all = 0.0;
        for spec in self.block(index).specs() {
            all += spec.len() as f64;
            if spec.place == BlockSlot::Value {
                values += spec.len() as f64;
            }
        }
        values / all
    }

    /// The memory of the weights, where their file holds them as `stored`.
    pub(crate) fn frozen_bytes(&self, weight_type: WeightType, stored: Stored) -> u64 {
        let mut bytes = 0_u64;
        for spec in self.specs() {
            let format = match spec.kind {
                Kind::Matrix => self.held_as(spec.place, weight_type).format(stored(&spec)),
                _ => Format::F32,
            };
            bytes = bytes.saturating_add(format.bytes(&spec.shape) as u64);
        }
        bytes
    }

    pub(super) fn check_memory(&self, mode: Mode, stored: Stored, device: &Device) -> Result<()> {
        let formats = Vec::from_iter(self.specs().iter().map(stored));
        let is_floats = formats
            .iter()
            .all(|format| matches!(format, Format::Float(_)));
        let reads_in_place = is_floats && (has_kernels(device) || is_libtorch_cpu(device));
        let is_stored = formats.iter().all(|&format| stores(device, format));
        let needed = match mode {
            // Mapped weights can be paged in and out.
            Mode::Frozen(WeightType::Auto) if reads_in_place => return Ok(()),
            Mode::Frozen(weight_type) if is_stored => self.frozen_bytes(weight_type, stored),
            _ => (self.parameters() as u64).saturating_mul(4),
        };
        if let Some(available) = free_memory(device).filter(|&free| needed > free) {
            let count = self.parameters();
            let needed = size(needed);
            let available = size(available);
            return Err(Error::Device(diagnostic!(
                "{count} parameters need {needed}, but {available} of memory is free"
            )));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MultiHeadAttentionConfig;

    #[test]
    fn q4_holds_values_in_q8_only_where_a_block_stays_under_the_bits_of_q4_0() {
        // SmolLM2-135M, -360M and -1.7B, and Llama 3.2 1B.
        for (width, hidden, heads, key_heads, expected) in [
            (576, 1536, 9, 3, WeightType::Q8),
            (960, 2560, 15, 5, WeightType::Q8),
            (2048, 8192, 32, 32, WeightType::Q4),
            (2048, 8192, 32, 8, WeightType::Q8),
        ] {
            let attention =
                MultiHeadAttentionConfig::new(width, heads).with_key_heads(Some(key_heads));
            let [one, two] =
                [1, 2].map(|layers| DecoderConfig::new(100, layers, hidden, attention.clone()));
            let held = |part| one.held_as(Slot::Block(0, part), WeightType::Q4);
            assert_eq!(held(BlockSlot::Value), expected, "{width}");
            assert_eq!(held(BlockSlot::Key), WeightType::Q4, "{width}");

            let bytes =
                |config: &DecoderConfig| config.frozen_bytes(WeightType::Q4, &|_| Format::F32);
            let block_bits = 8.0 * (bytes(&two) - bytes(&one)) as f64;
            let block_weights = (two.parameters() - one.parameters()) as f64;
            assert!(block_bits < 4.5 * block_weights, "{width}");
        }
    }
}
