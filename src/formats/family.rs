//! The model families, each a row of data, and the names of their tensors.

use crate::model::{Part, Role, Slot};

/// What a `model_type` implies, and transformers' defaults for the keys that a config may leave out.
#[derive(Debug)]
pub(super) struct Family {
    pub(super) model_type: &'static str,
    pub(super) base: f64,
    pub(super) epsilon: f64,
    pub(super) max_length: usize,
    pub(super) key_heads: Option<usize>,
    pub(super) head_dim: Option<usize>,
    pub(super) tied: bool,
    pub(super) biases: Biases,
    pub(super) windows: Windows,
    pub(super) qk_norm: bool,
    /// Fused matrices, partial rotary, and no scaling but LongRoPE, as in Phi-3.
    pub(super) phi: bool,
    /// Every so many layers, one has no RoPE.
    pub(super) unrotated_interval: Option<usize>,
}

#[derive(Debug, PartialEq)]
pub(super) enum Biases {
    Never,
    /// Always on queries, keys and values, and nowhere else.
    Qkv,
    /// By `attention_bias`.
    Attention,
    /// By `attention_bias` and `mlp_bias`.
    AttentionAndFeedForward,
}

#[derive(Debug)]
pub(super) enum Windows {
    Never,
    /// On every layer, with this default size.
    Everywhere(Option<usize>),
    /// If `use_sliding_window`, from layer `max_window_layers` up.
    UpperLayers,
    /// If `use_sliding_window`, on the layers without RoPE.
    UnrotatedLayers,
}

const LLAMA: Family = Family {
    model_type: "llama",
    base: 1e4,
    epsilon: 1e-6,
    max_length: 2048,
    key_heads: None,
    head_dim: None,
    tied: false,
    biases: Biases::AttentionAndFeedForward,
    windows: Windows::Never,
    qk_norm: false,
    phi: false,
    unrotated_interval: None,
};

const QWEN2: Family = Family {
    model_type: "qwen2",
    max_length: 32_768,
    key_heads: Some(32),
    biases: Biases::Qkv,
    windows: Windows::UpperLayers,
    ..LLAMA
};

pub(super) static FAMILIES: [Family; 6] = [
    LLAMA,
    Family {
        model_type: "mistral",
        max_length: 131_072,
        key_heads: Some(8),
        biases: Biases::Never,
        windows: Windows::Everywhere(Some(4096)),
        ..LLAMA
    },
    QWEN2,
    Family {
        model_type: "qwen3",
        head_dim: Some(128),
        biases: Biases::Attention,
        qk_norm: true,
        ..QWEN2
    },
    Family {
        model_type: "smollm3",
        base: 2e6,
        max_length: 32_768,
        key_heads: Some(4),
        tied: true,
        windows: Windows::UnrotatedLayers,
        unrotated_interval: Some(4),
        ..LLAMA
    },
    Family {
        model_type: "phi3",
        epsilon: 1e-5,
        max_length: 4096,
        biases: Biases::Never,
        windows: Windows::Everywhere(None),
        phi: true,
        ..LLAMA
    },
];

/// The last word of a module's name, which is what PEFT's `target_modules` lists.
pub(super) fn short_name(part: Part) -> &'static str {
    path(part).rsplit('.').next().unwrap_or_default()
}

fn path(part: Part) -> &'static str {
    match part {
        Part::AttentionNorm => "input_layernorm",
        Part::Query => "self_attn.q_proj",
        Part::Key => "self_attn.k_proj",
        Part::Value => "self_attn.v_proj",
        Part::Qkv => "self_attn.qkv_proj",
        Part::QueryNorm => "self_attn.q_norm",
        Part::KeyNorm => "self_attn.k_norm",
        Part::Output => "self_attn.o_proj",
        Part::FeedForwardNorm => "post_attention_layernorm",
        Part::Gate => "mlp.gate_proj",
        Part::Up => "mlp.up_proj",
        Part::GateUp => "mlp.gate_up_proj",
        Part::Down => "mlp.down_proj",
    }
}

pub(super) fn module_name(slot: Slot) -> String {
    match slot {
        Slot::Embedding => "model.embed_tokens".to_owned(),
        Slot::Block(index, part) => format!("model.layers.{index}.{}", path(part)),
        Slot::FinalNorm => "model.norm".to_owned(),
        Slot::Head => "lm_head".to_owned(),
    }
}

pub(super) fn tensor_name(slot: Slot, role: Role) -> String {
    format!(
        "{}.{}",
        module_name(slot),
        if role == Role::Bias { "bias" } else { "weight" }
    )
}
