//! The fast Hadamard transform of blocks of 64 values, which lie along a row or down a column.

use super::quantize::Side;
use crate::kernels::cpu::matrix::Widen;
use crate::kernels::cpu::simd::{LANES, Simd, simd};
use crate::kernels::cpu::strips::AHEAD_BYTES;

/// The depths that are rotated together, which are also those of a tile.
pub(super) const BLOCK: usize = 4 * LANES;

/// The Hadamard transform across `N` vectors, lane by lane.
#[inline(always)]
fn butterflies<S: Simd, const N: usize>(s: S, values: &mut [S::V; N]) {
    for stage in 0..N.ilog2() {
        let distance = 1 << stage;
        for low in 0..N {
            if low & distance == 0 {
                let (a, b) = (values[low], values[low | distance]);
                values[low] = s.add(a, b);
                values[low | distance] = s.sub(a, b);
            }
        }
    }
}

/// For each distance between lanes, -1 in the upper lane of each pair and 1 in the lower.
const SIGNS: [[f32; LANES]; 4] = {
    let mut signs = [[1.0; LANES]; 4];
    let mut index = 0;
    while index < 4 * LANES {
        let (stage, lane) = (index / LANES, index % LANES);
        if lane >> stage & 1 == 1 {
            signs[stage][lane] = -1.0;
        }
        index += 1;
    }
    signs
};

/// The Hadamard transform of a block that lies along the lanes.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn rotate_along<S: Simd, const N: usize>(s: S, values: &mut [S::V; N]) {
    for stage in 0..4 {
        let signs = s.load(&SIGNS[stage]);
        for part in 0..N {
            values[part] = s.fma(values[part], signs, s.swap_lanes(values[part], 1 << stage));
        }
    }
    butterflies(s, values);
}

/// Multiplies rows of `dim` values, a multiple of 16, by an orthonormal Hadamard matrix, which is its own
/// inverse. Its blocks are the largest of 64, 32 and 16 that divides `dim`.
pub(crate) fn rotate_rows(values: &mut [f32], dim: usize) {
    match dim % BLOCK {
        0 => rotate_blocks::<4>(values),
        32 => rotate_blocks::<2>(values),
        _ => rotate_blocks::<1>(values),
    }
}

#[allow(clippy::needless_range_loop)]
fn rotate_blocks<const N: usize>(values: &mut [f32]) {
    let scale = ((N * LANES) as f32).sqrt().recip();
    simd!(s => for block in values.as_chunks_mut::<LANES>().0.as_chunks_mut::<N>().0 {
        let mut parts = [s.splat(scale); N];
        for part in 0..N {
            parts[part] = s.mul(s.load(&block[part]), parts[part]);
        }
        rotate_along(s, &mut parts);
        for part in 0..N {
            s.store(&mut block[part], parts[part]);
        }
    });
}

/// Multiplies a block by the Hadamard matrix. Doing so twice multiplies it by 64.
pub(super) fn rotate_block(block: &mut [f32; BLOCK]) {
    let parts = block.as_chunks_mut::<LANES>().0;
    simd!(s => {
        let mut values = [s.load(&parts[0]), s.load(&parts[1]), s.load(&parts[2]), s.load(&parts[3])];
        rotate_along(s, &mut values);
        for (part, values) in parts.iter_mut().zip(values) {
            s.store(part, values);
        }
    });
}

/// Rotates `len` values from `start` into `stage`, and returns their [`Side::magnitude`].
///
/// # Safety
/// Those values must exist.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub(super) unsafe fn rotate_row<S: Simd, M: Widen>(
    s: S,
    source: M,
    start: usize,
    len: usize,
    side: Side,
    stage: &mut [[[f32; LANES]; 4]],
) -> f32 {
    let mut largest = s.splat(0.0);
    for (block, to) in stage.iter_mut().enumerate() {
        let first = block * BLOCK;
        let mut values = [s.splat(0.0); 4];
        if first + BLOCK <= len {
            for line in 0..M::SIZE {
                source.prefetch(start + first + (AHEAD_BYTES + 64 * line) / M::SIZE);
            }
            for part in 0..4 {
                // SAFETY: promised by the caller.
                values[part] = unsafe { source.load(s, start + first + part * LANES) };
            }
        } else {
            for part in 0..4 {
                let at = first + part * LANES;
                // SAFETY: promised by the caller.
                values[part] = unsafe { source.load_some(s, start + at, len.saturating_sub(at)) };
            }
        }
        rotate_along(s, &mut values);
        for part in 0..4 {
            s.store(&mut to[part], values[part]);
        }
        largest = s.max_integers(largest, side.magnitude(s, values[0], values[1]));
        largest = s.max_integers(largest, side.magnitude(s, values[2], values[3]));
    }
    for stage in 0..4 {
        largest = s.max_integers(largest, s.swap_lanes(largest, 1 << stage));
    }
    s.lanes(largest)[0]
}

/// Rotates one strip of a block in place, with the same sums as [`rotate_row`]. Returns the larger of
/// `largest` and each lane's [`Side::magnitude`].
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub(super) fn rotate_down<S: Simd, const N: usize>(
    s: S,
    block: &mut [[[f32; LANES]; N]; BLOCK],
    strip: usize,
    side: Side,
    mut largest: S::V,
) -> S::V {
    for first in (0..BLOCK).step_by(8) {
        rotate_eight(s, block, strip, first, 1);
    }
    for first in 0..8 {
        let values = rotate_eight(s, block, strip, first, 8);
        for low in [0, 1, 4, 5] {
            largest = s.max_integers(largest, side.magnitude(s, values[low], values[low + 2]));
        }
    }
    largest
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn rotate_eight<S: Simd, const N: usize>(
    s: S,
    block: &mut [[[f32; LANES]; N]; BLOCK],
    strip: usize,
    first: usize,
    step: usize,
) -> [S::V; 8] {
    let mut values = [s.splat(0.0); 8];
    for i in 0..8 {
        values[i] = s.load(&block[first + i * step][strip]);
    }
    butterflies(s, &mut values);
    for i in 0..8 {
        s.store(&mut block[first + i * step][strip], values[i]);
    }
    values
}
