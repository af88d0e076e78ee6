//! Arm's int8 matrix multiply (Armv8.6), which does the work of two dot product instructions.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::int8_tile::{Int8Tile, Sums, TILE_LINES, Tile};
use super::neon::Neon;
use super::vector::{LANES, enable};

#[derive(Clone, Copy, Debug)]
pub(crate) struct I8mm(Neon);

impl I8mm {
    pub(super) fn detect() -> Option<Self> {
        let base = Neon::detect()?;
        is_aarch64_feature_detected!("i8mm").then_some(Self(base))
    }

    enable!("neon,i8mm");
}

impl Int8Tile for I8mm {
    type S = Neon;
    const BIASES_TOKENS: bool = false;

    #[inline(always)]
    fn vectors(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn multiply(
        self,
        x: &[Tile],
        weights: &[Tile],
        [tokens, cols]: [usize; 2],
        sums: &mut Sums,
        mut meanwhile: impl FnMut(usize),
    ) {
        for token in (0..TILE_LINES).step_by(8) {
            for line in token..token + 8 {
                meanwhile(line);
            }
            for col in (0..cols).step_by(8).filter(|_| token < tokens) {
                // SAFETY: `detect` found the features.
                unsafe { eight_by_eight(x, weights, [token, col], sums) }
            }
        }
    }
}

/// Adds two tokens times two columns, each of 8 bytes. Stable Rust has no intrinsic for this.
#[inline]
#[target_feature(enable = "neon,i8mm")]
fn smmla(mut sums: float32x4_t, tokens: float32x4_t, columns: float32x4_t) -> float32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "smmla {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums,
            in(vreg) tokens,
            in(vreg) columns,
            options(pure, nomem, nostack),
        );
    }
    sums
}

/// The sums of eight tokens by eight columns, as four by four pairs of each.
#[inline]
#[target_feature(enable = "neon,i8mm")]
#[allow(clippy::needless_range_loop)]
fn eight_by_eight(x: &[Tile], weights: &[Tile], [token, col]: [usize; 2], out: &mut Sums) {
    let len = x.len() / 2;
    let x = &x[token / LANES * len..][..len];
    let weights = &weights[col / LANES * len..][..len];
    // SAFETY: each reads as many words as its slice has.
    let two = |words: &[f32]| unsafe { vld1_f32(words[..2].as_ptr()) };
    // SAFETY: the same.
    let four = |words: &[f32]| unsafe { vld1q_f32(words[..4].as_ptr()) };
    let mut sums = [[vdupq_n_f32(0.0); 4]; 4];
    for (x, weights) in x.iter().zip(weights) {
        let x = &x[token % LANES..][..8];
        for word in (0..LANES).step_by(2) {
            let mut columns = [vdupq_n_f32(0.0); 4];
            for half in 0..2 {
                let at = col % LANES + 4 * half;
                let (first, second) = (four(&weights[word][at..]), four(&weights[word + 1][at..]));
                columns[2 * half] = vzip1q_f32(first, second);
                columns[2 * half + 1] = vzip2q_f32(first, second);
            }
            for t in 0..4 {
                let tokens = vcombine_f32(two(&x[2 * t][word..]), two(&x[2 * t + 1][word..]));
                for c in 0..4 {
                    sums[t][c] = smmla(sums[t][c], tokens, columns[c]);
                }
            }
        }
    }
    for t in 0..8 {
        for c in 0..4 {
            let pairs = sums[t / 2][c];
            let own = if t % 2 == 0 {
                vget_low_f32(pairs)
            } else {
                vget_high_f32(pairs)
            };
            let to = &mut out.0[token + t][col / LANES][col % LANES + 2 * c..][..2];
            // SAFETY: `to` has two words.
            unsafe { vst1_f32(to.as_mut_ptr(), own) }
        }
    }
}
