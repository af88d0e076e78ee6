//! Whole tensors from one format to another.

use bytemuck::cast_slice_mut;

use super::matrix::Matrix;
use super::pool::{self, Shared};
use super::simd::simd;
use crate::error::Result;
use crate::quant::{Format, RawTensor, float, q8};

pub(crate) fn to_f32(tensor: &RawTensor) -> Vec<f32> {
    let mut values = vec![0.0; tensor.rows() * tensor.cols()];
    Matrix::of(tensor).read_rows(0, &mut values);
    values
}

/// Rounds to `format`. Refuses a value that it cannot hold.
pub(crate) fn to_format(tensor: RawTensor, format: Format) -> Result<RawTensor> {
    if tensor.format == format {
        return Ok(tensor);
    }
    if format == Format::F32 {
        return Ok(RawTensor::from_f32(to_f32(&tensor), tensor.shape));
    }
    let size = format.bytes(&tensor.shape);
    let mut words = vec![0.0_f32; size.div_ceil(4)];
    let bytes = &mut cast_slice_mut(&mut words)[..size];
    match format {
        Format::Float(float) => float::quantize(float, &to_f32(&tensor), bytes)?,
        Format::Q8 => quantize_q8(Matrix::of(&tensor), bytes),
    }
    Ok(RawTensor::from_words(words, format, tensor.shape))
}

fn quantize_q8(matrix: Matrix, bytes: &mut [u8]) {
    let row_len = Format::Q8.row_len(matrix.cols);
    let blocks_per_row = row_len / q8::BLOCK_LEN;
    let (quants, scales) = q8::split_mut(bytes);
    let scales = Shared::new(scales);
    // Four quants to an f32, so that the tasks can share the buffer as they share any other.
    pool::for_blocks([cast_slice_mut(quants)], row_len / 4, |range, [words]| {
        let first = range.start * 4 / row_len;
        let mut values = vec![0.0; row_len];
        for (row, quants) in (first..).zip(cast_slice_mut(words).chunks_mut(row_len)) {
            // SAFETY: these are the scales of this task's own row.
            let scales = unsafe { scales.slice(row * blocks_per_row, blocks_per_row) };
            matrix.read_row(row, &mut values[..matrix.cols]);
            simd!(_s => q8::quantize(&values, quants, scales));
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::quant::FloatType;

    #[test]
    fn every_format_reads_back_near_its_values_and_as_its_plain_twin_does() {
        // Row r lies within r + 1.
        let value = |i: usize| (i as f32 * 0.7).sin() * (1 + i / 101) as f32;
        let values: Vec<f32> = (0..303).map(value).collect();
        for (format, half_step) in [
            (Format::Q8, 1.0 / 254.0),
            (Format::Float(FloatType::Bf16), 1.0 / 256.0),
            (Format::Float(FloatType::F16), 1.0 / 2048.0),
        ] {
            let exact = RawTensor::from_f32(values.clone(), vec![3, 101]);
            let rounded = to_format(exact, format).unwrap();
            let found = to_f32(&rounded);
            assert_eq!(found, [0, 1, 2].map(|row| rounded.row(row)).concat());
            for (i, (found, value)) in found.iter().zip(&values).enumerate() {
                assert!((found - value).abs() <= (1 + i / 101) as f32 * half_step + 1e-6);
            }
        }
    }
}
