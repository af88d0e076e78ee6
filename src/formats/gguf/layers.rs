//! The keys and tensors of the architectures whose blocks are not all alike, and Ministral 3's scaling
//! of queries.

use serde_json::{Value, json};

use super::architecture::Architecture;
use super::config::{FEED_FORWARD, KEY_HEADS, WINDOW, WINDOW_BASE, WINDOW_PATTERN};
use super::rope::ORIGINAL;
#[cfg(feature = "text")]
use super::write::Metadata;
use crate::error::{Result, ensure};
use crate::formats::config::OTHER_MATHS;
#[cfg(feature = "text")]
use crate::formats::config::every;
use crate::formats::layers::{CONV, CONV_SIZE, FULL, LINEAR, TYPES};
use crate::formats::tensors::TensorFiles;
use crate::json::{Fields, required};
use crate::model::DecoderConfig;
#[cfg(feature = "text")]
use crate::nn::RecurrentMixerConfig;

const QUERY_BETA: &str = "attention.temperature_scale";
const SHORT_CONV_SIZE: &str = "shortconv.l_cache";
const INTERVAL: &str = "full_attention_interval";
const DELTA_CONV_SIZE: &str = "ssm.conv_kernel";
const DELTA_HEAD_DIM: &str = "ssm.state_size";
const DELTA_KEY_HEADS: &str = "ssm.group_count";
const DELTA_VALUE_HEADS: &str = "ssm.time_step_rank";
const WINDOW_HEAD_DIM: &str = "attention.key_length_swa";
const SHARED_LAYERS: &str = "attention.shared_kv_layers";
const LAYER_EMBEDDING: &str = "embedding_length_per_layer_input";
pub(super) const LOGIT_CAP: &str = "final_logit_softcapping";

/// The settings of one file.
pub(super) struct Settings<'a> {
    pub(super) architecture: &'a Architecture,
    pub(super) metadata: &'a Fields,
}

