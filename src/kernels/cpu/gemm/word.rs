//! The two things that a word of a float matmul can hold, and making words from f32.

use crate::kernels::cpu::simd::{Bf16Dot, Bf16Set, LANES, Simd, with_bf16};

/// A bf16 matmul is an f32 matmul of half the depth, in which a word holds two values that are
/// neighbours in depth. Words are kept in slices of f32, whatever they hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Word {
    F32,
    Bf16Pair,
}

impl Word {
    /// The values in a word.
    pub(crate) fn values(self) -> usize {
        match self {
            Self::F32 => 1,
            Self::Bf16Pair => 2,
        }
    }

    /// The words that `values` take.
    pub(crate) fn count(self, values: usize) -> usize {
        values.div_ceil(self.values())
    }

    /// Rows of `stride` values, a multiple of 16, as words that run down the columns. They are
    /// written to `spare`, unless they are the values themselves.
    pub(crate) fn down_columns<'a>(
        self,
        rows: &'a [f32],
        stride: usize,
        spare: &'a mut [f32],
    ) -> &'a [f32] {
        if self == Self::F32 {
            return rows;
        }
        pair_rows(rows, stride, spare);
        spare
    }

    /// Values as words that run along the rows. `spare` is as above.
    pub(crate) fn along_rows<'a>(self, values: &'a [f32], spare: &'a mut [f32]) -> &'a [f32] {
        if self == Self::F32 {
            return values;
        }
        pair_neighbours(values, spare);
        spare
    }
}

/// Rounds rows `2 * i` and `2 * i + 1` into row `i` of `words`. A last odd row is paired with zeros.
pub(super) fn pair_rows(rows: &[f32], stride: usize, words: &mut [f32]) {
    with_bf16!(Bf16Set::current(), d => {
        let s = d.simd();
        for (two, words) in rows.chunks(2 * stride).zip(words.chunks_exact_mut(stride)) {
            let (first, second) = two.as_chunks::<LANES>().0.split_at(stride / LANES);
            for (i, to) in words.as_chunks_mut().0.iter_mut().enumerate() {
                let second = second.get(i).unwrap_or(&[0.0; LANES]);
                s.store(to, d.pair_lanes(s.load(&first[i]), s.load(second)));
            }
        }
    });
}

/// Rounds values `2 * i` and `2 * i + 1` into word `i`. A last odd value is paired with zero.
pub(super) fn pair_neighbours(values: &[f32], words: &mut [f32]) {
    let words = &mut words[..values.len().div_ceil(2)];
    let (whole, rest) = values.as_chunks::<{ 2 * LANES }>();
    with_bf16!(Bf16Set::current(), d => {
        let s = d.simd();
        for (values, to) in whole.iter().zip(words.as_chunks_mut().0) {
            let (first, second) = values.split_at(LANES);
            s.store(to, d.narrow(s.load_some(first, 0.0), s.load_some(second, 0.0)));
        }
        if !rest.is_empty() {
            let (first, second) = rest.split_at(rest.len().min(LANES));
            let last = d.narrow(s.load_some(first, 0.0), s.load_some(second, 0.0));
            s.store_some(&mut words[whole.len() * LANES..], last);
        }
    });
}
