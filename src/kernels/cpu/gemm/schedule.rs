//! How matmuls are cut into tasks and shared between threads.

use std::cell::LazyCell;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

use super::kernel::{Kernel, Operand, Output, Task};
use super::tile::{PANEL, TILE_ROWS};
use crate::device::threads;
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::cpu::pool::{self, read_ahead, trace};

/// Up to this many tokens, packing a panel costs more than it saves. Attention changes its kernel at
/// the same count. On either side of it, a token's result does not depend on how many others there are.
pub(crate) const FEW_TOKENS: usize = 12;
/// The most tokens that pass over one packed panel, before it is rounded up to whole tiles.
const TOKENS: usize = 1024;
/// Packing a panel takes about as long as passing this many tokens over it.
const PACKING: usize = 48;
/// Multiply-adds that are not worth a second thread.
const SMALL: usize = 1 << 16;
/// Weights that a thread takes at a time when there are few tokens: some microseconds of reading.
const RUN: usize = 1 << 14;

/// One of the matmuls of a left side.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub(super) right: Operand<'a>,
    pub(super) out: Output<'a>,
    /// A further matmul to add, whose depth is small. Only `Int8Rows::run` reads it.
    pub(super) addend: Option<[Matrix<'a>; 2]>,
}

/// The threads that are worth using, or `None` if there is nothing to compute.
pub(super) fn threads_for([tokens, depth]: [usize; 2], jobs: &[Job]) -> Option<usize> {
    let mut width = 0;
    for job in jobs {
        let [own_depth, own_width] = job.right.shape();
        assert!(
            depth > 0 && own_depth == depth,
            "the sides of a matmul do not fit"
        );
        width += own_width;
    }
    match tokens * depth * width {
        0 => None,
        1..SMALL => Some(1),
        _ => Some(threads()),
    }
}

/// Runs all the jobs in one parallel loop.
pub(super) fn run<K: Kernel>(left: Operand, jobs: &[Job]) {
    let Some(threads) = threads_for(left.shape(), jobs) else {
        return;
    };
    let [tokens, depth] = left.shape();
    let shared = LazyCell::new(|| K::pack(left));
    let apart = Vec::from_iter(jobs.iter().map(|job| K::pack_apart(left, job.right)));
    let lefts = Vec::from_iter(apart.iter().map(|x| x.as_ref().unwrap_or_else(|| &shared)));
    if tokens <= FEW_TOKENS && jobs.iter().all(|job| job.right.transposed) {
        let run_len = RUN.div_ceil(depth).next_multiple_of(K::stream_rows());
        share_streams(jobs, run_len, threads, &|index, rows| {
            let job = jobs[index];
            // SAFETY: each row is in one run.
            unsafe { K::stream(lefts[index], job.right.matrix, rows, job.out) }
        });
        return;
    }
    let tasks = plan_panels(jobs, tokens, TILE_ROWS, threads);
    in_parallel(tasks.len(), threads, |index| {
        let (job, task) = &tasks[index];
        // SAFETY: each task has its own tokens of its own columns.
        unsafe { K::panel(lefts[*job], task) }
    });
}

fn in_parallel(tasks: usize, threads: usize, body: impl Fn(usize) + Sync) {
    if threads == 1 {
        (0..tasks).for_each(body)
    } else {
        pool::run(tasks, body)
    }
}

/// Hands each thread its own part of the tasks in order, so that it reads one stream from memory, and
/// then whatever slower threads have left of theirs. `begin` is told each thread's first task.
pub(super) fn share_in_order(
    tasks: usize,
    threads: usize,
    begin: &(dyn Fn(usize) + Sync),
    body: &(dyn Fn(usize) + Sync),
) {
    if trace::is_on() {
        return in_parallel(tasks, threads, body);
    }
    let threads = threads.min(tasks).max(1);
    let first_of = |part: usize| (part * tasks).div_ceil(threads);
    let next = |part: usize| CachePadded::new(AtomicUsize::new(first_of(part)));
    let next = Vec::from_iter((0..threads).map(next));
    let take = |part: usize| {
        let end = first_of(part + 1);
        // Every thread comes past every part, and reading a finished one takes it from nobody's cache.
        if next[part].load(Relaxed) >= end {
            return None;
        }
        Some(next[part].fetch_add(1, Relaxed)).filter(|&task| task < end)
    };
    in_parallel(threads, threads, |_| {
        let own = pool::thread_index() % threads;
        begin(first_of(own));
        for part in (own..threads).chain(0..own) {
            while let Some(task) = take(part) {
                body(task);
            }
        }
    });
}

