//! A sequence's keys and values as [int8 attention](super::int8) multiplies them.

use std::ops::Range;

use super::format::KvFormat;
use super::inputs::Attention;
use super::int8::LONG;
use super::tile::KEY_BLOCK;
use crate::kernels::cpu::gemm::{Left, rotate_rows};
use crate::kernels::cpu::pool;
use crate::kernels::cpu::scratch::with_scratch;
use crate::kernels::cpu::simd::{LANES, Simd, each_vector, simd};
use crate::quant::strip::{ROUND, inverse};

/// The softmax divides by a value's scale, so a row of zeros has this one.
const LEAST_SCALE: f32 = 1e-12;

/// The keys and values that the queries of one sequence see, in blocks of [`KEY_BLOCK`].
pub(super) struct Int8Keys {
    /// What was subtracted from every key of a head, `[key_heads, dim]`.
    means: Vec<f32>,
    /// The parts of a [`Block`] in turn, for each block of each head.
    words: Vec<f32>,
    blocks_per_head: usize,
    dim: usize,
}

/// A last short block is filled up with zeros.
pub(super) struct Block<'a> {
    /// A row for each key.
    pub(super) keys: Left<'a>,
    /// A row for each element of the values.
    pub(super) values: Left<'a>,
    pub(super) scales: &'a [Scales],
}

/// What turns the integers of one key and its value back into floats.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(super) struct Scales {
    pub(super) key: f32,
    /// The sum of the key's integers, times its scale.
    pub(super) key_sum: f32,
    /// The log of the value's scale.
    pub(super) log_value: f32,
    /// One over the value's scale.
    pub(super) inverse_value: f32,
}

impl Int8Keys {
    /// `seen` must have at least [`LONG`] keys. Blocks count from its start.
    pub(super) fn new(attention: &Attention, seen: &Range<usize>) -> Self {
        let dim = attention.shape[3];
        let [means] = pool::new_blocks(attention.key_heads * dim, dim, |range, [means]| {
            for (head, mean) in (range.start / dim..).zip(means.chunks_exact_mut(dim)) {
                add_mean_key(attention, head, seen.start, mean);
            }
        });
        let (blocks_per_head, width) = (seen.len().div_ceil(KEY_BLOCK), block_words(dim));
        let len = attention.key_heads * blocks_per_head * width;
        let [words] = pool::new_blocks(len, width, |range, [words]| {
            for (index, words) in (range.start / width..).zip(words.chunks_exact_mut(width)) {
                let head = index / blocks_per_head;
                let first = seen.start + index % blocks_per_head * KEY_BLOCK;
                let keys = first..seen.end.min(first + KEY_BLOCK);
                quantize_block(attention, head, keys, &means[head * dim..][..dim], words);
            }
        });
        Self {
            means,
            words,
            blocks_per_head,
            dim,
        }
    }

    pub(super) fn mean(&self, head: usize) -> &[f32] {
        &self.means[head * self.dim..][..self.dim]
    }

    pub(super) fn block(&self, head: usize, index: usize) -> Block<'_> {
        let width = block_words(self.dim);
        let words = &self.words[(head * self.blocks_per_head + index) * width..][..width];
        let (keys, rest) = words.split_at(KEY_BLOCK * self.dim / 4);
        let (values, scales) = rest.split_at(keys.len());
        Block {
            keys: Left::rows(keys, self.dim / 4),
            values: Left::columns(values, self.dim),
            scales: bytemuck::cast_slice(scales),
        }
    }
}

fn block_words(dim: usize) -> usize {
    KEY_BLOCK * (2 * dim + size_of::<Scales>()) / 4
}

/// Adds the mean of the [`LONG`] keys from `first` on. No query comes before any of those.
fn add_mean_key(attention: &Attention, head: usize, first: usize, mean: &mut [f32]) {
    let dim = mean.len();
    with_scratch([LONG * dim], |[rows]| {
        let stored = attention.stored(attention.keys, head, first);
        attention.format.widen(stored, dim, rows);
        for row in rows.chunks_exact(dim) {
            for (mean, value) in mean.iter_mut().zip(row) {
                *mean += value / LONG as f32;
            }
        }
    });
}

