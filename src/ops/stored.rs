//! Tensors as files hold them, and the types that weights can be held in.

use std::fmt;
use std::str::FromStr;

use bytemuck::{Pod, cast_slice};
use bytes::Bytes;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, invalid};
use crate::kernels::cpu::matrix::{Matrix, Values};

/// A floating-point type of a saved tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum FloatType {
    /// 32 bits. Nothing that training changed is rounded away.
    #[default]
    F32,
    /// 16 bits with the range of f32.
    Bf16,
    /// 16 bits, up to 65504.
    F16,
}

impl FloatType {
    pub(crate) fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

impl fmt::Display for FloatType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl FromStr for FloatType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = [Self::F32, Self::Bf16, Self::F16]
            .into_iter()
            .find(|float| float.to_string() == text);
        found.ok_or_else(|| invalid!("unknown type {text:?}; choose f32, bf16 or f16"))
    }
}

/// How frozen weights are held in memory. Arithmetic is in f32 whichever is chosen.
///
/// Only Flex and ndarray have kernels for mixed types. Other backends widen floats to f32 and refuse [`Self::Q8`].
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

/// A tensor's bytes, aligned for its type. They may be part of a memory map.
#[derive(Clone)]
pub(crate) struct Stored {
    bytes: Bytes,
    pub(crate) float: FloatType,
    pub(crate) shape: Vec<usize>,
}

struct Owned<T>(Vec<T>);

impl<T: Pod> AsRef<[u8]> for Owned<T> {
    fn as_ref(&self) -> &[u8] {
        cast_slice(&self.0)
    }
}

impl Stored {
    pub(crate) fn new(bytes: Bytes, float: FloatType, shape: Vec<usize>) -> Self {
        assert_eq!(bytes.len(), shape.iter().product::<usize>() * float.bytes());
        if bytes.as_ptr().addr().is_multiple_of(float.bytes()) {
            return Self {
                bytes,
                float,
                shape,
            };
        }
        let aligned = Bytes::from_owner(Owned::<u32>(bytemuck::pod_collect_to_vec(&bytes)));
        Self {
            bytes: aligned.slice(..bytes.len()),
            float,
            shape,
        }
    }

    pub(crate) fn from_f32(values: Vec<f32>, shape: Vec<usize>) -> Self {
        Self::new(Bytes::from_owner(Owned(values)), FloatType::F32, shape)
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Faults a memory map's pages in now, while the tokenizer loads on another thread, and not in the first pass.
    pub(super) fn touch(self) -> Self {
        std::hint::black_box(
            self.bytes
                .iter()
                .step_by(1 << 16)
                .fold(0, |all, byte| all | byte),
        );
        self
    }

    /// The tensor as rows of its last axis.
    pub(super) fn matrix(&self) -> Matrix<'_> {
        let values = match self.float {
            FloatType::F32 => Values::F32(cast_slice(&self.bytes)),
            FloatType::Bf16 => Values::Bf16(cast_slice(&self.bytes)),
            FloatType::F16 => Values::F16(cast_slice(&self.bytes)),
        };
        let (cols, rows) = self.shape.split_last().expect("weights have an axis");
        Matrix::new(values, rows.iter().product(), *cols)
    }

    pub(crate) fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape.iter().product()];
        self.matrix().read_rows(0, &mut values);
        values
    }

    /// The first values of the first row, at most `count`.
    pub(crate) fn head(&self, count: usize) -> Vec<f32> {
        let mut values = vec![0.0; count.min(self.shape[self.shape.len() - 1])];
        self.matrix().read_row(0, &mut values);
        values
    }

    /// Rounds to another type. Refuses a value that the type cannot hold.
    pub(crate) fn convert(self, float: FloatType) -> Result<Self> {
        if float == self.float {
            return Ok(self);
        }
        let wide = self.to_f32();
        let bytes = match float {
            FloatType::F32 => Bytes::from_owner(Owned(wide)),
            FloatType::Bf16 => Bytes::from_owner(Owned(
                wide.iter().map(|&value| bf16::from_f32(value)).collect(),
            )),
            FloatType::F16 => {
                if let Some(value) = wide.iter().find(|value| value.abs() > f16::MAX.to_f32()) {
                    return Err(invalid!(
                        "a weight of {value} is beyond the range of f16; use bf16 or f32"
                    ));
                }
                let mut narrow = vec![f16::ZERO; wide.len()];
                narrow.convert_from_f32_slice(&wide);
                Bytes::from_owner(Owned(narrow))
            }
        };
        Ok(Self::new(bytes, float, self.shape))
    }
}
