//! One 512-bit register per vector.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::vector::{LANES, Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vl"))
            .then_some(Self(()))
    }

    /// Runs `body`, compiled for this instruction set.
    #[inline(always)]
    pub(crate) fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512vl")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `detect` found these features.
        unsafe { enabled(body) }
    }
}

type V = __m512;

impl Simd for Avx512 {
    type V = V;
    const WIDE: bool = true;

    intrinsics! {
        fn splat(value: f32) -> V { _mm512_set1_ps(value) }
        fn load(from: &[f32; LANES]) -> V { _mm512_loadu_ps(from.as_ptr()) }
        fn load_bf16(from: &[bf16; LANES]) -> V {
            let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide))
        }
        fn load_f16(from: &[f16; LANES]) -> V { _mm512_cvtph_ps(_mm256_loadu_si256(from.as_ptr().cast())) }
        fn load_i8(from: &[i8; LANES]) -> V {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.as_ptr().cast())))
        }
        fn store(to: &mut [f32; LANES], value: V) -> () { _mm512_storeu_ps(to.as_mut_ptr(), value) }
        fn add(a: V, b: V) -> V { _mm512_add_ps(a, b) }
        fn sub(a: V, b: V) -> V { _mm512_sub_ps(a, b) }
        fn mul(a: V, b: V) -> V { _mm512_mul_ps(a, b) }
        fn div(a: V, b: V) -> V { _mm512_div_ps(a, b) }
        fn max(a: V, b: V) -> V { _mm512_max_ps(a, b) }
        fn min(a: V, b: V) -> V { _mm512_min_ps(a, b) }
        fn sqrt(a: V) -> V { _mm512_sqrt_ps(a) }
        fn fma(a: V, b: V, c: V) -> V { _mm512_fmadd_ps(a, b, c) }
        fn if_less(a: V, b: V, then: V, otherwise: V) -> V {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then)
        }
        fn into_exponent(a: V) -> V { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a))) }
        fn swap_pairs(a: V) -> V { _mm512_permute_ps::<0b10_11_00_01>(a) }
        fn sum(a: V) -> f32 { _mm512_reduce_add_ps(a) }
        fn transpose(rows: &mut [V; LANES]) -> () {
            // Interleaving row i with row i + 8 rotates the 8 bits of (row, lane) by one. Four
            // rounds swap the halves.
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            for _ in 0..4 {
                let before = *rows;
                for i in 0..8 {
                    rows[2 * i] = _mm512_permutex2var_ps(before[i], low, before[i + 8]);
                    rows[2 * i + 1] = _mm512_permutex2var_ps(before[i], high, before[i + 8]);
                }
            }
        }
    }
}