/// Fills one block's `words`, which are zeros.
fn quantize_block(
    attention: &Attention,
    head: usize,
    keys: Range<usize>,
    mean: &[f32],
    words: &mut [f32],
) {
    let dim = mean.len();
    let (key_words, rest) = words.split_at_mut(KEY_BLOCK * dim / 4);
    let (value_words, scales) = rest.split_at_mut(key_words.len());
    let scales: &mut [Scales] = bytemuck::cast_slice_mut(scales);
    with_scratch([KEY_BLOCK * dim; 2], |[key_rows, value_rows]| {
        for (source, rows) in [
            (attention.keys, &mut *key_rows),
            (attention.values, value_rows),
        ] {
            let (used, unused) = rows.split_at_mut(keys.len() * dim);
            attention
                .format
                .widen(attention.stored(source, head, keys.start), dim, used);
            unused.fill(0.0);
        }
        simd!(s => for row in key_rows.chunks_exact_mut(dim) {
            for (to, mean) in row.as_chunks_mut().0.iter_mut().zip(mean.as_chunks().0) {
                s.store(to, s.sub(s.load(to), s.load(mean)));
            }
        });
        if attention.format != KvFormat::Q8 {
            rotate_rows(key_rows, dim);
            rotate_rows(value_rows, dim);
        }
        simd!(s => {
            let rows = key_rows.chunks_exact_mut(dim).zip(key_words.chunks_exact_mut(dim / 4));
            for ((row, words), scales) in rows.zip(scales.iter_mut()) {
                let (scale, sum) = round_row(s, row);
                (scales.key, scales.key_sum) = (scale, sum * scale);
                join_quarters(s, row, words);
            }
            for (row, scales) in value_rows.chunks_exact_mut(dim).zip(scales.iter_mut()) {
                let (scale, _) = round_row(s, row);
                scales.inverse_value = scale.recip();
            }
            for (four, words) in value_rows.chunks_exact(4 * dim).zip(value_words.chunks_exact_mut(dim)) {
                join_quarters(s, four, words);
            }
        });
    });
    // Calls to `ln` would cost the loops above their registers.
    for scales in scales {
        scales.log_value = -scales.inverse_value.ln();
    }
}

/// Leaves an i8 in the lowest byte of each value. Returns their scale, which a NaN reaches, and their sum.
#[inline(always)]
fn round_row<S: Simd>(s: S, row: &mut [f32]) -> (f32, f32) {
    let vectors = row.as_chunks_mut::<LANES>().0;
    let mut largest = s.splat(127.0 * LEAST_SCALE);
    for vector in vectors.iter() {
        largest = s.max_integers(largest, s.abs(s.load(vector)));
    }
    for stage in 0..4 {
        largest = s.max_integers(largest, s.swap_lanes(largest, 1 << stage));
    }
    let scale = s.lanes(largest)[0] * (1.0 / 127.0);
    let (factor, mut sum) = (s.splat(inverse(scale)), s.splat(0.0));
    for vector in vectors {
        let rounded = s.fma(s.load(vector), factor, s.splat(ROUND));
        sum = s.add(sum, s.sub(rounded, s.splat(ROUND)));
        s.store(vector, rounded);
    }
    (scale, s.sum(sum))
}

/// Makes word `i` of the lowest bytes of value `i` of each quarter of `rounded`. A matmul may sum in any order,
/// so long as both of its sides have the same one.
#[inline(always)]
pub(super) fn join_quarters<S: Simd>(s: S, rounded: &[f32], words: &mut [f32]) {
    let len = words.len();
    each_vector!(at in len => {
        let mut parts = [s.splat(0.0); 4];
        for (quarter, part) in parts.iter_mut().enumerate() {
            *part = s.load_some(&rounded[quarter * len..][at()], 0.0);
        }
        s.store_some(&mut words[at()], s.join_bytes(parts));
    });
}
