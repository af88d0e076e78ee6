//! Every kernel against sums in f64, at every instruction set and at awkward sizes.

use half::bf16;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::kernel::Operand;
use super::*;
use crate::kernels::cpu::convert;
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::cpu::simd::Level;
use crate::quant::{BlockFormat, FloatType, Format, GgufBlock, RawTensor};

const BF16: Format = Format::Float(FloatType::Bf16);
const Q8: Format = Format::Blocks(BlockFormat::Q8);
const Q4: Format = Format::Blocks(BlockFormat::Q4);
const FORMATS: [Format; 5] = [Format::F32, BF16, Format::Float(FloatType::F16), Q8, Q4];
const COMPUTE_DTYPES: [ComputeDtype; 3] = [
    ComputeDtype::F32,
    ComputeDtype::Bf16,
    ComputeDtype::Int8Groups,
];

/// One side of a matmul, as `lines` vectors along the depth.
struct Side {
    raw: RawTensor,
    /// Whether the matrix's rows are those vectors, and not its columns.
    by_rows: bool,
}

impl Side {
    fn random(seed: u64, [lines, depth]: [usize; 2], format: Format, by_rows: bool) -> Self {
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        let values = (0..lines * depth).map(|_| generator.random_range(-1.5_f32..1.5).powi(3));
        let shape = if by_rows {
            vec![lines, depth]
        } else {
            vec![depth, lines]
        };
        let raw = convert::to_format(RawTensor::from_f32(values.collect(), shape), format).unwrap();
        Self { raw, by_rows }
    }

    fn gguf(kind: GgufBlock, shape: [usize; 2], by_rows: bool) -> Self {
        let mut generator = ChaCha8Rng::seed_from_u64(3);
        let raw = gguf_from_bytes(kind, shape, || generator.random());
        Self { raw, by_rows }
    }

    fn operand(&self, transposed: bool) -> Operand<'_> {
        let matrix = Matrix::of(&self.raw);
        if transposed {
            matrix.t()
        } else {
            matrix.into()
        }
    }

    fn lines(&self, round: impl Fn(&mut [f32])) -> Vec<Vec<f32>> {
        let mut lines = Vec::from_iter((0..self.raw.rows()).map(|row| self.raw.row(row)));
        if !self.by_rows {
            let column = |col: usize| Vec::from_iter(lines.iter().map(|row| row[col]));
            lines = (0..self.raw.cols()).map(column).collect();
        }
        lines.iter_mut().for_each(|line| round(line));
        lines
    }
}

/// A matrix whose blocks are these bytes, but for scales that keep its values under 2 or so.
fn gguf_from_bytes(kind: GgufBlock, shape: [usize; 2], byte: impl FnMut() -> u8) -> RawTensor {
    let layout = kind.layout();
    let row_bytes = shape[1] / kind.block_len() * kind.block_bytes();
    let mut bytes = Vec::from_iter(std::iter::repeat_with(byte).take(shape[0] * row_bytes));
    let largest_multiplier = if layout.has_multipliers() { 64 } else { 1 };
    let largest_integer = if layout.has_levels {
        256
    } else {
        1 << layout.bits
    };
    let first = if kind == GgufBlock::Q6K { 208 } else { 0 };
    let count = if layout.has_offsets { 2 } else { 1 };
    for block in bytes.chunks_mut(kind.block_bytes()) {
        for float in block[first..][..2 * count].chunks_mut(2) {
            let share = 1.0 + f32::from(float[0]) / 512.0;
            let scale = share / (largest_multiplier * largest_integer) as f32;
            float.copy_from_slice(&half::f16::from_f32(scale).to_le_bytes());
        }
    }
    convert::from_gguf_rows(kind, shape, |row| &bytes[row * row_bytes..][..row_bytes])
}

fn exact(_: &mut [f32]) {}

fn to_bf16(line: &mut [f32]) {
    for value in line {
        *value = bf16::from_f32(*value).to_f32();
    }
}

