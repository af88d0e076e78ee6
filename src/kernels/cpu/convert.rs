//! Whole tensors from one format to another.

use bytemuck::cast_slice_mut;

use super::gemm::pack_transposed;
use super::matrix::Matrix;
use super::pool::{self, Shared};
use super::scratch::{large_zeros, with_scratch};
use super::simd::{LANES, simd};
use crate::error::Result;
use crate::quant::strip::STRIP_ROWS;
use crate::quant::{BlockFormat, Format, RawTensor, float};

pub(crate) fn to_f32(tensor: &RawTensor) -> Vec<f32> {
    Matrix::of(tensor).to_f32()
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
    let mut words = large_zeros(size.div_ceil(4) + LANES);
    // The tensor starts at a cache line, so that no vector lies across two.
    let first = words.as_ptr().align_offset(64).min(LANES);
    match format {
        Format::Float(float) => {
            let bytes = &mut cast_slice_mut(&mut words[first..])[..size];
            float::quantize(float, &to_f32(&tensor), bytes)?;
        }
        Format::Blocks(format) => quantize(Matrix::of(&tensor), format, &mut words[first..]),
    }
    Ok(RawTensor::within(words, first, format, tensor.shape))
}

fn quantize(matrix: Matrix, format: BlockFormat, words: &mut [f32]) {
    let strip_words = format.strip_bytes(matrix.cols) / size_of::<f32>();
    let words = Shared::new(words);
    pool::run(matrix.rows.div_ceil(STRIP_ROWS), |strip| {
        let rows = strip * STRIP_ROWS..matrix.rows.min((strip + 1) * STRIP_ROWS);
        with_scratch(
            [format.padded_cols(matrix.cols) * STRIP_ROWS],
            |[columns]| {
                pack_transposed(matrix, rows, 0..matrix.cols, columns, STRIP_ROWS);
                columns[matrix.cols * STRIP_ROWS..].fill(0.0);
                // SAFETY: each task has its own strip.
                let out = unsafe { words.slice(strip * strip_words, strip_words) };
                simd!(_s => format.quantize(columns.as_chunks().0, cast_slice_mut(out)));
            },
        );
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
            (Format::Blocks(BlockFormat::Q8), 1.0 / 254.0),
            (Format::Blocks(BlockFormat::Q4), 0.2),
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
