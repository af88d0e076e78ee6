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
/// The fewest tokens of a panel that are worth a thread.
const SMALLEST_SHARE: usize = 32;
/// Multiply-adds that are not worth a second thread.
const SMALL: usize = 1 << 16;
/// Weights that a thread takes at a time when there are few tokens: some microseconds of reading.
const RUN: usize = 1 << 14;

/// The two sides of a matmul whose depth is small, as LoRA's second one.
pub(super) type Addend<'a> = (Matrix<'a>, Operand<'a>);

/// One of the matmuls of a left side.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub(super) right: Operand<'a>,
    pub(super) out: Output<'a>,
    /// A further matmul, which `Int8Rows::run` adds. For the other kernels, `LeftSide` does so afterwards.
    pub(super) addend: Option<Addend<'a>>,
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
    Panels::new(jobs, tokens, TILE_ROWS, threads).run(&|job, task| {
        // SAFETY: each task has its own tokens of its own columns.
        unsafe { K::panel(lefts[job], task) }
    });
}

/// Hands each thread its own share of the tasks in order, so that it reads one stream from memory, and
/// then whatever slower threads have left of theirs. A share lies between two neighbours in `bounds`.
/// `begin` is told each thread's first task.
fn share_in_order(bounds: &[usize], begin: &(dyn Fn(usize) + Sync), body: &(dyn Fn(usize) + Sync)) {
    let threads = bounds.len() - 1;
    if threads == 1 || trace::is_on() {
        return pool::run(threads, |own| (bounds[own]..bounds[own + 1]).for_each(body));
    }
    let next = |&first: &usize| CachePadded::new(AtomicUsize::new(first));
    let next = Vec::from_iter(bounds[..threads].iter().map(next));
    let take = |share: usize| {
        let end = bounds[share + 1];
        // Every thread comes past every share, and reading a finished one takes it from nobody's cache.
        if next[share].load(Relaxed) >= end {
            return None;
        }
        Some(next[share].fetch_add(1, Relaxed)).filter(|&task| task < end)
    };
    pool::run(threads, |_| {
        let own = pool::thread_index() % threads;
        begin(bounds[own]);
        for share in (own..threads).chain(0..own) {
            while let Some(task) = take(share) {
                body(task);
            }
        }
    });
}

/// The bounds of up to `threads` shares of `count` things, none of which is empty.
fn even_bounds(count: usize, threads: usize) -> Vec<usize> {
    let shares = threads.clamp(1, count.max(1));
    Vec::from_iter((0..=shares).map(|share| (share * count).div_ceil(shares)))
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
        if let Some((job, rows)) = find(run) {
            read_ahead::note(jobs[job].right.matrix.addresses(rows.start));
        }
    };
    let bounds = even_bounds(jobs.iter().map(runs_of).sum(), threads);
    share_in_order(&bounds, &begin, &|run| {
        let (job, rows) = find(run).expect("the runs were counted");
        body(job, rows);
    });
}

/// The tasks of matmuls with many tokens, in a share for each thread.
pub(super) struct Panels<'a> {
    /// Each with the index of its job.
    tasks: Vec<(usize, Task<'a>)>,
    bounds: Vec<usize>,
}

