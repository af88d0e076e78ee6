//! Reading safetensors files through a memory map, and writing them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;
use serde_json::json;

use crate::error::{At, Error, Result, excerpt};
use crate::files;
use crate::kernels::cpu::convert;
use crate::quant::{FloatType, Format, RawTensor};

pub(super) const SINGLE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";
/// How many faults one message lists.
const LISTED: usize = 12;

/// Tensor names and shapes.
pub(crate) type Listing = [(String, Vec<usize>)];

#[derive(Clone, Default)]
pub(crate) struct TensorFiles(BTreeMap<String, Entry>);

/// One tensor's part of a mapped file.
struct Mapped(Arc<Mmap>, Range<usize>);

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        &self.0[self.1.clone()]
    }
}

/// A tensor that has been widened or quantized gives its pages back, so that loading never holds
/// the model twice.
#[cfg(unix)]
impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the map is of a file and is never written, so a page that is read again holds the
        // same bytes.
        let _ = unsafe {
            self.0.unchecked_advise_range(
                memmap2::UncheckedAdvice::DontNeed,
                self.1.start,
                self.1.len(),
            )
        };
    }
}

#[derive(Clone)]
struct Entry {
    map: Arc<Mmap>,
    range: Range<usize>,
    dtype: Dtype,
    shape: Vec<usize>,
}

const TYPES: [(FloatType, Dtype); 3] = [
    (FloatType::F32, Dtype::F32),
    (FloatType::Bf16, Dtype::BF16),
    (FloatType::F16, Dtype::F16),
];

impl Entry {
    fn bytes(&self) -> Bytes {
        Bytes::from_owner(Mapped(self.map.clone(), self.range.clone()))
    }

    fn float(&self) -> Option<FloatType> {
        TYPES
            .iter()
            .find(|(_, dtype)| *dtype == self.dtype)
            .map(|(float, _)| *float)
    }
}

/// Says what a folder holds, if that is not safetensors weights.
pub(super) fn check_present(folder: &Path) -> Result<()> {
    if folder.join(SINGLE).exists() || folder.join(INDEX).exists() {
        return Ok(());
    }
    let names = files::list(folder)?;
    let has = |ending: &str| names.iter().any(|name| name.ends_with(ending));
    let cause = if has("adapter_config.json") {
        "this is an adapter, not a model; pass it as --adapter"
    } else if has(".gguf") {
        "GGUF files are not supported; use the safetensors model that it was made from"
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

    /// The tensors that `rename` gives a name, under that name.
    pub(super) fn renamed(&self, rename: impl Fn(&str) -> Option<String>) -> Self {
        let entries = self
            .0
            .iter()
            .filter_map(|(name, entry)| Some((rename(name)?, entry.clone())));
        Self(entries.collect())
    }

    /// Takes the tensors of `other`, in place of any of the same names.
    pub(super) fn overlay(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.0.get(name)?.shape)
    }

    pub(crate) fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).at(path)?;
        // SAFETY: a mapped file must not change. We only ever replace files by renaming, as the
        // hub's clients do, and `Checkpoint::load` states the rule for everyone else.
        let map = Arc::new(unsafe { Mmap::map(&file) }.at(path)?);
        files::refuse_lfs_pointer(path, &map)?;
        let (header, metadata) = SafeTensors::read_metadata(&map).map_err(|error| {
            let size = map.len();
            Error::file(
                path,
                format!("truncated or not safetensors ({size} bytes: {error}); copy or download it again"),
            )
        })?;
        let entries = metadata.tensors().into_iter().map(|(name, info)| {
            let range = 8 + header + info.data_offsets.0..8 + header + info.data_offsets.1;
            (
                name,
                Entry {
                    map: map.clone(),
                    range,
                    dtype: info.dtype,
                    shape: info.shape.clone(),
                },
            )
        });
        Ok(Self(entries.collect()))
    }

    /// Leaves a tied pair under its first name alone. Returns false, and keeps both, if they
    /// differ.
    pub(super) fn merge_twins(&mut self, first: &str, second: &str) -> bool {
        if self
            .0
            .get(first)
            .zip(self.0.get(second))
            .is_some_and(|(a, b)| a.bytes() != b.bytes())
        {
            return false;
        }
        if let Some(twin) = self.0.remove(second) {
            self.0.entry(first.to_owned()).or_insert(twin);
        }
        true
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Lists what is wrong with the needed tensors, a line each.
    pub(crate) fn check(&self, needed: &Listing) -> Result<(), String> {
        let fault = |(name, shape): &(String, Vec<usize>)| match self.0.get(name) {
            None => Some(format!("{name} is missing")),
            Some(entry) if entry.float().is_none() => {
                Some(format!("{name} is {}, not F32, BF16 or F16", entry.dtype))
            }
            Some(entry) => (entry.shape != *shape)
                .then(|| format!("{name} is {:?}, expected {shape:?}", entry.shape)),
        };
        let faults: Vec<String> = needed.iter().filter_map(fault).collect();
        if faults.is_empty() {
            Ok(())
        } else {
            Err(lines(&faults))
        }
    }

    /// The names that are not needed.
    pub(super) fn others<'a>(&'a self, needed: &'a Listing) -> impl Iterator<Item = &'a str> {
        let needed: BTreeSet<&str> = needed.iter().map(|(name, _)| name.as_str()).collect();
        self.0
            .keys()
            .map(String::as_str)
            .filter(move |name| !needed.contains(name))
    }

    /// A tensor that has passed [`TensorFiles::check`].
    pub(crate) fn get(&self, name: &str) -> RawTensor {
        let entry = &self.0[name];
        let format = Format::Float(self.float_type(name));
        RawTensor::new(entry.bytes(), format, entry.shape.clone())
    }

    /// The type of a tensor that has passed [`TensorFiles::check`].
    pub(super) fn float_type(&self, name: &str) -> FloatType {
        self.0[name].float().expect("checked")
    }
}

pub(super) fn lines(faults: &[String]) -> String {
    let more = (faults.len() > LISTED).then(|| format!("and {} more", faults.len() - LISTED));
    faults
        .iter()
        .take(LISTED)
        .chain(&more)
        .flat_map(|fault| ["\n  ", fault])
        .collect()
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
