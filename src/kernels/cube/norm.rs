//! RMS norm, with the residual sum before or after it. One cube takes one row.

use burn::tensor::{DType, Tensor};
use burn_cubecl::cubecl;
use cubecl::prelude::*;

use super::Cube;
use super::bridge::Buffer;
use super::units::{UNITS, cube_dim, cubes, sum_columns, sum_over_cube, units};
use crate::kernels::fused::{Norm, Norms};

/// The rows that one unit adds up for the gain's gradient.
const ROWS_PER_SUM: usize = 64;

#[derive(CubeLaunch, CubeType)]
struct Settings {
    gain: Box<[f32]>,
    offset: f32,
    epsilon: f32,
    rows: usize,
    width: usize,
}

fn settings(norm: &Norm, [rows, width]: [usize; 2]) -> SettingsLaunch {
    let gain = Buffer::new(norm.gain.clone());
    SettingsLaunch::new(gain.arg(), norm.offset, norm.epsilon, rows, width)
}

#[cube]
impl Settings {
    fn inverse_rms(&self, own_squares: f32) -> f32 {
        let mean_square = sum_over_cube(own_squares) / f32::cast_from(self.width);
        1.0f32 / (mean_square + self.epsilon).sqrt()
    }

    fn factor(&self, col: usize) -> f32 {
        self.gain[col] + self.offset
    }
}

#[cube(launch)]
fn norm_rows(x: &[f32], addend: &[f32], out: &mut [f32], norm: &Settings, #[comptime] adds: bool) {
    if CUBE_POS >= norm.rows {
        terminate!();
    }
    let start = CUBE_POS * norm.width;
    let mut squares = 0.0f32;
    for col in range_stepped(UNIT_POS as usize, norm.width, UNITS) {
        squares += x[start + col] * x[start + col];
    }
    let inverse_rms = norm.inverse_rms(squares);
    for col in range_stepped(UNIT_POS as usize, norm.width, UNITS) {
        let mut value = x[start + col] * inverse_rms * norm.factor(col);
        if adds {
            value += addend[start + col];
        }
        out[start + col] = value;
    }
}

/// The norm of `x`, plus any `addend`.
fn rms_norm(x: Tensor<2>, norm: &Norm, addend: Option<Tensor<2>>) -> Tensor<2> {
    let shape = x.dims();
    let x = Buffer::new(x);
    let addend = addend.map(Buffer::new);
    let out = x.empty(shape, DType::F32);
    norm_rows::launch(
        x.client(),
        cubes(&x, shape[0]),
        cube_dim(),
        x.arg(),
        addend.as_ref().unwrap_or(&x).arg(),
        out.arg(),
        settings(norm, shape),
        addend.is_some(),
    );
    out.into_tensor()
}

#[cube(launch)]
fn add_and_norm_rows(x: &[f32], y: &[f32], sum: &mut [f32], out: &mut [f32], norm: &Settings) {
    if CUBE_POS >= norm.rows {
        terminate!();
    }
    let start = CUBE_POS * norm.width;
    let mut squares = 0.0f32;
    for col in range_stepped(UNIT_POS as usize, norm.width, UNITS) {
        let value = x[start + col] + y[start + col];
        sum[start + col] = value;
        squares += value * value;
    }
    let inverse_rms = norm.inverse_rms(squares);
    for col in range_stepped(UNIT_POS as usize, norm.width, UNITS) {
        out[start + col] = sum[start + col] * inverse_rms * norm.factor(col);
    }
}

#[cube(launch)]
fn norm_rows_backward(
    x: &[f32],
    grad: &[f32],
    grad_x: &mut [f32],
    inverses: &mut [f32],
    norm: &Settings,
) {
    if CUBE_POS >= norm.rows {
        terminate!();
    }
    let start = CUBE_POS * norm.width;
    let mut squares = 0.0f32;
    let mut dot = 0.0f32;
    for col in range_stepped(UNIT_POS as usize, norm.width, UNITS) {
        let value = x[start + col];
        squares += value * value;
        dot += value * grad[start + col] * norm.factor(col);
    }
    let inverse_rms = norm.inverse_rms(squares);
    let along_x = sum_over_cube(dot) * inverse_rms * inverse_rms / f32::cast_from(norm.width);
    for col in range_stepped(UNIT_POS as usize, norm.width, UNITS) {
        let grad_unit = grad[start + col] * norm.factor(col);
        grad_x[start + col] = (grad_unit - x[start + col] * along_x) * inverse_rms;
    }
    if UNIT_POS == 0 {
        inverses[CUBE_POS] = inverse_rms;
    }
}

/// One unit for each column of each [`ROWS_PER_SUM`] rows.
#[cube(launch)]
fn gain_terms(
    x: &[f32],
    grad: &[f32],
    inverses: &[f32],
    sums: &mut [f32],
    rows: usize,
    width: usize,
) {
    let first = ABSOLUTE_POS / width * ROWS_PER_SUM;
    let col = ABSOLUTE_POS % width;
    if first >= rows {
        terminate!();
    }
    let mut sum = 0.0f32;
    for row in first..min(first + ROWS_PER_SUM, rows) {
        sum += grad[row * width + col] * x[row * width + col] * inverses[row];
    }
    sums[ABSOLUTE_POS] = sum;
}

impl Norms for Cube {
    fn rms_norm(&self, x: Tensor<2>, norm: &Norm) -> Tensor<2> {
        rms_norm(x, norm, None)
    }

    fn add_and_norm(&self, x: Tensor<2>, y: Tensor<2>, norm: &Norm) -> [Tensor<2>; 2] {
        let shape = x.dims();
        let [x, y] = [x, y].map(Buffer::new);
        let sum = x.empty(shape, DType::F32);
        let out = x.empty(shape, DType::F32);
        add_and_norm_rows::launch(
            x.client(),
            cubes(&x, shape[0]),
            cube_dim(),
            x.arg(),
            y.arg(),
            sum.arg(),
            out.arg(),
            settings(norm, shape),
        );
        [sum, out].map(Buffer::into_tensor)
    }

    fn norm_and_add(&self, x: Tensor<2>, y: Tensor<2>, norm: &Norm) -> Tensor<2> {
        rms_norm(y, norm, Some(x))
    }

    fn rms_norm_backward(
        &self,
        x: Tensor<2>,
        norm: &Norm,
        grad: Tensor<2>,
        wants_gain: bool,
    ) -> (Tensor<2>, Option<Tensor<1>>) {
        let [rows, width] = x.dims();
        let [x, grad] = [x, grad].map(Buffer::new);
        let grad_x = x.empty([rows, width], DType::F32);
        let inverses = x.empty([rows], DType::F32);
        norm_rows_backward::launch(
            x.client(),
            cubes(&x, rows),
            cube_dim(),
            x.arg(),
            grad.arg(),
            grad_x.arg(),
            inverses.arg(),
            settings(norm, [rows, width]),
        );
        if !wants_gain {
            return (grad_x.into_tensor(), None);
        }
        let parts = rows.div_ceil(ROWS_PER_SUM);
        let sums = x.empty([parts, width], DType::F32);
        gain_terms::launch(
            x.client(),
            units(&x, parts * width),
            cube_dim(),
            x.arg(),
            grad.arg(),
            inverses.arg(),
            sums.arg(),
            rows,
            width,
        );
        (
            grad_x.into_tensor(),
            Some(sum_columns(&sums, [parts, width])),
        )
    }
}
