//! The kernel against its definition in f64, at every instruction set and at awkward sizes.

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::{DEPTH, Side, parts};
use crate::kernels::cpu::convert;
use crate::kernels::cpu::gemm::{
    ComputeDtype, Int8Columns, Int8Rows, LeftSide, Operand, Write, transpose,
};
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::cpu::simd::Level;
use crate::quant::{BlockFormat, FloatType, Format, RawTensor};

const BF16: Format = Format::Float(FloatType::Bf16);

/// Multiples of 1/64, which bf16 holds and whose sums f32 holds exactly.
fn random(seed: u64, len: usize) -> Vec<f32> {
    let mut generator = ChaCha8Rng::seed_from_u64(seed);
    Vec::from_iter((0..len).map(|_| f32::from(generator.random::<i8>()) / 64.0))
}

/// Lines of `depth` values as the rows or as the columns of a matrix.
fn stored(lines: &[f32], depth: usize, format: Format, as_rows: bool) -> RawTensor {
    let count = lines.len() / depth;
    let raw = if as_rows {
        RawTensor::from_f32(lines.to_vec(), vec![count, depth])
    } else {
        RawTensor::from_f32(transpose(Matrix::f32(lines, depth)), vec![depth, count])
    };
    convert::to_format(raw, format).unwrap()
}

fn operand(raw: &RawTensor, transposed: bool) -> Operand<'_> {
    let matrix = Matrix::of(raw);
    if transposed {
        matrix.t()
    } else {
        matrix.into()
    }
}

/// A line times the orthonormal Hadamard matrix, and rounded. Without `has_fma`, a value is rounded to
/// f32 on its way to an integer.
fn rotate_and_round(line: &[f32], is_bounded: bool, has_fma: bool) -> Vec<f64> {
    let mut rotated = Vec::new();
    for block in line.chunks(64) {
        for i in 0..64_usize {
            let sign = |j: usize| 1.0 - 2.0 * ((i & j).count_ones() % 2) as f32;
            rotated.push(
                (0..)
                    .zip(block)
                    .map(|(j, value)| sign(j) * value)
                    .sum::<f32>(),
            );
        }
    }
    let partner = |i: usize| {
        if is_bounded {
            rotated[i ^ 16].abs()
        } else {
            0.0
        }
    };
    let magnitudes = (0..rotated.len()).map(|i| rotated[i].abs() + partner(i));
    let scale = magnitudes.fold(0.0, f32::max) / 127.0;
    let round = |&value: &f32| {
        let exact = f64::from(value) * f64::from(scale.recip());
        let scaled = if has_fma {
            exact
        } else {
            f64::from(exact as f32)
        };
        scaled.round_ties_even() * f64::from(scale) / 8.0
    };
    rotated.iter().map(round).collect()
}

fn reference(
    x: &[f32],
    weight: &[f32],
    depth: usize,
    bounds_weights: bool,
    has_fma: bool,
) -> Vec<f64> {
    let rounded = |lines: &[f32], is_bounded: bool| {
        let of_line = |line: &[f32]| {
            Vec::from_iter(
                parts(depth).flat_map(|part| rotate_and_round(&line[part], is_bounded, has_fma)),
            )
        };
        Vec::from_iter(lines.chunks(depth).map(of_line))
    };
    let weight = rounded(weight, bounds_weights);
    let mut expected = Vec::new();
    for token in rounded(x, false) {
        for line in &weight {
            expected.push(token.iter().zip(line).map(|(a, b)| a * b).sum());
        }
    }
    expected
}

fn check(
    x: &[f32],
    weight: &[f32],
    depth: usize,
    format: Format,
    [x_as_rows, weight_as_rows]: [bool; 2],
) {
    let stored_x = stored(x, depth, Format::F32, x_as_rows);
    let stored_weight = stored(weight, depth, format, weight_as_rows);
    let (left, right) = (
        operand(&stored_x, !x_as_rows),
        operand(&stored_weight, weight_as_rows),
    );
    Level::each(|level| {
        let has_fma = level.name() != "portable" || cfg!(target_arch = "aarch64");
        let bounds_weights = Side::current()[1] == Side::Weights { are_bounded: true };
        let expected = reference(x, weight, depth, bounds_weights, has_fma);
        let replaced = ComputeDtype::Int8.matmul(left, right);
        let mut added = vec![1.0; expected.len()];
        ComputeDtype::Int8.matmul_into(left, right, &mut added, Write::Add);
        for (i, expected) in expected.iter().enumerate() {
            for found in [replaced[i], added[i] - 1.0] {
                assert!(
                    (f64::from(found) - expected).abs() < 3e-5 + 1e-6 * expected.abs(),
                    "{level:?}, {stored_x:?} by {stored_weight:?}, [{i}]: {found} is not {expected}"
                );
            }
        }
    });
}

#[test]
fn every_orientation_at_random_sizes() {
    let mut generator = ChaCha8Rng::seed_from_u64(5);
    for case in 0..8 {
        let [tokens, depth, width] =
            [13..70, 1..140, 1..90].map(|range| generator.random_range(range));
        let format = if case < 4 { Format::F32 } else { BF16 };
        let (x, weight) = (
            random(case, tokens * depth),
            random(case + 9, width * depth),
        );
        check(&x, &weight, depth, format, [case % 2 == 0, case % 4 < 2]);
    }
}

#[test]
fn across_the_edges_of_parts_and_tasks() {
    for [tokens, depth, width] in [[13, DEPTH + 3, 3], [1030, 3, 5]] {
        let (x, weight) = (random(1, tokens * depth), random(2, width * depth));
        check(&x, &weight, depth, BF16, [true, true]);
    }
}

