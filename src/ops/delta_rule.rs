//! The gated delta rule, which `kernels::cpu::delta` defines, over the tokens of one sequence.

use burn::tensor::activation::sigmoid;
use burn::tensor::{Device, Tensor};

use super::autodiff::{Link, record_outputs};
use super::host::{Host, has_kernels, to_f32, upload};
use super::saved::Saved;
use super::split::{join_rows, split_rows};
use crate::kernels::cpu::delta::{DeltaHeads, DeltaRule, LENGTH_EPSILON};
use crate::kernels::cpu::gemm::ComputeDtype;
use crate::kernels::cpu::zeros;

/// The most tokens that the reference implementation takes at a time.
const CHUNK: usize = 64;
/// The reference implementation takes a smaller log of a decay as this. The decay is 0 in f32 either
/// way, and sums of such logs stay small enough to be subtracted.
const LEAST_LOG_DECAY: f32 = -30.0;

pub(crate) struct DeltaInputs {
    pub(crate) heads: DeltaHeads,
    /// `[tokens, qkv_width]`.
    pub(crate) qkv: Tensor<2>,
    /// These two are `[tokens, value_heads]`.
    pub(crate) beta_logits: Tensor<2>,
    pub(crate) log_decays: Tensor<2>,
    /// The state before the first token, unless that is all zeros.
    pub(crate) state: Option<Tensor<2>>,
}

/// The outputs, `[tokens, value_width]`, and the state after the last token. `compute_dtype` decides
/// only how the CPU kernel keeps `qkv` for the backward pass.
pub(crate) fn delta_rule(inputs: DeltaInputs, compute_dtype: ComputeDtype) -> [Tensor<2>; 2] {
    if has_kernels(&inputs.qkv.device()) {
        kernel(inputs, compute_dtype)
    } else {
        reference(inputs)
    }
}

pub(super) fn reference(inputs: DeltaInputs) -> [Tensor<2>; 2] {
    let heads = inputs.heads;
    let tokens = inputs.qkv.dims()[0];
    let device = inputs.qkv.device();
    let state = inputs.state;
    let state = state.unwrap_or_else(|| Tensor::zeros(heads.state_shape(), &device));
    let mut state = state.reshape([heads.value_heads, heads.key_dim, heads.value_dim]);

    let lengths = Vec::from_iter((0..tokens).step_by(CHUNK).map(|at| CHUNK.min(tokens - at)));
    let betas = sigmoid(to_f32(inputs.beta_logits));
    let log_decays = inputs.log_decays.clamp_min(LEAST_LOG_DECAY);
    let [qkv, betas, log_decays] = [inputs.qkv, betas, log_decays].map(|x| split_rows(x, &lengths));
    let mut outputs = Vec::new();
    for (qkv, betas, log_decays) in itertools::izip!(qkv, betas, log_decays) {
        let gates = [betas, log_decays].map(|gate| gate.transpose().unsqueeze_dim(2));
        let out;
        [out, state] = chunk(split_heads(qkv, heads), gates, state);
        outputs.push(out.swap_dims(0, 1).flatten(1, 2));
    }
    [join_rows(outputs), state.reshape(heads.state_shape())]
}

/// The normalized queries and keys, and the values, each `[value_heads, tokens, dim]`.
fn split_heads(qkv: Tensor<2>, heads: DeltaHeads) -> [Tensor<3>; 3] {
    let tokens = qkv.dims()[0];
    let part = |first: usize, count: usize, dim: usize| {
        let columns = qkv.clone().narrow(1, first, count * dim);
        columns.reshape([tokens, count, dim]).swap_dims(0, 1)
    };
    let [queries, keys] = [0, heads.key_width()].map(|first| {
        let x = part(first, heads.key_heads, heads.key_dim);
        let lengths = ((x.clone() * x.clone()).sum_dim(2) + LENGTH_EPSILON).sqrt();
        let repeated = (x / lengths)
            .unsqueeze_dim::<4>(1)
            .repeat_dim(1, heads.group());
        repeated.reshape([heads.value_heads, tokens, heads.key_dim])
    });
    let values = part(2 * heads.key_width(), heads.value_heads, heads.value_dim);
    [queries / (heads.key_dim as f32).sqrt(), keys, values]
}

