//! Which instruction set the kernels use.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::portable;
#[cfg(target_arch = "x86_64")]
use super::{Int8Dot, amx, avx2, avx512};
#[cfg(target_arch = "aarch64")]
use super::{i8mm, neon};

/// A set of f32 vectors, with any extension of it that speeds up matmuls in a narrower type.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Level {
    #[cfg(target_arch = "x86_64")]
    Amx(avx512::Avx512, amx::Amx),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    I8mm(neon::Neon, i8mm::I8mm),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Portable(portable::Portable),
}

/// An index into [`Level::available`].
static CHOSEN: AtomicUsize = AtomicUsize::new(0);

impl Level {
    /// What this processor can run, best first.
    pub(crate) fn available() -> &'static [Level] {
        static LEVELS: std::sync::LazyLock<Vec<Level>> = std::sync::LazyLock::new(|| {
            let levels = [
                #[cfg(target_arch = "x86_64")]
                avx512::Avx512::detect()
                    .and_then(|base| Some(Level::Amx(base, amx::Amx::detect()?))),
                #[cfg(target_arch = "x86_64")]
                avx512::Avx512::detect().map(Level::Avx512),
                #[cfg(target_arch = "x86_64")]
                avx2::AvxVnni::detect().map(|set| Level::AvxVnni(set.simd())),
                #[cfg(target_arch = "x86_64")]
                avx2::Avx2::detect().map(Level::Avx2),
                #[cfg(target_arch = "aarch64")]
                neon::Neon::detect()
                    .and_then(|base| Some(Level::I8mm(base, i8mm::I8mm::detect()?))),
                #[cfg(target_arch = "aarch64")]
                neon::Neon::detect().map(Level::Neon),
                Some(Level::Portable(portable::Portable)),
            ];
            levels.into_iter().flatten().collect()
        });
        &LEVELS
    }

    pub(crate) fn current() -> Level {
        Self::available()[CHOSEN.load(Ordering::Relaxed)]
    }

    /// Switches every kernel to the named level. Returns false if this processor lacks it.
    pub(crate) fn choose(name: &str) -> bool {
        let found = Self::available()
            .iter()
            .position(|level| level.name() == name);
        found
            .inspect(|&index| CHOSEN.store(index, Ordering::Relaxed))
            .is_some()
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Amx(..) => "amx",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(_) => "avx-vnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::I8mm(..) => "i8mm",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable(_) => "portable",
        }
    }

    pub(crate) fn is_amx(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Amx(..) => true,
            _ => false,
        }
    }

    /// From how many places at once a core reads memory fastest. AMD's do best in one run.
    pub(crate) fn memory_streams(self) -> usize {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Amx(set, _) | Self::Avx512(set) if !set.is_amd() => 4,
            _ => 1,
        }
    }

    /// Runs `test` at each level. The level is the whole process's, so such tests take turns.
    #[cfg(test)]
    pub(crate) fn each(mut test: impl FnMut(Level)) {
        static TURN: std::sync::Mutex<()> = std::sync::Mutex::new(());
        let _turn = TURN
            .lock()
            .unwrap_or_else(std::sync::PoisonError::into_inner);
        // The best comes last, and stays.
        for &level in Self::available().iter().rev() {
            assert!(Self::choose(level.name()));
            test(level);
        }
    }
}
