//! The CPU kernels, at every instruction set and at awkward sizes.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::kernels::cpu::simd::Level;

const COMPUTE_DTYPES: [ComputeDtype; 4] = [
    ComputeDtype::F32,
    ComputeDtype::Bf16,
    ComputeDtype::Int8Groups,
    ComputeDtype::Int8,
];

fn agree<const D: usize>(op: impl Fn(&mut Inputs) -> Tensor<D>) {
    agree_in(ComputeDtype::F32, op);
}

/// The reference always computes in f32. `kernels::cpu` holds the cheaper types to their exact
/// rounding, so here they need only be near.
fn agree_in<const D: usize>(compute_dtype: ComputeDtype, op: impl Fn(&mut Inputs) -> Tensor<D>) {
    let tolerance = if compute_dtype == ComputeDtype::F32 {
        3e-5
    } else {
        3e-2
    };
    let run = |uses_kernels, device: &Device| Inputs::run(uses_kernels, compute_dtype, device, &op);
    let backends = Backend::compiled()
        .into_iter()
        .filter(|backend| matches!(backend, Backend::Flex | Backend::NdArray));
    for (index, backend) in backends.enumerate() {
        let device = backend.open().unwrap().device;
        let expected = run(false, &device);
        Level::each(|level| {
            if index > 0 && level.name() != Level::available()[0].name() {
                return;
            }
            let name = format!("{backend}, {level:?}, {compute_dtype:?}");
            assert_near(&run(true, &device), &expected, tolerance, &name);
        });
    }
}

/// Two layers on one input: one of the given size and rank, and a small one with no LoRA.
fn check_projection(
    [tokens, inputs, outputs, rank]: [usize; 4],
    weight_type: Option<WeightType>,
    compute_dtype: ComputeDtype,
) {
    agree_in(compute_dtype, |with| {
        with.projection([tokens, inputs, rank], &[outputs, 3], weight_type)
    });
}

/// `[batch, seq, key_heads, group, dim]`, after `cached` keys.
fn check_attention(
    sizes: [usize; 5],
    cached: usize,
    reach: Reach,
    cut: usize,
    compute_dtype: ComputeDtype,
) {
    agree_in(compute_dtype, |with| {
        let inputs = with.attention_inputs(sizes, [cached, cut], reach, Inputs::tensor);
        with.attend(inputs)
    });
}

#[test]
fn gathering_rows_that_repeat_or_are_left_out() {
    let rows = [4, 0, 1, 0, 4, 4, 2].into();
    agree(|with| {
        let x = with.tensor([6, 19]);
        with.pick::<fn(_, &_) -> _>(gather_rows, gather::reference)(x, &rows)
    });
}

#[test]
fn splitting_by_rows_and_columns_with_a_part_left_unused() {
    for axis in [0, 1] {
        agree(|with| {
            let x = with.tensor([21, 21]);
            let sizes = [3, 1, 17];
            let mut parts = match axis {
                _ if !with.uses_kernels => x.split_with_sizes(sizes.into(), axis),
                0 => split_rows(x, &sizes),
                _ => split_columns(x, &sizes),
            };
            parts[1] = parts[2].clone();
            Tensor::cat(parts, axis)
        });
    }
}

#[test]
fn causal_conv_across_every_block_edge() {
    for silu in [false, true] {
        for sizes in [[1, 5, 4], [2, 16, 4], [9, 19, 2], [60, 290, 3]] {
            agree(|with| with.conv(sizes, silu));
        }
    }
    agree_in(ComputeDtype::Bf16, |with| with.conv([9, 19, 4], true));
}

#[test]
fn the_delta_rule_across_every_chunk_edge_and_at_any_decay() {
    for (sizes, rate) in [
        ([1, 2, 2, 5, 3], 0.3),
        ([32, 1, 1, 17, 70], 0.05),
        ([65, 2, 3, 6, 4], 0.0),
        ([67, 1, 1, 4, 4], 40.0),
        ([131, 1, 1, 8, 8], 0.02),
    ] {
        agree(|with| with.delta_rule(sizes, rate));
    }
    agree_in(ComputeDtype::Bf16, |with| {
        with.delta_rule([35, 1, 2, 8, 8], 0.1)
    });
}

