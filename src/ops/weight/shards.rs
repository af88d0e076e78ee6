//! A matrix as Burn parameters, each a block of rows. There are several only above a device's limit
//! for one tensor.

use burn::module::{Param, ParamId};
use burn::tensor::{Device, Tensor};

use super::parameter::{is_trainable, parameter};
use crate::device::row_limit;
use crate::kernels::cpu::matrix::Matrix;
use crate::ops::host::{Host, upload};

pub(super) type Shards = Vec<Param<Tensor<2>>>;

/// How many rows each shard of a matrix has on `device`.
pub(super) fn row_counts([rows, cols]: [usize; 2], device: &Device) -> Vec<usize> {
    let most = row_limit(device, cols).min(rows);
    (0..rows)
        .step_by(most)
        .map(|first| most.min(rows - first))
        .collect()
}

/// The shards' ids count up from `id`, so a record that holds only that one brings them all back.
pub(super) fn split(matrix: Matrix, id: ParamId, device: &Device, trainable: bool) -> Shards {
    let mut shards = Shards::new();
    let mut first = 0;
    for count in row_counts([matrix.rows, matrix.cols], device) {
        let mut values = vec![0.0; count * matrix.cols];
        matrix.read_rows(first, &mut values);
        let mut shard = parameter(values, [count, matrix.cols], device, trainable);
        shard.id = id.val().wrapping_add(shards.len() as u64).into();
        shards.push(shard);
        first += count;
    }
    shards
}

/// The same values, id and need for a gradient, in the shards that `device` calls for.
pub(super) fn split_again(shards: &Shards, device: &Device) -> Shards {
    let first = &shards[0];
    let values = join(shards);
    let matrix = Matrix::f32(&values, first.lazy_shape()[1]);
    split(matrix, first.id, device, is_trainable(first))
}

pub(super) fn join(shards: &Shards) -> Vec<f32> {
    let mut values = Vec::new();
    for shard in shards {
        values.extend_from_slice(&Host::take(shard.val()));
    }
    values
}

/// The whole matrix as one lazy parameter in the host's memory, where no limit for one tensor
/// applies.
pub(super) fn joined_on_host(shards: &Shards, shape: [usize; 2]) -> Param<Tensor<2>> {
    let first = &shards[0];
    // Each backend that has such a limit brings Flex with it.
    #[cfg(any(feature = "wgpu", feature = "cuda", feature = "rocm"))]
    let host = Device::flex();
    #[cfg(not(any(feature = "wgpu", feature = "cuda", feature = "rocm")))]
    let host = first.lazy_device().without_autodiff();
    let shards = shards.clone();
    let read = move |device: &Device, _| upload(join(&shards), shape, device);
    Param::uninitialized(first.id, read, host, is_trainable(first), shape.into())
}