/// Values are rounded as they are under the column scales of the weight that they meet.
fn to_int8(line: &mut [f32], weight: &Side) {
    let ones = vec![1.0; line.len()];
    let columns = Matrix::of(&weight.raw).column_scales().unwrap_or(&ones);
    for (value, column) in line.iter_mut().zip(columns) {
        *value *= column;
    }
    for group in line.chunks_mut(32) {
        let scale = group.iter().fold(0.0, |top, value| value.abs().max(top)) / 127.0;
        for value in group {
            *value = (*value * scale.recip()).round_ties_even() * scale;
        }
    }
    for (value, column) in line.iter_mut().zip(columns) {
        *value /= column;
    }
}

/// `x * weight`, from the values as this compute dtype should round them.
fn reference(compute_dtype: ComputeDtype, x: &Side, weight: &Side) -> Vec<f64> {
    let few_tokens = x.lines(exact).len() <= 12;
    let quantized = matches!(weight.raw.format, Format::Blocks(_));
    let (x_lines, weight_lines) = match compute_dtype {
        ComputeDtype::Bf16 if few_tokens && weight.by_rows => {
            (x.lines(to_bf16), weight.lines(exact))
        }
        ComputeDtype::Bf16 => (x.lines(to_bf16), weight.lines(to_bf16)),
        ComputeDtype::Int8Groups if quantized && weight.by_rows => {
            (x.lines(|line| to_int8(line, weight)), weight.lines(exact))
        }
        _ => (x.lines(exact), weight.lines(exact)),
    };
    let mut expected = Vec::new();
    for token in &x_lines {
        for line in &weight_lines {
            let terms = token
                .iter()
                .zip(line)
                .map(|(&a, &b)| f64::from(a) * f64::from(b));
            expected.push(terms.sum::<f64>());
        }
    }
    expected
}

fn check(compute_dtype: ComputeDtype, x: &Side, weight: &Side) {
    let left = x.operand(!x.by_rows);
    let right = weight.operand(weight.by_rows);
    let tolerance = 3e-5 * (left.shape()[1] as f64).sqrt();
    let expected = reference(compute_dtype, x, weight);
    Level::each(|level| {
        let replaced = compute_dtype.matmul(left, right);
        let mut added = vec![1.0; replaced.len()];
        compute_dtype.matmul_into(left, right, &mut added, Write::Add);
        assert_eq!(replaced.len(), expected.len());
        for (i, expected) in expected.iter().enumerate() {
            for found in [replaced[i], added[i] - 1.0] {
                assert!(
                    (f64::from(found) - expected).abs() < tolerance,
                    "{level:?}, {compute_dtype:?}, {:?} by {:?}, [{i}]: {found} is not {expected}",
                    x.raw,
                    weight.raw
                );
            }
        }
    });
}

#[test]
fn in_integers_a_token_has_the_same_result_alone_and_in_a_batch() {
    let x = Side::random(1, [20, 70], Format::F32, true);
    for format in [Q8, Q4] {
        let weight = Side::random(2, [37, 70], format, true);
        let right = weight.operand(true);
        Level::each(|level| {
            let together = ComputeDtype::Int8Groups.matmul(x.operand(false), right);
            for (token, expected) in together.chunks(37).enumerate() {
                let row = RawTensor::from_f32(x.raw.row(token), vec![1, 70]);
                let alone = ComputeDtype::Int8Groups.matmul(Matrix::of(&row), right);
                assert_eq!(alone, expected, "{level:?}, token {token}");
            }
        });
    }
}

#[test]
fn every_compute_dtype_and_format_at_random_sizes() {
    let mut generator = ChaCha8Rng::seed_from_u64(7);
    for compute_dtype in COMPUTE_DTYPES {
        for format in FORMATS {
            for case in 0..8 {
                let tokens = generator.random_range(if case % 2 == 0 { 1..13 } else { 13..24 });
                let depth = generator.random_range(1..140);
                let width = generator.random_range(1..80);
                let x_format = if case % 3 == 0 { BF16 } else { Format::F32 };
                let x = Side::random(case, [tokens, depth], x_format, case < 6);
                let weight = Side::random(case + 9, [width, depth], format, case < 4 || case == 7);
                check(compute_dtype, &x, &weight);
            }
        }
    }
}

