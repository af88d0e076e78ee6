//! The float formats.

use std::fmt;
use std::str::FromStr;

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, invalid};

/// A floating-point type of a saved tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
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

/// Rounds `values` into `bytes`. Refuses a value that the type cannot hold.
pub(crate) fn quantize(float: FloatType, values: &[f32], bytes: &mut [u8]) -> Result<()> {
    match float {
        FloatType::F32 => bytes.copy_from_slice(cast_slice(values)),
        FloatType::Bf16 => cast_slice_mut::<_, bf16>(bytes).convert_from_f32_slice(values),
        FloatType::F16 => {
            if let Some(value) = values.iter().find(|value| value.abs() > f16::MAX.to_f32()) {
                return Err(invalid!(
                    "a weight of {value} is beyond the range of f16; use bf16 or f32"
                ));
            }
            cast_slice_mut::<_, f16>(bytes).convert_from_f32_slice(values);
        }
    }
    Ok(())
}

pub(super) fn dequantize(float: FloatType, bytes: &[u8], values: &mut [f32]) {
    match float {
        FloatType::F32 => values.copy_from_slice(cast_slice(bytes)),
        FloatType::Bf16 => cast_slice::<_, bf16>(bytes).convert_to_f32_slice(values),
        FloatType::F16 => cast_slice::<_, f16>(bytes).convert_to_f32_slice(values),
    }
}
