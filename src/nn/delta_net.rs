//! Qwen3.5's token mixer: linear attention by the gated delta rule.

use burn::config::Config;
use burn::module::Module;
use burn::tensor::activation::log_sigmoid;
use burn::tensor::{Device, Tensor};

use super::checks::{MAX_WIDTH, within};
use super::conv::CausalConv;
use super::linear::{Linear, project_all};
use super::mixer::{LayerState, TokenMixer};
use super::norm::{RmsNorm, check_norm};
use super::plan::BatchPlan;
use super::spec::{BlockSlot, Kind, Spec};
use super::state_dict::StateDict;
use crate::error::ensure;
use crate::ops::{self, Activation, DeltaHeads, DeltaInputs, Parameter};

const INPUTS: [BlockSlot; 4] = [
    BlockSlot::DeltaQkv,
    BlockSlot::DeltaGate,
    BlockSlot::DeltaBeta,
    BlockSlot::DeltaStep,
];

/// A new layer starts with this bias of its steps, and so forgets about 5% of its state at each token.
const FIRST_STEP_BIAS: f32 = -3.0;

/// Settings for a [`GatedDeltaNet`].
#[derive(Config, Debug, PartialEq)]
#[non_exhaustive]
pub struct GatedDeltaNetConfig {
    /// The size of each input and output vector.
    pub width: usize,
    /// The number of query and key heads.
    pub key_heads: usize,
    /// The size of one query or key head.
    pub key_dim: usize,
    /// The number of value heads, if more than `key_heads`. Consecutive ones then share a key head.
    pub value_heads: Option<usize>,
    /// The size of one value head, if not `key_dim`.
    pub value_dim: Option<usize>,
    /// How many tokens the convolution sees, the current one included.
    #[config(default = 4)]
    pub kernel_size: usize,
    /// The epsilon of the norm on each head's output.
    #[config(default = 1e-6)]
    pub norm_epsilon: f64,
}

/// A gated delta net (Yang, Kautz and Hatamizadeh), as in Qwen3.5.
///
/// Queries, keys and values pass a short causal convolution with SiLU, and the first two are scaled to a
/// length of 1. In place of a KV cache, each value head has a matrix `S`. A token decays it, moves what
/// it holds for the token's key towards the token's value, and reads it with the query:
///
/// ```text
/// S = decay * S
/// S = S + k (beta * (v - Sᵀk))ᵀ
/// output = norm(Sᵀq / sqrt(key_dim)) * silu(gate)
/// ```
///
/// Time and memory are linear in length.
///
/// ```
/// use burn::tensor::Tensor;
/// use rotary_lm::nn::{Block, FeedForwardConfig, GatedDeltaNetConfig};
/// use rotary_lm::{Backend, TokenLayout};
///
/// let device = Backend::Auto.open()?.device;
/// let mixer = GatedDeltaNetConfig::new(16, 2, 8).init(&device)?;
/// let block = Block::new(mixer, FeedForwardConfig::new(16, 48).init(&device)?)?;
/// let out = block.forward(Tensor::ones([2, 5, 16], &device), &TokenLayout::default(), None)?;
/// assert_eq!(out.dims(), [2, 5, 16]);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct GatedDeltaNet {
    /// Four projections: to the queries, keys and values side by side, to the output's gate, to the logit
    /// of each head's `beta`, and to each head's step.
    pub inputs: Vec<Linear>,
    pub(super) conv: CausalConv,
    /// A head's decay is `exp(-exp(log_rate) * softplus(step + step_bias))`.
    pub(super) log_rate: Parameter<1>,
    pub(super) step_bias: Parameter<1>,
    /// The norm on each head's output.
    pub norm: RmsNorm,
    /// The output projection.
    pub output: Linear,
    #[module(skip)]
    heads: DeltaHeads,
}

impl TokenMixer for GatedDeltaNet {
    fn mix(&self, x: Tensor<2>, plan: &BatchPlan, states: &mut [&mut LayerState]) -> Tensor<2> {
        let heads = self.heads;
        let tokens = x.dims()[0];
        let compute_dtype = self.output.weight.compute_dtype();
        let widths = std::array::from_fn(|index| self.inputs[index].outputs());
        let [qkv, gate, beta_logits, steps] =
            project_all(&self.inputs, x, widths, &plan.first_tokens);

        let inputs = [qkv, beta_logits, self.log_decays(steps)];
        let mixed = plan.scan(inputs, states, |[qkv, beta_logits, log_decays], state| {
            // The state is the convolution's, and then the matrices.
            let matrices = state.pop();
            let inputs = DeltaInputs {
                heads,
                qkv: self.conv.forward(qkv, state, true, compute_dtype),
                beta_logits,
                log_decays,
                state: matrices,
            };
            let [mixed, matrices] = ops::delta_rule(inputs, compute_dtype);
            state.push(matrices);
            mixed
        });

        let by_head = mixed.reshape([tokens * heads.value_heads, heads.value_dim]);
        let normed = self.norm.forward_rows(by_head);
        let normed = normed.reshape([tokens, heads.value_width()]);
        let gated = ops::gated(Activation::Silu, ops::to_f32(gate), normed, compute_dtype);
        self.output.forward_rows(gated, &plan.first_tokens)
    }
}

