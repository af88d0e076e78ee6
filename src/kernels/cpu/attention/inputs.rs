//! What attention is given, and its keys and values in the forms that matmuls take.

use std::borrow::Cow;
use std::ops::Range;

use super::format::KvFormat;
use crate::kernels::cpu::gemm::{Left, Word};
use crate::kernels::cpu::pool;
use crate::kernels::cpu::scratch::with_scratch;

/// Queries and results are `[batch, seq, heads, dim]`, in f32.
#[derive(Clone, Copy)]
pub(crate) struct Attention<'a> {
    pub(crate) queries: &'a [f32],
    pub(crate) keys: &'a [f32],
    pub(crate) values: &'a [f32],
    pub(crate) format: KvFormat,
    /// What the matmuls of many queries multiply. The backward pass needs keys and values in that format.
    pub(crate) word: Word,
    /// Whether many queries that each see [many keys](super::int8::LONG) multiply in int8 instead. That has no
    /// backward pass.
    pub(crate) allows_int8: bool,
    pub(crate) shape: [usize; 4],
    pub(crate) key_heads: usize,
    /// The distance in values between batch rows, heads and positions of the keys and values.
    pub(crate) key_strides: [usize; 3],
    /// The keys that each query position sees, `[batch, seq]`. None is empty, and neither end ever
    /// moves back.
    pub(crate) visible: &'a [Range<usize>],
}

impl<'a> Attention<'a> {
    /// The query heads that share a key head.
    pub(super) fn group(&self) -> usize {
        self.shape[2] / self.key_heads
    }

    pub(super) fn scale(&self) -> f32 {
        (self.shape[3] as f32).sqrt().recip()
    }

    /// Where a key's values start. `head` counts key heads through the whole batch.
    pub(super) fn offset(&self, head: usize, key: usize) -> usize {
        let [batch_stride, head_stride, stride] = self.key_strides;
        head / self.key_heads * batch_stride + head % self.key_heads * head_stride + key * stride
    }

    /// A head's stored keys or values from `key` on.
    pub(super) fn stored(&self, source: &'a [f32], head: usize, key: usize) -> &'a [f32] {
        &source[self.offset(head, key) / self.format.values_per_word()..]
    }

    /// From the first key that any query sees to the last.
    pub(super) fn seen_keys(&self) -> Range<usize> {
        let starts = self.visible.iter().map(|seen| seen.start);
        let ends = self.visible.iter().map(|seen| seen.end);
        starts.min().unwrap_or(0)..ends.max().unwrap_or(0)
    }

    /// The keys that each query sees, counted from the key `first`.
    pub(super) fn visible_from(&self, first: usize) -> Vec<Range<usize>> {
        let shifted = |keys: &Range<usize>| keys.start - first..keys.end - first;
        self.visible.iter().map(shifted).collect()
    }

    /// Some of a cache's keys or values as words for the matmuls, `[batch, key_heads, keys, dim]`.
    pub(super) fn to_words(self, source: &'a [f32], keys: &Range<usize>) -> Vec<f32> {
        /// The rows that are widened at a time.
        const RUN: usize = 64;
        let [batch, _, _, dim] = self.shape;
        let width = self.word.count(dim);
        let len = batch * self.key_heads * keys.len() * width;
        let [words] = pool::new_blocks(len, width, |range, [mut words]| {
            let mut row = range.start / width;
            while !words.is_empty() {
                let (head, key) = (row / keys.len(), keys.start + row % keys.len());
                let rows = RUN.min(keys.end - key).min(words.len() / width);
                let stored = self.stored(source, head, key);
                let to = words.split_off_mut(..rows * width).expect("they are there");
                match self.word {
                    Word::F32 => self.format.widen(stored, dim, to),
                    Word::Bf16Pair => with_scratch([rows * dim], |[values]| {
                        self.format.widen(stored, dim, values);
                        self.word.along_rows(values, to);
                    }),
                }
                row += rows;
            }
        });
        words
    }

    /// A head's keys or values from `first` on, for a matmul that sums over `dim`.
    pub(super) fn by_dim(&self, source: &'a [f32], head: usize, first: usize) -> Left<'a> {
        let start = self.word.count(self.offset(head, first));
        Left::rows(&source[start..], self.word.count(self.key_strides[2]))
    }

    /// The keys or values, for matmuls that sum over the keys.
    pub(super) fn by_key(&self, source: &'a [f32]) -> ByKey<'a> {
        if self.word == Word::F32 {
            return ByKey {
                words: source.into(),
                strides: self.key_strides,
                first: 0,
                spacing: 1,
                key_heads: self.key_heads,
                word: self.word,
            };
        }
        let [batch, _, _, dim] = self.shape;
        let Range { start: first, end } = self.seen_keys();
        // A tile's first key starts a word. Where those keys are both even and odd, every key does.
        let spacing = if self.visible.iter().all(|seen| seen.start % 2 == first % 2) {
            2
        } else {
            1
        };
        let pairs = (end - first).div_ceil(spacing);
        let len = batch * self.key_heads * pairs * dim;
        let [words] = pool::new_blocks(len, dim, |range, [words]| {
            for (index, words) in (range.start / dim..).zip(words.chunks_exact_mut(dim)) {
                let words: &mut [u32] = bytemuck::cast_slice_mut(words);
                let pair = first + spacing * (index % pairs);
                for key in pair..end.min(pair + 2) {
                    let start = self.offset(index / pairs, key);
                    let values: &[u16] = &bytemuck::cast_slice(source)[start..start + dim];
                    for (word, &value) in words.iter_mut().zip(values) {
                        *word |= u32::from(value) << (16 * (key - pair));
                    }
                }
            }
        });
        ByKey {
            words: words.into(),
            strides: [self.key_heads * pairs * dim, pairs * dim, dim],
            first,
            spacing,
            key_heads: self.key_heads,
            word: self.word,
        }
    }
}

/// Keys or values in words that hold one element of neighbouring keys.
pub(super) struct ByKey<'a> {
    words: Cow<'a, [f32]>,
    /// In words: between batch rows, heads, and the words of one element.
    strides: [usize; 3],
    /// The key in the first word.
    first: usize,
    /// The keys from the start of one word to that of the next.
    spacing: usize,
    key_heads: usize,
    word: Word,
}

impl ByKey<'_> {
    /// A head's keys or values from `key` on, which starts a word.
    pub(super) fn starting_at(&self, head: usize, key: usize) -> Left<'_> {
        let [batch_stride, head_stride, stride] = self.strides;
        let head_start = head / self.key_heads * batch_stride + head % self.key_heads * head_stride;
        let start = head_start + (key - self.first) / self.spacing * stride;
        Left::columns(
            &self.words[start..],
            stride * self.word.values() / self.spacing,
        )
    }
}

/// Whether two neighbouring queries, given as the keys that they see, belong to the same sequence.
pub(super) fn in_one_sequence(earlier: &Range<usize>, later: &Range<usize>) -> bool {
    later.start < earlier.end
}
