//! Matmuls in f32.
//!
//! A task widens one panel of 64 weight columns into scratch memory, where it stays in cache while
//! hundreds of tokens pass over it. No second copy of a whole weight is ever made.

use std::borrow::Cow;
use std::ops::Range;

use super::dot::Dots;
use super::kernel::{Kernel, Operand, Output, Task, Write};
use super::pack::{pack_panel, transpose};
use super::strip_dot::strip_dots;
use super::tile::{Left, PANEL, TileMatmul};
use super::word::Word;
use crate::kernels::cpu::matrix::{Matrix, Values};
use crate::kernels::cpu::scratch::with_scratch;

/// The deepest panel, in words: 192 KiB, which fits any second-level cache.
const DEPTH: usize = 768;

pub(super) struct F32;

/// The left side of a float matmul: a row of words for each token.
pub(super) struct WordRows<'a> {
    pub(super) words: Cow<'a, [f32]>,
    pub(super) word: Word,
    /// The values in a row.
    pub(super) depth: usize,
}

impl Kernel for F32 {
    type Packed<'a> = WordRows<'a>;

    fn pack(x: Operand<'_>) -> WordRows<'_> {
        let Matrix {
            rows, cols, stride, ..
        } = x.matrix;
        let words = match x.matrix.values {
            // Walking down columns in the tile would touch a new cache line at every step.
            _ if x.transposed => transpose(x.matrix).into(),
            Values::F32(values) if stride == cols => values[..rows * cols].into(),
            _ => x.matrix.to_f32().into(),
        };
        WordRows {
            words,
            word: Word::F32,
            depth: x.shape()[1],
        }
    }

    unsafe fn panel(x: &WordRows, task: &Task) {
        // SAFETY: promised by the caller.
        unsafe { x.times_panel(task, pack_panel) }
    }

    unsafe fn stream(x: &WordRows, weight: Matrix, rows: Range<usize>, out: Output) {
        // SAFETY: promised by the caller.
        unsafe { stream(&x.words, weight, rows, out) }
    }
}

/// [`Kernel::stream`] for tokens in f32.
pub(super) unsafe fn stream(x: &[f32], weight: Matrix, rows: Range<usize>, out: Output) {
    if weight.is_quantized() {
        // SAFETY: promised by the caller.
        return unsafe { strip_dots(x, weight, rows, out) };
    }
    let dots = Dots {
        x,
        matrix: weight,
        rows,
        out,
    };
    // SAFETY: promised by the caller.
    unsafe { dots.write() }
}

/// Fills a panel with the words of some depths and columns.
type PackPanel = fn(Operand, Range<usize>, Range<usize>, &mut [f32]);

impl WordRows<'_> {
    /// [`Kernel::panel`] for either kind of word.
    pub(super) unsafe fn times_panel(&self, task: &Task, pack: PackPanel) {
        let Task {
            right,
            out,
            tokens,
            cols,
        } = task;
        let word = self.word;
        let row_len = word.count(self.depth);
        let block = row_len
            .div_ceil(row_len.div_ceil(DEPTH))
            .next_multiple_of(PANEL);
        with_scratch([block * PANEL], |[panel]| {
            for start in (0..row_len).step_by(block) {
                let end = row_len.min(start + block);
                let depths = start * word.values()..self.depth.min(end * word.values());
                pack(*right, depths, cols.clone(), panel);
                let matmul = TileMatmul {
                    word,
                    left: Left::rows(&self.words[tokens.start * row_len + start..], row_len),
                    panel,
                    panel_stride: PANEL,
                    rows: tokens.len(),
                    depth: end - start,
                    width: cols.len(),
                    accumulate: start > 0 || out.write == Write::Add,
                };
                let offset = tokens.start * out.stride + cols.start;
                // SAFETY: promised by the caller.
                unsafe { matmul.write_shared(out.values, offset, out.stride) };
            }
        });
    }
}
