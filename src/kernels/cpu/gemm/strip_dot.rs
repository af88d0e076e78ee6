//! A few tokens in f32 times a quantized matrix.

use std::ops::Range;

use super::kernel::Output;
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::cpu::simd::{LANES, Simd, simd};
use crate::kernels::cpu::strips::{AHEAD_BYTES, QUADS, Strips, Unpack, scaled_group, with_strips};
use crate::quant::strip::GROUP_LEN;

/// Multiplies each token of `x` by each of `rows`, the first of which is a multiple of 16.
///
/// # Safety
/// No other task may touch the outputs of `rows`.
pub(super) unsafe fn strip_dots(x: &[f32], weight: Matrix, rows: Range<usize>, out: Output) {
    let depth = weight.cols;
    let tokens = x.len() / depth;
    assert!(rows.end <= weight.rows && rows.start.is_multiple_of(LANES));
    with_strips!(weight, strips => simd!(s => for row in rows.clone().step_by(LANES) {
        let cols = row..rows.end.min(row + LANES);
        let mut token = 0;
        macro_rules! take_tokens {
            ($count:literal) => {
                // SAFETY: the strip was checked above, and its outputs are ours.
                unsafe {
                    let x = &x[token * depth..][..$count * depth];
                    for sums in dots::<_, _, $count>(s, x, strips, row / LANES) {
                        out.store(s, token, cols.clone(), sums);
                        token += 1;
                    }
                }
            };
        }
        while token < tokens {
            match tokens - token {
                4.. => take_tokens!(4),
                2 | 3 => take_tokens!(2),
                _ => take_tokens!(1),
            }
        }
    }));
}

/// The dot products of `T` tokens with the rows of a strip.
///
/// # Safety
/// The matrix must have this strip, and as many columns as a token has values.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn dots<S: Simd, U: Unpack, const T: usize>(
    s: S,
    x: &[f32],
    strips: Strips<U>,
    strip: usize,
) -> [S::V; T] {
    let depth = x.len() / T;
    let mut totals = [s.splat(0.0); T];
    for group in 0..depth.div_ceil(GROUP_LEN) {
        strips.prefetch(strip, group, AHEAD_BYTES);
        let mut values = [[0.0; GROUP_LEN]; T];
        for t in 0..T {
            values[t] = scaled_group(&x[t * depth..][..depth], group, strips.column_scales);
        }
        for part in 0..U::PARTS {
            // Two sums a token, so that one token's additions do not all wait for each other.
            let mut sums = [[s.splat(0.0); 2]; T];
            for quad in part * QUADS / U::PARTS..(part + 1) * QUADS / U::PARTS {
                // SAFETY: promised by the caller.
                let integers = unsafe { strips.quad(s, strip, group, quad) };
                for byte in 0..4 {
                    let column = U::column(s, integers, byte);
                    for t in 0..T {
                        let sum = &mut sums[t][byte % 2];
                        *sum = s.fma(column, s.splat(values[t][4 * quad + byte]), *sum);
                    }
                }
            }
            // SAFETY: promised by the caller.
            let scales = unsafe { strips.scales(s, strip, group, part) };
            for t in 0..T {
                totals[t] = s.fma(s.add(sums[t][0], sums[t][1]), scales, totals[t]);
            }
        }
        if U::HAS_OFFSETS {
            // SAFETY: promised by the caller.
            let offsets = unsafe { strips.offsets(s, strip, group) };
            for t in 0..T {
                totals[t] = s.fma(offsets, s.splat(values[t].iter().sum()), totals[t]);
            }
        }
    }
    totals
}
