//! A model's sizes and settings, without loading its weights.

use std::fmt;

use serde::Serialize;

use crate::error::{Result, size};
use crate::formats::gguf;
use crate::ops::Processor;
use crate::pretrained::{LoadOptions, Resolved};
use crate::quant::FloatType;
use crate::rope::{RopeScaling, SelfExtend};
use crate::text::Tokenizer;
use crate::watcher::Watcher;

/// A model's sizes and settings. Memory is for Flex and ndarray; other backends take 4 bytes a
/// parameter.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The hub name, or the folder.
    pub model: String,
    /// Where its files are.
    pub folder: String,
    /// The commit, for a model from the hub.
    pub revision: Option<String>,
    /// The family.
    pub model_type: String,
    /// The number of parameters, without the adapter's.
    pub parameters: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The size of the residual stream.
    pub width: usize,
    /// The inner size of the feed-forward network.
    pub feed_forward_width: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads. GQA has fewer of them than query heads.
    pub key_heads: usize,
    /// The size of a head.
    pub head_dim: usize,
    /// The number of token ids.
    pub vocab_size: usize,
    /// Whether the head is the embedding.
    pub tied: bool,
    /// The sliding window, if any layer has one.
    pub window: Option<usize>,
    /// The size of a head in the layers with a window, where it differs.
    pub window_head_dim: Option<usize>,
    /// How many of the last layers reuse the keys and values of earlier ones, if any do.
    pub kv_shared_layers: Option<usize>,
    /// The longest sequence that the settings are meant for.
    pub max_length: usize,
    /// The base of RoPE.
    pub rope_base: f64,
    /// The scaling of RoPE.
    pub rope_scaling: RopeScaling,
    /// The remapping of far positions, if it is on.
    pub self_extend: Option<SelfExtend>,
    /// How many elements of a head are rotated.
    pub rotary_dim: usize,
    /// The layers, counted from 0, that this base and scaling apply to, and that a
    /// `RopeOverride` changes.
    pub rope_layers: Vec<usize>,
    /// The base that the layers with a window keep, where they have their own.
    pub window_rope_base: Option<f64>,
    #[serde(skip)]
    rope_layers_note: Option<String>,
    /// Whether the model has a chat template.
    pub chat_template: bool,
    /// The adapter's rank, if there is one.
    pub lora_rank: Option<usize>,
    /// The type of the weights in the file, or f32 where they are quantized.
    pub stored_dtype: FloatType,
    /// The quantized types in a GGUF file, such as `Q4_K`.
    pub stored_blocks: Vec<String>,
    /// The weights in memory, in the type asked for.
    pub weight_bytes: u64,
    /// What each token of context adds to the KV cache.
    pub cache_bytes_per_token: u64,
    /// The layers, counted from 0, that have a convolution or a gated delta net in place of attention.
    pub recurrent_layers: Vec<usize>,
    /// The state of those layers for one sequence, whatever its length. An engine also keeps up to four
    /// snapshots of it.
    pub state_bytes: u64,
    /// Weights, gradients and AdamW's state for full training, before activations.
    pub full_training_bytes: u64,
}

