//! Keeps memory busy between the matmuls of a decoded token.
//!
//! While one thread runs the small ops between two matmuls, the others have nothing to do. Every
//! token reads the same weights in the same order, so each thread remembers which of its parts came
//! after which, and spends the wait pulling the next one into its cache. A wrong guess, even of
//! freed memory, costs nothing but the wait.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use crate::kernels::cpu::simd::prefetch;

/// The most that is read ahead: half of a usual second-level cache.
const BYTES: usize = 1 << 19;
/// Cache lines per [`step`], few enough that new work is still seen at once.
const LINES: usize = 8;
/// More matmuls than a model has. Beyond it, the parts are those of models that are gone.
const REMEMBERED: usize = 1 << 13;

#[derive(Default)]
struct History {
    /// From the start of each part to the part that last followed it.
    next: BTreeMap<usize, Range<usize>>,
    latest: usize,
    /// What is still to be asked for.
    expected: Range<usize>,
}

thread_local! {
    static HISTORY: RefCell<History> = RefCell::default();
}

/// Says that this thread is about to read these addresses.
pub(crate) fn note(part: Range<usize>) {
    HISTORY.with_borrow_mut(
        |History {
             next,
             latest,
             expected,
         }| {
            if next.len() >= REMEMBERED {
                next.clear();
            }
            next.insert(
                std::mem::replace(latest, part.start),
                part.start..part.end.min(part.start + BYTES),
            );
            *expected = next.get(latest).cloned().unwrap_or_default();
        },
    );
}

/// Asks for a little more of what is expected next. Returns false if there is nothing to ask for.
pub(super) fn step() -> bool {
    HISTORY.with_borrow_mut(|History { expected, .. }| {
        let lines = expected.len().div_ceil(64).min(LINES);
        (0..lines).for_each(|line| {
            prefetch(std::ptr::without_provenance::<u8>(
                expected.start + 64 * line,
            ))
        });
        expected.start += 64 * lines;
        lines > 0
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_second_round_expects_what_followed_in_the_first() {
        let short = 4096..4096 + 64 * LINES + 1;
        let long = 1 << 20..1 << 30;
        let steps_after = |part: &Range<usize>| {
            note(part.clone());
            (0..).take_while(|_| step()).count()
        };
        assert_eq!(
            [&short, &long, &short, &long].map(steps_after),
            [0, 0, BYTES / 64 / LINES, 2]
        );
    }
}
