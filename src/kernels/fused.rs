//! What libtorch and the CubeCL backends each supply: steps on tensors that stay on the device.
//!
//! Every tensor here is outside Burn's graph. `ops` puts the steps together and records their
//! backward passes, once for both.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{DType, Device, Int, Tensor};
use serde::{Deserialize, Serialize};

#[cfg(any(feature = "text", test))]
use super::cpu::update::AdamStep;
use super::visible::{QueryBlock, Visible};
use crate::quant::{Format, RawTensor};

/// Up to this many tokens of a sequence are decoded, and more are a prompt.
pub(crate) const FEW_TOKENS: usize = 8;

/// A backend's own kernels. Sums, norms, softmax and RoPE are computed in f32, whatever the types
/// of the tensors.
pub(crate) trait Fused: Storage + Matmuls + Norms + Gates + Losses + Updates + Sync {
    /// Rotates the pairs of each head of each tensor, which keeps its type.
    fn rotate(&self, tensors: Vec<Tensor<4>>, rotation: &DeviceRotation) -> Vec<Tensor<4>>;

    /// Writes new keys and values, `[batch, seq, heads, dim]`, into their caches,
    /// `[batch, heads, capacity, dim]`, from position `at`.
    fn append(&self, caches: [Tensor<4>; 2], new: [Tensor<4>; 2], at: usize) -> [Tensor<4>; 2];

    /// How this backend attends with `seq` queries in a row.
    fn attention(&self, seq: usize, wants_gradients: bool) -> Attention<'_>;

    /// The kernel that decodes several sequences at once, if this backend has one.
    fn joint_attention(&self) -> Option<&dyn JointAttention> {
        None
    }
}

/// Frozen weights in the format that they were loaded in.
pub(crate) trait Storage {
    /// Whether [`Self::store`] takes this format.
    fn stores(&self, format: Format) -> bool;

    /// Puts some rows of a matrix on the device as they are. Those of a quantized one start at a
    /// strip.
    fn store(&self, raw: &Arc<RawTensor>, rows: Range<usize>, device: &Device) -> StoredRows;

    /// The values, in `dtype`.
    fn widen(&self, rows: &StoredRows, dtype: DType) -> Tensor<2>;

    /// The rows at `ids`, in f32.
    fn lookup(&self, rows: &StoredRows, ids: Tensor<1, Int>) -> Tensor<2>;
}

/// The matmuls of a linear layer.
pub(crate) trait Matmuls {
    /// The most tokens that count as few. A matmul of so few is bound by reading its weight.
    fn few_tokens(&self) -> usize;

    /// `x * shard^T` for each shard, where `x` has [few](Self::few_tokens) rows. `None` if
    /// [`Self::matmul`] serves as well.
    fn project_few(&self, x: &Tensor<2>, shards: &[Shard], types: Types) -> Option<Vec<Tensor<2>>>;

    /// `left * right`, which have one type, as `output`.
    fn matmul(&self, left: Tensor<2>, right: Tensor<2>, output: DType) -> Tensor<2>;

    /// The widest `output` that [`Self::matmul`] gives with no further pass.
    fn sum_type(&self, compute: DType) -> DType;

    /// `sum + left * right`, in the type of `sum`.
    fn matmul_add(&self, sum: Tensor<2>, left: Tensor<2>, right: Tensor<2>) -> Tensor<2>;
}

/// RMS norm, alone or with the residual sum.
pub(crate) trait Norms {
    /// The norm of f32 rows.
    fn rms_norm(&self, x: Tensor<2>, norm: &Norm) -> Tensor<2>;

    /// `x + y`, and its norm.
    fn add_and_norm(&self, x: Tensor<2>, y: Tensor<2>, norm: &Norm) -> [Tensor<2>; 2];

    /// `x`, plus the norm of `y`.
    fn norm_and_add(&self, x: Tensor<2>, y: Tensor<2>, norm: &Norm) -> Tensor<2>;

    /// The gradient of `x`, and that of the gain if it is wanted.
    fn rms_norm_backward(
        &self,
        x: Tensor<2>,
        norm: &Norm,
        grad: Tensor<2>,
        wants_gain: bool,
    ) -> (Tensor<2>, Option<Tensor<1>>);
}

