//! The bytes of a file's header.

use std::io::{self, Write};

use super::read::{ALIGNMENT, GgufFile, MAGIC, tag};
use super::types::{file_bytes, identify};
use crate::error::Result;
use crate::formats::tensors::Content;
use crate::json::Fields;
use crate::quant::Format;

const VERSION: u32 = 3;

/// A type of value that a key can have. llama.cpp insists on one type for each key.
pub(crate) trait Encode {
    const TAG: u32;

    fn encode(&self, out: &mut Vec<u8>);
}

macro_rules! encode_numbers {
    ($($number:ty: $tag:ident),*) => {$(
        impl Encode for $number {
            const TAG: u32 = tag::$tag;

            fn encode(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}
encode_numbers!(u32: U32, i32: I32, u64: U64, f32: F32);

impl Encode for bool {
    const TAG: u32 = tag::BOOL;

    fn encode(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Encode for String {
    const TAG: u32 = tag::STRING;

    fn encode(&self, out: &mut Vec<u8>) {
        (self.len() as u64).encode(out);
        out.extend(self.as_bytes());
    }
}

impl<T: Encode> Encode for Vec<T> {
    const TAG: u32 = tag::ARRAY;

    fn encode(&self, out: &mut Vec<u8>) {
        T::TAG.encode(out);
        (self.len() as u64).encode(out);
        self.iter().for_each(|item| item.encode(out));
    }
}

/// The keys of a file that is being written. Those of a file that is read are plain [`Fields`].
#[derive(Default)]
pub(crate) struct Metadata {
    /// Each key, with the type and the bytes of its value.
    entries: Vec<(String, Vec<u8>)>,
}

/// A tensor as the header lists it.
pub(super) struct Listed {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) format: Format,
}

impl Metadata {
    /// Replaces any earlier value of the key.
    pub(crate) fn set<T: Encode>(&mut self, key: impl Into<String>, value: T) {
        let key = key.into();
        let mut bytes = Vec::new();
        T::TAG.encode(&mut bytes);
        value.encode(&mut bytes);
        self.entries.retain(|(own, _)| *own != key);
        self.entries.push((key, bytes));
    }

    pub(crate) fn count(&mut self, key: impl Into<String>, count: usize) {
        self.set(key, u32::try_from(count).unwrap_or(u32::MAX));
    }

    pub(crate) fn number(&mut self, key: impl Into<String>, number: f64) {
        self.set(key, number as f32);
    }

    pub(crate) fn text(&mut self, key: impl Into<String>, text: &str) {
        self.set(key, text.to_owned());
    }

    /// What a reader of the file would find.
    pub(crate) fn read_back(&self) -> Result<Fields> {
        Ok(GgufFile::parse(Content::Memory(self.header(&[]).into()))?.metadata)
    }

    /// Everything before the tensors' bytes.
    pub(super) fn header(&self, tensors: &[&Listed]) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        VERSION.encode(&mut out);
        (tensors.len() as u64).encode(&mut out);
        (self.entries.len() as u64).encode(&mut out);
        for (key, value) in &self.entries {
            key.encode(&mut out);
            out.extend(value);
        }
        let mut offset = 0;
        for tensor in tensors {
            tensor.name.encode(&mut out);
            (tensor.shape.len() as u32).encode(&mut out);
            for &len in tensor.shape.iter().rev() {
                (len as u64).encode(&mut out);
            }
            let (type_number, _) = identify(tensor.format);
            type_number.encode(&mut out);
            (offset as u64).encode(&mut out);
            let size = file_bytes(tensor.format, &tensor.shape).expect("its rows are whole blocks");
            offset += size.next_multiple_of(ALIGNMENT);
        }
        out
    }
}

/// Writes the header or a tensor, and the zeros that align what follows.
pub(super) fn write_aligned(file: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    let padding = bytes.len().next_multiple_of(ALIGNMENT) - bytes.len();
    file.write_all(bytes)?;
    file.write_all(&[0; ALIGNMENT][..padding])
}
