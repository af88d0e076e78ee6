//! Reading a decoder's weights, and what is known about them.

#[cfg(feature = "text")]
use super::cache::CacheSize;
use super::decoder::Decoder;
use super::fingerprint::{Fingerprint, SAMPLE, Sample};
use super::origin::Base;
use super::param_ids::{self, ParamIds};
use super::record_set::RecordSet;
use super::slot::Slot;
use super::token_rows::merged;
use crate::nn::{Kind, Linear, Spec};
#[cfg(feature = "text")]
use crate::nn::{MAX_SNAPSHOTS, Mode, MultiHeadAttention};
use crate::ops::{self, ComputeDtype, Host, Weight};
#[cfg(feature = "text")]
use crate::ops::{CacheDtype, Compute};
use crate::quant::{FloatType, WeightType};

impl Decoder {
    /// The linear layer at the place of a [`Site`].
    pub(super) fn linear(&self, place: Slot) -> &Linear {
        match (place, &self.layer_embeddings) {
            (Slot::Block(index, part), _) => self.blocks[index].linear(part),
            (Slot::LayerProjection, Some(own)) => &own.projection,
            _ => unreachable!("{place:?} is not a linear layer"),
        }
    }

    pub(super) fn linear_mut(&mut self, place: Slot) -> &mut Linear {
        match (place, &mut self.layer_embeddings) {
            (Slot::Block(index, part), _) => self.blocks[index].linear_mut(part),
            (Slot::LayerProjection, Some(own)) => &mut own.projection,
            _ => unreachable!("{place:?} is not a linear layer"),
        }
    }

    /// The matrix at the place of one of the config's specs, without any adapter.
    fn matrix(&self, place: Slot) -> &Weight {
        match (place, &self.layer_embeddings) {
            (Slot::Embedding, _) => &self.embedding,
            (Slot::Head, _) => self.head().weight,
            (Slot::LayerTable, Some(own)) => &own.table,
            _ => &self.linear(place).weight,
        }
    }

    /// The values of one of the config's specs, with any LoRA added in.
    pub(crate) fn values(&self, spec: &Spec<Slot>) -> Vec<f32> {
        let vector = match (spec.place, spec.kind) {
            (Slot::Embedding, _) => return merged(&self.embedding()),
            (Slot::Head, _) => return merged(&self.head()),
            (Slot::LayerTable, _) => return self.matrix(spec.place).to_f32(),
            (place, Kind::Matrix) => return self.linear(place).merged(),
            (Slot::Block(index, part), kind) => self.blocks[index].vector(part, kind),
            (Slot::FinalNorm, _) => Some(self.norm.gain.val()),
            _ => self
                .layer_embeddings
                .as_ref()
                .map(|own| own.norm.gain.val()),
        };
        Host::take(vector.expect("the specs list it")).to_vec()
    }

    /// [`Decoder::values`] in runs of whole rows. Only the table of per-layer embeddings has more than
    /// one, since in f32 it could be larger than all the rest of the model as it is held.
    #[cfg(feature = "text")]
    pub(crate) fn values_in_runs(&self, spec: &Spec<Slot>) -> impl Iterator<Item = Vec<f32>> {
        let rows = spec.shape[0];
        let is_table = spec.place == Slot::LayerTable;
        let step = if is_table { 1024 } else { rows };
        (0..rows).step_by(step).map(move |first| {
            if !is_table {
                return self.values(spec);
            }
            let ids = Vec::from_iter(first as u32..rows.min(first + step) as u32);
            Host::take(ops::embed(self.matrix(spec.place), &ids)).to_vec()
        })
    }

    /// The type that the weights were rounded to when they were loaded, while they are held in it.
    pub(crate) fn held_as(&self) -> Option<WeightType> {
        let widened = self.embedding.weight_type() == WeightType::Float(FloatType::F32);
        self.origin.rounded.filter(|_| !widened)
    }

    /// [`Decoder::held_as`], if that is a loss. It is none under an adapter that was trained on these
    /// very values.
    pub(crate) fn rounded_to(&self) -> Option<WeightType> {
        let trained_on = self.adapter.as_ref().and_then(|own| own.base_type);
        self.held_as().filter(|&held| Some(held) != trained_on)
    }

    /// In the order of a [`Fingerprint`].
    fn matrices(&self) -> Vec<&Weight> {
        let specs = self.config.sampled_matrices().into_iter();
        specs.map(|spec| self.matrix(spec.place)).collect()
    }

    pub(crate) fn computes_in_f16(&self) -> bool {
        self.embedding.compute_dtype() == ComputeDtype::F16
    }

