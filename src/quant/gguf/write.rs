//! Rounding to the two block types that an export writes. The bytes are those of llama.cpp's own
//! quantizer.

use half::f16;

use crate::error::{Result, ensure};
use crate::quant::strip::GROUP_LEN;

/// The largest magnitude of a block becomes 127.
pub(crate) fn quantize_q8_0(values: &[f32], bytes: &mut Vec<u8>) -> Result<()> {
    for block in values.as_chunks::<GROUP_LEN>().0 {
        let inverse = push_scale(extreme(block).abs() / 127.0, bytes)?;
        let integers = block.map(|value| (value * inverse).round() as i8);
        bytes.extend(integers.map(i8::cast_unsigned));
    }
    Ok(())
}

/// The extreme value of a block becomes -8, of the integers from -8 to 7.
#[cfg(feature = "text")]
pub(crate) fn quantize_q4_0(values: &[f32], bytes: &mut Vec<u8>) -> Result<()> {
    for block in values.as_chunks::<GROUP_LEN>().0 {
        let inverse = push_scale(extreme(block) / -8.0, bytes)?;
        let integers = block.map(|value| ((value * inverse + 8.5) as u8).min(15));
        let (first, second) = integers.split_at(GROUP_LEN / 2);
        bytes.extend(first.iter().zip(second).map(|(low, high)| low | high << 4));
    }
    Ok(())
}

/// The first of the values that lie furthest from 0.
fn extreme(block: &[f32]) -> f32 {
    let mut extreme = 0.0_f32;
    for &value in block {
        if value.abs() > extreme.abs() {
            extreme = value;
        }
    }
    extreme
}

/// Returns the scale's inverse, or 0 for a block of zeros.
fn push_scale(scale: f32, bytes: &mut Vec<u8>) -> Result<f32> {
    let rounded = f16::from_f32(scale);
    ensure!(
        rounded.is_finite(),
        "a scale of {scale} is beyond the range of f16; use bf16"
    );
    bytes.extend(rounded.to_le_bytes());
    Ok(if scale == 0.0 { 0.0 } else { scale.recip() })
}
