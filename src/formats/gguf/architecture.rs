//! llama.cpp's architectures and its names for tensors. Keys that only one has are in `config.rs` and
//! `layers.rs`.

use crate::error::Result;
use crate::formats::change::{Change, TiledHeads};
use crate::formats::config::{EXPERTS, MAMBA};
use crate::formats::names;
use crate::json::{Fields, required};
use crate::model::{DecoderConfig, Slot};
use crate::nn::{BlockSlot, Kind, Spec};
use crate::ops::DeltaHeads;

pub(super) const KEY: &str = "general.architecture";
pub(super) const EMBEDDING: &str = "token_embd.weight";
pub(super) const HEAD: &str = "output.weight";

#[derive(Debug)]
#[cfg_attr(not(feature = "text"), expect(dead_code, reason = "for export"))]
pub(super) struct Architecture {
    pub(super) name: &'static str,
    /// transformers' families that are stored as this. A file is read as the first.
    pub(super) model_types: &'static [&'static str],
    /// Whether RoPE pairs neighbours, so that the rows of queries and keys are reordered.
    pub(super) pairs_neighbours: bool,
    /// The linear layers whose biases llama.cpp reads.
    pub(super) biases: &'static [BlockSlot],
    /// Whether it reads `rope_freqs.weight`, a divisor for each pair.
    pub(super) has_divisors: bool,
    pub(super) has_long_rope: bool,
    /// Whether the heads together must be as wide as the model.
    pub(super) heads_fill_width: bool,
    /// Whether the embedding can serve as the head.
    pub(super) can_tie: bool,
}

const PLAIN: Architecture = Architecture {
    name: "",
    model_types: &[],
    pairs_neighbours: false,
    biases: &[],
    has_divisors: false,
    has_long_rope: false,
    heads_fill_width: false,
    can_tie: true,
};

const LLAMA: Architecture = Architecture {
    name: "llama",
    model_types: &["llama", "mistral"],
    pairs_neighbours: true,
    biases: &[
        BlockSlot::Query,
        BlockSlot::Key,
        BlockSlot::Value,
        BlockSlot::Output,
        BlockSlot::Gate,
        BlockSlot::Up,
        BlockSlot::Down,
    ],
    has_divisors: true,
    has_long_rope: true,
    ..PLAIN
};

static ARCHITECTURES: [Architecture; 12] = [
    LLAMA,
    Architecture {
        name: "qwen2",
        model_types: &["qwen2"],
        biases: &[BlockSlot::Query, BlockSlot::Key, BlockSlot::Value],
        heads_fill_width: true,
        ..PLAIN
    },
    Architecture {
        name: "qwen3",
        model_types: &["qwen3"],
        ..PLAIN
    },
    Architecture {
        name: "smollm3",
        model_types: &["smollm3"],
        pairs_neighbours: true,
        ..PLAIN
    },
    Architecture {
        name: "phi3",
        model_types: &["phi3"],
        has_long_rope: true,
        heads_fill_width: true,
        ..PLAIN
    },
    Architecture {
        name: "gemma3",
        model_types: &["gemma3_text"],
        ..PLAIN
    },
    Architecture {
        name: "olmo2",
        model_types: &["olmo2"],
        heads_fill_width: true,
        can_tie: false,
        ..PLAIN
    },
    Architecture {
        name: "granite",
        model_types: &["granite", "granitemoehybrid"],
        ..LLAMA
    },
    Architecture {
        name: "mistral3",
        model_types: &["ministral3"],
        ..LLAMA
    },
    Architecture {
        name: "lfm2",
        model_types: &["lfm2"],
        heads_fill_width: true,
        ..PLAIN
    },
    Architecture {
        name: "qwen35",
        model_types: &["qwen3_5_text"],
        ..PLAIN
    },
    Architecture {
        name: "gemma4",
        model_types: &["gemma4_text"],
        has_divisors: true,
        ..PLAIN
    },
];

