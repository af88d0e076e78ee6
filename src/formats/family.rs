//! The model families, each a row of data.

#[cfg(feature = "text")]
use crate::model::DecoderConfig;
use crate::nn::{Activation, NormPlacement, NormScope};

/// What a `model_type` implies, and transformers' defaults for the keys that a config may leave
/// out.
#[derive(Debug)]
pub(super) struct Family {
    pub(super) model_type: &'static str,
    /// The class in transformers.
    pub(super) architecture: &'static str,
    pub(super) base: f64,
    pub(super) epsilon: f64,
    pub(super) max_length: usize,
    pub(super) key_heads: Option<usize>,
    pub(super) head_dim: Option<usize>,
    pub(super) tied: bool,
    pub(super) biases: Biases,
    pub(super) windows: Windows,
    pub(super) qk_norm: Option<NormScope>,
    pub(super) norms: NormPlacement,
    pub(super) norm_offset: Option<f64>,
    pub(super) activation: Activation,
    /// The key that names the activation.
    pub(super) activation_key: &'static str,
    pub(super) scales: Scales,
    /// The default of `rope_local_base_freq`, where the layers with a window have their own RoPE.
    pub(super) window_base: Option<f64>,
    /// Whether transformers insists that the width divides into the heads, even with a head size
    /// given.
    #[cfg_attr(not(feature = "text"), expect(dead_code, reason = "for saving"))]
    pub(super) whole_heads: bool,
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
    /// On all but every `sliding_window_pattern`th layer.
    Pattern,
}

/// Which multipliers differ from LLaMA's.
#[derive(Debug, PartialEq)]
pub(super) enum Scales {
    None,
    /// The embeddings by `sqrt(width)`, and the scores by `1 / sqrt(query_pre_attn_scalar)`.
    Gemma,
    /// By the [`GRANITE_KEYS`].
    Granite,
}

/// Granite's three multipliers, and the divisor of its logits.
pub(super) const GRANITE_KEYS: [&str; 4] = [
    "embedding_multiplier",
    "attention_multiplier",
    "residual_multiplier",
    "logits_scaling",
];

/// The values of the [`GRANITE_KEYS`].
#[cfg(feature = "text")]
pub(super) fn granite_scales(config: &DecoderConfig) -> [f64; 4] {
    [
        config.embedding_scale.unwrap_or(1.0),
        config.attention.score_scale(),
        config.residual_scale.unwrap_or(1.0),
        config.logit_scale.unwrap_or(1.0).recip(),
    ]
}

const LLAMA: Family = Family {
    model_type: "llama",
    architecture: "LlamaForCausalLM",
    base: 1e4,
    epsilon: 1e-6,
    max_length: 2048,
    key_heads: None,
    head_dim: None,
    tied: false,
    biases: Biases::AttentionAndFeedForward,
    windows: Windows::Never,
    qk_norm: None,
    norms: NormPlacement::Before,
    norm_offset: None,
    activation: Activation::Silu,
    activation_key: "hidden_act",
    scales: Scales::None,
    window_base: None,
    whole_heads: false,
    phi: false,
    unrotated_interval: None,
};

const QWEN2: Family = Family {
    model_type: "qwen2",
    architecture: "Qwen2ForCausalLM",
    max_length: 32_768,
    key_heads: Some(32),
    biases: Biases::Qkv,
    windows: Windows::UpperLayers,
    ..LLAMA
};

pub(super) static FAMILIES: [Family; 9] = [
    Family {
        whole_heads: true,
        ..LLAMA
    },
    Family {
        model_type: "mistral",
        architecture: "MistralForCausalLM",
        max_length: 131_072,
        key_heads: Some(8),
        biases: Biases::Never,
        windows: Windows::Everywhere(Some(4096)),
        ..LLAMA
    },
    QWEN2,
    Family {
        model_type: "qwen3",
        architecture: "Qwen3ForCausalLM",
        head_dim: Some(128),
        biases: Biases::Attention,
        qk_norm: Some(NormScope::EachHead),
        ..QWEN2
    },
    Family {
        model_type: "smollm3",
        architecture: "SmolLM3ForCausalLM",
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
        architecture: "Phi3ForCausalLM",
        epsilon: 1e-5,
        max_length: 4096,
        biases: Biases::Never,
        windows: Windows::Everywhere(None),
        phi: true,
        ..LLAMA
    },
    Family {
        model_type: "gemma3_text",
        architecture: "Gemma3ForCausalLM",
        base: 1e6,
        max_length: 131_072,
        key_heads: Some(4),
        head_dim: Some(256),
        tied: true,
        biases: Biases::Attention,
        windows: Windows::Pattern,
        qk_norm: Some(NormScope::EachHead),
        norms: NormPlacement::Both,
        norm_offset: Some(1.0),
        activation: Activation::GeluTanh,
        activation_key: "hidden_activation",
        scales: Scales::Gemma,
        window_base: Some(1e4),
        whole_heads: true,
        ..LLAMA
    },
    Family {
        model_type: "olmo2",
        architecture: "Olmo2ForCausalLM",
        epsilon: 1e-5,
        biases: Biases::Attention,
        qk_norm: Some(NormScope::AllHeads),
        norms: NormPlacement::After,
        ..LLAMA
    },
    Family {
        model_type: "granite",
        architecture: "GraniteForCausalLM",
        scales: Scales::Granite,
        ..LLAMA
    },
];

impl Family {
    pub(super) fn named(model_type: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|own| own.model_type == model_type)
    }
}

/// The names that transformers has for an activation, the usual one first.
pub(super) fn activation_names(activation: Activation) -> &'static [&'static str] {
    match activation {
        Activation::Silu => &["silu", "swish"],
        Activation::GeluTanh => &["gelu_pytorch_tanh", "gelu_new"],
    }
}