impl Settings<'_> {
    /// The keys of transformers' config that only this architecture has, or that it reads in a way of
    /// its own.
    pub(super) fn own_keys(&self, head_dim: usize) -> Result<Fields> {
        Fields::from_json(match self.architecture.name {
            "mistral3" => self.mistral3()?,
            "lfm2" => self.lfm2()?,
            "qwen35" => self.qwen35()?,
            "gemma4" => self.gemma4(head_dim)?,
            _ => json!({}),
        })
    }

    fn count(&self, setting: &str) -> Result<usize> {
        required(&self.architecture.key(setting), |key| {
            self.metadata.count(key)
        })
    }

    fn optional(&self, setting: &str) -> Result<Option<usize>> {
        self.metadata.count(&self.architecture.key(setting))
    }

    fn number(&self, setting: &str) -> Result<Option<f64>> {
        self.metadata.number(&self.architecture.key(setting))
    }

    /// A number or a flag for each layer, if the file lists them. A single number counts for all.
    fn by_layer(&self, setting: &str) -> Result<Option<Vec<usize>>> {
        let key = self.architecture.key(setting);
        let layers = self.count("block_count")?.min(1 << 16);
        let Some(Value::Array(list)) = self.metadata.get(&key) else {
            return Ok(self.metadata.count(&key)?.map(|all| vec![all; layers]));
        };
        let entry = |own: &Value| Some(own.as_u64().or(own.as_bool().map(u64::from))? as usize);
        let entries = list.iter().map(entry).collect::<Option<Vec<_>>>();
        let entries = entries.filter(|own| own.len() == layers && layers > 0);
        let reason = "expected an entry for each layer";
        entries
            .map(Some)
            .ok_or_else(|| self.metadata.refuse(&key, reason))
    }

    fn required_by_layer(&self, setting: &str) -> Result<Vec<usize>> {
        required(&self.architecture.key(setting), |_| self.by_layer(setting))
    }

    fn mistral3(&self) -> Result<Value> {
        let length = self
            .optional(ORIGINAL)?
            .or(self.optional("context_length")?);
        Ok(json!({
            "rope_parameters": {},
            "llama_4_scaling_beta": self.number(QUERY_BETA)?,
            "original_max_position_embeddings": length,
        }))
    }

    fn lfm2(&self) -> Result<Value> {
        self.metadata
            .ensure_off(&[self.architecture.key(WINDOW)], OTHER_MATHS)?;
        let key_heads = self.required_by_layer(KEY_HEADS)?;
        let types = key_heads
            .iter()
            .map(|&own| if own == 0 { CONV } else { FULL });
        Ok(json!({
            TYPES: Vec::from_iter(types),
            "num_key_value_heads": key_heads.iter().max().max(Some(&1)),
            CONV_SIZE[0]: self.count(SHORT_CONV_SIZE)?,
            "block_auto_adjust_ff_dim": false,
        }))
    }

    fn qwen35(&self) -> Result<Value> {
        // The last blocks may be for multi-token prediction.
        let unused = self.optional("nextn_predict_layers")?.unwrap_or(0);
        let layers = self.count("block_count")?.saturating_sub(unused);
        let types = self.by_layer("attention.recurrent_layers")?.map(|flags| {
            let kind = |&flag: &usize| if flag == 0 { FULL } else { LINEAR };
            Vec::from_iter(flags.iter().take(layers).map(kind))
        });
        Ok(json!({
            "num_hidden_layers": layers,
            TYPES: types,
            INTERVAL: self.optional(INTERVAL)?.unwrap_or(4),
            "linear_conv_kernel_dim": self.count(DELTA_CONV_SIZE)?,
            "linear_key_head_dim": self.count(DELTA_HEAD_DIM)?,
            "linear_value_head_dim": self.count(DELTA_HEAD_DIM)?,
            "linear_num_key_heads": self.count(DELTA_KEY_HEADS)?,
            "linear_num_value_heads": self.count(DELTA_VALUE_HEADS)?,
            "partial_rotary_factor": 1.0,
        }))
    }

    fn gemma4(&self, head_dim: usize) -> Result<Value> {
        let windowed = self.required_by_layer(WINDOW_PATTERN)?;
        let types = windowed
            .iter()
            .map(|&own| if own == 0 { FULL } else { "sliding_attention" });
        let widths = self.required_by_layer(FEED_FORWARD)?;
        Ok(json!({
            TYPES: Vec::from_iter(types),
            "sliding_window": self.count(WINDOW)?,
            "head_dim": self.count(WINDOW_HEAD_DIM)?,
            "global_head_dim": head_dim,
            "intermediate_size": widths.first(),
            "use_double_wide_mlp": widths.first() != widths.last(),
            "num_kv_shared_layers": self.optional(SHARED_LAYERS)?.unwrap_or(0),
            "hidden_size_per_layer_input": self.count(LAYER_EMBEDDING)?,
            LOGIT_CAP: self.number(LOGIT_CAP)?.filter(|&cap| cap != 0.0),
            "rope_parameters": {"sliding_attention": {"rope_theta": self.number(WINDOW_BASE)?}},
        }))
    }
}

/// Leaves the tensors that llama.cpp's converters write in more than one way as `config` needs them.
pub(super) fn normalize_tensors(
    architecture: &Architecture,
    config: &DecoderConfig,
    tensors: &mut TensorFiles,
) -> Result<()> {
    check_kv_sources(config)?;
    let name = |block: usize, path: &str| format!("blk.{block}.{path}.weight");
    for block in config.first_kv_shared()..config.layers {
        for unused in ["attn_k", "attn_v", "attn_k_norm"] {
            tensors.0.remove(&name(block, unused));
        }
    }
    let Some(heads) = config
        .delta_heads()
        .filter(|_| architecture.name == "qwen35")
    else {
        return Ok(());
    };
    // Any further blocks are for multi-token prediction.
    let block_of = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse().ok();
    tensors
        .0
        .retain(|name, _| block_of(name).is_none_or(|block: usize| block < config.layers));
    for block in 0..config.layers {
        for (joined, parts, first_rows) in [
            (
                "attn_qkv_gate",
                ["attn_qkv", "attn_gate"],
                heads.qkv_width(),
            ),
            (
                "ssm_beta_alpha",
                ["ssm_beta", "ssm_alpha"],
                heads.value_heads,
            ),
        ] {
            let joined = name(block, joined);
            if let Some(halves) = tensors
                .0
                .get(&joined)
                .and_then(|own| own.split_at(first_rows))
            {
                tensors.0.remove(&joined);
                tensors
                    .0
                    .extend(parts.map(|part| name(block, part)).into_iter().zip(halves));
            }
        }
    }
    Ok(())
}

