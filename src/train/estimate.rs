//! The memory and disk that a run will need.

use std::path::Path;

use burn::tensor::Device;

use super::parameters::Layout;
use super::ranks::Ranks;
use super::settings::Training;
use super::setup::Setup;
use super::source::{RunData, Sampling};
use crate::data::Corpus;
use crate::device::{free_memory, gpu_count, is_gpu, processes_on_gpu, scratch_limit};
use crate::error::{Diagnostic, Error, Result, Setting, diagnostic, size};
use crate::model::{CacheSize, Decoder, DecoderConfig};
use crate::nn::{BlockConfig, RecurrentMixerConfig};
use crate::ops::{BLOCK_LEN, Compute, Weight, has_kernels};
use crate::quant::WeightType;

/// The program, the tokenizer and the kernels' scratch memory.
const OVERHEAD: f64 = 100e6;
/// What another backend's own libraries add.
const BACKEND_OVERHEAD: f64 = 100e6;

/// The sizes that decide a run's memory and disk.
#[derive(Clone)]
pub(super) struct Workload {
    config: DecoderConfig,
    pub(super) trainable: usize,
    frozen_bytes: usize,
    token_bytes: usize,
    kernels: bool,
    can_quantize: bool,
    in_16_bits: bool,
    in_int8: bool,
    has_dropout: bool,
    /// The values of one block of logits or scores.
    scratch: f64,
    batch_size: usize,
    /// The items of a step, over all ranks and on this one.
    items_per_step: usize,
    own_items: usize,
    seq: usize,
    longest_record: usize,
    recompute: bool,
    /// With the longest prompt's tokens, where answers are sampled.
    sampling: Option<(Sampling, usize)>,
    cache_size: CacheSize,
    /// A teacher, or the frozen copy of a model that is trained whole.
    other_model_bytes: usize,
    has_teacher: bool,
}

impl Workload {
    pub(super) fn new(setup: &Setup, model: &Decoder, data: &RunData) -> Self {
        let (settings, ranks) = (setup.settings, setup.ranks.size());
        let lora = model.lora_config();
        let is_copied = lora.is_none()
            && data.sampling.is_some()
            && settings.beta.is_some_and(|beta| beta > 0.0);
        let other_model = setup.teacher.as_ref().or(is_copied.then_some(model));
        let longest_records = data.corpora.iter().map(Corpus::longest_record);
        Self {
            config: model.config().clone(),
            trainable: Layout::of(model).len(),
            frozen_bytes: lora.map_or(0, |_| model.bytes_in_training()),
            token_bytes: data.corpora.iter().map(Corpus::bytes).sum(),
            kernels: has_kernels(&model.device()),
            can_quantize: Weight::check_type(WeightType::Q8, &model.device()).is_ok(),
            in_16_bits: model.computes_in_16_bits(),
            in_int8: model.compute() == Compute::Int8,
            has_dropout: lora.is_some_and(|lora| lora.dropout > 0.0),
            scratch: scratch_limit(&model.device()) as f64,
            batch_size: settings.batch_size,
            items_per_step: settings.items_per_step(),
            own_items: settings.items_per_step().div_ceil(ranks),
            seq: if data.sampling.is_some() {
                data.seq_len
            } else {
                data.most_inputs()
            },
            longest_record: longest_records.max().unwrap_or(0),
            recompute: settings.recompute,
            sampling: data.sampling.map(|sampling| (sampling, data.most_inputs())),
            cache_size: model.cache_size(),
            other_model_bytes: other_model.map_or(0, Decoder::bytes_in_training),
            has_teacher: setup.teacher.is_some(),
        }
    }

    /// The tokens of one pass, and the bytes of the KV caches in sampling. The update keeps about as many
    /// keys and values, since each answer gets a copy of its prompt's.
    fn largest_batch(&self) -> (usize, u64) {
        let items = self.batch_size.min(self.own_items);
        let Some((
            Sampling {
                samples,
                max_tokens,
            },
            prompt,
        )) = self.sampling
        else {
            return (items * self.seq, 0);
        };
        let group = prompt + samples * max_tokens;
        let caches = (items * samples) as u64 * self.cache_size.bytes(prompt + max_tokens);
        (group.max(self.seq.min(items * group)), caches)
    }

