//! The names that transformers gives to a decoder's tensors.

use burn::tensor::TensorData;

use crate::error::{Result, excerpt, invalid};
use crate::model::{Decoder, DecoderConfig, Site, Slot};
use crate::nn::{BlockSlot, Kind, NormPlacement, Spec};

pub(super) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(super) const HEAD: &str = "lm_head.weight";

fn path(part: BlockSlot, norms: NormPlacement) -> &'static str {
    match part {
        BlockSlot::AttentionNorm => "input_layernorm",
        BlockSlot::Query => "self_attn.q_proj",
        BlockSlot::Key => "self_attn.k_proj",
        BlockSlot::Value => "self_attn.v_proj",
        BlockSlot::Qkv => "self_attn.qkv_proj",
        BlockSlot::QueryNorm => "self_attn.q_norm",
        BlockSlot::KeyNorm => "self_attn.k_norm",
        BlockSlot::Output => "self_attn.o_proj",
        // This name goes to whichever norm comes first after the attention.
        BlockSlot::AttentionOutputNorm => "post_attention_layernorm",
        BlockSlot::FeedForwardNorm if norms == NormPlacement::Before => "post_attention_layernorm",
        BlockSlot::FeedForwardNorm => "pre_feedforward_layernorm",
        BlockSlot::Gate => "mlp.gate_proj",
        BlockSlot::Up => "mlp.up_proj",
        BlockSlot::GateUp => "mlp.gate_up_proj",
        BlockSlot::Down => "mlp.down_proj",
        BlockSlot::FeedForwardOutputNorm => "post_feedforward_layernorm",
    }
}

/// A linear layer's name, which is the same wherever the norms stand.
pub(super) fn site_name(site: Site) -> String {
    let path = path(site.part, NormPlacement::Before);
    format!("model.layers.{}.{path}", site.block)
}

/// The last word of [`site_name`], which is what PEFT's `target_modules` lists.
pub(super) fn target_name(site: Site) -> &'static str {
    let path = path(site.part, NormPlacement::Before);
    path.rsplit('.').next().unwrap_or_default()
}

/// The last part of a tensor's name.
pub(super) fn suffix(kind: Kind) -> &'static str {
    if kind == Kind::Bias { "bias" } else { "weight" }
}

pub(super) fn tensor_name(config: &DecoderConfig, spec: &Spec<Slot>) -> String {
    match spec.place {
        Slot::Embedding => EMBEDDING.to_owned(),
        Slot::Head => HEAD.to_owned(),
        Slot::FinalNorm => "model.norm.weight".to_owned(),
        Slot::Block(index, part) => {
            let path = path(part, config.norm_placement.unwrap_or_default());
            format!("model.layers.{index}.{path}.{}", suffix(spec.kind))
        }
    }
}

/// Every tensor's name and shape, in the order of the config's specs.
pub(super) fn listing(config: &DecoderConfig) -> Vec<(String, Vec<usize>)> {
    let entry = |spec: Spec<Slot>| (tensor_name(config, &spec), spec.shape);
    config.specs().into_iter().map(entry).collect()
}

impl Decoder {
    /// The name of every weight, as transformers spells it, in the order of the forward pass.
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
            let example = site_name(config.sites().pop().expect("a block has matrices"));
            return Err(invalid!(
                "this model has no weight {:?}; `weight_names` lists them, such as {example}.weight",
                excerpt(name)
            ));
        };
        Ok(TensorData::new(self.values(spec), spec.shape.clone()))
    }
}
