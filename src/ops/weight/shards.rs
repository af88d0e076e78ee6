//! A matrix as Burn parameters, each a block of rows. There are several only above a device's limit
//! for one tensor.

use std::ops::Range;

use burn::module::{Param, ParamId};
use burn::tensor::{Device, Tensor};

use super::parameter::{is_trainable, parameter};
use crate::device::row_limit;
use crate::kernels::cpu::matrix::Matrix;
use crate::ops::host::{Host, upload};
use crate::quant::strip::STRIP_ROWS;

pub(super) type Shards = Vec<Param<Tensor<2>>>;

/// The rows of each shard of a matrix on `device`.
pub(super) fn row_ranges([rows, cols]: [usize; 2], device: &Device) -> Vec<Range<usize>> {
    let mut most = row_limit(device, cols);
    // A quantized matrix can be cut only between strips.
    if most > STRIP_ROWS {
        most -= most % STRIP_ROWS;
    }
    let starts = (0..rows).step_by(most);
    Vec::from_iter(starts.map(|first| first..first + most.min(rows - first)))
}

/// The shards' ids count up from the first, so a record that holds only that one brings them all
/// back.
pub(super) fn shard_id(first: ParamId, index: usize) -> ParamId {
    first.val().wrapping_add(index as u64).into()
}

pub(super) fn split(matrix: Matrix, id: ParamId, device: &Device, trainable: bool) -> Shards {
    let mut shards = Shards::new();
    for rows in row_ranges([matrix.rows, matrix.cols], device) {
        let mut values = vec![0.0; rows.len() * matrix.cols];
        matrix.read_rows(rows.start, &mut values);
        let mut shard = parameter(values, [rows.len(), matrix.cols], device, trainable);
        shard.id = shard_id(id, shards.len());
        shards.push(shard);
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
    let host = host_device(&first.lazy_device());
    let shards = shards.clone();
    let read = move |device: &Device, _| upload(join(&shards), shape, device);
    Param::uninitialized(first.id, read, host, is_trainable(first), shape.into())
}

/// Where a matrix can wait that is too large for one tensor on `device`.
pub(super) fn host_device(device: &Device) -> Device {
    // Each backend that has such a limit brings Flex with it.
    #[cfg(feature = "cube")]
    let host = {
        let _ = device;
        Device::flex()
    };
    #[cfg(not(feature = "cube"))]
    let host = device.clone().without_autodiff();
    host
}
