//! Taking apart a block as a file holds it. Every type has its own order of bits.

use half::f16;

use super::GgufBlock;
use crate::quant::strip::GROUP_LEN;

/// What a whole block shares. A type without offsets has 0.
pub(super) struct Header {
    pub(super) scale: f16,
    pub(super) offset: f16,
}

/// 32 values of a block.
pub(super) struct Group {
    /// In a block of 256, what the header is multiplied by: for the scale and the offset, or in
    /// Q6_K for the scale of each half.
    pub(super) multipliers: [i8; 2],
    /// Unsigned, so the type's zero has been added.
    pub(super) integers: [u8; GROUP_LEN],
}

#[inline(always)]
pub(super) fn header(kind: GgufBlock, block: &[u8]) -> Header {
    let float_at = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]);
    let (scale, offset) = match kind {
        GgufBlock::Q4_1 | GgufBlock::Q5_1 => (float_at(0), float_at(2)),
        // These store what is subtracted.
        GgufBlock::Q4K | GgufBlock::Q5K => (float_at(0), -float_at(2)),
        GgufBlock::Q6K => (float_at(208), f16::ZERO),
        _ => (float_at(0), f16::ZERO),
    };
    Header { scale, offset }
}

#[inline(always)]
pub(super) fn group(kind: GgufBlock, block: &[u8], index: usize) -> Group {
    let integers = match kind {
        GgufBlock::Q8_0 => {
            let signed = first_32(&block[2..]);
            by_column(|col| signed[col] ^ 0x80)
        }
        GgufBlock::Q4_0 | GgufBlock::Iq4Nl => nibbles(&block[2..]),
        GgufBlock::Q4_1 => nibbles(&block[4..]),
        GgufBlock::Iq4Xs => nibbles(&block[8 + 16 * index..]),
        GgufBlock::Q5_0 => five_bits(&block[2..]),
        GgufBlock::Q5_1 => five_bits(&block[4..]),
        GgufBlock::Q4K => paired_nibbles(&block[16..], index),
        GgufBlock::Q5K => {
            let low = paired_nibbles(&block[48..], index);
            let high = first_32(&block[16..]);
            by_column(|col| low[col] | ((high[col] >> index) & 1) << 4)
        }
        GgufBlock::Q6K => {
            let half = index / 4;
            let quarter = index % 4;
            let low = first_32(&block[64 * half + 32 * (quarter % 2)..]);
            let high = first_32(&block[128 + 32 * half..]);
            by_column(|col| {
                let low = (low[col] >> (4 * (quarter / 2))) & 15;
                let high = (high[col] >> (2 * quarter)) & 3;
                low | high << 4
            })
        }
    };
    let multipliers = match kind {
        GgufBlock::Q4K | GgufBlock::Q5K => six_bit_pair(&block[4..16], index),
        GgufBlock::Q6K => [block[192 + 2 * index], block[193 + 2 * index]],
        GgufBlock::Iq4Xs => {
            let low = (block[4 + index / 2] >> (4 * (index % 2))) & 15;
            let high = (block[2 + index / 4] >> (2 * (index % 4))) & 3;
            [(low | high << 4).wrapping_sub(32), 0]
        }
        _ => [1, 1],
    };
    Group {
        multipliers: multipliers.map(u8::cast_signed),
        integers,
    }
}

/// `array::from_fn`, but always inlined, and so compiled for the caller's instruction set.
#[inline(always)]
fn by_column(integer: impl Fn(usize) -> u8) -> [u8; GROUP_LEN] {
    let mut integers = [0; GROUP_LEN];
    for (col, own) in integers.iter_mut().enumerate() {
        *own = integer(col);
    }
    integers
}

#[inline(always)]
fn first_32(bytes: &[u8]) -> [u8; GROUP_LEN] {
    *bytes.first_chunk().expect("the block is whole")
}

/// The low halves of 16 bytes, and then their high halves.
#[inline(always)]
fn nibbles(bytes: &[u8]) -> [u8; GROUP_LEN] {
    let mut integers = [0; GROUP_LEN];
    for (col, byte) in bytes[..16].iter().enumerate() {
        integers[col] = byte & 15;
        integers[col + 16] = byte >> 4;
    }
    integers
}

/// A word of the highest bits, and then [`nibbles`].
#[inline(always)]
fn five_bits(bytes: &[u8]) -> [u8; GROUP_LEN] {
    let high = u32::from_le_bytes(*bytes.first_chunk().expect("the block is whole"));
    let low = nibbles(&bytes[4..]);
    by_column(|col| low[col] | ((high >> col) as u8 & 1) << 4)
}

/// Two groups share 32 bytes, and the first has their low halves.
#[inline(always)]
fn paired_nibbles(bytes: &[u8], index: usize) -> [u8; GROUP_LEN] {
    let shared = first_32(&bytes[32 * (index / 2)..]);
    by_column(|col| (shared[col] >> (4 * (index % 2))) & 15)
}

/// One of eight pairs in 12 bytes. The first four pairs have the low six bits of the first eight
/// bytes. The others have the last four bytes, and the bits that the first left over.
#[inline(always)]
fn six_bit_pair(bytes: &[u8], index: usize) -> [u8; 2] {
    if index < 4 {
        return [bytes[index] & 63, bytes[index + 4] & 63];
    }
    let low = bytes[index + 4];
    [
        (low & 15) | (bytes[index - 4] >> 6) << 4,
        (low >> 4) | (bytes[index] >> 6) << 4,
    ]
}
