//! Reading safetensors files through a memory map, and writing them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::Path;

use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde_json::json;

use super::tensors::{self, Listing, StoredTensor, TensorFiles};
use crate::error::{Error, Result, excerpt};
use crate::files;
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
pub(super) fn check_present(folder: &Path) -> Result<()> {
    if folder.join(SINGLE).exists() || folder.join(INDEX).exists() {
        return Ok(());
    }
    let names = files::list(folder)?;
    let has = |ending: &str| names.iter().any(|name| name.ends_with(ending));
    let gguf = names.iter().find(|name| name.ends_with(".gguf"));
    let gguf = gguf.map(|name| {
        format!(
            "name the GGUF file itself, such as {}",
            folder.join(name).display()
        )
    });
    let cause = if has("adapter_config.json") {
        "this is an adapter, not a model; pass it as --adapter"
    } else if let Some(hint) = &gguf {
        hint
    } else if has(".bin") || has(".pth") {
        "PyTorch .bin and .pth weights are not supported; load them in transformers and call save_pretrained"
    } else if has("run.json") {
        "this training run has not exported a model yet; finish it with --resume"
    } else {
        "a model folder needs config.json and model.safetensors, or shards with model.safetensors.index.json"
    };
    Err(Error::file(
        folder,
        format!("no model.safetensors here: {cause}"),
    ))
}

/// The files that an index names.
pub(super) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<String> = files::read_json::<Index>(index)?
        .weight_map
        .into_values()
        .collect();
    match names.iter().find(|name| !files::stays_inside(name)) {
        Some(name) => Err(Error::file(
            index,
            format!(
                "the shard {:?} is outside the model's folder",
                excerpt(name)
            ),
        )),
        None => Ok(names),
    }
}

impl TensorFiles {
    pub(super) fn open_model(folder: &Path) -> Result<Self> {
        let names = if folder.join(SINGLE).exists() {
            [SINGLE.to_owned()].into()
        } else {
            shard_names(&folder.join(INDEX))?
        };
        let mut all = Self::default();
        for path in names.iter().map(|name| folder.join(name)) {
            for (name, entry) in Self::open(&path)?.0 {
                if all.0.insert(name.clone(), entry).is_some() {
                    return Err(Error::file(
                        &path,
                        format!("the tensor {name} is in another shard too"),
                    ));
                }
            }
        }
        // A bare `LlamaModel` saves its tensors without the prefix.
        if !all.0.keys().any(|name| name.starts_with("model.")) {
            return Ok(all.renamed(|name| {
                let prefix = if name.starts_with("lm_head.") {
                    ""
                } else {
                    "model."
                };
                Some(format!("{prefix}{name}"))
            }));
        }
        Ok(all)
    }

    pub(crate) fn open(path: &Path) -> Result<Self> {
        let map = tensors::map(path)?;
        let (header, metadata) = SafeTensors::read_metadata(&map).map_err(|error| {
            let size = map.len();
            Error::file(
                path,
                format!("truncated or not safetensors ({size} bytes: {error}); copy or download it again"),
            )
        })?;
        let entries = metadata.tensors().into_iter().map(|(name, info)| {
            let range = 8 + header + info.data_offsets.0..8 + header + info.data_offsets.1;
            let known = TYPES.iter().find(|(_, dtype)| *dtype == info.dtype);
            let format = known.map(|(float, _)| Format::Float(*float));
            let tensor =
                StoredTensor::new(&map, range, format.ok_or(info.dtype), info.shape.clone());
            (name, tensor)
        });
        Ok(Self(entries.collect()))
    }
}

/// Writes the listed tensors, asking for each only when its turn comes.
pub(crate) fn write(
    path: &Path,
    listing: &Listing,
    float: FloatType,
    tensor: impl Fn(usize) -> RawTensor,
) -> Result<()> {
    let dtype = TYPES
        .iter()
        .find(|(other, _)| *other == float)
        .map(|(_, dtype)| dtype);
    let mut header = json!({"__metadata__": {"format": "pt"}});
    let mut offset = 0;
    for (name, shape) in listing {
        let end = offset + Format::Float(float).bytes(shape);
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [offset, end]});
        offset = end;
    }
    let mut header = header.to_string().into_bytes();
    // Padding puts the data on a cache line, for whoever maps it.
    header.resize((header.len() + 8).next_multiple_of(64) - 8, b' ');
    files::write_with(path, |file| {
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        (0..listing.len()).try_for_each(|i| {
            file.write_all(
                convert::to_format(tensor(i), Format::Float(float))
                    .map_err(io::Error::other)?
                    .bytes(),
            )
        })
    })
}
