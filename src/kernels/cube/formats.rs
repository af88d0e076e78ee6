//! Frozen weights on the device: their bytes as 32-bit words, which kernels decode four columns at
//! a time. No type beyond u32 and f32 is needed for that, so WGSL reads bf16 too.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_cubecl::cubecl;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::Cube;
use super::bridge::Buffer;
use super::units::{cube_dim, units};
use crate::kernels::fused::{Storage, StoredRows};
use crate::quant::gguf::{Layout, NIBBLE_PLANES};
use crate::quant::strip::{BIAS, GROUP_LEN, STRIP_ROWS};
use crate::quant::{BlockFormat, FloatType, Format, RawTensor, q4, q8};

/// Four neighbouring columns of a row.
pub(super) type Quad<F> = Vector<F, Const<4>>;

const Q8_BLOCK_WORDS: usize = size_of::<q8::Block>() / 4;
const Q8_BLOCK_QUADS: usize = q8::BLOCK_LEN / 4;
const Q4_GROUP_WORDS: usize = size_of::<q4::Group>() / 4;
const GROUP_QUADS: usize = GROUP_LEN / 4;

/// The format of a tensor's own values, if it is one of ours.
pub(super) fn float_format(dtype: DType) -> Option<Format> {
    match dtype {
        DType::F32 => Some(Format::F32),
        DType::BF16 => Some(Format::Float(FloatType::Bf16)),
        DType::F16 => Some(Format::Float(FloatType::F16)),
        _ => None,
    }
}

/// Columns `4 * quad..` of a row that has `quads` of them.
#[cube]
pub(super) fn read_quad(
    words: &[u32],
    row: usize,
    quad: usize,
    quads: usize,
    #[comptime] format: Format,
) -> Quad<f32> {
    match format {
        Format::Float(float) => float_quad(words, row * quads + quad, float),
        Format::Blocks(blocks) => match blocks {
            BlockFormat::Q8 => q8_quad(words, row, quad, quads),
            BlockFormat::Q4 => q4_quad(words, row, quad, quads),
            BlockFormat::Gguf(kind) => gguf_quad(words, row, quad, quads, comptime!(kind.layout())),
        },
    }
}

#[cube]
fn float_quad(words: &[u32], index: usize, #[comptime] float: FloatType) -> Quad<f32> {
    let mut values = Quad::<f32>::empty();
    #[unroll]
    for col in 0..4usize {
        if comptime!(float == FloatType::F32) {
            values.insert(col, f32::reinterpret(words[4 * index + col]));
        } else {
            let bits = words[2 * index + col / 2] >> comptime!(16 * (col as u32 % 2));
            if comptime!(float == FloatType::Bf16) {
                values.insert(col, f32::reinterpret(bits << 16));
            } else {
                values.insert(col, widen_f16(bits));
            }
        }
    }
    values
}

/// The f16 in the low half of `bits`.
#[cube]
fn widen_f16(bits: u32) -> f32 {
    let magnitude = bits & 0x7fff;
    // The exponent's bias grows from 15 to 127, and the largest exponent stays the largest.
    let rebias = select(magnitude >= 0x7c00, 224u32 << 23, 112u32 << 23);
    let normal = (magnitude << 13) + rebias;
    let subnormal = u32::reinterpret(f32::cast_from(magnitude) / 16_777_216.0);
    let sign = (bits & 0x8000) << 16;
    f32::reinterpret(sign | select(magnitude < 0x400, subnormal, normal))
}

/// See [`q8::Block`].
#[cube]
fn q8_quad(words: &[u32], row: usize, quad: usize, quads: usize) -> Quad<f32> {
    let blocks_per_strip = quads.div_ceil(Q8_BLOCK_QUADS);
    let block = row / STRIP_ROWS * blocks_per_strip + quad / Q8_BLOCK_QUADS;
    let scale_at = block * Q8_BLOCK_WORDS + row % STRIP_ROWS;
    let scale = f32::reinterpret(words[scale_at]);
    let word = words[scale_at + (1 + quad % Q8_BLOCK_QUADS) * STRIP_ROWS];
    let mut values = Quad::<f32>::empty();
    #[unroll]
    for col in 0..4usize {
        values.insert(col, unbiased_byte(word, col as u32) * scale);
    }
    values
}

