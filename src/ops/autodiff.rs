//! Puts a result that was computed outside Burn's graph into it, with a closure as its backward
//! pass.
#![allow(deprecated)] // ndarray and libtorch

use std::sync::{Arc, Mutex};

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::{
    BalancedCheckpointing, CheckpointStrategy, NoCheckpointing,
};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::{Autodiff, Backend, BackendTensor, DispatchKindConversion, DispatchTensor};
use burn::tensor::Tensor;

use super::host::Host;

/// The most tensors that a kernel differentiates.
const INPUTS: usize = 4;

/// From the output's gradient to one gradient per input, in order. An input that is not tracked
/// needs none.
type BackwardFn = Box<dyn FnOnce(DispatchTensor) -> Vec<Option<DispatchTensor>> + Send>;

/// An input's place in the graph, if it has one.
#[derive(Default)]
pub(super) struct Link {
    tensor: Option<DispatchTensor>,
    /// The input's shape, if it needs a gradient.
    shape: Option<Vec<usize>>,
}

impl Link {
    pub(super) fn to<const D: usize>(tensor: &Tensor<D>) -> Self {
        Self {
            tensor: tensor.is_autodiff().then(|| tensor.clone().into_dispatch()),
            shape: tensor.is_tracked().then(|| tensor.dims().to_vec()),
        }
    }

    pub(super) fn is_tracked(&self) -> bool {
        self.shape.is_some()
    }
}

/// Makes a CPU kernel's `output` a function of `inputs`.
///
/// `backward` is given the output's gradient. It returns one gradient per input, in order, where
/// that is tracked.
pub(super) fn record<const D: usize, const N: usize>(
    inputs: [Link; N],
    output: Tensor<D>,
    backward: impl FnOnce(&[f32]) -> Vec<Option<Vec<f32>>> + Send + 'static,
) -> Tensor<D> {
    if inputs.iter().all(|link| link.tensor.is_none()) {
        return output;
    }
    let device = output.device();
    let shapes = inputs.each_ref().map(|link| link.shape.clone());
    let on_slices = move |grad| {
        let grads = backward(&Host::take(Tensor::<D>::from_dispatch(grad)));
        let to_tensor = |(grad, shape): (Option<Vec<f32>>, Option<Vec<usize>>)| {
            let shape = shape?;
            Some(erased(Host::new(grad?, &shape, &device), shape.len()))
        };
        grads.into_iter().zip(shapes).map(to_tensor).collect()
    };
    attach_to_graph(&inputs, output, Box::new(on_slices)).expect("the inputs are on one CPU device")
}

/// [`record`] for any device, with matrices in place of slices. `None` on a backend that no feature
/// of ours names.
pub(super) fn record_matrices<const N: usize>(
    inputs: [Link; N],
    output: Tensor<2>,
    backward: impl FnOnce(Tensor<2>) -> [Option<Tensor<2>>; N] + Send + 'static,
) -> Option<Tensor<2>> {
    let on_matrices = move |grad| {
        let grads = backward(Tensor::from_dispatch(grad));
        grads.map(|grad| grad.map(Tensor::into_dispatch)).into()
    };
    attach_to_graph(&inputs, output, Box::new(on_matrices))
}

fn attach_to_graph<const D: usize, const N: usize>(
    inputs: &[Link; N],
    output: Tensor<D>,
    backward: BackwardFn,
) -> Option<Tensor<D>> {
    const { assert!(N <= INPUTS) };
    let tracked = |link: &Link| link.tensor.clone().filter(|_| link.is_tracked());
    let any = || inputs.iter().find_map(|link| link.tensor.clone());
    let Some(anchor) = inputs.iter().find_map(tracked).or_else(any) else {
        return Some(output);
    };
    // Burn wants a fixed number of parents. Spare places repeat one that exists, and are given no
    // gradient.
    let parents = std::array::from_fn(|i| {
        inputs
            .get(i)
            .and_then(tracked)
            .unwrap_or_else(|| anchor.clone())
    });
    let step = Step(Arc::new(Mutex::new(Some(backward))));
    let output = output.into_dispatch();
    let mut ways = BACKENDS.iter().flatten();
    let attached = ways.find_map(|attach| attach(&parents, &output, &step))?;
    Some(Tensor::from_dispatch(attached))
}