/// The gated activation of a feed-forward layer.
pub(crate) trait Gates {
    /// `activation(gate) * up`, in the type that the two share.
    fn gated(&self, activation: Activation, gate: Tensor<2>, up: Tensor<2>) -> Tensor<2>;

    /// The gradients of the gate and of `up`.
    fn gated_backward(
        &self,
        activation: Activation,
        inputs: [Tensor<2>; 2],
        grad: Tensor<2>,
    ) -> [Tensor<2>; 2];
}

/// Cross-entropy over rows of logits.
pub(crate) trait Losses {
    /// The log-probability of each row's target.
    fn log_probs(&self, logits: Tensor<2>, targets: Tensor<1, Int>) -> Tensor<1>;

    /// [`Self::log_probs`], and the logits' gradient in `dtype`, for the sum of the
    /// log-probabilities times `weights`.
    fn log_probs_and_gradient(
        &self,
        logits: Tensor<2>,
        targets: Tensor<1, Int>,
        weights: Tensor<1>,
        dtype: DType,
    ) -> (Tensor<1>, Tensor<2>);

    /// The sum of a short vector.
    fn sum(&self, x: Tensor<1>) -> Tensor<1>;
}

/// The optimizer's passes over a parameter.
#[cfg(any(feature = "text", test))]
pub(crate) trait Updates {
    /// Steps the weight, the running mean and the running mean square, in place where nothing else
    /// holds them.
    fn adamw(&self, state: [Tensor<1>; 3], grad: Tensor<1>, step: AdamStep) -> [Tensor<1>; 3];

    /// A few values that add up to the sum of squares.
    fn partial_squares(&self, x: Tensor<1>) -> Tensor<1>;
}

/// A build without the trainer has no optimizer.
#[cfg(not(any(feature = "text", test)))]
pub(crate) trait Updates {}

#[cfg(not(any(feature = "text", test)))]
impl<T> Updates for T {}

/// Rows of a frozen matrix on a device, in the format that they were loaded in.
#[derive(Clone, Debug)]
pub(crate) struct StoredRows {
    /// Only the backend that stored it knows its layout.
    pub(super) data: Tensor<2>,
    pub(crate) shape: [usize; 2],
    /// On libtorch's CPU, `data` is this very memory.
    #[cfg_attr(not(feature = "cube"), allow(dead_code))]
    pub(super) source: Arc<RawTensor>,
}

/// A block of a weight's rows, small enough for one tensor.
#[derive(Clone)]
pub(crate) enum Shard {
    Dense(Tensor<2>),
    Stored(StoredRows),
}

impl Shard {
    pub(crate) fn shape(&self) -> [usize; 2] {
        match self {
            Self::Dense(tensor) => tensor.dims(),
            Self::Stored(rows) => rows.shape,
        }
    }

    /// The values in `dtype`. They must not outlive the shard, whose memory they may share.
    pub(crate) fn to_tensor(&self, kernels: &dyn Fused, dtype: DType) -> Tensor<2> {
        match self {
            Self::Dense(tensor) => cast(tensor.clone(), dtype),
            Self::Stored(rows) => kernels.widen(rows, dtype),
        }
    }
}

/// The types of a matmul.
#[derive(Clone, Copy)]
pub(crate) struct Types {
    /// What both sides may be rounded to.
    #[cfg_attr(not(feature = "tch"), allow(dead_code))]
    pub(crate) compute: DType,
    pub(crate) output: DType,
}

/// An RMS norm, which scales each column by `offset + gain`.
#[derive(Clone)]
pub(crate) struct Norm {
    pub(crate) gain: Tensor<1>,
    pub(crate) offset: f32,
    pub(crate) epsilon: f32,
}

impl Norm {
    /// What each column is scaled by.
    pub(crate) fn factors(self) -> Tensor<1> {
        if self.offset == 0.0 {
            self.gain
        } else {
            self.gain + self.offset
        }
    }
}

/// What a feed-forward network applies to its gate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Activation {
    /// `x * sigmoid(x)`, which makes the network SwiGLU.
    #[default]
    Silu,
    /// GELU in its tanh approximation, which makes the network GeGLU, as in Gemma.
    GeluTanh,
}

