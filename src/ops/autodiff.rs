//! Puts a kernel's result into Burn's graph, with a closure on slices as its backward pass.
#![allow(deprecated)] // ndarray
#![cfg_attr(
    not(any(feature = "flex", feature = "ndarray")),
    allow(dead_code, unused_imports)
)]

use std::sync::{Arc, Mutex};

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::{
    BalancedCheckpointing, CheckpointStrategy, NoCheckpointing,
};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::{Autodiff, Backend, BackendTensor, DispatchKindConversion, DispatchTensor};
use burn::tensor::{Device, Tensor};

use super::host::Host;

/// The most tensors that a kernel differentiates.
const INPUTS: usize = 4;

/// One gradient per input, in order. An input that is not tracked needs none.
pub(super) type Grads = Vec<Option<Vec<f32>>>;
type BackwardFn = Box<dyn FnOnce(&[f32]) -> Grads + Send>;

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

/// Makes `output` a function of `inputs`. `backward` is given the output's gradient.
pub(super) fn record<const D: usize, const N: usize>(
    inputs: [Link; N],
    output: Tensor<D>,
    backward: impl FnOnce(&[f32]) -> Grads + Send + 'static,
) -> Tensor<D> {
    const { assert!(N <= INPUTS) };
    let anchor = inputs
        .iter()
        .find(|link| link.is_tracked())
        .or(inputs.iter().find(|link| link.tensor.is_some()));
    let Some(anchor) = anchor.and_then(|link| link.tensor.clone()) else {
        return output;
    };
    let step = Step(Arc::new(Mutex::new(Some(Pending {
        backward: Box::new(backward),
        shapes: inputs.iter().map(|link| link.shape.clone()).collect(),
        device: output.device(),
    }))));
    // Burn wants a fixed number of parents. Spare places repeat one that exists, and are given no gradient.
    let tracked = |i: usize| {
        inputs
            .get(i)
            .filter(|link| link.is_tracked())
            .and_then(|link| link.tensor.clone())
    };
    let parents = std::array::from_fn(|i| tracked(i).unwrap_or_else(|| anchor.clone()));
    Tensor::from_dispatch(attach_on_any_backend(
        &parents,
        &output.into_dispatch(),
        &step,
    ))
}

fn attach_on_any_backend(
    parents: &[DispatchTensor; INPUTS],
    output: &DispatchTensor,
    step: &Step,
) -> DispatchTensor {
    let ways: &[Attach] = &[
        #[cfg(feature = "flex")]
        attach::<burn::backend::Flex, NoCheckpointing>,
        #[cfg(feature = "flex")]
        attach::<burn::backend::Flex, BalancedCheckpointing>,
        #[cfg(feature = "ndarray")]
        attach::<burn::backend::NdArray, NoCheckpointing>,
        #[cfg(feature = "ndarray")]
        attach::<burn::backend::NdArray, BalancedCheckpointing>,
    ];
    ways.iter()
        .find_map(|attach| attach(parents, output, step))
        .expect("the inputs are on one CPU device")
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

struct Pending {
    backward: BackwardFn,
    shapes: Vec<Option<Vec<usize>>>,
    device: Device,
}

/// Burn's state must be `Clone`, though a node runs once.
#[derive(Clone)]
struct Step(Arc<Mutex<Option<Pending>>>);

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
        let pending = ops
            .state
            .0
            .lock()
            .ok()
            .and_then(|mut pending| pending.take())
            .expect("a node runs once");
        let grad =
            DispatchTensor::from_backend(BackendTensor::<B>::Float(grads.consume::<B>(&ops.node)));
        let results = (pending.backward)(&Host::take(flattened(grad)));
        for ((parent, shape), result) in ops.parents.into_iter().zip(pending.shapes).zip(results) {
            if let (Some(parent), Some(shape), Some(result)) = (parent, shape, result) {
                let grad = erased(Host::new(result, &shape, &pending.device), shape.len());
                let grad = <DispatchTensor as DispatchKindConversion<B>>::try_into_backend(grad);
                grads.register::<B>(parent.id, grad.expect("made on the same device").float());
            }
        }
    }
}

/// Kernels take tensors of rank 1, 2 and 4.
fn flattened(tensor: DispatchTensor) -> Tensor<1> {
    match burn::backend::TensorMetadata::rank(&tensor) {
        1 => Tensor::from_dispatch(tensor),
        2 => Tensor::<2>::from_dispatch(tensor).flatten(0, 1),
        _ => Tensor::<4>::from_dispatch(tensor).flatten(0, 3),
    }
}

fn erased(host: Host, rank: usize) -> DispatchTensor {
    match rank {
        1 => host.into_tensor::<1>().into_dispatch(),
        2 => host.into_tensor::<2>().into_dispatch(),
        _ => host.into_tensor::<4>().into_dispatch(),
    }
}
