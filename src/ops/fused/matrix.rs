//! A weight on a device, and the three matmuls of a linear layer.

use burn::tensor::{DType, Tensor};

use crate::kernels::fused::{Fused, Shard, Types, cast, join};

/// An `[out, in]` matrix outside the graph.
#[derive(Clone)]
pub(super) struct DeviceMatrix {
    pub(super) kernels: &'static dyn Fused,
    pub(super) shards: Vec<Shard>,
    /// What both sides of its matmuls are rounded to.
    pub(super) compute: DType,
}

impl DeviceMatrix {
    /// Rounds trainable shards now, so that the backward pass need not do so again. Frozen ones
    /// stay as they are stored, and each matmul widens one at a time.
    pub(super) fn round_dense(&mut self) {
        for shard in &mut self.shards {
            if let Shard::Dense(tensor) = shard {
                *tensor = cast(tensor.clone(), self.compute);
            }
        }
    }

    /// A copy for many matmuls in a row. It must not outlive this one.
    pub(super) fn widened(&self) -> Self {
        let widen = |shard| Shard::Dense(self.values(shard));
        Self {
            shards: self.shards.iter().map(widen).collect(),
            ..*self
        }
    }

    fn values(&self, shard: &Shard) -> Tensor<2> {
        shard.to_tensor(self.kernels, self.compute)
    }

    /// `x * self^T`.
    pub(super) fn project(&self, x: &Tensor<2>, output: DType) -> Tensor<2> {
        Self::project_each(&[self], x, output).remove(0)
    }

    /// [`DeviceMatrix::project`] for matrices that compute alike.
    pub(super) fn project_each(matrices: &[&Self], x: &Tensor<2>, output: DType) -> Vec<Tensor<2>> {
        let Some(first) = matrices.first() else {
            return Vec::new();
        };
        let shards = Vec::from_iter(matrices.iter().flat_map(|matrix| matrix.shards.clone()));
        let mut parts = first.project_shards(&shards, x, output).into_iter();
        let mut outputs = Vec::new();
        for matrix in matrices {
            outputs.push(join(parts.by_ref().take(matrix.shards.len()).collect(), 1));
        }
        outputs
    }

    fn project_shards(&self, shards: &[Shard], x: &Tensor<2>, output: DType) -> Vec<Tensor<2>> {
        let Self {
            kernels, compute, ..
        } = *self;
        if x.dims()[0] <= kernels.few_tokens()
            && let Some(parts) = kernels.project_few(x, shards, Types { compute, output })
        {
            return parts;
        }
        let x = cast(x.clone(), compute);
        let project = |shard| kernels.matmul(x.clone(), self.values(shard).transpose(), output);
        shards.iter().map(project).collect()
    }

    /// `sum + x * self^T`, for a matrix of one shard.
    pub(super) fn add_projection(&self, sum: Tensor<2>, x: &Tensor<2>) -> Tensor<2> {
        if x.dims()[0] <= self.kernels.few_tokens() {
            let projection = self.project(x, sum.dtype());
            return sum + projection;
        }
        let transposed = self.values(&self.shards[0]).transpose();
        self.kernels
            .matmul_add(sum, cast(x.clone(), self.compute), transposed)
    }

    /// `grad * self`, which is the input's gradient, added to `sum` or else as `output`.
    pub(super) fn back(
        &self,
        mut sum: Option<Tensor<2>>,
        grad: &Tensor<2>,
        output: DType,
    ) -> Tensor<2> {
        for (shard, grad) in self.shards.iter().zip(self.columns_by_shard(grad)) {
            sum = Some(self.accumulate(sum, grad, self.values(shard), output));
        }
        sum.expect("a matrix has rows")
    }

    /// Adds `grad^T * x` to each shard's gradient. `sums` starts empty. They are in f32, though
    /// libtorch rounds each term to the type of the matmuls.
    pub(super) fn add_gradients(&self, sums: &mut Vec<Tensor<2>>, grad: &Tensor<2>, x: &Tensor<2>) {
        let mut earlier = std::mem::take(sums).into_iter();
        for grad in self.columns_by_shard(grad) {
            sums.push(self.accumulate(earlier.next(), grad.transpose(), x.clone(), DType::F32));
        }
    }

    /// The gradient of each shard.
    pub(super) fn gradients(&self, grad: &Tensor<2>, x: &Tensor<2>) -> Vec<Option<Tensor<2>>> {
        let mut sums = Vec::new();
        self.add_gradients(&mut sums, grad, x);
        sums.into_iter().map(Some).collect()
    }

    fn columns_by_shard(&self, grad: &Tensor<2>) -> Vec<Tensor<2>> {
        let widths = self.shards.iter().map(|shard| shard.shape()[0]);
        grad.clone().split_with_sizes(widths.collect(), 1)
    }

    fn accumulate(
        &self,
        sum: Option<Tensor<2>>,
        left: Tensor<2>,
        right: Tensor<2>,
        output: DType,
    ) -> Tensor<2> {
        match sum {
            Some(sum) => self.kernels.matmul_add(sum, left, right),
            None => self.kernels.matmul(left, right, output),
        }
    }

    /// A small trainable matrix that computes as this one does.
    pub(super) fn beside(&self, tensor: Tensor<2>) -> Self {
        Self {
            shards: vec![Shard::Dense(tensor.without_autodiff())],
            ..*self
        }
    }
}
