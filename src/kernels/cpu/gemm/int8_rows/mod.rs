//! Matmuls of many tokens in int8, with one scale for each token and one for each column, so that the
//! inner loop has only integers.
//!
//! An outlier would make such a scale too coarse. Both sides are therefore first multiplied, along the
//! depth, by a block Hadamard matrix. That spreads an outlier over 64 values, and cancels in the matmul.
//!
//! A task quantizes one panel of the right side into scratch memory, as the f32 kernel widens one. So
//! the right side may have any format and orientation, it may change between calls, and it needs no
//! second copy. Where a copy is worth its memory, [`Int8Columns`] holds one.

mod hadamard;
mod part;
mod quantize;
#[cfg(test)]
mod tests;
mod tiles;

use std::ops::Range;

use bytemuck::cast_slice_mut;

pub(crate) use self::hadamard::rotate_rows;
use super::float::{self, F32};
use super::kernel::{Kernel, Operand, Task, Write};
use super::schedule::{Addend, Job, Panels, threads_for};
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::cpu::pool::Shared;
use crate::kernels::cpu::scratch::with_scratch;
use crate::kernels::cpu::simd::{TILE_LINES, Tile};
use hadamard::BLOCK;
use part::Part;
use quantize::{Lines, Side};
use tiles::Tiles;

/// The most depths that share a scale. A deeper matmul runs in parts, so that the quantized tokens of one
/// part stay in the second-level cache.
const DEPTH: usize = 2048;

/// The left side of matmuls, rotated and quantized. It takes a quarter of the memory of f32.
pub(crate) struct Int8Rows {
    /// `[tokens, depth]`.
    pub(super) shape: [usize; 2],
    parts: Vec<Part>,
    /// See [`Matrix::with_rows_in_f32`].
    rows_in_f32: Vec<usize>,
    values_in_f32: Vec<f32>,
}

impl Int8Rows {
    pub(crate) fn new(x: Operand) -> Self {
        let shape = x.shape();
        let [_, depth] = shape;
        let [side, _] = Side::current();
        Self {
            shape,
            parts: parts(depth)
                .map(|depths| Part::new(x.flipped(), depths, side))
                .collect(),
            rows_in_f32: x.rows_in_f32.to_vec(),
            values_in_f32: read_rows(x.matrix, x.rows_in_f32),
        }
    }

    /// Runs all the jobs, in one parallel loop for each part of the depth.
    pub(super) fn run(&self, jobs: &[Job]) {
        let Some(threads) = threads_for(self.shape, jobs) else {
            return;
        };
        let [tokens, depth] = self.shape;
        let panels = Panels::new(jobs, tokens, TILE_LINES, threads);
        let [_, side] = Side::current();
        let room = |job: &Job| vec![0.0; self.rows_in_f32.len() * job.out.stride];
        let mut results_in_f32 = Vec::from_iter(jobs.iter().map(room));
        let shared = Vec::from_iter(
            results_in_f32
                .iter_mut()
                .map(|results| Shared::new(results)),
        );
        for (part_index, part) in self.parts.iter().enumerate() {
            panels.run(&|job, task| {
                let addend = jobs[job].addend;
                // SAFETY: each task has its own tokens of its own columns. One task of each column starts
                // at the first token, and it runs in the first part's loop.
                unsafe {
                    // This goes first, since it leaves the weights in cache.
                    if part.depths.start == 0 && task.tokens.start == 0 {
                        self.multiply_in_f32(task, addend, shared[job]);
                    }
                    let weights = task.right.quantized.map(|columns| &columns.0[part_index]);
                    multiply(part, weights, side, task);
                    if let Some(addend) = addend.filter(|_| part.depths.end == depth) {
                        add_matmul(addend, task);
                    }
                }
            });
        }
        for (job, results) in jobs.iter().zip(&results_in_f32) {
            self.place_rows_in_f32(job, results);
        }
    }

