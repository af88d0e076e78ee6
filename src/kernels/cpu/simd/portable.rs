//! Plain arrays, which the compiler turns into NEON on AArch64 and SSE2 on old x86.

use std::array::from_fn;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::vector::{LANES, Simd};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

type V = [f32; LANES];

/// Implements [`Simd`] methods from the value of lane `i`.
macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $i:pat => $lane:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> V {
            from_fn(|$i| $lane)
        }
    )*};
}

impl Simd for Portable {
    type V = V;
    const WIDE: bool = false;

    lanewise! {
        fn splat(value: f32) _ => value;
        fn load(from: &V) i => from[i];
        fn load_bf16(from: &[bf16; LANES]) i => f32::from_bits(u32::from(from[i].to_bits()) << 16);
        fn load_i8(from: &[i8; LANES]) i => f32::from(from[i]);
        fn add(a: V, b: V) i => a[i] + b[i];
        fn sub(a: V, b: V) i => a[i] - b[i];
        fn mul(a: V, b: V) i => a[i] * b[i];
        fn div(a: V, b: V) i => a[i] / b[i];
        fn max(a: V, b: V) i => if a[i] > b[i] { a[i] } else { b[i] };
        fn min(a: V, b: V) i => if a[i] < b[i] { a[i] } else { b[i] };
        fn sqrt(a: V) i => a[i].sqrt();
        // Without the instruction, `mul_add` is a slow library call.
        fn fma(a: V, b: V, c: V) i =>
            if cfg!(target_arch = "aarch64") { a[i].mul_add(b[i], c[i]) } else { a[i] * b[i] + c[i] };
        fn if_less(a: V, b: V, then: V, otherwise: V) i => if a[i] < b[i] { then[i] } else { otherwise[i] };
        fn into_exponent(a: V) i => f32::from_bits(a[i].to_bits() << 23);
        fn swap_pairs(a: V) i => a[i ^ 1];
    }

    #[inline(always)]
    fn load_f16(self, from: &[f16; LANES]) -> V {
        let mut lanes = [0.0; LANES];
        from.convert_to_f32_slice(&mut lanes);
        lanes
    }

    #[inline(always)]
    fn store(self, to: &mut V, value: V) {
        *to = value;
    }

    #[inline(always)]
    fn sum(self, a: V) -> f32 {
        let four: [f32; 4] = from_fn(|i| (a[i] + a[i + 8]) + (a[i + 4] + a[i + 12]));
        (four[0] + four[2]) + (four[1] + four[3])
    }

    #[inline(always)]
    fn transpose(self, rows: &mut [V; LANES]) {
        *rows = from_fn(|row| from_fn(|lane| rows[lane][row]));
    }
}
