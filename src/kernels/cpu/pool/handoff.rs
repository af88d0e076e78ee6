//! How a job passes from its caller to the workers, and their writes back to the caller.
//!
//! `.ci/loom` builds this file with loom's atomics, and tries it in every order of the threads' steps.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use crossbeam_utils::CachePadded;

use super::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicUsize, fence};

pub(super) struct Job<'a> {
    pub(super) tasks: usize,
    /// It must not unwind.
    pub(super) body: &'a (dyn Fn(usize) + Sync),
}

/// Holds one job at a time. Idle workers poll `unclaimed`, and the caller polls `unfinished`, so each
/// has a cache line to itself.
#[derive(Default)]
pub(super) struct Handoff {
    busy: AtomicBool,
    job: AtomicPtr<Job<'static>>,
    /// Below zero after several threads have reached for the last task.
    unclaimed: CachePadded<AtomicIsize>,
    unfinished: CachePadded<AtomicUsize>,
    sleepers: AtomicUsize,
}

impl Handoff {
    /// Shares `job` with the workers, and returns when all its tasks have finished. It calls `wake` if a
    /// worker may be asleep, and `pause` while it waits. Neither may unwind.
    pub(super) fn run(&self, job: &Job, wake: impl FnOnce(), mut pause: impl FnMut()) {
        // A second caller, or a task that calls in again, does its own work.
        if self.busy.swap(true, Acquire) {
            return (0..job.tasks).for_each(job.body);
        }
        self.job
            .store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
        self.unfinished.store(job.tasks, Relaxed);
        self.unclaimed.swap(job.tasks.cast_signed(), AcqRel);
        // With the fence in `sleep`: either this sees the sleeper, or the sleeper sees the tasks.
        fence(SeqCst);
        if self.sleepers.load(Relaxed) > 0 {
            wake();
        }
        self.run_tasks();
        while self.unfinished.load(Acquire) > 0 {
            pause();
        }
        self.busy.store(false, Release);
    }

    pub(super) fn has_tasks(&self) -> bool {
        self.unclaimed.load(Relaxed) > 0
    }

    /// Runs tasks until none is left, and only then counts them as finished, in one write.
    pub(super) fn run_tasks(&self) {
        let mut finished = 0;
        while let Some(unclaimed) = self.claim() {
            // SAFETY: the claim belongs to the job that was published before it, and `run` keeps that
            // job alive until this task is counted as finished below.
            let job = unsafe { &*self.job.load(Relaxed) };
            (job.body)(job.tasks - unclaimed);
            finished += 1;
        }
        if finished > 0 {
            self.unfinished.fetch_sub(finished, Release);
        }
    }

    /// Takes a task if there is one, and returns how many there were. A subtraction cannot fail, where
    /// a compare-and-swap has all threads but one try again.
    fn claim(&self) -> Option<usize> {
        if !self.has_tasks() {
            return None;
        }
        let unclaimed = self.unclaimed.fetch_sub(1, AcqRel);
        (unclaimed > 0).then_some(unclaimed.cast_unsigned())
    }

    /// Calls `park`, unless there are tasks for which no `wake` will come.
    pub(super) fn sleep(&self, park: impl FnOnce()) {
        self.sleepers.fetch_add(1, Relaxed);
        fence(SeqCst);
        if !self.has_tasks() {
            park();
        }
        self.sleepers.fetch_sub(1, Relaxed);
    }
}
