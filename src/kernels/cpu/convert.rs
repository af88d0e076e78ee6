//! Whole tensors from one format to another.

use bytemuck::cast_slice_mut;

use super::gemm::pack_transposed;
use super::matrix::Matrix;
use super::pool::{self, Shared};
use super::scratch::{on_huge_pages, with_scratch};
use super::simd::{LANES, simd};
use crate::error::Result;
use crate::quant::strip::{Column, STRIP_ROWS, inverse};
use crate::quant::{BlockFormat, Format, GgufBlock, RawTensor, float, gguf};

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
    let (mut words, first) = aligned_zeros(size);
    match format {
        Format::Float(float) => {
            let bytes = &mut cast_slice_mut(&mut words[first..])[..size];
            float::quantize(float, &to_f32(&tensor), bytes)?;
        }
        Format::Blocks(format) => quantize(Matrix::of(&tensor), format, &mut words[first..]),
    }
    Ok(RawTensor::within(words, first, format, tensor.shape))
}

/// A matrix of GGUF's blocks in strips. `file_row` gives each row as a file holds it.
pub(crate) fn from_gguf_rows<'a>(
    kind: GgufBlock,
    [rows, cols]: [usize; 2],
    file_row: impl Fn(usize) -> &'a [u8] + Sync,
) -> RawTensor {
    let format = Format::Blocks(BlockFormat::Gguf(kind));
    let (mut words, first) = aligned_zeros(format.bytes(&[rows, cols]));
    let strip_words = kind.layout().strip_bytes(cols) / size_of::<f32>();
    let strips = Shared::new(&mut words[first..]);
    pool::run(rows.div_ceil(STRIP_ROWS), |strip| {
        // SAFETY: each task has its own strip.
        let out = unsafe { strips.slice(strip * strip_words, strip_words) };
        simd!(_s => for row in strip * STRIP_ROWS..rows.min((strip + 1) * STRIP_ROWS) {
            gguf::repack(kind, file_row(row), row % STRIP_ROWS, cast_slice_mut(out));
        });
    });
    RawTensor::within(words, first, format, vec![rows, cols])
}

/// Room for `size` bytes, and the word where they start. That is at a cache line, so that no vector
/// lies across two.
fn aligned_zeros(size: usize) -> (Vec<f32>, usize) {
    let words = on_huge_pages(vec![0.0; size.div_ceil(4) + LANES]);
    let first = words.as_ptr().align_offset(64).min(LANES);
    (words, first)
}

fn quantize(matrix: Matrix, format: BlockFormat, words: &mut [f32]) {
    let strip_words = format.strip_bytes(matrix.cols) / size_of::<f32>();
    let (scales, words) = words.split_at_mut(format.column_scale_count(matrix.cols));
    if !scales.is_empty() {
        column_magnitudes(matrix, &mut scales[..matrix.cols]);
    }
    let inverses = Vec::from_iter(scales.iter().map(|&scale| inverse(scale)));
    let words = Shared::new(words);
    pool::run(matrix.rows.div_ceil(STRIP_ROWS), |strip| {
        let rows = strip * STRIP_ROWS..matrix.rows.min((strip + 1) * STRIP_ROWS);
        with_scratch(
            [format.padded_cols(matrix.cols) * STRIP_ROWS],
            |[columns]| {
                pack_transposed(matrix, rows, 0..matrix.cols, columns, STRIP_ROWS);
                columns[matrix.cols * STRIP_ROWS..].fill(0.0);
                let columns: &mut [Column] = columns.as_chunks_mut().0;
                for (column, inverse) in columns.iter_mut().zip(&inverses) {
                    *column = column.map(|value| value * inverse);
                }
                // SAFETY: each task has its own strip.
                let out = unsafe { words.slice(strip * strip_words, strip_words) };
                simd!(_s => format.quantize(columns, cast_slice_mut(out)));
            },
        );
    });
}

/// The mean magnitude of each column, with each row taken relative to its own, so that no row
/// outweighs the others. A root mean square would give way to a single huge weight, and models lose
/// more by it.
fn column_magnitudes(matrix: Matrix, means: &mut [f32]) {
    let mut values = vec![0.0; matrix.cols];
    means.fill(0.0);
    for row in 0..matrix.rows {
        matrix.read_row(row, &mut values);
        let magnitude = mean_magnitude(&values);
        // A NaN or an infinity must spoil its own row alone.
        if !magnitude.is_finite() {
            continue;
        }
        let inverse = inverse(magnitude);
        for (sum, value) in means.iter_mut().zip(&values) {
            *sum += value.abs() * inverse;
        }
    }
    for mean in means {
        *mean /= matrix.rows as f32;
    }
}

