//! A borrowed matrix in any of the types that weights are held in, and reading it as f32.

use std::ops::Range;

use bytemuck::cast_slice;
use half::{bf16, f16};

use super::pool;
use super::simd::{LANES, Simd, each_vector, prefetch};
use crate::quant::{BlockFormat, FloatType, Format, RawTensor};

#[derive(Clone, Copy)]
pub(crate) enum Values<'a> {
    F32(&'a [f32]),
    Bf16(&'a [bf16]),
    F16(&'a [f16]),
    Blocks(BlockFormat, &'a [u8]),
}

/// Among floats, row `r` is the `cols` values from `r * stride`. [`Matrix::strided`] checks that
/// all of them exist.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub(super) values: Values<'a>,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(super) stride: usize,
}

/// Runs `body` with `source` bound to a float matrix's values as a [`Widen`], and `s` as in
/// [`simd!`].
macro_rules! with_floats {
    ($matrix:expr, $s:ident, $source:ident => $body:expr) => {{
        use $crate::kernels::cpu::matrix::Values;
        use $crate::kernels::cpu::simd::simd;
        match $matrix.values {
            Values::F32($source) => simd!($s => $body),
            Values::Bf16($source) => simd!($s => $body),
            Values::F16($source) => simd!($s => $body),
            Values::Blocks(..) => unreachable!("the caller has seen that these are floats"),
        }
    }};
}
pub(super) use with_floats;

impl<'a> Matrix<'a> {
    pub(crate) fn of(tensor: &'a RawTensor) -> Self {
        let bytes = tensor.bytes();
        let values = match tensor.format {
            Format::Float(FloatType::F32) => Values::F32(cast_slice(bytes)),
            Format::Float(FloatType::Bf16) => Values::Bf16(cast_slice(bytes)),
            Format::Float(FloatType::F16) => Values::F16(cast_slice(bytes)),
            Format::Blocks(format) => Values::Blocks(format, bytes),
        };
        Self::strided(values, tensor.rows(), tensor.cols(), tensor.cols())
    }

    pub(crate) fn f32(values: &'a [f32], cols: usize) -> Self {
        Self::strided(Values::F32(values), values.len() / cols, cols, cols)
    }

    pub(super) fn strided(values: Values<'a>, rows: usize, cols: usize, stride: usize) -> Self {
        let floats = if rows == 0 {
            0
        } else {
            (rows - 1) * stride + cols
        };
        let fits = match values {
            Values::F32(values) => floats <= values.len(),
            Values::Bf16(values) => floats <= values.len(),
            Values::F16(values) => floats <= values.len(),
            Values::Blocks(format, bytes) => {
                Format::Blocks(format).bytes(&[rows, cols]) <= bytes.len()
            }
        };
        assert!(fits, "the matrix is larger than its values");
        Self {
            values,
            rows,
            cols,
            stride,
        }
    }

    pub(super) fn is_quantized(self) -> bool {
        matches!(self.values, Values::Blocks(..))
    }

    /// What the columns of a quantized matrix are multiplied by, if its format has that. There are
    /// whole groups of them.
    pub(super) fn column_scales(self) -> Option<&'a [f32]> {
        match self.values {
            Values::Blocks(format, bytes) => format.split(bytes, self.cols).0,
            _ => None,
        }
    }

    /// Where the rows from `first` on lie in memory.
    pub(super) fn addresses(self, first: usize) -> Range<usize> {
        let (start, format) = match self.values {
            Values::F32(values) => (values.as_ptr().addr(), Format::F32),
            Values::Bf16(values) => (values.as_ptr().addr(), Format::Float(FloatType::Bf16)),
            Values::F16(values) => (values.as_ptr().addr(), Format::Float(FloatType::F16)),
            Values::Blocks(format, bytes) => (bytes.as_ptr().addr(), Format::Blocks(format)),
        };
        let address = |row| start + format.bytes(&[row, self.stride]);
        address(first)..address(self.rows)
    }

    /// Copies the first `out.len()` values of one row as f32.
    pub(crate) fn read_row(self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows && out.len() <= self.cols);
        if let Values::Blocks(format, bytes) = self.values {
            return format.dequantize(bytes, self.cols, row, out);
        }
        with_floats!(self, s, source => each_vector!(at in out.len() => {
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

    pub(crate) fn to_f32(self) -> Vec<f32> {
        let [values] = pool::new_blocks(self.rows * self.cols, self.cols, |range, [out]| {
            for (i, row) in out.chunks_mut(self.cols).enumerate() {
                self.read_row(range.start / self.cols + i, row);
            }
        });
        values
    }
}

/// Numbers that widen to f32 as they are loaded.
pub(super) trait Widen: Copy {
    /// Bytes per value.
    const SIZE: usize;

    fn get(self, index: usize) -> f32;

    fn prefetch(self, index: usize);

    /// # Safety
    /// Sixteen values from `index` must exist.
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

macro_rules! widen {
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

widen!(f32, load);
widen!(bf16, load_bf16);
widen!(f16, load_f16);
widen!(i8, load_i8);
