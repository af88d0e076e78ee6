//! A file's header: its keys, and where its tensors lie. No count or size in it is trusted.

use itertools::Itertools;
use serde_json::Value;

use super::ollama;
use super::types::{file_bytes, format_of};
use crate::error::{Result, ensure, excerpt, invalid};
use crate::formats::change::Change;
use crate::formats::tensors::{Content, StoredTensor, TensorFiles};
use crate::json::Fields;

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";
pub(super) const ALIGNMENT: usize = 32;
/// The most keys, and the most tensors.
const MOST_ENTRIES: usize = 1 << 16;
/// The most values in all arrays together. The largest vocabularies have a quarter of this.
const MOST_VALUES: usize = 1 << 22;
const MOST_TEXT_BYTES: usize = 1 << 27;

/// The numbers that a file gives to the types of values.
pub(super) mod tag {
    pub const U8: u32 = 0;
    pub const I8: u32 = 1;
    pub const U16: u32 = 2;
    pub const I16: u32 = 3;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const U64: u32 = 10;
    pub const I64: u32 = 11;
    pub const F64: u32 = 12;
}

pub(crate) struct GgufFile {
    pub(crate) metadata: Fields,
    content: Content,
    listed: Vec<TensorInfo>,
    header_bytes: usize,
}

/// A tensor as the header lists it, before it is checked.
struct TensorInfo {
    name: String,
    shape: Vec<usize>,
    type_number: u32,
    offset: usize,
}

impl GgufFile {
    pub(crate) fn parse(content: Content) -> Result<Self> {
        let Some(rest) = content.strip_prefix(MAGIC) else {
            return Err(invalid!(
                "truncated or not GGUF ({} bytes that do not start with \"GGUF\"); copy or download it again",
                content.len()
            ));
        };
        let mut reader = Reader {
            rest,
            values_left: MOST_VALUES,
            text_left: MOST_TEXT_BYTES,
        };
        let version = reader.u32()?;
        ensure!(
            !matches!(version.swap_bytes(), 2 | 3),
            "big-endian GGUF files are not supported"
        );
        ensure!(
            matches!(version, 2 | 3),
            "GGUF version {version} is not supported; versions 2 and 3 are"
        );
        let tensor_count = reader.count("tensors", MOST_ENTRIES)?;
        let key_count = reader.count("keys", MOST_ENTRIES)?;

        let mut metadata = Fields::default();
        for _ in 0..key_count {
            let key = reader.text()?;
            let value = reader.u32().and_then(|tag| reader.value(tag));
            let value = value.map_err(|error| invalid!("in {:?}: {error}", excerpt(key)))?;
            ensure!(
                !metadata.has(key),
                "the key {:?} appears twice",
                excerpt(key)
            );
            metadata.set(key, value);
        }
        ollama::respell(&mut metadata);
        let listed = (0..tensor_count).map(|_| reader.listed()).try_collect()?;
        let header_bytes = content.len() - reader.rest.len();
        Ok(Self {
            metadata,
            content,
            listed,
            header_bytes,
        })
    }

    /// Every tensor by its name. Each lies inside the file, and no two share bytes, so a small
    /// file cannot stand for a large model.
    pub(super) fn tensors(&self) -> Result<TensorFiles> {
        let alignment = self.metadata.count("general.alignment")?;
        let alignment = alignment.unwrap_or(ALIGNMENT);
        if !alignment.is_power_of_two() {
            let reason = "expected a power of two";
            return Err(self.metadata.refuse("general.alignment", reason));
        }
        let data_start = self.header_bytes.next_multiple_of(alignment);
        let mut in_order = Vec::from_iter(&self.listed);
        in_order.sort_by_key(|listed| listed.offset);

        let mut tensors = TensorFiles::default();
        let mut free_from = data_start;
        for listed in in_order {
            let name = excerpt(&listed.name);
            let shape = &listed.shape;
            let format =
                format_of(listed.type_number).map_err(|error| invalid!("in {name:?}: {error}"))?;
            let size = file_bytes(format, shape).ok_or_else(|| {
                invalid!("the tensor {name:?} cannot have the shape {shape:?} in its type")
            })?;
            let start = data_start.saturating_add(listed.offset);
            let end = start.saturating_add(size);
            ensure!(
                end <= self.content.len(),
                "truncated: the tensor {name:?} ends at byte {end} of {}; copy or download it again",
                self.content.len()
            );
            ensure!(start >= free_from, "the tensor {name:?} overlaps another");
            free_from = end;
            let tensor = StoredTensor {
                file: self.content.clone(),
                range: start..end,
                format: Ok(format),
                shape: shape.clone(),
                change: Change::None,
            };
            ensure!(
                tensors.0.insert(listed.name.clone(), tensor).is_none(),
                "the tensor {name:?} appears twice"
            );
        }
        Ok(tensors)
    }
}