/// A rotation of `[batch, heads, seq, dim]` if `heads_first`, else of `[batch, seq, heads, dim]`.
#[derive(Clone)]
pub(crate) struct DeviceRotation {
    /// `[1 or batch, seq, rotary_dim]`, with a value for each rotated element.
    pub(crate) cos: Tensor<3>,
    /// As `cos`, and negated for the first element of a pair.
    pub(crate) sin: Tensor<3>,
    pub(crate) interleaved: bool,
    pub(crate) heads_first: bool,
    /// Rotates the other way, which gives the gradient.
    pub(crate) backward: bool,
}

/// A backend does all of attention, or only the steps that `ops::block_attention` takes.
#[cfg_attr(not(feature = "cube"), allow(dead_code))]
pub(crate) enum Attention<'a> {
    Whole(&'a dyn WholeAttention),
    InBlocks(&'static dyn BlockSteps),
}

/// From the output's gradient to those of the queries, the keys and the values.
pub(crate) type AttentionBackward = Box<dyn FnOnce(Tensor<4>) -> [Tensor<4>; 3] + Send>;

pub(crate) trait WholeAttention {
    /// The queries and the result are `[batch, seq, heads, dim]`, in one type. The keys and the
    /// values are `[batch, key_heads, keys, dim]`, in the type of the matmuls.
    fn attend(
        &self,
        inputs: [Tensor<4>; 3],
        visible: &Visible,
        wants_gradients: bool,
    ) -> (Tensor<4>, Option<AttentionBackward>);

    /// The result and each query's log-sum-exp, `[batch, seq, heads, 1]` in f32, with no backward
    /// pass. `None` if this device's kernel does not give the second.
    fn attend_part(&self, inputs: [Tensor<4>; 3], visible: &Visible) -> Option<[Tensor<4>; 2]>;
}

/// One sequence's KV cache, and the place of its new tokens in it.
#[cfg_attr(not(feature = "cube"), allow(dead_code))]
pub(crate) struct CacheRoom {
    /// The keys and the values, `[1, key_heads, capacity, dim]`.
    pub(crate) stored: [Tensor<4>; 2],
    pub(crate) new: Range<usize>,
}

pub(crate) trait JointAttention {
    /// The queries, keys and values are `[1, tokens, heads, dim]`, with the tokens of each cache in turn.
    /// Adds those keys and values to the caches, and returns the result and the caches.
    fn append_and_attend(
        &self,
        inputs: [Tensor<4>; 3],
        caches: Vec<CacheRoom>,
        visible: &Visible,
    ) -> (Tensor<4>, Vec<[Tensor<4>; 2]>);
}

/// The steps of attention for one [`QueryBlock`]. Scores are in f32, and not yet scaled.
pub(crate) trait BlockSteps: Sync {
    /// `left * right`, which have one type, as `output`.
    fn matmul(&self, left: Tensor<4>, right: Tensor<4>, output: DType) -> Tensor<4>;

    /// The weights, and the log-sum-exp of each row, `[batch, key_heads, rows, 1]`.
    fn softmax(&self, scores: Tensor<4>, softmax: &Softmax) -> [Tensor<4>; 2];

    /// The weights again, and the scores' gradient.
    fn softmax_backward(
        &self,
        scores: Tensor<4>,
        log_sums: Tensor<4>,
        grad_weights: Tensor<4>,
        softmax: &Softmax,
    ) -> [Tensor<4>; 2];
}

/// A softmax over the keys that each query of a block sees.
pub(crate) struct Softmax<'a> {
    pub(crate) block: &'a QueryBlock,
    /// What the scores are multiplied by first.
    pub(crate) scale: f32,
    /// The type of the weights, and of the scores' gradient.
    pub(crate) dtype: DType,
}

pub(crate) fn cast<const D: usize>(tensor: Tensor<D>, dtype: DType) -> Tensor<D> {
    if tensor.dtype() == dtype {
        tensor
    } else {
        tensor.cast(dtype)
    }
}

/// `Tensor::cat`, which copies nothing where there is one part.
pub(crate) fn join<const D: usize>(mut parts: Vec<Tensor<D>>, axis: usize) -> Tensor<D> {
    if parts.len() == 1 {
        parts.remove(0)
    } else {
        Tensor::cat(parts, axis)
    }
}
