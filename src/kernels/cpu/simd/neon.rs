//! Four 128-bit registers per vector.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use half::{bf16, f16};

use super::vector::{Int8Dot, LANES, Simd, enable, intrinsics};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }

    enable!("neon");
}

type V = [float32x4_t; 4];

/// Evaluates an expression for each quarter of a vector.
macro_rules! quarters {
    ($q:ident => $body:expr) => {
        quarters!($q in 0, 1, 2, 3 => $body)
    };
    ($q:ident in $($index:literal),* => $body:expr) => {
        [$({
            let $q = $index;
            $body
        }),*]
    };
}

impl Simd for Neon {
    type V = V;
    const WIDE: bool = false;

    intrinsics! {
        fn splat(value: f32) -> V { [vdupq_n_f32(value); 4] }
        fn load(from: &[f32; LANES]) -> V { quarters!(q => vld1q_f32(from.as_ptr().add(4 * q))) }
        fn load_bf16(from: &[bf16; LANES]) -> V {
            quarters!(q => vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from.as_ptr().add(4 * q).cast()))))
        }
        fn load_f16(from: &[f16; LANES]) -> V {
            quarters!(q => {
                let narrow = vld1_u16(from.as_ptr().add(4 * q).cast());
                let wide: float32x4_t;
                asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) narrow, options(pure, nomem, nostack));
                wide
            })
        }
        fn load_i8(from: &[i8; LANES]) -> V {
            let bytes = vld1q_s8(from.as_ptr());
            let low = vmovl_s8(vget_low_s8(bytes));
            let high = vmovl_high_s8(bytes);
            let words = [
                vmovl_s16(vget_low_s16(low)),
                vmovl_high_s16(low),
                vmovl_s16(vget_low_s16(high)),
                vmovl_high_s16(high),
            ];
            quarters!(q => vcvtq_f32_s32(words[q]))
        }
        fn store(to: &mut [f32; LANES], value: V) -> () {
            quarters!(q => vst1q_f32(to.as_mut_ptr().add(4 * q), value[q]));
        }
        fn add(a: V, b: V) -> V { quarters!(q => vaddq_f32(a[q], b[q])) }
        fn sub(a: V, b: V) -> V { quarters!(q => vsubq_f32(a[q], b[q])) }
        fn mul(a: V, b: V) -> V { quarters!(q => vmulq_f32(a[q], b[q])) }
        fn div(a: V, b: V) -> V { quarters!(q => vdivq_f32(a[q], b[q])) }
        // NEON's own maximum and minimum treat NaN in another way.
        fn max(a: V, b: V) -> V { quarters!(q => vbslq_f32(vcgtq_f32(a[q], b[q]), a[q], b[q])) }
        fn min(a: V, b: V) -> V { quarters!(q => vbslq_f32(vcltq_f32(a[q], b[q]), a[q], b[q])) }
        fn sqrt(a: V) -> V { quarters!(q => vsqrtq_f32(a[q])) }
        fn fma(a: V, b: V, c: V) -> V { quarters!(q => vfmaq_f32(c[q], a[q], b[q])) }
        fn if_less(a: V, b: V, then: V, otherwise: V) -> V {
            quarters!(q => vbslq_f32(vcltq_f32(a[q], b[q]), then[q], otherwise[q]))
        }
        fn into_exponent(a: V) -> V {
            quarters!(q => vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a[q]))))
        }
        fn swap_lanes(a: V, distance: usize) -> V {
            match distance {
                1 => quarters!(q => vrev64q_f32(a[q])),
                2 => quarters!(q => vextq_f32::<2>(a[q], a[q])),
                _ => quarters!(q => a[q ^ (distance / 4)]),
            }
        }
        fn abs(a: V) -> V { quarters!(q => vabsq_f32(a[q])) }
        fn max_integers(a: V, b: V) -> V {
            quarters!(q => vreinterpretq_f32_s32(vmaxq_s32(vreinterpretq_s32_f32(a[q]), vreinterpretq_s32_f32(b[q]))))
        }
        fn join_bytes(parts: [V; 4]) -> V {
            let [a, b, c, d] = std::mem::transmute::<[V; 4], [[uint32x4_t; 4]; 4]>(parts);
            quarters!(q => {
                let (low, high) = (vsliq_n_u32::<8>(a[q], b[q]), vsliq_n_u32::<8>(c[q], d[q]));
                vreinterpretq_f32_u32(vsliq_n_u32::<16>(low, high))
            })
        }
        fn to_float(a: V) -> V { quarters!(q => vcvtq_f32_s32(vreinterpretq_s32_f32(a[q]))) }
        fn signed_byte(a: V, byte: usize) -> V {
            quarters!(q => {
                let at_top = vshlq_s32(vreinterpretq_s32_f32(a[q]), vdupq_n_s32(24 - 8 * byte as i32));
                vcvtq_f32_s32(vshrq_n_s32::<24>(at_top))
            })
        }
        fn flip_bias(a: V) -> V {
            quarters!(q => vreinterpretq_f32_s8(veorq_s8(vreinterpretq_s8_f32(a[q]), vdupq_n_s8(i8::MIN))))
        }
        fn look_up(a: V, high_half: bool, table: &[u8; 16]) -> V {
            let table = vld1q_u8(table.as_ptr());
            quarters!(q => {
                let bytes = vreinterpretq_u8_f32(a[q]);
                let halves = if high_half { vshrq_n_u8::<4>(bytes) } else { vandq_u8(bytes, vdupq_n_u8(15)) };
                vreinterpretq_f32_u8(vqtbl1q_u8(table, halves))
            })
        }
        fn shift_and_mask(a: V, shift: i32, mask: u8) -> V {
            quarters!(q => {
                let shifted = vshlq_u32(vreinterpretq_u32_f32(a[q]), vdupq_n_s32(shift));
                vreinterpretq_f32_u8(vandq_u8(vreinterpretq_u8_u32(shifted), vdupq_n_u8(mask)))
            })
        }
        fn add_integers(a: V, b: V) -> V {
            quarters!(q => vreinterpretq_f32_s32(vaddq_s32(vreinterpretq_s32_f32(a[q]), vreinterpretq_s32_f32(b[q]))))
        }
        fn sum(a: V) -> f32 {
            let four = vaddq_f32(vaddq_f32(a[0], a[2]), vaddq_f32(a[1], a[3]));
            vaddv_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
        }
        fn transpose(rows: &mut [V; LANES]) -> () {
            // Sixteen 4 x 4 blocks, each by two rounds of interleaving.
            let before = *rows;
            for top in 0..4 {
                for left in 0..4 {
                    let [a, b, c, d] = quarters!(q => before[4 * top + q][left]);
                    let ac = [vzip1q_f32(a, c), vzip2q_f32(a, c)];
                    let bd = [vzip1q_f32(b, d), vzip2q_f32(b, d)];
                    for half in 0..2 {
                        rows[4 * left + 2 * half][top] = vzip1q_f32(ac[half], bd[half]);
                        rows[4 * left + 2 * half + 1][top] = vzip2q_f32(ac[half], bd[half]);
                    }
                }
            }
        }
    }
}