/// See [`q4::Group`].
#[cube]
fn q4_quad(words: &[u32], row: usize, quad: usize, quads: usize) -> Quad<f32> {
    let groups = quads.div_ceil(GROUP_QUADS);
    let lane = row % STRIP_ROWS;
    let column_scales = groups * GROUP_LEN;
    let strip_at = column_scales + row / STRIP_ROWS * (STRIP_ROWS + groups * Q4_GROUP_WORDS);
    let codes_at = strip_at + STRIP_ROWS + quad / GROUP_QUADS * Q4_GROUP_WORDS;
    let nibbles_at = codes_at + STRIP_ROWS / 4 + quad % GROUP_QUADS / 2 * STRIP_ROWS;

    let code = i8_at(words, codes_at, lane);
    let scale = code * code * code * f32::reinterpret(words[strip_at + lane]);
    let nibbles = words[nibbles_at + lane] >> (4 * (quad as u32 % 2));
    let mut values = Quad::<f32>::empty();
    #[unroll]
    for col in 0..4usize {
        let level = q4_level((nibbles >> (8 * col as u32)) & 15);
        values.insert(col, level * scale * f32::reinterpret(words[4 * quad + col]));
    }
    values
}

/// See [`Layout`].
#[cube]
fn gguf_quad(
    words: &[u32],
    row: usize,
    quad: usize,
    quads: usize,
    #[comptime] layout: Layout,
) -> Quad<f32> {
    let block_quads = comptime!(layout.groups * GROUP_QUADS);
    let block = row / STRIP_ROWS * (quads / block_quads) + quad / block_quads;
    let block_at = block * comptime!(layout.block_bytes() / 4);
    let group = quad % block_quads / GROUP_QUADS;
    let group_at = block_at
        + comptime!(layout.header_bytes() / 4)
        + group * comptime!(layout.group_bytes() / 4);
    let lane = row % STRIP_ROWS;
    let in_group = quad % GROUP_QUADS;

    let mut scale = f16_at(words, block_at, lane);
    let mut offset = 0.0f32;
    if comptime!(layout.has_offsets) {
        offset = f16_at(words, block_at + STRIP_ROWS / 2, lane);
    }
    if comptime!(layout.has_multipliers()) {
        let part = in_group * comptime!(layout.parts) / GROUP_QUADS;
        scale *= i8_at(words, group_at, part * STRIP_ROWS + lane);
        offset *= i8_at(words, group_at, STRIP_ROWS + lane);
    }

    let planes_at = group_at + comptime!(layout.multiplier_bytes() / 4) + lane;
    let integers = gguf_integers(words, planes_at, in_group, layout);
    let mut values = Quad::<f32>::empty();
    #[unroll]
    for col in 0..4usize {
        let integer = (integers >> (8 * col as u32)) & 255;
        let level = if comptime!(layout.has_levels) {
            q4_level(integer)
        } else {
            f32::cast_from(integer) - comptime!(layout.zero as f32)
        };
        values.insert(col, level * scale + offset);
    }
    values
}

/// The integers of a quad of a group, a byte each. `planes_at` is the row's word of the first plane.
#[cube]
fn gguf_integers(words: &[u32], planes_at: usize, quad: usize, #[comptime] layout: Layout) -> u32 {
    if comptime!(layout.bits == 8) {
        words[planes_at + quad * STRIP_ROWS]
    } else {
        let nibbles = words[planes_at + quad / 2 * STRIP_ROWS] >> (4 * (quad as u32 % 2));
        let mut integers = nibbles & 0x0f0f_0f0fu32;
        if comptime!(layout.bits > 4) {
            let bit = quad * comptime!(layout.bits - 4);
            let high =
                words[planes_at + (NIBBLE_PLANES + bit / 8) * STRIP_ROWS] >> (bit as u32 % 8);
            integers |= (high & comptime!(u32::from_le_bytes([layout.high_mask(); 4]))) << 4;
        }
        integers
    }
}

/// One of the f16 that start at the word `first`.
#[cube]
fn f16_at(words: &[u32], first: usize, index: usize) -> f32 {
    widen_f16(words[first + index / 2] >> (16 * (index as u32 % 2)))
}

/// One of the i8 that start at the word `first`.
#[cube]
fn i8_at(words: &[u32], first: usize, index: usize) -> f32 {
    // Flipping the top bit turns a signed byte into a biased one.
    unbiased_byte(words[first + index / 4] ^ 0x8080_8080u32, index as u32 % 4)
}

#[cube]
fn q4_level(index: u32) -> f32 {
    let low = select(
        index < 4,
        comptime!(level_word(0)),
        comptime!(level_word(1)),
    );
    let high = select(
        index < 12,
        comptime!(level_word(2)),
        comptime!(level_word(3)),
    );
    unbiased_byte(select(index < 8, low, high), index % 4)
}

