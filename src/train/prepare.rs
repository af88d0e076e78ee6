//! Everything before the first step: the model, the rows, the plan, and what identifies the run.

use std::path::Path;

use burn::module::Module;
use burn::tensor::Device;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::estimate::{MemoryBudget, Workload};
use super::plan::Plan;
use super::{Ranks, Schedule, Start, TrainJob, parameters};
use crate::data::{self, Batch, Corpus, Cutting, DataFiles, Row, Span};
use crate::error::{Error, Result, ensure, invalid};
use crate::formats::{LoraConfig, Source};
use crate::model::{Holding, RopeOverride, ScalingKind};
use crate::ops::Host;
use crate::pretrained::{LoadOptions, Pretrained};
use crate::quant::WeightType;
use crate::text::{ChatTemplate, Tokenizer};
use crate::watcher::Watcher;

const SEQ_LEN: usize = 512;
const BPE_SAMPLE: usize = 32 << 20;
const VALID_TOKENS: f64 = 250_000.0;

/// Whatever decides a run's result, by a name that a user would know. Ranks must agree on it, and so must a resume.
pub(super) type Identity = Map<String, Value>;

/// A line for each thing that `other` has differently.
pub(super) fn differences(ours: &Identity, other: &Identity, [here, there]: [&str; 2]) -> String {
    let line = |(name, value): (&String, &Value)| {
        let ours = ours.get(name).unwrap_or(&Value::Null);
        (ours != value).then(|| format!("\n  {name}: {value} {there}, {ours} {here}"))
    };
    other.iter().filter_map(line).collect()
}

pub(super) struct Data {
    /// The training files' tokens, then the validation files' if there are any.
    corpora: Vec<Corpus>,
    pub(super) train: Vec<Row>,
    pub(super) valid: Vec<Row>,
    pub(super) seq_len: usize,
}

/// The inputs in a row.
pub(super) fn inputs(row: &Row) -> usize {
    row.iter().map(|span| span.len as usize - 1).sum()
}

impl Data {
    pub(super) fn training_batch<'a>(&self, rows: impl Iterator<Item = &'a Row>) -> Batch {
        self.batch(&self.corpora[0], rows)
    }

    pub(super) fn validation_batch<'a>(&self, rows: impl Iterator<Item = &'a Row>) -> Batch {
        self.batch(&self.corpora[self.corpora.len() - 1], rows)
    }

    fn batch<'a>(&self, corpus: &Corpus, rows: impl Iterator<Item = &'a Row>) -> Batch {
        Batch::new(
            &Vec::from_iter(rows.map(|row| row.iter().map(|&span| corpus.tokens(span)).collect())),
            self.seq_len,
        )
    }

    /// The marked tokens of the data's first example.
    pub(super) fn example(&self) -> &[u32] {
        self.corpora[0].tokens(self.corpora[0].spans[0])
    }

    pub(super) fn bytes(&self) -> usize {
        self.corpora.iter().map(Corpus::bytes).sum()
    }
}

pub(super) struct Prepared {
    /// With autodiff on.
    pub(super) model: Pretrained,
    pub(super) data: Data,
    pub(super) plan: Plan,
    pub(super) identity: Identity,
    pub(super) workload: Workload,
}

/// Tokens go into a nameless file in `scratch`.
pub(super) fn prepare(
    job: &TrainJob,
    ranks: &Ranks,
    scratch: &Path,
    device: &Device,
    watcher: &dyn Watcher,
) -> Result<Prepared> {
    let settings = &job.config.training;
    let files = DataFiles::find(&job.data, watcher)?;
    if files.train.is_empty() {
        return Err(Error::file(
            &job.data,
            "this folder has validation data but nothing to train on",
        ));
    }
    let memory = MemoryBudget::of(settings, device);
    // Rank 0 downloads, and the others then read the cache.
    let wait = || drop(ranks.broadcast(0, Vec::new()));
    let offline = ranks.rank() > 0;
    offline.then(wait);
    let (mut model, seq_len, weights) = match &job.start {
        Start::Scratch => new_model(job, &files, &memory, offline, device, watcher)?,
        Start::Lora(options) | Start::Full(options) => {
            loaded_model(job, options, &memory, offline, device, watcher)?
        }
    };
    (!offline).then(wait);

    let data = read_data(job, &model, &files, seq_len, scratch, watcher)?;
    let longest = data
        .train
        .iter()
        .flatten()
        .map(|span| seq_len.min(span.len as usize))
        .max()
        .unwrap_or(0);
    model.warn_if_past(longest, watcher);
    let mut config = model.decoder.config().clone();
    config.lengthen(longest);
    model.decoder = model
        .decoder
        .with_rope(config.attention.rope_config(), config.max_length)?
        .train();
    model.check_savable()?;

    let plan = Plan::new(settings, &job.start, data.train.len());
    ensure!(
        settings.export == super::Export::Last || !data.valid.is_empty(),
        "exporting the best state needs validation data"
    );
    let workload = Workload::new(&model, &data, settings, ranks.size());
    memory.check(&workload)?;
    let identity = identity(job, &model, &data, &plan, weights);
    Ok(Prepared {
        model,
        data,
        plan,
        identity,
        workload,
    })
}

/// The model, the tokens per row, and a fingerprint of the starting weights.
type Started = (Pretrained, usize, String);

