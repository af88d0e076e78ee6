//! Named tensors in safetensors or GGUF files, which are read in place.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, Range};
use std::sync::Arc;

use bytes::Bytes;
use safetensors::Dtype;

use crate::error::Result;
use crate::files::{MappedFile, MappedFiles};
use crate::kernels::cpu::convert;
use crate::quant::{BlockFormat, Format, RawTensor};

/// How many faults one message lists.
const LISTED: usize = 12;

/// Tensor names and shapes.
pub(crate) type Listing = [(String, Vec<usize>)];

/// The bytes of a whole file.
#[derive(Clone)]
pub(crate) enum Content {
    Mapped(Arc<MappedFile>),
    Memory(Bytes),
}

impl Deref for Content {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(file) => file,
            Self::Memory(bytes) => bytes,
        }
    }
}

/// One tensor's part of a mapped file.
struct Mapped(Arc<MappedFile>, Range<usize>);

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
        use memmap2::UncheckedAdvice::DontNeed;
        let Self(file, range) = self;
        // SAFETY: the map is of a file and is never written, so a page that is read again holds the
        // same bytes.
        let _ = unsafe { file.unchecked_advise_range(DontNeed, range.start, range.len()) };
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
    #[cfg(feature = "text")]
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
    pub(super) file: Content,
    pub(super) range: Range<usize>,
    /// Or a type of safetensors that we do not read. GGUF's blocks lie row after row here.
    pub(super) format: Result<Format, Dtype>,
    pub(super) shape: Vec<usize>,
    pub(super) change: Change,
}

impl StoredTensor {
    fn bytes(&self) -> Bytes {
        let range = self.range.clone();
        match &self.file {
            Content::Mapped(file) => Bytes::from_owner(Mapped(file.clone(), range)),
            Content::Memory(bytes) => bytes.slice(range),
        }
    }

    /// The format of a tensor that has passed [`TensorFiles::check`].
    pub(super) fn format(&self) -> Format {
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

    /// Floats whose rows are in order stay where they are.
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
    /// The tensors that `rename` gives a name, under that name.
    pub(super) fn renamed(&self, rename: impl Fn(&str) -> Option<String>) -> Self {
        let renamed =
            |(name, tensor): (&String, &StoredTensor)| Some((rename(name)?, tensor.clone()));
        Self(self.0.iter().filter_map(renamed).collect())
    }

    pub(super) fn files(&self) -> MappedFiles {
        let mut files = MappedFiles::default();
        for tensor in self.0.values() {
            if let Content::Mapped(file) = &tensor.file {
                files.add(file);
            }
        }
        files
    }

    /// Leaves a tied pair under its first name alone. Returns false, and keeps both, if they
    /// differ.
    pub(super) fn merge_tied(&mut self, first: &str, second: &str) -> bool {
        if let (Some(a), Some(b)) = (self.0.get(first), self.0.get(second))
            && a.bytes() != b.bytes()
        {
            return false;
        }
        if let Some(copy) = self.0.remove(second) {
            self.0.entry(first.to_owned()).or_insert(copy);
        }
        true
    }

    /// What is wrong with each of the needed tensors.
    pub(super) fn faults(&self, needed: &Listing) -> Vec<String> {
        let mut faults = Vec::new();
        for (name, shape) in needed {
            let Some(tensor) = self.0.get(name) else {
                faults.push(format!("{name} is missing"));
                continue;
            };
            if let Err(dtype) = tensor.format {
                faults.push(format!("{name} is {dtype}, not F32, BF16 or F16"));
            } else if tensor.shape != *shape {
                faults.push(format!("{name} is {:?}, expected {shape:?}", tensor.shape));
            }
        }
        faults
    }

    /// Fails with the [`TensorFiles::faults`], a line each.
    pub(crate) fn check(&self, needed: &Listing) -> Result<(), String> {
        match &self.faults(needed)[..] {
            [] => Ok(()),
            faults => Err(lines(faults)),
        }
    }

    /// The names that are not needed.
    pub(super) fn others<'a>(&'a self, needed: &'a Listing) -> impl Iterator<Item = &'a str> {
        let needed: BTreeSet<&str> = needed.iter().map(|(name, _)| name.as_str()).collect();
        let names = self.0.keys().map(String::as_str);
        names.filter(move |name| !needed.contains(name))
    }

    /// A tensor that has passed [`TensorFiles::check`].
    pub(crate) fn get(&self, name: &str) -> RawTensor {
        self.0[name].read()
    }
}

/// The faults for a message, a line each.
pub(super) fn lines(faults: &[String]) -> String {
    let mut text = String::new();
    for fault in faults.iter().take(LISTED) {
        text += &format!("\n  {fault}");
    }
    if faults.len() > LISTED {
        text += &format!("\n  and {} more", faults.len() - LISTED);
    }
    text
}
