//! Named tensors in mapped files, whether safetensors or GGUF.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use memmap2::Mmap;
use safetensors::Dtype;

use crate::error::{At, Result};
use crate::files;
use crate::kernels::cpu::convert;
use crate::quant::{BlockFormat, Format, RawTensor};

/// How many faults one message lists.
const LISTED: usize = 12;

/// Tensor names and shapes.
pub(crate) type Listing = [(String, Vec<usize>)];

pub(super) fn map(path: &Path) -> Result<Arc<Mmap>> {
    let file = File::open(path).at(path)?;
    // SAFETY: a mapped file must not change. We only ever replace files by renaming, as the hub's
    // clients do, and `Checkpoint::load` states the rule for everyone else.
    let map = unsafe { Mmap::map(&file) }.at(path)?;
    files::refuse_lfs_pointer(path, &map)?;
    Ok(Arc::new(map))
}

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

/// How a tensor in a file differs from transformers' own.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Change {
    None,
    /// The two halves of each head's rows alternate.
    Interleaved {
        head_dim: usize,
    },
    /// This is added to every value.
    Added(f32),
}

impl Change {
    /// Where the file has a row.
    fn file_row(self, row: usize) -> usize {
        let Self::Interleaved { head_dim } = self else {
            return row;
        };
        let half = head_dim / 2;
        let in_head = row % head_dim;
        row - in_head + 2 * (in_head % half) + in_head / half
    }

    /// From transformers' values to the file's. Each value of a vector counts as a row.
    pub(super) fn apply(self, values: Vec<f32>, rows: usize) -> Vec<f32> {
        match self {
            Self::None => values,
            Self::Added(offset) => values.into_iter().map(|value| value + offset).collect(),
            Self::Interleaved { .. } => {
                let cols = values.len() / rows;
                let mut changed = vec![0.0; values.len()];
                for (row, values) in values.chunks_exact(cols).enumerate() {
                    changed[self.file_row(row) * cols..][..cols].copy_from_slice(values);
                }
                changed
            }
        }
    }

    /// From the file's values of a vector to transformers'.
    fn undo(self, values: &[f32]) -> Vec<f32> {
        let offset = match self {
            Self::Added(offset) => offset,
            _ => 0.0,
        };
        let own = |index| values[self.file_row(index)] - offset;
        (0..values.len()).map(own).collect()
    }
}

/// A tensor that has been listed but not read.
#[derive(Clone)]
pub(super) struct StoredTensor {
    map: Arc<Mmap>,
    range: Range<usize>,
    /// Or a type of safetensors that we do not read. GGUF's blocks lie row after row here.
    format: Result<Format, Dtype>,
    shape: Vec<usize>,
    change: Change,
}

impl StoredTensor {
    pub(super) fn new(
        map: &Arc<Mmap>,
        range: Range<usize>,
        format: Result<Format, Dtype>,
        shape: Vec<usize>,
    ) -> Self {
        Self {
            map: map.clone(),
            range,
            format,
            shape,
            change: Change::None,
        }
    }

    pub(super) fn with_change(self, change: Change) -> Self {
        Self { change, ..self }
    }

    pub(super) fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn bytes(&self) -> Bytes {
        Bytes::from_owner(Mapped(self.map.clone(), self.range.clone()))
    }

    fn format(&self) -> Format {
        self.format.expect("checked")
    }

    /// The values of a vector, or of a matrix's first row, which no change moves.
    pub(super) fn first_row(&self) -> Vec<f32> {
        let (&cols, outer) = self.shape.split_last().expect("it has an axis");
        let row_bytes = self.range.len() / outer.iter().product::<usize>();
        let row = self.matrix(self.bytes().slice(..row_bytes), [1, cols], Change::None);
        if outer.is_empty() {
            return self.change.undo(&row.row(0));
        }
        row.row(0)
    }

    fn read(&self) -> RawTensor {
        match self.shape[..] {
            [rows, cols] => self.matrix(self.bytes(), [rows, cols], self.change),
            [_] => RawTensor::from_f32(self.first_row(), self.shape.clone()),
            _ => RawTensor::new(self.bytes(), self.format(), self.shape.clone()),
        }
    }

    /// Floats whose rows are in order stay where they are mapped.
    fn matrix(&self, bytes: Bytes, [rows, cols]: [usize; 2], change: Change) -> RawTensor {
        let row_bytes = bytes.len() / rows.max(1);
        let file_row = |row| &bytes[change.file_row(row) * row_bytes..][..row_bytes];
        match self.format() {
            Format::Blocks(BlockFormat::Gguf(kind)) => {
                convert::from_gguf_rows(kind, [rows, cols], file_row)
            }
            format if change == Change::None => RawTensor::new(bytes, format, vec![rows, cols]),
            format => {
                let in_order = Vec::from_iter((0..rows).map(file_row)).concat();
                RawTensor::new(in_order.into(), format, vec![rows, cols])
            }
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct TensorFiles(pub(super) BTreeMap<String, StoredTensor>);

impl TensorFiles {
    pub(super) fn insert(&mut self, name: String, tensor: StoredTensor) {
        self.0.insert(name, tensor);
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
            Some(StoredTensor {
                format: Err(dtype), ..
            }) => Some(format!("{name} is {dtype}, not F32, BF16 or F16")),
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
        self.0[name].read()
    }

    /// The first row of a tensor that has passed [`TensorFiles::check`].
    pub(super) fn first_row(&self, name: &str) -> Vec<f32> {
        self.0[name].first_row()
    }

    /// The format of a tensor that has passed [`TensorFiles::check`].
    pub(super) fn format(&self, name: &str) -> Format {
        self.0[name].format()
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
