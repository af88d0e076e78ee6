//! Any Burn module as a safetensors file.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use burn::module::Module;
use burn::tensor::{BoolStore, DType, TensorData};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::safetensors::{damaged, header};
use super::tensors::lines;
use crate::error::{Error, Result, excerpt, invalid};
use crate::files::{self, MappedFile};
use crate::ops::{replace_tensors, visit_tensors};

const TYPES: [(DType, Dtype); 13] = [
    (DType::F64, Dtype::F64),
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::I64, Dtype::I64),
    (DType::I32, Dtype::I32),
    (DType::I16, Dtype::I16),
    (DType::I8, Dtype::I8),
    (DType::U64, Dtype::U64),
    (DType::U32, Dtype::U32),
    (DType::U16, Dtype::U16),
    (DType::U8, Dtype::U8),
    (DType::Bool(BoolStore::Native), Dtype::BOOL),
];

/// What is known of a module's tensor before its values are read.
struct Listed {
    shape: Vec<usize>,
    dtype: DType,
    /// The type that it is written in.
    in_file: (DType, Dtype),
}

/// Writes every parameter and running state of a Burn module to a safetensors file.
///
/// A tensor's key is its path in the module, such as `blocks.0.attention.output.weight.0`. It keeps
/// its type, except that the matrices of a loaded [`Decoder`](crate::Decoder) are widened to f32,
/// one at a time. The file appears whole or not at all, in place of any other of its name.
///
/// ```
/// use rotary_lm::burn::{self, module::Module, nn::{Linear, LinearConfig}};
/// use rotary_lm::{Backend, MultiHeadAttention, MultiHeadAttentionConfig};
/// # let scratch = tempfile::tempdir().unwrap();
/// # let path = scratch.path().join("tagger.safetensors");
///
/// #[derive(Module, Debug)]
/// struct Tagger {
///     attention: MultiHeadAttention,
///     head: Linear,
/// }
///
/// let device = Backend::Auto.open()?.device;
/// let new_tagger = || -> rotary_lm::Result<Tagger> {
///     let attention = MultiHeadAttentionConfig::new(16, 2).init(&device)?;
///     Ok(Tagger { attention, head: LinearConfig::new(16, 3).init(&device) })
/// };
/// let trained = new_tagger()?;
/// rotary_lm::save_safetensors(&trained, &path)?;
///
/// let mut loaded = new_tagger()?;
/// rotary_lm::load_safetensors(&mut loaded, &path)?;
/// assert_eq!(loaded.head.weight.to_data(), trained.head.weight.to_data());
/// # Ok::<(), rotary_lm::Error>(())
/// ```
pub fn save_safetensors(module: &impl Module, path: impl AsRef<Path>) -> Result<()> {
    let module = settled(module);
    let listing = list(&module)?;
    // With the widest types first, every tensor is aligned for its type.
    let mut in_order = Vec::from_iter(&listing);
    in_order.sort_by_key(|(_, listed)| Reverse(listed.in_file.0.size()));
    let entries = in_order.iter();
    let header = header(entries.map(|(key, listed)| (*key, listed.in_file.1, &listed.shape)));
    let mut starts = BTreeMap::new();
    let mut end = header.len();
    for (key, listed) in in_order {
        starts.insert(key, end as u64);
        end += listed.shape.iter().product::<usize>() * listed.in_file.0.size();
    }

    files::write_with(path.as_ref(), |file| {
        let mut written = file.write_all(&header);
        visit_tensors(&module, |tensor| {
            if written.is_ok() {
                let values = (tensor.read)().convert_dtype(listing[&tensor.path].in_file.0);
                let moved = file.seek(SeekFrom::Start(starts[&tensor.path]));
                written = moved.and_then(|_| file.write_all(values.as_bytes()));
            }
        });
        written
    })
}

