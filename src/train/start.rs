//! The model that a run starts from.

use std::time::{Duration, Instant};

use burn::module::Module;
use itertools::Itertools;
use sha2::{Digest, Sha256};

use super::estimate::MemoryBudget;
use super::job::Start;
use super::parameters::{self, Layout};
use super::setup::Setup;
use crate::data::{self, Dataset, MAX_SEQ_LEN};
use crate::error::{Result, Setting, diagnostic, ensure, invalid};
use crate::formats::{AdapterFolder, Source};
use crate::model::{Decoder, DecoderConfig, RopeOverride, ScalingKind};
use crate::nn::{LoraConfig, Mode};
use crate::ops::{CacheDtype, Compute, Host, Processor};
use crate::pretrained::{LoadOptions, Pretrained};
use crate::quant::{FloatType, WeightType};
use crate::text::{ChatTemplate, RecordFormat, Tokenizer};
use crate::watcher::{Task, Watcher};

/// The default length of a packed sequence.
const SEQ_LEN: usize = 512;
/// The narrowest model whose loss has been measured in int8.
const LEAST_WIDTH_FOR_INT8: usize = 128;
/// How many bytes of the data a new tokenizer learns from.
const BPE_SAMPLE: usize = 32 << 20;

pub(super) struct Started {
    pub(super) model: Pretrained,
    /// The tokens that a packed sequence is filled to.
    pub(super) seq_len: usize,
    /// A fingerprint of the starting weights.
    pub(super) weights: String,
    pub(super) compute: Compute,
}

pub(super) fn starting_model(
    setup: &Setup,
    dataset: Dataset,
    memory: &MemoryBudget,
) -> Result<Started> {
    let config = &setup.job.config;
    let for_new_model = config.model.is_some() || config.tokenizer != Default::default();
    ensure!(
        !for_new_model || matches!(setup.job.start, Start::Scratch),
        "the config's [model] and [tokenizer] describe a new model; use it with `train`, or remove them"
    );
    let mut started = match &setup.job.start {
        Start::Scratch => new_model(setup, dataset, memory),
        Start::Lora(options) | Start::Full(options) => loaded_model(setup, options, memory),
        Start::Model(model) => given_model(setup, model),
    }?;
    if !setup.format.saturates_far_keys
        && let Some(rule) = started.model.decoder.config().attention.self_extend
    {
        let as_it_began = Some(rule.with_saturation_group(None));
        started.model.decoder = started.model.decoder.with_self_extend(as_it_began)?;
    }
    Ok(started)
}

fn new_model(setup: &Setup, dataset: Dataset, memory: &MemoryBudget) -> Result<Started> {
    let Setup { job, watcher, .. } = *setup;
    let config = &job.config;
    let choice = &job.config.tokenizer;
    let shape = config
        .model
        .as_ref()
        .ok_or_else(|| invalid!("training from scratch needs a [model] section in the config"))?;
    let mut tokenizer = match (&choice.from, choice.bpe) {
        (Some(_), Some(_)) => return Err(invalid!("[tokenizer] takes `from` or `bpe`, not both")),
        (Some(name), None) => {
            let mut source = Source::new(name);
            source.offline = setup.offline;
            Tokenizer::open(&source, watcher)?
        }
        (None, Some(size)) => {
            let texts = data::sample_texts(dataset, BPE_SAMPLE)?;
            let learn = |watcher: &dyn Watcher| learn_bpe(texts, size, watcher);
            setup
                .deadline
                .bound("learning the tokenizer", watcher, learn)?
        }
        (None, None) => Tokenizer::bytes()?,
    };
    if !setup.format.adjusts_tokenizer {
        tokenizer = tokenizer.unadjusted()?;
    }
    let seq_len = setup.seq_len().or(shape.length).unwrap_or(SEQ_LEN);
    ensure!(
        (2..=MAX_SEQ_LEN).contains(&seq_len),
        "the [model]'s length must be from 2 to {MAX_SEQ_LEN}, not {seq_len}"
    );
    let decoder = shape.decoder(tokenizer.vocab_size(), seq_len);
    decoder.check()?;
    memory.check_full_training(&decoder, "make the [model] smaller".into())?;
    let mut decoder = config
        .rope
        .apply(&decoder)?
        .init(config.training.seed, &setup.device)?;
    let default = default_compute(setup, decoder.config(), None);
    let compute = set_compute(setup, &mut decoder, default);
    let mut model = Pretrained::new(decoder, tokenizer)?;
    let template = choice
        .chat_template
        .as_deref()
        .map(ChatTemplate::named)
        .transpose()?;
    model.set_template(template, &choice.template_variables)?;
    Ok(Started {
        model,
        seq_len,
        weights: "random".into(),
        compute,
    })
}

