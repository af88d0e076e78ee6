//! RoPE, which rotates the pairs of each head by given angles.

use std::sync::{Arc, OnceLock};

use burn::tensor::{Device, Tensor};

use super::autodiff::{Link, record};
use super::dispatch::fused_kernels;
use super::fused;
use super::host::{Host, has_kernels, indices, to_f32, upload};
use crate::kernels::cpu::rotate::Rotation;
use crate::kernels::fused::{DeviceRotation, cast};

/// The angles of one forward pass, which every layer shares.
#[derive(Clone)]
pub(crate) struct Angles(Arc<CosSin>);

/// `[rows, seq, rotary_dim]`, with a value for each rotated element and the minus sign already in
/// `sin`.
struct CosSin {
    cos: Vec<f32>,
    sin: Vec<f32>,
    shape: [usize; 3],
    interleaved: bool,
    uploaded: OnceLock<[Tensor<3>; 2]>,
}

impl Angles {
    /// `fill` is given each token's index and writes its cosines and sines, one per pair.
    /// `rows` is 1 or the batch size.
    pub(crate) fn new(
        [rows, seq, pairs]: [usize; 3],
        interleaved: bool,
        mut fill: impl FnMut(usize, &mut [f32], &mut [f32]),
    ) -> Self {
        let rotary_dim = 2 * pairs;
        let mut cos = vec![0.0; rows * seq * rotary_dim];
        let mut sin = vec![0.0; rows * seq * rotary_dim];
        let mut pair_cos = vec![0.0; pairs];
        let mut pair_sin = vec![0.0; pairs];
        for (token, (cos, sin)) in cos
            .chunks_exact_mut(rotary_dim)
            .zip(sin.chunks_exact_mut(rotary_dim))
            .enumerate()
        {
            fill(token, &mut pair_cos, &mut pair_sin);
            for (pair, (&c, &s)) in pair_cos.iter().zip(&pair_sin).enumerate() {
                let (a, b) = if interleaved {
                    (2 * pair, 2 * pair + 1)
                } else {
                    (pair, pair + pairs)
                };
                cos[a] = c;
                cos[b] = c;
                sin[a] = -s;
                sin[b] = s;
            }
        }
        Self(Arc::new(CosSin {
            cos,
            sin,
            shape: [rows, seq, rotary_dim],
            interleaved,
            uploaded: OnceLock::new(),
        }))
    }

    /// The tokens of each of `parts` in turn. Each has one row.
    pub(crate) fn joined(parts: &[&Self]) -> Self {
        let tables = || parts.iter().map(|part| &*part.0);
        let seq = tables().map(|table| table.shape[1]).sum();
        Self(Arc::new(CosSin {
            cos: tables().flat_map(|table| &table.cos).copied().collect(),
            sin: tables().flat_map(|table| &table.sin).copied().collect(),
            shape: [1, seq, parts[0].0.shape[2]],
            interleaved: parts[0].0.interleaved,
            uploaded: OnceLock::new(),
        }))
    }

    /// Puts the angles on the device now, if [`rotate`] would.
    pub(crate) fn upload(&self, device: &Device) {
        if !has_kernels(device) {
            self.on_device(device);
        }
    }

    /// The cosines and the sines.
    fn on_device(&self, device: &Device) -> [Tensor<3>; 2] {
        let table = &*self.0;
        let both =
            || [&table.cos, &table.sin].map(|values| upload(values.clone(), table.shape, device));
        table.uploaded.get_or_init(both).clone()
    }

    fn check(&self, shape: [usize; 4], heads_first: bool) {
        let [rows, seq, rotary_dim] = self.0.shape;
        let fits = (rows == 1 || rows == shape[0])
            && seq == shape[1 + usize::from(heads_first)]
            && rotary_dim <= shape[3];
        assert!(
            fits,
            "positions for {rows} rows of {seq} tokens do not fit a tensor of shape {shape:?}"
        );
    }

    fn rotation(&self, shape: [usize; 4], heads_first: bool, backward: bool) -> Rotation<'_> {
        let table = &*self.0;
        Rotation {
            cos: &table.cos,
            sin: &table.sin,
            rotary_dim: table.shape[2],
            interleaved: table.interleaved,
            shape,
            heads_first,
            backward,
        }
    }
}

/// Rotates `[batch, heads, seq, dim]` if `heads_first`, else `[batch, seq, heads, dim]`. The
/// arithmetic is in f32.
pub(crate) fn rotate(x: Tensor<4>, angles: &Angles, heads_first: bool) -> Tensor<4> {
    let shape = x.dims();
    let dtype = x.dtype();
    if shape.contains(&0) {
        angles.check(shape, heads_first);
        return x;
    }
    let [out] = rotate_each([to_f32(x)], angles, heads_first);
    cast(out, dtype)
}

/// [`rotate`] for tensors that differ only in their number of heads. They are in f32, or in the type
/// of the device's matmuls.
pub(crate) fn rotate_each<const N: usize>(
    tensors: [Tensor<4>; N],
    angles: &Angles,
    heads_first: bool,
) -> [Tensor<4>; N] {
    for x in &tensors {
        angles.check(x.dims(), heads_first);
    }
    let device = tensors[0].device();
    if has_kernels(&device) {
        return tensors.map(|x| kernel(x, angles, heads_first));
    }
    let Some(kernels) = fused_kernels(&device) else {
        return tensors.map(|x| reference(x, angles, heads_first));
    };
    let [cos, sin] = angles.on_device(&device);
    let rotation = DeviceRotation {
        cos,
        sin,
        interleaved: angles.0.interleaved,
        heads_first,
        backward: false,
    };
    let outputs = fused::rows::rotate(kernels, tensors.into(), rotation);
    outputs.try_into().expect("one for each tensor")
}

pub(super) fn reference(x: Tensor<4>, angles: &Angles, heads_first: bool) -> Tensor<4> {
    let table = &*angles.0;
    let device = x.device();
    let dim = x.dims()[3];
    let rotary_dim = table.shape[2];
    let [cos, sin] = angles
        .on_device(&device)
        .map(|t| t.unsqueeze_dim::<4>(if heads_first { 1 } else { 2 }));
    let head = if rotary_dim < dim {
        x.clone().narrow(3, 0, rotary_dim)
    } else {
        x.clone()
    };
    let partner = if table.interleaved {
        head.clone()
            .select(3, indices((0..rotary_dim).map(|i| i ^ 1), &device))
    } else {
        let half = |first| head.clone().narrow(3, first, rotary_dim / 2);
        Tensor::cat(vec![half(rotary_dim / 2), half(0)], 3)
    };
    let head = head * cos + partner * sin;
    if rotary_dim < dim {
        Tensor::cat(vec![head, x.narrow(3, rotary_dim, dim - rotary_dim)], 3)
    } else {
        head
    }
}

fn kernel(x: Tensor<4>, angles: &Angles, heads_first: bool) -> Tensor<4> {
    let link = Link::to(&x);
    let shape = x.dims();
    let device = x.device();
    let angles = angles.clone();
    let mut x = Host::take(x);
    let rotation = angles.rotation(shape, heads_first, false);
    let out = if x.is_shared() {
        upload(rotation.copy(&x), shape, &device)
    } else {
        rotation.in_place(x.make_mut());
        x.into_tensor()
    };
    record([link], out, move |grad| {
        vec![Some(angles.rotation(shape, heads_first, true).copy(grad))]
    })
}
