//! The methods of [`Decoder`] for LoRA that depend on PEFT's target names and folder format.

use std::path::Path;

use itertools::Itertools;

use super::names::target_name;
use super::peft::{self, AdapterFolder};
use super::source::Source;
use crate::error::{Result, Setting, ensure, invalid};
use crate::files;
use crate::model::{Adapter, Decoder, RecordSet, Revision, Site};
use crate::nn::LoraConfig;
use crate::quant::FloatType;
use crate::watcher::Watcher;

impl Decoder {
    /// Freezes the model's own weights and gives it a new, trainable adapter, which does not yet
    /// change its output.
    ///
    /// ```
    /// # use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig};
    /// # let device = Backend::Auto.open()?.device.autodiff();
    /// # let mut model = DecoderConfig::new(100, 2, 48, MultiHeadAttentionConfig::new(16, 2)).init(7, &device)?;
    /// # let scratch = tempfile::tempdir().unwrap();
    /// # let folder = scratch.path().join("adapter");
    /// use burn::optim::{AdamWConfig, GradientsParams};
    /// use rotary_lm::{LoraConfig, Source, TokenLayout};
    ///
    /// let mut base = model.clone();
    /// model.attach_lora(&LoraConfig::default(), 0)?;
    /// let loss = model.loss(&[[5, 17]], &[[Some(17), Some(42)]], &TokenLayout::default())?;
    /// let grads = GradientsParams::from_grads(loss.backward(), &model);
    /// model = AdamWConfig::new().init().step(1e-2, model, grads);
    /// model.save_lora(&folder)?;
    ///
    /// base.load_lora(&Source::new(&folder), &())?;
    /// assert_eq!(base.log_probs(&[5, 17, 42])?, model.log_probs(&[5, 17, 42])?);
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn attach_lora(&mut self, config: &LoraConfig, seed: u64) -> Result<()> {
        config.check()?;
        ensure!(
            self.lora_config().is_none(),
            "this model has an adapter already; call `detach_lora` or `merge_lora` first"
        );
        let mut sites = self.config().sites();
        if !config.targets.is_empty() && config.targets != ["all-linear"] {
            let name = |&site: &Site| target_name(self.config(), site);
            let known = Vec::from_iter(sites.iter().map(name).unique());
            for target in &config.targets {
                ensure!(
                    known.contains(target),
                    "LoRA cannot target {target:?}; this model has {} (the whole head and \
                     embedding are trained only by {})";
                    known.join(", "), Setting::Full
                );
            }
            sites.retain(|site| config.targets.contains(&name(site)));
        }
        let adapter = Adapter {
            config: config.clone(),
            factors: self.new_factors(config, &sites, seed),
            rows: self.new_rows(config.tokens.as_deref().unwrap_or_default())?,
            base: self.origin.base.clone(),
            rope: None,
            base_type: self.held_as(),
            records: RecordSet::default(),
            revision: Revision::new(),
        };
        *self = self.clone().frozen();
        self.install(adapter, None);
        Ok(())
    }

    /// [`Decoder::swap_lora`] with a PEFT adapter from a folder or the hub. It is trainable. To put
    /// an adapter on other weights than its own base, load both with `LoadOptions::any_base`.
    ///
    /// An adapter that [`Decoder::save_lora`] wrote gets its parameters' ids back, so an optimizer
    /// that was saved with it goes on where it was.
    pub fn load_lora(&mut self, source: &Source, watcher: &dyn Watcher) -> Result<Option<Adapter>> {
        let folder = AdapterFolder::open(source, watcher)?;
        folder.check_base(&self.base(), watcher)?;
        let unties = self.config().tied && folder.has_head_rows(true);
        ensure!(
            !folder.has_modules() && !unties,
            "this adapter replaces whole modules of its base, so it cannot be taken off again; \
             load it with `LoadOptions::with_adapter`"
        );
        let old = self.swap_lora(&folder.adapter(self, true)?)?;
        self.set_param_ids(&folder.history.param_ids);
        Ok(old)
    }

    /// Writes the adapter in f32 as a folder that PEFT opens. `folder` must be new or empty, and
    /// appears whole or not at all. An adapter holds nothing else, so this is refused if the
    /// model's own weights are trainable, or have changed since they were loaded.
    pub fn save_lora(&self, folder: impl AsRef<Path>) -> Result<()> {
        let mut base = self.clone();
        base.detach_lora()
            .ok_or_else(|| invalid!("this model has no adapter to save"))?;
        let way_out = "save the whole model with `Pretrained::save`";
        ensure!(
            base.param_ids().is_empty(),
            "the model's own weights are trainable too, and an adapter does not hold them; {way_out}"
        );
        let name = &self.origin.base.name;
        ensure!(
            name.is_empty() || self.is_unchanged(),
            "the model has been trained, merged or given tokens since it was loaded, so this is no adapter for {name}; {way_out}"
        );
        files::write_folder(folder.as_ref(), |folder| {
            peft::write(self, folder, FloatType::F32, self.param_ids())
        })
    }
}
