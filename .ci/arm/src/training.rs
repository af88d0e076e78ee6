//! The kernels that the crate tests through Burn, in `src/ops/tests`. Those tests hold the portable
//! instruction set to the reference implementations, and these hold NEON to the portable one.

use crate::kernels::cpu::gemm::{ComputeDtype, LeftSide, Rounded, Write};
use crate::kernels::cpu::matrix::Matrix;
use crate::kernels::cpu::rotate::Rotation;
use crate::kernels::cpu::rows::{self, GeluTanh, Silu};
use crate::kernels::cpu::simd::Level;
use crate::kernels::cpu::update::{self, AdamStep};
use crate::kernels::cpu::{convert, softmax};
use crate::quant::{BlockFormat, FloatType, Format, RawTensor};

fn noise(len: usize, seed: usize) -> Vec<f32> {
    Vec::from_iter((0..len).map(|i| ((i * i + 7 * i + 31 * seed) as f64 * 0.731).sin() as f32))
}

/// The tolerance is relative to each result's largest value, or to 1.
#[track_caller]
fn levels_agree(run: impl Fn() -> Vec<Vec<f32>>) {
    let mut results = Vec::new();
    Level::each(|level| results.push((level.name(), run())));
    let [("portable", expected), ("neon", neon), ("i8mm", i8mm)] = &results[..] else {
        panic!("this is not an Arm processor with i8mm");
    };
    assert!(neon == i8mm, "integer sums are exact");
    for (index, (found, expected)) in neon.iter().zip(expected).enumerate() {
        assert!(found.len() == expected.len() && !found.is_empty());
        let scale = expected.iter().fold(1.0, |top, value| value.abs().max(top));
        for (a, b) in found.iter().zip(expected) {
            assert!(
                (a - b).abs() < 3e-5 * scale,
                "result {index}: {a} is not {b}"
            );
        }
    }
}

/// A projection with LoRA, the loss on its result, and every gradient, as `src/ops` calls them.
fn training_step(
    dtype: ComputeDtype,
    format: Format,
    [tokens, inputs, outputs, rank]: [usize; 4],
) -> Vec<Vec<f32>> {
    let weight = RawTensor::from_f32(noise(outputs * inputs, 1), vec![outputs, inputs]);
    let weight = convert::to_format(weight, format).unwrap();
    let weight = Matrix::of(&weight);
    let (down, up) = (noise(rank * inputs, 2), noise(outputs * rank, 3));
    let (down, up) = (Matrix::f32(&down, inputs), Matrix::f32(&up, rank));
    let (x, grad) = (noise(tokens * inputs, 4), noise(tokens * outputs, 5));
    let rounded = [Rounded::new(&x, inputs), Rounded::new(&grad, outputs)];
    let [x, grad] = match dtype {
        ComputeDtype::Bf16 => rounded.each_ref().map(Rounded::matrix),
        _ => [Matrix::f32(&x, inputs), Matrix::f32(&grad, outputs)],
    };
    let thin = noise(tokens * rank, 6);
    let thin = Matrix::f32(&thin, rank);

    let change = (thin, up.t());
    let rights = [(weight.t(), Some(change)), (down.t(), None)];
    let mut results = LeftSide::Plain(dtype, x.into()).times_each(&rights);
    let mut grad_logits = results[0].clone();
    let targets = Vec::from_iter((0..tokens).map(|token| (token * 5 % outputs) as u32));
    let log_probs = softmax::score_targets(&mut grad_logits, &targets, None, true);
    let mut grad_x = dtype.matmul(grad, weight);
    dtype.matmul_into(thin, down, &mut grad_x, Write::Add);
    results.extend([log_probs, grad_logits, grad_x, x.to_f32()]);
    results.push(dtype.matmul(grad.t(), x));
    results.push(dtype.matmul(grad, up));
    results.push(dtype.matmul(thin.t(), grad));
    results
}

#[test]
fn a_projection_and_its_loss_in_every_compute_dtype() {
    let floats = [FloatType::F32, FloatType::Bf16, FloatType::F16].map(Format::Float);
    let blocks = [BlockFormat::Q8, BlockFormat::Q4].map(Format::Blocks);
    for format in floats.into_iter().chain(blocks) {
        for dtype in [
            ComputeDtype::F32,
            ComputeDtype::Bf16,
            ComputeDtype::Int8Groups,
            ComputeDtype::Int8,
        ] {
            for sizes in [[3, 37, 21, 3], [15, 66, 19, 4], [29, 9, 41, 2]] {
                levels_agree(|| training_step(dtype, format, sizes));
            }
        }
    }
}

#[test]
fn the_norm_and_the_gates() {
    let [x, y, grad] = [1, 2, 3].map(|seed| noise(5 * 37, seed));
    let gain = noise(37, 4);
    levels_agree(|| {
        let (grad_x, grad_gain) = rows::rms_norm_backward(&x, &gain, 0.01, &grad);
        let mut results = vec![rows::rms_norm(&x, &gain, 0.01), grad_x, grad_gain];
        results.extend([rows::gated::<Silu>(&x, &y), rows::gated::<GeluTanh>(&x, &y)]);
        let (gate, up) = (Matrix::f32(&x, 37), Matrix::f32(&y, 37));
        results.extend(rows::gated_backward::<Silu>(gate, up, &grad));
        results.extend(rows::gated_backward::<GeluTanh>(gate, up, &grad));
        results
    });
}

#[test]
fn rotation_in_both_pairings() {
    let [cos, sin] = [1, 2].map(|seed| noise(3 * 38, seed));
    for interleaved in [false, true] {
        let rotation = Rotation {
            cos: &cos,
            sin: &sin,
            rotary_dim: 38,
            interleaved,
            shape: [1, 3, 2, 40],
            heads_first: false,
            backward: false,
        };
        levels_agree(|| vec![rotation.copy(&noise(3 * 2 * 40, 3))]);
    }
}

#[test]
fn an_adamw_step() {
    let step = AdamStep {
        grad_scale: 0.7,
        beta1: 0.9,
        beta2: 0.99,
        epsilon: 1e-8,
        keep: 0.9,
        step_size: 0.1,
        correction: 3.0,
    };
    levels_agree(|| {
        let [mut weight, mut mean, grad] = [1, 2, 3].map(|seed| noise(69, seed));
        let mut variance = vec![0.5; 69];
        update::adamw(&mut weight, &mut mean, &mut variance, &grad, step);
        vec![weight, mean, variance, vec![update::sum_of_squares(&grad)]]
    });
}