#[test]
fn the_largest_integers_do_not_overflow_16_bits() {
    // A single value at the start of a block rotates to that value everywhere.
    let spikes = |count: usize| {
        let spike =
            |line: usize| (0..64).map(move |i| if i > 0 { 0.0 } else { [1.0, -1.0][line % 2] });
        Vec::from_iter((0..count).flat_map(spike))
    };
    check(&spikes(14), &spikes(2), 64, Format::F32, [true, true]);
}

/// The error as a share of the exact result, both by their norms.
fn relative_error(found: &[f32], exact: &[f32]) -> f32 {
    let squares = found.iter().zip(exact).map(|(a, b)| (a - b).powi(2));
    (squares.sum::<f32>() / exact.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

#[test]
fn a_quantized_weight_serves_both_passes_and_an_outlier_costs_little() {
    let depth = 200;
    let mut x = random(1, 14 * depth);
    x.iter_mut().step_by(depth).for_each(|value| *value = 100.0);
    let x = Matrix::f32(&x, depth);
    for format in [BlockFormat::Q8, BlockFormat::Q4].map(Format::Blocks) {
        for as_rows in [true, false] {
            let weight = stored(&random(2, 37 * depth), depth, format, as_rows);
            let right = operand(&weight, as_rows);
            Level::each(|level| {
                let [found, exact] =
                    [ComputeDtype::Int8, ComputeDtype::F32].map(|dtype| dtype.matmul(x, right));
                let error = relative_error(&found, &exact);
                assert!(
                    (1e-3..0.02).contains(&error),
                    "{level:?}, {weight:?}: {error}"
                );
            });
        }
    }
}

#[test]
fn a_token_has_one_result_in_any_batch_and_a_row_in_f32_has_that_of_decoding() {
    let (depth, width) = (70, 67);
    let x = random(1, 140 * depth);
    let rows_in_f32 = Vec::from_iter((0..140).step_by(10));
    for format in [BF16, Format::Blocks(BlockFormat::Q8)] {
        let weight = stored(&random(2, width * depth), depth, format, true);
        let right = operand(&weight, true);
        Level::each(|level| {
            let all = ComputeDtype::Int8
                .matmul(Matrix::f32(&x, depth).with_rows_in_f32(&rows_in_f32), right);
            let last = ComputeDtype::Int8.matmul(Matrix::f32(&x[121 * depth..], depth), right);
            assert!(all[131 * width..] == last[10 * width..], "{level:?}");
            for row in &rows_in_f32 {
                let alone =
                    ComputeDtype::F32.matmul(Matrix::f32(&x[row * depth..][..depth], depth), right);
                assert!(all[row * width..][..width] == alone, "{level:?}, row {row}");
            }
        });
    }
}

#[test]
fn a_nan_or_an_infinity_reaches_its_own_results_and_zeros_give_zeros() {
    for (bad, as_rows) in [
        (f32::NAN, true),
        (-f32::NAN, false),
        (f32::INFINITY, true),
        (f32::NEG_INFINITY, false),
    ] {
        let mut x = random(1, 13 * 80);
        x[2 * 80..3 * 80].fill(0.0);
        x[80 + 70] = bad;
        let mut weight = random(2, 2 * 80);
        weight[80 + 5] = bad;
        let (x, weight) = (
            stored(&x, 80, Format::F32, as_rows),
            stored(&weight, 80, Format::F32, as_rows),
        );
        Level::each(|level| {
            let out = ComputeDtype::Int8.matmul(operand(&x, !as_rows), operand(&weight, as_rows));
            for (i, value) in out.iter().enumerate() {
                assert_eq!(
                    value.is_finite(),
                    i / 2 != 1 && i % 2 != 1,
                    "{level:?}, {bad}, [{i}]"
                );
            }
            assert_eq!(out[4], 0.0);
        });
    }
}

#[test]
fn loras_thin_matmuls_are_those_of_f32_on_the_rounded_rows() {
    for [tokens, depth, width, rank] in [[70, 100, 67, 8], [13, DEPTH + 3, 3, 1]] {
        let (x, weight) = (random(1, tokens * depth), random(2, width * depth));
        let (thin, up) = (random(3, tokens * rank), random(4, rank * width));
        let (thin, up) = (Matrix::f32(&thin, rank), Matrix::f32(&up, width));
        let (x, weight) = (Matrix::f32(&x, depth), Matrix::f32(&weight, depth).t());
        Level::each(|level| {
            let rows = Int8Rows::new(x.with_rows_in_f32(&[0, 9]));
            let left = LeftSide::Int8(&rows);
            let mut apart = left.times(weight);
            ComputeDtype::F32.matmul_into(thin, up, &mut apart, Write::Add);
            assert!(
                left.times_each(&[(weight, Some((thin, up.into())))]) == [apart],
                "{level:?}"
            );

            let error = relative_error(
                &left.weighted_sums(thin),
                &ComputeDtype::F32.matmul(thin.t(), x),
            );
            assert!(error < 0.01, "{level:?}: {error}");
        });
    }
}

#[test]
fn a_copy_that_is_quantized_ahead_changes_no_bit() {
    for [depth, width] in [[70, 131], [DEPTH + 3, 3]] {
        let (x, weight) = (random(1, 13 * depth), random(2, depth * width));
        let (x, weight) = (Matrix::f32(&x, depth), Matrix::f32(&weight, width));
        Level::each(|level| {
            let copy = Int8Columns::new(weight.into());
            let ahead = ComputeDtype::Int8.matmul(x, weight.with_copy(&copy));
            assert!(ahead == ComputeDtype::Int8.matmul(x, weight), "{level:?}");
        });
    }
}