    pub(super) fn memory(&self) -> u64 {
        let config = &self.config;
        let attention = &self.config.attention;
        let [layers, width, vocab] =
            [config.layers, attention.width, config.vocab_size].map(|n| n as f64);
        let (tokens, cache_bytes) = self.largest_batch();
        let tokens = tokens as f64;
        let each = (0..config.layers).map(|index| self.kept_by(&config.block(index)));
        let largest = each.clone().fold(0.0, f64::max);
        // The per-layer embeddings, as they are looked up, projected, normed and split.
        let layer_embeddings = 4.0 * layers * config.layer_embedding_size.unwrap_or(0) as f64;
        let blocks = if self.recompute {
            layer_embeddings + layers * width + 2.5 * largest
        } else {
            layer_embeddings + each.sum::<f64>() + largest
        };
        // A chunk of logits and its gradient, and as much for a teacher. Other backends also convert the head, and may hold
        // four blocks of scores.
        let chunks = if self.has_teacher { 4.0 } else { 2.0 };
        let mut head = chunks * self.scratch.min(tokens * vocab);
        if !self.kernels {
            let scores = (attention.heads * self.seq.min(BLOCK_LEN)) as f64 * tokens;
            head += vocab * width + 4.0 * self.scratch.min(scores);
        }
        // Weights, two moments and the gradient, and a second gradient while the first is being
        // added to.
        let copies =
            if (self.own_items > self.batch_size || self.sampling.is_some()) && !self.recompute {
                5.0
            } else {
                4.0
            };
        // The backward pass keeps the trained weights as the matmuls took them.
        let copies = if self.in_16_bits && !self.kernels {
            copies + 0.5
        } else {
            copies
        };
        let backend = if self.kernels { 0.0 } else { BACKEND_OVERHEAD };
        (OVERHEAD
            + backend
            + (self.frozen_bytes + self.other_model_bytes) as f64
            + cache_bytes as f64
            + 4.0 * (copies * self.trainable as f64 + tokens * blocks + head)) as u64
    }

    /// The values that a block keeps per token for its backward pass.
    fn kept_by(&self, block: &BlockConfig) -> f64 {
        let attention = &block.attention;
        let (width, inner) = (attention.width as f64, block.feed_forward_width as f64);
        // A third of what the mixer keeps in f32.
        let mixer = match &block.recurrent_mixer {
            Some(RecurrentMixerConfig::ShortConv(own)) => 3 * own.width,
            Some(RecurrentMixerConfig::GatedDeltaNet(own)) => {
                (2 * own.heads().qkv_width() + 4 * own.heads().value_width()) / 3
            }
            None => attention.query_outputs() + attention.key_head_count() * attention.head_size(),
        } as f64;
        let mut kept = 4.0 * width + 3.0 * mixer + 3.0 * inner;
        if self.in_16_bits {
            // The norms' inputs and the queries stay in f32.
            kept = (kept + 2.0 * width + mixer) / 2.0;
        }
        if block.recurrent_mixer.is_none() {
            kept += self.kept_by_self_extend();
        }
        if let Some(size) = block.layer_embedding_size {
            kept += 3.0 * (width + size as f64);
        }
        if self.in_int8 {
            // The projections' inputs are kept in int8 for LoRA, and otherwise in f32.
            let is_quantized = self.frozen_bytes > 0 && !self.has_dropout;
            let now = if is_quantized { 0.25 } else { 1.0 };
            let counted = if self.in_16_bits { 0.5 } else { 1.0 };
            kept += (now - counted) * (3.0 * width + inner);
        }
        if self.has_dropout && !self.kernels {
            // Each projection's mask, and its input after that.
            kept += 2.0 * (6.0 * width + inner);
        }
        kept
    }

    /// The further values that a block keeps per token: the results of attention's three parts, two
    /// more forms of the queries, and the keys once for each `G`.
    fn kept_by_self_extend(&self) -> f64 {
        let attention = &self.config.attention;
        let Some(rule) = attention.self_extend else {
            return 0.0;
        };
        let groups = [rule.trained_length, self.seq.saturating_sub(1)].map(|at| rule.group(at));
        let [Some(first), Some(last)] = groups else {
            return 0.0;
        };
        let heads = 5 * attention.heads + (last - first + 1) * attention.key_head_count();
        (heads * attention.head_size()) as f64
    }