impl LoadOptions {
    /// Describes what [`Pretrained::load`](crate::Pretrained::load) would load.
    pub fn inspect(&self, watcher: &dyn Watcher) -> Result<Summary> {
        let resolved = self.resolve(watcher)?;
        let compute = self
            .compute_for(&resolved, Processor::CpuKernels)
            .used_by_kernels();
        let cache_dtype = self.cache_dtype_for(&resolved, Processor::CpuKernels);
        let Resolved {
            checkpoint,
            adapter,
            config,
            weight_type,
            ..
        } = resolved;
        let tokenizer = Tokenizer::of(&checkpoint.files)
            .and_then(|own| match &adapter {
                Some(adapter) => own.for_adapter(&adapter.files),
                None => Ok(own),
            })
            .inspect_err(|error| watcher.advise(&error.diagnostic()));
        let attention = &config.attention;
        let rope = config.attention.rope_config();
        let stored_dtype = checkpoint.float_type();
        let formats = checkpoint.quantized_formats().into_iter();
        let stored_blocks = formats
            .map(|format| gguf::identify(format).1.to_owned())
            .collect();
        let weight_bytes = config.frozen_bytes(weight_type, &|spec| checkpoint.format(spec));
        Ok(Summary {
            model_type: checkpoint.file.model_type().to_owned(),
            folder: checkpoint.files.folder().display().to_string(),
            model: checkpoint.base.name,
            revision: checkpoint.base.revision,
            parameters: config.parameters(),
            layers: config.layers,
            width: attention.width,
            feed_forward_width: config.feed_forward_width,
            heads: attention.heads,
            key_heads: attention.key_head_count(),
            head_dim: attention.head_size(),
            vocab_size: config.vocab_size,
            tied: config.tied,
            window: attention.window,
            window_head_dim: config.window_head_dim,
            kv_shared_layers: config.kv_shared_layers.filter(|&count| count > 0),
            max_length: config.max_length,
            rope_base: rope.base,
            rotary_dim: rope.rotary_size(),
            rope_scaling: rope.scaling,
            self_extend: config.attention.self_extend,
            rope_layers: config.rope_layers(),
            window_rope_base: config.window_rope_base,
            rope_layers_note: config.rope_layers_note(),
            chat_template: self.chat_template.is_some()
                || tokenizer.is_ok_and(|found| found.template().is_some()),
            lora_rank: adapter.map(|adapter| adapter.peft.lora.rank),
            stored_dtype,
            stored_blocks,
            weight_bytes,
            cache_bytes_per_token: config.cache_bytes_per_token(cache_dtype, compute.kernel_dtype())
                as u64,
            recurrent_layers: config.recurrent_layers.clone().unwrap_or_default(),
            state_bytes: config.state_bytes() as u64,
            full_training_bytes: 16 * config.parameters() as u64,
        })
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut line = |label: &str, text: String| writeln!(f, "{label:<12}{text}");
        let optional = |value: Option<usize>, label: &str| {
            value.map_or(String::new(), |value| format!(", {label} {value}"))
        };
        let (model, family) = (&self.model, &self.model_type);
        let lora = optional(self.lora_rank, "LoRA of rank");
        line("model", format!("{model} ({family}){lora}"))?;

        let mut stored = self.stored_blocks.join(", ");
        if stored.is_empty() {
            stored = self.stored_dtype.to_string();
        }
        let count = self.parameters;
        line("parameters", format!("{count}, stored as {stored}"))?;
        let (layers, width, inner) = (self.layers, self.width, self.feed_forward_width);
        let blocks = format!("{layers} of width {width}, feed-forward {inner}");
        line("blocks", blocks)?;
        let (heads, kv_heads, head_dim) = (self.heads, self.key_heads, self.head_dim);
        let gqa = if kv_heads < heads { " (GQA)" } else { "" };
        let window = optional(self.window, "window");
        let inside = optional(self.window_head_dim, "where heads have");
        let sharing = optional(self.kv_shared_layers, "layers with shared KV:");
        let attention = format!(
            "{heads} heads of {head_dim}, {kv_heads} KV heads{gqa}{window}{inside}{sharing}"
        );
        line("attention", attention)?;
        if let count @ 1.. = self.recurrent_layers.len() {
            let state = size(self.state_bytes);
            line(
                "recurrent",
                format!("{count} blocks in place of attention, with {state} of state"),
            )?;
        }
        let head = if self.tied { "tied" } else { "untied" };
        line("vocabulary", format!("{}, {head} head", self.vocab_size))?;
        line("length", format!("{} tokens", self.max_length))?;

        let (base, scaling, rotated) = (self.rope_base, &self.rope_scaling, self.rotary_dim);
        let mut rope = format!("base {base}, scaling {scaling}");
        if !matches!(scaling, RopeScaling::Proportional { .. }) {
            rope += &format!(", {rotated} of {head_dim} rotated");
        }
        line("RoPE", rope)?;
        let rule = self.self_extend.map(|rule| rule.describe());
        for note in rule.into_iter().chain(self.rope_layers_note.clone()) {
            line("", note)?;
        }
        let has = if self.chat_template { "has a" } else { "no" };
        line("chat", format!("{has} template"))?;

        let weights = size(self.weight_bytes);
        let cache = size(1000 * self.cache_bytes_per_token);
        let memory = format!("weights {weights}; KV cache {cache} per 1,000 tokens");
        line("memory", memory)?;
        let full = size(self.full_training_bytes);
        let training = format!("{full} for full fine-tuning, before activations");
        line("training", training)
    }
}
