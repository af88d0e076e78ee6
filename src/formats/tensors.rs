//! Named tensors in safetensors or GGUF files, which are read in place.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Deref, Range};
use std::sync::Arc;

use bytes::Bytes;
use safetensors::Dtype;

use super::change::Change;
use crate::error::Result;
use crate::files::{MappedFile, MappedFiles};
use crate::kernels::cpu::convert;
use crate::quant::{BlockFormat, Format, GgufBlock, RawTensor, gguf};

/// How many faults one message lists.
const LISTED: usize = 12;
const Q8_0: Format = Format::Blocks(BlockFormat::Gguf(GgufBlock::Q8_0));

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
    pub(super) fn bytes(&self) -> Bytes {
        let range = self.range.clone();
        match &self.file {
            Content::Mapped(file) => Bytes::from_owner(Mapped(file.clone(), range)),
            Content::Memory(bytes) => bytes.slice(range),
        }
    }

    /// The format in which a tensor that has passed [`TensorFiles::check`] is read. Columns cannot move
    /// inside GGUF's blocks, so such a matrix is rounded again, to Q8_0.
    pub(super) fn format(&self) -> Format {
        match (self.format.expect("checked"), self.change) {
            (Format::Blocks(_), Change::TiledColumns(_)) => Q8_0,
            (format, _) => format,
        }
    }

    /// The values of a vector, or of a matrix's first row, which no change moves.
    pub(super) fn first_row(&self) -> Vec<f32> {
        let (&cols, outer) = self.shape.split_last().expect("it has an axis");
        let row_bytes = self.range.len() / outer.iter().product::<usize>();
        let row = self.matrix(self.bytes().slice(..row_bytes), [1, cols], Change::None);
        let is_vector = outer.is_empty();
        self.change
            .undo(&row.row(0), if is_vector { 1 } else { cols })
    }

    /// Whether every value is 0.
    pub(super) fn is_zero(&self) -> bool {
        self.bytes().iter().all(|&byte| byte == 0)
    }

    /// The first `rows` rows of a matrix and the rest, if it has more.
    pub(super) fn split_at(&self, rows: usize) -> Option<[Self; 2]> {
        let [all, cols] = self.shape[..]
            .try_into()
            .ok()
            .filter(|[all, _]: &[usize; 2]| *all > rows)?;
        let middle = self.range.start + self.range.len() / all * rows;
        let part = |range, rows| Self {
            range,
            shape: vec![rows, cols],
            ..self.clone()
        };
        Some([
            part(self.range.start..middle, rows),
            part(middle..self.range.end, all - rows),
        ])
    }

    fn read(&self) -> RawTensor {
        match (&self.shape[..], self.change) {
            (&[_], _) => RawTensor::from_f32(self.first_row(), self.shape.clone()),
            (&[rows, cols], Change::TiledColumns(_)) => self.with_columns_moved([rows, cols]),
            (&[rows, cols] | &[rows, 1, cols], change) => {
                self.matrix(self.bytes(), [rows, cols], change)
            }
            _ => RawTensor::new(self.bytes(), self.format(), self.shape.clone()),
        }
    }

    /// Floats whose rows are in order stay where they are.
    fn matrix(&self, bytes: Bytes, [rows, cols]: [usize; 2], change: Change) -> RawTensor {
        let row_bytes = bytes.len() / rows.max(1);
        let file_row = |row| &bytes[change.file_row(row) * row_bytes..][..row_bytes];
        match self.format.expect("checked") {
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

    fn with_columns_moved(&self, [rows, cols]: [usize; 2]) -> RawTensor {
        let stored = convert::to_f32(&self.matrix(self.bytes(), [rows, cols], Change::None));
        let values = self.change.undo(&stored, cols);
        let mut blocks = Vec::new();
        if self.format() == Q8_0 && gguf::quantize_q8_0(&values, &mut blocks).is_ok() {
            let row_bytes = blocks.len() / rows;
            let row = |row| &blocks[row * row_bytes..][..row_bytes];
            return convert::from_gguf_rows(GgufBlock::Q8_0, [rows, cols], row);
        }
        // What cannot be rounded, such as an infinity, stays in f32.
        let exact = RawTensor::from_f32(values, vec![rows, cols]);
        match self.format() {
            float @ Format::Float(_) => convert::to_format(exact.clone(), float).unwrap_or(exact),
            Format::Blocks(_) => exact,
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
