//! Matmuls of quantized weights in 8-bit integers, with the weights' own scales.
//!
//! Each group of 32 activations is quantized with a scale of its own, so an outlier costs only its
//! 31 neighbours their precision. Weights are multiplied where they lie. The integer sums are
//! exact, so every instruction set gives the same ones.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};

use super::float::F32;
use super::kernel::{Kernel, Operand, Output, Task};
use super::tile::TILE_ROWS;
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::cpu::pool;
use crate::kernels::cpu::simd::{
    Int8Dot, Int8Set, LANES, Level, Simd, Vector, narrow_run, simd, with_int8,
};
use crate::kernels::cpu::strips::{
    AHEAD_BYTES, QUADS, Strips, Unpack, each_quad, scaled_group, with_strips,
};
use crate::quant::strip::{BIAS, GROUP_LEN, STRIP_ROWS, inverse, nearest_integer};

/// 32 activations of one token. Its integers are held as words, which is how vectors take them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Group {
    /// Four i8 each.
    quads: [f32; QUADS],
    scale: f32,
    /// The i32 that takes the weights' bias out of a sum.
    correction: f32,
    /// Of the rounded values, for weights that have an offset.
    sum: f32,
    first_half_sum: f32,
}

const GROUP_WORDS: usize = size_of::<Group>() / size_of::<f32>();

impl Group {
    #[inline(always)]
    fn new(values: &[f32; GROUP_LEN]) -> Self {
        // Magnitudes order as their bits do, and a NaN wins, so it reaches the result.
        let mut largest = 0;
        for value in values {
            largest = value.abs().to_bits().max(largest);
        }
        let scale = f32::from_bits(largest) / 127.0;
        let inverse = inverse(scale);
        let mut integers = [0_i8; GROUP_LEN];
        let mut sum = 0;
        for (integer, value) in integers.iter_mut().zip(values) {
            let nearest = nearest_integer(value * inverse);
            *integer = nearest as i8;
            sum += nearest;
        }
        let first_half = integers[..GROUP_LEN / 2].iter();
        let first_half_sum: i32 = first_half.map(|&integer| i32::from(integer)).sum();
        Self {
            quads: cast(integers),
            scale,
            correction: cast(-BIAS * sum),
            sum: sum as f32 * scale,
            first_half_sum: first_half_sum as f32 * scale,
        }
    }

    /// The sum over the whole group, or over one of two parts.
    #[inline(always)]
    fn sum_of(&self, part: usize, parts: usize) -> f32 {
        match (part, parts) {
            (_, 1) => self.sum,
            (0, _) => self.first_half_sum,
            _ => self.sum - self.first_half_sum,
        }
    }
}

pub(super) struct Int8Groups;

/// The groups of each token in turn.
pub(super) struct Quantized {
    words: Vec<f32>,
    tokens: usize,
    depth: usize,
    /// Whether a weight's column scales are folded in.
    scaled: bool,
}

impl Quantized {
    fn new(x: Operand, column_scales: Option<&[f32]>) -> Self {
        let [tokens, depth] = x.shape();
        let values = F32::pack(x).words;
        let row_len = depth.div_ceil(GROUP_LEN) * GROUP_WORDS;
        let [words] = pool::new_blocks(tokens * row_len, row_len, |range, [words]| {
            let rows = values[range.start / row_len * depth..].chunks_exact(depth);
            simd!(_s => for (row, words) in rows.zip(words.chunks_exact_mut(row_len)) {
                let groups: &mut [Group] = cast_slice_mut(words);
                for (index, group) in groups.iter_mut().enumerate() {
                    *group = Group::new(&scaled_group(row, index, column_scales));
                }
            });
        });
        Self {
            words,
            tokens,
            depth,
            scaled: column_scales.is_some(),
        }
    }
}

impl Kernel for Int8Groups {
    type Packed<'a> = Quantized;

    fn pack(x: Operand<'_>) -> Quantized {
        Quantized::new(x, None)
    }

    fn pack_apart(x: Operand<'_>, right: Operand) -> Option<Quantized> {
        let column_scales = right.matrix.column_scales()?;
        Some(Quantized::new(x, Some(column_scales)))
    }

