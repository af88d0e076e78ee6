//! Describing and building an attention layer.

use burn::config::Config;
use burn::module::Param;
use burn::tensor::{DType, Device, Distribution, Tensor};

use super::MultiHeadAttention;
use super::parts::{Part, Parts, Role, Slot, Spec};
use crate::error::{ensure, invalid};
use crate::ops::Weight;
use crate::rope::{RotaryEncoding, RotaryEncodingConfig};

/// Settings for a [`MultiHeadAttention`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct MultiHeadAttentionConfig {
    /// The size of each input and output vector.
    pub width: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads, if fewer than `heads`. 1 is multi-query attention.
    pub key_heads: Option<usize>,
    /// The size of one head, if not `width / heads`.
    pub head_dim: Option<usize>,
    /// Whether the query, key and value projections have biases.
    #[config(default = false)]
    pub qkv_bias: bool,
    /// Whether the output projection has a bias.
    #[config(default = false)]
    pub output_bias: bool,
    /// The epsilon of an RMS norm on each query and key head, if there is one.
    pub qk_norm: Option<f64>,
    /// False lets every token see the tokens after it, as in an encoder.
    #[config(default = true)]
    pub causal: bool,
    /// A token sees only those less than this far away.
    pub window: Option<usize>,
    /// False leaves queries and keys unrotated.
    #[config(default = true)]
    pub rotary: bool,
    /// The rotation, if not the default one for this head size.
    pub rope: Option<RotaryEncodingConfig>,
}

/// Given weights for [`MultiHeadAttentionConfig::init_with`]. Matrices are `[out, in]`, as PyTorch keeps them.
#[derive(Clone, Debug)]
pub struct AttentionTensors {
    matrices: [Tensor<2>; 4],
    vectors: Vec<(Part, Tensor<1>)>,
}

const MATRICES: [Part; 4] = [Part::Query, Part::Key, Part::Value, Part::Output];

impl AttentionTensors {
    /// The four projections.
    pub fn new(query: Tensor<2>, key: Tensor<2>, value: Tensor<2>, output: Tensor<2>) -> Self {
        Self {
            matrices: [query, key, value, output],
            vectors: Vec::new(),
        }
    }

    /// The biases that `qkv_bias` calls for.
    pub fn with_qkv_bias(mut self, query: Tensor<1>, key: Tensor<1>, value: Tensor<1>) -> Self {
        self.vectors
            .extend(MATRICES.into_iter().zip([query, key, value]));
        self
    }

    /// The bias that `output_bias` calls for.
    pub fn with_output_bias(mut self, bias: Tensor<1>) -> Self {
        self.vectors.push((Part::Output, bias));
        self
    }

    /// The gains that `qk_norm` calls for.
    pub fn with_qk_norm(mut self, query: Tensor<1>, key: Tensor<1>) -> Self {
        self.vectors
            .extend([(Part::QueryNorm, query), (Part::KeyNorm, key)]);
        self
    }
}

impl MultiHeadAttentionConfig {
    /// A trainable layer with random weights from the device's generator, uniform within `1 / sqrt(inputs)`.
    pub fn init(&self, device: &Device) -> crate::Result<MultiHeadAttention> {
        self.check()?;
        let mut matrices = Vec::new();
        let mut vectors = Vec::new();
        for Spec { slot, role, shape } in self.specs(0, false) {
            let Slot::Block(_, part) = slot else { continue };
            match role {
                Role::Matrix => {
                    let bound = (shape[1] as f64).sqrt().recip();
                    matrices.push(Tensor::random(
                        shape,
                        Distribution::Uniform(-bound, bound),
                        device,
                    ));
                }
                Role::Bias => vectors.push((part, Tensor::zeros(shape, device))),
                Role::Gain => vectors.push((part, Tensor::ones(shape, device))),
            }
        }
        self.init_with(AttentionTensors {
            matrices: matrices.try_into().expect("four projections"),
            vectors,
        })
    }