fn mean_magnitude(values: &[f32]) -> f32 {
    let share = 1.0 / values.len() as f32;
    // A sum for each lane, which vectorizes.
    let mut sums = [0.0; LANES];
    for chunk in values.chunks(LANES) {
        for (sum, value) in sums.iter_mut().zip(chunk) {
            *sum += value.abs() * share;
        }
    }
    sums.iter().sum()
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::ChaCha8Rng;
    use rand_distr::{Distribution, StandardNormal};

    use super::*;
    use crate::quant::FloatType;

    /// The squared error of llama.cpp's Q4_0, which puts the extreme of 32 values on -8 of the
    /// integers from -8 to 7.
    fn q4_0_error(values: &[f32]) -> f32 {
        let mut error = 0.0;
        for group in values.chunks(32) {
            let extreme = group.iter().max_by(|a, b| a.abs().total_cmp(&b.abs()));
            let scale = extreme.unwrap() / -8.0;
            for value in group {
                error += (value - (value / scale).round().min(7.0) * scale).powi(2);
            }
        }
        error
    }

    const COLS: usize = 1024;

    fn normal_rows(rows: usize) -> Vec<f32> {
        let generator = ChaCha8Rng::seed_from_u64(5);
        StandardNormal
            .sample_iter(generator)
            .take(rows * COLS)
            .collect()
    }

    fn in_q4(values: &[f32]) -> RawTensor {
        let exact = RawTensor::from_f32(values.to_vec(), vec![values.len() / COLS, COLS]);
        to_format(exact, Format::Blocks(BlockFormat::Q4)).unwrap()
    }

    #[test]
    fn q4_takes_fewer_bits_than_q4_0() {
        let values = normal_rows(COLS);
        let rounded = in_q4(&values);
        let (_, strips) = BlockFormat::Q4.split(rounded.bytes(), COLS);
        let bits = |bytes: &[u8]| 8.0 * bytes.len() as f64 / values.len() as f64;
        assert!(bits(strips) < 4.3);
        // With the column scales.
        assert!(bits(rounded.bytes()) < 4.32);
    }

    #[test]
    fn q4_is_nearer_than_q4_0_even_beside_an_outlier() {
        // The outliers share a column, or each has its own.
        for (rows, col_step) in [(16, 0), (256, 1)] {
            let mut values = normal_rows(rows);
            for (row, values) in values.chunks_mut(COLS).enumerate().take(16) {
                values[row * col_step] = (row * 10) as f32;
            }
            let rounded = in_q4(&values);
            for (row, values) in values.chunks(COLS).enumerate().take(16) {
                let errors = rounded
                    .row(row)
                    .into_iter()
                    .zip(values)
                    .map(|(a, b)| (a - b).powi(2));
                // The outlier's own group is lost to both.
                assert!(
                    errors.skip(32).sum::<f32>() < q4_0_error(&values[32..]),
                    "row {row} of {rows}"
                );
            }
        }
    }

    #[test]
    fn in_q4_a_column_or_a_row_of_large_weights_costs_the_others_nothing() {
        // The squared error of the other weights, when those at some indices are amplified.
        let error = |is_large: fn(usize) -> bool, gain: f32| {
            let mut values = normal_rows(64);
            for (index, value) in values.iter_mut().enumerate() {
                if is_large(index) {
                    *value *= gain;
                }
            }
            let rounded = to_f32(&in_q4(&values));
            let others = (0..values.len()).filter(|&index| !is_large(index));
            others
                .map(|index| (rounded[index] - values[index]).powi(2))
                .sum::<f32>()
        };
        let columns: fn(usize) -> bool = |index| index % 32 == 7;
        let row: fn(usize) -> bool = |index| index / COLS == 3;
        for is_large in [columns, row] {
            assert!(error(is_large, 10_000.0) < 1.05 * error(is_large, 1.0));
        }
    }

    #[test]
    fn zeros_stay_zeros() {
        for format in [BlockFormat::Q8, BlockFormat::Q4] {
            let mut values = vec![0.0; 2 * 128];
            values[0] = 1.0;
            let exact = RawTensor::from_f32(values, vec![2, 128]);
            let found = to_f32(&to_format(exact, Format::Blocks(format)).unwrap());
            assert!(found[64..].iter().all(|&value| value == 0.0), "{format:?}");
        }
    }

    #[test]
    fn every_format_reads_back_near_its_values_and_as_the_reference_does() {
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
