//! Buffers that the tasks of a job write side by side.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::threads::run;

/// Below this many values, a pass over memory is over before a second thread could help.
const GRAIN: usize = 1 << 14;

/// How many rows of `width` values make one task. It depends on the shape alone.
pub(crate) fn rows_per_task(width: usize) -> usize {
    GRAIN.div_ceil(width.max(1))
}

/// Splits `N` equally long buffers into the same blocks of whole rows, and gives `body` each
/// block's range and parts.
pub(crate) fn for_blocks<const N: usize>(
    buffers: [&mut [f32]; N],
    width: usize,
    body: impl Fn(Range<usize>, [&mut [f32]; N]) + Sync,
) {
    let len = buffers[0].len();
    let buffers = buffers.map(Shared::new);
    each_block(len, width, |range| {
        // SAFETY: the ranges of different tasks do not overlap.
        let parts = buffers.map(|buffer| unsafe { buffer.slice(range.start, range.len()) });
        body(range, parts);
    });
}

/// Gives `body` the range of each block of whole rows, in `len` values.
pub(crate) fn each_block(len: usize, width: usize, body: impl Fn(Range<usize>) + Sync) {
    let block = rows_per_task(width) * width.max(1);
    run(len.div_ceil(block), |task| {
        body(task * block..len.min((task + 1) * block));
    });
}

/// [`for_blocks`] on `N` new buffers of `len` zeros. Each task clears its own block, so that no
/// thread waits for that and the block is then in the right cache.
pub(crate) fn new_blocks<const N: usize>(
    len: usize,
    width: usize,
    body: impl Fn(Range<usize>, [&mut [f32]; N]) + Sync,
) -> [Vec<f32>; N] {
    // SAFETY: every block is cleared.
    unsafe { write_blocks(len, width, |range, parts| body(range, parts.map(clear))) }
}

fn clear(values: &mut [MaybeUninit<f32>]) -> &mut [f32] {
    values.fill(MaybeUninit::new(0.0));
    // SAFETY: each has just been written.
    unsafe { values.assume_init_mut() }
}

/// [`new_blocks`] without the clearing.
///
/// # Safety
/// `body` must write every value.
pub(crate) unsafe fn write_blocks<const N: usize>(
    len: usize,
    width: usize,
    body: impl Fn(Range<usize>, [&mut [MaybeUninit<f32>]; N]) + Sync,
) -> [Vec<f32>; N] {
    let mut buffers = [(); N].map(|()| Vec::with_capacity(len));
    let spare = buffers.each_mut().map(|buffer| Shared::spare(buffer, len));
    each_block(len, width, |range| {
        // SAFETY: the ranges of different tasks do not overlap.
        let parts = spare.map(|buffer| unsafe { buffer.unwritten(range.start, range.len()) });
        body(range, parts);
    });
    for buffer in &mut buffers {
        // SAFETY: promised by the caller.
        unsafe { buffer.set_len(len) };
    }
    buffers
}

/// Zeros that all threads have cleared together.
pub(crate) fn zeros(len: usize) -> Vec<f32> {
    let [zeros] = new_blocks(len, 1, |_, _| {});
    zeros
}

/// Gives `body` each item, as a task of its own.
#[cfg(feature = "text")]
pub(crate) fn for_each<T: Send>(items: &mut [T], body: impl Fn(&mut T) + Sync) {
    let items = Vec::from_iter(items.iter_mut().map(std::sync::Mutex::new));
    run(items.len(), |task| {
        body(&mut items[task].lock().expect("no other task takes it"))
    });
}

/// A buffer that several tasks write, each to its own part.
#[derive(Clone, Copy)]
pub(crate) struct Shared<'a> {
    start: *mut f32,
    len: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: all access goes through `unsafe` code that promises not to overlap with any other.
unsafe impl Sync for Shared<'_> {}

impl<'a> Shared<'a> {
    pub(crate) fn new(buffer: &'a mut [f32]) -> Self {
        Self {
            start: buffer.as_mut_ptr(),
            len: buffer.len(),
            borrow: PhantomData,
        }
    }

    /// The room for `len` values after those of `buffer`. They are uninitialized, so
    /// [`Shared::slice`] may take only those that have been written.
    pub(crate) fn spare(buffer: &'a mut Vec<f32>, len: usize) -> Self {
        Self {
            start: buffer.spare_capacity_mut()[..len].as_mut_ptr().cast(),
            len,
            borrow: PhantomData,
        }
    }

    /// The address of `len` values at `offset`, checked against the buffer's end.
    #[inline(always)]
    pub(crate) fn span(self, offset: usize, len: usize) -> *mut f32 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.wrapping_add(offset)
    }

    /// # Safety
    /// These values must be initialized, and nothing else may touch them while the slice lives.
    #[inline(always)]
    pub(crate) unsafe fn slice(self, offset: usize, len: usize) -> &'a mut [f32] {
        // SAFETY: `span` checks the bounds, and the caller promises sole access.
        unsafe { std::slice::from_raw_parts_mut(self.span(offset, len), len) }
    }

    /// [`Shared::slice`] after setting the values, which may be uninitialized, to zero.
    ///
    /// # Safety
    /// Nothing else may touch them while the slice lives.
    pub(crate) unsafe fn cleared(self, offset: usize, len: usize) -> &'a mut [f32] {
        // SAFETY: promised by the caller.
        clear(unsafe { self.unwritten(offset, len) })
    }

    /// [`Shared::slice`] for values that may be uninitialized.
    ///
    /// # Safety
    /// Nothing else may touch them while the slice lives, and it must not uninitialize any.
    #[inline(always)]
    pub(crate) unsafe fn unwritten(self, offset: usize, len: usize) -> &'a mut [MaybeUninit<f32>] {
        // SAFETY: `span` checks the bounds, and the caller promises sole access.
        unsafe { std::slice::from_raw_parts_mut(self.span(offset, len).cast(), len) }
    }
}