/// The dot product of Armv8.2, which every Apple processor and Graviton 2 and later have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NeonDot(Neon);

impl NeonDot {
    pub(super) fn detect() -> Option<Self> {
        let base = Neon::detect()?;
        is_aarch64_feature_detected!("dotprod").then_some(Self(base))
    }

    enable!("neon,dotprod");
}

/// Stable Rust has no intrinsic for this instruction.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot(mut sums: float32x4_t, a: int8x16_t, b: float32x4_t) -> float32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums,
            in(vreg) a,
            in(vreg) b,
            options(pure, nomem, nostack),
        );
    }
    sums
}

impl Int8Dot for NeonDot {
    type S = Neon;
    /// The signed weights.
    type Weights = [int8x16_t; 4];
    const KEEPS_BIAS: bool = false;
    const BIASES_TOKENS: bool = false;

    intrinsics! {
        fn prepare(stored: V) -> [int8x16_t; 4] {
            quarters!(q => veorq_s8(vreinterpretq_s8_f32(stored[q]), vdupq_n_s8(i8::MIN)))
        }
        fn dot(sums: V, weights: [int8x16_t; 4], x: V) -> V { quarters!(q => sdot(sums[q], weights[q], x[q])) }
        fn dot_narrow(partial: V, weights: V, x: V) -> V {
            quarters!(q => sdot(partial[q], vreinterpretq_s8_f32(weights[q]), x[q]))
        }
    }

    #[inline(always)]
    fn simd(self) -> Neon {
        self.0
    }
}
