//! The ops on libtorch and on the CubeCL backends, in f32 and in each 16-bit type that they have,
//! against the reference implementations in f32, which Burn differentiates on the CPU.

use burn::tensor::DType;

use super::cases::Make;
use super::*;
use crate::ops::dispatch::fused_kernels;

fn devices() -> Vec<(Backend, Device)> {
    let open = |backend: Backend| (backend, backend.open().unwrap().device);
    let all = Backend::compiled().into_iter().map(open);
    all.filter(|(_, device)| fused_kernels(device).is_some())
        .collect()
}

/// Runs `op` on each backend that `applies`, and compares it with the reference.
fn agree_where<const D: usize>(
    applies: impl Fn(&Device) -> bool,
    op: impl Fn(&mut Inputs) -> Tensor<D>,
) {
    for (backend, device) in devices().into_iter().filter(|(_, device)| applies(device)) {
        let cpu = Backend::Flex
            .open()
            .map_or(device.clone(), |flex| flex.device);
        let expected = Inputs::run(false, ComputeDtype::F32, &cpu, &op);
        let types = [
            (ComputeDtype::F32, 3e-5),
            (ComputeDtype::F16, 5e-3),
            (ComputeDtype::Bf16, 3e-2),
        ];
        for (compute_dtype, tolerance) in types {
            if compute_dtype == ComputeDtype::F32
                || matmul_dtype(compute_dtype, &device) != DType::F32
            {
                let found = Inputs::run(true, compute_dtype, &device, &op);
                assert_near(
                    &found,
                    &expected,
                    tolerance,
                    &format!("{backend}, {compute_dtype:?}"),
                );
            }
        }
    }
}

fn agree<const D: usize>(op: impl Fn(&mut Inputs) -> Tensor<D>) {
    agree_where(|_| true, op);
}

fn holds(weight_type: Option<WeightType>) -> impl Fn(&Device) -> bool {
    move |device| Weight::check_type(weight_type.unwrap_or_default(), device).is_ok()
}

#[test]
fn the_backends_under_test_have_16_bit_matmuls() {
    for (backend, device) in devices() {
        assert_eq!(
            matmul_dtype(ComputeDtype::F16, &device),
            DType::F16,
            "{backend}"
        );
    }
}

#[test]
fn projection_of_every_weight_type() {
    for weight_type in WEIGHT_TYPES {
        // One token, a few, rows that are no whole quads, and many tokens.
        for sizes in [
            [1, 132, 0],
            [3, 68, 4],
            [2, 37, 2],
            [21, 68, 4],
            [37, 68, 4],
            [37, 37, 3],
        ] {
            agree_where(holds(weight_type), |with| {
                with.projection(sizes, &[35, 8, 3, 17], weight_type)
            });
        }
    }
}

#[test]
fn stored_weights_are_read_exactly() {
    // The smallest are subnormal in f16.
    let values = Vec::from_iter((0..19 * 70).map(|i| (i as f32).sin() * 0.5_f32.powi(i % 26 - 4)));
    let raw = RawTensor::from_f32(values, vec![19, 70]);
    let ids = Vec::from_iter((0..19).rev());
    for (backend, device) in devices() {
        for weight_type in WEIGHT_TYPES
            .into_iter()
            .filter(|&kind| holds(kind)(&device))
            .flatten()
        {
            let weight = Weight::frozen(raw.clone(), weight_type, &device).unwrap();
            let format = weight_type.format(raw.format);
            assert_eq!(weight.bytes_in_training(), format.bytes(&raw.shape));
            let on_host = weight.to_f32();
            let found = Host::take(embed(&weight, &ids));
            for (a, b) in found.iter().zip(on_host.chunks(70).rev().flatten()) {
                assert!(
                    (a - b).abs() <= 1e-6 * b.abs(),
                    "{backend}, {weight_type}: {a} is not {b}"
                );
            }
        }
    }
}

