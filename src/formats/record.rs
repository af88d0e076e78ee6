//! Burn records in which a large matrix was saved in several shards.

use std::path::Path;

use burn::store::ModuleRecord;
use burn_pack::{Bytes, Reader, Tensor, Writer};

use crate::error::{Error, Result};

/// Reads a Burn record, and joins each matrix that it holds in shards.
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
    let bytes = joined(path).map_err(|error| Error::file(path, error.to_string()))?;
    ModuleRecord::from_bytes(bytes).map_err(|error| Error::file(path, error.to_string()))
}

fn joined(path: &Path) -> Result<Bytes, burn_pack::Error> {
    let mut matrices: Vec<Vec<Tensor>> = Vec::new();
    // A matrix's shards were written in order.
    for tensor in Reader::from_file(path)?.into_tensors()? {
        match matrices.last_mut() {
            Some(shards) if is_shard(&shards[0], &tensor, shards.len()) => shards.push(tensor),
            _ => matrices.push(vec![tensor]),
        }
    }
    Writer::new(matrices.into_iter().map(join).collect::<Result<_, _>>()?).into_bytes()
}

/// Whether `tensor` is shard number `index` of the matrix that starts with `first`.
fn is_shard(first: &Tensor, tensor: &Tensor, index: usize) -> bool {
    let Some(matrix) = first.name.strip_suffix(".0") else {
        return false;
    };
    let field = matrix.rsplit('.').next();
    matches!(field, Some("embedding" | "head" | "weight"))
        && tensor.name == format!("{matrix}.{index}")
        && tensor.dtype == first.dtype
        && matches!((&first.shape[..], &tensor.shape[..]), ([_, a], [_, b]) if a == b)
}

fn join(mut shards: Vec<Tensor>) -> Result<Tensor, burn_pack::Error> {
    if shards.len() == 1 {
        return Ok(shards.remove(0));
    }
    let mut bytes = Vec::new();
    for shard in &shards {
        bytes.extend_from_slice(&shard.to_bytes()?);
    }
    let rows: usize = shards.iter().map(|shard| shard.shape[0]).sum();
    let (name, dtype, shape, id, _) = shards.remove(0).into_parts()?;
    let bytes = Bytes::from_bytes_vec(bytes);
    Ok(Tensor::new(name, dtype, [rows, shape[1]], id, bytes))
}