/// The outputs and the next state, by the formulas in `kernels::cpu::delta::chunked`. The gates are
/// `[value_heads, tokens, 1]`.
fn chunk(
    [queries, keys, values]: [Tensor<3>; 3],
    [betas, log_decays]: [Tensor<3>; 2],
    state: Tensor<3>,
) -> [Tensor<3>; 2] {
    let len = keys.dims()[1];
    let device = keys.device();
    let lower = mask(len, &device, |row, col| col <= row);
    let summed = (log_decays.transpose() * lower.clone()).sum_dim(2);
    let decays = ((summed.clone() - summed.clone().transpose()) * lower.clone()).exp() * lower;
    let from_start = summed.exp();
    let to_end = decays.clone().narrow(1, len - 1, 1).transpose();

    let overlaps = keys.clone().matmul(keys.clone().transpose()) * decays.clone();
    let scores = queries.clone().matmul(keys.clone().transpose()) * decays;
    let errors = values - keys.clone().matmul(state.clone()) * from_start.clone();
    let updates = unit_lower_inverse(overlaps * betas.clone()).matmul(errors * betas);
    let outputs =
        queries.matmul(state.clone()) * from_start.clone() + scores.matmul(updates.clone());
    let written = (keys * to_end).transpose().matmul(updates);
    [outputs, state * from_start.narrow(1, len - 1, 1) + written]
}

/// The inverse of `I + L`, where `L` is the part of `matrices` below the diagonal. Each round joins the
/// inverses of neighbouring blocks on the diagonal, so their size doubles.
fn unit_lower_inverse(matrices: Tensor<3>) -> Tensor<3> {
    let [count, len, _] = matrices.dims();
    let device = matrices.device();
    let mut inverse = mask(len, &device, |row, col| row == col).repeat_dim(0, count);
    let mut size = 1;
    while size < len {
        let is_between =
            |row: usize, col: usize| row / size % 2 == 1 && col / size + 1 == row / size;
        let between = matrices.clone() * mask(len, &device, is_between);
        inverse = inverse.clone() - inverse.clone().matmul(between).matmul(inverse);
        size *= 2;
    }
    inverse
}

/// `[1, len, len]`, with ones where `is_set` and zeros elsewhere.
fn mask(len: usize, device: &Device, is_set: impl Fn(usize, usize) -> bool) -> Tensor<3> {
    let values = (0..len * len).map(|at| f32::from(is_set(at / len, at % len)));
    upload(values.collect(), [1, len, len], device)
}

fn kernel(inputs: DeltaInputs, compute_dtype: ComputeDtype) -> [Tensor<2>; 2] {
    let heads = inputs.heads;
    let device = inputs.qkv.device();
    let tokens = inputs.qkv.dims()[0];
    let tensors = [inputs.qkv, inputs.beta_logits, inputs.log_decays];
    let mut links = Vec::from_iter(tensors.iter().chain(&inputs.state).map(Link::to));
    links.resize_with(4, Link::default);
    let [qkv, beta_logits, log_decays] = tensors.map(Host::take);
    let rule = DeltaRule {
        heads,
        qkv: &qkv,
        beta_logits: &beta_logits,
        log_decays: &log_decays,
    };

    let state_shape = heads.state_shape();
    let zero_state = move || zeros(state_shape.iter().product());
    let is_tracked = links.iter().any(Link::is_tracked);
    let state = inputs.state.map(Host::take);
    let first_state = state.clone().filter(|_| is_tracked);
    let mut state = state.unwrap_or_else(|| Host::new(zero_state(), &state_shape, &device));
    let out = rule.forward(state.make_mut());
    let out = upload(out, [tokens, heads.value_width()], &device);

    let saved = is_tracked.then(|| Saved::new(qkv, heads.qkv_width(), compute_dtype.for_floats()));
    let outputs = record_outputs(links, vec![out, state.into_tensor()], move |grads| {
        let qkv = saved.expect("a result with no tracked input has no backward pass");
        let rule = DeltaRule {
            heads,
            qkv: &qkv.to_f32(),
            beta_logits: &beta_logits,
            log_decays: &log_decays,
        };
        let state = first_state.map_or_else(zero_state, |state| state.to_vec());
        let grads = rule.backward(&state, &Host::read(&grads[0]), &Host::read(&grads[1]));
        let gates = [tokens, heads.value_heads];
        let shapes = [[tokens, heads.qkv_width()], gates, gates, state_shape];
        let tensor = |(grad, shape)| Some(upload(grad, shape, &device));
        grads.into_iter().zip(shapes).map(tensor).collect()
    });
    outputs.try_into().expect("there are two")
}
