//! The integer sums of a matmul whose rows have one scale each: 32 tokens by 32 columns at a time.

use super::vector::{Int8Dot, LANES, Simd, Vector};

/// The tokens, and the columns, of one block of [`Sums`].
pub(crate) const TILE_LINES: usize = 2 * LANES;

/// 64 depths of 16 tokens or of 16 columns, in words of four bytes. This is what an AMX register
/// holds. Tokens lie as `[token][word]`, and columns as `[word][column]`.
pub(crate) type Tile = [[f32; LANES]; LANES];

/// An i32 for each token and column.
#[repr(align(64))]
pub(crate) struct Sums(pub(crate) [[[f32; LANES]; 2]; TILE_LINES]);

impl Sums {
    pub(crate) const ZERO: Self = Self([[[0.0; LANES]; 2]; TILE_LINES]);
}

/// An instruction set's matmul of [`Tile`]s.
pub(crate) trait Int8Tile: Copy {
    type S: Simd;
    /// Whether tokens have 128 added. Weights never have.
    const BIASES_TOKENS: bool;
    /// See [`Int8Dot::BOUNDS_WEIGHTS`].
    const BOUNDS_WEIGHTS: bool = false;

    fn vectors(self) -> Self::S;

    /// Writes the sums of at least the first `tokens` and `cols`. `x` and `weights` each hold two
    /// equally long runs of tiles along the depth.
    ///
    /// `meanwhile` is called with each number below [`TILE_LINES`] in turn. The calls are spread over the
    /// work, so that the multipliers stay busy while it waits for memory.
    fn multiply(
        self,
        x: &[Tile],
        weights: &[Tile],
        counts: [usize; 2],
        sums: &mut Sums,
        meanwhile: impl FnMut(usize),
    );
}

impl<D: Int8Dot> Int8Tile for D {
    type S = D::S;
    const BIASES_TOKENS: bool = <D as Int8Dot>::BIASES_TOKENS;
    const BOUNDS_WEIGHTS: bool = <D as Int8Dot>::BOUNDS_WEIGHTS;

    #[inline(always)]
    fn vectors(self) -> D::S {
        self.simd()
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
        assert_eq!(x.len(), weights.len());
        let step = if D::S::WIDE { 8 } else { 4 };
        for token in (0..TILE_LINES).step_by(step) {
            for line in token..token + step {
                meanwhile(line);
            }
            if token >= tokens {
                continue;
            } else if D::S::WIDE && cols > LANES {
                in_registers::<D, 8, 2>(self, x, weights, [token, 0], sums);
            } else if D::S::WIDE {
                in_registers::<D, 8, 1>(self, x, weights, [token, 0], sums);
            } else {
                for strip in 0..cols.div_ceil(LANES) {
                    in_registers::<D, 4, 1>(self, x, weights, [token, strip], sums);
                }
            }
        }
    }
}

/// The sums of `T` tokens by `W` strips of 16 columns.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn in_registers<D: Int8Dot, const T: usize, const W: usize>(
    d: D,
    x: &[Tile],
    weights: &[Tile],
    [token, strip]: [usize; 2],
    out: &mut Sums,
) {
    let s = d.simd();
    let len = x.len() / 2;
    let x = &x[token / LANES * len..][..len];
    let mut strips = [weights; W];
    for w in 0..W {
        strips[w] = &weights[(strip + w) * len..][..len];
    }
    let mut sums: [[Vector<D::S>; W]; T] = [[s.splat(0.0); W]; T];
    for tile in 0..len {
        let tokens = &x[tile][token % LANES..][..T];
        macro_rules! add_words {
            ($($word:expr),*) => {$(
                let mut columns = [s.splat(0.0); W];
                for w in 0..W {
                    columns[w] = s.load(&strips[w][tile][$word]);
                }
                for t in 0..T {
                    let four = s.splat(tokens[t][$word]);
                    for w in 0..W {
                        sums[t][w] = d.dot_bytes(sums[t][w], four, columns[w]);
                    }
                }
            )*};
        }
        // A loop's own instructions would hold the multipliers up. But with few registers, the compiler
        // reorders an unrolled loop until it spills.
        if D::S::WIDE {
            add_words!(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
        } else {
            for word in 0..LANES {
                add_words!(word);
            }
        }
    }
    for t in 0..T {
        for w in 0..W {
            s.store(&mut out.0[token + t][strip + w], sums[t][w]);
        }
    }
}

/// Runs `body` with `m` bound to the current level's [`Int8Tile`], as `simd!` does for f32.
macro_rules! with_int8_tile {
    ($m:ident => $body:expr) => {{
        use $crate::kernels::cpu::simd::{Int8Set, Level, with_int8};
        match Level::current() {
            #[cfg(target_arch = "x86_64")]
            Level::Amx(_, $m) => $m.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            Level::I8mm(_, $m) => $m.enable(
                #[inline(always)]
                || $body,
            ),
            _ => with_int8!(Int8Set::current(), $m => $body),
        }
    }};
}
pub(crate) use with_int8_tile;
