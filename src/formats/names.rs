//! The names that transformers gives to a decoder's tensors.

use burn::tensor::TensorData;

use crate::error::{Result, excerpt, invalid};
use crate::model::{Decoder, DecoderConfig, Site, Slot};
use crate::nn::{BlockSlot, Kind, NormPlacement, RecurrentMixerConfig, Spec};

pub(super) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(super) const HEAD: &str = "lm_head.weight";

/// A layer's name inside its block. Granite 4.0 and LFM2 have names of their own, and each is the only
/// family with its setting.
fn path(config: &DecoderConfig, part: BlockSlot) -> &'static str {
    let is_granite4 = config.fused_feed_forward == Some(true) && !config.fused;
    let is_lfm2 = is_lfm2(config);
    let has_output_norms = config.norm_placement.unwrap_or_default() != NormPlacement::Before;
    match part {
        BlockSlot::GateUp if is_granite4 => "shared_mlp.input_linear",
        BlockSlot::Down if is_granite4 => "shared_mlp.output_linear",

        BlockSlot::AttentionNorm if is_lfm2 => "operator_norm",
        BlockSlot::QueryNorm if is_lfm2 => "self_attn.q_layernorm",
        BlockSlot::KeyNorm if is_lfm2 => "self_attn.k_layernorm",
        BlockSlot::Output if is_lfm2 => "self_attn.out_proj",
        BlockSlot::FeedForwardNorm if is_lfm2 => "ffn_norm",
        BlockSlot::Gate if is_lfm2 => "feed_forward.w1",
        BlockSlot::Up if is_lfm2 => "feed_forward.w3",
        BlockSlot::Down if is_lfm2 => "feed_forward.w2",

        BlockSlot::AttentionNorm => "input_layernorm",
        BlockSlot::Query => "self_attn.q_proj",
        BlockSlot::Key => "self_attn.k_proj",
        BlockSlot::Value => "self_attn.v_proj",
        BlockSlot::Qkv => "self_attn.qkv_proj",
        BlockSlot::QueryNorm => "self_attn.q_norm",
        BlockSlot::KeyNorm => "self_attn.k_norm",
        BlockSlot::Output => "self_attn.o_proj",
        BlockSlot::ConvInput => "conv.in_proj",
        BlockSlot::Conv => "conv.conv",
        BlockSlot::ConvOutput => "conv.out_proj",
        BlockSlot::DeltaQkv => "linear_attn.in_proj_qkv",
        BlockSlot::DeltaGate => "linear_attn.in_proj_z",
        BlockSlot::DeltaBeta => "linear_attn.in_proj_b",
        BlockSlot::DeltaStep => "linear_attn.in_proj_a",
        BlockSlot::DeltaConv => "linear_attn.conv1d",
        BlockSlot::DeltaLogRate => "linear_attn.A_log",
        BlockSlot::DeltaStepBias => "linear_attn.dt_bias",
        BlockSlot::DeltaNorm => "linear_attn.norm",
        BlockSlot::DeltaOutput => "linear_attn.out_proj",
        BlockSlot::FeedForwardNorm if has_output_norms => "pre_feedforward_layernorm",
        // This name goes to whichever norm comes first after the attention.
        BlockSlot::AttentionOutputNorm | BlockSlot::FeedForwardNorm => "post_attention_layernorm",
        BlockSlot::Gate => "mlp.gate_proj",
        BlockSlot::Up => "mlp.up_proj",
        BlockSlot::GateUp => "mlp.gate_up_proj",
        BlockSlot::Down => "mlp.down_proj",
        BlockSlot::FeedForwardOutputNorm => "post_feedforward_layernorm",
        BlockSlot::EmbeddingGate => "per_layer_input_gate",
        BlockSlot::EmbeddingOutput => "per_layer_projection",
        BlockSlot::EmbeddingNorm => "post_per_layer_input_norm",
        BlockSlot::OutputScale => "layer_scalar",
    }
}

fn is_lfm2(config: &DecoderConfig) -> bool {
    matches!(
        config.recurrent_mixer,
        Some(RecurrentMixerConfig::ShortConv(_))
    )
}

/// The full name of the layer at `place`.
pub(super) fn module_name(config: &DecoderConfig, place: Slot) -> String {
    let name = match place {
        Slot::Block(index, part) => return format!("model.layers.{index}.{}", path(config, part)),
        Slot::Embedding => "model.embed_tokens",
        Slot::LayerTable => "model.embed_tokens_per_layer",
        Slot::LayerProjection => "model.per_layer_model_projection",
        Slot::LayerNorm => "model.per_layer_projection_norm",
        Slot::FinalNorm if is_lfm2(config) => "model.embedding_norm",
        Slot::FinalNorm => "model.norm",
        Slot::Head => "lm_head",
    };
    name.to_owned()
}

/// The last word of a site's name, which is what PEFT's `target_modules` lists.
pub(super) fn target_name(config: &DecoderConfig, site: Site) -> String {
    let name = module_name(config, site.place);
    name.rsplit('.').next().unwrap_or_default().to_owned()
}

/// What follows a layer's name in that of its tensor.
pub(super) fn suffix(kind: Kind) -> &'static str {
    match kind {
        Kind::Bias => ".bias",
        Kind::Vector => "",
        Kind::Matrix | Kind::Filter | Kind::Gain => ".weight",
    }
}

pub(super) fn tensor_name(config: &DecoderConfig, spec: &Spec<Slot>) -> String {
    module_name(config, spec.place) + suffix(spec.kind)
}

/// Every tensor's name and shape, in the order of the config's specs.
pub(super) fn listing(config: &DecoderConfig) -> Vec<(String, Vec<usize>)> {
    let entry = |spec: Spec<Slot>| (tensor_name(config, &spec), spec.shape);
    config.specs().into_iter().map(entry).collect()
}

impl Decoder {
    /// The name of every weight, as transformers spells it for a text model, in the order of the forward
    /// pass.
    pub fn weight_names(&self) -> Vec<String> {
        let names = listing(self.config()).into_iter().map(|(name, _)| name);
        names.collect()
    }

    /// A copy of one weight in f32, with any adapter added in. Matrices are `[outputs, inputs]`.
    /// `lm_head.weight` is the embedding where the two are tied.
    ///
    /// ```
    /// # use rotary_lm::{Backend, DecoderConfig, MultiHeadAttentionConfig};
    /// # let device = Backend::Auto.open()?.device;
    /// # let model = DecoderConfig::new(100, 2, 48, MultiHeadAttentionConfig::new(16, 2)).init(7, &device)?;
    /// use burn::tensor::Tensor;
    ///
    /// let up = Tensor::<2>::from_data(model.weight("model.layers.1.mlp.up_proj.weight")?, &device);
    /// assert_eq!(up.dims(), [48, 16]);
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn weight(&self, name: &str) -> Result<TensorData> {
        let config = self.config();
        let name = if name == HEAD && config.tied {
            EMBEDDING
        } else {
            name
        };
        let specs = config.specs();
        let Some(spec) = specs.iter().find(|spec| tensor_name(config, spec) == name) else {
            let example = module_name(
                config,
                config.sites().pop().expect("a block has matrices").place,
            );
            return Err(invalid!(
                "this model has no weight {:?}; `weight_names` lists them, such as {example}.weight",
                excerpt(name)
            ));
        };
        Ok(TensorData::new(self.values(spec), spec.shape.clone()))
    }
}
