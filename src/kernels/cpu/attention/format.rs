//! The types that keys and values are stored in. A row is one head of one token, and fills whole words
//! of 32 bits, so a cache of any type is an f32 tensor.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::kernels::cpu::gemm::{Rounded, Word, rotate_rows};
use crate::kernels::cpu::matrix::{Matrix, Values};
use crate::kernels::cpu::pool;
use crate::kernels::cpu::scratch::with_scratch;
use crate::kernels::cpu::simd::{LANES, Simd, simd};
use crate::quant::strip::{inverse, nearest_integer};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum KvFormat {
    #[default]
    F32,
    Bf16,
    F16,
    /// The row's integers, and then their scale in f32. The row is first [rotated](rotate_rows), which
    /// spreads its outlier channels over the others. Attention rotates its queries to match, and its result
    /// back.
    Q8,
}

impl KvFormat {
    /// This format if it can hold rows of `dim` values, and otherwise the next wider one that can.
    pub(crate) fn fitting(self, dim: usize) -> Self {
        match self {
            Self::Q8 if !dim.is_multiple_of(LANES) => Self::F16.fitting(dim),
            _ if !dim.is_multiple_of(2) => Self::F32,
            _ => self,
        }
    }

    pub(crate) fn values_per_word(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::Q8 => 4,
        }
    }

    /// The words in a row of `dim` values.
    pub(crate) fn words(self, dim: usize) -> usize {
        dim / self.values_per_word() + usize::from(self == Self::Q8)
    }

    /// The reverse of [`KvFormat::words`].
    pub(crate) fn dim(self, words: usize) -> usize {
        (words - usize::from(self == Self::Q8)) * self.values_per_word()
    }

    /// Rounds rows of `dim` values.
    pub(crate) fn pack(self, values: &[f32], dim: usize) -> Vec<f32> {
        if self == Self::Bf16 {
            return Rounded::new(values, dim).into_words();
        }
        let width = self.words(dim);
        let [words] = pool::new_blocks(values.len() / dim * width, width, |range, [words]| {
            let rows = &values[range.start / width * dim..range.end / width * dim];
            match self {
                Self::F16 => cast_slice_mut::<_, f16>(words).convert_from_f32_slice(rows),
                Self::Q8 => quantize(rows, dim, words),
                _ => words.copy_from_slice(rows),
            }
        });
        words
    }

    /// The reverse of [`KvFormat::pack`].
    pub(crate) fn unpack(self, words: &[f32], dim: usize) -> Vec<f32> {
        let width = self.words(dim);
        let [values] = pool::new_blocks(words.len() / width * dim, dim, |range, [values]| {
            self.widen(&words[range.start / dim * width..], dim, values);
            if self == Self::Q8 {
                rotate_rows(values, dim);
            }
        });
        values
    }

    /// Fills `out` from the first rows of `words`. Those in [`KvFormat::Q8`] stay rotated.
    pub(super) fn widen(self, words: &[f32], dim: usize, out: &mut [f32]) {
        let values = match self {
            Self::F32 => Values::F32(words),
            Self::Bf16 => Values::Bf16(cast_slice(words)),
            Self::F16 => Values::F16(cast_slice(words)),
            Self::Q8 => return dequantize(words, dim, out),
        };
        Matrix::strided(values, 1, out.len(), out.len()).read_row(0, out);
    }
}

impl From<Word> for KvFormat {
    fn from(word: Word) -> Self {
        match word {
            Word::F32 => Self::F32,
            Word::Bf16Pair => Self::Bf16,
        }
    }
}

fn quantize(rows: &[f32], dim: usize, words: &mut [f32]) {
    with_scratch([dim], |[rotated]| {
        for (row, words) in rows.chunks(dim).zip(words.chunks_mut(dim / 4 + 1)) {
            rotated.copy_from_slice(row);
            rotate_rows(rotated, dim);
            // Bits order as magnitudes do, and a NaN wins, so that it reaches the scale.
            let bits = rotated.iter().map(|value| value.abs().to_bits());
            let scale = f32::from_bits(bits.fold(0, u32::max)) / 127.0;
            let factor = inverse(scale);
            for (to, value) in cast_slice_mut::<_, i8>(words).iter_mut().zip(&*rotated) {
                *to = nearest_integer(value * factor) as i8;
            }
            words[dim / 4] = scale;
        }
    });
}

fn dequantize(words: &[f32], dim: usize, out: &mut [f32]) {
    simd!(s => for (row, out) in words.chunks(dim / 4 + 1).zip(out.chunks_mut(dim)) {
        let scale = s.splat(row[dim / 4]);
        for (integers, to) in cast_slice(row).as_chunks().0.iter().zip(out.as_chunks_mut().0) {
            s.store(to, s.mul(s.load_i8(integers), scale));
        }
    });
}
