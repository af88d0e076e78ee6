//! RoPE in one pass.

use super::pool::{self, Shared};
use super::scratch::on_huge_pages;
use super::simd::{Simd, each_vector, simd};

/// A rotation of every head, each by its own row of angles.
///
/// Both pairings are `x * cos + partner(x) * sin`, with a value of `cos` and `sin` for each rotated
/// element and the minus sign already in `sin`.
#[derive(Clone, Copy)]
pub(crate) struct Rotation<'a> {
    pub(crate) cos: &'a [f32],
    pub(crate) sin: &'a [f32],
    /// How many elements at the start of each head are rotated.
    pub(crate) rotary_dim: usize,
    pub(crate) interleaved: bool,
    pub(crate) shape: [usize; 4],
    /// Whether axis 1 is the heads and axis 2 the sequence, and not the other way round.
    pub(crate) heads_first: bool,
    /// Rotates the other way, which gives the gradient.
    pub(crate) backward: bool,
}

impl Rotation<'_> {
    pub(crate) fn in_place(self, x: &mut [f32]) {
        pool::for_blocks([x], self.shape[3], |range, [block]| {
            self.rotate_block(range.start, block);
        });
    }

    pub(crate) fn copy(self, x: &[f32]) -> Vec<f32> {
        let mut out = on_huge_pages(Vec::with_capacity(x.len()));
        let shared = Shared::spare(&mut out, x.len());
        pool::each_block(x.len(), self.shape[3], |range| {
            // SAFETY: the ranges of different tasks do not overlap.
            let block = unsafe { shared.unwritten(range.start, range.len()) };
            self.rotate_block(range.start, block.write_copy_of_slice(&x[range]));
        });
        // SAFETY: every block has been written.
        unsafe { out.set_len(x.len()) };
        out
    }

    /// Rotates the whole heads that start at the value `start` of the tensor.
    fn rotate_block(self, start: usize, block: &mut [f32]) {
        let [_, outer, inner, dim] = self.shape;
        let seq = if self.heads_first { inner } else { outer };
        // One row of angles per position, or one per position of each batch row.
        let per_batch = if self.cos.len() > seq * self.rotary_dim {
            seq
        } else {
            0
        };
        let first = start / dim;
        let mut batch = first / (outer * inner);
        let mut i = first / inner % outer;
        let mut j = first % inner;
        simd!(s => for head in block.chunks_exact_mut(dim) {
            let row = batch * per_batch + if self.heads_first { j } else { i };
            self.rotate_head(s, &mut head[..self.rotary_dim], row * self.rotary_dim);
            j += 1;
            if j == inner {
                i += 1;
                j = 0;
                if i == outer {
                    batch += 1;
                    i = 0;
                }
            }
        });
    }

    #[inline(always)]
    fn rotate_head<S: Simd>(&self, s: S, head: &mut [f32], offset: usize) {
        let cos = &self.cos[offset..][..head.len()];
        let sin = &self.sin[offset..][..head.len()];
        let sign = s.splat(if self.backward { -1.0 } else { 1.0 });
        if self.interleaved {
            each_vector!(at in head.len() => {
                let x = s.load_some(&head[at()], 0.0);
                let sin = s.mul(s.load_some(&sin[at()], 0.0), sign);
                s.store_some(&mut head[at()], s.fma(x, s.load_some(&cos[at()], 0.0), s.mul(s.swap_lanes(x, 1), sin)));
            });
        } else {
            let (first, second) = head.split_at_mut(head.len() / 2);
            each_vector!(at in first.len() => {
                let a = s.load_some(&first[at()], 0.0);
                let b = s.load_some(&second[at()], 0.0);
                let cos = s.load_some(&cos[at()], 0.0);
                let minus_sin = s.mul(s.load_some(&sin[at()], 0.0), sign);
                s.store_some(&mut first[at()], s.fma(a, cos, s.mul(b, minus_sin)));
                s.store_some(&mut second[at()], s.sub(s.mul(b, cos), s.mul(a, minus_sin)));
            });
        }
    }
}
