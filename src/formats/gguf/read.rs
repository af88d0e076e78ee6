//! A file's header: its keys, and where its tensors lie. No count or size in it is trusted.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use serde_json::Value;

use super::metadata::tag;
use super::types::{file_bytes, format_of};
use crate::error::{Result, ensure, excerpt, invalid};
use crate::formats::tensors::{self, StoredTensor};
use crate::json::Fields;

pub(crate) const MAGIC: &[u8; 4] = b"GGUF";
pub(super) const ALIGNMENT: usize = 32;
/// The most keys, and the most tensors.
const MOST_ENTRIES: usize = 1 << 16;
/// The most values in all arrays together. The largest vocabularies have a quarter of this.
const MOST_VALUES: usize = 1 << 22;
const MOST_TEXT_BYTES: usize = 1 << 27;

pub(crate) struct GgufFile {
    pub(crate) metadata: Fields,
    map: Arc<Mmap>,
    listed: Vec<Claim>,
    header_bytes: usize,
}

/// A tensor as the header lists it, before it is checked.
struct Claim {
    name: String,
    shape: Vec<usize>,
    type_number: u32,
    offset: usize,
}

impl GgufFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::parse(tensors::map(path)?).map_err(|error| error.in_file(path))
    }

    fn parse(map: Arc<Mmap>) -> Result<Self> {
        let Some(rest) = map.strip_prefix(MAGIC) else {
            return Err(invalid!(
                "truncated or not GGUF ({} bytes that do not start with \"GGUF\"); copy or download it again",
                map.len()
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
        let mut listed = Vec::new();
        for _ in 0..tensor_count {
            listed.push(reader.listed()?);
        }
        let header_bytes = map.len() - reader.rest.len();
        Ok(Self {
            metadata,
            map,
            listed,
            header_bytes,
        })
    }

    /// Every tensor by its name. Each lies inside the file, and no two share bytes, so a small
    /// file cannot stand for a large model.
    pub(super) fn tensors(&self) -> Result<BTreeMap<String, StoredTensor>> {
        let alignment = self.metadata.count("general.alignment")?;
        let alignment = alignment.unwrap_or(ALIGNMENT);
        if !alignment.is_power_of_two() {
            let reason = "expected a power of two";
            return Err(self.metadata.refuse("general.alignment", reason));
        }
        let data_start = self.header_bytes.next_multiple_of(alignment);
        let mut in_order = Vec::from_iter(&self.listed);
        in_order.sort_by_key(|listed| listed.offset);

        let mut tensors = BTreeMap::new();
        let mut free_from = data_start;
        for listed in in_order {
            let name = excerpt(&listed.name);
            let shape = &listed.shape;
            let format =
                format_of(listed.type_number).map_err(|error| invalid!("in {name:?}: {error}"))?;
            let Some(size) = file_bytes(format, shape) else {
                return Err(invalid!(
                    "the tensor {name:?} cannot have the shape {shape:?} in its type"
                ));
            };
            let start = data_start.saturating_add(listed.offset);
            let end = start.saturating_add(size);
            ensure!(
                end <= self.map.len(),
                "truncated: the tensor {name:?} ends at byte {end} of {}; copy or download it again",
                self.map.len()
            );
            ensure!(start >= free_from, "the tensor {name:?} overlaps another");
            free_from = end;
            let tensor = StoredTensor::new(&self.map, start..end, Ok(format), shape.clone());
            ensure!(
                tensors.insert(listed.name.clone(), tensor).is_none(),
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

    fn listed(&mut self) -> Result<Claim> {
        let name = self.text()?.to_owned();
        let axes = self.u32()?;
        ensure!(
            (1..=4).contains(&axes),
            "damaged: the tensor {:?} claims {axes} axes",
            excerpt(name)
        );
        let mut shape = Vec::new();
        for _ in 0..axes {
            shape.push(self.size()?);
        }
        // A file lists the innermost axis first.
        shape.reverse();
        Ok(Claim {
            name,
            shape,
            type_number: self.u32()?,
            offset: self.size()?,
        })
    }
}