struct Reader<'a> {
    rest: &'a [u8],
    values_left: usize,
    text_left: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(|| {
            invalid!(
                "truncated or damaged: the header runs past the end; copy or download it again"
            )
        })
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("it has that length"))
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        let size = u64::from_le_bytes(self.bytes()?);
        Ok(size.try_into().unwrap_or(usize::MAX))
    }

    fn count(&mut self, what: &str, most: usize) -> Result<usize> {
        let count = self.size()?;
        ensure!(
            count <= most,
            "damaged: it claims {count} {what}, where the limit is {most}"
        );
        Ok(count)
    }

    fn text(&mut self) -> Result<&'a str> {
        let len = self.count("bytes of text", self.text_left)?;
        self.text_left -= len;
        str::from_utf8(self.take(len)?).map_err(|error| invalid!("damaged: {error}"))
    }

    fn value(&mut self, value_tag: u32) -> Result<Value> {
        match value_tag {
            tag::ARRAY => {
                let item_tag = self.u32()?;
                let count = self.count("values", self.values_left)?;
                self.values_left -= count;
                (0..count).map(|_| self.scalar(item_tag)).collect()
            }
            // The shortest decimal gives a setting back as it was typed: 1e-5, not 9.9999997e-6.
            tag::F32 => {
                let decimal = f32::from_le_bytes(self.bytes()?).to_string();
                let number = decimal.parse().ok().and_then(serde_json::Number::from_f64);
                // What is not finite stays text, so that whoever needs a number refuses it.
                Ok(number.map_or(Value::String(decimal), Value::Number))
            }
            _ => self.scalar(value_tag),
        }
    }

    fn scalar(&mut self, value_tag: u32) -> Result<Value> {
        Ok(match value_tag {
            tag::U8 => u8::from_le_bytes(self.bytes()?).into(),
            tag::I8 => i8::from_le_bytes(self.bytes()?).into(),
            tag::U16 => u16::from_le_bytes(self.bytes()?).into(),
            tag::I16 => i16::from_le_bytes(self.bytes()?).into(),
            tag::U32 => self.u32()?.into(),
            tag::I32 => i32::from_le_bytes(self.bytes()?).into(),
            tag::U64 => u64::from_le_bytes(self.bytes()?).into(),
            tag::I64 => i64::from_le_bytes(self.bytes()?).into(),
            tag::F32 => f32::from_le_bytes(self.bytes()?).into(),
            tag::F64 => f64::from_le_bytes(self.bytes()?).into(),
            tag::BOOL => (self.bytes()? != [0]).into(),
            tag::STRING => self.text()?.into(),
            other => return Err(invalid!("damaged: no value here has the type {other}")),
        })
    }

    fn listed(&mut self) -> Result<TensorInfo> {
        let name = self.text()?.to_owned();
        let axes = self.u32()?;
        ensure!(
            (1..=4).contains(&axes),
            "damaged: the tensor {:?} claims {axes} axes",
            excerpt(name)
        );
        let mut shape: Vec<_> = (0..axes).map(|_| self.size()).try_collect()?;
        // A file lists the innermost axis first.
        shape.reverse();
        Ok(TensorInfo {
            name,
            shape,
            type_number: self.u32()?,
            offset: self.size()?,
        })
    }
}