/// Four of q4's levels.
fn level_word(index: usize) -> u32 {
    u32::from_le_bytes(q4::BIASED_LEVELS.as_chunks().0[index])
}

#[cube]
fn unbiased_byte(word: u32, byte: u32) -> f32 {
    f32::cast_from((word >> (8 * byte)) & 255) - comptime!(BIAS as f32)
}

/// One unit for each quad of `out`. With `ids`, row `i` of it is row `ids[i]` of the matrix.
#[cube(launch)]
fn decode<F: Float>(
    words: &[u32],
    ids: &[i32],
    out: &mut [F],
    rows: usize,
    cols: usize,
    #[comptime] has_ids: bool,
    #[comptime] format: Format,
    #[define(F)] _element: ElemType,
) {
    let quads = cols.div_ceil(4);
    let row = ABSOLUTE_POS / quads;
    let quad = ABSOLUTE_POS % quads;
    if row >= rows {
        terminate!();
    }
    let source = if has_ids { ids[row] as usize } else { row };
    let values = read_quad(words, source, quad, quads, format);
    #[unroll]
    for col in 0..4usize {
        if 4 * quad + col < cols {
            out[row * cols + 4 * quad + col] = F::cast_from(values.extract(col));
        }
    }
}

/// All the rows, or those at `ids`.
fn read_rows(rows: &StoredRows, ids: Option<Tensor<1, Int>>, dtype: DType) -> Tensor<2> {
    let format = rows.source.format;
    let words = Buffer::new(rows.data.clone());
    let [stored, cols] = rows.shape;
    if ids.is_none() && cols.is_multiple_of(4) && float_format(dtype) == Some(format) {
        let CubeTensor {
            client,
            device,
            handle,
            ..
        } = words.0;
        let same_bytes =
            CubeTensor::new_contiguous(client, device, rows.shape.into(), handle, dtype);
        return Buffer(same_bytes).into_tensor();
    }
    let count = ids.as_ref().map_or(stored, |ids| ids.dims()[0]);
    let ids = ids.map(Buffer::integers);
    let out = words.empty([count, cols], dtype);
    decode::launch(
        out.client(),
        units(&out, count * cols.div_ceil(4)),
        cube_dim(),
        words.words(),
        ids.as_ref().unwrap_or(&words).words(),
        out.arg(),
        count,
        cols,
        ids.is_some(),
        format,
        out.element(),
    );
    out.into_tensor()
}

impl Storage for Cube {
    fn stores(&self, _format: Format) -> bool {
        true
    }

    /// Float rows are filled up to whole quads. Quantized ones lie as they do on the host, after their
    /// matrix's column scales.
    fn store(&self, raw: &Arc<RawTensor>, rows: Range<usize>, device: &Device) -> StoredRows {
        let cols = raw.cols();
        let mut bytes = Vec::new();
        match raw.format {
            Format::Float(_) => {
                let row_bytes = raw.format.bytes(&[cols]);
                let padded_bytes = raw.format.bytes(&[cols.next_multiple_of(4)]);
                for row in rows.clone() {
                    bytes.extend_from_slice(&raw.bytes()[row * row_bytes..][..row_bytes]);
                    bytes.resize(bytes.len() + padded_bytes - row_bytes, 0);
                }
            }
            Format::Blocks(format) => {
                let (column_scales, strips) = format.split(raw.bytes(), cols);
                let start = rows.start / STRIP_ROWS * format.strip_bytes(cols);
                let end = rows.end.div_ceil(STRIP_ROWS) * format.strip_bytes(cols);
                bytes.extend_from_slice(bytemuck::cast_slice(column_scales.unwrap_or_default()));
                bytes.extend_from_slice(&strips[start..end]);
            }
        }
        // Burn takes the words for f32, and never computes with them.
        let words: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes);
        let shape = [1, words.len()];
        let device = device.clone().without_autodiff();
        StoredRows {
            data: Tensor::from_data(TensorData::new(words, shape), (&device, DType::F32)),
            shape: [rows.len(), cols],
            source: raw.clone(),
        }
    }

    fn widen(&self, rows: &StoredRows, dtype: DType) -> Tensor<2> {
        read_rows(rows, None, dtype)
    }

    fn lookup(&self, rows: &StoredRows, ids: Tensor<1, Int>) -> Tensor<2> {
        read_rows(rows, Some(ids), DType::F32)
    }
}
