//! What to load, and working out the settings that follow from it.

use crate::error::{Result, Setting, diagnostic, ensure, invalid};
use crate::formats::{AdapterFolder, Checkpoint, Source};
use crate::model::{DecoderConfig, RopeOverride};
use crate::ops::{CacheDtype, Compute, ComputeDtype, Processor};
use crate::quant::{FloatType, WeightType};
use crate::text::ChatTemplate;
use crate::watcher::Watcher;

/// What to load, and what to change about it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoadOptions {
    /// The model. If absent, it is the base that the adapter records.
    pub model: Option<Source>,
    /// A PEFT LoRA adapter.
    pub adapter: Option<Source>,
    /// Applies the adapter even if it was trained on other weights of the same shape.
    pub any_base: bool,
    /// How frozen weights are held. Under an adapter, auto is the type that it was trained on.
    pub weight_type: WeightType,
    /// The compute dtype, which is the number type of the matmuls.
    pub compute: Compute,
    /// The number type of the KV cache.
    pub cache_dtype: CacheDtype,
    /// Makes a `compute` of auto the fastest type that keeps the model's answers, as the program's
    /// `generate` does: bf16 for 16-bit weights and int8 for quantized ones, where they are faster.
    /// Either kind of model also gets a KV cache in 16 bits.
    pub for_generation: bool,
    /// Changes to RoPE, on top of those that the adapter records.
    pub rope: RopeOverride,
    /// Replaces the model's chat template.
    pub chat_template: Option<ChatTemplate>,
    /// Defaults for the template's variables: see [`ChatTemplate::with_variable`].
    pub template_variables: serde_json::Map<String, serde_json::Value>,
    /// Leaves out the [`RecordFormat`](crate::RecordFormat) that the model was trained with.
    pub forget_format: bool,
    /// Leaves out those of the model's generation settings that ban or force tokens, and those that
    /// ask for a way to decode that is not supported, such as `num_beams`.
    pub plain_decoding: bool,
}

impl LoadOptions {
    /// A model as it is. `model` is a [`Source`], or a [name](Source::name) for one.
    pub fn new(model: impl Into<Source>) -> Self {
        Self {
            model: Some(model.into()),
            ..Self::default()
        }
    }

    /// Adds an adapter.
    pub fn with_adapter(mut self, adapter: impl Into<Source>) -> Self {
        self.adapter = Some(adapter.into());
        self
    }

    /// Sets how frozen weights are held.
    pub fn with_weight_type(mut self, weight_type: WeightType) -> Self {
        self.weight_type = weight_type;
        self
    }

    /// Sets the compute dtype.
    pub fn with_compute(self, compute: Compute) -> Self {
        Self { compute, ..self }
    }

    /// Sets the number type of the KV cache.
    pub fn with_cache_dtype(self, cache_dtype: CacheDtype) -> Self {
        Self {
            cache_dtype,
            ..self
        }
    }

    /// Sets [`for_generation`](Self::for_generation).
    pub fn for_generation(self) -> Self {
        Self {
            for_generation: true,
            ..self
        }
    }

    /// Changes RoPE.
    pub fn with_rope(self, rope: RopeOverride) -> Self {
        Self { rope, ..self }
    }

    /// The model, whether it is named or the adapter records it, and the adapter.
    pub(super) fn sources(&self, watcher: &dyn Watcher) -> Result<(Source, Option<AdapterFolder>)> {
        let Some(adapter_source) = &self.adapter else {
            let source = self.model.clone();
            let source =
                source.ok_or_else(|| invalid!("no model is named; set {}"; Setting::Model))?;
            return Ok((source, None));
        };
        let adapter = AdapterFolder::open(adapter_source, watcher)?;
        let base = &adapter.peft.base;
        ensure!(
            self.model.is_some() || !base.name.is_empty(),
            "the adapter does not name its base, so no model is named; set {}"; Setting::Model
        );
        let source = self.model.clone().unwrap_or_else(|| Source {
            name: base.name.clone().into(),
            revision: base.revision.clone(),
            in_memory: None,
            ..adapter_source.clone()
        });
        Ok((source, Some(adapter)))
    }

