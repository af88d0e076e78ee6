//! Reading safetensors files in place, and writing them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::Path;

use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde::Deserialize;
use serde_json::json;

use super::change::Change;
use super::model_files::ModelFiles;
use super::tensors::{Content, Listing, StoredTensor, TensorFiles};
use crate::error::{Error, Result, Setting, diagnostic, excerpt};
use crate::files;
#[cfg(feature = "text")]
use crate::files::MappedFile;
use crate::kernels::cpu::convert;
use crate::quant::{FloatType, Format, RawTensor};

pub(super) const SINGLE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

const TYPES: [(FloatType, Dtype); 3] = [
    (FloatType::F32, Dtype::F32),
    (FloatType::Bf16, Dtype::BF16),
    (FloatType::F16, Dtype::F16),
];

/// Says what a folder holds, if that is not safetensors weights.
pub(super) fn check_present(files: &ModelFiles) -> Result<()> {
    if files.has(SINGLE) || files.has(INDEX) {
        return Ok(());
    }
    let names = files.names()?;
    let has = |ending: &str| names.iter().any(|name| name.ends_with(ending));
    let gguf = names.iter().find(|name| name.ends_with(".gguf"));
    let gguf = gguf.map(|name| files.path_of(name));
    let cause = if has("adapter_config.json") {
        diagnostic!("this is an adapter, not a model; pass it as {}"; Setting::Adapter)
    } else if let Some(path) = gguf {
        diagnostic!("name the GGUF file itself, such as {}", path.display())
    } else if has(".bin") || has(".pth") {
        "PyTorch .bin and .pth weights are not supported; load them in transformers and call save_pretrained".into()
    } else if has("run.json") {
        diagnostic!("this training run has not exported a model yet; finish it with {}"; Setting::Resume)
    } else {
        "a model folder needs config.json and model.safetensors, or shards with model.safetensors.index.json".into()
    };
    Err(Error::file(
        &files.path,
        diagnostic!("no model.safetensors here: {}"; cause),
    ))
}

/// The files that the index names.
pub(super) fn shard_names(files: &ModelFiles) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names = BTreeSet::from_iter(files.json::<Index>(INDEX)?.weight_map.into_values());
    if let Some(name) = names.iter().find(|name| !files::stays_inside(name)) {
        let name = excerpt(name);
        let message = format!("the shard {name:?} is outside the model's folder");
        return Err(Error::file(&files.path_of(INDEX), message));
    }
    Ok(names)
}

impl TensorFiles {
    pub(super) fn open_model(files: &ModelFiles) -> Result<Self> {
        let names = if files.has(SINGLE) {
            [SINGLE.to_owned()].into()
        } else {
            shard_names(files)?
        };
        let mut all = Self::default();
        for shard in &names {
            let path = files.path_of(shard);
            for (name, entry) in Self::parse(&files.content(shard)?, &path)?.0 {
                if all.0.insert(name.clone(), entry).is_some() {
                    let message = format!("the tensor {name} is in another shard too");
                    return Err(Error::file(&path, message));
                }
            }
        }
        Ok(all)
    }

    #[cfg(feature = "text")]
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::parse(&Content::Mapped(MappedFile::open(path)?), path)
    }

    pub(super) fn parse(content: &Content, path: &Path) -> Result<Self> {
        let (header, metadata) =
            SafeTensors::read_metadata(content).map_err(|error| damaged(path, content, error))?;
        let entries = metadata.tensors().into_iter().map(|(name, info)| {
            let (start, end) = info.data_offsets;
            let known = TYPES.iter().find(|(_, dtype)| *dtype == info.dtype);
            let format = known.map(|(float, _)| Format::Float(*float));
            let tensor = StoredTensor {
                file: content.clone(),
                range: 8 + header + start..8 + header + end,
                format: format.ok_or(info.dtype),
                shape: info.shape.clone(),
                change: Change::None,
            };
            (name, tensor)
        });
        Ok(Self(entries.collect()))
    }
}

pub(super) fn damaged(path: &Path, content: &[u8], error: SafeTensorError) -> Error {
    let size = content.len();
    let message =
        format!("truncated or not safetensors ({size} bytes: {error}); copy or download it again");
    Error::file(path, message)
}

/// The start of a file whose tensors, given by name, type and shape, follow in this order.
pub(super) fn header<'a>(
    tensors: impl Iterator<Item = (&'a String, Dtype, &'a Vec<usize>)>,
) -> Vec<u8> {
    let mut header = json!({"__metadata__": {"format": "pt"}});
    let mut offset = 0;
    for (name, dtype, shape) in tensors {
        let end = offset + shape.iter().product::<usize>() * (dtype.bitsize() / 8);
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [offset, end]});
        offset = end;
    }
    let mut header = header.to_string().into_bytes();
    // Padding puts the data on a cache line, for whoever maps it.
    header.resize((header.len() + 8).next_multiple_of(64) - 8, b' ');
    [&(header.len() as u64).to_le_bytes(), &header[..]].concat()
}

/// Writes the listed tensors, asking for each only when its turn comes.
pub(crate) fn write(
    path: &Path,
    listing: &Listing,
    float: FloatType,
    tensor: impl Fn(usize) -> RawTensor,
) -> Result<()> {
    write_with_copies(
        path,
        listing,
        float,
        |index| [tensor(index)],
        &TensorFiles::default(),
    )
}

/// [`write`] for tensors that come in runs of rows, and then `copies` as they are.
pub(super) fn write_with_copies<Runs: IntoIterator<Item = RawTensor>>(
    path: &Path,
    listing: &Listing,
    float: FloatType,
    tensor: impl Fn(usize) -> Runs,
    copies: &TensorFiles,
) -> Result<()> {
    let own = listing
        .iter()
        .map(|(name, shape)| (name, dtype_of(float), shape));
    let copied = copies.0.iter().map(|(name, copy)| {
        let dtype = match copy.format {
            Ok(Format::Float(float)) => dtype_of(float),
            Ok(Format::Blocks(_)) => unreachable!("safetensors has no blocks"),
            Err(other) => other,
        };
        (name, dtype, &copy.shape)
    });
    let header = header(own.chain(copied));
    files::write_with(path, |file| {
        file.write_all(&header)?;
        for run in (0..listing.len()).flat_map(&tensor) {
            let converted = convert::to_format(run, Format::Float(float));
            file.write_all(converted.map_err(io::Error::other)?.bytes())?;
        }
        copies
            .0
            .values()
            .try_for_each(|copy| file.write_all(&copy.bytes()))
    })
}

fn dtype_of(float: FloatType) -> Dtype {
    let found = TYPES.into_iter().find(|(other, _)| *other == float);
    found.expect("every float type is listed").1
}
