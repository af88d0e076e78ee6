//! [`TileMatmul`] in bf16 on AMX, 32 by 32 results at a time.
//!
//! AMX reads and writes whole tiles of 16 by 16 words. A tile at an edge goes through a padded copy, so
//! that every result is summed in the same order.

use std::ops::Range;

use super::tile::{Left, TileMatmul};
use crate::kernels::cpu::simd::{Amx, Int8Tile, LANES, Simd, Strided, Sums, TILE_LINES, Tile};

#[repr(align(64))]
struct Spare([Tile; 4]);

impl TileMatmul<'_> {
    /// # Safety
    /// As for `all_tiles`.
    pub(super) unsafe fn on_amx(&self, amx: Amx, out: *mut f32, stride: usize) {
        amx.enable(
            #[inline(always)]
            || {
                let mut spare = Spare([[[0.0; LANES]; LANES]; 4]);
                let mut sums = Sums::ZERO;
                for row in (0..self.rows).step_by(TILE_LINES) {
                    for col in (0..self.width).step_by(TILE_LINES) {
                        let out = Strided {
                            start: out.wrapping_add(row * stride + col),
                            stride,
                        };
                        // SAFETY: promised by the caller.
                        unsafe { self.block(amx, [row, col], out, &mut spare, &mut sums) }
                    }
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn block(
        &self,
        amx: Amx,
        [row, col]: [usize; 2],
        out: Strided,
        spare: &mut Spare,
        sums: &mut Sums,
    ) {
        let rows = TILE_LINES.min(self.rows - row);
        let cols = TILE_LINES.min(self.width - col);
        let is_whole = rows == TILE_LINES && cols == TILE_LINES;
        let padded = Strided {
            start: sums.0.as_mut_ptr().cast(),
            stride: TILE_LINES,
        };
        let results = if is_whole { out } else { padded };
        let panel = Left::rows(self.panel, self.panel_stride);
        let padded_width = self.width.next_multiple_of(LANES);
        // SAFETY: `results` has 32 by 32 values, and so has `padded`. `out` has `rows` by `cols`, which
        // hold values if they are to accumulate. Each of the four tiles is whole.
        unsafe {
            if self.accumulate && !is_whole {
                copy(out, padded, rows, cols);
            }
            amx.start_sums(self.accumulate.then_some(results));
            for first in (0..self.depth).step_by(LANES) {
                let depths = first..self.depth;
                let [top, bottom, left, right] = &mut spare.0;
                let s = amx.vectors();
                amx.multiply_bf16(
                    [
                        tile_at(s, self.left, row..self.rows, depths.clone(), top),
                        tile_at(s, self.left, row + LANES..self.rows, depths.clone(), bottom),
                    ],
                    [
                        tile_at(s, panel, depths.clone(), col..padded_width, left),
                        tile_at(s, panel, depths, col + LANES..padded_width, right),
                    ],
                );
            }
            amx.store_sums(results);
            if !is_whole {
                copy(padded, out, rows, cols);
            }
        }
    }
}

/// The first 16 of `rows` and of `cols`: where they lie if they are a whole tile of rows, and otherwise
/// in `spare`. A tile with none of its values gives results that nobody reads, so any values serve.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn tile_at<S: Simd>(
    s: S,
    source: Left,
    rows: Range<usize>,
    cols: Range<usize>,
    spare: &mut Tile,
) -> Strided {
    let (height, width) = (rows.len().min(LANES), cols.len().min(LANES));
    if height > 0 && width > 0 {
        let values =
            &source.values[rows.start * source.row_stride + cols.start * source.depth_stride..];
        let is_by_rows = source.depth_stride == 1;
        if is_by_rows && height == LANES && width == LANES {
            return Strided {
                start: values.as_ptr().cast_mut(),
                stride: source.row_stride,
            };
        }
        let (count, len, stride) = if is_by_rows {
            (height, width, source.row_stride)
        } else {
            (width, height, source.depth_stride)
        };
        let mut lines = [s.splat(0.0); LANES];
        for i in 0..LANES {
            if i < count {
                lines[i] = s.load_some(&values[i * stride..][..len], 0.0);
            }
        }
        if !is_by_rows {
            s.transpose(&mut lines);
        }
        for i in 0..LANES {
            s.store(&mut spare[i], lines[i]);
        }
    }
    Strided {
        start: spare.as_mut_ptr().cast(),
        stride: LANES,
    }
}

/// # Safety
/// Both must have `rows` by `cols` values, and not overlap.
unsafe fn copy(from: Strided, to: Strided, rows: usize, cols: usize) {
    for row in 0..rows {
        // SAFETY: promised by the caller.
        unsafe {
            let from = from.start.add(row * from.stride);
            from.copy_to_nonoverlapping(to.start.add(row * to.stride), cols);
        }
    }
}
