//! The types of tensors: their numbers in a file, and those that an export offers.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;

use crate::error::{Error, Result, invalid};
use crate::quant::{BlockFormat, FloatType, Format, GgufBlock};

const fn blocks(kind: GgufBlock) -> Option<Format> {
    Some(Format::Blocks(BlockFormat::Gguf(kind)))
}

/// Each type's number and name, and its format if we read it.
const TYPES: [(u32, &str, Option<Format>); 32] = [
    (0, "F32", Some(Format::F32)),
    (1, "F16", Some(Format::Float(FloatType::F16))),
    (30, "BF16", Some(Format::Float(FloatType::Bf16))),
    (8, "Q8_0", blocks(GgufBlock::Q8_0)),
    (2, "Q4_0", blocks(GgufBlock::Q4_0)),
    (3, "Q4_1", blocks(GgufBlock::Q4_1)),
    (6, "Q5_0", blocks(GgufBlock::Q5_0)),
    (7, "Q5_1", blocks(GgufBlock::Q5_1)),
    (12, "Q4_K", blocks(GgufBlock::Q4K)),
    (13, "Q5_K", blocks(GgufBlock::Q5K)),
    (14, "Q6_K", blocks(GgufBlock::Q6K)),
    (20, "IQ4_NL", blocks(GgufBlock::Iq4Nl)),
    (23, "IQ4_XS", blocks(GgufBlock::Iq4Xs)),
    (9, "Q8_1", None),
    (10, "Q2_K", None),
    (11, "Q3_K", None),
    (15, "Q8_K", None),
    (16, "IQ2_XXS", None),
    (17, "IQ2_XS", None),
    (18, "IQ3_XXS", None),
    (19, "IQ1_S", None),
    (21, "IQ3_S", None),
    (22, "IQ2_S", None),
    (24, "I8", None),
    (25, "I16", None),
    (26, "I32", None),
    (27, "I64", None),
    (28, "F64", None),
    (29, "IQ1_M", None),
    (34, "TQ1_0", None),
    (35, "TQ2_0", None),
    (39, "MXFP4", None),
];

pub(super) fn format_of(number: u32) -> Result<Format> {
    let name = match TYPES.iter().find(|(own, ..)| *own == number) {
        Some((_, _, Some(format))) => return Ok(*format),
        Some((_, name, None)) => (*name).to_owned(),
        None => format!("number {number}"),
    };
    let readable = TYPES.iter().filter(|(.., format)| format.is_some());
    let known = readable.map(|(_, name, _)| name).join(", ");
    Err(invalid!(
        "the type {name} is not supported; these are: {known}"
    ))
}

/// The number and the name of a format that a file can hold.
#[cfg(feature = "text")]
pub(crate) fn identify(format: Format) -> (u32, &'static str) {
    let found = TYPES.iter().find(|(.., own)| *own == Some(format));
    let (number, name, _) = found.expect("it is one of GGUF's types");
    (*number, name)
}

/// The size of a tensor in a file, if its rows are whole blocks and the size fits a `usize`.
pub(super) fn file_bytes(format: Format, shape: &[usize]) -> Option<usize> {
    let (&cols, outer) = shape.split_last()?;
    let (block_len, block_bytes) = match format {
        Format::Float(float) => (1, float.bytes()),
        Format::Blocks(BlockFormat::Gguf(kind)) => (kind.block_len(), kind.block_bytes()),
        Format::Blocks(_) => return None,
    };
    if !cols.is_multiple_of(block_len) {
        return None;
    }
    let row_bytes = (cols / block_len).checked_mul(block_bytes)?;
    outer
        .iter()
        .try_fold(row_bytes, |bytes, &len| bytes.checked_mul(len))
}

/// The type of the matrices in an exported GGUF file. Norms and biases are always f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GgufType {
    /// 16 bits, up to 65504.
    #[default]
    F16,
    /// 16 bits with the range of f32.
    Bf16,
    /// 8.5 bits a weight.
    Q8_0,
    /// 4.5 bits a weight. The head, and an embedding that serves as the head, are in
    /// [`Self::Q8_0`].
    Q4_0,
}

#[cfg(feature = "text")]
impl GgufType {
    pub(super) fn format(self) -> Format {
        match self {
            Self::F16 => Format::Float(FloatType::F16),
            Self::Bf16 => Format::Float(FloatType::Bf16),
            Self::Q8_0 => Format::Blocks(BlockFormat::Gguf(GgufBlock::Q8_0)),
            Self::Q4_0 => Format::Blocks(BlockFormat::Gguf(GgufBlock::Q4_0)),
        }
    }

    /// The value of `general.file_type`.
    pub(super) fn file_type(self) -> usize {
        match self {
            Self::F16 => 1,
            Self::Q4_0 => 2,
            Self::Q8_0 => 7,
            Self::Bf16 => 32,
        }
    }
}

impl fmt::Display for GgufType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for GgufType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::F16, Self::Bf16, Self::Q8_0, Self::Q4_0]
            .into_iter()
            .find(|kind| kind.to_string().eq_ignore_ascii_case(text));
        found.ok_or_else(|| {
            invalid!(
                "unknown type {text:?}; choose f16, bf16, q8_0 or q4_0. llama-quantize makes the others from f16"
            )
        })
    }
}
