//! Cross-attention, and RoPE over several axes, against f64 maths.

use burn::tensor::{Bool, Tensor};
use rotary_lm::{
    AttentionMask, AttentionTensors, Axes, MultiAxis, MultiHeadAttention, MultiHeadAttentionConfig,
    Pairing, Positions, RopeScaling, RotaryEncodingConfig, SelfExtend, TokenLayout,
};

use crate::support::*;

const DIM: usize = 12;
const HEADS: usize = 4;
const KEY_HEADS: usize = 2;
const WIDTH: usize = 10;
const BASE: f64 = 100.0;

fn wide<const D: usize>(tensor: Tensor<D>) -> Vec<f64> {
    values(tensor).into_iter().map(f64::from).collect()
}

fn narrow(values: &[f64]) -> Vec<f32> {
    values.iter().map(|&value| value as f32).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The angle of each pair for a token at `position`.
fn angles(multi_axis: &MultiAxis, position: &[usize]) -> Vec<f64> {
    let (MultiAxis::Axial(axes) | MultiAxis::Sections(axes)) = multi_axis else {
        unreachable!()
    };
    let mut angles = Vec::new();
    for (&pairs, &at) in axes.iter().zip(position) {
        for pair in 0..pairs {
            let exponent = match multi_axis {
                MultiAxis::Axial(_) => pair as f64 / pairs as f64,
                _ => angles.len() as f64 / (DIM / 2) as f64,
            };
            angles.push(at as f64 * BASE.powf(-exponent));
        }
    }
    angles
}

fn rotated(heads: &[f64], angles: &[f64], pairing: Pairing) -> Vec<f64> {
    let mut out = heads.to_vec();
    for head in out.chunks_mut(DIM) {
        for (pair, angle) in angles.iter().enumerate() {
            let (a, b) = match pairing {
                Pairing::Interleaved => (2 * pair, 2 * pair + 1),
                Pairing::HalfSplit => (pair, pair + DIM / 2),
            };
            let (sin, cos) = angle.sin_cos();
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
    }
    out
}

fn rope(multi_axis: &MultiAxis) -> RotaryEncodingConfig {
    let config = RotaryEncodingConfig::new(DIM).with_base(BASE);
    config.with_multi_axis(Some(multi_axis.clone()))
}

#[test]
fn each_axis_rotates_its_own_pairs() {
    let x = noise([2, 24, 3, DIM], 1, &device());
    for (multi_axis, grid) in [
        (MultiAxis::Axial(vec![3, 3]), &[4, 6][..]),
        (MultiAxis::Axial(vec![1, 2, 3]), &[2, 3, 4]),
        (MultiAxis::Sections(vec![2, 1, 3]), &[2, 3, 4]),
    ] {
        for pairing in [Pairing::HalfSplit, Pairing::Interleaved] {
            let mut expected = Vec::new();
            for (token, heads) in wide(x.clone()).chunks(3 * DIM).enumerate() {
                let cell = token % 24;
                let position = match grid.len() {
                    2 => vec![cell / 6, cell % 6],
                    _ => vec![cell / 12, cell / 4 % 3, cell % 4],
                };
                expected.extend(rotated(heads, &angles(&multi_axis, &position), pairing));
            }
            let rope = rope(&multi_axis).with_pairing(pairing).init().unwrap();
            let found = values(rope.forward(x.clone(), Positions::grid(grid), Axes::SeqFirst));
            assert_close(&found, &narrow(&expected), 1e-6, format!("{multi_axis:?}"));
        }
    }

    // Text among M-RoPE's images has one position for all axes, and is rotated as by plain RoPE.
    let sections = rope(&MultiAxis::Sections(vec![2, 1, 3]));
    let [plain, sections] = [sections.clone().with_multi_axis(None), sections]
        .map(|config| values(config.init().unwrap().forward(x.clone(), 7, Axes::SeqFirst)));
    assert_eq!(plain, sections);
}

/// Attention in f64 for one row. Each token comes with its angles.
struct Reference {
    /// Queries, keys, values and output.
    weights: [Vec<f64>; 4],
}

impl Reference {
    fn new(memory_width: usize, config: MultiHeadAttentionConfig) -> (Self, MultiHeadAttention) {
        let shapes = [
            [HEADS * DIM, WIDTH],
            [KEY_HEADS * DIM, memory_width],
            [KEY_HEADS * DIM, memory_width],
            [WIDTH, HEADS * DIM],
        ];
        let device = device().autodiff();
        let tensors: [_; 4] = std::array::from_fn(|i| noise(shapes[i], i, &device) * 0.3);
        let weights = tensors.clone().map(wide);
        let [q, k, v, o] = tensors;
        let config = config.with_memory_width(Some(memory_width));
        let layer = config.init_with(AttentionTensors::new(q, k, v, o));
        (Self { weights }, layer.unwrap())
    }

    fn project(&self, which: usize, x: &[f64]) -> Vec<f64> {
        let rows = self.weights[which].chunks(x.len());
        rows.map(|row| dot(row, x)).collect()
    }

    fn attend(&self, x: &[f64], angles: &[f64], memory: &[(&[f64], Vec<f64>)]) -> Vec<f64> {
        let queries = rotated(&self.project(0, x), angles, Pairing::HalfSplit);
        let mut mixed = Vec::new();
        for (head, query) in queries.chunks(DIM).enumerate() {
            let own = head / (HEADS / KEY_HEADS) * DIM;
            let mut sum = [0.0; DIM];
            let mut total = 0.0;
            for (source, angles) in memory {
                let keys = rotated(&self.project(1, source), angles, Pairing::HalfSplit);
                let weight = (dot(query, &keys[own..]) / (DIM as f64).sqrt()).exp();
                for (sum, value) in sum.iter_mut().zip(&self.project(2, source)[own..]) {
                    *sum += weight * value;
                }
                total += weight;
            }
            mixed.extend(sum.map(|sum| sum / total));
        }
        self.project(3, &mixed)
    }
}

fn config() -> MultiHeadAttentionConfig {
    MultiHeadAttentionConfig::new(WIDTH, HEADS)
        .with_key_heads(Some(KEY_HEADS))
        .with_head_dim(Some(DIM))
        .with_causal(false)
}

#[test]
fn self_attention_over_an_image() {
    let axes = MultiAxis::Axial(vec![3, 3]);
    let (reference, layer) = Reference::new(WIDTH, config().with_rope(Some(rope(&axes))));
    let x = noise([1, 6, WIDTH], 9, &device().autodiff());
    let all = wide(x.clone());
    let patches = all.chunks(WIDTH).enumerate();
    let patches = Vec::from_iter(patches.map(|(i, x)| (x, angles(&axes, &[i / 3, i % 3]))));
    let expected = patches
        .iter()
        .flat_map(|(x, own)| reference.attend(x, own, &patches));
    let layout = TokenLayout::default().with_positions(Positions::grid(&[2, 3]));
    let found = values(layer.forward(x, &layout, None));
    assert_close(&found, &narrow(&Vec::from_iter(expected)), 1e-5, "patches");
}

#[test]
fn cross_attention_and_its_gradients() {
    let device = device().autodiff();
    let axes = MultiAxis::Sections(vec![2, 4]);
    // The memory is once longer and once shorter than the queries.
    for (seq, rotary) in [(4, true), (9, false)] {
        let config = config().with_rope(Some(rope(&axes))).with_rotary(rotary);
        let (reference, layer) = Reference::new(7, config);
        let lengths = [6, 4];
        let angles =
            |position: [usize; 2]| angles(&axes, &position.map(|at| at * usize::from(rotary)));
        let exact = |x: &[f64], source: &[f64]| {
            let mut out = Vec::new();
            for (token, x) in x.chunks(WIDTH).enumerate() {
                let row = token / seq;
                let patches = source
                    .chunks(7)
                    .skip(6 * row)
                    .take(lengths[row])
                    .enumerate();
                let memory = Vec::from_iter(patches.map(|(i, own)| (own, angles([i / 3, i % 3]))));
                out.extend(reference.attend(x, &angles([5 + token % seq; 2]), &memory));
            }
            out
        };
        let x = noise([2, seq, WIDTH], 5, &device).require_grad();
        let source = noise([2, 6, 7], 6, &device).require_grad();
        let upstream = noise([2, seq, WIDTH], 7, &device);
        let inputs = [wide(x.clone()), wide(source.clone())];
        let expected = narrow(&exact(&inputs[0], &inputs[1]));

        // Central differences in f64.
        let direction = wide(upstream.clone());
        let gradients = [0, 1].map(|which| {
            let slope = |index: usize| {
                let [low, high] = [-1e-5, 1e-5].map(|step| {
                    let mut moved = inputs.clone();
                    moved[which][index] += step;
                    dot(&exact(&moved[0], &moved[1]), &direction)
                });
                ((high - low) / 2e-5) as f32
            };
            Vec::from_iter((0..inputs[which].len()).step_by(5).map(slope))
        });

        // Padding is hidden by the memory's lengths, or by a mask, which takes the dense path.
        let layout = TokenLayout::default().with_positions(5);
        let padding = [[[[false; 6]]], [[[false, false, false, false, true, true]]]];
        let masked = layout
            .clone()
            .with_blocked(Tensor::<4, Bool>::from_data(padding, &device));
        for (layout, lengths) in [(layout, lengths), (masked, [6, 6])] {
            let memory = layer
                .memory(source.clone(), Positions::grid(&[2, 3]))
                .unwrap();
            let memory = memory.with_lengths(&lengths).unwrap();
            let out = layer.forward_cross(x.clone(), &layout, &memory).unwrap();
            assert_close(&values(out.clone()), &expected, 1e-5, "the output");
            let grads = (out * upstream.clone()).sum().backward();
            for (input, expected) in [&x, &source].into_iter().zip(&gradients) {
                let found = values(input.grad(&grads).unwrap()).into_iter().step_by(5);
                assert_close(&Vec::from_iter(found), expected, 1e-4, "a gradient");
            }
        }
    }
}

#[test]
fn what_does_not_fit_is_refused() {
    let device = device();
    let plain = TokenLayout::default();
    let x = noise([2, 6, WIDTH], 0, &device);
    let causal = config().with_causal(true).init(&device).unwrap();
    let memory = causal.memory(x.clone(), 0).unwrap();
    assert_refused(
        causal.forward_cross(x.clone(), &plain, &memory),
        &["with_causal(false)"],
    );
    assert_refused(memory.clone().with_lengths(&[6, 0]), &["from 1 to 6"]);

    let layer = config().with_memory_width(Some(7)).init(&device).unwrap();
    assert_refused(layer.memory(x.clone(), 0), &["width of 10"]);
    assert_refused(
        layer.try_forward(x.clone(), &plain, None),
        &["only do cross-attention"],
    );
    let one_row = x.clone().narrow(0, 0, 1);
    assert_refused(
        layer.forward_cross(one_row, &plain, &memory),
        &["another batch"],
    );

    let encoder = config().init(&device).unwrap();
    let padded = plain
        .clone()
        .with_mask(AttentionMask::right_padded(&[6, 4]));
    assert_refused(
        encoder.forward_cross(x.clone(), &padded, &memory),
        &["`Memory::with_lengths`"],
    );
    let mut memory = memory.with_lengths(&[6, 4]).unwrap();
    let both = encoder.forward_cross(x.clone(), &plain, &memory).unwrap();
    assert_refused(memory.select_rows(&[2]), &["2 rows"]);
    memory.select_rows(&[1]).unwrap();
    let second = encoder
        .forward_cross(x.clone().narrow(0, 1, 1), &plain, &memory)
        .unwrap();
    assert_close(
        &values(second),
        &values(both.narrow(0, 1, 1)),
        1e-5,
        "a selected row",
    );

    let grid = plain.with_positions(Positions::grid(&[2, 3]));
    assert_refused(causal.try_forward(x, &grid, None), &["2 axes"]);
    assert_refused(rope(&MultiAxis::Axial(vec![3, 2])).init(), &["6 pairs"]);
    let scaled =
        rope(&MultiAxis::Axial(vec![3, 3])).with_scaling(RopeScaling::Linear { factor: 2.0 });
    assert_eq!(scaled.init().unwrap().frequencies(1)[3], 0.5);
    let extended = config().with_causal(true).with_rope(Some(scaled));
    let extended = extended.with_self_extend(Some(SelfExtend::for_length(64)));
    assert_refused(extended.init(&device), &["one axis"]);
}