    pub(crate) fn param_ids(&self) -> ParamIds {
        param_ids::read(self)
    }

    pub(crate) fn set_param_ids(&mut self, ids: &ParamIds) {
        if !ids.is_empty() {
            let revision = self.revision;
            *self = param_ids::restore(self.clone(), ids);
            self.revision = revision;
        }
    }

    /// What tells this model from another of its shape.
    pub(crate) fn base(&self) -> Base {
        let loaded = &self.origin.base;
        // The file's own values count, since loading may have rounded them.
        if !loaded.name.is_empty() && self.is_unchanged() {
            return loaded.clone();
        }
        let mut fingerprint = Fingerprint::default();
        for matrix in self.matrices() {
            let mut values = Host::take(ops::embed(matrix, &[0])).to_vec();
            values.truncate(SAMPLE);
            fingerprint.samples.push(Sample { values, bits: None });
        }
        Base {
            fingerprint,
            ..Base::default()
        }
    }

    /// What the weights and any adapter are known to have been trained on.
    pub(crate) fn trained_records(&self) -> RecordSet {
        match &self.adapter {
            Some(adapter) => self.origin.records.union(&adapter.records),
            None => self.origin.records.clone(),
        }
    }

    /// Whether the model's own weights, without any adapter, are all as they were loaded.
    pub(crate) fn is_unchanged(&self) -> bool {
        let mut vectors = Vec::new();
        for spec in self.config.specs() {
            if spec.kind != Kind::Matrix {
                vectors.extend(self.values(&spec));
            }
        }
        !self.origin.edited
            && ops::checksum(&vectors) == self.origin.vector_checksum
            && self.matrices().into_iter().all(Weight::is_unchanged)
    }
}

#[cfg(feature = "text")]
impl Decoder {
    /// The memory that the matrices take in training.
    pub(crate) fn bytes_in_training(&self) -> usize {
        self.matrices()
            .into_iter()
            .map(Weight::bytes_in_training)
            .sum()
    }

    /// What [`Decoder::set_compute`] has set. Without integer matmuls, auto reads back as f32.
    pub(crate) fn compute(&self) -> Compute {
        match self.embedding.compute_dtype() {
            ComputeDtype::F32 => Compute::F32,
            ComputeDtype::Bf16 => Compute::Bf16,
            ComputeDtype::F16 => Compute::F16,
            ComputeDtype::Int8Groups => Compute::Auto,
            ComputeDtype::Int8 => Compute::Int8,
        }
    }

    /// How the first block's last matrix is held, which stands for them all.
    pub(crate) fn matrix_type(&self) -> WeightType {
        self.blocks[0].feed_forward.down.weight.weight_type()
    }

    /// What [`Decoder::set_cache_dtype`] has set.
    pub(crate) fn cache_dtype(&self) -> CacheDtype {
        let mut mixers = self.blocks.iter().map(|block| &block.mixer);
        let attention = mixers.find_map(|mixer| mixer.downcast_ref::<MultiHeadAttention>());
        attention.map_or(CacheDtype::Auto, |own| {
            own.cache_dtype.used_on(&self.device())
        })
    }

    /// Whether attention is in a 16-bit type.
    pub(crate) fn computes_in_16_bits(&self) -> bool {
        matches!(
            self.embedding.compute_dtype().for_floats(),
            ComputeDtype::Bf16 | ComputeDtype::F16
        )
    }

    /// What the cache of one sequence takes.
    pub(crate) fn cache_size(&self) -> CacheSize {
        let compute_dtype = self.embedding.compute_dtype();
        let own = CacheSize {
            per_token: self
                .config
                .cache_bytes_per_token(self.cache_dtype(), compute_dtype)
                as u64,
            fixed: (self.config.state_bytes() * (1 + MAX_SNAPSHOTS)) as u64,
        };
        let custom = self.origin.custom_cache_sizes.values();
        custom.fold(own, |sum, &size| sum + size)
    }

    /// Notes that the adapter, or with none the weights, are being trained on `records`.
    pub(crate) fn add_trained_records(&mut self, records: &RecordSet) {
        let own = match &mut self.adapter {
            Some(adapter) => &mut adapter.records,
            None => &mut self.origin.records,
        };
        *own = own.union(records);
    }

    /// Whether loading `base` in `mode` would give this model's own weights again.
    pub(crate) fn is_as_loaded_from(&self, base: &Base, mode: Mode) -> bool {
        let own = &self.origin.base;
        (&own.name, &own.revision, self.origin.mode) == (&base.name, &base.revision, mode)
            && own.fingerprint.matches(&base.fingerprint)
            && self.check_files().is_ok()
            && self.is_unchanged()
    }
}