#[test]
fn projection_across_every_block_edge() {
    for weight_type in WEIGHT_TYPES {
        check_projection([1, 200, 403, 0], weight_type, ComputeDtype::F32);
        check_projection([13, 801, 17, 0], weight_type, ComputeDtype::F32);
    }
    check_projection([1030, 5, 66, 2], None, ComputeDtype::F32);
    check_projection([14, 3, 790, 0], WEIGHT_TYPES[2], ComputeDtype::F32);
}

#[test]
fn projection_in_every_compute_dtype() {
    for weight_type in WEIGHT_TYPES {
        for compute_dtype in [ComputeDtype::Bf16, ComputeDtype::Int8] {
            check_projection([3, 37, 21, 3], weight_type, compute_dtype);
            check_projection([15, 66, 19, 4], weight_type, compute_dtype);
        }
    }
}

#[test]
fn attention_across_every_block_edge() {
    let window = Reach {
        causal: true,
        window: Some(99),
    };
    check_attention([1, 130, 1, 1, 16], 0, CAUSAL, 0, ComputeDtype::F32);
    check_attention([2, 103, 1, 1, 6], 0, window, 7, ComputeDtype::Bf16);
    check_attention([2, 1, 2, 3, 32], 300, CAUSAL, 270, ComputeDtype::F32);
    check_attention([1, 2, 1, 2, 80], 40, CAUSAL, 0, ComputeDtype::F32);
    check_attention([1, 23, 1, 3, 70], 100, window, 0, ComputeDtype::F32);
}

#[test]
fn parts_of_attention_merge_into_the_whole() {
    for compute_dtype in [ComputeDtype::F32, ComputeDtype::Bf16] {
        for seq in [1, 40] {
            agree_in(compute_dtype, |with| {
                with.attention_in_parts(seq, Inputs::tensor)
            });
        }
    }
}

#[test]
fn attention_over_a_packed_cache() {
    for format in [KvFormat::Bf16, KvFormat::F16, KvFormat::Q8] {
        for (seq, dim) in [(1, 16), (9, 96), (14, 64), (3, 6)] {
            let format = format.fitting(dim);
            let case = |with: &mut Inputs| {
                let queries = with.plain([2, seq, 4, dim]);
                let keys = Keys {
                    keys: pack(with.plain([2, 2, 40, dim]), format),
                    values: pack(with.plain([2, 2, 40, dim]), format),
                    layout: KeyLayout::PackedCache(format),
                };
                let visible = Visible::new((0..2 * seq).map(|i| 3..20 + i % seq).collect(), seq);
                with.attend((queries, keys, visible))
            };
            agree_in(ComputeDtype::Bf16, case);
            if format != KvFormat::Bf16 {
                agree(case);
            }
        }
    }
}

#[test]
fn scores_beyond_the_range_of_f16_stay_finite() {
    for seq in [1, 20] {
        agree(|with| {
            let forty = upload(vec![40.0; seq * 64], [1, seq, 1, 64], &with.device);
            let keys = Keys {
                keys: forty.clone(),
                values: with.plain([1, seq, 1, 64]),
                layout: KeyLayout::Projected,
            };
            let visible = Visible::new((1..=seq).map(|end| 0..end).collect(), seq);
            with.attend((forty, keys, visible))
        });
    }
}

#[test]
fn the_loss_in_every_compute_dtype() {
    for weight_type in WEIGHT_TYPES {
        for compute_dtype in COMPUTE_DTYPES {
            agree_in(compute_dtype, |with| {
                with.tied_head(
                    [29, 41, 9, 15],
                    weight_type,
                    true,
                    0.7,
                    Scoring::CrossEntropy,
                )
            });
        }
    }
}

#[test]
fn row_kernels_share_large_inputs_between_threads() {
    agree(|with| {
        let (x, norm) = (with.tensor([350, 50]), with.gain(50, 0.0, 1e-5));
        with.norm(x, norm)
    });
    agree(|with| {
        let [x, y] = [(); 2].map(|()| with.plain([17_001]));
        let sum = with.pick::<fn(_, _) -> _>(add, Tensor::add)(x, y);
        with.pick::<fn(&_) -> _>(sum_of_squares, adamw::sum_of_squares_reference)(&sum)
    });
}

