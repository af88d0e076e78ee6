//! Asking for memory ahead of its use. Any address is allowed.

macro_rules! prefetcher {
    ($(#[$doc:meta])* $name:ident, $x86_hint:ident, $arm_hint:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub(crate) fn $name<T>(address: *const T) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch never faults, and SSE is part of x86-64.
            unsafe {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::$x86_hint }>(address.cast());
            }
            #[cfg(target_arch = "aarch64")]
            // SAFETY: a prefetch never faults.
            unsafe {
                std::arch::asm!(
                    concat!("prfm ", $arm_hint, ", [{}]"),
                    in(reg) address,
                    options(readonly, nostack, preserves_flags),
                );
            }
            let _ = address;
        }
    };
}

prefetcher! {
    /// Asks for a line in the second-level cache, which can wait for more of them at once than the
    /// first.
    prefetch, _MM_HINT_T1, "pldl2keep"
}

prefetcher! {
    /// Asks for a line in the first-level cache.
    prefetch_near, _MM_HINT_T0, "pldl1keep"
}
