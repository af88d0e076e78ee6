//! Which instructions multiply int8 and bf16. One is used only after it has given, on this
//! processor, the results of its scalar model in `portable.rs`.

use std::array::from_fn;
use std::sync::LazyLock;

use super::level::Level;
#[cfg(target_arch = "aarch64")]
use super::neon::NeonDot;
use super::portable::Portable;
use super::vector::{Bf16Dot, Int8Dot, LANES, Simd};
#[cfg(target_arch = "x86_64")]
use super::{
    avx2::{Avx2, AvxVnni},
    avx512::{Avx512, Avx512Bf16, Avx512Vnni},
};
use crate::quant::strip::BIAS;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Int8Set {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512Vnni),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "aarch64")]
    NeonDot(NeonDot),
    Portable(Portable),
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Bf16Set {
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512Bf16),
    Portable(Portable),
}

/// Runs `body` with `d` bound to an [`Int8Dot`], as `simd!` does for f32.
macro_rules! with_int8 {
    ($set:expr, $d:ident => $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            Int8Set::Avx512Vnni($d) => $d.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Int8Set::Avx512($d) => $d.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Int8Set::AvxVnni($d) => $d.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            Int8Set::Avx2($d) => $d.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            Int8Set::NeonDot($d) => $d.enable(
                #[inline(always)]
                || $body,
            ),
            Int8Set::Portable($d) => $body,
        }
    };
}

/// Runs `body` with `d` bound to a [`Bf16Dot`].
macro_rules! with_bf16 {
    ($set:expr, $d:ident => $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            Bf16Set::Avx512($d) => $d.enable(
                #[inline(always)]
                || $body,
            ),
            Bf16Set::Portable($d) => $body,
        }
    };
}

pub(crate) use {with_bf16, with_int8};

