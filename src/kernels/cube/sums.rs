//! Sums of columns and of squares.

use burn::tensor::{DType, Tensor};
use burn_cubecl::cubecl;
use cubecl::prelude::*;

use super::bridge::Buffer;
use super::units::{UNITS, cube_dim, cubes, sum_over_cube};

/// The values that one cube squares and adds.
const RUN: usize = 128 * UNITS;

/// One cube for each column.
#[cube(launch)]
fn add_columns(x: &[f32], sums: &mut [f32], rows: usize, width: usize) {
    if CUBE_POS >= width {
        terminate!();
    }
    let mut own = 0.0f32;
    for row in range_stepped(UNIT_POS as usize, rows, UNITS) {
        own += x[row * width + CUBE_POS];
    }
    let sum = sum_over_cube(own);
    if UNIT_POS == 0 {
        sums[CUBE_POS] = sum;
    }
}

pub(super) fn sum_columns(x: &Buffer, [rows, width]: [usize; 2]) -> Tensor<1> {
    let sums = x.empty([width], DType::F32);
    add_columns::launch(
        x.client(),
        cubes(x, width),
        cube_dim(),
        x.arg(),
        sums.arg(),
        rows,
        width,
    );
    sums.into_tensor()
}

#[cube(launch)]
fn square_runs(x: &[f32], sums: &mut [f32], len: usize) {
    let first = CUBE_POS * RUN;
    if first >= len {
        terminate!();
    }
    let mut own = 0.0f32;
    for at in range_stepped(first + UNIT_POS as usize, min(first + RUN, len), UNITS) {
        own += x[at] * x[at];
    }
    let sum = sum_over_cube(own);
    if UNIT_POS == 0 {
        sums[CUBE_POS] = sum;
    }
}

pub(super) fn partial_squares(x: Tensor<1>) -> Tensor<1> {
    let [len] = x.dims();
    let x = Buffer::new(x);
    let runs = len.div_ceil(RUN);
    let sums = x.empty([runs], DType::F32);
    square_runs::launch(
        x.client(),
        cubes(&x, runs),
        cube_dim(),
        x.arg(),
        sums.arg(),
        len,
    );
    sums.into_tensor()
}
