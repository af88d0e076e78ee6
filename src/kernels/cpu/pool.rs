//! The threads that kernels run on.
//!
//! A decoded token is some 250 parallel loops of about 20 microseconds, and waking a sleeping thread takes as long as
//! one of them. So a worker spins briefly, then yields, and sleeps only when no work has come for a while. Tasks are
//! claimed one at a time and the caller claims them too, so a worker that has lost its core holds nobody up.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::read_ahead;
pub(crate) use crate::device::threads;

const SPINS: usize = 256;
const STAY_AWAKE: Duration = Duration::from_millis(2);
/// Below this many values, a pass over memory is over before a second thread could help.
const GRAIN: usize = 1 << 14;

static BUSY: AtomicBool = AtomicBool::new(false);
static JOB: AtomicPtr<Job<'static>> = AtomicPtr::new(std::ptr::null_mut());
static UNCLAIMED: AtomicUsize = AtomicUsize::new(0);
static SLEEPERS: AtomicUsize = AtomicUsize::new(0);
static UNFINISHED: AtomicUsize = AtomicUsize::new(0);
static PANICKED: AtomicBool = AtomicBool::new(false);
static WORKERS: LazyLock<Vec<Thread>> = LazyLock::new(|| {
    // A worker that cannot start only leaves more tasks to the others.
    let start = |index| {
        thread::Builder::new()
            .name("rotary-kernel".into())
            .spawn(move || work(index))
            .ok()
    };
    (1..threads())
        .filter_map(start)
        .map(|handle| handle.thread().clone())
        .collect()
});

thread_local! {
    static INDEX: Cell<usize> = const { Cell::new(0) };
}

/// A worker's number, from 1 and below [`threads`]. Any other thread has 0.
pub(super) fn thread_index() -> usize {
    INDEX.get()
}

struct Job<'a> {
    tasks: usize,
    body: &'a (dyn Fn(usize) + Sync),
}

/// Calls `body` once for each index below `tasks`, lowest first, and returns when all calls have.
pub(crate) fn run(tasks: usize, body: impl Fn(usize) + Sync) {
    run_job(&Job { tasks, body: &body });
}

fn run_job(job: &Job) {
    // A second caller, or a task that calls in again, does its own work.
    if job.tasks < 2 || threads() == 1 || BUSY.swap(true, Acquire) {
        return (0..job.tasks).for_each(job.body);
    }
    let workers = &*WORKERS;
    JOB.store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
    UNFINISHED.store(job.tasks, Relaxed);
    UNCLAIMED.store(job.tasks, SeqCst);
    if SLEEPERS.load(SeqCst) > 0 {
        workers.iter().for_each(Thread::unpark);
    }
    while run_one_task() {}
    while !spin_until(|| UNFINISHED.load(Acquire) == 0) {
        thread::yield_now();
    }
    let panicked = PANICKED.swap(false, Relaxed);
    BUSY.store(false, Release);
    assert!(!panicked, "a kernel task panicked");
}

fn run_one_task() -> bool {
    let Ok(unclaimed) = UNCLAIMED.fetch_update(AcqRel, Acquire, |count| count.checked_sub(1))
    else {
        return false;
    };
    // SAFETY: the claim above belongs to the job that was published before it, and `run_job` keeps that job alive
    // until this task is counted as finished below.
    let job = unsafe { &*JOB.load(Relaxed) };
    if catch_unwind(AssertUnwindSafe(|| (job.body)(job.tasks - unclaimed))).is_err() {
        PANICKED.store(true, Relaxed);
    }
    UNFINISHED.fetch_sub(1, Release);
    true
}

fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        if !read_ahead::step() {
            std::hint::spin_loop();
        }
        done()
    })
}

fn work(index: usize) {
    INDEX.set(index);
    loop {
        while run_one_task() {}
        let idle = Instant::now();
        while !spin_until(|| UNCLAIMED.load(Relaxed) > 0) {
            if idle.elapsed() < STAY_AWAKE {
                thread::yield_now();
                continue;
            }
            SLEEPERS.fetch_add(1, SeqCst);
            if UNCLAIMED.load(SeqCst) == 0 {
                thread::park();
            }
            SLEEPERS.fetch_sub(1, SeqCst);
            break;
        }
    }
}

/// How many rows of `width` values make one task. It depends on the shape alone.
pub(crate) fn rows_per_task(width: usize) -> usize {
    GRAIN.div_ceil(width.max(1))
}

/// Splits `N` equally long buffers into the same blocks of whole rows, and gives `body` each block's range and parts.
pub(crate) fn for_blocks<const N: usize>(
    buffers: [&mut [f32]; N],
    width: usize,
    body: impl Fn(Range<usize>, [&mut [f32]; N]) + Sync,
) {
    let len = buffers[0].len();
    let block = rows_per_task(width) * width.max(1);
    let buffers = buffers.map(Shared::new);
    run(len.div_ceil(block), |task| {
        let range = task * block..len.min((task + 1) * block);
        // SAFETY: the ranges of different tasks do not overlap.
        body(
            range.clone(),
            buffers.map(|buffer| unsafe { buffer.slice(range.start, range.len()) }),
        );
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

    /// The address of `len` values at `offset`, checked against the buffer's end.
    #[inline(always)]
    pub(crate) fn span(self, offset: usize, len: usize) -> *mut f32 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.wrapping_add(offset)
    }

    /// # Safety
    /// Nothing else may touch this part while the slice lives.
    #[inline(always)]
    pub(crate) unsafe fn slice(self, offset: usize, len: usize) -> &'a mut [f32] {
        // SAFETY: `span` checks the bounds, and the caller promises sole access.
        unsafe { std::slice::from_raw_parts_mut(self.span(offset, len), len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_with_rival_callers_and_after_a_panic() {
        assert!(catch_unwind(|| run(8, |task| assert_ne!(task, 5))).is_err());
        let caller = || {
            for tasks in (0..2000).map(|round| round % 9) {
                let counts: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                run(tasks, |task| _ = counts[task].fetch_add(1, Relaxed));
                assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| {
            [scope.spawn(caller), scope.spawn(caller)].map(|handle| handle.join().unwrap())
        });
    }
}
