//! Memory for kernels: working space that each thread reuses, aligned to cache lines, and large
//! results.

use std::cell::Cell;

use super::simd::LANES;

thread_local! {
    static SPARE: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

/// Lends one buffer of each size. They hold whatever an earlier kernel left, NaN included.
pub(super) fn with_scratch<const N: usize, T>(
    sizes: [usize; N],
    body: impl FnOnce([&mut [f32]; N]) -> T,
) -> T {
    let needed = sizes
        .iter()
        .map(|size| size.next_multiple_of(LANES))
        .sum::<usize>()
        + LANES;
    let mut memory = SPARE.take();
    if memory.len() < needed {
        memory = vec![0.0; needed];
    }
    let skip = memory.as_ptr().align_offset(64).min(LANES);
    let mut rest = &mut memory[skip..];
    let result = body(sizes.map(|size| {
        let (buffer, after) = std::mem::take(&mut rest).split_at_mut(size.next_multiple_of(LANES));
        rest = after;
        &mut buffer[..size]
    }));
    SPARE.set(memory);
    result
}

/// Asks Linux for huge pages under a large buffer that is still untouched. Small pages take longer to
/// fault in than to fill.
pub(super) fn on_huge_pages(buffer: Vec<f32>) -> Vec<f32> {
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE: usize = 1 << 21;
        let (start, size) = (buffer.as_ptr(), buffer.capacity() * size_of::<f32>());
        if size >= 2 * HUGE_PAGE {
            let first = start.map_addr(|address| address.next_multiple_of(HUGE_PAGE));
            let bytes = (start.addr() + size - first.addr()) / HUGE_PAGE * HUGE_PAGE;
            // SAFETY: the pages lie inside `buffer`, and the advice changes no content. A refusal
            // costs only speed.
            unsafe { libc::madvise(first.cast_mut().cast(), bytes, libc::MADV_HUGEPAGE) };
        }
    }
    buffer
}
