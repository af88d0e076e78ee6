//! The threads that kernels run on.
//!
//! A decoded token is some 250 parallel loops of about 20 microseconds, and waking a sleeping
//! thread takes as long as one of them. So a worker spins briefly, then yields, and sleeps only
//! when no work has come for a while. Tasks are claimed one at a time and the caller claims them
//! too, so a worker that has lost its core holds nobody up.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{LazyLock, Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::handoff::{Handoff, Job};
use super::{read_ahead, trace};
use crate::device::threads;

const SPINS: usize = 256;
const STAY_AWAKE: Duration = Duration::from_millis(2);

static POOL: LazyLock<Pool> = LazyLock::new(Pool::default);

thread_local! {
    static INDEX: Cell<usize> = const { Cell::new(0) };
}

/// A worker's number, from 1 and below [`threads`]. Any other thread has 0.
pub(crate) fn thread_index() -> usize {
    INDEX.get()
}

/// Calls `body` once for each index below `tasks`, lowest first, and returns when all calls have.
/// A panic in a task goes on in the caller, with its message.
pub(crate) fn run(tasks: usize, body: impl Fn(usize) + Sync) {
    if trace::is_on() {
        trace::run(tasks, &body);
    } else {
        POOL.run(tasks, &body, threads());
    }
}

#[derive(Default)]
struct Pool {
    handoff: Handoff,
    workers: OnceLock<Vec<Thread>>,
}

impl Pool {
    /// `threads` counts the caller, and must be the same in every call.
    fn run(&'static self, tasks: usize, body: &(dyn Fn(usize) + Sync), threads: usize) {
        if tasks < 2 || threads == 1 {
            return (0..tasks).for_each(body);
        }
        let workers = self.workers.get_or_init(|| self.start_workers(threads));
        let first_panic = Mutex::new(None);
        let body = &|task| {
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| body(task))) {
                let mut first = first_panic.lock().unwrap_or_else(PoisonError::into_inner);
                first.get_or_insert(payload);
            }
        };
        // The caller takes one task itself.
        let wake = || workers.iter().take(tasks - 1).for_each(Thread::unpark);
        let mut pauses = 0;
        self.handoff
            .run(&Job { tasks, body }, wake, || pause(&mut pauses));
        if let Ok(Some(payload)) = first_panic.into_inner() {
            resume_unwind(payload);
        }
    }

    fn start_workers(&'static self, threads: usize) -> Vec<Thread> {
        let mut workers = Vec::new();
        for index in 1..threads {
            let builder = thread::Builder::new().name("rotary-kernel".into());
            // A worker that cannot start only leaves more tasks to the others.
            if let Ok(handle) = builder.spawn(move || self.work(index)) {
                workers.push(handle.thread().clone());
            }
        }
        workers
    }

    fn work(&self, index: usize) {
        INDEX.set(index);
        loop {
            self.handoff.run_tasks();
            self.wait_for_work();
        }
    }

    fn wait_for_work(&self) {
        let (idle, mut pauses) = (Instant::now(), 0);
        while !self.handoff.has_tasks() {
            pause(&mut pauses);
            if pauses.is_multiple_of(SPINS) && idle.elapsed() > STAY_AWAKE {
                return self.handoff.sleep(thread::park);
            }
        }
    }
}

/// One turn of a wait, after `count` others. macOS lowers the priority of a thread that yields, so there
/// it only spins.
fn pause(count: &mut usize) {
    *count += 1;
    if count.is_multiple_of(SPINS) && !cfg!(target_os = "macos") {
        thread::yield_now();
    } else if !read_ahead::step() {
        std::hint::spin_loop();
    }
}

/// Each test has a pool of its own, so no other test can make it busy and the machine's cores do
/// not matter.
#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::{Relaxed, SeqCst};

    use super::*;

    const THREADS: usize = 3;

    /// Runs one task on each thread: none can end until all have begun.
    fn on_every_thread(pool: &'static Pool, task: impl Fn() + Sync) {
        let begun = AtomicUsize::new(0);
        let deadline = Instant::now() + Duration::from_secs(60);
        let body = |_| {
            begun.fetch_add(1, SeqCst);
            while begun.load(SeqCst) < THREADS {
                assert!(Instant::now() < deadline, "a worker never came");
                thread::yield_now();
            }
            task();
        };
        pool.run(THREADS, &body, THREADS);
    }

    fn assert_all_threads_work(pool: &'static Pool) {
        let seen = Mutex::new(BTreeSet::new());
        on_every_thread(pool, || _ = seen.lock().unwrap().insert(thread_index()));
        assert_eq!(seen.into_inner().unwrap(), BTreeSet::from([0, 1, 2]));
    }

    #[test]
    fn workers_take_tasks_and_wake_from_sleep() {
        static POOL: LazyLock<Pool> = LazyLock::new(Pool::default);
        assert_all_threads_work(&POOL);
        thread::sleep(50 * STAY_AWAKE);
        assert_all_threads_work(&POOL);
    }

    #[test]
    fn a_workers_panic_reaches_the_caller_with_its_message() {
        static POOL: LazyLock<Pool> = LazyLock::new(Pool::default);
        let fail = || assert!(thread_index() != 2, "worker two failed");
        let payload = catch_unwind(|| on_every_thread(&POOL, fail)).unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&"worker two failed"));
        assert_all_threads_work(&POOL);
    }

    #[test]
    fn every_task_runs_once_with_rival_callers() {
        static POOL: LazyLock<Pool> = LazyLock::new(Pool::default);
        let caller = || {
            for tasks in (0..2000).map(|round| round % 9) {
                let counts: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                let body = |task: usize| _ = counts[task].fetch_add(1, Relaxed);
                POOL.run(tasks, &body, THREADS);
                assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| {
            scope.spawn(caller);
            scope.spawn(caller);
        });
        assert_all_threads_work(&POOL);
    }
}