/// llama.cpp takes shared keys from the last two layers that have their own, whatever those are.
fn check_kv_sources(config: &DecoderConfig) -> Result<()> {
    let first = config.first_kv_shared();
    for block in first..config.layers {
        let back = if config.has_window(block) { 2 } else { 1 };
        ensure!(
            first >= 2 && config.kv_source(block) == Some(first - back),
            "llama.cpp shares the keys and values of blocks {} and {}, which must be one with a window and then one \
             without",
            first.saturating_sub(2),
            first - 1
        );
    }
    Ok(())
}

/// Adds the keys that [`Settings::own_keys`] reads. It refuses what llama.cpp would run differently.
#[cfg(feature = "text")]
pub(super) fn describe(
    architecture: &Architecture,
    config: &DecoderConfig,
    metadata: &mut Metadata,
) -> Result<()> {
    let key = |setting: &str| architecture.key(setting);
    let attention = &config.attention;
    let by_layer = |entry: &dyn Fn(usize) -> usize| {
        Vec::from_iter((0..config.layers).map(|layer| entry(layer) as i32))
    };
    if let Some(scaling) = &attention.query_scaling {
        metadata.number(key(QUERY_BETA), scaling.beta);
        metadata.count(key(ORIGINAL), scaling.length);
    }
    match &config.recurrent_mixer {
        Some(RecurrentMixerConfig::ShortConv(conv)) => {
            let key_heads =
                |layer| usize::from(!config.is_recurrent(layer)) * attention.key_head_count();
            metadata.set(key(KEY_HEADS), by_layer(&key_heads));
            metadata.count(key(SHORT_CONV_SIZE), conv.kernel_size);
        }
        Some(RecurrentMixerConfig::GatedDeltaNet(net)) => {
            let heads = net.heads();
            ensure!(
                heads.key_dim == heads.value_dim,
                "llama.cpp needs the delta net's keys and values to have one size, but they have {} and {}",
                heads.key_dim,
                heads.value_dim
            );
            metadata.count(key(INTERVAL), attention_interval(config)?);
            metadata.count(key(DELTA_CONV_SIZE), net.kernel_size);
            metadata.count(key(DELTA_HEAD_DIM), heads.key_dim);
            metadata.count(key(DELTA_KEY_HEADS), heads.key_heads);
            metadata.count(key(DELTA_VALUE_HEADS), heads.value_heads);
            metadata.count(key("ssm.inner_size"), heads.value_width());
            // The pairs take an image's three axes in turn. For text, all axes are the position.
            let pairs = attention.rope_config().rotary_size() as i32 / 2;
            let sections = vec![(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0];
            metadata.set(key("rope.dimension_sections"), sections);
        }
        None => {}
    }
    if architecture.name == "gemma4" {
        check_kv_sources(config)?;
        let windowed = (0..config.layers).map(|layer| config.has_window(layer));
        metadata.set(key(WINDOW_PATTERN), Vec::from_iter(windowed));
        metadata.count(key(WINDOW), attention.window.unwrap_or(config.max_length));
        metadata.number(key(WINDOW_BASE), config.window_rope_base.unwrap_or(1e4));
        for setting in [
            WINDOW_HEAD_DIM,
            "attention.value_length_swa",
            "rope.dimension_count_swa",
        ] {
            metadata.count(
                key(setting),
                config.window_head_dim.unwrap_or(attention.head_size()),
            );
        }
        let width = |layer| config.block(layer).feed_forward_width;
        metadata.set(key(FEED_FORWARD), by_layer(&width));
        metadata.count(key(SHARED_LAYERS), config.kv_shared_layers.unwrap_or(0));
        metadata.count(
            key(LAYER_EMBEDDING),
            config.layer_embedding_size.unwrap_or(0),
        );
        metadata.number(key(LOGIT_CAP), config.logit_cap.unwrap_or(0.0));
    }
    Ok(())
}

/// Older releases of llama.cpp know the layers with attention only as every so many.
#[cfg(feature = "text")]
fn attention_interval(config: &DecoderConfig) -> Result<usize> {
    let layers = Vec::from_iter((0..config.layers).filter(|&layer| !config.is_recurrent(layer)));
    let interval = layers.first().unwrap_or(&config.layers) + 1;
    ensure!(
        layers == every(interval, config.layers),
        "llama.cpp needs the layers with attention at even intervals, but they are {layers:?}"
    );
    Ok(interval)
}
