//! `rotary_history.json`: how a model or an adapter was trained. Other programs' formats have no
//! place for that. A GGUF file holds the same under a key.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::model_files::ModelFiles;
use crate::error::Result;
use crate::files;
#[cfg(feature = "text")]
use crate::model::Decoder;
use crate::model::{ParamIds, RecordSet};

pub(super) const FILE: &str = "rotary_history.json";
pub(crate) const GGUF_KEY: &str = "rotary.history";
const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct History {
    version: u32,
    /// The checksums of the adapters that are part of a model's weights.
    pub(super) merged_adapters: Vec<u64>,
    /// What it was trained on.
    pub(super) records: RecordSet,
    /// Only where it was saved from a training loop of the user's own.
    pub(crate) param_ids: ParamIds,
}

impl History {
    /// That of a model that has `decoder`'s adapter merged in.
    #[cfg(feature = "text")]
    pub(crate) fn of_merged(decoder: &Decoder) -> Self {
        let mut merged_adapters = decoder.origin.merged_adapters.clone();
        merged_adapters.extend(decoder.adapter().map(|adapter| adapter.checksum()));
        Self {
            merged_adapters,
            ..Self::new(decoder.trained_records(), ParamIds::new())
        }
    }

    pub(super) fn new(records: RecordSet, param_ids: ParamIds) -> Self {
        Self {
            version: VERSION,
            merged_adapters: Vec::new(),
            records,
            param_ids,
        }
    }

    pub(super) fn read(files: &ModelFiles) -> Result<Self> {
        files.versioned(FILE, GGUF_KEY, VERSION)
    }

    /// As JSON, if there is anything to tell.
    pub(crate) fn to_text(&self) -> Option<String> {
        let is_empty =
            self.merged_adapters.is_empty() && self.records.is_empty() && self.param_ids.is_empty();
        (!is_empty).then(|| serde_json::json!(self).to_string())
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        match self.to_text() {
            Some(text) => files::write(&folder.join(FILE), text + "\n"),
            None => Ok(()),
        }
    }
}