impl Architecture {
    pub(super) fn of_file(metadata: &Fields) -> Result<&'static Self> {
        let name = required(KEY, |key| metadata.text(key))?;
        let found = ARCHITECTURES.iter().find(|own| own.name == name);
        found.ok_or_else(|| {
            if metadata.has(&format!("{name}.ssm.state_size")) && !name.starts_with("qwen") {
                return metadata.refuse(KEY, MAMBA);
            }
            if metadata.is_on(&format!("{name}.expert_count")) {
                return metadata.refuse(KEY, EXPERTS);
            }
            let known = ARCHITECTURES.each_ref().map(|own| own.name).join(", ");
            let reason = format!("this architecture is not supported; these are: {known}");
            metadata.refuse(KEY, &reason)
        })
    }

    #[cfg(feature = "text")]
    pub(super) fn of_family(model_type: &str) -> Option<&'static Self> {
        let stores = |own: &&Self| own.model_types.contains(&model_type);
        ARCHITECTURES.iter().find(stores)
    }

    /// The full name of one of the model's settings.
    pub(super) fn key(&self, setting: &str) -> String {
        format!("{}.{setting}", self.name)
    }

    /// How a tensor differs in the file from transformers' own.
    pub(super) fn change(&self, config: &DecoderConfig, spec: &Spec<Slot>) -> Change {
        if let (Slot::Block(_, part), Some(heads)) = (spec.place, config.delta_heads())
            && let Some(change) = delta_net_change(part, heads)
        {
            return change;
        }
        let is_rotated = matches!(
            spec.place,
            Slot::Block(_, BlockSlot::Query | BlockSlot::Key)
        );
        match config.norm_offset {
            Some(offset) if spec.kind == Kind::Gain => Change::Added(offset as f32),
            _ if is_rotated && self.pairs_neighbours => Change::Interleaved {
                head_dim: config.attention.head_size(),
            },
            _ => Change::None,
        }
    }

    /// A tensor's name and shape in a file.
    pub(super) fn listed(&self, spec: &Spec<Slot>) -> (String, Vec<usize>) {
        let name = match spec.place {
            Slot::Embedding => EMBEDDING.to_owned(),
            Slot::Head => HEAD.to_owned(),
            Slot::LayerTable => "per_layer_token_embd.weight".to_owned(),
            Slot::LayerProjection => "per_layer_model_proj.weight".to_owned(),
            Slot::LayerNorm => "per_layer_proj_norm.weight".to_owned(),
            Slot::FinalNorm if self.name == "lfm2" => "token_embd_norm.weight".to_owned(),
            Slot::FinalNorm => "output_norm.weight".to_owned(),
            Slot::Block(index, part) => {
                format!(
                    "blk.{index}.{}{}",
                    self.path(part),
                    names::suffix(spec.kind)
                )
            }
        };
        match spec.shape[..] {
            [channels, 1, taps] => (name, vec![channels, taps]),
            _ => (name, spec.shape.clone()),
        }
    }

    fn path(&self, part: BlockSlot) -> &'static str {
        match part {
            BlockSlot::AttentionNorm => "attn_norm",
            BlockSlot::Query => "attn_q",
            BlockSlot::Key => "attn_k",
            BlockSlot::Value => "attn_v",
            BlockSlot::Qkv | BlockSlot::DeltaQkv => "attn_qkv",
            BlockSlot::QueryNorm => "attn_q_norm",
            BlockSlot::KeyNorm => "attn_k_norm",
            BlockSlot::Output => "attn_output",
            BlockSlot::ConvInput => "shortconv.in_proj",
            BlockSlot::Conv => "shortconv.conv",
            BlockSlot::ConvOutput => "shortconv.out_proj",
            BlockSlot::DeltaGate => "attn_gate",
            BlockSlot::DeltaBeta => "ssm_beta",
            BlockSlot::DeltaStep => "ssm_alpha",
            BlockSlot::DeltaConv => "ssm_conv1d",
            BlockSlot::DeltaLogRate => "ssm_a",
            BlockSlot::DeltaStepBias => "ssm_dt.bias",
            BlockSlot::DeltaNorm => "ssm_norm",
            BlockSlot::DeltaOutput => "ssm_out",
            BlockSlot::AttentionOutputNorm => "post_attention_norm",
            BlockSlot::FeedForwardNorm if self.name == "qwen35" => "post_attention_norm",
            BlockSlot::FeedForwardNorm => "ffn_norm",
            BlockSlot::Gate => "ffn_gate",
            BlockSlot::Up | BlockSlot::GateUp => "ffn_up",
            BlockSlot::Down => "ffn_down",
            BlockSlot::FeedForwardOutputNorm => "post_ffw_norm",
            BlockSlot::EmbeddingGate => "inp_gate",
            BlockSlot::EmbeddingOutput => "proj",
            BlockSlot::EmbeddingNorm => "post_norm",
            BlockSlot::OutputScale => "layer_output_scale.weight",
        }
    }
}

/// The change to a tensor, if it is one of a gated delta net's.
fn delta_net_change(part: BlockSlot, heads: DeltaHeads) -> Option<Change> {
    let tiled = |first, head_dim| TiledHeads {
        first,
        key_heads: heads.key_heads,
        group: heads.group(),
        head_dim,
    };
    let change = match part {
        BlockSlot::DeltaLogRate => return Some(Change::NegatedExp(tiled(0, 1))),
        BlockSlot::DeltaQkv | BlockSlot::DeltaConv => {
            Change::TiledRows(tiled(2 * heads.key_width(), heads.value_dim))
        }
        BlockSlot::DeltaGate => Change::TiledRows(tiled(0, heads.value_dim)),
        BlockSlot::DeltaBeta | BlockSlot::DeltaStep | BlockSlot::DeltaStepBias => {
            Change::TiledRows(tiled(0, 1))
        }
        BlockSlot::DeltaOutput => Change::TiledColumns(tiled(0, heads.value_dim)),
        BlockSlot::DeltaNorm => Change::None,
        _ => return None,
    };
    Some(if heads.group() > 1 {
        change
    } else {
        Change::None
    })
}