/// Fills a Burn module from a safetensors file whose keys are the module's paths, such as one that
/// [`save_safetensors`] wrote.
///
/// The file must hold exactly the module's tensors, in their shapes. If it does not, the error lists
/// the differences, and the module stays as it was.
///
/// Only values change. Each parameter keeps its type, its device and its id, and stays trainable or
/// frozen. A frozen 16-bit or quantized matrix of a loaded [`Decoder`](crate::Decoder) stays in that
/// type if the file holds the same values, and becomes f32 if it holds others.
pub fn load_safetensors<M: Module>(module: &mut M, path: impl AsRef<Path>) -> Result<()> {
    let path = path.as_ref();
    let content = MappedFile::open(path)?;
    let file =
        SafeTensors::deserialize(&content).map_err(|error| damaged(path, &content, error))?;
    let stored = BTreeMap::from_iter(file.tensors());
    let listing = list(&settled(module))?;

    let mut faults = Vec::new();
    for (key, listed) in &listing {
        match stored.get(key) {
            Some(view) => faults.extend(misfit(view, listed).map(|cause| format!("{key} {cause}"))),
            None => faults.push(format!("{key} is missing")),
        }
    }
    for key in stored.keys().filter(|key| !listing.contains_key(*key)) {
        faults.push(format!("{} is not part of it", excerpt(key)));
    }
    if !faults.is_empty() {
        let message = format!("does not fit this module:{}", lines(&faults));
        return Err(Error::file(path, message));
    }
    // Clones share their running state, so nothing is replaced until nothing can fail.
    content.check()?;
    let values_of = |key: &str| (values(&stored[key]), listing[key].dtype);
    *module = replace_tensors(module.clone(), values_of);
    Ok(())
}

/// The module with its running states up to date. Burn holds back the last update of one until the
/// next pass or a call of `valid`, so that update would miss a save, and would overwrite a load.
fn settled<M: Module>(module: &M) -> M {
    module.valid()
}

/// The module's tensors by their paths.
fn list(module: &impl Module) -> Result<BTreeMap<String, Listed>> {
    let mut tensors = Vec::new();
    visit_tensors(module, |own| tensors.push((own.path, own.shape, own.dtype)));
    let mut listing = BTreeMap::new();
    for (key, shape, dtype) in tensors {
        let plain = match dtype {
            DType::Flex32 => DType::F32,
            DType::Bool(_) => DType::Bool(BoolStore::Native),
            other => other,
        };
        let Some(in_file) = TYPES.into_iter().find(|(own, _)| *own == plain) else {
            return Err(invalid!(
                "{key} was quantized by Burn, and safetensors has no type for that; use a Burn record"
            ));
        };
        if listing.contains_key(&key) {
            return Err(invalid!("this module has two tensors at the path {key:?}"));
        }
        let listed = Listed {
            shape,
            dtype,
            in_file,
        };
        listing.insert(key, listed);
    }
    Ok(listing)
}

fn burn_type(view: &TensorView) -> Option<DType> {
    let found = TYPES.into_iter().find(|(_, own)| *own == view.dtype());
    found.map(|(dtype, _)| dtype)
}

/// Why a tensor in a file cannot take the place of `listed`, if it cannot.
fn misfit(view: &TensorView, listed: &Listed) -> Option<String> {
    let (shape, expected) = (view.shape(), &listed.shape);
    if shape != expected {
        return Some(format!("is {shape:?}, expected {expected:?}"));
    }
    let (wanted, name) = listed.in_file;
    let kind = |dtype: DType| (dtype.is_float(), dtype.is_bool());
    let found = burn_type(view);
    if found.map(kind) != Some(kind(wanted)) {
        return Some(format!("is {}, expected {name}", view.dtype()));
    }
    if found == Some(wanted) || wanted.is_float() {
        return None;
    }
    let count = 2_f64.powi(name.bitsize() as i32);
    let range = if wanted.is_uint() {
        0.0..count
    } else {
        -count / 2.0..count / 2.0
    };
    let outside = values(view)
        .iter::<f64>()
        .find(|value| !range.contains(value))?;
    Some(format!("holds {outside}, which does not fit in {name}"))
}

/// The values of a tensor whose type has been checked.
fn values(view: &TensorView) -> TensorData {
    let shape = view.shape().to_vec();
    let dtype = burn_type(view).expect("it was checked");
    if dtype.is_bool() {
        return TensorData::new(view.data().iter().map(|&byte| byte != 0).collect(), shape);
    }
    TensorData::from_bytes_vec(view.data().to_vec(), shape, dtype)
}
