//! Plain arrays. They run on any processor, and are the model of every other instruction set.

use std::array::from_fn;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::vector::{Bf16Dot, Int8Dot, LANES, Simd};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

type V = [f32; LANES];

/// Implements methods from the value of lane `i`.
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
        fn swap_lanes(a: V, distance: usize) i => a[i ^ distance];
        fn abs(a: V) i => a[i].abs();
        fn max_integers(a: V, b: V) i =>
            if a[i].to_bits().cast_signed() > b[i].to_bits().cast_signed() { a[i] } else { b[i] };
        fn join_bytes(parts: [V; 4]) i => f32::from_le_bytes(parts.map(|part| part[i].to_bits() as u8));
        fn to_float(a: V) i => a[i].to_bits().cast_signed() as f32;
        fn signed_byte(a: V, byte: usize) i => f32::from(a[i].to_le_bytes()[byte].cast_signed());
        fn flip_bias(a: V) i => f32::from_bits(a[i].to_bits() ^ 0x8080_8080);
        fn look_up(a: V, high_half: bool, table: &[u8; 16]) i => {
            let half = |byte: u8| if high_half { byte / 16 } else { byte % 16 };
            f32::from_le_bytes(a[i].to_le_bytes().map(|byte| table[usize::from(half(byte))]))
        };
        fn shift_and_mask(a: V, shift: i32, mask: u8) i => {
            let word = a[i].to_bits();
            let shifted = if shift < 0 { word >> -shift } else { word << shift };
            f32::from_bits(shifted & u32::from_le_bytes([mask; 4]))
        };
        fn add_integers(a: V, b: V) i => f32::from_bits(a[i].to_bits().wrapping_add(b[i].to_bits()));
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

impl Int8Dot for Portable {
    type S = Self;
    type Weights = V;
    const KEEPS_BIAS: bool = true;

    lanewise! {
        fn prepare(stored: V) i => stored[i];
        fn dot(sums: V, weights: V, x: V) i => {
            let mut sum = sums[i].to_bits().cast_signed();
            for (weight, x) in weights[i].to_le_bytes().into_iter().zip(x[i].to_le_bytes()) {
                sum += i32::from(weight) * i32::from(x.cast_signed());
            }
            f32::from_bits(sum.cast_unsigned())
        };
    }

    #[inline(always)]
    fn dot_narrow(self, partial: V, weights: V, x: V) -> V {
        Int8Dot::dot(self, partial, weights, x)
    }

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }
}

/// The x86 instructions also take denormals as zero, which this leaves out.
impl Bf16Dot for Portable {
    type S = Self;

    lanewise! {
        // A product of two bf16 is exact in f32, so only the sums round. The second pair goes first.
        fn dot(sums: V, a: V, b: V) i => {
            let first = |word: f32| f32::from_bits(word.to_bits() << 16);
            let second = |word: f32| f32::from_bits(word.to_bits() & 0xFFFF_0000);
            sums[i] + second(a[i]) * second(b[i]) + first(a[i]) * first(b[i])
        };
        fn pair_lanes(first: V, second: V) i => bf16_pair(first[i], second[i]);
        fn narrow(first: V, second: V) i => {
            let from = if i < LANES / 2 { &first } else { &second };
            bf16_pair(from[2 * i % LANES], from[2 * i % LANES + 1])
        };
    }

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }
}

fn bf16_pair(first: f32, second: f32) -> f32 {
    let bits = |value| u32::from(bf16::from_f32(value).to_bits());
    f32::from_bits(bits(first) | bits(second) << 16)
}
