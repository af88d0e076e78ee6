//! A tensor as bytes in one of the formats.

use std::fmt;

use bytemuck::{Pod, cast_slice};
use bytes::Bytes;

use super::float;
use super::format::Format;

/// A tensor's bytes, aligned for its format. They may be part of a memory map. Its rows are its
/// last axis.
#[derive(Clone)]
pub(crate) struct RawTensor {
    bytes: Bytes,
    pub(crate) format: Format,
    pub(crate) shape: Vec<usize>,
}

struct Owned<T>(Vec<T>);

impl<T: Pod> AsRef<[u8]> for Owned<T> {
    fn as_ref(&self) -> &[u8] {
        cast_slice(&self.0)
    }
}

impl RawTensor {
    /// Copies `bytes` only if they are not aligned.
    pub(crate) fn new(bytes: Bytes, format: Format, shape: Vec<usize>) -> Self {
        assert_eq!(bytes.len(), format.bytes(&shape));
        if bytes.as_ptr().addr().is_multiple_of(format.alignment()) {
            return Self {
                bytes,
                format,
                shape,
            };
        }
        Self::within(bytemuck::pod_collect_to_vec(&bytes), 0, format, shape)
    }

    /// From the part of `words` that starts at the word `first`. Words of 4 bytes are aligned for any
    /// format, and the last one may be partly unused.
    pub(crate) fn within(words: Vec<f32>, first: usize, format: Format, shape: Vec<usize>) -> Self {
        let start = first * size_of::<f32>();
        let bytes = Bytes::from_owner(Owned(words)).slice(start..start + format.bytes(&shape));
        Self {
            bytes,
            format,
            shape,
        }
    }

    pub(crate) fn from_f32(values: Vec<f32>, shape: Vec<usize>) -> Self {
        Self::within(values, 0, Format::F32, shape)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn rows(&self) -> usize {
        self.shape[..self.shape.len() - 1].iter().product()
    }

    pub(crate) fn cols(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    /// Faults a memory map's pages in now, while the tokenizer loads on another thread, and not in
    /// the first pass.
    pub(crate) fn prefault(&self) {
        let sampled = self.bytes.iter().step_by(1 << 16);
        std::hint::black_box(sampled.fold(0, |all, byte| all | byte));
    }

    /// One row as f32. This is the reference implementation of the kernels' widening loads.
    pub(crate) fn row(&self, row: usize) -> Vec<f32> {
        let cols = self.cols();
        let mut values = vec![0.0; cols];
        match self.format {
            Format::Float(float) => {
                let size = self.format.bytes(&[cols]);
                float::dequantize(float, &self.bytes[row * size..][..size], &mut values);
            }
            Format::Blocks(format) => format.dequantize(&self.bytes, cols, row, &mut values),
        }
        values
    }
}

impl fmt::Debug for RawTensor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?} {:?}", self.format, self.shape)
    }
}
