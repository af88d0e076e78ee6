//! Describing and building a decoder.

use burn::config::Config;
use burn::tensor::Device;
use rand::SeedableRng;
use rand::rngs::ChaCha8Rng;
use rand_distr::{Distribution, StandardNormal};

use super::attention_config::within;
use super::block::Block;
use super::layers::FeedForward;
use super::parts::{Holding, Part, Parts, Role, Slot, Spec};
use super::{Decoder, MultiHeadAttentionConfig};
use crate::device::available_memory;
use crate::error::{Error, ensure, size};
use crate::ops::has_kernels;
use crate::quant::{RawTensor, WeightType};

/// Settings for a [`Decoder`]. Every supported model family is one choice of these.
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct DecoderConfig {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The number of blocks.
    pub layers: usize,
    /// The inner size of the SwiGLU network.
    pub feed_forward_width: usize,
    /// The attention of each block. Its width is the model's.
    pub attention: MultiHeadAttentionConfig,
    /// The longest sequence that the model is meant for. Nothing is allocated for it, and nothing enforces it.
    #[config(default = 2048)]
    pub max_length: usize,
    /// The epsilon of the RMS norms.
    #[config(default = 1e-5)]
    pub norm_epsilon: f64,
    /// Whether the head is the embedding matrix.
    #[config(default = true)]
    pub tied: bool,
    /// Whether the SwiGLU projections have biases.
    #[config(default = false)]
    pub feed_forward_bias: bool,
    /// Whether queries, keys and values share one matrix, and gate and up another.
    #[config(default = false)]
    pub fused: bool,
    /// Blocks that ignore the attention's window.
    #[config(default = "Vec::new()")]
    pub unwindowed_layers: Vec<usize>,
    /// Blocks without RoPE.
    #[config(default = "Vec::new()")]
    pub unrotated_layers: Vec<usize>,
    /// The standard deviation of random weights.
    #[config(default = 0.02)]
    pub init_std: f64,
}

impl DecoderConfig {
    /// A trainable decoder with random weights. One seed gives the same weights on every backend.
    pub fn init(&self, seed: u64, device: &Device) -> crate::Result<Decoder> {
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        self.build(Holding::Trainable, device, |spec| {
            let values = match spec.role {
                Role::Matrix => {
                    let normal = StandardNormal.sample_iter(&mut generator).take(spec.len());
                    normal
                        .map(|value: f32| value * self.init_std as f32)
                        .collect()
                }
                Role::Bias => vec![0.0; spec.len()],
                Role::Gain => vec![1.0; spec.len()],
            };
            Ok(RawTensor::from_f32(values, spec.shape.clone()))
        })
    }

    /// The number of parameters. A tied head counts once.
    pub fn parameters(&self) -> usize {
        self.specs().iter().map(Spec::len).sum()
    }

    /// The bytes that a cache takes for each token.
    pub(crate) fn cache_bytes_per_token(&self) -> usize {
        2 * 4 * self.layers * self.attention.key_head_count() * self.attention.head_size()
    }

    pub(crate) fn check(&self) -> crate::Result<()> {
        within("the vocabulary size", self.vocab_size, 1 << 24)?;
        within("the number of layers", self.layers, 1 << 10)?;
        within("the feed-forward width", self.feed_forward_width, 1 << 20)?;
        within("the maximum length", self.max_length, 1 << 30)?;
        let epsilon = self.norm_epsilon;
        let std = self.init_std;
        ensure!(
            epsilon > 0.0 && epsilon.is_finite(),
            "the norm's epsilon must be above 0, not {epsilon}"
        );
        ensure!(
            std > 0.0 && std.is_finite(),
            "the deviation of random weights must be above 0, not {std}"
        );
        ensure!(
            self.attention.causal,
            "a decoder's attention must be causal"
        );
        self.attention.check()
    }

    /// Every tensor, in the order of the forward pass.
    pub(crate) fn specs(&self) -> Vec<Spec> {
        let width = self.attention.width;
        let inner = self.feed_forward_width;
        let bias = self.feed_forward_bias;
        let mut specs = Vec::from_iter(Spec::projection(
            Slot::Embedding,
            [self.vocab_size, width],
            false,
        ));
        for block in 0..self.layers {
            let slot = |part| Slot::Block(block, part);
            specs.push(Spec::gain(slot(Part::AttentionNorm), width));
            specs.extend(self.attention.specs(block, self.fused));
            specs.push(Spec::gain(slot(Part::FeedForwardNorm), width));
            if self.fused {
                specs.extend(Spec::projection(
                    slot(Part::GateUp),
                    [2 * inner, width],
                    bias,
                ));
            } else {
                specs.extend(Spec::projection(slot(Part::Gate), [inner, width], bias));
                specs.extend(Spec::projection(slot(Part::Up), [inner, width], bias));
            }
            specs.extend(Spec::projection(slot(Part::Down), [width, inner], bias));
        }
        specs.push(Spec::gain(Slot::FinalNorm, width));
        if !self.tied {
            specs.extend(Spec::projection(
                Slot::Head,
                [self.vocab_size, width],
                false,
            ));
        }
        specs
    }

    /// Builds a decoder from a source that supplies each of [`DecoderConfig::specs`].
    pub(crate) fn build(
        &self,
        holding: Holding,
        device: &Device,
        mut source: impl FnMut(&Spec) -> crate::Result<RawTensor>,
    ) -> crate::Result<Decoder> {
        self.check()?;
        self.check_memory(holding, device)?;
        let mut parts = Parts::default();
        for spec in self.specs() {
            parts.add(&spec, source(&spec)?, holding, device)?;
        }
        let block = |index: usize| {
            let slot = |part| Slot::Block(index, part);
            let mut attention = self.attention.clone();
            attention.rotary &= !self.unrotated_layers.contains(&index);
            attention.window = attention
                .window
                .filter(|_| !self.unwindowed_layers.contains(&index));
            Block {
                attention_norm: parts.norm(slot(Part::AttentionNorm), self.norm_epsilon),
                attention: attention.assemble(index, &mut parts, None),
                feed_forward_norm: parts.norm(slot(Part::FeedForwardNorm), self.norm_epsilon),
                feed_forward: FeedForward {
                    gate_up: parts.projections(index, &[Part::GateUp, Part::Gate, Part::Up]),
                    down: parts.projection(slot(Part::Down)),
                },
            }
        };
        Ok(Decoder {
            blocks: (0..self.layers).map(block).collect(),
            embedding: parts.projection(Slot::Embedding).weight,
            norm: parts.norm(Slot::FinalNorm, self.norm_epsilon),
            head: parts.matrices.remove(&Slot::Head),
            rope: self
                .attention
                .rotary
                .then(|| self.attention.rope_config().init())
                .transpose()?,
            config: self.clone(),
        })
    }

    fn check_memory(&self, holding: Holding, device: &Device) -> crate::Result<()> {
        let bytes_each = match holding {
            // Mapped weights can be paged in and out.
            Holding::Frozen(WeightType::Auto) if has_kernels(device) => return Ok(()),
            Holding::Frozen(WeightType::Q8) => 1,
            Holding::Frozen(WeightType::Float(float)) if has_kernels(device) => float.bytes(),
            _ => 4,
        };
        let needed = (self.parameters() as u64).saturating_mul(bytes_each as u64);
        let available = available_memory();
        if needed > available {
            let count = self.parameters();
            let needed = size(needed);
            let available = size(available);
            return Err(Error::Device(format!(
                "{count} parameters need {needed}, but {available} of memory is free"
            )));
        }
        Ok(())
    }
}
