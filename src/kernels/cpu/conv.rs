//! A causal, depthwise convolution over rows of activations, with its gradients.

use super::pool::{self, Shared};
use super::rows::sigmoid;
use super::simd::{Simd, each_vector, simd};

/// How many channels of the filter's gradient one task sums.
const CHANNELS_PER_TASK: usize = 256;

/// Every slice holds rows of `channels` values.
pub(crate) struct CausalConv<'a> {
    pub(crate) channels: usize,
    /// A row for each tap. The last one weighs the current token.
    pub(crate) filter: &'a [f32],
    /// The rows before `x`, one fewer than there are taps.
    pub(crate) history: &'a [f32],
    pub(crate) x: &'a [f32],
    /// Whether SiLU is applied to the result.
    pub(crate) silu: bool,
}

impl CausalConv<'_> {
    pub(crate) fn forward(&self) -> Vec<f32> {
        self.new_rows(self.tokens(), |token, out| {
            self.convolve(token, out);
            if self.silu {
                simd!(s => each_vector!(at in out.len() => {
                    let sum = s.load_some(&out[at()], 0.0);
                    s.store_some(&mut out[at()], s.mul(sum, sigmoid(s, sum)));
                }));
            }
        })
    }

    /// The gradients of the history, of `x` and, if it is wanted, of the filter.
    pub(crate) fn backward(&self, grad: &[f32], wants_filter: bool) -> [Option<Vec<f32>>; 3] {
        let before_silu = self.silu.then(|| self.back_through_silu(grad));
        let grad = before_silu.as_deref().unwrap_or(grad);
        let past = self.taps() - 1;
        let grad_input = |index: usize, out: &mut [f32]| {
            for tap in 0..=index.min(past) {
                if index - tap < self.tokens() {
                    multiply_add(out, self.row(self.filter, tap), self.row(grad, index - tap));
                }
            }
        };
        [
            Some(self.new_rows(past, grad_input)),
            Some(self.new_rows(self.tokens(), |token, out| grad_input(past + token, out))),
            wants_filter.then(|| self.grad_filter(grad)),
        ]
    }

    fn back_through_silu(&self, grad: &[f32]) -> Vec<f32> {
        self.new_rows(self.tokens(), |token, out| {
            self.convolve(token, out);
            let grad = self.row(grad, token);
            simd!(s => each_vector!(at in out.len() => {
                let sum = s.load_some(&out[at()], 0.0);
                let sigmoid = sigmoid(s, sum);
                let slope = s.fma(s.mul(sum, sigmoid), s.sub(s.splat(1.0), sigmoid), sigmoid);
                s.store_some(&mut out[at()], s.mul(slope, s.load_some(&grad[at()], 0.0)));
            }));
        })
    }

    fn grad_filter(&self, grad: &[f32]) -> Vec<f32> {
        let mut sums = vec![0.0; self.filter.len()];
        let shared = Shared::new(&mut sums);
        pool::run(self.channels.div_ceil(CHANNELS_PER_TASK), |task| {
            let first = task * CHANNELS_PER_TASK;
            let count = CHANNELS_PER_TASK.min(self.channels - first);
            for token in 0..self.tokens() {
                let grad = &self.row(grad, token)[first..];
                for tap in 0..self.taps() {
                    // SAFETY: each task has its own channels.
                    let sums = unsafe { shared.slice(tap * self.channels + first, count) };
                    multiply_add(sums, grad, &self.input(token + tap)[first..]);
                }
            }
        });
        sums
    }

    /// Adds one token's result, before any SiLU, to `out`.
    fn convolve(&self, token: usize, out: &mut [f32]) {
        for tap in 0..self.taps() {
            multiply_add(out, self.row(self.filter, tap), self.input(token + tap));
        }
    }

    /// A row of the history and `x` together.
    fn input(&self, index: usize) -> &[f32] {
        match index.checked_sub(self.taps() - 1) {
            Some(token) => self.row(self.x, token),
            None => self.row(self.history, index),
        }
    }

    fn row<'v>(&self, values: &'v [f32], index: usize) -> &'v [f32] {
        &values[index * self.channels..][..self.channels]
    }

    fn taps(&self) -> usize {
        self.filter.len() / self.channels
    }

    fn tokens(&self) -> usize {
        self.x.len() / self.channels
    }

    /// `count` rows of zeros, each of which is then given to `fill` with its index.
    fn new_rows(&self, count: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
        let width = self.channels;
        let [rows] = pool::new_blocks(count * width, width, |range, [out]| {
            for (index, row) in (range.start / width..).zip(out.chunks_exact_mut(width)) {
                fill(index, row);
            }
        });
        rows
    }
}

/// `sums += a * b`, as far as `sums` goes.
fn multiply_add(sums: &mut [f32], a: &[f32], b: &[f32]) {
    let (a, b) = (&a[..sums.len()], &b[..sums.len()]);
    simd!(s => each_vector!(at in sums.len() => {
        let (a, b) = (s.load_some(&a[at()], 0.0), s.load_some(&b[at()], 0.0));
        let sum = s.fma(a, b, s.load_some(&sums[at()], 0.0));
        s.store_some(&mut sums[at()], sum);
    }));
}
