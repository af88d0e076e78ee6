//! 8.5 bits a value: blocks of 64 share an f32 scale, and a block's largest magnitude becomes 127.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use super::strip::{BIAS, Column, Quad, STRIP_ROWS, inverse, largest_magnitudes, nearest_integer};

pub(crate) const BLOCK_LEN: usize = 64;

/// 64 columns of a strip.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Block {
    pub(crate) scales: Column,
    pub(crate) quads: [Quad; BLOCK_LEN / 4],
}

pub(crate) fn strip_bytes(cols: usize) -> usize {
    cols.div_ceil(BLOCK_LEN) * size_of::<Block>()
}

/// Writes one strip from whole blocks of columns. It is inlined, so that a kernel can compile it
/// for its own instruction set.
#[inline(always)]
pub(crate) fn quantize(columns: &[Column], strip: &mut [u8]) {
    let blocks: &mut [Block] = cast_slice_mut(strip);
    for (columns, block) in columns.as_chunks::<BLOCK_LEN>().0.iter().zip(blocks) {
        block.scales = largest_magnitudes(columns);
        let mut inverses = [0.0; STRIP_ROWS];
        for (scale, inverse_scale) in block.scales.iter_mut().zip(&mut inverses) {
            *scale /= 127.0;
            *inverse_scale = inverse(*scale);
        }
        for (columns, quad) in columns.as_chunks::<4>().0.iter().zip(&mut block.quads) {
            let mut words = [0; STRIP_ROWS];
            for (byte, column) in columns.iter().enumerate() {
                for row in 0..STRIP_ROWS {
                    let stored = nearest_integer(column[row] * inverses[row]) + BIAS;
                    words[row] |= (stored as u32) << (8 * byte);
                }
            }
            *quad = words;
        }
    }
}

/// Writes the first `values.len()` values of one row of a strip.
pub(crate) fn dequantize(strip: &[u8], row: usize, values: &mut [f32]) {
    let blocks: &[Block] = cast_slice(strip);
    for (values, block) in values.chunks_mut(BLOCK_LEN).zip(blocks) {
        for (values, quad) in values.chunks_mut(4).zip(&block.quads) {
            for (value, stored) in values.iter_mut().zip(quad[row].to_le_bytes()) {
                *value = (i32::from(stored) - BIAS) as f32 * block.scales[row];
            }
        }
    }
}
