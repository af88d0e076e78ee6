//! The one microkernel behind projection and attention: a strided matrix times a panel of up to 64
//! columns.
//!
//! Six rows by four vectors of the result stay in registers while the depth is walked. The left
//! side is only ever broadcast, so it is read where it lies, in either orientation.

use super::pool::Shared;
use super::simd::{LANES, Simd, prefetch, prefetch_near, simd};

/// The widest panel.
pub(super) const PANEL: usize = 64;
pub(super) const TILE_ROWS: usize = 6;
/// How many rows of the panel ahead are asked for. A deep panel is larger than the first-level
/// cache.
const AHEAD: usize = 8;

/// Element `(r, k)` is `values[r * row_stride + k * depth_stride]`.
#[derive(Clone, Copy)]
pub(super) struct Left<'a> {
    values: &'a [f32],
    row_stride: usize,
    depth_stride: usize,
}

impl<'a> Left<'a> {
    pub(super) fn rows(values: &'a [f32], stride: usize) -> Self {
        Self {
            values,
            row_stride: stride,
            depth_stride: 1,
        }
    }

    /// The transpose of [`Left::rows`].
    pub(super) fn columns(values: &'a [f32], stride: usize) -> Self {
        Self {
            values,
            row_stride: 1,
            depth_stride: stride,
        }
    }
}

/// `result[rows, width] (+)= left[rows, depth] * panel[depth, width]`. Panel rows are read to whole
/// vectors.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub(super) left: Left<'a>,
    pub(super) panel: &'a [f32],
    pub(super) panel_stride: usize,
    pub(super) rows: usize,
    pub(super) depth: usize,
    pub(super) width: usize,
    pub(super) accumulate: bool,
}

impl Product<'_> {
    /// Writes the result to the start of `out`, with `stride` between its rows.
    pub(super) fn write(self, out: &mut [f32], stride: usize) {
        // SAFETY: `out` is borrowed for us alone.
        unsafe { self.write_shared(Shared::new(out), 0, stride) }
    }

    /// # Safety
    /// No other task may touch the `rows` by `width` values at `offset`.
    pub(super) unsafe fn write_shared(self, out: Shared, offset: usize, stride: usize) {
        let Self {
            left,
            rows,
            depth,
            width,
            ..
        } = self;
        assert!(rows > 0 && depth > 0 && (1..=PANEL).contains(&width));
        assert!((rows - 1) * left.row_stride + (depth - 1) * left.depth_stride < left.values.len());
        assert!(
            (depth - 1) * self.panel_stride + width.next_multiple_of(LANES) <= self.panel.len()
        );
        let out = out.span(offset, (rows - 1) * stride + width);
        // SAFETY: the checks above cover every read and write.
        simd!(s => unsafe { self.all_tiles(s, out, stride) });
    }

    #[inline(always)]
    unsafe fn all_tiles<S: Simd>(&self, s: S, out: *mut f32, stride: usize) {
        let mut row = 0;
        while row < self.rows {
            // SAFETY: each arm takes no more rows than remain.
            row += unsafe {
                match self.rows - row {
                    TILE_ROWS.. => self.strip::<S, TILE_ROWS>(s, row, out, stride),
                    4 | 5 => self.strip::<S, 4>(s, row, out, stride),
                    2 | 3 => self.strip::<S, 2>(s, row, out, stride),
                    _ => self.strip::<S, 1>(s, row, out, stride),
                }
            };
        }
    }

    /// Computes `R` rows at the full width, and returns `R`.
    #[inline(always)]
    unsafe fn strip<S: Simd, const R: usize>(
        &self,
        s: S,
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
                    4 if S::WIDE => self.tile::<S, R, 4>(s, row, col, out, stride),
                    2 | 3 if S::WIDE => self.tile::<S, R, 2>(s, row, col, out, stride),
                    _ => self.tile::<S, R, 1>(s, row, col, out, stride),
                }
            };
        }
        R
    }

    /// Computes `R` rows by `W` vectors, and returns the columns covered.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn tile<S: Simd, const R: usize, const W: usize>(
        &self,
        s: S,
        row: usize,
        col: usize,
        out: *mut f32,
        stride: usize,
    ) -> usize {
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
        // SAFETY: `write_shared` checked the whole product, and the callers keep this tile inside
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
                            sums[r][w] = s.fma(factor, right[w], sums[r][w]);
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
                        let to = &mut *out.add(r * stride + w * LANES).cast::<[f32; LANES]>();
                        s.store(
                            to,
                            if self.accumulate {
                                s.add(s.load(to), sums[r][w])
                            } else {
                                sums[r][w]
                            },
                        );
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
                    let to = std::slice::from_raw_parts_mut(out.add(r * stride), self.width - col);
                    finish_edge(to, spilled[r].as_flattened(), self.accumulate);
                }
            }
        }
        W * LANES
    }
}

#[inline(never)]
fn finish_edge(to: &mut [f32], sums: &[f32], accumulate: bool) {
    for (to, sum) in to.iter_mut().zip(sums) {
        *to = if accumulate { *to + sum } else { *sum };
    }
}
