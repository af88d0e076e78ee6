//! RoPE. One launch rotates queries and keys, and one unit takes one value of each.

use burn::tensor::Tensor;
use burn_cubecl::cubecl;
use cubecl::prelude::*;

use super::bridge::Buffer;
use super::units::{cube_dim, units};
use crate::kernels::fused::DeviceRotation;

/// One tensor of a launch, and its result.
#[derive(CubeLaunch, CubeType)]
struct Heads<F: Float> {
    x: Box<[F]>,
    out: Box<[F]>,
    len: usize,
    count: usize,
}

#[derive(CubeLaunch, CubeType)]
struct Table {
    cos: Box<[f32]>,
    sin: Box<[f32]>,
    /// 1, or the size of the batch.
    rows: usize,
    seq: usize,
    rotary_dim: usize,
    /// 1 to rotate forward, and -1 to rotate back.
    direction: f32,
}

#[cube(launch)]
fn rotate_values<F: Float>(
    tensors: &mut Sequence<Heads<F>>,
    table: &Table,
    dim: usize,
    #[comptime] interleaved: bool,
    #[comptime] heads_first: bool,
    #[define(F)] _element: ElemType,
) {
    let at = ABSOLUTE_POS;
    let vector = at / dim;
    let col = at % dim;
    let partner_col = if interleaved {
        col ^ 1
    } else {
        (col + table.rotary_dim / 2) % table.rotary_dim
    };
    #[unroll]
    for index in 0..tensors.len() {
        let heads = tensors.index_mut(index);
        if at < heads.len {
            let mut value = f32::cast_from(heads.x[at]);
            if col < table.rotary_dim {
                let row = vector / (heads.count * table.seq) % table.rows;
                let token = if heads_first {
                    vector
                } else {
                    vector / heads.count
                } % table.seq;
                let angle = (row * table.seq + token) * table.rotary_dim + col;
                let partner = f32::cast_from(heads.x[vector * dim + partner_col]);
                value = value * table.cos[angle] + partner * table.sin[angle] * table.direction;
            }
            heads.out[at] = F::cast_from(value);
        }
    }
}

/// The tensors have one type, and differ only in their number of heads.
pub(super) fn rotate(tensors: Vec<Tensor<4>>, rotation: &DeviceRotation) -> Vec<Tensor<4>> {
    let dim = tensors[0].dims()[3];
    let mut all = SequenceArg::new();
    let mut outputs = Vec::new();
    let mut longest = 0;
    for x in tensors {
        let shape = x.dims();
        let dtype = x.dtype();
        let len = shape.iter().product();
        let count = if rotation.heads_first {
            shape[1]
        } else {
            shape[2]
        };
        let x = Buffer::new(x);
        let out = x.empty(shape, dtype);
        all.push(HeadsLaunch::new(x.arg(), out.arg(), len, count));
        outputs.push(out);
        longest = len.max(longest);
    }
    let [rows, seq, rotary_dim] = rotation.cos.dims();
    let [cos, sin] = [&rotation.cos, &rotation.sin].map(|table| Buffer::new(table.clone()));
    let direction = if rotation.backward { -1.0 } else { 1.0 };
    rotate_values::launch(
        cos.client(),
        units(&cos, longest),
        cube_dim(),
        all,
        TableLaunch::new(cos.arg(), sin.arg(), rows, seq, rotary_dim, direction),
        dim,
        rotation.interleaved,
        rotation.heads_first,
        outputs[0].element(),
    );
    outputs.into_iter().map(Buffer::into_tensor).collect()
}
