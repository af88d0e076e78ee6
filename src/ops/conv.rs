//! A causal, depthwise convolution: each channel is a weighted sum of its last few values.

use burn::tensor::Tensor;
use burn::tensor::activation::silu;

use super::autodiff::{Link, record};
use super::host::{Host, has_kernels, to_f32, upload};
use super::saved::Saved;
use crate::kernels::cpu::conv::CausalConv;
use crate::kernels::cpu::gemm::ComputeDtype;

pub(crate) struct Conv {
    /// `[taps, channels]`. The last tap weighs the current token.
    pub(crate) filter: Tensor<2>,
    /// Whether SiLU is applied to the result.
    pub(crate) silu: bool,
    /// It decides only how the CPU kernel keeps its input for the backward pass.
    pub(crate) compute_dtype: ComputeDtype,
}

/// `x` and the result are `[tokens, channels]`, and `history` holds the `taps - 1` rows before `x`.
pub(crate) fn causal_conv(history: Tensor<2>, x: Tensor<2>, conv: Conv) -> Tensor<2> {
    if has_kernels(&x.device()) {
        kernel(history, x, conv)
    } else {
        reference(history, x, conv)
    }
}

pub(super) fn reference(history: Tensor<2>, x: Tensor<2>, conv: Conv) -> Tensor<2> {
    let tokens = x.dims()[0];
    let input = Tensor::cat(vec![history, to_f32(x)], 0);
    let taps = conv.filter.split(1, 0).into_iter().enumerate();
    let terms = taps.map(|(tap, weights)| input.clone().narrow(0, tap, tokens) * weights);
    let sum = terms.reduce(Tensor::add).expect("a filter has taps");
    if conv.silu { silu(sum) } else { sum }
}

fn kernel(history: Tensor<2>, x: Tensor<2>, conv: Conv) -> Tensor<2> {
    let links = [&history, &x, &conv.filter].map(Link::to);
    let wants_filter = links[2].is_tracked();
    let [tokens, channels] = x.dims();
    let device = x.device();
    let [history, x, filter] = [history, x, conv.filter].map(Host::take);
    let forward = CausalConv {
        channels,
        filter: &filter,
        history: &history,
        x: &x,
        silu: conv.silu,
    };
    let out = upload(forward.forward(), [tokens, channels], &device);
    let is_tracked = links.iter().any(Link::is_tracked);
    let saved = is_tracked.then(|| Saved::new(x, channels, conv.compute_dtype.for_floats()));
    record(links, out, move |grad| {
        let x = saved.expect("a result with no tracked input has no backward pass");
        let backward = CausalConv {
            channels,
            filter: &filter,
            history: &history,
            x: &x.to_f32(),
            silu: conv.silu,
        };
        backward.backward(grad, wants_filter).into()
    })
}
