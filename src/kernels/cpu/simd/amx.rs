//! Intel's Advanced Matrix Extensions: eight registers of 16 by 16 words, and an instruction that
//! multiplies two of them into a third. Stable Rust has no intrinsics for them.
//!
//! Registers 0 to 3 hold a block of 32 by 32 sums, 4 and 5 the left side, and 6 and 7 the right.

use std::arch::asm;
use std::arch::x86_64::__cpuid_count;

use super::avx512::Avx512;
use super::int8_tile::{Int8Tile, Sums, TILE_LINES, Tile};
use super::level::Level;
use super::vector::LANES;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Amx(Avx512);

/// What `ldtilecfg` reads.
#[repr(C, align(64))]
struct Shapes {
    palette: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

static WHOLE_TILES: Shapes = Shapes {
    palette: [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0],
    row_bytes: [64, 64, 64, 64, 64, 64, 64, 64, 0, 0, 0, 0, 0, 0, 0, 0],
    rows: [16, 16, 16, 16, 16, 16, 16, 16, 0, 0, 0, 0, 0, 0, 0, 0],
};

impl Amx {
    pub(super) fn detect() -> Option<Self> {
        const BF16_TILE_INT8: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        let base = Avx512::detect()?;
        let found = __cpuid_count(7, 0).edx & BF16_TILE_INT8 == BF16_TILE_INT8;
        (found && is_permitted()).then_some(Self(base))
    }

    /// This, if it is the current level.
    pub(crate) fn current() -> Option<Self> {
        match Level::current() {
            Level::Amx(_, amx) => Some(amx),
            _ => None,
        }
    }

    /// Runs `body`, compiled for AVX-512 and with the registers set up. They are released afterwards,
    /// since another library on this thread may want other shapes, and a thread that holds them is
    /// slower to switch.
    #[inline(always)]
    pub(crate) fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        // SAFETY: `detect` found the instructions, and the compiler does not use these registers.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &WHOLE_TILES, options(readonly, nostack)) };
        let result = self.0.enable(body);
        // SAFETY: the same.
        unsafe { asm!("tilerelease", options(nomem, nostack)) };
        result
    }
}

/// Rows of words, `stride` words apart.
#[derive(Clone, Copy)]
pub(crate) struct Strided {
    pub(crate) start: *mut f32,
    pub(crate) stride: usize,
}

/// Two tiles of rows times two tiles of columns. The rows stream past, so they are kept from pushing the
/// columns out of the first-level cache.
macro_rules! multiply {
    ($instruction:literal, $rows:expr, $cols:expr) => {
        asm!(
            "tileloaddt1 tmm4, [{0} + 4 * {1}]",
            "tileloadd tmm6, [{4} + 4 * {5}]",
            concat!($instruction, " tmm0, tmm4, tmm6"),
            "tileloadd tmm7, [{6} + 4 * {7}]",
            concat!($instruction, " tmm1, tmm4, tmm7"),
            "tileloaddt1 tmm5, [{2} + 4 * {3}]",
            concat!($instruction, " tmm2, tmm5, tmm6"),
            concat!($instruction, " tmm3, tmm5, tmm7"),
            in(reg) $rows[0].start, in(reg) $rows[0].stride,
            in(reg) $rows[1].start, in(reg) $rows[1].stride,
            in(reg) $cols[0].start, in(reg) $cols[0].stride,
            in(reg) $cols[1].start, in(reg) $cols[1].stride,
            options(readonly, nostack),
        )
    };
}

/// Loads or stores the four registers of sums, as one block of 32 by 32.
macro_rules! move_sums {
    ($block:expr; $($instruction:literal),*) => {
        asm!(
            $($instruction,)*
            top = in(reg) $block.start,
            bottom = in(reg) $block.start.add(LANES * $block.stride),
            row = in(reg) $block.stride * size_of::<f32>(),
            options(nostack),
        )
    };
}

/// # Safety
/// These are for use inside [`Amx::enable`]. A block of sums must have 32 by 32 words, and a tile 16 by 16.
impl Amx {
    /// Starts from the sums in a block, or from zeros.
    #[inline(always)]
    pub(crate) unsafe fn start_sums(self, from: Option<Strided>) {
        // SAFETY: promised by the caller.
        unsafe {
            match from {
                Some(block) => move_sums!(block;
                    "tileloadd tmm0, [{top} + {row}]",
                    "tileloadd tmm1, [{top} + {row} + 64]",
                    "tileloadd tmm2, [{bottom} + {row}]",
                    "tileloadd tmm3, [{bottom} + {row} + 64]"
                ),
                None => asm!(
                    "tilezero tmm0",
                    "tilezero tmm1",
                    "tilezero tmm2",
                    "tilezero tmm3",
                    options(nomem, nostack)
                ),
            }
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn store_sums(self, block: Strided) {
        // SAFETY: promised by the caller.
        unsafe {
            move_sums!(block;
                "tilestored [{top} + {row}], tmm0",
                "tilestored [{top} + {row} + 64], tmm1",
                "tilestored [{bottom} + {row}], tmm2",
                "tilestored [{bottom} + {row} + 64], tmm3"
            );
        }
    }

    /// Adds two tiles of rows times two tiles of columns to the sums, for words of two bf16.
    #[inline(always)]
    pub(crate) unsafe fn multiply_bf16(self, rows: [Strided; 2], cols: [Strided; 2]) {
        // SAFETY: promised by the caller.
        unsafe { multiply!("tdpbf16ps", rows, cols) }
    }
}

/// Linux lets a process use the registers only after it has asked.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes no pointer.
    unsafe {
        libc::syscall(
            libc::SYS_arch_prctl,
            ARCH_REQ_XCOMP_PERM,
            XFEATURE_XTILEDATA,
        ) == 0
    }
}

/// The kernels have run on AMX only under Linux.
#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

/// Only for use inside [`Amx::enable`].
impl Int8Tile for Amx {
    type S = Avx512;
    const BIASES_TOKENS: bool = false;

    #[inline(always)]
    fn vectors(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn multiply(
        self,
        x: &[Tile],
        weights: &[Tile],
        _: [usize; 2],
        sums: &mut Sums,
        mut meanwhile: impl FnMut(usize),
    ) {
        assert_eq!(x.len(), weights.len());
        let len = x.len() / 2;
        let share = TILE_LINES.div_ceil(len);
        let strided = |tile: &Tile| Strided {
            start: tile.as_ptr().cast_mut().cast(),
            stride: LANES,
        };
        // SAFETY: the tiles and the block of sums are whole.
        unsafe {
            self.start_sums(None);
            for tile in 0..len {
                let rows = [strided(&x[tile]), strided(&x[len + tile])];
                let cols = [strided(&weights[tile]), strided(&weights[len + tile])];
                multiply!("tdpbssd", rows, cols);
                for line in tile * share..TILE_LINES.min((tile + 1) * share) {
                    meanwhile(line);
                }
            }
            self.store_sums(Strided {
                start: sums.0.as_mut_ptr().cast(),
                stride: TILE_LINES,
            });
        }
    }
}
