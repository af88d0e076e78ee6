//! Putting LoRA adapters on a decoder, and taking them off.

use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Device;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::config::RopeSettings;
use super::decoder::Decoder;
use super::origin::{Attached, Base};
use super::record_set::RecordSet;
use super::revision::Revision;
use super::slot::Site;
use super::token_rows::{AdaptedRows, TokenRows, merged};
use crate::error::{Result, ensure, invalid};
use crate::nn::{Lora, LoraConfig};
use crate::ops::{Dropout, Host, TokenMatrix, Weight, checksum, parameter};
use crate::quant::WeightType;

/// A LoRA adapter that is not on a model. A clone shares its memory.
///
/// ```
/// # use rotary_lm::{Backend, DecoderConfig, LoraConfig, MultiHeadAttentionConfig};
/// # let device = Backend::Auto.open()?.device;
/// # let mut model = DecoderConfig::new(100, 2, 48, MultiHeadAttentionConfig::new(16, 2)).init(7, &device)?;
/// model.attach_lora(&LoraConfig::default().with_rank(4), 0)?;
/// let first = model.detach_lora().unwrap();
///
/// model.attach_lora(&LoraConfig::default().with_targets(["q_proj", "v_proj"]), 0)?;
/// let second = model.swap_lora(&first)?.unwrap();
/// assert_eq!(model.lora_config().unwrap().rank, 4);
/// assert_eq!(second.config().targets, ["q_proj", "v_proj"]);
///
/// model.merge_lora()?;
/// assert!(model.lora_config().is_none());
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Adapter {
    pub(crate) config: LoraConfig,
    pub(crate) factors: Vec<(Site, Lora)>,
    pub(crate) rows: AdaptedRows,
    pub(crate) base: Base,
    /// The RoPE that it was trained under, if that is not its base's own.
    pub(crate) rope: Option<RopeSettings>,
    /// The type that its base was rounded to at load, while it was trained.
    pub(crate) base_type: Option<WeightType>,
    /// What it is known to have been trained on.
    pub(crate) records: RecordSet,
    pub(crate) revision: Revision,
}

impl Adapter {
    /// Its rank, scale and targets.
    pub fn config(&self) -> &LoraConfig {
        &self.config
    }

    /// What a model that this is merged into knows it by.
    pub(crate) fn checksum(&self) -> u64 {
        let mut sum = 0_u64;
        for (_, lora) in &self.factors {
            for factor in [&lora.down, &lora.up] {
                sum = sum.wrapping_add(checksum(&Host::take(factor.val())));
            }
        }
        sum
    }
}

impl Decoder {
    /// The settings of the adapter on this model, if it has one.
    pub fn lora_config(&self) -> Option<&LoraConfig> {
        self.adapter.as_ref().map(|attached| &attached.config)
    }

    /// A copy for one training step, whose adapter has its [dropout](LoraConfig::dropout) on.
    /// `seed` decides what is dropped, so give each step another. The copy shares this model's
    /// parameters, so its gradients are this model's. Dropout acts only while autodiff is on, so
    /// never after `valid` or in generation.
    pub fn with_dropout(&self, seed: u64) -> Self {
        self.with_dropout_by(seed, None)
    }

    /// [`Decoder::with_dropout`] for one batch, where `tokens` names each input.
    pub(crate) fn with_dropout_by(&self, seed: u64, tokens: Option<Arc<[u64]>>) -> Self {
        let mut model = self.clone();
        let rate = self.lora_config().map_or(0.0, |config| config.dropout);
        if rate == 0.0 {
            return model;
        }
        for (layer, site) in (0..).zip(self.config.sites()) {
            if let Some(lora) = &mut model.linear_mut(site.place).lora {
                lora.dropout = Some(Dropout {
                    rate: rate as f32,
                    seed,
                    layer,
                    tokens: tokens.clone(),
                });
            }
        }
        model
    }

    /// Replaces the dropout of the adapter that is on.
    #[cfg(feature = "text")]
    pub(crate) fn set_dropout_rate(&mut self, rate: f64) {
        if let Some(attached) = &mut self.adapter {
            attached.config.dropout = rate;
        }
    }

    /// Takes the adapter off, if there is one. The model's own weights stay frozen; `unfreeze`
    /// frees them.
    pub fn detach_lora(&mut self) -> Option<Adapter> {
        let adapter = self.adapter()?;
        for (site, _) in &adapter.factors {
            self.linear_mut(site.place).lora = None;
        }
        self.rows = AdaptedRows::default();
        self.adapter_revision = None;
        if let Some(rope) = self.adapter.take()?.rope_before {
            self.set_rope(&rope)
                .expect("the model has had these settings");
        }
        Some(adapter)
    }

    /// Puts `adapter` on, with any RoPE that it was trained under, and returns the one that was on.
    /// The adapter is trainable if it was before, and the model's own weights are frozen. An
    /// adapter for other weights is refused, and the model stays as it was.
    pub fn swap_lora(&mut self, adapter: &Adapter) -> Result<Option<Adapter>> {
        let sites = self.config.sites();
        let rows = adapter.rows.embedding.iter().chain(&adapter.rows.head);
        let mut ids = rows.flat_map(|rows| &rows.ids);
        let fits = adapter.factors.iter().all(|(site, _)| sites.contains(site))
            && ids.all(|&id| (id as usize) < self.config.vocab_size);
        ensure!(fits, "the adapter is for a model of another shape");
        ensure!(
            adapter.base.fingerprint.matches(&self.base().fingerprint),
            "the adapter is for another base of the same shape"
        );
        ensure!(
            !self.has_merged(adapter),
            "the adapter has been merged into this model already"
        );

        let mut model = self.clone();
        let old = model.detach_lora();
        let mut model = model.frozen();
        let rope_before = model.config.rope_settings();
        if let Some(rope) = &adapter.rope {
            model.set_rope(rope)?;
        }
        let device = model.device();
        let mut factors = Vec::new();
        for (site, lora) in &adapter.factors {
            factors.push((*site, moved(lora, &device)));
        }
        let rope_before = adapter.rope.is_some().then_some(rope_before);
        let on_device = Adapter {
            factors,
            rows: moved(&adapter.rows, &device),
            ..adapter.clone()
        };
        model.install(on_device, rope_before);
        *self = model;
        Ok(old)
    }

