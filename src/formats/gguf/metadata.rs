//! The keys of a file that is being written. Those of a file that is read are plain [`Fields`].

use serde_json::{Value, json};

use crate::json::Fields;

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

/// A value with the type that llama.cpp insists on for its key.
#[derive(Clone, Debug)]
pub(crate) enum Entry {
    U32(u32),
    I32(i32),
    F32(f32),
    Bool(bool),
    Text(String),
    I32s(Vec<i32>),
    F32s(Vec<f32>),
    Texts(Vec<String>),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Metadata(pub(super) Vec<(String, Entry)>);

impl Metadata {
    pub(crate) fn set(&mut self, key: impl Into<String>, entry: Entry) {
        self.0.push((key.into(), entry));
    }

    pub(crate) fn count(&mut self, key: impl Into<String>, count: usize) {
        self.set(key, Entry::U32(count.try_into().unwrap_or(u32::MAX)));
    }

    pub(crate) fn number(&mut self, key: impl Into<String>, number: f64) {
        self.set(key, Entry::F32(number as f32));
    }

    pub(crate) fn text(&mut self, key: impl Into<String>, text: &str) {
        self.set(key, Entry::Text(text.to_owned()));
    }

    pub(crate) fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// What a reader of the file would find.
    pub(crate) fn to_fields(&self) -> Fields {
        let mut fields = Fields::default();
        for (key, entry) in &self.0 {
            let value: Value = match entry {
                Entry::U32(value) => json!(value),
                Entry::I32(value) => json!(value),
                Entry::F32(value) => json!(value),
                Entry::Bool(value) => json!(value),
                Entry::Text(value) => json!(value),
                Entry::I32s(values) => json!(values),
                Entry::F32s(values) => json!(values),
                Entry::Texts(values) => json!(values),
            };
            fields.set(key, value);
        }
        fields
    }
}
