//! Building a decoder from random weights or from a file's.

use burn::tensor::Device;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand_distr::{Distribution, StandardNormal};

use super::config::DecoderConfig;
use super::decoder::Decoder;
use super::origin::{Base, Origin};
use super::record_set::RecordSet;
use super::revision::Revision;
use super::slot::Slot;
use super::storage::Stored;
use super::token_rows::AdaptedRows;
use crate::error::Result;
use crate::nn::{Kind, LayerEmbeddings, Mode, Spec, StateDict};
use crate::ops::{Weight, checksum, stores};
use crate::quant::{Format, RawTensor};
use crate::rope::RotaryEncoding;

impl DecoderConfig {
    /// A trainable decoder with random weights. One seed gives the same weights on every backend.
    /// A mixer of your own is not made here; put it in with [`Decoder::set_mixer`].
    pub fn init(&self, seed: u64, device: &Device) -> Result<Decoder> {
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        self.clone().with_custom_mixer_layers(None).build(
            Base::default(),
            Mode::Trainable,
            &|_| Format::F32,
            device,
            |spec| {
                let mut random = |deviation: f64| {
                    let normal = StandardNormal.sample_iter(&mut generator).take(spec.len());
                    normal.map(|value: f32| value * deviation as f32).collect()
                };
                let values = match spec.kind {
                    Kind::Matrix => random(self.init_std),
                    Kind::Filter => random((spec.shape[2] as f64).sqrt().recip()),
                    _ => vec![spec.fill; spec.len()],
                };
                RawTensor::from_f32(values, spec.shape.clone())
            },
        )
    }

    /// Builds a decoder from a source that supplies each of [`DecoderConfig::specs`], in their
    /// order, and each matrix in the format that `stored` gives.
    pub(crate) fn build(
        &self,
        base: Base,
        mode: Mode,
        stored: Stored,
        device: &Device,
        mut source: impl FnMut(&Spec<Slot>) -> RawTensor,
    ) -> Result<Decoder> {
        self.check()?;
        if let Mode::Frozen(weight_type) = mode {
            Weight::check_type(weight_type, device)?;
        }
        self.check_memory(mode, stored, device)?;
        let mut vectors = Vec::new();
        let mut rounded = None;
        let mut outer = StateDict::new();
        let mut inner = Vec::from_iter((0..self.layers).map(|_| StateDict::new()));
        for spec in self.specs() {
            let raw = source(&spec);
            if spec.kind != Kind::Matrix {
                vectors.extend((0..raw.rows()).flat_map(|row| raw.row(row)));
            } else if let Mode::Frozen(weight_type) = mode
                && stores(device, Format::F32)
            {
                let held = weight_type.format(raw.format);
                if held != raw.format && held != Format::F32 {
                    rounded = Some(weight_type);
                }
            }
            let mode = match mode {
                Mode::Frozen(asked) => Mode::Frozen(self.held_as(spec.place, asked)),
                _ => mode,
            };
            match spec.place {
                Slot::Block(index, part) => inner[index].add(&spec.at(part), raw, mode, device)?,
                _ => outer.add(&spec, raw, mode, device)?,
            }
        }
        let mut blocks = Vec::new();
        for (index, rope) in self.encodings()?.into_iter().enumerate() {
            blocks.push(self.block(index).assemble(&mut inner[index], rope));
        }
        let norm = outer.norm(
            Slot::FinalNorm,
            self.norm_epsilon,
            self.norm_offset.unwrap_or(0.0),
        );
        Ok(Decoder {
            layer_embeddings: self.layer_embeddings(&mut outer),
            embedding: outer
                .matrices
                .remove(&Slot::Embedding)
                .expect("the specs list it"),
            blocks,
            norm: norm.expect("the specs list it"),
            head: outer.matrices.remove(&Slot::Head),
            rows: AdaptedRows::default(),
            revision: Revision::new(),
            adapter_revision: None,
            config: self.clone(),
            origin: Origin {
                base,
                mode,
                files: Default::default(),
                rope: self.rope_settings(),
                vector_checksum: checksum(&vectors),
                edited: false,
                rounded,
                merged_adapters: Vec::new(),
                records: RecordSet::default(),
                custom_cache_sizes: Default::default(),
            },
            adapter: None,
        })
    }

    fn layer_embeddings(&self, tensors: &mut StateDict<Slot>) -> Option<LayerEmbeddings> {
        Some(LayerEmbeddings {
            table: tensors.matrices.remove(&Slot::LayerTable)?,
            projection: tensors.linear(Slot::LayerProjection)?,
            norm: tensors.norm(Slot::LayerNorm, self.norm_epsilon, 0.0)?,
        })
    }

    /// Each block's RoPE. Blocks with the same settings share one table.
    pub(super) fn encodings(&self) -> Result<Vec<Option<RotaryEncoding>>> {
        let mut encodings: Vec<Option<RotaryEncoding>> = Vec::new();
        for index in 0..self.layers {
            let attention = self.block(index).attention;
            let config = attention.rope_config();
            let earlier = encodings
                .iter()
                .flatten()
                .find(|rope| *rope.config() == config);
            encodings.push(match earlier {
                _ if !attention.rotary => None,
                Some(rope) => Some(rope.clone()),
                None => Some(config.init()?),
            });
        }
        Ok(encodings)
    }
}
