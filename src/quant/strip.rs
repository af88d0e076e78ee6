//! What the block formats share. A matrix is cut into strips of 16 rows, which lie side by side in
//! the lanes of a vector, so that one instruction multiplies 16 rows and none adds across lanes.
//!
//! To the kernels every such format is the same: for each group of 32 columns, an 8-bit integer
//! for each value and a scale for each row. A format only says how it stores those two.
//! It may also have a scale for each column, which all strips share. Some of GGUF's types have
//! narrower integers, an offset for each row, or a scale for each half of a group.

/// The rows of a strip. The last strip is filled up with zeros.
pub(crate) const STRIP_ROWS: usize = 16;
/// The columns that a kernel multiplies in integers before it applies a scale.
pub(crate) const GROUP_LEN: usize = 32;
/// What is added to an integer to store it, since the x86 instructions take one side unsigned.
pub(crate) const BIAS: i32 = 128;
/// Adding this, 1.5 * 2^23, to a small value leaves the nearest integer in the low bits.
pub(crate) const ROUND: f32 = 12_582_912.0;

/// A value for each row of a strip.
pub(crate) type Column = [f32; STRIP_ROWS];
/// Four columns of a strip: a word for each row, whose lowest byte is the first column.
pub(crate) type Quad = [u32; STRIP_ROWS];

/// The largest magnitude in each row. A NaN wins, so it reaches the scale and is not hidden.
#[inline(always)]
pub(super) fn largest_magnitudes(columns: &[Column]) -> Column {
    // Magnitudes order as their bits do.
    let mut largest = [0; STRIP_ROWS];
    for column in columns {
        for (largest, value) in largest.iter_mut().zip(column) {
            *largest = value.abs().to_bits().max(*largest);
        }
    }
    bytemuck::cast(largest)
}

/// `1 / scale`, or 0 where that is not a finite number.
#[inline(always)]
pub(crate) fn inverse(scale: f32) -> f32 {
    if scale >= f32::MIN_POSITIVE {
        scale.recip()
    } else {
        0.0
    }
}

/// The nearest integer to a value between -127 and 127, in a form that vectorizes.
#[inline(always)]
pub(crate) fn nearest_integer(value: f32) -> i32 {
    i32::from((value + ROUND).to_bits() as i8)
}