impl GatedDeltaNet {
    fn log_decays(&self, steps: Tensor<2>) -> Tensor<2> {
        let [log_rate, bias] = [&self.log_rate, &self.step_bias].map(|own| ops::to_f32(own.val()));
        // This is `-softplus(x)`, in a form that does not overflow.
        log_sigmoid(-(ops::to_f32(steps) + bias.unsqueeze())) * log_rate.exp().unsqueeze()
    }
}

impl GatedDeltaNetConfig {
    /// A trainable layer with random weights from the device's generator, uniform within
    /// `1 / sqrt(inputs)`.
    pub fn init(&self, device: &Device) -> crate::Result<GatedDeltaNet> {
        self.check()?;
        Ok(self.assemble(&mut StateDict::random(&self.specs(), device)))
    }

    pub(crate) fn heads(&self) -> DeltaHeads {
        DeltaHeads {
            key_heads: self.key_heads,
            value_heads: self.value_heads.unwrap_or(self.key_heads),
            key_dim: self.key_dim,
            value_dim: self.value_dim.unwrap_or(self.key_dim),
        }
    }

    pub(super) fn check(&self) -> crate::Result<()> {
        let heads = self.heads();
        within("the width", self.width, MAX_WIDTH)?;
        within(
            "the delta net's number of key heads",
            heads.key_heads,
            1 << 10,
        )?;
        within(
            "the delta net's number of value heads",
            heads.value_heads,
            1 << 10,
        )?;
        within("the delta net's key size", heads.key_dim, 1 << 10)?;
        within("the delta net's value size", heads.value_dim, 1 << 10)?;
        ensure!(
            heads.value_heads.is_multiple_of(heads.key_heads),
            "the delta net's {} value heads do not divide into {} key heads",
            heads.value_heads,
            heads.key_heads
        );
        CausalConv::check(self.kernel_size)?;
        check_norm(self.norm_epsilon, 0.0)
    }

    pub(super) fn specs(&self) -> Vec<Spec> {
        let heads = self.heads();
        let (qkv, values, count) = (heads.qkv_width(), heads.value_width(), heads.value_heads);
        let mut specs = Vec::new();
        for (slot, outputs) in INPUTS.into_iter().zip([qkv, values, count, count]) {
            specs.extend(Spec::linear(slot, [outputs, self.width], false));
        }
        specs.extend(CausalConv::specs(
            BlockSlot::DeltaConv,
            qkv,
            self.kernel_size,
            false,
        ));
        specs.extend([
            Spec::new(BlockSlot::DeltaLogRate, Kind::Vector, &[count], 0.0),
            Spec::new(
                BlockSlot::DeltaStepBias,
                Kind::Vector,
                &[count],
                FIRST_STEP_BIAS,
            ),
            Spec::gain(BlockSlot::DeltaNorm, heads.value_dim, 0.0),
        ]);
        specs.extend(Spec::linear(
            BlockSlot::DeltaOutput,
            [self.width, values],
            false,
        ));
        specs
    }

    pub(super) fn assemble(&self, tensors: &mut StateDict) -> GatedDeltaNet {
        const LISTED: &str = "the specs list it";
        GatedDeltaNet {
            inputs: tensors.linears(&INPUTS),
            conv: CausalConv::assemble(tensors, BlockSlot::DeltaConv),
            log_rate: tensors.vector(BlockSlot::DeltaLogRate).expect(LISTED),
            step_bias: tensors.vector(BlockSlot::DeltaStepBias).expect(LISTED),
            norm: tensors
                .norm(BlockSlot::DeltaNorm, self.norm_epsilon, 0.0)
                .expect(LISTED),
            output: tensors.linear(BlockSlot::DeltaOutput).expect(LISTED),
            heads: self.heads(),
        }
    }

    /// The values in the state of one sequence.
    #[cfg(feature = "text")]
    pub(super) fn state_len(&self) -> usize {
        let heads = self.heads();
        (self.kernel_size - 1) * heads.qkv_width() + heads.key_dim * heads.value_width()
    }
}