    /// Computes a task's columns for the rows in f32, as if each were decoded alone.
    ///
    /// # Safety
    /// No other task may touch those columns of `results`.
    unsafe fn multiply_in_f32(&self, task: &Task, addend: Option<Addend>, results: Shared) {
        if self.rows_in_f32.is_empty() {
            return;
        }
        assert!(task.right.transposed && task.out.write == Write::Replace);
        let mut task = task.clone();
        task.tokens = 0..self.rows_in_f32.len();
        task.out.values = results;
        let weight = task.right.matrix;
        // SAFETY: promised by the caller.
        unsafe { float::stream(&self.values_in_f32, weight, task.cols.clone(), task.out) };
        if let Some((left, right)) = addend {
            let own = read_rows(left, &self.rows_in_f32);
            // SAFETY: the same.
            unsafe { add_matmul((Matrix::f32(&own, left.cols), right), &task) };
        }
    }

    /// Replaces what int8 gave for the rows in f32.
    fn place_rows_in_f32(&self, job: &Job, results: &[f32]) {
        let width = job.out.stride;
        for (row, results) in self.rows_in_f32.iter().zip(results.chunks(width)) {
            // SAFETY: the tasks have written every value, and have ended.
            unsafe { job.out.values.slice(row * width, width) }.copy_from_slice(results);
        }
    }

    /// `factors^T * self` in f32, from the rounded values. `factors` has a few columns.
    pub(super) fn weighted_sums(&self, factors: Matrix) -> Vec<f32> {
        let [_, depth] = self.shape;
        let mut sums = vec![0.0; factors.cols * depth];
        for part in &self.parts {
            part.weighted_sums(factors, &mut sums);
        }
        sums
    }
}

/// The right side of matmuls, quantized ahead of them as each task would quantize its own panel.
pub(crate) struct Int8Columns(Vec<Part>);

impl Int8Columns {
    pub(crate) fn new(right: Operand) -> Self {
        let [depth, _] = right.shape();
        let [_, side] = Side::current();
        Self(
            parts(depth)
                .map(|depths| Part::new(right, depths, side))
                .collect(),
        )
    }
}

fn read_rows(matrix: Matrix, rows: &[usize]) -> Vec<f32> {
    let mut values = vec![0.0; rows.len() * matrix.cols];
    for (&row, values) in rows.iter().zip(values.chunks_exact_mut(matrix.cols)) {
        matrix.read_row(row, values);
    }
    values
}

/// Cuts a depth into parts of about the same size.
fn parts(depth: usize) -> impl Iterator<Item = Range<usize>> {
    let len = depth
        .div_ceil(depth.div_ceil(DEPTH))
        .next_multiple_of(BLOCK);
    (0..depth)
        .step_by(len)
        .map(move |start| start..depth.min(start + len))
}

/// Computes one part of the depth of a task. `weights` is that part of the right side, if it has been
/// quantized ahead.
///
/// # Safety
/// No other task may touch this one's outputs.
unsafe fn multiply(x: &Part, weights: Option<&Part>, side: Side, task: &Task) {
    let mut task = task.clone();
    if x.depths.start > 0 {
        task.out.write = Write::Add;
    }
    let by_panel = |weights: &[Tile], scales: &[f32]| {
        let tiles = Tiles {
            x: x.tiles(),
            token_scales: &x.scales,
            weights,
            // Each side has been multiplied by a Hadamard matrix that is not normalized.
            column_scales: std::array::from_fn(|col| scales[col] / BLOCK as f32),
        };
        // SAFETY: promised by the caller.
        unsafe { tiles.multiply(&task) }
    };
    // The instruction set may have been changed since.
    if let Some(weights) = weights.filter(|weights| weights.side == side) {
        let (tiles, scales) = weights.panel(task.cols.start);
        return by_panel(tiles, scales);
    }
    let lines = Lines {
        source: task.right,
        lines: task.cols.clone(),
        depths: x.depths.clone(),
        side,
    };
    let depth = x.depths.len();
    with_scratch(
        [Lines::tile_words(depth), Lines::stage_len(depth)],
        |[tiles, stage]| {
            let tiles = cast_slice_mut(tiles);
            let scales = lines.quantize(tiles, stage);
            by_panel(tiles, &scales);
        },
    );
}

/// Adds a task's part of `left * right` in f32, while its results are still in cache.
///
/// # Safety
/// No other task may touch this one's outputs.
unsafe fn add_matmul((left, right): Addend, task: &Task) {
    let mut task = task.clone();
    task.right = right;
    task.out.write = Write::Add;
    // SAFETY: promised by the caller.
    unsafe { F32::panel(&F32::pack(left.into()), &task) }
}
