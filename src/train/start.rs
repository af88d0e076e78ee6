//! The model that a run starts from.

use burn::module::Module;
use burn::tensor::Device;
use sha2::{Digest, Sha256};

use super::estimate::MemoryBudget;
use super::job::{Start, TrainJob};
use super::parameters;
use crate::data::{self, Dataset};
use crate::error::{Result, ensure, invalid};
use crate::formats::Source;
use crate::model::{RopeOverride, ScalingKind};
use crate::nn::{LoraConfig, Mode};
use crate::ops::Host;
use crate::pretrained::{LoadOptions, Pretrained};
use crate::quant::WeightType;
use crate::text::{ChatTemplate, Tokenizer};
use crate::watcher::Watcher;

/// The default length of a row.
const SEQ_LEN: usize = 512;
/// How many bytes of the data a new tokenizer learns from.
const BPE_SAMPLE: usize = 32 << 20;

pub(super) struct Started {
    pub(super) model: Pretrained,
    /// The tokens per row.
    pub(super) seq_len: usize,
    /// A fingerprint of the starting weights.
    pub(super) weights: String,
}

pub(super) fn new_model(
    job: &TrainJob,
    dataset: Dataset,
    memory: &MemoryBudget,
    offline: bool,
    device: &Device,
    watcher: &dyn Watcher,
) -> Result<Started> {
    let config = &job.config;
    let choice = &job.config.tokenizer;
    let shape = config
        .model
        .as_ref()
        .ok_or_else(|| invalid!("training from scratch needs a [model] section in the config"))?;
    let tokenizer = match (&choice.from, choice.bpe) {
        (Some(_), Some(_)) => return Err(invalid!("[tokenizer] takes `from` or `bpe`, not both")),
        (Some(name), None) => Tokenizer::open(
            &Source {
                offline,
                ..Source::new(name)
            },
            watcher,
        )?,
        (None, Some(size)) => {
            Tokenizer::train_bpe(&data::sample_texts(dataset, BPE_SAMPLE)?, size)?
        }
        (None, None) => Tokenizer::bytes()?,
    };
    let seq_len = config.training.seq_len.unwrap_or(SEQ_LEN);
    let decoder = shape.decoder(tokenizer.vocab_size(), seq_len);
    decoder.check()?;
    memory.check_full_training(&decoder, "make the [model] smaller")?;
    let decoder = config
        .rope
        .apply(&decoder)?
        .init(config.training.seed, device)?;
    let mut model = Pretrained::new(decoder, tokenizer)?;
    if let Some(name) = &choice.chat_template {
        model.set_template(ChatTemplate::named(name)?)?;
    }
    Ok(Started {
        model,
        seq_len,
        weights: "random".into(),
    })
}

pub(super) fn loaded_model(
    job: &TrainJob,
    options: &LoadOptions,
    memory: &MemoryBudget,
    offline: bool,
    device: &Device,
    watcher: &dyn Watcher,
) -> Result<Started> {
    let config = &job.config;
    let full = matches!(job.start, Start::Full(_));
    let for_new_model = config.model.is_some() || config.tokenizer != Default::default();
    ensure!(
        !for_new_model,
        "the config's [model] and [tokenizer] describe a new model; use it with `train`, or remove them"
    );
    let mut options = options.clone();
    options.rope = options.rope.or(config.rope);
    for source in options.model.iter_mut().chain(&mut options.adapter) {
        source.offline |= offline;
    }
    let resolved = options.resolve(watcher)?;
    let new_lora = config.lora != LoraConfig::default();
    if full {
        ensure!(
            options.adapter.is_none(),
            "--full cannot start from an adapter; `rotary merge` it first"
        );
        ensure!(
            !new_lora,
            "--full trains every weight, so the LoRA settings do not apply; remove them"
        );
        let as_f32 = matches!(
            options.weight_type,
            WeightType::Auto | WeightType::Float(crate::FloatType::F32)
        );
        ensure!(
            as_f32,
            "--full trains in f32; --dtype {} is for a frozen LoRA base",
            options.weight_type
        );
        memory.check_full_training(&resolved.config, "leave out --full to train a LoRA adapter")?;
    }
    ensure!(
        !new_lora || options.adapter.is_none(),
        "an adapter keeps its own rank and targets; remove the LoRA settings"
    );
    let mode = if full {
        Mode::Trainable
    } else {
        Mode::Frozen(options.weight_type)
    };
    let mut model =
        Pretrained::assemble(&resolved, &options, mode, Mode::Trainable, device, watcher)?;
    if !full && model.decoder.lora_config().is_none() {
        config.lora.check()?;
        // Only an unknown target is left to refuse, and that is most often the head or the
        // embedding.
        let attached = model
            .decoder
            .attach_lora(&config.lora, config.training.seed);
        attached.map_err(|error| {
            invalid!("{error} (the head and the embedding are trained only by --full)")
        })?;
    }

    let mut hasher = Sha256::new();
    for values in resolved.checkpoint.samples() {
        hasher.update(bytemuck::cast_slice(&values));
    }
    if options.adapter.is_some() {
        for factor in parameters::values(&model.decoder.clone().train()) {
            hasher.update(bytemuck::cast_slice(&Host::take(factor)));
        }
    }
    let stretched = matches!(options.rope, RopeOverride { scaling: Some(kind), .. } if kind != ScalingKind::None);
    let reach = resolved.config.reach();
    let usual = if stretched || options.rope.max_length.is_some() {
        reach
    } else {
        reach.min(SEQ_LEN)
    };
    Ok(Started {
        model,
        seq_len: config.training.seq_len.unwrap_or(usual).max(2),
        weights: format!("{:x}", hasher.finalize())[..16].to_owned(),
    })
}
