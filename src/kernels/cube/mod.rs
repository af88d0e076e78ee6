//! Kernels in CubeCL, which compiles them for wgpu, CUDA, ROCm and Metal.
//!
//! They cover the memory-bound ops. Matmuls of many tokens stay with Burn, which tunes them on the
//! GPU at hand. In CubeCL's words, a *unit* is a thread, and a *cube* a workgroup or block.
// A kernel's buffers are its arguments, and CubeCL has no iterators.
#![allow(clippy::too_many_arguments, clippy::needless_range_loop)]

mod bridge;
mod cache;
mod decode;
mod formats;
mod gate;
mod loss;
mod matmul;
mod norm;
mod rotate;
mod softmax;
mod units;
#[cfg(any(feature = "text", test))]
mod update;

use burn::tensor::Tensor;

use super::fused::{Attention, DeviceRotation, FEW_TOKENS, Fused, JointAttention};

pub(crate) struct Cube;

impl Fused for Cube {
    fn rotate(&self, tensors: Vec<Tensor<4>>, rotation: &DeviceRotation) -> Vec<Tensor<4>> {
        rotate::rotate(tensors, rotation)
    }

    fn append(&self, caches: [Tensor<4>; 2], new: [Tensor<4>; 2], at: usize) -> [Tensor<4>; 2] {
        cache::append(caches, new, at)
    }

    fn attention(&self, seq: usize, wants_gradients: bool) -> Attention<'_> {
        if seq <= FEW_TOKENS && !wants_gradients {
            Attention::Whole(&decode::Decode)
        } else {
            Attention::InBlocks(&softmax::Steps)
        }
    }

    fn joint_attention(&self) -> Option<&dyn JointAttention> {
        Some(&decode::Decode)
    }
}
