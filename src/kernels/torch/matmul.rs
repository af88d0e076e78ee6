//! Frozen weights in their file's type, and matmuls with them.

use std::ops::Range;
use std::sync::Arc;

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device, Int, Tensor};
use tch::Kind;

use super::Torch;
use super::bridge::{Operand, kind, rows_at_a_time, wrap};
use crate::kernels::fused::{FEW_TOKENS, Matmuls, Shard, Storage, StoredRows, Types, cast};
use crate::quant::{FloatType, Format, RawTensor};

impl Storage for Torch {
    fn stores(&self, format: Format) -> bool {
        matches!(format, Format::Float(_))
    }

    fn store(&self, raw: &Arc<RawTensor>, rows: Range<usize>, device: &Device) -> StoredRows {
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

    fn widen(&self, rows: &StoredRows, dtype: DType) -> Tensor<2> {
        cast(rows.data.clone(), dtype)
    }

    fn lookup(&self, rows: &StoredRows, ids: Tensor<1, Int>) -> Tensor<2> {
        cast(rows.data.clone().select(0, ids), DType::F32)
    }
}

impl Matmuls for Torch {
    fn few_tokens(&self) -> usize {
        FEW_TOKENS
    }

    /// libtorch multiplies only equal types, so a 16-bit weight that meets f32 is widened first.
    fn project_few(&self, x: &Tensor<2>, shards: &[Shard], types: Types) -> Option<Vec<Tensor<2>>> {
        let x = Operand::new(x.clone());
        let compute = kind(types.compute);
        let mut outputs = Vec::new();
        for shard in shards {
            let weight = Operand::new(match shard {
                Shard::Dense(tensor) => tensor.clone(),
                Shard::Stored(rows) => rows.data.clone(),
            });
            let out = if weight.device() == tch::Device::Cpu {
                project_in_cache(&x.to_kind(Kind::Float), &weight)
            } else {
                x.to_kind(compute).mm(&weight.to_kind(compute).tr())
            };
            outputs.push(wrap(out.to_kind(kind(types.output))));
        }
        Some(outputs)
    }

    fn matmul(&self, left: Tensor<2>, right: Tensor<2>, output: DType) -> Tensor<2> {
        cast(left.matmul(right), output)
    }

    fn sum_type(&self, compute: DType) -> DType {
        compute
    }

    fn matmul_add(&self, sum: Tensor<2>, left: Tensor<2>, right: Tensor<2>) -> Tensor<2> {
        let mut sum = Operand::new(sum).into_unshared();
        let [left, right] = [left, right].map(Operand::new);
        if sum.kind() == left.kind() {
            let _ = sum.addmm_(&left, &right);
        } else {
            let rows = rows_at_a_time(&sum);
            let terms = left.mm(&right).split(rows, 0);
            for (mut sum, term) in sum.split(rows, 0).into_iter().zip(terms) {
                sum += term;
            }
        }
        wrap(sum)
    }
}

/// `x * weight^T` in f32, arranged for a CPU. A few rows of the weight are widened at a time, into
/// memory that stays in the cache. That is faster there than libtorch's own matmul in bf16.
fn project_in_cache(x: &tch::Tensor, weight: &tch::Tensor) -> tch::Tensor {
    const VALUES: i64 = 1 << 20;
    thread_local! {
        static ROOM: tch::Tensor = tch::Tensor::empty([VALUES], (Kind::Float, tch::Device::Cpu));
    }
    let cols = weight.size()[1];
    let threads = i64::from(tch::get_num_threads());
    let rows_per_thread = VALUES / cols / threads;
    if weight.kind() == Kind::Float || rows_per_thread == 0 {
        return project_parts(x, &by_thread(&weight.to_kind(Kind::Float), threads));
    }
    let project = |piece: &tch::Tensor| {
        let parts = by_thread(piece, threads);
        // A thread's part always starts at one place, so that no memory passes between caches.
        let size = parts.size();
        let mut widened = ROOM.with(|room| room.as_strided(&size, [VALUES / size[0], cols, 1], 0));
        widened.copy_(&parts);
        project_parts(x, &widened)
    };
    if weight.size()[0] <= rows_per_thread * threads {
        return project(weight);
    }
    let pieces = weight.split(rows_per_thread * threads, 0);
    tch::Tensor::cat(&Vec::from_iter(pieces.iter().map(project)), 1)
}

/// The rows in equal parts, at most one for each thread: `[parts, rows, cols]`.
fn by_thread(weight: &tch::Tensor, threads: i64) -> tch::Tensor {
    let (rows, cols) = weight.size2().expect("a matrix");
    let parts = (1..=threads).rfind(|parts| rows % parts == 0).unwrap_or(1);
    weight.reshape([parts, rows / parts, cols])
}

/// BLAS may multiply a vector on one thread, but it shares out a batch of matmuls.
fn project_parts(x: &tch::Tensor, parts: &tch::Tensor) -> tch::Tensor {
    let (tokens, cols) = x.size2().expect("a matrix");
    let copies = x.expand([parts.size()[0], tokens, cols], false);
    let results = copies.bmm(&parts.transpose(1, 2));
    results.transpose(0, 1).reshape([tokens, -1])
}
