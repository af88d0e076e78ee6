//! Typed reading of a JSON object, with errors that name the key and its value.

use serde_json::{Map, Value};

use super::exact::{long_integer, to_string};
use crate::error::{Diagnostic, Error, Result, excerpt, invalid};

/// A null value counts as absent, except in [`Fields::has`].
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Fields(pub(crate) Map<String, Value>);

impl Fields {
    /// The object's keys may be in any letter case.
    pub(crate) fn from_json(value: Value) -> Result<Self> {
        let Value::Object(object) = value else {
            return Err(invalid!("expected a JSON object, found {}", excerpt(value)));
        };
        let mut fields = Map::new();
        for (key, value) in object {
            if fields.insert(key.to_lowercase(), value).is_some() {
                return Err(invalid!(
                    "the key {:?} appears twice, in different letter cases; keep one",
                    excerpt(key)
                ));
            }
        }
        Ok(Self(fields))
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    /// A row's value in a column, even if it is null. A name such as `answers.text.0` reaches into
    /// objects and lists.
    #[cfg(feature = "text")]
    pub(crate) fn column(&self, name: &str) -> Option<&Value> {
        if let Some(value) = self.0.get(name) {
            return Some(value);
        }
        let mut path = name.split('.');
        let mut value = self.0.get(path.next()?)?;
        for step in path {
            value = match value {
                Value::Array(items) => items.get(step.parse::<usize>().ok()?)?,
                _ => {
                    let mut members = value.as_object()?.iter();
                    members.find(|(key, _)| key.to_lowercase() == step)?.1
                }
            };
        }
        Some(value)
    }

    pub(crate) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.0.insert(key.to_owned(), value.into());
    }

    /// An error that quotes the key and its value.
    pub(crate) fn refuse(&self, key: &str, reason: impl Into<Diagnostic>) -> Error {
        invalid!(
            "{key:?} is {}: {}";
            excerpt(to_string(self.0.get(key).unwrap_or(&Value::Null))), reason
        )
    }

    fn typed<'a, T>(
        &'a self,
        key: &str,
        kind: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.get(key)
            .map(|value| read(value).ok_or_else(|| self.refuse(key, format!("expected {kind}"))))
            .transpose()
    }

    pub(crate) fn count(&self, key: &str) -> Result<Option<usize>> {
        self.typed(key, "a whole number, from 0 to 10^15", whole)
    }

    pub(crate) fn number(&self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number", |value| {
            value.as_f64().or_else(|| long_integer(value)?.parse().ok())
        })
    }

    pub(crate) fn flag(&self, key: &str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub(crate) fn text(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub(crate) fn numbers(&self, key: &str) -> Result<Option<Vec<f64>>> {
        self.typed(key, "a list of numbers", |value| {
            value.as_array()?.iter().map(Value::as_f64).collect()
        })
    }

    pub(crate) fn texts(&self, key: &str) -> Result<Option<Vec<&str>>> {
        self.typed(key, "a list of strings", |value| {
            value.as_array()?.iter().map(Value::as_str).collect()
        })
    }

    /// One string or a list of them.
    #[cfg(feature = "text")]
    pub(crate) fn one_or_more_texts(&self, key: &str) -> Result<Vec<&str>> {
        match self.get(key) {
            Some(Value::String(only)) => Ok(vec![only]),
            _ => Ok(self.texts(key)?.unwrap_or_default()),
        }
    }

    /// One token id or a list of them.
    pub(crate) fn ids(&self, key: &str) -> Result<Vec<u32>> {
        let id = |value: &Value| u32::try_from(whole(value)?).ok();
        let read = |value: &Value| match value {
            Value::Array(items) => items.iter().map(id).collect(),
            only => Some(vec![id(only)?]),
        };
        let ids = self.typed(key, "a token id or a list of them", read)?;
        Ok(ids.unwrap_or_default())
    }

    /// Refuses the first of `keys` that [is on](Fields::is_on).
    pub(crate) fn ensure_off(
        &self,
        keys: &[impl AsRef<str>],
        reason: impl Into<Diagnostic>,
    ) -> Result<()> {
        match keys.iter().find(|key| self.is_on(key.as_ref())) {
            Some(key) => Err(self.refuse(key.as_ref(), reason)),
            None => Ok(()),
        }
    }

    /// Whether a key is set to anything but null, false, zero or an empty collection.
    pub(crate) fn is_on(&self, key: &str) -> bool {
        match self.get(key) {
            None | Some(Value::Bool(false)) => false,
            Some(Value::Array(list)) => !list.is_empty(),
            Some(Value::Object(object)) => !object.is_empty(),
            Some(value) => value.as_f64() != Some(0.0),
        }
    }
}

/// Python writes some whole numbers as `8192.0`.
fn whole(value: &Value) -> Option<usize> {
    let number = value.as_f64()?;
    (number.fract() == 0.0 && (0.0..=1e15).contains(&number)).then_some(number as usize)
}

/// Turns an absent value into an error.
pub(crate) fn required<T>(key: &str, read: impl FnOnce(&str) -> Result<Option<T>>) -> Result<T> {
    read(key)?.ok_or_else(|| invalid!("{key:?} is missing"))
}
