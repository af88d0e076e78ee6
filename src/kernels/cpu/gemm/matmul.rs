//! The matmuls that ops ask for, and which kernel runs each.

use super::bf16::Bf16;
use super::float::F32;
use super::int8_groups::Int8Groups;
use super::int8_rows::Int8Rows;
use super::kernel::{Operand, Output, Write};
use super::pack::transpose;
use super::schedule::{Addend, FEW_TOKENS, Job, run};
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::cpu::pool::Shared;
use crate::kernels::cpu::simd::{Bf16Set, Level};

/// The number type that matmuls multiply in. Their sums and results are f32 in every case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ComputeDtype {
    F32,
    /// Both sides are rounded. But a weight that meets only a few tokens is taken as it is.
    Bf16,
    /// For other backends. These kernels take it as f32.
    F16,
    /// Activations are quantized in groups where they meet the transpose of a quantized weight,
    /// however many tokens there are. Every other matmul is in f32.
    Int8Groups,
    /// Both sides are rotated, and quantized by rows.
    Int8,
}

impl ComputeDtype {
    /// The type of attention in floats, of the KV cache and of the activations that are kept for the
    /// backward pass. Beside int8, that is the faster float type.
    pub(crate) fn for_floats(self) -> Self {
        match self {
            Self::Int8 if Bf16Set::beats_f32() => Self::Bf16,
            Self::Int8 | Self::Int8Groups => Self::F32,
            _ => self,
        }
    }

    /// Whether attention over a long KV cache is in int8 too. It has no kernel for AMX, which keeps bf16.
    pub(crate) fn has_int8_attention(self) -> bool {
        matches!(self, Self::Int8 | Self::Int8Groups) && !Level::current().is_amx()
    }

    /// The type in which this many tokens meet a weight at inference. A few would not repay quantizing
    /// the weight again.
    pub(crate) fn for_inference(self, tokens: usize) -> Self {
        match self {
            Self::Int8 if tokens <= FEW_TOKENS => Self::Int8Groups,
            _ => self,
        }
    }

    /// The type of a matmul that is too thin to repay quantizing its sides, as most of LoRA's are.
    pub(crate) fn for_thin(self) -> Self {
        if self == Self::Int8 { Self::F32 } else { self }
    }

    /// `left * right`.
    pub(crate) fn matmul<'a>(
        self,
        left: impl Into<Operand<'a>>,
        right: impl Into<Operand<'a>>,
    ) -> Vec<f32> {
        LeftSide::Plain(self, left.into()).times(right)
    }

    /// `left * right`, into a buffer that exists.
    pub(crate) fn matmul_into<'a>(
        self,
        left: impl Into<Operand<'a>>,
        right: impl Into<Operand<'a>>,
        out: &mut [f32],
        write: Write,
    ) {
        let left = left.into();
        let right = right.into();
        assert_eq!(out.len(), left.shape()[0] * right.shape()[1]);
        self.run(left, vec![job(right, Shared::new(out), write, None)]);
    }

    fn add_thin(self, (left, right): Addend, out: &mut [f32]) {
        if right.transposed {
            // A few tokens would stream its short rows one by one. As a few long rows, it goes in panels.
            let long_rows = transpose(right.matrix);
            let right = Matrix::f32(&long_rows, right.matrix.rows);
            self.matmul_into(left, right, out, Write::Add);
        } else {
            self.matmul_into(left, right, out, Write::Add);
        }
    }

    fn run(self, left: Operand, jobs: Vec<Job>) {
        match self {
            Self::F32 | Self::F16 => run::<F32>(left, &jobs),
            Self::Bf16 => run::<Bf16>(left, &jobs),
            Self::Int8 => Int8Rows::new(left).run(&jobs),
            Self::Int8Groups => {
                let fits = |job: &Job| job.right.transposed && job.right.matrix.is_quantized();
                let (quantized, others): (Vec<Job>, Vec<Job>) = jobs.into_iter().partition(fits);
                run::<Int8Groups>(left, &quantized);
                run::<F32>(left, &others);
            }
        }
    }
}

/// The left side of several matmuls.
#[derive(Clone, Copy)]
pub(crate) enum LeftSide<'a> {
    /// Each matmul rounds it as the compute dtype says.
    Plain(ComputeDtype, Operand<'a>),
    Int8(&'a Int8Rows),
}

/// The right side of a matmul, and the two sides of a thin matmul that is added to its result, as LoRA's is.
pub(crate) type RightSide<'a> = (Operand<'a>, Option<Addend<'a>>);

impl LeftSide<'_> {
    pub(crate) fn times<'a>(self, right: impl Into<Operand<'a>>) -> Vec<f32> {
        self.times_each(&[(right.into(), None)]).remove(0)
    }

    /// This times each of `rights`. The threads meet once.
    pub(crate) fn times_each(self, rights: &[RightSide]) -> Vec<Vec<f32>> {
        let [tokens, _] = match self {
            // int8 adds within its own tasks, and the other types add below.
            Self::Plain(ComputeDtype::Int8, left) => {
                return LeftSide::Int8(&Int8Rows::new(left)).times_each(rights);
            }
            Self::Plain(_, left) => left.shape(),
            Self::Int8(rows) => rows.shape,
        };
        let len = |right: &Operand| tokens * right.shape()[1];
        let mut results = Vec::from_iter(
            rights
                .iter()
                .map(|(right, _)| Vec::with_capacity(len(right))),
        );
        let mut jobs = Vec::with_capacity(rights.len());
        for ((right, addend), result) in rights.iter().zip(&mut results) {
            jobs.push(job(
                *right,
                Shared::spare(result, len(right)),
                Write::Replace,
                *addend,
            ));
        }
        match self {
            Self::Plain(compute_dtype, left) => compute_dtype.run(left, jobs),
            Self::Int8(rows) => rows.run(&jobs),
        }
        for ((right, addend), result) in rights.iter().zip(&mut results) {
            // SAFETY: the matmul has written every value.
            unsafe { result.set_len(len(right)) };
            if let (Self::Plain(compute_dtype, _), Some(addend)) = (self, addend) {
                compute_dtype.add_thin(*addend, result);
            }
        }
        results
    }

    /// `factors^T` times this, where `factors` has a few columns.
    pub(crate) fn weighted_sums(self, factors: Matrix) -> Vec<f32> {
        match self {
            Self::Plain(compute_dtype, left) => compute_dtype.for_thin().matmul(factors.t(), left),
            Self::Int8(rows) => rows.weighted_sums(factors),
        }
    }
}

fn job<'a>(
    right: Operand<'a>,
    values: Shared<'a>,
    write: Write,
    addend: Option<Addend<'a>>,
) -> Job<'a> {
    let [_, stride] = right.shape();
    let out = Output {
        values,
        stride,
        write,
    };
    Job { right, out, addend }
}
