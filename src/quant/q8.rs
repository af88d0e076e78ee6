//! 8 bits a value, in blocks of 64 that share an f32 scale. A block's largest magnitude becomes 127.
//!
//! A matrix is all its quants and then all its scales, so that a block of quants is one whole cache
//! line.

use bytemuck::{cast_slice, cast_slice_mut};

pub(crate) const BLOCK_LEN: usize = 64;
pub(super) const BLOCK_BYTES: usize = BLOCK_LEN + size_of::<f32>();

/// Value `i` is `quants[i] * scales[i / BLOCK_LEN]`.
#[derive(Clone, Copy)]
pub(crate) struct Q8<'a> {
    pub(crate) quants: &'a [i8],
    pub(crate) scales: &'a [f32],
}

impl<'a> Q8<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        let (quants, scales) = bytes.split_at(bytes.len() / BLOCK_BYTES * BLOCK_LEN);
        Self {
            quants: cast_slice(quants),
            scales: cast_slice(scales),
        }
    }

    pub(crate) fn dequantize(self, index: usize) -> f32 {
        f32::from(self.quants[index]) * self.scales[index / BLOCK_LEN]
    }
}

/// The quants and the scales of a matrix that is being written.
pub(crate) fn split_mut(bytes: &mut [u8]) -> (&mut [i8], &mut [f32]) {
    let (quants, scales) = bytes.split_at_mut(bytes.len() / BLOCK_BYTES * BLOCK_LEN);
    (cast_slice_mut(quants), cast_slice_mut(scales))
}

/// Quantizes whole blocks. It is inlined, so that a kernel can compile it for its own instruction
/// set.
#[inline(always)]
pub(crate) fn quantize(values: &[f32], quants: &mut [i8], scales: &mut [f32]) {
    let value_blocks = values.as_chunks::<BLOCK_LEN>().0;
    let quant_blocks = quants.as_chunks_mut::<BLOCK_LEN>().0;
    for ((values, quants), scale) in value_blocks.iter().zip(quant_blocks).zip(scales) {
        // Magnitudes order as their bits do, and a NaN wins, so it reaches the scale and is not
        // hidden.
        let mut largest = 0;
        for value in values {
            largest = value.abs().to_bits().max(largest);
        }
        *scale = f32::from_bits(largest) / 127.0;
        let inverse = if *scale >= f32::MIN_POSITIVE {
            scale.recip()
        } else {
            0.0
        };
        for (quant, value) in quants.iter_mut().zip(values) {
            // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
            *quant = (value * inverse + 12_582_912.0).to_bits() as i8;
        }
    }
}
