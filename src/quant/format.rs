//! The list of formats, and the one place that works out their sizes.

use std::fmt;
use std::str::FromStr;

use bytemuck::cast_slice;

use super::float::FloatType;
use super::gguf::{self, GgufBlock};
use super::strip::{Column, GROUP_LEN, STRIP_ROWS};
use super::{q4, q8};
use crate::error::{Error, Result, invalid};

/// How the values of a tensor lie in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Format {
    /// Row after row.
    Float(FloatType),
    /// The scales of the columns, if the format has any, and then [strip](super::strip) after strip.
    Blocks(BlockFormat),
}

impl Format {
    pub(crate) const F32: Self = Self::Float(FloatType::F32);

    /// What the address of a tensor must be a multiple of.
    pub(super) fn alignment(self) -> usize {
        match self {
            Self::Float(float) => float.bytes(),
            Self::Blocks(_) => align_of::<f32>(),
        }
    }

    /// The size of a tensor whose rows are its last axis.
    pub(crate) fn bytes(self, shape: &[usize]) -> usize {
        let (&cols, outer) = shape.split_last().expect("weights have an axis");
        let rows: usize = outer.iter().product();
        match self {
            Self::Float(float) => rows * cols * float.bytes(),
            Self::Blocks(format) => {
                let strips = rows.div_ceil(STRIP_ROWS) * format.strip_bytes(cols);
                format.column_scale_count(cols) * size_of::<f32>() + strips
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BlockFormat {
    Q8,
    Q4,
    /// These come from files alone: nothing is quantized to them at load.
    Gguf(GgufBlock),
}

impl BlockFormat {
    /// The columns of a strip, with the zeros that fill up its last block.
    pub(crate) fn padded_cols(self, cols: usize) -> usize {
        match self {
            Self::Q8 => cols.next_multiple_of(q8::BLOCK_LEN),
            Self::Q4 => cols.next_multiple_of(GROUP_LEN),
            Self::Gguf(kind) => cols.next_multiple_of(kind.block_len()),
        }
    }

    /// A format has a scale for each padded column, or none.
    pub(crate) fn column_scale_count(self, cols: usize) -> usize {
        match self {
            Self::Q8 | Self::Gguf(_) => 0,
            Self::Q4 => self.padded_cols(cols),
        }
    }

    /// The column scales and the strips of a matrix that has `cols` columns.
    pub(crate) fn split(self, bytes: &[u8], cols: usize) -> (Option<&[f32]>, &[u8]) {
        let (scales, strips) = bytes.split_at(self.column_scale_count(cols) * size_of::<f32>());
        ((!scales.is_empty()).then(|| cast_slice(scales)), strips)
    }

    pub(crate) fn strip_bytes(self, cols: usize) -> usize {
        match self {
            Self::Q8 => q8::strip_bytes(cols),
            Self::Q4 => q4::strip_bytes(cols),
            Self::Gguf(kind) => kind.layout().strip_bytes(cols),
        }
    }

    /// Writes one strip from its padded columns, already divided by any column scales.
    #[inline(always)]
    pub(crate) fn quantize(self, columns: &[Column], strip: &mut [u8]) {
        match self {
            Self::Q8 => q8::quantize(columns, strip),
            Self::Q4 => q4::quantize(columns, strip),
            Self::Gguf(_) => unreachable!("no weight type asks for it"),
        }
    }

    /// Writes the first `values.len()` values of one row of a matrix that has `cols` columns.
    pub(crate) fn dequantize(self, bytes: &[u8], cols: usize, row: usize, values: &mut [f32]) {
        let size = self.strip_bytes(cols);
        let (column_scales, strips) = self.split(bytes, cols);
        let strip = &strips[row / STRIP_ROWS * size..][..size];
        match self {
            Self::Q8 => q8::dequantize(strip, row % STRIP_ROWS, values),
            Self::Q4 => q4::dequantize(strip, row % STRIP_ROWS, values),
            Self::Gguf(kind) => gguf::dequantize(kind.layout(), strip, row % STRIP_ROWS, values),
        }
        for (value, scale) in values.iter_mut().zip(column_scales.unwrap_or_default()) {
            *value *= scale;
        }
    }
}

/// How frozen weights are held in memory. [`Compute`](crate::Compute) says how they are multiplied.
///
/// libtorch refuses [`Self::Q8`] and [`Self::Q4`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightType {
    /// As in the file. Floats are read in place.
    #[default]
    Auto,
    /// Converted at load, if the file has another type.
    Float(FloatType),
    /// Quantized at load to 8 bits, in blocks of 64 that share a scale.
    Q8,
    /// Quantized at load to 4 bits, with a scale for each row, each column and each group of 32.
    /// The head, and an embedding that serves as the head, are held as [`Self::Q8`]. So is the
    /// projection of values, where it is at most 3.5% of a block.
    Q4,
}

impl WeightType {
    /// Whether the weights are held as integers with scales.
    pub fn is_quantized(self) -> bool {
        matches!(self, Self::Q8 | Self::Q4)
    }

    /// The format of a matrix that its file holds in `stored`.
    pub(crate) fn format(self, stored: Format) -> Format {
        match self {
            Self::Auto => stored,
            Self::Float(float) => Format::Float(float),
            Self::Q8 => Format::Blocks(BlockFormat::Q8),
            Self::Q4 => Format::Blocks(BlockFormat::Q4),
        }
    }
}

impl From<Format> for WeightType {
    fn from(format: Format) -> Self {
        match format {
            Format::Float(float) => Self::Float(float),
            Format::Blocks(BlockFormat::Q8) => Self::Q8,
            Format::Blocks(BlockFormat::Q4) => Self::Q4,
            // A matrix that is changed, as by new tokens, loses little more in 8 bits.
            Format::Blocks(BlockFormat::Gguf(_)) => Self::Q8,
        }
    }
}

impl fmt::Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Float(float) => float.fmt(f),
            Self::Q8 => f.pad("q8"),
            Self::Q4 => f.pad("q4"),
        }
    }
}

impl FromStr for WeightType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.parse()) {
            ("auto", _) => Ok(Self::Auto),
            ("q8", _) => Ok(Self::Q8),
            ("q4", _) => Ok(Self::Q4),
            (_, Ok(float)) => Ok(Self::Float(float)),
            _ => Err(invalid!(
                "unknown type {text:?}; choose auto, f32, bf16, f16, q8 or q4"
            )),
        }
    }
}