    /// The compute dtype of a model that is only run.
    pub(crate) fn compute_for(&self, resolved: &Resolved, processor: Processor) -> Compute {
        if self.for_generation && self.compute == Compute::Auto {
            Compute::for_generation(resolved.held_as(), processor)
        } else {
            self.compute
        }
    }

    /// The cache's type for such a model.
    pub(crate) fn cache_dtype_for(&self, resolved: &Resolved, processor: Processor) -> CacheDtype {
        let may_round = self.for_generation
            && self.compute != Compute::F32
            && resolved.held_as() != WeightType::Float(FloatType::F32);
        let compute = self.compute_for(resolved, processor).used_by_kernels();
        let would_be_f32 = compute.kernel_dtype().for_floats() == ComputeDtype::F32;
        match self.cache_dtype {
            CacheDtype::Auto if processor == Processor::CpuKernels && may_round && would_be_f32 => {
                CacheDtype::F16
            }
            asked => asked,
        }
    }

    /// Finds the files and works out the settings, without touching the weights.
    pub(crate) fn resolve(&self, watcher: &dyn Watcher) -> Result<Resolved> {
        let (source, adapter) = self.sources(watcher)?;
        let mut checkpoint = Checkpoint::open(&source, watcher)?;
        let mut config = checkpoint.config().clone();
        let mut weight_type = self.weight_type;
        if let Some(adapter) = &adapter {
            if !self.any_base {
                checkpoint.check_adapter(adapter, watcher)?;
            }
            // A quantized copy of the base would only lose more by a second rounding.
            let is_as_trained =
                checkpoint.base.fingerprint.bits() == adapter.peft.base.fingerprint.bits();
            if let Some(trained_on) = adapter.base_type
                && weight_type == WeightType::Auto
                && is_as_trained
            {
                watcher.advise(&diagnostic!(
                    "holding the base in {trained_on}, as when the adapter was trained; {} chooses another type";
                    Setting::WeightType
                ));
                weight_type = trained_on;
            }
            checkpoint.take_modules(adapter)?;
            config = adapter.adjust(checkpoint.config())?;
        }
        let before = config.attention.rope_config();
        let rule_before = config.attention.self_extend;
        let config = self.rope.apply(&config)?;
        let rule = config.attention.self_extend;
        if let Some(own) = rule_before.filter(|_| rule != rule_before) {
            let verb = rule.map_or("removing", |_| "replacing");
            watcher.note(&format!("{verb} the model's own {}", own.describe()));
        }
        let after = config.attention.rope_config();
        if before.scaling.is_scaled() && before.scaling != after.scaling {
            watcher.note(&format!(
                "replacing the model's own RoPE scaling ({}) with {}",
                before.scaling, after.scaling
            ));
        }
        if (before != after || rule_before != rule)
            && let Some(note) = config.rope_layers_note()
        {
            watcher.note(&note);
        }
        // A raised base slows the longest wave, which is the most that it can add to the length.
        let stretch = (after.base / before.base)
            .max(1.0)
            .powf(1.0 - 2.0 / after.rotary_size() as f64);
        let reach = (config.reach() as f64 * stretch) as usize;
        Ok(Resolved {
            checkpoint,
            adapter,
            config,
            weight_type,
            reach,
        })
    }
}

pub(crate) struct Resolved {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) adapter: Option<AdapterFolder>,
    pub(crate) config: DecoderConfig,
    pub(crate) weight_type: WeightType,
    pub(crate) reach: usize,
}

impl Resolved {
    /// How frozen weights would be held, with auto resolved. Any of GGUF's quantized types counts as `Q8`.
    pub(crate) fn held_as(&self) -> WeightType {
        match (
            self.weight_type,
            self.checkpoint.quantized_formats().first(),
        ) {
            (WeightType::Auto, Some(&format)) => format.into(),
            (WeightType::Auto, None) => WeightType::Float(self.checkpoint.float_type()),
            (asked, _) => asked,
        }
    }
}