/// The library's BPE trainer can be neither watched nor stopped. So it gets a thread, which an
/// interrupt leaves to finish alone.
fn learn_bpe(texts: Vec<String>, size: usize, watcher: &dyn Watcher) -> Result<Tokenizer> {
    watcher.note(&format!("learning a tokenizer of {size} tokens"));
    let began = Instant::now();
    let learner = std::thread::spawn(move || Tokenizer::train_bpe(&texts, size));
    while !learner.is_finished() {
        watcher.check()?;
        let detail = format!("{} s so far", began.elapsed().as_secs());
        watcher.advance(Task::LearnTokenizer, 0, 1, &detail);
        std::thread::sleep(Duration::from_millis(20));
    }
    watcher.advance(Task::LearnTokenizer, 1, 1, "");
    learner
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn loaded_model(setup: &Setup, options: &LoadOptions, memory: &MemoryBudget) -> Result<Started> {
    let Setup { job, watcher, .. } = *setup;
    let config = &job.config;
    let full = matches!(job.start, Start::Full(_));
    let mut options = options.clone();
    options.rope = options.rope.or(config.rope);
    for source in options.model.iter_mut().chain(&mut options.adapter) {
        source.offline |= setup.offline;
    }
    ensure!(
        options.cache_dtype == CacheDtype::Auto,
        "training keeps no KV cache; remove {}"; Setting::CacheDtype
    );
    let mut resolved = options.resolve(watcher)?;
    let new_lora = config.lora != LoraConfig::default();
    let reshapes_lora = config.lora.clone().with_dropout(0.0) != LoraConfig::default();
    config.lora.check()?;
    if full {
        ensure!(
            options.adapter.is_none(),
            "{} cannot start from an adapter; merge it first with {}"; Setting::Full, Setting::MergeLora
        );
        ensure!(
            !new_lora,
            "{} trains every weight, so the LoRA settings do not apply; remove them"; Setting::Full
        );
        let as_f32 = matches!(
            options.weight_type,
            WeightType::Auto | WeightType::Float(FloatType::F32)
        );
        ensure!(
            as_f32,
            "{} trains in f32; {} {} is for a frozen LoRA base";
            Setting::Full, Setting::WeightType, options.weight_type.to_string()
        );
        let way_out = diagnostic!("leave out {} to train a LoRA adapter"; Setting::Full);
        memory.check_full_training(&resolved.config, way_out)?;
    }
    ensure!(
        !reshapes_lora || options.adapter.is_none(),
        "an adapter keeps its own rank and targets; remove the LoRA settings"
    );
    ensure!(
        !resolved
            .adapter
            .as_ref()
            .is_some_and(AdapterFolder::has_modules),
        "this adapter replaces whole modules of its base, which a new one would lose; merge it with {}, and train \
         the result"; Setting::MergeLora
    );
    let mut hasher = Sha256::new();
    if setup.format.hashes_all_weights {
        hasher.update(bytemuck::cast_slice(&resolved.checkpoint.read_checksums()));
    } else {
        for values in resolved.checkpoint.samples() {
            hasher.update(bytemuck::cast_slice(&values));
        }
    }
    let mode = if full {
        Mode::Trainable
    } else {
        Mode::Frozen(resolved.weight_type)
    };
    let device = &setup.device;
    let default = default_compute(setup, &resolved.config, Some(resolved.held_as()));
    options.compute = setup.compute(default);
    options.for_generation = false;
    let mut model =
        Pretrained::assemble(&resolved, &options, mode, Mode::Trainable, device, watcher)?;
    if !setup.format.adjusts_tokenizer {
        model.tokenizer = model.tokenizer.unadjusted()?;
    }
    if !setup.format.has_current_template
        && let Some(template) = model.tokenizer.template().map(|own| own.as_in_older_runs())
    {
        model.tokenizer = model.tokenizer.with_template(template);
    }
    if !full && model.decoder.lora_config().is_none() {
        attach_lora(setup, &mut model)?;
    }
    if let Some(own) = model.decoder.lora_config()
        && own.dropout != config.lora.dropout
    {
        watcher.note(&format!(
            "the adapter was trained with a dropout of {}, and this run has {}",
            own.dropout, config.lora.dropout
        ));
        model.decoder.set_dropout_rate(config.lora.dropout);
    }
    if *model.record_format() != RecordFormat::default() {
        watcher.note("the formats and the system turn that the model was trained with stay, unless others are given");
    }

    if options.adapter.is_some() {
        for factor in parameters::values(&model.decoder.clone().train()) {
            hasher.update(bytemuck::cast_slice(&Host::take(factor)));
        }
    }
    Ok(Started {
        model,
        seq_len: seq_len(setup, options.rope, &resolved.config),
        weights: format!("{:x}", hasher.finalize())[..16].to_owned(),
        compute: options.compute,
    })
}

fn given_model(setup: &Setup, given: &Pretrained) -> Result<Started> {
    let config = &setup.job.config;
    let mut decoder = given.decoder.valid();
    if decoder.device() != setup.device {
        decoder = decoder.fork(&setup.device);
    }
    decoder.override_rope(&config.rope)?;
    let default = default_compute(setup, decoder.config(), Some(decoder.matrix_type()));
    let compute = set_compute(setup, &mut decoder, default);
    let trainable = Layout::of(&decoder.clone().train()).len();
    let weights = format!(
        "{:08x}, {trainable} trainable",
        parameters::checksum(&decoder)
    );
    let mut model = given.clone().with_decoder(decoder)?;
    if trainable == 0 {
        attach_lora(setup, &mut model)?;
    } else {
        ensure!(
            config.lora == LoraConfig::default(),
            "this model has trainable parameters, so it gets no new adapter; remove the LoRA settings, or freeze it \
             with `no_grad`"
        );
    }
    Ok(Started {
        seq_len: seq_len(setup, config.rope, model.decoder.config()),
        model,
        weights,
        compute,
    })
}

/// `held_as` is the type of the weights that the run is given, if it is given any.
fn default_compute(setup: &Setup, config: &DecoderConfig, held_as: Option<WeightType>) -> Compute {
    // A preference's margin is a small difference of large sums, which rounding would blur.
    let may_round =
        config.attention.width >= LEAST_WIDTH_FOR_INT8 && !setup.objective.takes_preferences();
    Compute::for_training(held_as, Processor::of(&setup.device), may_round)
}

fn set_compute(setup: &Setup, decoder: &mut Decoder, default: Compute) -> Compute {
    let compute = setup.compute(default);
    decoder.set_compute(compute);
    // Passes with and without gradients must agree.
    decoder.set_cache_dtype(CacheDtype::Auto);
    if let Some(note) = compute.replacement_note(&setup.device) {
        setup.watcher.note(&note);
    }
    compute
}

/// A model that is being lengthened trains at its new length by default.
fn seq_len(setup: &Setup, rope: RopeOverride, config: &DecoderConfig) -> usize {
    let is_scaled = rope.scaling.is_some_and(|kind| kind != ScalingKind::None);
    let mut usual = config.usual_length();
    if !is_scaled && rope.max_length.is_none() {
        usual = usual.min(SEQ_LEN);
    }
    setup.seq_len().unwrap_or(usual).max(2)
}

fn attach_lora(setup: &Setup, model: &mut Pretrained) -> Result<()> {
    let config = &setup.job.config;
    let mut lora = config.lora.clone();
    let untrained = model.untrained_tokens();
    if lora.tokens.is_none() && !untrained.is_empty() && setup.format.trains_template_tokens {
        let marker = |&id: &u32| model.tokenizer.marker(id);
        let names = untrained.iter().filter_map(marker).join(" ");
        setup.watcher.note(&format!(
            "the model has not learnt to stop as this template does, so the adapter also trains the tokens {names}"
        ));
        lora.tokens = Some(untrained);
    }
    model.decoder.attach_lora(&lora, config.training.seed)
}
