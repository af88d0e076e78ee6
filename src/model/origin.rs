//! What a decoder remembers of where it came from, so that an adapter can name its base.

use std::collections::BTreeMap;

use super::cache::CacheSize;
use super::config::RopeSettings;
use super::fingerprint::Fingerprint;
use super::record_set::RecordSet;
use crate::files::MappedFiles;
use crate::nn::{LoraConfig, Mode};
use crate::quant::WeightType;

/// Which model an adapter belongs to.
#[derive(Clone, Debug, Default)]
pub(crate) struct Base {
    /// The hub name or the folder. It is empty for weights that no file holds.
    pub(crate) name: String,
    pub(crate) revision: Option<String>,
    pub(crate) fingerprint: Fingerprint,
    /// Whether it is the text model of a multimodal checkpoint, where its modules have other names.
    pub(crate) is_wrapped: bool,
}

/// The model as it was loaded or made.
#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub(crate) base: Base,
    #[cfg_attr(not(feature = "text"), expect(dead_code, reason = "for training"))]
    pub(super) mode: Mode,
    pub(crate) rope: RopeSettings,
    /// Of the gains and biases. Each matrix keeps its own.
    pub(super) vector_checksum: u64,
    /// Whether an adapter has been merged in or has replaced a module, or tokens or mixers have been added.
    pub(crate) edited: bool,
    /// The type that the matrices were loaded as, if they lost precision by it.
    pub(super) rounded: Option<WeightType>,
    /// The checksums of the adapters that are part of the weights.
    pub(crate) merged_adapters: Vec<u64>,
    /// What the weights are known to have been trained on.
    pub(crate) records: RecordSet,
    /// The files whose weights are read in place.
    pub(crate) files: MappedFiles,
    /// What the state of each block with a user's own mixer takes.
    pub(super) custom_cache_sizes: BTreeMap<usize, CacheSize>,
}

/// The adapter whose factors are in the blocks.
#[derive(Clone, Debug)]
pub(super) struct Attached {
    pub(super) config: LoraConfig,
    /// The RoPE to go back to, if the adapter brought its own.
    pub(super) rope_before: Option<RopeSettings>,
    /// See [`Adapter`](super::Adapter) for these two.
    pub(super) base_type: Option<WeightType>,
    pub(super) records: RecordSet,
}