/// Shares the weights in runs of `run_len` rows. `body` gets a job's index and its rows.
fn share_streams(
    jobs: &[Job],
    run_len: usize,
    threads: usize,
    body: &(dyn Fn(usize, Range<usize>) + Sync),
) {
    // The runs are counted through all the jobs.
    let runs_of = |job: &Job| job.right.matrix.rows.div_ceil(run_len);
    let find = |mut run: usize| {
        for (index, job) in jobs.iter().enumerate() {
            if run < runs_of(job) {
                let end = job.right.matrix.rows.min((run + 1) * run_len);
                return Some((index, run * run_len..end));
            }
            run -= runs_of(job);
        }
        None
    };
    let begin = |run: usize| {
        if let Some((job, rows)) = find(run).filter(|_| threads > 1) {
            read_ahead::note(jobs[job].right.matrix.addresses(rows.start));
        }
    };
    share_in_order(jobs.iter().map(runs_of).sum(), threads, &begin, &|run| {
        let (job, rows) = find(run).expect("the runs were counted");
        body(job, rows);
    });
}

/// One task per block of tokens and panel, with the index of its job. Those left over after whole
/// rounds are cut up, so that no thread idles.
pub(super) fn plan_panels<'a>(
    jobs: &'a [Job],
    tokens: usize,
    tile_rows: usize,
    threads: usize,
) -> Vec<(usize, Task<'a>)> {
    let mut tasks = Vec::new();
    for tokens in cut(
        0..tokens,
        tokens.div_ceil(TOKENS.next_multiple_of(tile_rows)),
        tile_rows,
    ) {
        for (index, job) in jobs.iter().enumerate() {
            let [_, width] = job.right.shape();
            for first in (0..width).step_by(PANEL) {
                let task = Task {
                    right: job.right,
                    out: job.out,
                    tokens: tokens.clone(),
                    cols: first..width.min(first + PANEL),
                };
                tasks.push((index, task));
            }
        }
    }
    let left_over = tasks.split_off(tasks.len() - tasks.len() % threads);
    let longest = left_over.iter().map(|(_, task)| task.tokens.len()).max();
    let parts = longest.map_or(1, |tokens| best_parts(left_over.len(), tokens, threads));
    for (index, task) in left_over {
        for tokens in cut(task.tokens.clone(), parts, tile_rows) {
            let part = Task {
                tokens,
                ..task.clone()
            };
            tasks.push((index, part));
        }
    }
    tasks
}

/// How many parts to cut each of `tasks` into, so that the last thread ends soonest. Each part packs its
/// panel again.
fn best_parts(tasks: usize, tokens: usize, threads: usize) -> usize {
    let time =
        |parts: &usize| (tasks * parts).div_ceil(threads) * (tokens.div_ceil(*parts) + PACKING);
    (1..=threads).min_by_key(time).unwrap_or(1)
}

/// Up to `parts` ranges of whole tiles.
fn cut(tokens: Range<usize>, parts: usize, tile_rows: usize) -> impl Iterator<Item = Range<usize>> {
    let share = tokens.len().div_ceil(parts).next_multiple_of(tile_rows);
    let share = share.max(4 * tile_rows);
    let end = tokens.end;
    tokens
        .step_by(share)
        .map(move |start| start..end.min(start + share))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_are_cut_to_fill_their_last_round() {
        // Halves would take two rounds, which is no sooner than leaving seven threads idle.
        assert_eq!(best_parts(9, 512, 16), 3);
        assert_eq!(best_parts(1, 512, 2), 2);
        assert_eq!(best_parts(15, 512, 16), 1);
    }

    #[test]
    fn every_task_is_shared_out_once_among_any_number_of_threads() {
        for (tasks, threads) in [(0, 2), (1, 16), (9, 1), (9, 16), (100, 16), (100, 64)] {
            let counts = Vec::from_iter((0..tasks).map(|_| AtomicUsize::new(0)));
            let count = |task: usize| _ = counts[task].fetch_add(1, Relaxed);
            share_in_order(tasks, threads, &|_| {}, &count);
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
        }
    }
}
