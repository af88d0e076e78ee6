//! Frozen weights in their file's type, and products with them.

use std::ops::Range;
use std::sync::Arc;

use burn::backend::DispatchDevice;
use burn::tensor::{Device, Tensor};
use tch::Kind;

use super::bridge::{Operand, kind, rows_at_a_time, wrap};
use crate::kernels::fused::{Shard, StoredRows, Types};
use crate::quant::{FloatType, Format, RawTensor};

pub(super) fn store(raw: &Arc<RawTensor>, rows: Range<usize>, device: &Device) -> StoredRows {
    let kind = match raw.format {
        Format::Float(FloatType::F32) => Kind::Float,
        Format::Float(FloatType::Bf16) => Kind::BFloat16,
        Format::Float(FloatType::F16) => Kind::Half,
        Format::Blocks(_) => unreachable!("libtorch stores floats alone"),
    };
    let device = device.clone().without_autodiff();
    #[allow(irrefutable_let_patterns)]
    let &DispatchDevice::LibTorch(device) = device.as_dispatch() else {
        unreachable!("a device of libtorch")
    };
    let shape = [rows.len(), raw.cols()];
    let row_bytes = raw.format.bytes(&[raw.cols()]);
    let bytes = &raw.bytes()[rows.start * row_bytes..rows.end * row_bytes];
    let size = shape.map(|len| len as i64);
    // SAFETY: `bytes` holds that many aligned values, and `source` keeps them alive. Nothing writes
    // to them, since `data` is only ever handed out as a clone.
    let in_place =
        unsafe { tch::Tensor::from_blob(bytes.as_ptr(), &size, &[], kind, tch::Device::Cpu) };
    StoredRows {
        data: wrap(in_place.to_device(device.into())),
        shape,
        source: raw.clone(),
    }
}

/// libtorch multiplies only equal types. A weight in another type is converted a few rows at a
/// time, so that the copy does not travel to memory and back.
pub(super) fn project_few(x: &Tensor<2>, shards: &[Shard], types: Types) -> Vec<Tensor<2>> {
    let compute = kind(types.compute);
    let x = Operand::new(x.clone()).to_kind(compute);
    let mut outputs = Vec::new();
    for shard in shards {
        let weight = Operand::new(match shard {
            Shard::Dense(tensor) => tensor.clone(),
            Shard::Stored(rows) => rows.data.clone(),
        });
        let out = if weight.kind() == compute {
            project(&x, &weight)
        } else {
            let pieces = weight.split(rows_at_a_time(&weight), 0).into_iter();
            let parts = pieces.map(|piece| project(&x, &piece.to_kind(compute)));
            tch::Tensor::cat(&Vec::from_iter(parts), 1)
        };
        outputs.push(wrap(out.to_kind(kind(types.output))));
    }
    outputs
}

fn project(x: &tch::Tensor, weight: &tch::Tensor) -> tch::Tensor {
    if x.size()[0] == 1 {
        weight.mv(&x.squeeze_dim(0)).unsqueeze(0)
    } else {
        x.mm(&weight.tr())
    }
}

pub(super) fn matmul_add(sum: Tensor<2>, left: Tensor<2>, right: Tensor<2>) -> Tensor<2> {
    let mut sum = Operand::new(sum).into_unshared();
    let [left, right] = [left, right].map(Operand::new);
    if sum.kind() == left.kind() {
        let _ = sum.addmm_(&left, &right);
    } else {
        let rows = rows_at_a_time(&sum);
        let products = left.mm(&right).split(rows, 0);
        for (mut sum, product) in sum.split(rows, 0).into_iter().zip(products) {
            sum += product;
        }
    }
    wrap(sum)
}
