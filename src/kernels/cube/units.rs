//! How a kernel's work is shared between units, and how they combine their results.
//!
//! They meet in shared memory. Subgroup operations would be faster, but not every adapter has them.

use burn::tensor::{DType, Tensor};
use burn_cubecl::cubecl;
use cubecl::calculate_cube_count_elemwise;
use cubecl::prelude::*;

use super::bridge::Buffer;

/// The units of a cube.
pub(super) const UNITS: usize = 128;
/// Stands for minus infinity, which WGSL does not have.
pub(super) const LOWEST: f32 = -3.0e38;

pub(super) fn cube_dim() -> CubeDim {
    CubeDim::new_1d(UNITS as u32)
}

/// At least `count` units. A kernel ends those that are spare.
pub(super) fn units(on: &Buffer, count: usize) -> CubeCount {
    calculate_cube_count_elemwise(on.client(), count, cube_dim())
}

/// At least `count` cubes. A kernel ends those that are spare.
pub(super) fn cubes(on: &Buffer, count: usize) -> CubeCount {
    units(on, count * UNITS)
}

/// Gives every unit of the cube the sum of their values. All must call it.
#[cube]
pub(super) fn sum_over_cube(value: f32) -> f32 {
    combine(value, false)
}

/// Gives every unit of the cube the largest of their values. All must call it.
#[cube]
pub(super) fn max_over_cube(value: f32) -> f32 {
    combine(value, true)
}

/// Each call in the source gets its own shared memory. In a loop, a call would need another barrier
/// after it.
#[cube]
fn combine(value: f32, #[comptime] largest: bool) -> f32 {
    let unit = UNIT_POS as usize;
    let mut shared = Shared::<[f32]>::new_slice(UNITS);
    shared[unit] = value;
    sync_cube();
    #[unroll]
    for round in 1..comptime!(UNITS.ilog2() as usize + 1) {
        let half = comptime!(UNITS >> round);
        if unit < half {
            let other = shared[unit + half];
            if largest {
                shared[unit] = max(shared[unit], other);
            } else {
                shared[unit] += other;
            }
        }
        sync_cube();
    }
    shared[0]
}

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
