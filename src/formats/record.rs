//! Burn records in which a large matrix was saved in several parts.

use std::path::Path;

use burn::store::ModuleRecord;
use burn_pack::{Bytes, Reader, Tensor, Writer};

use crate::error::{Error, Result};

/// Reads a Burn record, and joins each matrix that it holds in parts.
///
/// A record holds a matrix whole, under a key that ends in `.0`. An older one from a GPU may hold a
/// large matrix under `.0`, `.1` and so on, and Burn refuses it: "Unused tensors: embedding.1". Any
/// other record is read as it is.
///
/// ```
/// # use burn::module::Module;
/// # use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig};
/// # let config = DecoderConfig::new(32_770, 1, 2, MultiHeadAttentionConfig::new(2, 1));
/// # let model = config.init(0, &Backend::Auto.open()?.device)?;
/// # let path = "tests/fixtures/saved-v1/records/decoder-split.bpk";
/// let model = model.try_load_record(rotary_lm::read_sharded_record(path)?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn read_sharded_record(path: impl AsRef<Path>) -> Result<ModuleRecord> {
    let path = path.as_ref();
    let bytes = joined(path).map_err(|error| Error::file(path, error))?;
    ModuleRecord::from_bytes(bytes).map_err(|error| Error::file(path, error))
}

fn joined(path: &Path) -> Result<Bytes, burn_pack::Error> {
    let mut tensors = Reader::from_file(path)?.into_tensors()?;
    let mut whole = Vec::new();
    // A matrix's parts were written in order.
    while !tensors.is_empty() {
        let first = &tensors[0];
        let count = 1
            + (1..tensors.len())
                .take_while(|&i| is_part(first, &tensors[i], i))
                .count();
        let parts: Vec<Tensor> = tensors.drain(..count).collect();
        if count == 1 {
            whole.extend(parts);
        } else {
            whole.push(join(&parts)?);
        }
    }
    Writer::new(whole).into_bytes()
}

/// Whether `tensor` is part number `index` of the matrix that starts with `first`.
fn is_part(first: &Tensor, tensor: &Tensor, index: usize) -> bool {
    let Some(matrix) = first.name.strip_suffix(".0") else {
        return false;
    };
    let field = matrix.rsplit('.').next();
    matches!(field, Some("embedding" | "head" | "weight"))
        && tensor.name == format!("{matrix}.{index}")
        && tensor.dtype == first.dtype
        && matches!((&first.shape[..], &tensor.shape[..]), ([_, a], [_, b]) if a == b)
}

fn join(parts: &[Tensor]) -> Result<Tensor, burn_pack::Error> {
    let mut rows = 0;
    let mut bytes = Vec::new();
    for part in parts {
        rows += part.shape[0];
        bytes.extend_from_slice(&part.to_bytes()?);
    }
    let first = &parts[0];
    let shape = [rows, first.shape[1]];
    let bytes = Bytes::from_bytes_vec(bytes);
    Ok(Tensor::new(
        first.name.clone(),
        first.dtype,
        shape,
        first.param_id,
        bytes,
    ))
}
