//! One 512-bit register per vector.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::LazyLock;

use half::{bf16, f16};

use super::vector::{Bf16Dot, Int8Dot, LANES, Simd, enable, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

impl Avx512 {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512bw");
        found.then_some(Self(()))
    }

    pub(super) fn is_amd(self) -> bool {
        // In a virtual machine, asking takes microseconds.
        static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
            let vendor = __cpuid(0);
            let name = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes);
            name.as_flattened() == b"AuthenticAMD"
        });
        *IS_AMD
    }

    enable!("avx512f,avx512vl,avx512bw");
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
        fn swap_lanes(a: V, distance: usize) -> V {
            match distance {
                1 => _mm512_permute_ps::<0b10_11_00_01>(a),
                2 => _mm512_permute_ps::<0b01_00_11_10>(a),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(a, a),
                _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(a, a),
            }
        }
        fn abs(a: V) -> V { _mm512_abs_ps(a) }
        fn max_integers(a: V, b: V) -> V {
            _mm512_castsi512_ps(_mm512_max_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b)))
        }
        fn join_bytes(parts: [V; 4]) -> V {
            let [a, b, c, d] = transmute::<[V; 4], [__m512i; 4]>(parts);
            let low = _mm512_mask_blend_epi8(0x2222_2222_2222_2222, a, _mm512_slli_epi32::<8>(b));
            let high = _mm512_mask_blend_epi8(0x2222_2222_2222_2222, c, _mm512_slli_epi32::<8>(d));
            _mm512_castsi512_ps(_mm512_mask_blend_epi16(0xAAAA_AAAA, low, _mm512_slli_epi32::<16>(high)))
        }
        fn to_float(a: V) -> V { _mm512_cvtepi32_ps(_mm512_castps_si512(a)) }
        fn signed_byte(a: V, byte: usize) -> V {
            let at_top = _mm512_sll_epi32(_mm512_castps_si512(a), _mm_cvtsi32_si128(24 - 8 * byte as i32));
            _mm512_cvtepi32_ps(_mm512_srai_epi32::<24>(at_top))
        }
        fn flip_bias(a: V) -> V {
            _mm512_castsi512_ps(_mm512_xor_si512(_mm512_castps_si512(a), _mm512_set1_epi8(i8::MIN)))
        }
        fn look_up(a: V, high_half: bool, table: &[u8; 16]) -> V {
            let bytes = _mm512_castps_si512(a);
            let halves = if high_half { _mm512_srli_epi16::<4>(bytes) } else { bytes };
            let table = _mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_shuffle_epi8(table, _mm512_and_si512(halves, _mm512_set1_epi8(15))))
        }
        fn shift_and_mask(a: V, shift: i32, mask: u8) -> V {
            let count = _mm_cvtsi32_si128(shift.abs());
            let words = _mm512_castps_si512(a);
            let shifted = if shift < 0 { _mm512_srl_epi32(words, count) } else { _mm512_sll_epi32(words, count) };
            _mm512_castsi512_ps(_mm512_and_si512(shifted, _mm512_set1_epi8(mask.cast_signed())))
        }
        fn add_integers(a: V, b: V) -> V {
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b)))
        }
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

/// As with AVX2, a weight's sign moves to the activation, so that two products fit 16 bits.
impl Int8Dot for Avx512 {
    type S = Self;
    /// The weights' magnitudes, and which of them are negative.
    type Weights = (__m512i, __mmask64);
    const KEEPS_BIAS: bool = false;
    const BOUNDS_WEIGHTS: bool = true;

    intrinsics! {
        fn prepare(stored: V) -> (__m512i, __mmask64) {
            let signed = _mm512_xor_si512(_mm512_castps_si512(stored), _mm512_set1_epi8(i8::MIN));
            (_mm512_abs_epi8(signed), _mm512_movepi8_mask(signed))
        }
        fn dot(sums: V, weights: (__m512i, __mmask64), x: V) -> V {
            let (magnitudes, negative) = weights;
            let x = _mm512_castps_si512(x);
            let signed_x = _mm512_mask_sub_epi8(x, negative, _mm512_setzero_si512(), x);
            let twos = _mm512_maddubs_epi16(magnitudes, signed_x);
            let fours = _mm512_madd_epi16(twos, _mm512_set1_epi16(1));
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sums), fours))
        }
        fn dot_narrow(partial: V, weights: V, x: V) -> V {
            let twos = _mm512_maddubs_epi16(_mm512_castps_si512(weights), _mm512_castps_si512(x));
            _mm512_castsi512_ps(_mm512_add_epi16(_mm512_castps_si512(partial), twos))
        }
        fn finish_narrow(partial: V) -> V {
            _mm512_castsi512_ps(_mm512_madd_epi16(_mm512_castps_si512(partial), _mm512_set1_epi16(1)))
        }
        fn dot_bytes(sums: V, x: V, weights: V) -> V {
            let twos = _mm512_maddubs_epi16(_mm512_castps_si512(x), _mm512_castps_si512(weights));
            let fours = _mm512_madd_epi16(twos, _mm512_set1_epi16(1));
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(sums), fours))
        }
    }

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512Vnni(Avx512);

impl Avx512Vnni {
    pub(super) fn detect() -> Option<Self> {
        let base = Avx512::detect()?;
        is_x86_feature_detected!("avx512vnni").then_some(Self(base))
    }

    enable!("avx512f,avx512vl,avx512bw,avx512vnni");
}

impl Int8Dot for Avx512Vnni {
    type S = Avx512;
    type Weights = __m512i;
    const KEEPS_BIAS: bool = true;

    intrinsics! {
        fn prepare(stored: V) -> __m512i { _mm512_castps_si512(stored) }
        fn dot(sums: V, weights: __m512i, x: V) -> V {
            _mm512_castsi512_ps(_mm512_dpbusd_epi32(_mm512_castps_si512(sums), weights, _mm512_castps_si512(x)))
        }
    }

    #[inline(always)]
    fn dot_narrow(self, partial: V, weights: V, x: V) -> V {
        self.dot(partial, self.prepare(weights), x)
    }

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512Bf16(Avx512);

impl Avx512Bf16 {
    pub(super) fn detect() -> Option<Self> {
        let base = Avx512::detect()?;
        is_x86_feature_detected!("avx512bf16").then_some(Self(base))
    }

    /// AMD's processors multiply bf16 at twice the rate of f32. Intel's have the same instruction,
    /// at the rate of f32 or half of it.
    pub(super) fn beats_f32(self) -> bool {
        self.0.is_amd()
    }

    enable!("avx512f,avx512vl,avx512bw,avx512bf16");
}

/// Where each bf16 of [`Bf16Dot::pair_lanes`] lies in [`Bf16Dot::narrow`].
const INTERLEAVE: [u16; 2 * LANES] = [
    0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28,
    13, 29, 14, 30, 15, 31,
];

impl Bf16Dot for Avx512Bf16 {
    type S = Avx512;

    intrinsics! {
        fn dot(sums: V, a: V, b: V) -> V {
            _mm512_dpbf16_ps(sums, transmute::<V, __m512bh>(a), transmute::<V, __m512bh>(b))
        }
        fn pair_lanes(first: V, second: V) -> V {
            let narrow = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(second, first));
            _mm512_castsi512_ps(_mm512_permutexvar_epi16(_mm512_loadu_si512(INTERLEAVE.as_ptr().cast()), narrow))
        }
        fn narrow(first: V, second: V) -> V { transmute::<__m512bh, V>(_mm512_cvtne2ps_pbh(second, first)) }
    }

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }
}