#[test]
fn the_norm_alone_and_with_a_sum() {
    for (shape, offset) in [([1, 5], 0.0), ([70, 150], 1.0)] {
        agree(|with| {
            let [x, y] = [shape; 2].map(|shape| with.tensor(shape));
            let norm = with.gain(shape[1], offset, 0.01);
            let parts = if with.uses_kernels {
                let [sum, normed] = add_and_norm(x.clone(), y.clone(), norm.clone());
                let added = norm_and_add(x.clone(), y, norm.clone());
                vec![rms_norm(x, norm), sum, normed, added]
            } else {
                let plain = |x| with.norm(x, norm.clone());
                let sum = x.clone() + y.clone();
                let added = x.clone() + plain(y);
                vec![plain(x), sum.clone(), plain(sum), added]
            };
            Tensor::cat(parts, 0)
        });
    }
}

#[test]
fn the_gated_activations() {
    for activation in [Activation::Silu, Activation::GeluTanh] {
        for size in [3.0, 80.0] {
            agree(|with| {
                let gate = with.activations([7, 45]) * size;
                let up = with.activations([7, 45]);
                with.gated(activation, gate, up)
            });
        }
    }
}

#[test]
fn rotation() {
    for case in 0..8 {
        let flags = [1, 2, 4].map(|bit| case & bit != 0);
        agree(|with| with.rotation([7, 3, 5, case / 4 * 3], flags));
    }
}

/// Two rows, of which the second starts a new segment at `cut`.
fn check_attention([seq, cached, cut]: [usize; 3], reach: Reach, make: Make) {
    agree(|with| {
        let inputs = with.attention_inputs([2, seq, 2, 3, 12], [cached, cut], reach, make);
        with.attend(inputs)
    });
}

#[test]
fn attention_and_its_gradients_across_blocks() {
    let window = Reach {
        causal: true,
        window: Some(40),
    };
    let both_ways = Reach {
        causal: false,
        window: None,
    };
    check_attention([BLOCK_LEN + 9, 0, 0], CAUSAL, Inputs::tensor);
    check_attention([BLOCK_LEN + 9, 0, 100], window, Inputs::tensor);
    check_attention([19, 0, 0], both_ways, Inputs::tensor);
    check_attention([19, 0, 4], both_ways, Inputs::tensor);
    check_attention([2, 17, 5], CAUSAL, Inputs::tensor);
}

#[test]
fn attention_of_a_few_queries_over_a_cache() {
    for sizes in [[1, 0, 0], [5, 0, 2], [1, 30, 0], [3, 600, 0], [2, 600, 590]] {
        check_attention(sizes, CAUSAL, Inputs::plain);
    }
}

#[test]
fn parts_of_attention_merge_into_the_whole() {
    for seq in [1, 20] {
        agree(|with| with.attention_in_parts(seq, Inputs::plain));
    }
    agree(|with| with.attention_in_parts(20, Inputs::tensor));
}

#[test]
fn appending_leaves_a_shared_cache_as_it_was() {
    agree(|with| with.append(2, 4));
}

#[test]
fn the_loss_and_log_probs_in_chunks() {
    for weight_type in WEIGHT_TYPES {
        for scoring in [Scoring::CrossEntropy, Scoring::LogProbs] {
            agree_where(holds(weight_type), |with| {
                with.tied_head([29, 150, 12, 12], weight_type, true, 0.3, scoring)
            });
        }
    }
    agree(|with| with.tied_head([70, 150, 12, 35], None, true, 0.3, Scoring::CrossEntropy));
}

#[cfg(feature = "text")]
#[test]
fn the_divergence_from_a_teacher_in_chunks() {
    for (kind, step) in [(Divergence::Forward, 12), (Divergence::Reverse, 11)] {
        agree(|with| with.divergence([22, 150, 12, step], None, kind));
    }
}

#[test]
fn adamw_and_the_sum_of_squares() {
    for (len, step_size) in [(5, 0.0), (270_001, 0.1)] {
        agree(|with| with.adamw(len, step_size, 1e-3));
    }
}
