//! libtorch's fused and in-place operations, by calls that are the same on CPU, CUDA and MPS.
#![allow(deprecated)] // Burn's libtorch backend

mod attention;
mod bridge;
mod matmul;
mod rows;
#[cfg(any(feature = "text", test))]
mod update;

use burn::tensor::{Tensor, s};

use self::bridge::{Operand, wrap};
use super::fused::{Attention, DeviceRotation, Fused, cast};

pub(crate) struct Torch;

impl Fused for Torch {
    fn rotate(&self, tensors: Vec<Tensor<4>>, rotation: &DeviceRotation) -> Vec<Tensor<4>> {
        let rotate = |x| wrap(rows::rotate(&Operand::new(x), rotation));
        tensors.into_iter().map(rotate).collect()
    }

    fn append(&self, caches: [Tensor<4>; 2], new: [Tensor<4>; 2], at: usize) -> [Tensor<4>; 2] {
        let [cached_keys, cached_values] = caches;
        let [keys, values] = new;
        let end = at + keys.dims()[1];
        [(cached_keys, keys), (cached_values, values)].map(|(cache, new)| {
            let new = cast(new, cache.dtype()).swap_dims(1, 2);
            cache.slice_assign(s![.., .., at..end, ..], new)
        })
    }

    fn attention(&self, _seq: usize, _wants_gradients: bool) -> Attention<'_> {
        Attention::Whole(self)
    }
}
