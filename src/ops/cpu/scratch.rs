//! Per-thread working memory, aligned to cache lines and reused from call to call.

use std::cell::Cell;

use super::simd::LANES;

thread_local! {
    static SPARE: Cell<Vec<f32>> = const { Cell::new(Vec::new()) };
}

/// Lends one buffer of each size. They hold whatever an earlier kernel left, NaN included.
pub(super) fn with_scratch<const N: usize, T>(sizes: [usize; N], body: impl FnOnce([&mut [f32]; N]) -> T) -> T {
    let needed = sizes.iter().map(|size| size.next_multiple_of(LANES)).sum::<usize>() + LANES;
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
