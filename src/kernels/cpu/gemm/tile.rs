//! The one microkernel behind float matmuls and attention: a strided matrix of [`Word`]s, or of
//! [`Bytes`], times a panel of up to 64 columns.
//!
//! Six rows by four vectors of the result stay in registers while the depth is walked. The left
//! side is only ever broadcast, so it is read where it lies, in either orientation.

use super::word::Word;
use crate::kernels::cpu::pool::Shared;
#[cfg(target_arch = "x86_64")]
use crate::kernels::cpu::simd::Amx;
use crate::kernels::cpu::simd::{
    Bf16Dot, Bf16Set, Int8Dot, Int8Set, LANES, Simd, Vector, prefetch, prefetch_near, simd,
    with_bf16, with_int8,
};

/// The widest panel.
pub(crate) const PANEL: usize = 64;
pub(super) const TILE_ROWS: usize = 6;
/// How many rows of the panel ahead are asked for. A deep panel is larger than the first-level
/// cache.
const AHEAD: usize = 8;

/// The one instruction in which the tiles of the kinds of word differ.
trait Multiply: Copy {
    type S: Simd;
    /// Whether it needs so many registers of its own that only four rows fit beside them.
    const FOUR_ROWS: bool = false;

    fn simd(self) -> Self::S;
    fn multiply_add(
        self,
        a: Vector<Self::S>,
        b: Vector<Self::S>,
        sums: Vector<Self::S>,
    ) -> Vector<Self::S>;
}

#[derive(Clone, Copy)]
struct Floats<S>(S);

impl<S: Simd> Multiply for Floats<S> {
    type S = S;

    #[inline(always)]
    fn simd(self) -> S {
        self.0
    }

    #[inline(always)]
    fn multiply_add(self, a: S::V, b: S::V, sums: S::V) -> S::V {
        self.0.fma(a, b, sums)
    }
}

#[derive(Clone, Copy)]
struct Pairs<D>(D);

impl<D: Bf16Dot> Multiply for Pairs<D> {
    type S = D::S;

    #[inline(always)]
    fn simd(self) -> D::S {
        self.0.simd()
    }

    #[inline(always)]
    fn multiply_add(self, a: Vector<D::S>, b: Vector<D::S>, sums: Vector<D::S>) -> Vector<D::S> {
        self.0.dot(sums, a, b)
    }
}

#[derive(Clone, Copy)]
struct Quads<D>(D);

impl<D: Int8Dot> Multiply for Quads<D> {
    type S = D::S;
    const FOUR_ROWS: bool = !D::S::WIDE;

    #[inline(always)]
    fn simd(self) -> D::S {
        self.0.simd()
    }

    #[inline(always)]
    fn multiply_add(self, a: Vector<D::S>, b: Vector<D::S>, sums: Vector<D::S>) -> Vector<D::S> {
        self.0.dot_bytes(sums, b, a)
    }
}

/// Words of four bytes, whose sums are i32. The left side's bytes are signed, and the panel's are from 0 to
/// [`Bytes::largest`].
#[derive(Clone, Copy)]
pub(crate) struct Bytes;

impl Bytes {
    /// 255, or 127 where the instruction takes no unsigned bytes or adds pairs of products in 16 bits.
    pub(crate) fn largest() -> u8 {
        fn of<D: Int8Dot>(_: D) -> u8 {
            if D::BIASES_TOKENS && !D::BOUNDS_WEIGHTS {
                255
            } else {
                127
            }
        }
        with_int8!(Int8Set::current(), d => of(d))
    }
}

/// Element `(r, k)` is `values[r * row_stride + k * depth_stride]`.
#[derive(Clone, Copy)]
pub(crate) struct Left<'a> {
    pub(super) values: &'a [f32],
    pub(super) row_stride: usize,
    pub(super) depth_stride: usize,
}

