//! Matrix products: how they are cut into panels and shared between threads.
//!
//! A task widens one panel of 64 weight columns into scratch memory, where it stays in cache while
//! hundreds of tokens pass over it. No second copy of a whole weight is ever made.

use std::iter::{from_fn, once};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::dot::Dots;
use super::matrix::{Matrix, Widen, with_source};
use super::pool::{self, Shared};
use super::read_ahead;
use super::scratch::with_scratch;
use super::simd::{LANES, Simd};
use super::tile::{Left, PANEL, Product, TILE_ROWS};

/// Up to this many tokens, packing a panel costs more than it saves.
const FEW_TOKENS: usize = 12;
/// The deepest panel: 192 KiB, which fits any second-level cache. A multiple of the quantization
/// block.
const DEPTH: usize = 768;
/// The most tokens that pass over one packed panel.
const TOKENS: usize = 1026;
/// Multiply-adds that are not worth a second thread.
const SMALL: usize = 1 << 16;
/// Weights that a thread takes at a time when there are few tokens: some microseconds of reading.
const RUN: usize = 1 << 14;

/// Whether a product replaces the output or adds to it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Write {
    Replace,
    Add,
}

/// `out[tokens, w.rows] = x[tokens, w.cols] * w^T`: a projection.
pub(crate) fn matmul_nt(x: &[f32], w: Matrix, out: &mut [f32], write: Write) {
    let tokens = x.len() / w.cols;
    assert_eq!(out.len(), tokens * w.rows);
    if tokens > FEW_TOKENS {
        let pack = |cols, depth, panel: &mut [f32]| pack_transposed(w, cols, depth, panel, PANEL);
        return by_panels(x, w.cols, w.rows, out, write, &pack);
    }
    if tokens == 0 {
        return;
    }
    let out = Shared::new(out);
    let multiply = |runs: &mut dyn Iterator<Item = Range<usize>>| {
        with_scratch([x.len()], |[aligned]| {
            aligned.copy_from_slice(x);
            for rows in runs {
                let dots = Dots {
                    x: aligned,
                    matrix: w,
                    rows,
                    out,
                    stride: w.rows,
                    accumulate: write == Write::Add,
                };
                // SAFETY: each row is in one run.
                unsafe { dots.write() };
            }
        });
    };
    if tokens * w.rows * w.cols < SMALL {
        multiply(&mut once(0..w.rows))
    } else {
        share_rows(w, &multiply)
    }
}

/// Hands each thread runs of rows: first its own part of the matrix in order, which is one stream
/// from memory, and then whatever slower threads have left of theirs.
fn share_rows(w: Matrix, body: &(dyn Fn(&mut dyn Iterator<Item = Range<usize>>) + Sync)) {
    #[derive(Default)]
    #[repr(align(128))]
    struct Taken(AtomicUsize);

    let threads = pool::threads();
    let (share, run) = (
        w.rows.div_ceil(threads).next_multiple_of(4),
        RUN.div_ceil(w.cols).next_multiple_of(4),
    );
    let part = |index: usize| w.rows.min(index * share)..w.rows.min((index + 1) * share);
    let taken: Vec<Taken> = (0..threads).map(|_| Taken::default()).collect();
    let take = |index: usize| {
        let (Range { start, end }, offset) = (part(index), taken[index].0.fetch_add(run, Relaxed));
        (start + offset < end).then(|| start + offset..end.min(start + offset + run))
    };
    pool::run(threads, |_| {
        let own = pool::thread_index();
        read_ahead::note(w.addresses(part(own)));
        body(
            &mut (own..threads)
                .chain(0..own)
                .flat_map(|index| from_fn(move || take(index))),
        );
    });
}

/// `out[tokens, w.cols] = x[tokens, w.rows] * w`: the gradient of a projection's input.
pub(crate) fn matmul_nn(x: &[f32], w: Matrix, out: &mut [f32], write: Write) {
    by_panels(x, w.rows, w.cols, out, write, &|cols, depth, panel| {
        pack(w, depth, cols, panel)
    });
}

/// `out[a.cols, b.cols] = a^T * b`: the gradient of a projection's weight.
pub(crate) fn matmul_tn(a: Matrix, b: Matrix, out: &mut [f32], write: Write) {
    // Walking down columns in the microkernel would touch a new cache line at every step.
    matmul_nn(&transpose(a), b, out, write);
}

pub(crate) fn transpose(matrix: Matrix) -> Vec<f32> {
    let Matrix { rows, cols, .. } = matrix;
    let mut out = vec![0.0; rows * cols];
    pool::for_blocks([&mut out], rows * PANEL, |range, [out]| {
        pack_transposed(
            matrix,
            0..rows,
            range.start / rows..range.end / rows,
            out,
            rows,
        );
    });
    out
}

/// Fills a panel from a range of output columns and a range of depths.
type Pack<'a> = dyn Fn(Range<usize>, Range<usize>, &mut [f32]) + Sync + 'a;

