//! The records that a model or an adapter was trained on, as hashes.

use std::sync::Arc;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Hexadecimal digits in a hash.
const DIGITS: usize = 16;

/// It is saved as one text of hexadecimal hashes in rising order, since there may be millions.
#[derive(Clone, Default)]
pub(crate) struct RecordSet(Arc<[u64]>);

impl RecordSet {
    pub(crate) fn new(mut hashes: Vec<u64>) -> Self {
        hashes.sort_unstable();
        hashes.dedup();
        Self(hashes.into())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[cfg(feature = "text")]
    pub(crate) fn contains(&self, hash: u64) -> bool {
        self.0.binary_search(&hash).is_ok()
    }

    /// The `count` lowest hashes, which are a random sample of the records.
    #[cfg(feature = "text")]
    pub(crate) fn first(&self, count: usize) -> Self {
        Self(self.0.iter().copied().take(count).collect())
    }

    pub(crate) fn union(&self, other: &Self) -> Self {
        Self::new([&*self.0, &*other.0].concat())
    }
}

impl std::fmt::Debug for RecordSet {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} records", self.0.len())
    }
}

impl Serialize for RecordSet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let hashes = self.0.iter().map(|hash| format!("{hash:0DIGITS$x}"));
        serializer.serialize_str(&String::from_iter(hashes))
    }
}

impl<'de> Deserialize<'de> for RecordSet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let hash = |at: usize| u64::from_str_radix(text.get(at..at + DIGITS)?, 16).ok();
        let hashes: Option<Vec<u64>> = (0..text.len()).step_by(DIGITS).map(hash).collect();
        let damaged = || D::Error::custom("expected hashes of 16 hexadecimal digits each");
        hashes.map(Self::new).ok_or_else(damaged)
    }
}
