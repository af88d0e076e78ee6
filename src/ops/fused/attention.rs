//! Attention, by the backend's own kernel or by its steps for the portable path.

use burn::tensor::Tensor;

use crate::device::scratch_limit;
use crate::kernels::fused::{Attention, Fused};
use crate::kernels::visible::Visible;
use crate::ops::autodiff::{Link, record_tensors};
use crate::ops::block_attention::{self, Plain};
use crate::ops::partial::Partial;

/// `inputs` are as for [`block_attention::attend`].
pub(in crate::ops) fn attend(
    kernels: &dyn Fused,
    inputs: [Tensor<4>; 3],
    visible: &Visible,
) -> Tensor<4> {
    let seq = inputs[0].dims()[1];
    let wants_gradients = inputs.iter().any(Tensor::is_tracked);
    match kernels.attention(seq, wants_gradients) {
        Attention::InBlocks(steps) => {
            let budget = scratch_limit(&inputs[0].device());
            block_attention::attend(inputs, visible, steps, budget)
        }
        Attention::Whole(kernel) => {
            let links = inputs.iter().map(Link::to).collect();
            let inputs = inputs.map(Tensor::without_autodiff);
            let (out, backward) = kernel.attend(inputs, visible, wants_gradients);
            record_tensors(links, out, move |grad| {
                let backward =
                    backward.expect("a result with no tracked input has no backward pass");
                backward(grad).map(|grad| Some(grad.into_dispatch())).into()
            })
        }
    }
}

/// [`attend`] over a part of the keys.
pub(in crate::ops) fn attend_part(
    kernels: &dyn Fused,
    inputs: [Tensor<4>; 3],
    visible: &Visible,
) -> Partial {
    let seq = inputs[0].dims()[1];
    let budget = scratch_limit(&inputs[0].device());
    let in_graph = inputs.iter().any(Tensor::is_autodiff);
    let steps = match kernels.attention(seq, in_graph) {
        Attention::InBlocks(steps) => steps,
        Attention::Whole(kernel) => {
            if !in_graph && let Some(results) = kernel.attend_part(inputs.clone(), visible) {
                return Partial::new(results);
            }
            &Plain
        }
    };
    block_attention::attend_part(inputs, visible, steps, budget)
}
