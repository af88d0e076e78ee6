//! Sixteen f32 lanes on every processor, with the instruction set chosen at run time.
//!
//! A kernel is written once against [`Simd`] and run through [`simd!`]. The width is the same
//! everywhere (AVX2 uses two registers, NEON four), so no data layout depends on the processor.
//! `pulp` has the same shape but no widening loads from bf16, f16 or i8, which are most of what a
//! projection does.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;
mod vector;

use std::sync::atomic::{AtomicUsize, Ordering};

pub(crate) use vector::{LANES, Simd};

macro_rules! prefetcher {
    ($(#[$doc:meta])* $name:ident, $hint:ident) => {
        $(#[$doc])*
        #[inline(always)]
        pub(crate) fn $name<T>(address: *const T) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch never faults, and SSE is part of x86-64.
            unsafe {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::$hint }>(address.cast());
            }
            #[cfg(not(target_arch = "x86_64"))]
            let _ = address;
        }
    };
}

prefetcher! {
    /// Asks for a line in the second-level cache, which can wait for more of them at once than the
    /// first. Any address is allowed.
    prefetch, _MM_HINT_T1
}

prefetcher! {
    /// Asks for a line in the first-level cache.
    prefetch_near, _MM_HINT_T0
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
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
                avx512::Avx512::detect().map(Level::Avx512),
                #[cfg(target_arch = "x86_64")]
                avx2::Avx2::detect().map(Level::Avx2),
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
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            Self::Portable(_) => "portable",
        }
    }
}

/// Runs `body` with `s` bound to the current instruction set. Whatever it calls with `s` must be
/// `#[inline(always)]`.
macro_rules! simd {
    ($s:ident => $body:expr) => {
        match $crate::kernels::cpu::simd::Level::current() {
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::cpu::simd::Level::Avx512($s) => $s.enable(
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::cpu::simd::Level::Avx2($s) => $s.enable(
                #[inline(always)]
                || $body,
            ),
            $crate::kernels::cpu::simd::Level::Portable($s) => $body,
        }
    };
}

/// Runs `body` with `at` bound to each range of sixteen below `len`, and then to the remainder.
/// The body is compiled twice, so the main loop has no test for a short range.
macro_rules! each_vector {
    ($at:ident in $len:expr => $body:expr) => {{
        let len: usize = $len;
        let lanes = $crate::kernels::cpu::simd::LANES;
        for index in 0..len / lanes {
            let $at = || index * lanes..index * lanes + lanes;
            $body;
        }
        if len % lanes != 0 {
            let $at = || len - len % lanes..len;
            $body;
        }
    }};
}

pub(crate) use {each_vector, simd};
