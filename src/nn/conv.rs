//! The causal convolution that both recurrent mixers start with.

use burn::module::Module;
use burn::tensor::Tensor;

use super::mixer::RecurrentState;
use super::spec::{BlockSlot, Kind, Spec};
use super::state_dict::StateDict;
use crate::error::{Result, ensure};
use crate::ops::{self, ComputeDtype, Conv, Parameter};

/// A depthwise convolution, in which each channel sees its own last few values.
#[derive(Module, Debug)]
pub(super) struct CausalConv {
    /// `[taps, channels]`. The last tap weighs the current token.
    filter: Parameter<2>,
    bias: Option<Parameter<1>>,
}

impl CausalConv {
    pub(super) fn check(kernel_size: usize) -> Result<()> {
        ensure!(
            (2..=64).contains(&kernel_size),
            "the convolution's kernel size must be from 2 to 64, not {kernel_size}"
        );
        Ok(())
    }

    /// The filter has the shape that PyTorch gives it.
    pub(super) fn specs(place: BlockSlot, channels: usize, taps: usize, bias: bool) -> Vec<Spec> {
        let mut specs = vec![Spec::new(place, Kind::Filter, &[channels, 1, taps], 0.0)];
        specs.extend(bias.then(|| Spec::new(place, Kind::Bias, &[channels], 0.0)));
        specs
    }

    pub(super) fn assemble(tensors: &mut StateDict, place: BlockSlot) -> Self {
        Self {
            filter: tensors.filter(place).expect("the specs list it"),
            bias: tensors.vector(place),
        }
    }

    /// The filter in the order of its spec, or the bias.
    pub(super) fn tensor(&self, kind: Kind) -> Option<Tensor<1>> {
        match kind {
            Kind::Filter => Some(self.filter.val().transpose().flatten(0, 1)),
            _ => self.bias.as_ref().map(|bias| bias.val()),
        }
    }

    /// Convolves the `[tokens, channels]` of one sequence. Its last inputs are the last entry of `state`.
    pub(super) fn forward(
        &self,
        x: Tensor<2>,
        state: &mut RecurrentState,
        silu: bool,
        compute_dtype: ComputeDtype,
    ) -> Tensor<2> {
        assert!(
            !silu || self.bias.is_none(),
            "the bias would come after the SiLU"
        );
        let filter = ops::to_f32(self.filter.val());
        let [taps, channels] = filter.dims();
        let x = ops::to_f32(x);
        let zeros = || Tensor::zeros([taps - 1, channels], &x.device());
        let history = state.pop().unwrap_or_else(zeros);
        state.push(last_rows(&history, &x));
        let conv = Conv {
            filter,
            silu,
            compute_dtype,
        };
        let out = ops::causal_conv(history, x, conv);
        match &self.bias {
            Some(bias) => out + ops::to_f32(bias.val()).unsqueeze(),
            None => out,
        }
    }
}

/// A copy of as many rows as `history` has, from the end of the two together.
fn last_rows(history: &Tensor<2>, x: &Tensor<2>) -> Tensor<2> {
    let count = history.dims()[0];
    let mut all = x.clone();
    if x.dims()[0] < count {
        all = ops::join_rows(vec![history.clone(), all]);
    }
    let end = all.dims()[0];
    ops::gather_rows(all, &(end - count..end).collect())
}