    /// A trainable layer with the given weights, which must be those that the settings call for.
    pub fn init_with(&self, tensors: AttentionTensors) -> crate::Result<MultiHeadAttention> {
        self.check()?;
        let mut parts = Parts::default();
        let mut shapes = Vec::new();
        for (part, matrix) in MATRICES.into_iter().zip(tensors.matrices) {
            shapes.push((Slot::Block(0, part), matrix.dims().to_vec()));
            parts
                .matrices
                .insert(Slot::Block(0, part), Weight::from_tensor(matrix));
        }
        for (part, vector) in tensors.vectors {
            shapes.push((Slot::Block(0, part), vector.dims().to_vec()));
            parts.vectors.insert(
                Slot::Block(0, part),
                Param::from_tensor(vector.cast(DType::F32).detach()),
            );
        }
        let needed: Vec<_> = self
            .specs(0, false)
            .into_iter()
            .map(|spec| (spec.slot, spec.shape))
            .collect();
        let only_in = |these: &[(Slot, Vec<usize>)], those: &[(Slot, Vec<usize>)]| {
            let extra = these.iter().filter(|entry| !those.contains(entry));
            extra
                .map(|(slot, shape)| format!("{slot} {shape:?}"))
                .collect::<Vec<_>>()
                .join(", ")
        };
        let missing = only_in(&needed, &shapes);
        let unused = only_in(&shapes, &needed);
        if !missing.is_empty() || !unused.is_empty() {
            return Err(invalid!(
                "the weights do not fit the settings: needed ({missing}), given instead ({unused})"
            ));
        }
        let rope = self.rotary.then(|| self.rope_config().init()).transpose()?;
        Ok(self.assemble(0, &mut parts, rope))
    }

    pub(crate) fn key_head_count(&self) -> usize {
        self.key_heads.unwrap_or(self.heads)
    }

    pub(crate) fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.width / self.heads.max(1))
    }

    pub(crate) fn rope_config(&self) -> RotaryEncodingConfig {
        self.rope
            .clone()
            .unwrap_or_else(|| RotaryEncodingConfig::new(self.head_size()))
    }

    pub(crate) fn check(&self) -> crate::Result<()> {
        let width = self.width;
        let heads = self.heads;
        let key_heads = self.key_head_count();
        let dim = self.head_size();
        within("the width", width, 1 << 17)?;
        within("the number of heads", heads, 1 << 12)?;
        ensure!(
            self.head_dim.is_some() || width.is_multiple_of(heads),
            "a width of {width} does not divide into {heads} heads; give the head size"
        );
        within("the head size", dim, 1 << 12)?;
        ensure!(
            heads.is_multiple_of(key_heads),
            "{heads} query heads do not divide into {key_heads} key heads"
        );
        ensure!(
            self.window != Some(0),
            "a sliding window must hold at least one token"
        );
        ensure!(
            self.qk_norm.is_none_or(|epsilon| epsilon > 0.0),
            "the norm's epsilon must be above 0"
        );
        let rope = self.rope_config();
        ensure!(
            rope.head_dim == dim,
            "RoPE is set for heads of {}, but the heads have size {dim}",
            rope.head_dim
        );
        if self.rotary { rope.check() } else { Ok(()) }
    }

    /// The tensors of this layer in a given block.
    pub(super) fn specs(&self, block: usize, fused: bool) -> Vec<Spec> {
        let dim = self.head_size();
        let slot = |part| Slot::Block(block, part);
        let queries = self.heads * dim;
        let keys = self.key_head_count() * dim;
        let inputs = match fused {
            true => vec![(Part::Qkv, queries + 2 * keys)],
            false => vec![
                (Part::Query, queries),
                (Part::Key, keys),
                (Part::Value, keys),
            ],
        };
        let inputs = inputs
            .into_iter()
            .flat_map(|(part, n)| Spec::projection(slot(part), [n, self.width], self.qkv_bias));
        let output = Spec::projection(slot(Part::Output), [self.width, queries], self.output_bias);
        let norms = self
            .qk_norm
            .iter()
            .flat_map(|_| [Part::QueryNorm, Part::KeyNorm].map(|p| Spec::gain(slot(p), dim)));
        inputs.chain(output).chain(norms).collect()
    }

    pub(super) fn assemble(
        &self,
        block: usize,
        parts: &mut Parts,
        rope: Option<RotaryEncoding>,
    ) -> MultiHeadAttention {
        let slot = |part| Slot::Block(block, part);
        MultiHeadAttention {
            inputs: parts.projections(block, &[Part::Qkv, Part::Query, Part::Key, Part::Value]),
            output: parts.projection(slot(Part::Output)),
            query_norm: self
                .qk_norm
                .map(|epsilon| parts.norm(slot(Part::QueryNorm), epsilon)),
            key_norm: self
                .qk_norm
                .map(|epsilon| parts.norm(slot(Part::KeyNorm), epsilon)),
            rope,
            config: self.clone(),
        }
    }
}

/// Refuses a size that is zero or absurd, before anything is allocated for it.
pub(super) fn within(name: &str, value: usize, limit: usize) -> crate::Result<()> {
    ensure!(
        (1..=limit).contains(&value),
        "{name} must be from 1 to {limit}, not {value}"
    );
    Ok(())
}