#[test]
fn a_shared_tensor_on_huge_pages_rotates_as_one_does_in_place() {
    let device = Backend::compiled()[0].open().unwrap().device;
    let values = Vec::from_iter((0..1 << 20).map(|i| (i % 251) as f32));
    let x = || upload(values.clone(), [1, 1 << 13, 2, 64], &device);
    let angles = Angles::new([1, 2, 32], false, |token, cos, sin| {
        cos.fill(0.5);
        sin.fill(token as f32);
    });
    let kept = x();
    let [copied, in_place] = [kept.clone(), x()].map(|x| Host::take(rotate(x, &angles, true)));
    assert!(*copied == *in_place && *Host::take(kept) == values);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 20,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn projection(tokens in 1..22_usize, inputs in 1..140_usize, outputs in 1..80_usize, rank in 0..3_usize, kind in 0..WEIGHT_TYPES.len()) {
        check_projection([tokens, inputs, outputs, rank * 5], WEIGHT_TYPES[kind], ComputeDtype::F32);
    }

    #[test]
    fn attention(
        sizes in [1..3_usize, 1..25_usize, 1..3_usize, 1..4_usize, 1..5_usize],
        cached in prop_oneof![Just(0), 1..30_usize],
        causal in any::<bool>(),
        window in proptest::option::of(1..12_usize),
        cut in 0..9_usize,
        in_bf16 in any::<bool>(),
    ) {
        let [batch, seq, key_heads, group, dim] = sizes;
        let sizes = [batch, seq, key_heads, group, [6, 16, 18, 32][dim - 1]];
        check_attention(sizes, cached, Reach { causal, window }, cut, ComputeDtype::F32);
        if in_bf16 {
            check_attention(sizes, 0, Reach { causal, window }, cut, ComputeDtype::Bf16);
        }
    }

    #[test]
    fn rotation(seq in 1..5_usize, heads in 1..5_usize, pairs in 1..20_usize, rest in 0..3_usize, flags: [bool; 3]) {
        agree(|with| with.rotation([seq, heads, pairs, rest], flags));
    }

    #[test]
    fn norm_and_gate(tokens in 1..6_usize, width in 1..70_usize, gelu: bool) {
        let activation = if gelu { Activation::GeluTanh } else { Activation::Silu };
        for compute_dtype in [ComputeDtype::F32, ComputeDtype::Bf16] {
            agree_in(compute_dtype, |with| {
                let [x, up] = [(); 2].map(|()| with.tensor([tokens, width]));
                let norm = with.gain(width, 0.0, 0.01);
                with.gated(activation, with.norm(x, norm) * 8.0, up)
            });
        }
    }

    #[test]
    fn embedding_and_tied_head(sizes in [1..30_usize, 2..90, 1..20, 1..30], kind in 0..WEIGHT_TYPES.len(), changed: bool) {
        for scoring in [Scoring::CrossEntropy, Scoring::LogProbs] {
            agree(|with| with.tied_head(sizes, WEIGHT_TYPES[kind], changed, 1.0, scoring));
        }
    }

    #[cfg(feature = "text")]
    #[test]
    fn divergence_from_a_teacher(sizes in [1..30_usize, 2..90, 1..20, 1..30], kind in 0..WEIGHT_TYPES.len()) {
        for divergence in [Divergence::Forward, Divergence::Reverse] {
            agree(|with| with.divergence(sizes, WEIGHT_TYPES[kind], divergence));
        }
    }

    #[test]
    fn delta_rule_at_any_size(sizes in [1..40_usize, 1..3, 1..3, 2..20, 1..20], rate in 0.0..2.0_f32) {
        agree(|with| with.delta_rule(sizes, rate));
    }

    #[test]
    fn cache_append(seq in 1..5_usize, at in 0..4_usize) {
        agree(|with| with.append(seq, at));
    }

    #[test]
    fn adamw_step(len in 1..70_usize) {
        agree(|with| with.adamw(len, 0.1, 1e-8));
    }
}
