//! The list of formats, and the one place that works out their sizes.

use std::fmt;
use std::str::FromStr;

use super::{float::FloatType, q8};
use crate::error::{Error, Result, invalid};

/// How the values of a tensor lie in memory. Each row is padded to whole blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Float(FloatType),
    Q8,
}

impl Format {
    pub(crate) const F32: Self = Self::Float(FloatType::F32);

    fn block_len(self) -> usize {
        match self {
            Self::Float(_) => 1,
            Self::Q8 => q8::BLOCK_LEN,
        }
    }

    fn block_bytes(self) -> usize {
        match self {
            Self::Float(float) => float.bytes(),
            Self::Q8 => q8::BLOCK_BYTES,
        }
    }

    /// What the address of a tensor must be a multiple of.
    pub(super) fn alignment(self) -> usize {
        match self {
            Self::Float(float) => float.bytes(),
            Self::Q8 => align_of::<f32>(),
        }
    }

    /// The values in a row of `cols`, padding included.
    pub(crate) fn row_len(self, cols: usize) -> usize {
        cols.next_multiple_of(self.block_len())
    }

    /// The size of a tensor whose rows are its last axis.
    pub(crate) fn bytes(self, shape: &[usize]) -> usize {
        let (&cols, outer) = shape.split_last().expect("weights have an axis");
        let rows: usize = outer.iter().product();
        rows * cols.div_ceil(self.block_len()) * self.block_bytes()
    }
}

/// How frozen weights are held in memory. Arithmetic is in f32 whichever is chosen.
///
/// Only Flex and ndarray have kernels for mixed types. Other backends widen floats to f32 and
/// refuse [`Self::Q8`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightType {
    /// As in the file, read in place.
    #[default]
    Auto,
    /// Converted at load, if the file has another type.
    Float(FloatType),
    /// Quantized at load to 8 bits, in blocks of 64 that share a scale.
    Q8,
}

impl WeightType {
    /// The format of a matrix that its file holds in `stored`.
    pub(crate) fn format(self, stored: Format) -> Format {
        match self {
            Self::Auto => stored,
            Self::Float(float) => Format::Float(float),
            Self::Q8 => Format::Q8,
        }
    }
}

impl From<Format> for WeightType {
    fn from(format: Format) -> Self {
        match format {
            Format::Float(float) => Self::Float(float),
            Format::Q8 => Self::Q8,
        }
    }
}

impl fmt::Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Float(float) => float.fmt(f),
            Self::Q8 => f.pad("q8"),
        }
    }
}

impl FromStr for WeightType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.parse()) {
            ("auto", _) => Ok(Self::Auto),
            ("q8", _) => Ok(Self::Q8),
            (_, Ok(float)) => Ok(Self::Float(float)),
            _ => Err(invalid!(
                "unknown type {text:?}; choose auto, f32, bf16, f16 or q8"
            )),
        }
    }
}