    /// The bytes of one saved state.
    pub(super) fn state_bytes(&self) -> u64 {
        12 * self.trainable as u64
    }

    /// The last two states, the best, one being written, the result and the tokens.
    pub(super) fn disk(&self) -> u64 {
        4 * self.state_bytes() + (4 * self.trainable + self.token_bytes) as u64
    }

    /// A warning if the folder's disk may fill up.
    pub(super) fn disk_warning(&self, folder: &Path) -> Option<String> {
        let free = fs4::available_space(folder)
            .ok()
            .filter(|&free| free < self.disk())?;
        Some(format!(
            "the run may need {} of disk, but {} is free in {}",
            size(self.disk()),
            size(free),
            folder.display()
        ))
    }
}

/// The memory that a run may use, measured before it takes any. The ranks on one machine share
/// it, or those on one GPU. Some GPUs do not tell theirs.
pub(super) struct MemoryBudget(Option<u64>);

impl MemoryBudget {
    pub(super) fn of(settings: &Training, device: &Device, ranks: &Ranks) -> Self {
        let mut sharing = ranks.local_size();
        if sharing > 1 && is_gpu(device) {
            sharing = processes_on_gpu(ranks.local_rank(), sharing, gpu_count(device));
        }
        let share = || Some(free_memory(device)? / sharing as u64);
        Self(settings.max_memory.or_else(share))
    }

    fn refuse(needed: u64, budget: u64, way_out: Diagnostic) -> Error {
        Error::Device(diagnostic!(
            "this run needs about {} of memory, but has {}; {}"; size(needed), size(budget), way_out
        ))
    }

    /// Refuses before the weights are allocated, if they and their optimizer state cannot fit.
    pub(super) fn check_full_training(
        &self,
        config: &DecoderConfig,
        way_out: Diagnostic,
    ) -> Result<()> {
        let needed = (config.parameters() as u64).saturating_mul(16);
        match self.0 {
            Some(budget) if needed > budget => Err(Self::refuse(needed, budget, way_out)),
            _ => Ok(()),
        }
    }

    /// Refuses a run that does not fit, with the mildest settings under which it would.
    pub(super) fn check(&self, workload: &Workload) -> Result<()> {
        let Some(budget) = self.0.filter(|&budget| workload.memory() > budget) else {
            return Ok(());
        };
        let items = workload.items_per_step;
        let seq = workload.seq;
        let sizes = || {
            (1..=workload.batch_size)
                .rev()
                .filter(|size| items.is_multiple_of(*size))
        };
        let same_length = [workload.recompute, true]
            .into_iter()
            .flat_map(|again| sizes().map(move |size| (size, again, seq)));
        let shorter = (4..usize::BITS)
            .rev()
            .map(|bits| 1 << bits)
            .filter(|&length| length < seq && workload.sampling.is_none())
            .map(|length| (1, true, length));
        let mut options = same_length
            .chain(shorter)
            .map(|(batch_size, recompute, seq)| Workload {
                batch_size,
                recompute,
                seq,
                ..workload.clone()
            });
        let way_out = match options.find(|option| option.memory() <= budget) {
            Some(fit) => {
                let (size, passes, length) = (fit.batch_size, items / fit.batch_size, fit.seq);
                let mut settings =
                    diagnostic!("{} {size} {} {passes}"; Setting::BatchSize, Setting::GradAccum);
                if fit.recompute {
                    settings = settings.and(" ").and(Setting::Recompute);
                }
                if length < seq {
                    settings = diagnostic!("{} {} {length}"; settings, Setting::SeqLen);
                    if length < workload.longest_record {
                        settings = settings.and(" ").and(Setting::SkipLong);
                    }
                }
                diagnostic!("it would fit with {}"; settings)
            }
            None if workload.sampling.is_some() => {
                diagnostic!("lower {} or {}, or use a smaller model"; Setting::MaxTokens, Setting::GroupSize)
            }
            None if workload.frozen_bytes == 0 => {
                "train a LoRA adapter, or use a smaller model".into()
            }
            None if workload.can_quantize => {
                diagnostic!("hold the base with {} q8 or q4, or use a smaller model"; Setting::WeightType)
            }
            None => "use a smaller model".into(),
        };
        Err(Self::refuse(workload.memory(), budget, way_out))
    }
}
