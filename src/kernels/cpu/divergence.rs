//! The KL divergence between two models' logits, and its gradient.

use super::pool::{self, Shared};
use super::rows::dot;
use super::scratch::with_scratch;
use super::simd::{Simd, each_vector, simd};
use super::softmax::{exponentiate, largest, under_cap};

/// Which of the two Kullback-Leibler divergences between a student and its teacher.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Divergence {
    /// `KL(teacher || student)`
    Forward,
    /// `KL(student || teacher)`
    Reverse,
}

/// Returns each row's divergence from the same row of `teacher`, after any soft cap on `logits`. It
/// leaves the gradient of their sum in `logits`, and nothing of use in `teacher`.
pub(crate) fn divergences(
    [logits, teacher]: [&mut [f32]; 2],
    width: usize,
    cap: Option<f32>,
    kind: Divergence,
) -> Vec<f32> {
    let mut all = vec![0.0; logits.len() / width];
    let shared = Shared::new(&mut all);
    pool::for_blocks([logits, teacher], width, |range, [logits, teacher]| {
        let rows = logits
            .chunks_exact_mut(width)
            .zip(teacher.chunks_exact_mut(width));
        for (index, (row, teacher)) in (range.start / width..).zip(rows) {
            let divergence = under_cap(row, cap, |row| divergence_of_row(row, teacher, kind));
            // SAFETY: this is the result of one of this task's own rows.
            unsafe { shared.slice(index, 1)[0] = divergence };
        }
    });
    all
}

/// With the student's probabilities `q` and the teacher's `p`, the forward gradient is `q - p`, and the
/// reverse one is `q * (log(q / p) - divergence)`.
fn divergence_of_row(row: &mut [f32], teacher: &mut [f32], kind: Divergence) -> f32 {
    let (top, teacher_top) = (largest(row), largest(teacher));
    with_scratch([row.len()], |[gaps]| {
        // A gap is `log(q / p)`, but for a constant.
        simd!(s => each_vector!(at in row.len() => {
            let gap = s.sub(s.load_some(&row[at()], 0.0), s.load_some(&teacher[at()], 0.0));
            s.store_some(&mut gaps[at()], s.sub(gap, s.splat(top - teacher_top)));
        }));
        let total = exponentiate(row, top, 1.0);
        let teacher_total = exponentiate(teacher, teacher_top, 1.0);
        let constant = (teacher_total / total).ln();
        let mean_gap = match kind {
            Divergence::Forward => simd!(s => dot(s, teacher, gaps)) / teacher_total,
            Divergence::Reverse => simd!(s => dot(s, row, gaps)) / total,
        };
        simd!(s => each_vector!(at in row.len() => {
            let q = s.mul(s.load_some(&row[at()], 0.0), s.splat(total.recip()));
            let grad = match kind {
                Divergence::Forward => s.fma(s.load_some(&teacher[at()], 0.0), s.splat(-teacher_total.recip()), q),
                Divergence::Reverse => s.mul(q, s.sub(s.load_some(&gaps[at()], 0.0), s.splat(mean_gap))),
            };
            s.store_some(&mut row[at()], grad);
        }));
        match kind {
            Divergence::Forward => -(mean_gap + constant),
            Divergence::Reverse => mean_gap + constant,
        }
    })
}