#[test]
fn every_compute_dtype_on_each_of_ggufs_types() {
    for kind in GgufBlock::ALL {
        let cols = kind.block_len() * 2;
        for (compute_dtype, tokens) in [
            (ComputeDtype::Int8Groups, 1),
            (ComputeDtype::Int8Groups, 15),
            (ComputeDtype::F32, 3),
            (ComputeDtype::F32, 13),
            (ComputeDtype::Bf16, 13),
        ] {
            let x = Side::random(1, [tokens, cols], Format::F32, true);
            check(compute_dtype, &x, &Side::gguf(kind, [19, cols], true));
        }
        // Where memory is read in several streams: four strips, two, and a short one.
        let x = Side::random(1, [1, cols], Format::F32, true);
        check(
            ComputeDtype::Int8Groups,
            &x,
            &Side::gguf(kind, [99, cols], true),
        );
        let x = Side::random(1, [2, 19], Format::F32, true);
        check(
            ComputeDtype::Int8Groups,
            &x,
            &Side::gguf(kind, [19, cols], false),
        );
    }
}

#[test]
fn narrow_integers_at_their_largest_do_not_overflow() {
    for kind in GgufBlock::ALL {
        let cols = kind.block_len();
        let weight = Side {
            raw: gguf_from_bytes(kind, [1, cols], || 0xff),
            by_rows: true,
        };
        for sign in [1.0, -1.0] {
            let raw = RawTensor::from_f32(vec![sign; cols], vec![1, cols]);
            check(
                ComputeDtype::Int8Groups,
                &Side { raw, by_rows: true },
                &weight,
            );
        }
    }
}

#[test]
fn across_every_block_edge() {
    for (compute_dtype, format, by_rows, [tokens, depth, width]) in [
        (ComputeDtype::F32, Q4, true, [13, 801, 17]),
        (ComputeDtype::F32, Q8, false, [13, 801, 17]),
        (ComputeDtype::Bf16, BF16, true, [13, 1602, 17]),
        (ComputeDtype::Bf16, BF16, false, [13, 1601, 17]),
        (ComputeDtype::Bf16, Format::F32, true, [1030, 5, 66]),
        (ComputeDtype::Int8Groups, Q8, true, [1030, 5, 34]),
        (ComputeDtype::Int8Groups, Q4, true, [1, 200, 403]),
    ] {
        let x = Side::random(1, [tokens, depth], Format::F32, true);
        check(
            compute_dtype,
            &x,
            &Side::random(2, [width, depth], format, by_rows),
        );
    }
    let columns = Side::random(1, [70, 131], Format::F32, false);
    check(
        ComputeDtype::Bf16,
        &columns,
        &Side::random(2, [9, 131], BF16, false),
    );
}

#[test]
fn matmuls_in_one_loop_equal_those_that_run_alone() {
    let weights = [(Q8, 170), (Format::F32, 5), (Q4, 333), (Q4, 20)]
        .map(|(format, width)| Side::random(2, [width, 130], format, true));
    let rights = weights.each_ref().map(|weight| weight.operand(true));
    Level::each(|_| {
        for (compute_dtype, tokens) in COMPUTE_DTYPES.into_iter().flat_map(|a| [(a, 2), (a, 13)]) {
            let x = Side::random(1, [tokens, 130], Format::F32, true);
            let alone = rights.map(|right| compute_dtype.matmul(x.operand(false), right));
            assert!(
                LeftSide::Plain(compute_dtype, x.operand(false))
                    .times_each(&rights.map(|right| (right, None)))
                    == alone
            );
        }
    });
}

#[test]
fn a_nan_or_an_infinity_is_never_quantized_away() {
    Level::each(|_| {
        for (format, bad) in [(Q8, f32::NAN), (Q4, f32::NAN), (Q4, f32::INFINITY)] {
            let clean = vec![0.5; 80];
            let mut damaged = clean.clone();
            damaged[45] = bad;
            let matmul = |x: &[f32], weight: &[f32]| {
                let raw = RawTensor::from_f32(weight.to_vec(), vec![2, 40]);
                let raw = convert::to_format(raw, format).unwrap();
                let out = ComputeDtype::Int8Groups.matmul(Matrix::f32(x, 40), Matrix::of(&raw).t());
                Vec::from_iter(out.iter().map(|value| value.is_finite()))
            };
            assert_eq!(matmul(&damaged, &clean), [true, true, false, false]);
            assert_eq!(matmul(&clean, &damaged), [true, false, true, false]);
        }
    });
}