impl<'a> Left<'a> {
    pub(crate) fn rows(values: &'a [f32], stride: usize) -> Self {
        Self {
            values,
            row_stride: stride,
            depth_stride: 1,
        }
    }

    /// The transpose of [`Left::rows`].
    pub(crate) fn columns(values: &'a [f32], stride: usize) -> Self {
        Self {
            values,
            row_stride: 1,
            depth_stride: stride,
        }
    }
}

/// `result[rows, width] (+)= left[rows, depth] * panel[depth, width]`. The depth and the strides of
/// both sides count words. Panel rows are read to whole vectors.
#[derive(Clone, Copy)]
pub(crate) struct TileMatmul<'a, Kind = Word> {
    pub(crate) word: Kind,
    pub(crate) left: Left<'a>,
    pub(crate) panel: &'a [f32],
    pub(crate) panel_stride: usize,
    pub(crate) rows: usize,
    pub(crate) depth: usize,
    pub(crate) width: usize,
    pub(crate) accumulate: bool,
}

impl TileMatmul<'_> {
    /// Writes the result to the start of `out`, with `stride` between its rows.
    pub(crate) fn write(self, out: &mut [f32], stride: usize) {
        // SAFETY: `out` is borrowed for us alone.
        unsafe { self.write_shared(Shared::new(out), 0, stride) }
    }

    /// # Safety
    /// No other task may touch the `rows` by `width` values at `offset`.
    pub(crate) unsafe fn write_shared(self, out: Shared, offset: usize, stride: usize) {
        let out = self.check(out, offset, stride);
        match self.word {
            // SAFETY: `check` covers every read and write.
            Word::F32 => simd!(s => unsafe { self.all_tiles(Floats(s), out, stride) }),
            #[cfg(target_arch = "x86_64")]
            Word::Bf16Pair if let Some(amx) = Amx::current() => {
                // SAFETY: the same.
                unsafe { self.on_amx(amx, out, stride) }
            }
            Word::Bf16Pair => {
                // SAFETY: the same.
                with_bf16!(Bf16Set::current(), d => unsafe { self.all_tiles(Pairs(d), out, stride) })
            }
        }
    }
}

impl TileMatmul<'_, Bytes> {
    /// Writes the bits of the sums to the start of `out`, with `stride` between its rows.
    pub(crate) fn write(self, out: &mut [f32], stride: usize) {
        assert!(!self.accumulate, "only floats are accumulated");
        let out = self.check(Shared::new(out), 0, stride);
        // SAFETY: `out` is borrowed for us alone, and `check` covers every read and write.
        with_int8!(Int8Set::current(), d => unsafe { self.all_tiles(Quads(d), out, stride) });
    }
}