fn by_panels(x: &[f32], depth: usize, width: usize, out: &mut [f32], write: Write, pack: &Pack) {
    let tokens = x.len() / depth;
    assert_eq!(out.len(), tokens * width);
    let threads = if tokens * depth * width < SMALL {
        1
    } else {
        pool::threads()
    };
    let depth_block = depth
        .div_ceil(depth.div_ceil(DEPTH))
        .next_multiple_of(PANEL);
    let tasks = plan(tokens, width.div_ceil(PANEL), threads);
    let out = Shared::new(out);
    let run = |task: usize| {
        let (rows, panel_index) = &tasks[task];
        let cols = panel_index * PANEL..width.min((panel_index + 1) * PANEL);
        with_scratch([depth_block * PANEL], |[panel]| {
            for start in (0..depth).step_by(depth_block) {
                let end = depth.min(start + depth_block);
                pack(cols.clone(), start..end, panel);
                let product = Product {
                    left: Left::rows(&x[rows.start * depth + start..], depth),
                    panel,
                    panel_stride: PANEL,
                    rows: rows.len(),
                    depth: end - start,
                    width: cols.len(),
                    accumulate: start > 0 || write == Write::Add,
                };
                // SAFETY: `plan` gives each task its own rows of its own panel.
                unsafe { product.write_shared(out, rows.start * width + cols.start, width) };
            }
        });
    };
    if threads == 1 {
        (0..tasks.len()).for_each(run)
    } else {
        pool::run(tasks.len(), run)
    }
}

/// One task per block of tokens and panel. Those left over after whole rounds are cut up, so that
/// no thread idles.
fn plan(tokens: usize, panels: usize, threads: usize) -> Vec<(Range<usize>, usize)> {
    let cut = |rows: Range<usize>, parts: usize| {
        let share = rows
            .len()
            .div_ceil(parts.max(1))
            .next_multiple_of(TILE_ROWS)
            .max(4 * TILE_ROWS);
        rows.clone()
            .step_by(share)
            .map(move |start| start..rows.end.min(start + share))
    };
    let blocks = cut(0..tokens, tokens.div_ceil(TOKENS));
    let mut tasks: Vec<_> = blocks
        .flat_map(|rows| (0..panels).map(move |panel| (rows.clone(), panel)))
        .collect();
    let left_over = tasks.split_off(tasks.len() - tasks.len() % threads);
    let parts = threads.div_ceil(left_over.len().max(1));
    tasks.extend(
        left_over
            .into_iter()
            .flat_map(|(rows, panel)| cut(rows, parts).map(move |rows| (rows, panel))),
    );
    tasks
}

/// `panel[r, c] = matrix[rows.start + r, cols.start + c]`, with zeros up to a whole vector.
fn pack(matrix: Matrix, rows: Range<usize>, cols: Range<usize>, panel: &mut [f32]) {
    assert!(rows.end <= matrix.rows && cols.end <= matrix.cols && cols.start.is_multiple_of(LANES));
    with_source!(matrix, s, source => {
        for (row, to) in rows.zip(panel.chunks_exact_mut(PANEL)) {
            let start = row * matrix.stride;
            for (col, to) in cols.clone().step_by(LANES).zip(to.as_chunks_mut().0) {
                source.prefetch(start + 24 * matrix.stride + col);
                // SAFETY: the ranges were checked above.
                s.store(to, unsafe { source.load_some(s, start + col, cols.end - col) });
            }
        }
    });
}

/// `out[c * stride + r] = matrix[rows.start + r, cols.start + c]`, with zeros up to a whole vector
/// where they fit.
fn pack_transposed(
    matrix: Matrix,
    rows: Range<usize>,
    cols: Range<usize>,
    out: &mut [f32],
    stride: usize,
) {
    assert!(rows.end <= matrix.rows && cols.end <= matrix.cols && cols.start.is_multiple_of(LANES));
    with_source!(matrix, s, source => {
        for row in rows.clone().step_by(LANES) {
            for col in cols.clone().step_by(LANES) {
                let (height, width) = (LANES.min(rows.end - row), LANES.min(cols.end - col));
                let (from, r) = (row * matrix.stride + col, row - rows.start);
                let to = &mut out[(col - cols.start) * stride + r..];
                // SAFETY: the ranges were checked above. The first call is the second with its
                // sizes known.
                unsafe {
                    if height == LANES && width == LANES {
                        transpose_block(s, source, (from, matrix.stride), [LANES; 3], to, stride);
                    } else {
                        let keep = LANES.min(stride - r);
                        transpose_block(s, source, (from, matrix.stride), [height, width, keep], to, stride);
                    }
                }
            }
        }
    });
}

/// Transposes `height` rows of `width` values, and stores the first `keep` values of each new row.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn transpose_block<S: Simd, M: Widen>(
    s: S,
    source: M,
    (from, from_stride): (usize, usize),
    [height, width, keep]: [usize; 3],
    to: &mut [f32],
    stride: usize,
) {
    let mut block = [s.splat(0.0); LANES];
    for i in 0..height {
        source.prefetch(from + (i + LANES) * from_stride);
        // SAFETY: promised by the caller.
        block[i] = unsafe { source.load_some(s, from + i * from_stride, width) };
    }
    s.transpose(&mut block);
    for i in 0..width {
        s.store_some(&mut to[i * stride..][..keep], block[i]);
    }
}
