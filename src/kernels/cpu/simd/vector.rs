//! The operations that each instruction set supplies.

use half::{bf16, f16};

pub(crate) const LANES: usize = 16;

/// Proof that an instruction set is present, and the operations on its vectors.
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
    fn sqrt(self, a: Self::V) -> Self::V;
    /// `a * b + c`.
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// `then` where `a < b`, else `otherwise`.
    fn if_less(self, a: Self::V, b: Self::V, then: Self::V, otherwise: Self::V) -> Self::V;
    /// Shifts each lane's low bits into its exponent field.
    fn into_exponent(self, a: Self::V) -> Self::V;
    /// Swaps lanes 0 and 1, 2 and 3, and so on.
    fn swap_pairs(self, a: Self::V) -> Self::V;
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
        // Adding 1.5 * 2^23 rounds to an integer and leaves it, with the exponent's bias, in the
        // low bits.
        const ROUND: f32 = 12_582_912.0 + 127.0;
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
}

/// Implements [`Simd`] methods whose bodies are intrinsics.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $kind),*) -> $output {
            // SAFETY: `self` exists only after its features were detected, and each pointer comes
            // from a reference to an array of the size that the intrinsic reads or writes.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
pub(super) use intrinsics;