fn new_model(
    job: &TrainJob,
    files: &DataFiles,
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
        (None, Some(size)) => Tokenizer::train_bpe(&data::sample_texts(files, BPE_SAMPLE)?, size)?,
        (None, None) => Tokenizer::bytes()?,
    };
    let seq_len = config.training.seq_len.unwrap_or(SEQ_LEN);
    let decoder = shape.decoder(tokenizer.vocab_size(), seq_len);
    decoder.check()?;
    memory.check_full_training(&decoder, "make the [model] smaller")?;
    let mut model = Pretrained::random(
        &config.rope.apply(&decoder)?,
        tokenizer,
        config.training.seed,
        device,
    )?;
    if let Some(name) = &choice.chat_template {
        model.set_template(ChatTemplate::named(name)?)?;
    }
    Ok((model, seq_len, "random".into()))
}

fn loaded_model(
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
    options
        .model
        .iter_mut()
        .chain(&mut options.adapter)
        .for_each(|source| source.offline |= offline);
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
    let holding = if full {
        Holding::Trainable
    } else {
        Holding::Frozen(options.weight_type)
    };
    let mut model = Pretrained::assemble(&resolved, &options, holding, true, device, watcher)?;
    if !full && model.lora.is_none() {
        config
            .lora
            .attach_new(&mut model.decoder, config.training.seed)?;
        model.lora = Some(config.lora.clone());
    }

    let mut hasher = Sha256::new();
    resolved
        .checkpoint
        .samples()
        .for_each(|values| hasher.update(bytemuck::cast_slice(&values)));
    if options.adapter.is_some() {
        let factors = parameters::values(&model.decoder.clone().train());
        factors
            .into_iter()
            .for_each(|factor| hasher.update(bytemuck::cast_slice(&Host::take(factor))));
    }
    let stretched = matches!(options.rope, RopeOverride { scaling: Some(kind), .. } if kind != ScalingKind::None);
    let reach = resolved.config.reach();
    let seq_len =
        config
            .training
            .seq_len
            .unwrap_or(if stretched || options.rope.max_length.is_some() {
                reach
            } else {
                reach.min(SEQ_LEN)
            });
    Ok((
        model,
        seq_len.max(2),
        format!("{:x}", hasher.finalize())[..16].to_owned(),
    ))
}

fn read_data(
    job: &TrainJob,
    model: &Pretrained,
    files: &DataFiles,
    seq_len: usize,
    scratch: &Path,
    watcher: &dyn Watcher,
) -> Result<Data> {
    let settings = &job.config.training;
    let read = |files: &[std::path::PathBuf], name: &str| {
        let corpus = Corpus::build(
            model,
            files,
            Cutting {
                seq_len,
                training: true,
                limit: usize::MAX,
            },
            scratch,
            watcher,
        );
        corpus.inspect(|corpus| watcher.note(&format!("{name}: {}", corpus.summary())))
    };
    let mut corpora = vec![read(&files.train, "data")?];
    let (train, valid) = if files.valid.is_empty() || settings.valid_fraction == Some(0.0) {
        let usual = (VALID_TOKENS / (corpora[0].bytes() / 4) as f64).min(0.05);
        data::hold_out(
            &corpora[0].spans,
            settings.valid_fraction.unwrap_or(usual),
            settings.seed,
        )
    } else {
        corpora.push(read(&files.valid, "validation data")?);
        (corpora[0].spans.clone(), corpora[1].spans.clone())
    };
    let examples = train.len();
    let held = valid.len();
    let rows = |spans: Vec<Span>| match settings.pack {
        true => data::pack(spans, seq_len, settings.seed),
        false => spans.into_iter().map(|span| vec![span]).collect(),
    };
    let train = rows(train);
    let valid = rows(valid);
    watcher.note(&format!(
        "training on {examples} examples in {} rows of up to {seq_len} tokens; {held} held out",
        train.len()
    ));
    Ok(Data {
        corpora,
        train,
        valid,
        seq_len,
    })
}

fn identity(
    job: &TrainJob,
    model: &Pretrained,
    data: &Data,
    plan: &Plan,
    weights: String,
) -> Identity {
    let settings = &job.config.training;
    let config = model.decoder.config();
    let attention = &config.attention;
    let rope = config.attention.rope_config();
    let held_as = if let Start::Lora(options) = &job.start {
        options.weight_type
    } else {
        WeightType::Auto
    };
    // At a constant rate, the steps so far do not depend on how many follow, so a run can be made longer.
    let open_ended = settings.schedule == Schedule::Constant && plan.epochs.is_none();
    let entries = [
        ("model weights", json!(weights)),
        (
            "model shape",
            json!([
                config.layers,
                attention.width,
                attention.heads,
                config.parameters()
            ]),
        ),
        ("initial deviation", json!(config.init_std)),
        ("dtype", json!(held_as.to_string())),
        ("rope base", json!(rope.base)),
        ("rope scaling", json!(rope.scaling.to_string())),
        (
            "lora",
            json!(model.lora.as_ref().map(LoraConfig::to_string)),
        ),
        (
            "data (tokens)",
            data.corpora
                .iter()
                .map(|corpus| corpus.fingerprint.clone())
                .collect(),
        ),
        (
            "validation examples",
            json!(data.valid.iter().map(Vec::len).sum::<usize>()),
        ),
        ("seq_len", json!(data.seq_len)),
        ("pack", json!(settings.pack)),
        (
            "steps",
            if open_ended {
                json!("any")
            } else {
                json!(plan.steps)
            },
        ),
        ("epochs", json!(plan.epochs)),
        ("batch_size x grad_accum", json!(plan.rows_per_step)),
        ("lr", json!(plan.lr)),
        ("schedule", json!(settings.schedule)),
        ("warmup_steps", json!(plan.warmup)),
        ("weight_decay", json!(settings.weight_decay)),
        ("betas", json!([settings.beta1, settings.beta2])),
        ("clip_norm", json!(settings.clip_norm)),
        ("seed", json!(settings.seed)),
    ];
    entries
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value))
        .collect()
}
