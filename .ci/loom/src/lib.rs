//! The pool's hand-off under loom, which fails on a data race, a deadlock or a wrong count.
#![cfg(test)]

#[path = "../../../src/kernels/cpu/pool/handoff.rs"]
mod handoff;

use std::sync::Arc;

use handoff::{Handoff, Job};
use loom::cell::UnsafeCell;
use loom::sync::{Notify, atomic};
use loom::thread;

/// Plain memory, so loom reports two accesses that the hand-off does not order.
struct Counts([UnsafeCell<usize>; 2]);

// SAFETY: that is what is checked.
unsafe impl Sync for Counts {}

/// Runs a job of two tasks, and checks that each ran once and that the caller sees its write.
fn run_job(handoff: &Handoff) {
    let counts = &Counts([0, 0].map(UnsafeCell::new));
    // SAFETY: loom checks each access before it happens.
    let body = &move |task: usize| counts.0[task].with_mut(|count| unsafe { *count += 1 });
    handoff.run(&Job { tasks: 2, body }, || {}, thread::yield_now);
    for count in &counts.0 {
        // SAFETY: as above.
        assert_eq!(count.with(|count| unsafe { *count }), 1);
    }
}

/// Runs the `roles` side by side, in every order with up to three preemptions.
fn check(roles: &'static [fn(&Handoff)]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let handoff = Arc::new(Handoff::default());
        let threads = Vec::from_iter(roles.iter().map(|role| {
            let handoff = handoff.clone();
            thread::spawn(move || role(&handoff))
        }));
        for thread in threads {
            thread.join().unwrap();
        }
    });
}

#[test]
fn a_worker_that_is_late_for_one_job_does_the_next_no_harm() {
    check(&[
        |handoff| (0..2).for_each(|_| run_job(handoff)),
        Handoff::run_tasks,
        Handoff::run_tasks,
    ]);
}

#[test]
fn two_callers_each_get_their_own_job_done() {
    check(&[run_job, run_job, Handoff::run_tasks]);
}

#[test]
fn a_worker_never_sleeps_through_a_job() {
    loom::model(|| {
        let shared = Arc::new((Handoff::default(), Notify::new()));
        let own = shared.clone();
        let (came, has_come) = loom::sync::mpsc::channel();
        let worker = thread::spawn(move || {
            own.0.sleep(|| own.1.wait());
            came.send(()).unwrap();
        });
        // The caller's first task waits for the worker, while the second is still to be had.
        let has_come = std::sync::Mutex::new(has_come);
        let body = &|task| {
            if task == 0 {
                has_come.lock().unwrap().recv().unwrap();
            }
        };
        shared.0.run(
            &Job { tasks: 2, body },
            || shared.1.notify(),
            thread::yield_now,
        );
        worker.join().unwrap();
    });
}
