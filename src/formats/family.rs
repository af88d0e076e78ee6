//! The model families, each a row of data.

use crate::json::Fields;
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
    pub(super) epsilon_key: &'static str,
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
    /// Fused matrices, and no scaling but LongRoPE, as in Phi-3.
    pub(super) phi: bool,
    /// The default of `partial_rotary_factor`, if the family can rotate a part of each head.
    pub(super) partial_rotary: Option<f64>,
    /// Whether all of RoPE's settings are written to `rope_parameters`, which transformers 4 lacks.
    #[cfg_attr(not(feature = "text"), expect(dead_code, reason = "for saving"))]
    pub(super) rope_parameters: bool,
    /// Every so many layers, one has no RoPE.
    pub(super) unrotated_interval: Option<usize>,
    pub(super) layers: Layers,
    /// The defaults of further keys, as JSON.
    pub(super) defaults: &'static str,
}

/// The kinds of block that a family has. `layers.rs` reads their keys.
#[derive(Debug, PartialEq)]
pub(super) enum Layers {
    Attention,
    /// Attention, with gate and up in one matrix. Its other models have Mamba layers or experts.
    Granite4,
    /// Attention and short convolutions.
    Lfm2,
    /// Attention with an output gate, and gated delta nets.
    Qwen35,
    /// Attention with two sizes of head and shared keys, and per-layer embeddings.
    Gemma4,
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
    /// The embeddings by `sqrt(width)`, and the scores by 1.
    Gemma4,
    /// By the [`GRANITE_KEYS`].
    Granite,
    /// The queries by their position.
    Ministral,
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
    epsilon_key: "rms_norm_eps",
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
    partial_rotary: None,
    rope_parameters: false,
    unrotated_interval: None,
    layers: Layers::Attention,
    defaults: "{}",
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

const GEMMA3: Family = Family {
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
    // The config of the 4B leaves these to their defaults.
    defaults: r#"{"vocab_size": 262208, "num_attention_heads": 8}"#,
    ..LLAMA
};

pub(super) static FAMILIES: [Family; 14] = [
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
        partial_rotary: Some(1.0),
        ..LLAMA
    },
    GEMMA3,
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
    Family {
        model_type: "granitemoehybrid",
        architecture: "GraniteMoeHybridForCausalLM",
        biases: Biases::Attention,
        scales: Scales::Granite,
        whole_heads: true,
        layers: Layers::Granite4,
        defaults: r#"{"num_local_experts": 8, "intermediate_size": 11008, "shared_intermediate_size": 1024}"#,
        ..LLAMA
    },
    Family {
        model_type: "ministral3",
        architecture: "Ministral3ForCausalLM",
        epsilon: 1e-5,
        max_length: 262_144,
        key_heads: Some(8),
        head_dim: Some(128),
        biases: Biases::Never,
        windows: Windows::Everywhere(None),
        scales: Scales::Ministral,
        rope_parameters: true,
        defaults: r#"{"rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
            "attention_factor": 1, "llama_4_scaling_beta": 0.1
        }}"#,
        ..LLAMA
    },
    Family {
        model_type: "lfm2",
        architecture: "Lfm2ForCausalLM",
        base: 1e6,
        epsilon: 1e-5,
        epsilon_key: "norm_eps",
        max_length: 128_000,
        key_heads: Some(8),
        tied: true,
        biases: Biases::Never,
        qk_norm: Some(NormScope::EachHead),
        layers: Layers::Lfm2,
        defaults: r#"{
            "intermediate_size": 12288, "conv_l_cache": 3,
            "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1, "block_multiple_of": 256
        }"#,
        ..LLAMA
    },
    Family {
        model_type: "qwen3_5_text",
        architecture: "Qwen3_5ForCausalLM",
        max_length: 32_768,
        key_heads: Some(4),
        head_dim: Some(256),
        biases: Biases::Attention,
        qk_norm: Some(NormScope::EachHead),
        norm_offset: Some(1.0),
        partial_rotary: Some(0.25),
        rope_parameters: true,
        layers: Layers::Qwen35,
        defaults: r#"{
            "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
            "linear_num_key_heads": 16, "linear_key_head_dim": 128,
            "linear_num_value_heads": 32, "linear_value_head_dim": 128
        }"#,
        ..LLAMA
    },
    Family {
        model_type: "gemma4_text",
        architecture: "Gemma4ForCausalLM",
        norm_offset: None,
        scales: Scales::Gemma4,
        whole_heads: false,
        rope_parameters: true,
        layers: Layers::Gemma4,
        defaults: r#"{
            "vocab_size": 262144, "num_attention_heads": 8, "sliding_window": 512, "global_head_dim": 512,
            "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
            "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
        }"#,
        ..GEMMA3
    },
];

impl Family {
    pub(super) fn named(model_type: &str) -> Option<&'static Self> {
        FAMILIES.iter().find(|own| own.model_type == model_type)
    }

    /// `fields`, with the [`Family::defaults`] for the keys that it leaves out.
    pub(super) fn with_defaults(&self, fields: &Fields) -> Fields {
        let mut all = Fields(serde_json::from_str(self.defaults).expect("they are an object"));
        all.0.extend(fields.0.clone());
        all
    }
}

/// The names that transformers has for an activation, the usual one first.
pub(super) fn activation_names(activation: Activation) -> &'static [&'static str] {
    match activation {
        Activation::Silu => &["silu", "swish"],
        Activation::GeluTanh => &["gelu_pytorch_tanh", "gelu_new"],
    }
}
