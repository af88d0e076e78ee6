//! The operations that each instruction set supplies.

use std::mem::MaybeUninit;

use half::{bf16, f16};

use crate::quant::strip;

pub(crate) const LANES: usize = 16;

/// Rounds as [`strip::ROUND`] does, and also adds the bias of an exponent.
const ROUND: f32 = strip::ROUND + 127.0;

/// Proof that an instruction set is present, and the operations on its vectors.
///
/// A lane is a word of 32 bits. It mostly holds an f32, but loads, stores, `splat` and `transpose`
/// keep any bits, so it may also hold an i32, two bf16 or four bytes.
pub(crate) trait Simd: Copy {
    type V: Copy;
    /// Whether the register file holds 32 vectors. It holds 8 otherwise.
    const WIDE: bool;

    fn splat(self, value: f32) -> Self::V;
    fn load(self, from: &[f32; LANES]) -> Self::V;
    fn load_bf16(self, from: &[bf16; LANES]) -> Self::V;
    fn load_f16(self, from: &[f16; LANES]) -> Self::V;
    fn load_i8(self, from: &[i8; LANES]) -> Self::V;
    fn store(self, to: &mut [f32; LANES], value: Self::V);
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    /// The larger value, or `b` when either is NaN.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// The smaller value, or `b` when either is NaN.
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    #[cfg_attr(
        not(any(feature = "text", test)),
        expect(dead_code, reason = "for AdamW")
    )]
    fn sqrt(self, a: Self::V) -> Self::V;
    /// `a * b + c`.
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// `then` where `a < b`, else `otherwise`.
    fn if_less(self, a: Self::V, b: Self::V, then: Self::V, otherwise: Self::V) -> Self::V;
    /// Shifts each lane's low bits into its exponent field.
    fn into_exponent(self, a: Self::V) -> Self::V;
    /// Swaps lane `i` with lane `i ^ distance`, where `distance` is 1, 2, 4 or 8.
    fn swap_lanes(self, a: Self::V, distance: usize) -> Self::V;
    fn abs(self, a: Self::V) -> Self::V;
    /// The larger of each lane's i32. That orders magnitudes too, and a NaN wins.
    fn max_integers(self, a: Self::V, b: Self::V) -> Self::V;
    /// Joins the lowest bytes of four vectors' lanes, with the first vector's lowest.
    fn join_bytes(self, parts: [Self::V; 4]) -> Self::V;
    /// Each lane's i32 as an f32.
    fn to_float(self, a: Self::V) -> Self::V;
    /// One of each lane's four i8, counted from the lowest.
    fn signed_byte(self, a: Self::V, byte: usize) -> Self::V;
    /// Turns every byte that has 128 added into an i8, and the reverse.
    fn flip_bias(self, a: Self::V) -> Self::V;
    /// Replaces every byte with the entry of `table` that its low or its high half names.
    fn look_up(self, a: Self::V, high_half: bool, table: &[u8; 16]) -> Self::V;
    /// Shifts each lane left, or right if `shift` is negative, and keeps the bits of `mask` in each
    /// of its bytes.
    fn shift_and_mask(self, a: Self::V, shift: i32, mask: u8) -> Self::V;
    /// Adds each lane's i32, wrapping.
    fn add_integers(self, a: Self::V, b: Self::V) -> Self::V;
    fn sum(self, a: Self::V) -> f32;
    fn transpose(self, rows: &mut [Self::V; LANES]);

    /// Loads up to sixteen values. The missing lanes hold `fill`.
    #[inline(always)]
    fn load_some(self, from: &[f32], fill: f32) -> Self::V {
        if let Some(whole) = from.first_chunk() {
            return self.load(whole);
        }
        let mut lanes = [fill; LANES];
        lanes[..from.len()].copy_from_slice(from);
        self.load(&lanes)
    }

    /// Stores as many lanes as fit.
    #[inline(always)]
    fn store_some(self, to: &mut [f32], value: Self::V) {
        match to.first_chunk_mut() {
            Some(whole) => self.store(whole, value),
            None => to.copy_from_slice(&self.lanes(value)[..to.len()]),
        }
    }

    /// [`Simd::store_some`] into memory that may be uninitialized.
    #[inline(always)]
    fn write_some(self, to: &mut [MaybeUninit<f32>], value: Self::V) {
        let lanes = self.lanes(value);
        match to.first_chunk_mut::<LANES>() {
            Some(whole) => whole.write_copy_of_slice(&lanes),
            None => to.write_copy_of_slice(&lanes[..to.len()]),
        };
    }

    #[inline(always)]
    fn lanes(self, value: Self::V) -> [f32; LANES] {
        let mut lanes = [0.0; LANES];
        self.store(&mut lanes, value);
        lanes
    }

    /// `e^x` to about 2e-7, and exactly 0 below -60 so that no later product is denormal. NaN stays
    /// NaN.
    #[inline(always)]
    fn exp(self, x: Self::V) -> Self::V {
        const LN2_HIGH: f32 = 355.0 / 512.0;
        const LN2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
        let floor = self.splat(-60.0);
        let clamped = self.min(self.splat(88.0), self.max(floor, x));
        let shifted = self.fma(
            clamped,
            self.splat(std::f32::consts::LOG2_E),
            self.splat(ROUND),
        );
        let n = self.sub(shifted, self.splat(ROUND));
        let r = self.fma(
            n,
            self.splat(-LN2_LOW),
            self.fma(n, self.splat(-LN2_HIGH), clamped),
        );
        let mut series = self.splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.fma(series, r, self.splat(coefficient));
        }
        self.if_less(
            x,
            floor,
            self.splat(0.0),
            self.mul(series, self.into_exponent(shifted)),
        )
    }

    /// `e^x` for an `x` that is not positive, in half the instructions. It is right to 2e-4, which is
    /// enough for a value that is then rounded to bf16. Minus infinity gives 0, and NaN stays NaN.
    #[inline(always)]
    fn rough_exp(self, x: Self::V) -> Self::V {
        let power = self.mul(x, self.splat(std::f32::consts::LOG2_E));
        let power = self.max(self.splat(-127.0), power);
        let shifted = self.add(power, self.splat(ROUND));
        let fraction = self.sub(power, self.sub(shifted, self.splat(ROUND)));
        // A fit of 2^f between -0.5 and 0.5.
        let mut series = self.splat(0.055_008_93);
        for coefficient in [0.242_210_96, 0.693_282_9, 1.0] {
            series = self.fma(series, fraction, self.splat(coefficient));
        }
        self.mul(series, self.into_exponent(shifted))
    }
}