impl<'a> Panels<'a> {
    /// Lays the tokens of all panels end to end, and gives each thread an equal length. Two threads that
    /// share a panel both pack it, so panels stay whole unless cutting them finishes sooner.
    pub(super) fn new(jobs: &[Job<'a>], tokens: usize, tile_rows: usize, threads: usize) -> Self {
        let blocks = tokens.div_ceil(TOKENS.next_multiple_of(tile_rows));
        let block_len = tokens.div_ceil(blocks).next_multiple_of(tile_rows);
        let panels = whole_panels(jobs, tokens, block_len);
        let count = panels.len();
        let threads = threads.min(count * block_len.div_ceil(SMALLEST_SHARE));
        // The tokens' worth of time that the busiest thread takes, either way.
        let if_whole = count.div_ceil(threads) * block_len;
        let if_cut = count * block_len / threads + PACKING;
        let step = if if_cut < if_whole {
            tile_rows
        } else {
            block_len
        };
        let steps_in = |task: &Task| task.tokens.len().div_ceil(step);
        let ends = even_bounds(panels.iter().map(|(_, task)| steps_in(task)).sum(), threads);

        let (mut tasks, mut bounds) = (Vec::with_capacity(count + threads), vec![0]);
        let mut done = 0;
        for (job, mut rest) in panels {
            while !rest.tokens.is_empty() {
                let steps = steps_in(&rest).min(ends[bounds.len()] - done);
                let mut task = rest.clone();
                task.tokens.end = rest.tokens.end.min(rest.tokens.start + steps * step);
                rest.tokens.start = task.tokens.end;
                tasks.push((job, task));
                done += steps;
                if done == ends[bounds.len()] {
                    bounds.push(tasks.len());
                }
            }
        }
        Self { tasks, bounds }
    }

    /// Gives `body` each task and the index of its job, in one parallel loop.
    pub(super) fn run(&self, body: &(dyn Fn(usize, &Task) + Sync)) {
        share_in_order(&self.bounds, &|_| {}, &|index| {
            let (job, task) = &self.tasks[index];
            body(*job, task);
        });
    }
}

/// One task for each block of tokens and each panel, with the index of its job.
fn whole_panels<'a>(jobs: &[Job<'a>], tokens: usize, block_len: usize) -> Vec<(usize, Task<'a>)> {
    let mut tasks = Vec::new();
    for start in (0..tokens).step_by(block_len) {
        for (index, job) in jobs.iter().enumerate() {
            let [_, width] = job.right.shape();
            for first in (0..width).step_by(PANEL) {
                let task = Task {
                    right: job.right,
                    out: job.out,
                    tokens: start..tokens.min(start + block_len),
                    cols: first..width.min(first + PANEL),
                };
                tasks.push((index, task));
            }
        }
    }
    tasks
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use itertools::{Itertools, iproduct};

    use super::*;
    use crate::kernels::cpu::gemm::kernel::Write;
    use crate::kernels::cpu::pool::Shared;

    const TILE: usize = 32;

    fn with_panels<T>(
        [tokens, width]: [usize; 2],
        threads: usize,
        body: impl Fn(Panels) -> T,
    ) -> T {
        let values = vec![0.0; width];
        let job = Job {
            right: Matrix::f32(&values, width).into(),
            out: Output {
                values: Shared::new(&mut []),
                stride: width,
                write: Write::Replace,
            },
            addend: None,
        };
        body(Panels::new(&[job], tokens, TILE, threads))
    }

    #[test]
    fn threads_get_equal_shares_unless_packing_again_would_cost_more() {
        let tokens_by_thread = |panels: Panels| {
            let shares = panels.bounds.iter().tuple_windows();
            let tokens = |(_, task): &(usize, Task)| task.tokens.len();
            Vec::from_iter(shares.map(|(&a, &b)| panels.tasks[a..b].iter().map(tokens).sum()))
        };
        let shares = |shape| -> Vec<usize> { with_panels(shape, 16, tokens_by_thread) };
        assert_eq!(shares([512, 9 * PANEL]), [288; 16]);
        assert_eq!(shares([512, 24 * PANEL]), [768; 16]);
        assert_eq!(shares([512, 8]), [32; 16]);
        assert_eq!(shares([512, 15 * PANEL]), [512; 15]);
        assert_eq!(shares([64, 9 * PANEL]), [64; 9]);
    }

    #[test]
    fn every_task_is_shared_out_once_among_any_number_of_threads() {
        for (tasks, threads) in [(0, 2), (1, 16), (9, 1), (9, 16), (100, 16), (100, 64)] {
            let counts = Vec::from_iter((0..tasks).map(|_| AtomicUsize::new(0)));
            let count = |task: usize| _ = counts[task].fetch_add(1, Relaxed);
            share_in_order(&even_bounds(tasks, threads), &|_| {}, &count);
            assert!(counts.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    fn every_token_meets_every_panel_once_on_any_number_of_threads() {
        let sizes = iproduct!([13, 100, 512, 2049], [8, 130, 576], [1, 2, 7, 16, 64]);
        for (tokens, width, threads) in sizes {
            let met = Mutex::new(Vec::new());
            with_panels([tokens, width], threads, |panels| {
                panels.run(&|_, task| {
                    assert!(task.tokens.start.is_multiple_of(TILE));
                    let pairs = task.tokens.clone().map(|token| (token, task.cols.start));
                    met.lock().unwrap().extend(pairs);
                });
            });
            let met = met.into_inner().unwrap().into_iter().sorted();
            assert!(met.eq(iproduct!(0..tokens, (0..width).step_by(PANEL))));
        }
    }
}
