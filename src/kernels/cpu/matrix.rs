//! A borrowed matrix in any of the types that weights are held in, and reading it as f32.

use std::ops::Range;

use bytemuck::cast_slice;
use half::{bf16, f16};

use super::pool;
use super::simd::{LANES, Simd, each_vector, prefetch};
use crate::quant::q8::{BLOCK_LEN as Q8_BLOCK, Q8};
use crate::quant::{FloatType, Format, RawTensor};

#[derive(Clone, Copy)]
pub(crate) enum Values<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
    Q8(Q8<'a>),
}

/// Row `r` is the `cols` values from `r * stride`. [`Matrix::strided`] checks that all of them
/// exist.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub(super) values: Values<'a>,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(super) stride: usize,
}

/// Runs `body` with `source` bound to the matrix's values as a [`Widen`], and `s` as in [`simd!`].
macro_rules! with_source {
    ($matrix:expr, $s:ident, $source:ident => $body:expr) => {
        match $matrix.values {
            $crate::kernels::cpu::matrix::Values::F32($source) => $crate::kernels::cpu::simd::simd!($s => $body),
            $crate::kernels::cpu::matrix::Values::Bf16($source) => $crate::kernels::cpu::simd::simd!($s => $body),
            $crate::kernels::cpu::matrix::Values::F16($source) => $crate::kernels::cpu::simd::simd!($s => $body),
            $crate::kernels::cpu::matrix::Values::Q8($source) => $crate::kernels::cpu::simd::simd!($s => $body),
        }
    };
}
pub(super) use with_source;

impl<'a> Matrix<'a> {
    pub(crate) fn of(tensor: &'a RawTensor) -> Self {
        let bytes = tensor.bytes();
        let values = match tensor.format {
            Format::Float(FloatType::F32) => Values::F32(cast_slice(bytes)),
            Format::Float(FloatType::Bf16) => Values::Bf16(cast_slice(bytes)),
            Format::Float(FloatType::F16) => Values::F16(cast_slice(bytes)),
            Format::Q8 => Values::Q8(Q8::new(bytes)),
        };
        let cols = tensor.cols();
        Self::strided(values, tensor.rows(), cols, tensor.format.row_len(cols))
    }

    pub(crate) fn f32(values: &'a [f32], cols: usize) -> Self {
        Self::strided(Values::F32(values), values.len() / cols, cols, cols)
    }

    pub(super) fn strided(values: Values<'a>, rows: usize, cols: usize, stride: usize) -> Self {
        let len = match values {
            Values::F32(values) => values.len(),
            Values::Bf16(values) => values.len(),
            Values::F16(values) => values.len(),
            Values::Q8(q8) => q8.quants.len().min(q8.scales.len() * Q8_BLOCK),
        };
        assert!(
            rows == 0 || (rows - 1) * stride + cols <= len,
            "the matrix is larger than its values"
        );
        Self {
            values,
            rows,
            cols,
            stride,
        }
    }

    /// Where some rows lie in memory.
    pub(super) fn addresses(self, rows: Range<usize>) -> Range<usize> {
        let (start, size) = match self.values {
            Values::F32(values) => (values.as_ptr().addr(), 4),
            Values::Bf16(values) => (values.as_ptr().addr(), 2),
            Values::F16(values) => (values.as_ptr().addr(), 2),
            Values::Q8(q8) => (q8.quants.as_ptr().addr(), 1),
        };
        start + rows.start * self.stride * size..start + rows.end * self.stride * size
    }

    /// Copies the start of one row as f32.
    pub(crate) fn read_row(self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows && out.len() <= self.cols);
        with_source!(self, s, source => each_vector!(at in out.len() => {
            // SAFETY: the row and its columns are inside the matrix.
            let value = unsafe { source.load_some(s, row * self.stride + at().start, at().len()) };
            s.store_some(&mut out[at()], value);
        }));
    }

    /// Copies whole rows, from `first` on, as f32.
    pub(crate) fn read_rows(self, first: usize, out: &mut [f32]) {
        pool::for_blocks([out], self.cols, |range, [out]| {
            for (i, row) in out.chunks_mut(self.cols).enumerate() {
                self.read_row(first + range.start / self.cols + i, row);
            }
        });
    }
}

/// Values that widen to f32 as they are loaded.
pub(super) trait Widen: Copy {
    /// Bytes per value.
    const SIZE: usize;

    fn get(self, index: usize) -> f32;

    fn prefetch(self, index: usize);

    /// # Safety
    /// Sixteen values from `index` must exist. For [`Q8`] they must lie in one block.
    unsafe fn load<S: Simd>(self, s: S, index: usize) -> S::V;

    /// Loads `count` values, at most sixteen, and zeros after them.
    ///
    /// # Safety
    /// As for [`Widen::load`], for `count` values.
    #[inline(always)]
    unsafe fn load_some<S: Simd>(self, s: S, index: usize, count: usize) -> S::V {
        if count >= LANES {
            // SAFETY: promised by the caller.
            return unsafe { self.load(s, index) };
        }
        s.load(&self.gather(index, count))
    }

    #[cold]
    fn gather(self, index: usize, count: usize) -> [f32; LANES] {
        std::array::from_fn(|lane| {
            if lane < count {
                self.get(index + lane)
            } else {
                0.0
            }
        })
    }
}

macro_rules! widen_float {
    ($float:ty, $load:ident) => {
        impl Widen for &[$float] {
            const SIZE: usize = size_of::<$float>();

            fn get(self, index: usize) -> f32 {
                self[index].into()
            }

            #[inline(always)]
            fn prefetch(self, index: usize) {
                prefetch(self.as_ptr().wrapping_add(index));
            }

            #[inline(always)]
            unsafe fn load<S: Simd>(self, s: S, index: usize) -> S::V {
                debug_assert!(index + LANES <= self.len());
                // SAFETY: the caller promises that sixteen values exist.
                s.$load(unsafe { &*self.as_ptr().add(index).cast() })
            }
        }
    };
}

widen_float!(f32, load);
widen_float!(bf16, load_bf16);
widen_float!(f16, load_f16);

impl Widen for Q8<'_> {
    const SIZE: usize = 1;

    fn get(self, index: usize) -> f32 {
        self.dequantize(index)
    }

    #[inline(always)]
    fn prefetch(self, index: usize) {
        prefetch(self.quants.as_ptr().wrapping_add(index));
    }

    #[inline(always)]
    unsafe fn load<S: Simd>(self, s: S, index: usize) -> S::V {
        debug_assert!(index + LANES <= self.quants.len() && index % Q8_BLOCK + LANES <= Q8_BLOCK);
        // SAFETY: the caller promises that sixteen values exist, so their block's scale does too.
        let (quants, scale) = unsafe {
            (
                &*self.quants.as_ptr().add(index).cast(),
                *self.scales.get_unchecked(index / Q8_BLOCK),
            )
        };
        s.mul(s.load_i8(quants), s.splat(scale))
    }
}
