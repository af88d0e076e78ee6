//! The bytes of a file.

use std::io::{self, Write};

use super::metadata::{Entry, Metadata, tag};
use super::read::{ALIGNMENT, MAGIC};
use super::types::{file_bytes, identify};
use crate::quant::Format;

const VERSION: u32 = 3;

/// A tensor as the header lists it.
pub(super) struct Listed {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) format: Format,
}

/// Everything before the tensors' bytes.
pub(super) fn header<'a>(
    metadata: &Metadata,
    tensors: impl ExactSizeIterator<Item = &'a Listed>,
) -> Vec<u8> {
    let mut header = Header(MAGIC.to_vec());
    header.u32(VERSION);
    header.size(tensors.len());
    header.size(metadata.0.len());
    for (key, entry) in &metadata.0 {
        header.text(key);
        header.entry(entry);
    }
    let mut offset = 0;
    for tensor in tensors {
        header.text(&tensor.name);
        header.u32(tensor.shape.len() as u32);
        for &len in tensor.shape.iter().rev() {
            header.size(len);
        }
        let (type_number, _) = identify(tensor.format);
        header.u32(type_number);
        header.size(offset);
        let size = file_bytes(tensor.format, &tensor.shape).expect("its rows are whole blocks");
        offset += size.next_multiple_of(ALIGNMENT);
    }
    header.0
}

/// Writes the header or a tensor, and the zeros that align what follows.
pub(super) fn write_aligned(file: &mut impl Write, bytes: &[u8]) -> io::Result<()> {
    let padding = bytes.len().next_multiple_of(ALIGNMENT) - bytes.len();
    file.write_all(bytes)?;
    file.write_all(&[0; ALIGNMENT][..padding])
}

struct Header(Vec<u8>);

impl Header {
    fn u32(&mut self, value: u32) {
        self.0.extend(value.to_le_bytes());
    }

    fn size(&mut self, size: usize) {
        self.0.extend((size as u64).to_le_bytes());
    }

    fn text(&mut self, text: &str) {
        self.size(text.len());
        self.0.extend(text.as_bytes());
    }

    fn scalar(&mut self, value_tag: u32, bytes: &[u8]) {
        self.u32(value_tag);
        self.0.extend(bytes);
    }

    fn start_array(&mut self, item_tag: u32, count: usize) {
        self.u32(tag::ARRAY);
        self.u32(item_tag);
        self.size(count);
    }

    fn entry(&mut self, entry: &Entry) {
        match entry {
            Entry::U32(value) => self.scalar(tag::U32, &value.to_le_bytes()),
            Entry::I32(value) => self.scalar(tag::I32, &value.to_le_bytes()),
            Entry::F32(value) => self.scalar(tag::F32, &value.to_le_bytes()),
            Entry::Bool(value) => self.scalar(tag::BOOL, &[u8::from(*value)]),
            Entry::Text(text) => {
                self.u32(tag::STRING);
                self.text(text);
            }
            Entry::I32s(values) => {
                self.start_array(tag::I32, values.len());
                self.0
                    .extend(values.iter().flat_map(|value| value.to_le_bytes()));
            }
            Entry::F32s(values) => {
                self.start_array(tag::F32, values.len());
                self.0
                    .extend(values.iter().flat_map(|value| value.to_le_bytes()));
            }
            Entry::Texts(texts) => {
                self.start_array(tag::STRING, texts.len());
                for text in texts {
                    self.text(text);
                }
            }
        }
    }
}
