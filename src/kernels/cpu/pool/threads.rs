//! The threads that kernels run on.
//!
//! A decoded token is some 250 parallel loops of about 20 microseconds, and waking a sleeping
//! thread takes as long as one of them. So a worker spins briefly, then yields, and sleeps only
//! when no work has come for a while. Tasks are claimed one at a time and the caller claims them
//! too, so a worker that has lost its core holds nobody up.

use std::any::Any;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crossbeam_utils::CachePadded;

use super::read_ahead;
use crate::device::threads;

const SPINS: usize = 256;
const STAY_AWAKE: Duration = Duration::from_millis(2);

static POOL: Pool = Pool::new();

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
    POOL.run(&Job { tasks, body: &body }, threads());
}

struct Job<'a> {
    tasks: usize,
    body: &'a (dyn Fn(usize) + Sync),
}

/// Runs one job at a time. Idle workers poll `unclaimed`, and the caller polls `unfinished`, so each
/// has a cache line to itself.
struct Pool {
    busy: AtomicBool,
    job: AtomicPtr<Job<'static>>,
    /// Below zero after several threads have reached for the last task.
    unclaimed: CachePadded<AtomicIsize>,
    unfinished: CachePadded<AtomicUsize>,
    sleepers: AtomicUsize,
    /// What the first task to panic panicked with.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    workers: OnceLock<Vec<Thread>>,
}

/// Keeps a job alive until its last task has finished, even if the caller unwinds, and then frees
/// the pool.
struct Published<'a>(&'a Pool);

impl Drop for Published<'_> {
    fn drop(&mut self) {
        self.0.finish_job();
        self.0.busy.store(false, Release);
    }
}

impl Pool {
    const fn new() -> Self {
        Self {
            busy: AtomicBool::new(false),
            job: AtomicPtr::new(std::ptr::null_mut()),
            unclaimed: CachePadded::new(AtomicIsize::new(0)),
            unfinished: CachePadded::new(AtomicUsize::new(0)),
            sleepers: AtomicUsize::new(0),
            panic: Mutex::new(None),
            workers: OnceLock::new(),
        }
    }

    /// `threads` counts the caller, and must be the same in every call.
    fn run(&'static self, job: &Job, threads: usize) {
        // A second caller, or a task that calls in again, does its own work.
        if job.tasks < 2 || threads == 1 || self.busy.swap(true, Acquire) {
            return (0..job.tasks).for_each(job.body);
        }
        let published = Published(self);
        let workers = self.workers.get_or_init(|| self.start_workers(threads));
        self.job
            .store(std::ptr::from_ref(job).cast_mut().cast(), Relaxed);
        self.unfinished.store(job.tasks, Relaxed);
        self.unclaimed.store(job.tasks.cast_signed(), SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            // The caller takes one task itself.
            workers.iter().take(job.tasks - 1).for_each(Thread::unpark);
        }
        self.finish_job();
        let panic = self
            .panic
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        drop(published);
        if let Some(payload) = panic {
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

    /// Takes tasks while there are any, then waits for those that others took.
    fn finish_job(&self) {
        let finished = || self.unfinished.load(Acquire) == 0;
        self.run_tasks();
        while !finished() && !spin_until(finished) {
            thread::yield_now();
        }
    }

    /// Runs tasks until none is left, and only then counts them as finished, in one write.
    fn run_tasks(&self) {
        let mut finished = 0;
        while let Some(unclaimed) = self.claim() {
            // SAFETY: the claim belongs to the job that was published before it, and `Published` keeps
            // that job alive until this task is counted as finished below.
            let job = unsafe { &*self.job.load(Relaxed) };
            let task = AssertUnwindSafe(|| (job.body)(job.tasks - unclaimed));
            if let Err(payload) = catch_unwind(task) {
                let mut first = self.panic.lock().unwrap_or_else(PoisonError::into_inner);
                first.get_or_insert(payload);
            }
            finished += 1;
        }
        if finished > 0 {
            self.unfinished.fetch_sub(finished, Release);
        }
    }

    /// Takes a task if there is one, and returns how many there were. A subtraction cannot fail, where
    /// a compare-and-swap has all threads but one try again.
    fn claim(&self) -> Option<usize> {
        if self.unclaimed.load(Relaxed) <= 0 {
            return None;
        }
        let unclaimed = self.unclaimed.fetch_sub(1, AcqRel);
        (unclaimed > 0).then_some(unclaimed.cast_unsigned())
    }

    fn work(&self, index: usize) {
        INDEX.set(index);
        loop {
            self.run_tasks();
            self.wait_for_work();
        }
    }

    fn wait_for_work(&self) {
        let idle = Instant::now();
        while !spin_until(|| self.unclaimed.load(Relaxed) > 0) {
            if idle.elapsed() < STAY_AWAKE {
                thread::yield_now();
                continue;
            }
            self.sleepers.fetch_add(1, SeqCst);
            if self.unclaimed.load(SeqCst) <= 0 {
                thread::park();
            }
            self.sleepers.fetch_sub(1, SeqCst);
            return;
        }
    }
}

fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        if !read_ahead::step() {
            std::hint::spin_loop();
        }
        done()
    })
}

/// Each test has a pool of its own, so no other test can make it busy and the machine's cores do
/// not matter.
#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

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
        pool.run(
            &Job {
                tasks: THREADS,
                body: &body,
            },
            THREADS,
        );
    }

    fn assert_all_threads_work(pool: &'static Pool) {
        let seen = Mutex::new(BTreeSet::new());
        on_every_thread(pool, || _ = seen.lock().unwrap().insert(thread_index()));
        assert_eq!(seen.into_inner().unwrap(), BTreeSet::from([0, 1, 2]));
    }

    #[test]
    fn workers_take_tasks_and_wake_from_sleep() {
        static POOL: Pool = Pool::new();
        assert_all_threads_work(&POOL);
        while POOL.sleepers.load(SeqCst) < THREADS - 1 {
            thread::sleep(STAY_AWAKE);
        }
        assert_all_threads_work(&POOL);
    }

    #[test]
    fn a_workers_panic_reaches_the_caller_with_its_message() {
        static POOL: Pool = Pool::new();
        let fail = || assert!(thread_index() != 2, "worker two failed");
        let payload = catch_unwind(|| on_every_thread(&POOL, fail)).unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&"worker two failed"));
        assert_all_threads_work(&POOL);
    }

    #[test]
    fn every_task_runs_once_with_rival_callers() {
        static POOL: Pool = Pool::new();
        let caller = || {
            for tasks in (0..2000).map(|round| round % 9) {
                let counts: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                let body = |task: usize| _ = counts[task].fetch_add(1, Relaxed);
                POOL.run(&Job { tasks, body: &body }, THREADS);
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