const BACKENDS: &[[Attach; 2]] = &[
    #[cfg(feature = "flex")]
    ways::<burn::backend::Flex>(),
    #[cfg(feature = "ndarray")]
    ways::<burn::backend::NdArray>(),
    #[cfg(feature = "tch")]
    ways::<burn::backend::LibTorch>(),
    #[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm"))]
    ways::<burn::backend::Cube>(),
];

/// One way for each of Burn's checkpointing strategies.
const fn ways<B: Backend>() -> [Attach; 2]
where
    DispatchTensor: DispatchKindConversion<B>
        + DispatchKindConversion<Autodiff<B, NoCheckpointing>>
        + DispatchKindConversion<Autodiff<B, BalancedCheckpointing>>,
{
    [
        attach::<B, NoCheckpointing>,
        attach::<B, BalancedCheckpointing>,
    ]
}

type Attach = fn(&[DispatchTensor; INPUTS], &DispatchTensor, &Step) -> Option<DispatchTensor>;

fn attach<B: Backend, C: CheckpointStrategy>(
    parents: &[DispatchTensor; INPUTS],
    output: &DispatchTensor,
    step: &Step,
) -> Option<DispatchTensor>
where
    DispatchTensor: DispatchKindConversion<B> + DispatchKindConversion<Autodiff<B, C>>,
{
    let output = <DispatchTensor as DispatchKindConversion<B>>::try_into_backend(output.clone())
        .ok()?
        .float();
    let unwrap = <DispatchTensor as DispatchKindConversion<Autodiff<B, C>>>::try_into_backend;
    let parents = parents
        .iter()
        .map(|parent| Some(unwrap(parent.clone()).ok()?.float()))
        .collect::<Option<Vec<_>>>()?;
    let nodes = std::array::from_fn(|i| parents[i].node());
    let attached = match Backward::<B, INPUTS>::prepare::<C>(Kernel, nodes)
        .compute_bound()
        .stateful()
    {
        OpsKind::Tracked(node) => node.finish(step.clone(), output),
        OpsKind::UnTracked(node) => node.finish(output),
    };
    Some(
        <DispatchTensor as DispatchKindConversion<Autodiff<B, C>>>::from_backend(
            BackendTensor::Float(attached),
        ),
    )
}

/// Burn's state must be `Clone`, though a node runs once.
#[derive(Clone)]
struct Step(Arc<Mutex<Option<BackwardFn>>>);

impl std::fmt::Debug for Step {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Step")
    }
}

#[derive(Debug)]
struct Kernel;

impl<B: Backend> Backward<B, INPUTS> for Kernel
where
    DispatchTensor: DispatchKindConversion<B>,
{
    type State = Step;

    fn backward(self, ops: Ops<Step, INPUTS>, grads: &mut Gradients, _: &mut Checkpointer) {
        let backward = ops.state.0.lock().ok().and_then(|mut slot| slot.take());
        let backward = backward.expect("a node runs once");
        let grad = BackendTensor::<B>::Float(grads.consume::<B>(&ops.node));
        let results = backward(DispatchTensor::from_backend(grad));
        for (parent, result) in ops.parents.into_iter().zip(results) {
            if let (Some(parent), Some(result)) = (parent, result) {
                let grad = <DispatchTensor as DispatchKindConversion<B>>::try_into_backend(result);
                grads.register::<B>(parent.id, grad.expect("made on the same device").float());
            }
        }
    }
}

/// Kernels take tensors of rank 1, 2 and 4.
fn erased(host: Host, rank: usize) -> DispatchTensor {
    match rank {
        1 => host.into_tensor::<1>().into_dispatch(),
        2 => host.into_tensor::<2>().into_dispatch(),
        _ => host.into_tensor::<4>().into_dispatch(),
    }
}