/// An instruction set's product of bytes. [`Portable`](super::portable::Portable) is the model
/// that each must equal.
pub(crate) trait Int8Dot: Copy {
    type S: Simd;
    /// A vector of weights, made ready for [`Int8Dot::dot`].
    type Weights: Copy;
    /// Whether `dot` multiplies the weights as they are stored, which is with 128 added.
    const KEEPS_BIAS: bool;
    /// Whether [`Int8Dot::dot_bytes`] takes its tokens unsigned.
    const BIASES_TOKENS: bool = true;
    /// Whether [`Int8Dot::dot_bytes`] adds pairs of products in 16 bits.
    const BOUNDS_WEIGHTS: bool = false;

    fn simd(self) -> Self::S;
    fn prepare(self, stored: Vector<Self::S>) -> Self::Weights;
    /// Adds to each lane's i32 the products of its four weights with the four i8 of `x`, none of
    /// which is -128.
    fn dot(
        self,
        sums: Vector<Self::S>,
        weights: Self::Weights,
        x: Vector<Self::S>,
    ) -> Vector<Self::S>;

    /// [`Int8Dot::dot`] for unsigned weights of `bits` bits, up to 7. A lane of `partial` may be
    /// two sums of 16 bits, so it takes at most [`narrow_run`] calls.
    fn dot_narrow(
        self,
        partial: Vector<Self::S>,
        weights: Vector<Self::S>,
        x: Vector<Self::S>,
    ) -> Vector<Self::S>;

    /// Each lane's i32, from what [`Int8Dot::dot_narrow`] made of zeros.
    #[inline(always)]
    fn finish_narrow(self, partial: Vector<Self::S>) -> Vector<Self::S> {
        partial
    }

    /// Adds to each lane's i32 the products of four bytes of `x` with four i8 weights. `x` has 128
    /// added if [`Int8Dot::BIASES_TOKENS`]. If [`Int8Dot::BOUNDS_WEIGHTS`], the magnitudes of a lane's
    /// first two weights must sum to 128 at most, and so must those of its last two.
    #[inline(always)]
    fn dot_bytes(
        self,
        sums: Vector<Self::S>,
        x: Vector<Self::S>,
        weights: Vector<Self::S>,
    ) -> Vector<Self::S> {
        self.dot_narrow(sums, x, weights)
    }
}

/// How many pairs of products of an i8 and an unsigned integer of `bits` bits fit in an i16.
pub(crate) const fn narrow_run(bits: usize) -> usize {
    1 << (7 - bits)
}

/// An instruction set's product of bf16, two to a word with the first in the low half.
/// [`Portable`](super::portable::Portable) is the model that each must equal.
pub(crate) trait Bf16Dot: Copy {
    type S: Simd;

    fn simd(self) -> Self::S;
    /// Adds to each lane's f32 the products of its pair in `a` with its pair in `b`.
    fn dot(self, sums: Vector<Self::S>, a: Vector<Self::S>, b: Vector<Self::S>) -> Vector<Self::S>;
    /// Rounds both, and pairs each lane of `first` with that lane of `second`.
    fn pair_lanes(self, first: Vector<Self::S>, second: Vector<Self::S>) -> Vector<Self::S>;
    /// Rounds 32 values and keeps their order, which pairs neighbours.
    fn narrow(self, first: Vector<Self::S>, second: Vector<Self::S>) -> Vector<Self::S>;
}

pub(crate) type Vector<S> = <S as Simd>::V;

/// Defines `enable`, which runs a closure compiled for the features that `detect` looks for.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! enable {
    ($features:literal) => {
        /// Runs `body`, compiled for this instruction set.
        #[inline(always)]
        pub(crate) fn enable<T>(self, body: impl FnOnce() -> T) -> T {
            #[target_feature(enable = $features)]
            fn enabled<T>(body: impl FnOnce() -> T) -> T {
                body()
            }
            // SAFETY: `detect` found these features.
            unsafe { enabled(body) }
        }
    };
}

/// Implements methods whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name(self, $($argument: $kind),*) -> $output {
            // SAFETY: `self` exists only after its features were detected, and each pointer comes
            // from a reference to an array of the size that the intrinsic reads or writes.
            unsafe { $body }
        }
    )*};
}

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use {enable, intrinsics};
