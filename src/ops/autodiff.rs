//! Puts a result that was computed outside Burn's graph into it, with a closure as its backward
//! pass.
#![allow(deprecated)] // ndarray and libtorch

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::{
    BalancedCheckpointing, CheckpointStrategy, NoCheckpointing,
};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::{Autodiff, Backend, BackendTensor, DispatchKindConversion, DispatchTensor};
use burn::tensor::{Device, Tensor};

use super::dispatch::fused_kernels;
use super::host::{Host, has_kernels};

/// The inputs of one node of the graph.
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

    pub(super) fn is_autodiff(&self) -> bool {
        self.tensor.is_some()
    }

    pub(super) fn is_tracked(&self) -> bool {
        self.shape.is_some()
    }
}

/// False on a backend that no feature of ours names. Burn must then differentiate by itself.
pub(super) fn can_record(device: &Device) -> bool {
    has_kernels(device) || fused_kernels(device).is_some()
}

/// Makes a CPU kernel's `output` a function of `inputs`.
///
/// `backward` is given the output's gradient. It returns one gradient per input, in order. It may
/// leave out the last ones, and give some that are not needed.
pub(super) fn record<const D: usize, const N: usize>(
    inputs: [Link; N],
    output: Tensor<D>,
    backward: impl FnOnce(&[f32]) -> Vec<Option<Vec<f32>>> + Send + 'static,
) -> Tensor<D> {
    if !inputs.iter().any(Link::is_autodiff) {
        return output;
    }
    let device = output.device();
    let shapes = inputs.each_ref().map(|link| link.shape.clone());
    record_any_rank(inputs.into(), output, move |grad| {
        let grads = backward(&Host::take(grad));
        let to_tensor = |(grad, shape): (Option<Vec<f32>>, Option<Vec<usize>>)| {
            let shape = shape?;
            Some(erased(Host::new(grad?, &shape, &device), shape.len()))
        };
        grads.into_iter().zip(shapes).map(to_tensor).collect()
    })
}

/// [`record`] for any device that [can](can_record), with tensors in place of slices.
pub(super) fn record_tensors<const D: usize, const G: usize>(
    inputs: Vec<Link>,
    output: Tensor<D>,
    backward: impl FnOnce(Tensor<D>) -> Vec<Option<Tensor<G>>> + Send + 'static,
) -> Tensor<D> {
    record_any_rank(inputs, output, |grad| {
        let grads = backward(grad).into_iter();
        grads.map(|grad| grad.map(Tensor::into_dispatch)).collect()
    })
}

/// [`record_tensors`] for several outputs. `backward` runs once, with the gradient of each, which is
/// zeros for an output that went unused.
pub(super) fn record_outputs(
    inputs: Vec<Link>,
    outputs: Vec<Tensor<2>>,
    backward: impl FnOnce(Vec<Tensor<2>>) -> Vec<Option<Tensor<2>>> + Send + 'static,
) -> Vec<Tensor<2>> {
    if !inputs.iter().any(Link::is_autodiff) {
        return outputs;
    }
    // A node has one output. So each output gets a node that only sends its gradient on, and they all
    // have one parent, which runs after them.
    let (send, receive) = std::sync::mpsc::channel();
    let device = outputs[0].device();
    let placeholder = Tensor::<2>::zeros([1, 1], &device);
    let kinds = Vec::from_iter(outputs.iter().map(|out| (out.dims(), out.dtype())));
    let parent = record_tensors(inputs, placeholder.clone(), move |_| {
        let mut sent: HashMap<usize, Tensor<2>> = receive.try_iter().collect();
        let mut grads = Vec::new();
        for (index, (shape, dtype)) in kinds.into_iter().enumerate() {
            let zeros = || Tensor::zeros(shape, (&device, dtype));
            grads.push(sent.remove(&index).unwrap_or_else(zeros));
        }
        backward(grads)
    });
    let attach = |(index, output)| {
        let (send, placeholder) = (send.clone(), placeholder.clone());
        record_tensors(vec![Link::to(&parent)], output, move |grad| {
            send.send((index, grad)).expect("the parent runs later");
            vec![Some(placeholder)]
        })
    };
    outputs.into_iter().enumerate().map(attach).collect()
}

/// [`record_tensors`] for inputs of different ranks.
pub(super) fn record_any_rank<const D: usize>(
    inputs: Vec<Link>,
    output: Tensor<D>,
    backward: impl FnOnce(Tensor<D>) -> Vec<Option<DispatchTensor>> + Send + 'static,
) -> Tensor<D> {
    if !inputs.iter().any(Link::is_autodiff) {
        return output;
    }
    let tracked = Vec::from_iter(inputs.iter().map(Link::is_tracked));
    let on_tensors = move |grad| {
        let mut grads = backward(Tensor::from_dispatch(grad)).into_iter();
        let needed = |tracked| grads.next().flatten().filter(|_| tracked);
        tracked.into_iter().map(needed).collect()
    };
    attach_chain(inputs, output, Box::new(on_tensors))
}

/// Inputs beyond a node's own go to a further node behind it, which runs later and hands out their
/// gradients.
fn attach_chain<const D: usize>(
    mut inputs: Vec<Link>,
    output: Tensor<D>,
    backward: BackwardFn,
) -> Tensor<D> {
    if inputs.len() <= INPUTS {
        return attach_node(&inputs, output, backward);
    }
    let (send, receive) = std::sync::mpsc::channel();
    let hand_out = move |_| receive.try_recv().expect("the node before has run");
    let behind = attach_chain(
        inputs.split_off(INPUTS - 1),
        output.clone(),
        Box::new(hand_out),
    );
    let is_tracked = behind.is_tracked();
    inputs.push(Link::to(&behind));
    let first = move |grad: DispatchTensor| {
        let mut grads = backward(grad.clone());
        // With no tracked input behind, nothing receives.
        let _ = send.send(grads.split_off(INPUTS - 1));
        grads.push(is_tracked.then_some(grad));
        grads
    };
    attach_node(&inputs, output, Box::new(first))
}

fn attach_node<const D: usize>(
    inputs: &[Link],
    output: Tensor<D>,
    backward: BackwardFn,
) -> Tensor<D> {
    let tracked = |link: &Link| link.tensor.clone().filter(|_| link.is_tracked());
    let any = || inputs.iter().find_map(|link| link.tensor.clone());
    let Some(anchor) = inputs.iter().find_map(tracked).or_else(any) else {
        return output;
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
    let attached = ways.find_map(|attach| attach(&parents, &output, &step));
    Tensor::from_dispatch(attached.expect("the inputs are on one device"))
}

const BACKENDS: &[[Attach; 2]] = &[
    #[cfg(feature = "flex")]
    ways::<burn::backend::Flex>(),
    #[cfg(feature = "ndarray")]
    ways::<burn::backend::NdArray>(),
    #[cfg(feature = "tch")]
    ways::<burn::backend::LibTorch>(),
    #[cfg(feature = "cube")]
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