    unsafe fn panel(x: &Quantized, task: &Task) {
        let Task {
            right,
            out,
            tokens,
            cols,
        } = task.clone();
        let weight = right.matrix;
        assert!(right.transposed && x.depth == weight.cols && tokens.end <= x.tokens);
        assert!(cols.end <= weight.rows && cols.start.is_multiple_of(LANES));
        with_strips!(weight, strips => {
            assert_eq!(x.scaled, strips.column_scales.is_some());
            let block = ColumnBlock {
                x: cast_slice(&x.words),
                groups: x.depth.div_ceil(GROUP_LEN),
                strips,
                cols,
                out,
            };
            // SAFETY: the ranges were checked above, and the caller promises the outputs.
            with_int8!(Int8Set::current(), d => unsafe { block.all_tiles(d, tokens) })
        });
    }

    fn stream_rows() -> usize {
        Level::current().memory_streams() * STRIP_ROWS
    }

    unsafe fn stream(x: &Quantized, weight: Matrix, rows: Range<usize>, out: Output) {
        // Each strip of a task is one stream from memory.
        let step = if x.tokens <= 4 {
            Self::stream_rows()
        } else {
            STRIP_ROWS
        };
        for first in rows.clone().step_by(step) {
            let strips = Task {
                right: weight.t(),
                out,
                tokens: 0..x.tokens,
                cols: first..rows.end.min(first + step),
            };
            // SAFETY: promised by the caller.
            unsafe { Self::panel(x, &strips) }
        }
    }
}

/// A group of a tile's first token and first strip.
#[derive(Clone, Copy)]
struct Place {
    token: usize,
    strip: usize,
    group: usize,
}

/// Some columns of a matmul.
struct ColumnBlock<'a, U> {
    x: &'a [Group],
    /// Of one token.
    groups: usize,
    strips: Strips<'a, U>,
    cols: Range<usize>,
    out: Output<'a>,
}

