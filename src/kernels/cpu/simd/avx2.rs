//! Two 256-bit registers per vector.

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::vector::{Int8Dot, LANES, Simd, enable, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        found.then_some(Self(()))
    }

    enable!("avx2,fma,f16c");
}

type V = [__m256; 2];

/// Evaluates an expression for the low half and for the high half.
macro_rules! halves {
    ($h:ident => $body:expr) => {
        [
            {
                let $h = 0;
                $body
            },
            {
                let $h = 1;
                $body
            },
        ]
    };
}

impl Simd for Avx2 {
    type V = V;
    const WIDE: bool = false;

    intrinsics! {
        fn splat(value: f32) -> V { [_mm256_set1_ps(value); 2] }
        fn load(from: &[f32; LANES]) -> V { halves!(h => _mm256_loadu_ps(from.as_ptr().add(8 * h))) }
        fn load_bf16(from: &[bf16; LANES]) -> V {
            halves!(h => {
                let wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(from.as_ptr().add(8 * h).cast()));
                _mm256_castsi256_ps(_mm256_slli_epi32::<16>(wide))
            })
        }
        fn load_f16(from: &[f16; LANES]) -> V {
            halves!(h => _mm256_cvtph_ps(_mm_loadu_si128(from.as_ptr().add(8 * h).cast())))
        }
        fn load_i8(from: &[i8; LANES]) -> V {
            halves!(h => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.as_ptr().add(8 * h).cast()))))
        }
        fn store(to: &mut [f32; LANES], value: V) -> () {
            _mm256_storeu_ps(to.as_mut_ptr(), value[0]);
            _mm256_storeu_ps(to.as_mut_ptr().add(8), value[1]);
        }
        fn add(a: V, b: V) -> V { halves!(h => _mm256_add_ps(a[h], b[h])) }
        fn sub(a: V, b: V) -> V { halves!(h => _mm256_sub_ps(a[h], b[h])) }
        fn mul(a: V, b: V) -> V { halves!(h => _mm256_mul_ps(a[h], b[h])) }
        fn div(a: V, b: V) -> V { halves!(h => _mm256_div_ps(a[h], b[h])) }
        fn max(a: V, b: V) -> V { halves!(h => _mm256_max_ps(a[h], b[h])) }
        fn min(a: V, b: V) -> V { halves!(h => _mm256_min_ps(a[h], b[h])) }
        fn sqrt(a: V) -> V { halves!(h => _mm256_sqrt_ps(a[h])) }
        fn fma(a: V, b: V, c: V) -> V { halves!(h => _mm256_fmadd_ps(a[h], b[h], c[h])) }
        fn if_less(a: V, b: V, then: V, otherwise: V) -> V {
            halves!(h => _mm256_blendv_ps(otherwise[h], then[h], _mm256_cmp_ps::<_CMP_LT_OQ>(a[h], b[h])))
        }
        fn into_exponent(a: V) -> V {
            halves!(h => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a[h]))))
        }
        fn swap_lanes(a: V, distance: usize) -> V {
            match distance {
                1 => halves!(h => _mm256_permute_ps::<0b10_11_00_01>(a[h])),
                2 => halves!(h => _mm256_permute_ps::<0b01_00_11_10>(a[h])),
                4 => halves!(h => _mm256_permute2f128_ps::<1>(a[h], a[h])),
                _ => [a[1], a[0]],
            }
        }
        fn abs(a: V) -> V { halves!(h => _mm256_andnot_ps(_mm256_set1_ps(-0.0), a[h])) }
        fn max_integers(a: V, b: V) -> V {
            halves!(h => _mm256_castsi256_ps(_mm256_max_epi32(_mm256_castps_si256(a[h]), _mm256_castps_si256(b[h]))))
        }
        fn join_bytes(parts: [V; 4]) -> V {
            let [a, b, c, d] = std::mem::transmute::<[V; 4], [[__m256i; 2]; 4]>(parts);
            let lowest = _mm256_set1_epi32(0xFF);
            halves!(h => {
                let low = _mm256_or_si256(_mm256_and_si256(a[h], lowest), _mm256_slli_epi32::<8>(b[h]));
                let high = _mm256_or_si256(_mm256_and_si256(c[h], lowest), _mm256_slli_epi32::<8>(d[h]));
                _mm256_castsi256_ps(_mm256_blend_epi16::<0xAA>(low, _mm256_slli_epi32::<16>(high)))
            })
        }
        fn to_float(a: V) -> V { halves!(h => _mm256_cvtepi32_ps(_mm256_castps_si256(a[h]))) }
        fn signed_byte(a: V, byte: usize) -> V {
            halves!(h => {
                let at_top = _mm256_sll_epi32(_mm256_castps_si256(a[h]), _mm_cvtsi32_si128(24 - 8 * byte as i32));
                _mm256_cvtepi32_ps(_mm256_srai_epi32::<24>(at_top))
            })
        }
        fn flip_bias(a: V) -> V {
            halves!(h => _mm256_castsi256_ps(_mm256_xor_si256(_mm256_castps_si256(a[h]), _mm256_set1_epi8(i8::MIN))))
        }
        fn look_up(a: V, high_half: bool, table: &[u8; 16]) -> V {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            halves!(h => {
                let bytes = _mm256_castps_si256(a[h]);
                let halves = if high_half { _mm256_srli_epi16::<4>(bytes) } else { bytes };
                _mm256_castsi256_ps(_mm256_shuffle_epi8(table, _mm256_and_si256(halves, _mm256_set1_epi8(15))))
            })
        }
        fn shift_and_mask(a: V, shift: i32, mask: u8) -> V {
            let count = _mm_cvtsi32_si128(shift.abs());
            halves!(h => {
                let words = _mm256_castps_si256(a[h]);
                let shifted = if shift < 0 { _mm256_srl_epi32(words, count) } else { _mm256_sll_epi32(words, count) };
                _mm256_castsi256_ps(_mm256_and_si256(shifted, _mm256_set1_epi8(mask.cast_signed())))
            })
        }
        fn add_integers(a: V, b: V) -> V {
            halves!(h => _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(a[h]), _mm256_castps_si256(b[h]))))
        }
        fn sum(a: V) -> f32 {
            let eight = _mm256_add_ps(a[0], a[1]);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn transpose(rows: &mut [V; LANES]) -> () {
            // Four 8 x 8 blocks. Each is two 4 x 4 transposes within 128-bit halves, then an
            // exchange of halves.
            let before = *rows;
            for (top, h) in [(0, 0), (0, 1), (8, 0), (8, 1)] {
                let mut quads = [[_mm256_setzero_ps(); 4]; 2];
                for (q, quad) in quads.iter_mut().enumerate() {
                    let r = top + 4 * q;
                    let (a, b, c, d) = (before[r][h], before[r + 1][h], before[r + 2][h], before[r + 3][h]);
                    let (ab_low, ab_high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
                    let (cd_low, cd_high) = (_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
                    *quad = [
                        _mm256_shuffle_ps::<0x44>(ab_low, cd_low),
                        _mm256_shuffle_ps::<0xEE>(ab_low, cd_low),
                        _mm256_shuffle_ps::<0x44>(ab_high, cd_high),
                        _mm256_shuffle_ps::<0xEE>(ab_high, cd_high),
                    ];
                }
                for i in 0..4 {
                    rows[8 * h + i][top / 8] = _mm256_permute2f128_ps::<0x20>(quads[0][i], quads[1][i]);
                    rows[8 * h + i + 4][top / 8] = _mm256_permute2f128_ps::<0x31>(quads[0][i], quads[1][i]);
                }
            }
        }
    }
}

/// AVX2 multiplies unsigned by signed bytes and adds two products in 16 bits, which biased weights
/// would overflow. So the weight's sign moves to the activation.
impl Int8Dot for Avx2 {
    type S = Self;
    /// The signed weights.
    type Weights = [__m256i; 2];
    const KEEPS_BIAS: bool = false;
    const BOUNDS_WEIGHTS: bool = true;

    intrinsics! {
        fn prepare(stored: V) -> [__m256i; 2] {
            halves!(h => _mm256_xor_si256(_mm256_castps_si256(stored[h]), _mm256_set1_epi8(i8::MIN)))
        }
        fn dot(sums: V, weights: [__m256i; 2], x: V) -> V {
            halves!(h => {
                let signed_x = _mm256_sign_epi8(_mm256_castps_si256(x[h]), weights[h]);
                let twos = _mm256_maddubs_epi16(_mm256_abs_epi8(weights[h]), signed_x);
                let fours = _mm256_madd_epi16(twos, _mm256_set1_epi16(1));
                _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sums[h]), fours))
            })
        }
        fn dot_narrow(partial: V, weights: V, x: V) -> V {
            halves!(h => {
                let twos = _mm256_maddubs_epi16(_mm256_castps_si256(weights[h]), _mm256_castps_si256(x[h]));
                _mm256_castsi256_ps(_mm256_add_epi16(_mm256_castps_si256(partial[h]), twos))
            })
        }
        fn finish_narrow(partial: V) -> V {
            halves!(h => _mm256_castsi256_ps(_mm256_madd_epi16(_mm256_castps_si256(partial[h]), _mm256_set1_epi16(1))))
        }
        fn dot_bytes(sums: V, x: V, weights: V) -> V {
            halves!(h => {
                let twos = _mm256_maddubs_epi16(_mm256_castps_si256(x[h]), _mm256_castps_si256(weights[h]));
                let fours = _mm256_madd_epi16(twos, _mm256_set1_epi16(1));
                _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(sums[h]), fours))
            })
        }
    }

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct AvxVnni(Avx2);

impl AvxVnni {
    pub(super) fn detect() -> Option<Self> {
        let base = Avx2::detect()?;
        is_x86_feature_detected!("avxvnni").then_some(Self(base))
    }

    enable!("avx2,fma,f16c,avxvnni");
}

impl Int8Dot for AvxVnni {
    type S = Avx2;
    type Weights = [__m256i; 2];
    const KEEPS_BIAS: bool = true;

    intrinsics! {
        fn prepare(stored: V) -> [__m256i; 2] { halves!(h => _mm256_castps_si256(stored[h])) }
        fn dot(sums: V, weights: [__m256i; 2], x: V) -> V {
            halves!(h => {
                let sums = _mm256_castps_si256(sums[h]);
                _mm256_castsi256_ps(_mm256_dpbusd_avx_epi32(sums, weights[h], _mm256_castps_si256(x[h])))
            })
        }
    }

    #[inline(always)]
    fn dot_narrow(self, partial: V, weights: V, x: V) -> V {
        self.dot(partial, self.prepare(weights), x)
    }

    #[inline(always)]
    fn simd(self) -> Avx2 {
        self.0
    }
}
