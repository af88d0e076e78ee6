//! llama.cpp's architectures and its names for tensors. Keys that only one has are in `config.rs`.

use crate::error::Result;
use crate::formats::names;
use crate::formats::tensors::Change;
use crate::json::{Fields, required};
use crate::model::{DecoderConfig, Slot};
use crate::nn::{BlockSlot, Kind, Spec};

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

static ARCHITECTURES: [Architecture; 8] = [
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
        model_types: &["granite"],
        ..LLAMA
    },
];

impl Architecture {
    pub(super) fn of_file(metadata: &Fields) -> Result<&'static Self> {
        let name = required(KEY, |key| metadata.text(key))?;
        let found = ARCHITECTURES.iter().find(|own| own.name == name);
        found.ok_or_else(|| {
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
}

pub(super) fn tensor_name(spec: &Spec<Slot>) -> String {
    let (index, part) = match spec.place {
        Slot::Embedding => return EMBEDDING.to_owned(),
        Slot::Head => return HEAD.to_owned(),
        Slot::FinalNorm => return "output_norm.weight".to_owned(),
        Slot::Block(index, part) => (index, part),
    };
    let path = match part {
        BlockSlot::AttentionNorm => "attn_norm",
        BlockSlot::Query => "attn_q",
        BlockSlot::Key => "attn_k",
        BlockSlot::Value => "attn_v",
        BlockSlot::Qkv => "attn_qkv",
        BlockSlot::QueryNorm => "attn_q_norm",
        BlockSlot::KeyNorm => "attn_k_norm",
        BlockSlot::Output => "attn_output",
        BlockSlot::AttentionOutputNorm => "post_attention_norm",
        BlockSlot::FeedForwardNorm => "ffn_norm",
        BlockSlot::Gate => "ffn_gate",
        BlockSlot::Up | BlockSlot::GateUp => "ffn_up",
        BlockSlot::Down => "ffn_down",
        BlockSlot::FeedForwardOutputNorm => "post_ffw_norm",
    };
    format!("blk.{index}.{path}.{}", names::suffix(spec.kind))
}
