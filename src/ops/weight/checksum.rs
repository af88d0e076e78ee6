//! Telling whether values have changed, without keeping a copy of them.

use crate::kernels::cpu::matrix::Matrix;

/// Adds up the values' bits, each times an odd number that depends on its place. Changing any one
/// value changes it.
pub(crate) fn checksum(values: &[f32]) -> u64 {
    checksum_from(0, values)
}

/// [`checksum`] of a matrix's values as f32.
pub(crate) fn matrix_checksum(matrix: Matrix) -> u64 {
    let mut values = vec![0.0; matrix.cols];
    let mut sum = 0_u64;
    for row in 0..matrix.rows {
        matrix.read_row(row, &mut values);
        sum = sum.wrapping_add(checksum_from(row * matrix.cols, &values));
    }
    sum
}

fn checksum_from(first: usize, values: &[f32]) -> u64 {
    let mut sum = 0_u64;
    let mut factor = (first as u32).wrapping_mul(2) | 1;
    for value in values {
        sum = sum.wrapping_add(u64::from(value.to_bits()) * u64::from(factor));
        factor = factor.wrapping_add(2);
    }
    sum
}
