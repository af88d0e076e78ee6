//! Each kernel against its reference implementation, in values and gradients, on the same random
//! inputs.

mod cases;
#[cfg(any(feature = "flex", feature = "ndarray"))]
mod cpu;
#[cfg(any(feature = "cube", feature = "tch"))]
mod fused;

use burn::tensor::{Device, Gradients, Tensor};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use self::cases::CAUSAL;
use super::head::Scoring;
use super::*;
use crate::Backend;
use crate::kernels::fused::cast;
use crate::quant::{FloatType, RawTensor, WeightType};

const WEIGHT_TYPES: [Option<WeightType>; 6] = [
    None,
    Some(WeightType::Auto),
    Some(WeightType::Float(FloatType::Bf16)),
    Some(WeightType::Float(FloatType::F16)),
    Some(WeightType::Q8),
    Some(WeightType::Q4),
];

type ReadGradient = Box<dyn Fn(&Gradients) -> Vec<f32>>;

/// The same random inputs for the kernel and the reference implementation.
struct Inputs {
    uses_kernels: bool,
    compute_dtype: ComputeDtype,
    generator: ChaCha8Rng,
    device: Device,
    leaves: Vec<ReadGradient>,
}

impl Inputs {
    /// The result of `op`, and the gradient of each of its inputs.
    fn run<const D: usize>(
        uses_kernels: bool,
        compute_dtype: ComputeDtype,
        device: &Device,
        op: impl Fn(&mut Self) -> Tensor<D>,
    ) -> Vec<Vec<f32>> {
        let mut inputs = Self {
            uses_kernels,
            compute_dtype,
            generator: ChaCha8Rng::seed_from_u64(1),
            device: device.clone(),
            leaves: Vec::new(),
        };
        let out = to_f32(op(&mut inputs));
        let mut results = vec![Host::read(&out).to_vec()];
        if !inputs.leaves.is_empty() {
            let grads = (inputs.plain(out.dims()) * out).backward();
            results.extend(inputs.leaves.iter().map(|read| read(&grads)));
        }
        results
    }

    fn pick<F>(&self, kernel: F, reference: F) -> F {
        if self.uses_kernels { kernel } else { reference }
    }

    fn plain<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        let values = (0..shape.iter().product())
            .map(|_| self.generator.random_range(-1.5..1.5))
            .collect();
        upload(values, shape, &self.device)
    }

    fn track<const D: usize>(&mut self, leaf: Tensor<D>) {
        self.leaves.push(Box::new(move |grads| {
            Host::take(leaf.grad(grads).unwrap()).to_vec()
        }));
    }

    fn tensor<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        let leaf = self.plain(shape).autodiff().require_grad();
        self.track(leaf.clone());
        leaf
    }

    /// Trainable, or frozen in the given type.
    fn weight(&mut self, shape: [usize; 2], weight_type: Option<WeightType>) -> Weight {
        let stored = RawTensor::from_f32(Host::take(self.plain(shape)).to_vec(), shape.to_vec());
        let mut weight = match weight_type {
            Some(weight_type) => Weight::frozen(stored, weight_type, &self.device).unwrap(),
            None => {
                let weight = Weight::trainable(&stored, &self.device.clone().autodiff());
                weight
                    .shards()
                    .into_iter()
                    .for_each(|shard| self.track(shard));
                weight
            }
        };
        weight.set_compute_dtype(self.compute_dtype);
        weight
    }

    /// `x` in the type of the matmuls, as one op hands it to the next.
    fn rounded<const D: usize>(&self, x: Tensor<D>) -> Tensor<D> {
        cast(x, matmul_dtype(self.compute_dtype, &self.device))
    }

    fn activations<const D: usize>(&mut self, shape: [usize; D]) -> Tensor<D> {
        let x = self.tensor(shape);
        self.rounded(x)
    }

    fn gain(&mut self, width: usize, offset: f32, epsilon: f32) -> Norm {
        let gain = self.tensor([width]);
        Norm {
            gain,
            offset,
            epsilon,
        }
    }

    fn ids(&mut self, count: usize, below: usize) -> Vec<u32> {
        (0..count)
            .map(|_| self.generator.random_range(0..below as u32))
            .collect()
    }
}

/// `tolerance` is relative to each result's largest value, or to 1.
#[track_caller]
fn assert_near(found: &[Vec<f32>], expected: &[Vec<f32>], tolerance: f32, name: &str) {
    assert_eq!(found.len(), expected.len(), "{name}");
    for (part, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert_eq!(found.len(), expected.len(), "{name}, result {part}");
        let scale = expected.iter().fold(1.0, |top, value| value.abs().max(top));
        for (i, (a, b)) in found.iter().zip(expected).enumerate() {
            assert!(
                (a - b).abs() < tolerance * scale,
                "{name}, result {part}, [{i}]: {a} is not {b}"
            );
        }
    }
}

#[test]
fn attention_in_plain_blocks_has_burns_own_gradients_on_every_backend() {
    for backend in Backend::compiled() {
        let device = backend.open().unwrap().device;
        let [blocks, whole] = [true, false].map(|in_blocks| {
            Inputs::run(false, ComputeDtype::F32, &device, |with| {
                let inputs =
                    with.attention_inputs([2, 8, 2, 3, 12], [5, 7], CAUSAL, Inputs::tensor);
                if !in_blocks {
                    return with.attend(inputs);
                }
                let (queries, keys, visible) = inputs;
                let [keys, values] = keys.by_head();
                let steps = &block_attention::Plain;
                block_attention::attend([queries, keys, values], &visible, steps, 640, false).out
            })
        });
        assert_near(&blocks, &whole, 1e-5, &backend.to_string());
    }
}
