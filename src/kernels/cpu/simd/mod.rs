//! Sixteen f32 lanes on every processor, with the instruction set chosen at run time.
//!
//! A kernel is written once against [`Simd`] and run through [`simd!`]. The width is the same
//! everywhere (AVX2 uses two registers, NEON four), so no data layout depends on the processor.
//! `pulp` has the same shape but no widening loads from bf16, f16 or i8, which are most of what a
//! projection does.

#[cfg(target_arch = "x86_64")]
mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod dots;
#[cfg(target_arch = "aarch64")]
mod i8mm;
mod int8_tile;
mod level;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
mod prefetch;
#[cfg(test)]
mod tests;
mod vector;

#[cfg(target_arch = "x86_64")]
pub(crate) use amx::{Amx, Strided};
pub(crate) use dots::{Bf16Set, Int8Set, with_bf16, with_int8};
pub(crate) use int8_tile::{Int8Tile, Sums, TILE_LINES, Tile, with_int8_tile};
pub(crate) use level::Level;
pub(crate) use prefetch::{prefetch, prefetch_near};
pub(crate) use vector::{Bf16Dot, Int8Dot, LANES, Simd, Vector, narrow_run};

/// Runs `body` with `s` bound to the current instruction set. Whatever it calls with `s` must be
/// `#[inline(always)]`.
macro_rules! simd {
    ($s:ident => $body:expr) => {
        match $crate::kernels::cpu::simd::Level::current() {
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::cpu::simd::Level::Amx($s, _)
            | $crate::kernels::cpu::simd::Level::Avx512($s) => $s.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::cpu::simd::Level::AvxVnni($s)
            | $crate::kernels::cpu::simd::Level::Avx2($s) => $s.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::kernels::cpu::simd::Level::I8mm($s, _)
            | $crate::kernels::cpu::simd::Level::Neon($s) => $s.enable(
                #[inline(always)]
                || $body,
            ),
            $crate::kernels::cpu::simd::Level::Portable($s) => $body,
        }
    };
}

/// Runs `body` with `at` bound to each range of sixteen below `len`, and then to the remainder.
/// The body is compiled twice, so the main loop has no test for a short range.
macro_rules! each_vector {
    ($at:ident in $len:expr => $body:expr) => {{
        let len: usize = $len;
        let lanes = $crate::kernels::cpu::simd::LANES;
        for index in 0..len / lanes {
            let $at = || index * lanes..index * lanes + lanes;
            $body;
        }
        if len % lanes != 0 {
            let $at = || len - len % lanes..len;
            $body;
        }
    }};
}

pub(crate) use {each_vector, simd};
