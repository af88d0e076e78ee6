//! The names that transformers gives to a decoder's tensors.

use burn::tensor::TensorData;

use crate::error::{Result, excerpt, invalid};
use crate::model::{Decoder, DecoderConfig, Site, Slot};
use crate::nn::{Kind, NormPlacement, Part, Spec};

pub(super) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(super) const HEAD: &str = "lm_head.weight";

fn path(part: Part, norms: NormPlacement) -> &'static str {
    match part {
        Part::AttentionNorm => "input_layernorm",
        Part::Query => "self_attn.q_proj",
        Part::Key => "self_attn.k_proj",
        Part::Value => "self_attn.v_proj",
        Part::Qkv => "self_attn.qkv_proj",
        Part::QueryNorm => "self_attn.q_norm",
        Part::KeyNorm => "self_attn.k_norm",
        Part::Output => "self_attn.o_proj",
        // This name goes to whichever norm comes first after the attention.
        Part::AttentionOutputNorm => "post_attention_layernorm",
        Part::FeedForwardNorm if norms == NormPlacement::Before => "post_attention_layernorm",
        Part::FeedForwardNorm => "pre_feedforward_layernorm",
        Part::Gate => "mlp.gate_proj",
        Part::Up => "mlp.up_proj",
        Part::GateUp => "mlp.gate_up_proj",
        Part::Down => "mlp.down_proj",
        Part::FeedForwardOutputNorm => "post_feedforward_layernorm",
    }
}

/// A linear layer's name, which is the same wherever the norms stand.
pub(super) fn site_name(site: Site) -> String {
    format!(
        "model.layers.{}.{}",
        site.block,
        path(site.part, NormPlacement::Before)
    )
}

/// The last word of [`site_name`], which is what PEFT's `target_modules` lists.
pub(super) fn target_name(site: Site) -> &'static str {
    path(site.part, NormPlacement::Before)
        .rsplit('.')
        .next()
        .unwrap_or_default()
}

pub(super) fn tensor_name(config: &DecoderConfig, spec: &Spec<Slot>) -> String {
    match spec.place {
        Slot::Embedding => EMBEDDING.to_owned(),
        Slot::Head => HEAD.to_owned(),
        Slot::FinalNorm => "model.norm.weight".to_owned(),
        Slot::Block(index, part) => {
            let path = path(part, config.norm_placement.unwrap_or_default());
            let field = if spec.kind == Kind::Bias {
                "bias"
            } else {
                "weight"
            };
            format!("model.layers.{index}.{path}.{field}")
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
        listing(self.config())
            .into_iter()
            .map(|(name, _)| name)
            .collect()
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
            let example = site_name(config.sample_site());
            return Err(invalid!(
                "this model has no weight {:?}; `weight_names` lists them, such as {example}.weight",
                excerpt(name)
            ));
        };
        Ok(TensorData::new(self.values(spec), spec.shape.clone()))
    }
}