    /// Adds the adapter into the weights, and leaves the model with none. The matrices that change
    /// become f32, so that nothing learnt is rounded away. The weights stay frozen; `unfreeze`
    /// frees them.
    pub fn merge_lora(&mut self) -> Result<()> {
        let adapter = self
            .adapter()
            .ok_or_else(|| invalid!("this model has no adapter to merge"))?;
        self.origin.merged_adapters.push(adapter.checksum());
        self.origin.records = self.trained_records();
        self.origin.rounded = self.rounded_to();
        for (site, _) in adapter.factors {
            let linear = self.linear_mut(site.place);
            linear.weight = linear
                .weight
                .with_values(linear.merged(), WeightType::Auto)?;
            linear.lora = None;
        }
        if !adapter.rows.is_empty() {
            let with_rows =
                |matrix: TokenMatrix| matrix.weight.with_values(merged(&matrix), WeightType::Auto);
            let head = (!self.config.tied)
                .then(|| with_rows(self.head()))
                .transpose()?;
            self.embedding = with_rows(self.embedding())?;
            self.head = head;
            self.rows = AdaptedRows::default();
        }
        self.adapter = None;
        self.adapter_revision = None;
        self.revision = Revision::new();
        self.origin.edited = true;
        Ok(())
    }

    /// Whether `adapter` is part of the weights, so that putting it on would apply it twice.
    pub(crate) fn has_merged(&self, adapter: &Adapter) -> bool {
        let merged = &self.origin.merged_adapters;
        !merged.is_empty() && merged.contains(&adapter.checksum())
    }

    /// The same values with nothing trainable, so a cache stays valid.
    pub(crate) fn frozen(self) -> Self {
        Self {
            revision: self.revision,
            ..self.no_grad()
        }
    }

    /// The adapter that is on, which stays on.
    pub(crate) fn adapter(&self) -> Option<Adapter> {
        let attached = self.adapter.as_ref()?;
        let mut factors = Vec::new();
        for site in self.config.sites() {
            if let Some(lora) = &self.linear(site.place).lora {
                let dropout = None;
                factors.push((
                    site,
                    Lora {
                        dropout,
                        ..lora.clone()
                    },
                ));
            }
        }
        let rope = self.config.rope_settings();
        Some(Adapter {
            config: attached.config.clone(),
            factors,
            rows: self.rows.clone(),
            base: self.base(),
            rope: (rope != self.origin.rope).then_some(rope),
            base_type: self.held_as(),
            records: attached.records.clone(),
            revision: self.adapter_revision?,
        })
    }

    /// Trainable factors that start as PEFT's do: `down` is random and `up` is zero, so the output
    /// does not change.
    pub(crate) fn new_factors(
        &self,
        config: &LoraConfig,
        sites: &[Site],
        seed: u64,
    ) -> Vec<(Site, Lora)> {
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        let mut factors = Vec::new();
        for &site in sites {
            let bound = (site.inputs as f32).sqrt().recip();
            let down =
                (0..config.rank * site.inputs).map(|_| generator.random_range(-bound..bound));
            let up = vec![0.0; site.outputs * config.rank];
            factors.push((site, self.factors(config, site, [down.collect(), up], true)));
        }
        factors
    }

    /// Trainable rows for `ids` that do not yet change the output.
    pub(crate) fn new_rows(&self, ids: &[u32]) -> Result<AdaptedRows> {
        if ids.is_empty() {
            return Ok(AdaptedRows::default());
        }
        let rows = |weight: &Weight| TokenRows::new(weight, ids, None, true);
        Ok(AdaptedRows {
            embedding: Some(rows(&self.embedding)?),
            head: self.head.as_ref().map(rows).transpose()?,
        })
    }

    /// The factors of one site, on this model's device.
    pub(crate) fn factors(
        &self,
        config: &LoraConfig,
        site: Site,
        [down, up]: [Vec<f32>; 2],
        trainable: bool,
    ) -> Lora {
        let device = self.device();
        Lora {
            down: parameter(down, [config.rank, site.inputs], &device, trainable).into(),
            up: parameter(up, [site.outputs, config.rank], &device, trainable).into(),
            scale: config.scale(),
            dropout: None,
        }
    }

    /// Puts an adapter that is known to fit on a model that has none.
    pub(crate) fn install(&mut self, adapter: Adapter, rope_before: Option<RopeSettings>) {
        self.rows = adapter.rows;
        for (site, lora) in adapter.factors {
            self.linear_mut(site.place).lora = Some(lora);
        }
        self.adapter_revision = Some(adapter.revision);
        self.adapter = Some(Attached {
            config: adapter.config,
            rope_before,
            base_type: adapter.base_type,
            records: adapter.records,
        });
    }
}

/// A part of an adapter on `device`, with autodiff on if the device has it.
fn moved<M: Module>(part: &M, device: &Device) -> M {
    let part = part.valid().fork(device);
    if device.is_autodiff() {
        part.train()
    } else {
        part
    }
}