/// # Safety
/// The callers promise that the tokens and columns exist, and that their outputs are ours.
impl<U: Unpack> ColumnBlock<'_, U> {
    #[inline(always)]
    unsafe fn all_tiles<D: Int8Dot>(&self, d: D, tokens: Range<usize>) {
        let mut token = tokens.start;
        while token < tokens.end {
            // SAFETY: each arm takes no more tokens than remain.
            token += unsafe {
                match tokens.end - token {
                    TILE_ROWS.. if D::S::WIDE => self.all_strips::<D, TILE_ROWS>(d, token),
                    4.. => self.all_strips::<D, 4>(d, token),
                    3 => self.all_strips::<D, 3>(d, token),
                    2 => self.all_strips::<D, 2>(d, token),
                    _ => self.all_strips::<D, 1>(d, token),
                }
            };
        }
    }

    /// Computes `T` tokens at the full width, and returns `T`.
    #[inline(always)]
    unsafe fn all_strips<D: Int8Dot, const T: usize>(&self, d: D, token: usize) -> usize {
        let mut col = self.cols.start;
        while col < self.cols.end {
            // SAFETY: each branch takes no more strips than remain.
            col += unsafe {
                let left = self.cols.end - col;
                if D::S::WIDE && T <= 2 && left > 3 * LANES {
                    self.tile::<D, T, 4>(d, token, col)
                } else if D::S::WIDE && left > LANES {
                    self.tile::<D, T, 2>(d, token, col)
                } else {
                    self.tile::<D, T, 1>(d, token, col)
                }
            };
        }
        T
    }

    /// Computes `T` tokens by `W` strips, and returns the columns covered.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn tile<D: Int8Dot, const T: usize, const W: usize>(
        &self,
        d: D,
        token: usize,
        col: usize,
    ) -> usize {
        let s = d.simd();
        let strip = col / LANES;
        let mut totals = [[s.splat(0.0); W]; T];
        // SAFETY: promised by the caller.
        unsafe {
            for group in 0..self.groups {
                // Later tokens find the weights in cache.
                if token == 0 && (W == 1 || T < TILE_ROWS) {
                    self.prefetch::<W>(strip, group);
                }
                let at = Place {
                    token,
                    strip,
                    group,
                };
                if const { U::BITS == 8 } {
                    self.add_bytes(d, at, &mut totals);
                } else {
                    self.add_narrow(d, at, &mut totals);
                }
            }
            for t in 0..T {
                for w in 0..W {
                    let first = col + w * LANES;
                    let cols = first..self.cols.end.min(first + LANES);
                    self.out.store(s, token + t, cols, totals[t][w]);
                }
            }
        }
        W * LANES
    }

    /// Asks for what lies ahead in each of `W` strips. A strip's stream goes on `W` strips later.
    #[inline(always)]
    fn prefetch<const W: usize>(&self, strip: usize, group: usize) {
        let ahead = AHEAD_BYTES / U::GROUP_BYTES;
        let is_past_end = group + ahead >= self.groups;
        let first = if is_past_end { strip + W - 1 } else { strip };
        for strip in first..first + W {
            self.strips.prefetch(strip, group + ahead, 0);
        }
    }

    #[inline(always)]
    unsafe fn activations(&self, at: Place, t: usize) -> &Group {
        // SAFETY: promised by the caller.
        unsafe {
            self.x
                .get_unchecked((at.token + t) * self.groups + at.group)
        }
    }

    /// Adds one group of weights that are biased bytes.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn add_bytes<D: Int8Dot, const T: usize, const W: usize>(
        &self,
        d: D,
        at: Place,
        totals: &mut [[Vector<D::S>; W]; T],
    ) {
        let s = d.simd();
        let Place { strip, group, .. } = at;
        let mut sums = [[s.splat(0.0); W]; T];
        // SAFETY: promised by the caller.
        unsafe {
            if D::KEEPS_BIAS {
                for t in 0..T {
                    sums[t] = [s.splat(self.activations(at, t).correction); W];
                }
            }
            each_quad!(quad => {
                let mut weights = [d.prepare(s.splat(0.0)); W];
                for w in 0..W {
                    weights[w] = d.prepare(self.strips.quad(s, strip + w, group, quad));
                }
                for t in 0..T {
                    let activations = s.splat(self.activations(at, t).quads[quad]);
                    for w in 0..W {
                        sums[t][w] = d.dot(sums[t][w], weights[w], activations);
                    }
                }
            });
            for w in 0..W {
                let scales = self.strips.scales(s, strip + w, group, 0);
                for t in 0..T {
                    let scale = s.mul(scales, s.splat(self.activations(at, t).scale));
                    totals[t][w] = s.fma(s.to_float(sums[t][w]), scale, totals[t][w]);
                }
            }
        }
    }

    /// Adds one group of weights that have fewer bits. They are multiplied unsigned, which takes
    /// AVX2 half the instructions, and their zero is taken off afterwards, as an offset.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn add_narrow<D: Int8Dot, const T: usize, const W: usize>(
        &self,
        d: D,
        at: Place,
        totals: &mut [[Vector<D::S>; W]; T],
    ) {
        let s = d.simd();
        let Place { strip, group, .. } = at;
        let part_quads = QUADS / U::PARTS;
        let run = narrow_run(U::BITS).min(part_quads);
        // SAFETY: promised by the caller.
        unsafe {
            for part in 0..U::PARTS {
                let mut sums = [[s.splat(0.0); W]; T];
                for index in 0..part_quads / run {
                    let first = part * part_quads + index * run;
                    let mut partial = [[s.splat(0.0); W]; T];
                    for quad in first..first + run {
                        let mut weights = [s.splat(0.0); W];
                        for w in 0..W {
                            weights[w] = self.strips.quad(s, strip + w, group, quad);
                        }
                        for t in 0..T {
                            let activations = s.splat(self.activations(at, t).quads[quad]);
                            for w in 0..W {
                                partial[t][w] =
                                    d.dot_narrow(partial[t][w], weights[w], activations);
                            }
                        }
                    }
                    for t in 0..T {
                        for w in 0..W {
                            sums[t][w] = s.add_integers(sums[t][w], d.finish_narrow(partial[t][w]));
                        }
                    }
                }
                for w in 0..W {
                    let scales = self.strips.scales(s, strip + w, group, part);
                    let offsets = if U::HAS_OFFSETS {
                        self.strips.offsets(s, strip + w, group)
                    } else {
                        s.mul(scales, s.splat(-U::ZERO as f32))
                    };
                    for t in 0..T {
                        let x = self.activations(at, t);
                        let scale = s.mul(scales, s.splat(x.scale));
                        let total = s.fma(s.to_float(sums[t][w]), scale, totals[t][w]);
                        totals[t][w] = s.fma(offsets, s.splat(x.sum_of(part, U::PARTS)), total);
                    }
                }
            }
        }
    }
}
