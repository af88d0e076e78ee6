//! About 4.3 bits a value: each is one of 16 [`LEVELS`], times a scale that a group of 32 shares.
//!
//! A scale takes one byte. It is that byte's cube times an f32 of the row, so its steps are a few
//! percent even in a row that holds an outlier. The byte is chosen by trial, for the least error.
//!
//! The matrix also has a scale for each column, which lies outside the strips that this file writes
//! and reads. Without it, a column of large weights would set the scale of its group in every row,
//! and leave its 31 neighbours only a few levels.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, from_bytes, from_bytes_mut};

use super::strip::{
    BIAS, Column, GROUP_LEN, Quad, STRIP_ROWS, inverse, largest_magnitudes, nearest_integer,
};

/// They lie closer together near zero, as weights do. These are the levels of GGUF's IQ4_NL.
const LEVELS: [i8; 16] = [
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,
];
const LOWEST: f32 = LEVELS[0] as f32;
const HIGHEST: f32 = LEVELS[15] as f32;

/// [`LEVELS`] as the kernels take them.
pub(crate) const BIASED_LEVELS: [u8; 16] = {
    let mut biased = [0; 16];
    let mut index = 0;
    while index < 16 {
        biased[index] = (LEVELS[index] as i32 + BIAS) as u8;
        index += 1;
    }
    biased
};

/// The scale that a code of 1 stands for, in a row whose largest magnitude is 1.
const UNIT: f32 = 1.0 / (HIGHEST * 127.0 * 127.0 * 127.0);

/// The codes that are tried: those around the one that puts a group's extreme value on this level.
const TRIALS: [(f32, f32); 6] = [
    (LOWEST, -1.0),
    (LOWEST, 0.0),
    (LOWEST, 1.0),
    (LOWEST, 2.0),
    (HIGHEST, 0.0),
    (HIGHEST, 1.0),
];

/// 32 columns of a strip. A strip is a [`Column`] of the rows' factors, and then its groups.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Group {
    pub(crate) codes: [i8; STRIP_ROWS],
    /// Indices of levels. The low halves of a quad's bytes are four columns, and the high halves
    /// the next four.
    pub(crate) nibbles: [Quad; GROUP_LEN / 8],
}

pub(crate) fn strip_bytes(cols: usize) -> usize {
    size_of::<Column>() + cols.div_ceil(GROUP_LEN) * size_of::<Group>()
}

/// Where a column's index lies in its word.
fn shift(col: usize) -> usize {
    8 * (col % 4) + 4 * (col / 4 % 2)
}

/// Writes one strip from whole groups of columns. It is inlined, so that a kernel can compile it
/// for its own instruction set.
#[inline(always)]
pub(crate) fn quantize(columns: &[Column], strip: &mut [u8]) {
    let (factors, groups) = strip.split_at_mut(size_of::<Column>());
    let factors: &mut Column = from_bytes_mut(factors);
    let groups: &mut [Group] = cast_slice_mut(groups);
    let largest = largest_magnitudes(columns);
    *factors = largest.map(|largest| largest * UNIT);
    let inverses = largest.map(inverse);
    for (columns, group) in columns.as_chunks::<GROUP_LEN>().0.iter().zip(groups) {
        let mut normalized = *columns;
        for column in &mut normalized {
            for row in 0..STRIP_ROWS {
                column[row] *= inverses[row];
            }
        }
        let codes = best_codes(&normalized);
        group.codes = codes.map(|code| code as i8);
        group.nibbles = nibbles(&normalized, &scales_of(&codes));
    }
}

#[inline(always)]
fn scales_of(codes: &Column) -> Column {
    let mut scales = *codes;
    for scale in &mut scales {
        *scale *= *scale * *scale * UNIT;
    }
    scales
}

#[inline(always)]
fn best_codes(columns: &[Column; GROUP_LEN]) -> Column {
    let mut extremes = [0.0_f32; STRIP_ROWS];
    for column in columns {
        for (extreme, &value) in extremes.iter_mut().zip(column) {
            let further = value.abs() > extreme.abs();
            *extreme = if further { value } else { *extreme };
        }
    }
    let mut best = [0.0; STRIP_ROWS];
    let mut least = [f32::INFINITY; STRIP_ROWS];
    for (level, step) in TRIALS {
        let mut codes = [0.0; STRIP_ROWS];
        for (code, extreme) in codes.iter_mut().zip(extremes) {
            let cube = extreme / (level * UNIT);
            let size = (cube_root(cube.abs()) + step).clamp(0.0, 127.0);
            *code = size.copysign(cube);
        }
        let errors = errors(columns, &scales_of(&codes));
        for row in 0..STRIP_ROWS {
            let better = errors[row] < least[row];
            best[row] = if better { codes[row] } else { best[row] };
            least[row] = if better { errors[row] } else { least[row] };
        }
    }
    best
}

/// Rounded down, and at most 127. It is found bit by bit, which vectorizes.
#[inline(always)]
fn cube_root(cube: f32) -> f32 {
    let mut root = 0.0;
    for bit in [64.0, 32.0, 16.0, 8.0, 4.0, 2.0, 1.0] {
        let next = root + bit;
        let fits = next * next * next <= cube;
        root = if fits { next } else { root };
    }
    root
}

/// Each row's squared error under these scales.
#[inline(always)]
fn errors(columns: &[Column; GROUP_LEN], scales: &Column) -> Column {
    let mut errors = [0.0; STRIP_ROWS];
    for column in columns {
        let levels = nearest(column, scales, &LEVELS);
        for row in 0..STRIP_ROWS {
            let error = column[row] - levels[row] * scales[row];
            errors[row] += error * error;
        }
    }
    errors
}

#[inline(always)]
fn nibbles(columns: &[Column; GROUP_LEN], scales: &Column) -> [Quad; GROUP_LEN / 8] {
    const INDICES: [i8; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
    let mut quads = [[0; STRIP_ROWS]; GROUP_LEN / 8];
    for (col, column) in columns.iter().enumerate() {
        let indices = nearest(column, scales, &INDICES);
        for (word, index) in quads[col / 8].iter_mut().zip(indices) {
            *word |= (nearest_integer(index) as u32) << shift(col);
        }
    }
    quads
}

/// For each row, the one of `labels` that belongs to the level nearest to its value.
#[inline(always)]
fn nearest(column: &Column, scales: &Column, labels: &[i8; 16]) -> Column {
    let mut found = [f32::from(labels[0]); STRIP_ROWS];
    for row in 0..STRIP_ROWS {
        let value = column[row] / scales[row];
        for index in 1..16 {
            let halfway = (f32::from(LEVELS[index - 1]) + f32::from(LEVELS[index])) / 2.0;
            let label = f32::from(labels[index]);
            found[row] = if value > halfway { label } else { found[row] };
        }
    }
    found
}

/// Writes the first `values.len()` values of one row of a strip.
pub(crate) fn dequantize(strip: &[u8], row: usize, values: &mut [f32]) {
    let (factors, groups) = strip.split_at(size_of::<Column>());
    let factors: &Column = from_bytes(factors);
    let groups: &[Group] = cast_slice(groups);
    for (values, group) in values.chunks_mut(GROUP_LEN).zip(groups) {
        let code = f32::from(group.codes[row]);
        let scale = code * code * code * factors[row];
        for (col, value) in values.iter_mut().enumerate() {
            let index = (group.nibbles[col / 8][row] >> shift(col)) % 16;
            *value = f32::from(LEVELS[index as usize]) * scale;
        }
    }
}