impl Int8Set {
    /// What this processor says that it has, best first.
    pub(super) fn detected() -> Vec<Self> {
        let sets = [
            #[cfg(target_arch = "x86_64")]
            Avx512Vnni::detect().map(Self::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            AvxVnni::detect().map(Self::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            NeonDot::detect().map(Self::NeonDot),
            Some(Self::Portable(Portable)),
        ];
        sets.into_iter().flatten().collect()
    }

    pub(super) fn equals_model(self, seed: u32) -> bool {
        with_int8!(self, d => int8_sample(d, seed)) == int8_sample(Portable, seed)
    }

    /// Whether this is one of the instructions that `level` stands for.
    fn belongs_to(self, level: Level) -> bool {
        match (self, level) {
            #[cfg(target_arch = "x86_64")]
            (Self::Avx512Vnni(_) | Self::Avx512(_), Level::Amx(..) | Level::Avx512(_))
            | (Self::AvxVnni(_), Level::AvxVnni(_))
            | (Self::Avx2(_), Level::AvxVnni(_) | Level::Avx2(_)) => true,
            #[cfg(target_arch = "aarch64")]
            (Self::NeonDot(_), Level::I8mm(..) | Level::Neon(_)) => true,
            _ => false,
        }
    }

    /// The best of the current level.
    pub(crate) fn current() -> Self {
        static CHECKED: LazyLock<Vec<Int8Set>> = LazyLock::new(|| {
            let mut sets = Int8Set::detected();
            sets.retain(|set| set.equals_model(1));
            sets
        });
        let level = Level::current();
        match CHECKED.iter().find(|set| set.belongs_to(level)) {
            Some(own) => *own,
            None => Self::Portable(Portable),
        }
    }

    /// Whether the current level multiplies bytes faster than it does f32.
    pub(crate) fn beats_f32() -> bool {
        !matches!(Self::current(), Self::Portable(_))
    }
}

impl Bf16Set {
    /// The processor's own instruction, if it says that it has one.
    pub(super) fn detected() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        return Avx512Bf16::detect().map(Self::Avx512);
        #[cfg(not(target_arch = "x86_64"))]
        None
    }

    pub(super) fn equals_model(self, seed: u32) -> bool {
        with_bf16!(self, d => bf16_sample(d, seed)) == bf16_sample(Portable, seed)
    }

    /// The processor's own instruction, unless it has none or the portable level is chosen.
    pub(crate) fn current() -> Self {
        static CHECKED: LazyLock<Option<Bf16Set>> =
            LazyLock::new(|| Bf16Set::detected().filter(|set| set.equals_model(1)));
        match *CHECKED {
            Some(own) if !matches!(Level::current(), Level::Portable(_)) => own,
            _ => Self::Portable(Portable),
        }
    }

    /// Whether the current level multiplies bf16 faster than it does f32.
    pub(crate) fn beats_f32() -> bool {
        match Self::current() {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(set) => match Level::current() {
                Level::Amx(..) => true,
                Level::Avx512(_) => set.beats_f32(),
                _ => false,
            },
            Self::Portable(_) => false,
        }
    }
}

/// Well-mixed bits for each lane, which the compiler cannot work out ahead.
fn noise(seed: u32) -> [u32; LANES] {
    let mut state = std::hint::black_box(seed);
    from_fn(|_| {
        state = (state ^ state >> 15)
            .wrapping_add(1)
            .wrapping_mul(0x9E37_79B1);
        state
    })
}

/// A product of arbitrary bytes, with the largest of each sign among them, one of their high seven
/// bits, and one with halved activations as its bounded side.
#[inline(always)]
fn int8_sample<D: Int8Dot>(d: D, seed: u32) -> [[i32; LANES]; 3] {
    let mut weights = noise(2 * seed).map(u32::to_le_bytes);
    let mut x =
        noise(2 * seed + 1).map(|word| word.to_le_bytes().map(|byte| byte.cast_signed().max(-127)));
    weights[..4].copy_from_slice(&[[0; 4], [0; 4], [255; 4], [255; 4]]);
    x[..4].copy_from_slice(&[[127; 4], [-127; 4], [127; 4], [-127; 4]]);

    let s = d.simd();
    let start = s.splat(f32::from_bits(1000));
    let prepared = d.prepare(s.load(&bytemuck::cast(weights)));
    let sums = d.dot(start, prepared, s.load(&bytemuck::cast(x)));
    let mut sums: [i32; LANES] = bytemuck::cast(s.lanes(sums));
    if D::KEEPS_BIAS {
        for (sum, x) in sums.iter_mut().zip(x) {
            *sum -= BIAS * x.map(i32::from).iter().sum::<i32>();
        }
    }

    let narrow = s.shift_and_mask(s.load(&bytemuck::cast(weights)), -1, 127);
    let partial = d.dot_narrow(s.splat(0.0), narrow, s.load(&bytemuck::cast(x)));
    let narrow_sums = s.add_integers(start, d.finish_narrow(partial));

    let mut bytes = s.load(&bytemuck::cast(weights));
    let halved = x.map(|word| word.map(|byte| byte >> 1));
    if !D::BIASES_TOKENS {
        bytes = s.flip_bias(bytes);
    }
    let bounded = d.dot_bytes(start, bytes, s.load(&bytemuck::cast(halved)));
    let mut bounded: [i32; LANES] = bytemuck::cast(s.lanes(bounded));
    if D::BIASES_TOKENS {
        for (sum, word) in bounded.iter_mut().zip(halved) {
            *sum -= BIAS * word.map(i32::from).iter().sum::<i32>();
        }
    }
    [sums, bytemuck::cast(s.lanes(narrow_sums)), bounded]
}

/// The bits of both roundings, and of a product of their results.
#[inline(always)]
fn bf16_sample<D: Bf16Dot>(d: D, seed: u32) -> [[u32; LANES]; 3] {
    let values = |seed| noise(seed).map(|bits| bits.cast_signed() as f32 / 1e8);
    let s = d.simd();
    let first = s.load(&values(2 * seed));
    let second = s.load(&values(2 * seed + 1));
    let paired = d.pair_lanes(first, second);
    let narrow = d.narrow(first, second);
    let sums = d.dot(first, paired, narrow);
    bytemuck::cast([s.lanes(paired), s.lanes(narrow), s.lanes(sums)])
}