impl<Kind> TileMatmul<'_, Kind> {
    /// Panics unless both sides and the result lie inside their slices. Returns where the result starts.
    fn check(&self, out: Shared, offset: usize, stride: usize) -> *mut f32 {
        let Self {
            left,
            rows,
            depth,
            width,
            ..
        } = *self;
        assert!(rows > 0 && depth > 0 && (1..=PANEL).contains(&width));
        assert!((rows - 1) * left.row_stride + (depth - 1) * left.depth_stride < left.values.len());
        assert!(
            (depth - 1) * self.panel_stride + width.next_multiple_of(LANES) <= self.panel.len()
        );
        out.span(offset, (rows - 1) * stride + width)
    }

    #[inline(always)]
    unsafe fn all_tiles<M: Multiply>(&self, m: M, out: *mut f32, stride: usize) {
        let mut row = 0;
        while row < self.rows {
            // SAFETY: each arm takes no more rows than remain.
            row += unsafe {
                match self.rows - row {
                    TILE_ROWS.. if !M::FOUR_ROWS => {
                        self.full_width::<M, TILE_ROWS>(m, row, out, stride)
                    }
                    4.. => self.full_width::<M, 4>(m, row, out, stride),
                    2 | 3 => self.full_width::<M, 2>(m, row, out, stride),
                    _ => self.full_width::<M, 1>(m, row, out, stride),
                }
            };
        }
    }

    /// Computes `R` rows at the full width, and returns `R`.
    #[inline(always)]
    unsafe fn full_width<M: Multiply, const R: usize>(
        &self,
        m: M,
        row: usize,
        out: *mut f32,
        stride: usize,
    ) -> usize {
        let mut col = 0;
        while col < self.width {
            // SAFETY: each arm takes no more vectors than remain.
            col += unsafe {
                let out = out.add(row * stride + col);
                match (self.width - col).div_ceil(LANES) {
                    4 if M::S::WIDE => self.tile::<M, R, 4>(m, row, col, out, stride),
                    2 | 3 if M::S::WIDE => self.tile::<M, R, 2>(m, row, col, out, stride),
                    _ => self.tile::<M, R, 1>(m, row, col, out, stride),
                }
            };
        }
        R
    }

    /// Computes `R` rows by `W` vectors, and returns the columns covered.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn tile<M: Multiply, const R: usize, const W: usize>(
        &self,
        m: M,
        row: usize,
        col: usize,
        out: *mut f32,
        stride: usize,
    ) -> usize {
        let s = m.simd();
        let Left {
            values,
            row_stride,
            depth_stride,
        } = self.left;
        let mut left = values.as_ptr().wrapping_add(row * row_stride);
        let mut panel = self.panel.as_ptr().wrapping_add(col);
        let mut sums = [[s.splat(0.0); W]; R];
        for r in 0..R {
            for w in 0..W {
                prefetch(out.wrapping_add(r * stride + w * LANES));
            }
        }
        // SAFETY: `check` covered the whole matmul, and the callers keep this tile inside
        // it.
        unsafe {
            macro_rules! step {
                () => {
                    let mut right = [s.splat(0.0); W];
                    for w in 0..W {
                        prefetch_near(panel.wrapping_add(AHEAD * PANEL + w * LANES));
                        right[w] = s.load(&*panel.add(w * LANES).cast());
                    }
                    for r in 0..R {
                        let factor = s.splat(*left.add(r * row_stride));
                        for w in 0..W {
                            sums[r][w] = m.multiply_add(factor, right[w], sums[r][w]);
                        }
                    }
                    left = left.wrapping_add(depth_stride);
                    panel = panel.wrapping_add(self.panel_stride);
                };
            }
            // With AVX2 a step is so short that the loop's own instructions would hold the
            // multipliers up.
            for _ in 0..self.depth / 4 {
                step!();
                step!();
                step!();
                step!();
            }
            for _ in 0..self.depth % 4 {
                step!();
            }
            if col + W * LANES <= self.width {
                for r in 0..R {
                    for w in 0..W {
                        // The output may be uninitialized, so no reference to it is made to write it.
                        let to = out.add(r * stride + w * LANES).cast::<[f32; LANES]>();
                        let mut sum = sums[r][w];
                        if self.accumulate {
                            sum = s.add(s.load(&*to), sum);
                        }
                        to.write(s.lanes(sum));
                    }
                }
            } else {
                let mut spilled = [[[0.0; LANES]; W]; R];
                for r in 0..R {
                    for w in 0..W {
                        s.store(&mut spilled[r][w], sums[r][w]);
                    }
                }
                for r in 0..R {
                    let sums = &spilled[r].as_flattened()[..self.width - col];
                    finish_edge(out.add(r * stride), sums, self.accumulate);
                }
            }
        }
        W * LANES
    }
}

/// # Safety
/// `to` must have room for `sums`, and hold values already if they are to `accumulate`.
#[inline(never)]
unsafe fn finish_edge(to: *mut f32, sums: &[f32], accumulate: bool) {
    for (index, &sum) in sums.iter().enumerate() {
        // SAFETY: promised by the caller.
        unsafe {
            let to = to.add(index);
            to.write(if accumulate { to.read() + sum } else { sum });
        }
    }
}
