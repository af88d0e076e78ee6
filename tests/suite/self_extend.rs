//! Self-extend in the attention layer, against the rule written out in f64.

use burn::tensor::{Device, Tensor, TensorData};
use proptest::prelude::*;
use rotary_lm::{
    AttentionMask, AttentionTensors, KvCache, MultiHeadAttention, MultiHeadAttentionConfig,
    Pairing, Positions, RopeScaling, RotaryEncodingConfig, SelfExtend, TokenLayout, Yarn,
};

use crate::support::*;

const WIDTH: usize = 4;
const HEADS: usize = 4;
const KEY_HEADS: usize = 2;
const DIM: usize = 4;
const BASE: f64 = 30.0;

/// `G` is 2 from token 10, 3 from token 12, and 6 by token 28.
fn rule() -> SelfExtend {
    SelfExtend::new(10, 3, 8)
}

fn config(rule: Option<SelfExtend>) -> MultiHeadAttentionConfig {
    MultiHeadAttentionConfig::new(WIDTH, HEADS)
        .with_key_heads(Some(KEY_HEADS))
        .with_head_dim(Some(DIM))
        .with_rope(Some(RotaryEncodingConfig::new(DIM).with_base(BASE)))
        .with_self_extend(rule)
}

fn matrices(dim: usize, device: &Device) -> [Tensor<2>; 4] {
    let queries = [HEADS * dim, WIDTH];
    let keys = [KEY_HEADS * dim, WIDTH];
    let mut seeds = 1..;
    [queries, keys, keys, [WIDTH, HEADS * dim]]
        .map(|shape| noise(shape, seeds.next().unwrap(), device) * 0.7)
}

fn layer(config: &MultiHeadAttentionConfig, device: &Device) -> MultiHeadAttention {
    let [q, k, v, o] = matrices(config.head_dim.unwrap(), device);
    config.init_with(AttentionTensors::new(q, k, v, o)).unwrap()
}

fn wide<const D: usize>(tensor: Tensor<D>) -> Vec<f64> {
    values(tensor).into_iter().map(f64::from).collect()
}

fn narrow(values: Vec<f64>) -> Vec<f32> {
    values.into_iter().map(|value| value as f32).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

enum Key {
    Hidden,
    /// Near, or one of the first four.
    Plain,
    Far {
        group: usize,
    },
}

/// The layer in f64, one score at a time.
struct Reference {
    rule: SelfExtend,
    /// The layer's own sliding window.
    window: usize,
    matrices: [Vec<f64>; 4],
}

impl Reference {
    fn new(config: &MultiHeadAttentionConfig) -> Self {
        Self {
            rule: config.self_extend.unwrap(),
            window: config.window.unwrap_or(usize::MAX),
            matrices: matrices(DIM, &device()).map(wide),
        }
    }

    /// The distance from query `i` to key `j`, and how the key counts.
    fn place(&self, i: usize, j: usize) -> (usize, Key) {
        let rule = &self.rule;
        if i - j >= self.window {
            return (0, Key::Hidden);
        }
        let fits = (i + 1).min(self.window) <= rule.trained_length;
        if fits || i - j < rule.window {
            return (i - j, Key::Plain);
        }
        let query = |group: usize| i / group + rule.window - rule.window / group;
        let group = (1..=i + 1).find(|&group| query(group) < rule.distance_limit);
        let group = group.unwrap();
        let key = match j {
            0..4 => Key::Plain,
            _ if rule.sees_far_keys => Key::Far { group },
            _ => Key::Hidden,
        };
        (query(group) - j / group, key)
    }

    /// The unnormalized weights of one head's keys for query `i`.
    fn powers(&self, query: &[f64], keys: &[&[f64]], i: usize) -> Vec<f64> {
        let sharpness = self.rule.sharpness;
        let mut scores = Vec::new();
        let mut far_sum = 0.0;
        for (j, key) in keys[..=i].iter().enumerate() {
            let (distance, kind) = self.place(i, j);
            let score = Self::score(query, key, distance);
            if let Key::Far { .. } = kind {
                far_sum += (sharpness * score).exp();
            }
            scores.push((score, kind));
        }
        let power = |(score, kind): (f64, Key)| match kind {
            Key::Hidden => 0.0,
            Key::Plain => score.exp(),
            Key::Far { group } => {
                let share = (sharpness * score).exp() / far_sum;
                let weight = |group: f64| group.powf(-self.rule.damping);
                let group = group as f64;
                let saturated = self
                    .rule
                    .saturation_group
                    .map_or(group, |at| group.min(at as f64));
                // As if the crowd had stopped growing, unless damping alone does more than that.
                let capped = weight(saturated) * (saturated / group).powf(1.0 / sharpness);
                share * far_sum.powf(1.0 / sharpness) * capped.min(weight(group))
            }
        };
        scores.into_iter().map(power).collect()
    }

    fn score(query: &[f64], key: &[f64], distance: usize) -> f64 {
        let mut sum = 0.0;
        for a in 0..DIM / 2 {
            let b = a + DIM / 2;
            let angle = distance as f64 * BASE.powf(-2.0 * a as f64 / DIM as f64);
            let (sin, cos) = angle.sin_cos();
            sum += (query[a] * cos - query[b] * sin) * key[a];
            sum += (query[a] * sin + query[b] * cos) * key[b];
        }
        sum / (DIM as f64).sqrt()
    }

    /// One sequence, `[seq, WIDTH]`.
    fn forward(&self, x: &[f64]) -> Vec<f64> {
        let times = |matrix: &[f64], x: &[f64]| -> Vec<f64> {
            matrix.chunks(x.len()).map(|row| dot(row, x)).collect()
        };
        let [queries, keys, values] = [0, 1, 2]
            .map(|which| Vec::from_iter(x.chunks(WIDTH).map(|x| times(&self.matrices[which], x))));
        let mut out = Vec::new();
        for (i, query) in queries.iter().enumerate() {
            let mut mixed = vec![0.0; HEADS * DIM];
            for head in 0..HEADS {
                let own = head * DIM;
                let shared = head / (HEADS / KEY_HEADS) * DIM;
                let keys = Vec::from_iter(keys.iter().map(|key| &key[shared..]));
                let powers = self.powers(&query[own..], &keys, i);
                let total: f64 = powers.iter().sum();
                for (power, value) in powers.iter().zip(&values) {
                    for at in 0..DIM {
                        mixed[own + at] += power / total * value[shared + at];
                    }
                }
            }
            out.extend(times(&self.matrices[3], &mixed));
        }
        out
    }

    /// The gradient of `x`, by central differences, where that of the output is `grad`.
    fn backward(&self, x: &[f64], grad: &[f64]) -> Vec<f64> {
        const STEP: f64 = 1e-5;
        let moved = |at: usize, step: f64| {
            let mut x = x.to_vec();
            x[at] += step;
            dot(&self.forward(&x), grad)
        };
        Vec::from_iter((0..x.len()).map(|at| (moved(at, STEP) - moved(at, -STEP)) / (2.0 * STEP)))
    }
}

/// Rows of segments with these lengths, for the tokens in `columns`.
fn packed(rows: &[&[usize]], columns: std::ops::Range<usize>) -> TokenLayout {
    let mut positions = Vec::new();
    let mut starts = Vec::new();
    for lengths in rows {
        let row = Vec::from_iter(lengths.iter().flat_map(|&len| 0..len));
        starts.push(Vec::from_iter((0..row.len()).filter(|&at| row[at] == 0)));
        positions.push(row[columns.clone()].to_vec());
    }
    TokenLayout::default()
        .with_positions(Positions::per_token(positions))
        .with_mask(AttentionMask::segments(starts))
}

/// `each` of the values of every segment, end to end.
fn by_segment(rows: &[&[usize]], each: impl Fn(std::ops::Range<usize>) -> Vec<f64>) -> Vec<f32> {
    let mut all = Vec::new();
    for &len in rows.concat().iter() {
        all.extend(each(all.len()..all.len() + len * WIDTH));
    }
    narrow(all)
}

/// A whole pass with its gradient, and a pass through a cache, on `device`.
pub fn self_extend(device: &Device) {
    let rows: [&[usize]; 2] = [&[24], &[2, 13, 9]];
    let config = config(Some(rule()));
    let reference = Reference::new(&config);
    let x = noise([2, 24, WIDTH], 0, device);
    let grad = noise([2, 24, WIDTH], 7, device);
    let [wide_x, wide_grad] = [&x, &grad].map(|tensor| wide(tensor.clone()));
    let expected = by_segment(&rows, |part| reference.forward(&wide_x[part]));
    let expected_grad = by_segment(&rows, |part| {
        reference.backward(&wide_x[part.clone()], &wide_grad[part])
    });

    let trainable = layer(&config, &device.clone().autodiff());
    let layout = packed(&rows, 0..24);
    for with_weights in [false, true] {
        let x = x.clone().autodiff().require_grad();
        let out = match with_weights {
            false => trainable.forward(x.clone(), &layout, None),
            true => trainable.forward_with_weights(x.clone(), &layout, None).0,
        };
        let grads = (out.clone() * grad.clone().autodiff()).backward();
        assert_close(&values(out), &expected, 3e-5, "the output");
        let found = values(x.grad(&grads).unwrap());
        assert_close(&found, &expected_grad, 1e-4, "the gradient");
    }

    let layer = layer(&config, device);
    let mut cache = KvCache::default();
    let mut outs = Vec::new();
    for columns in [0..9, 9..19, 19..20, 20..21, 21..24] {
        let piece = x.clone().narrow(1, columns.start, columns.len());
        outs.push(layer.forward(piece, &packed(&rows, columns), Some(&mut cache)));
    }
    assert_close(&values(Tensor::cat(outs, 1)), &expected, 3e-5, "cached");
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn any_rule_through_any_split_equals_the_reference(
        (window, far_positions, spare) in (1..6_usize, 1..6_usize, 0..4_usize),
        (damping, sharpness) in prop_oneof![Just((0.5, 1.0)), (0.0..1.0, 1.0..2.0)],
        saturation_group in proptest::option::of(1..6_usize),
        far_keys in proptest::bool::weighted(0.8),
        layer_window in proptest::option::weighted(0.3, 4..25_usize),
        pieces in proptest::collection::vec((1..14_usize, 0..20_usize), 2..6),
        cut in 0..20_usize,
    ) {
        let distance_limit = window + far_positions;
        let rule = SelfExtend::new(distance_limit + spare, window, distance_limit)
            .with_damping(damping)
            .with_sharpness(sharpness)
            .with_saturation_group(saturation_group)
            .with_sees_far_keys(far_keys);
        let config = config(Some(rule)).with_window(layer_window);
        let layer = layer(&config, &device());
        let seq: usize = pieces.iter().map(|(len, _)| len).sum();
        let cut = cut.min(seq);
        let rows: [&[usize]; 2] = [&[seq], &[cut, seq - cut]];
        let longer: [&[usize]; 2] = [&[seq + 20], &[cut, seq - cut + 20]];
        let x = noise([2, seq, WIDTH], 0, &device());
        let wide_x = wide(x.clone());
        let reference = Reference::new(&config);
        let expected = by_segment(&rows, |part| reference.forward(&wide_x[part]));

        let whole = layer.forward(x.clone(), &packed(&rows, 0..seq), None);
        assert_close(&values(whole), &expected, 3e-5, "whole");
        let mut cache = KvCache::default();
        let mut outs = Vec::new();
        for (len, taken_back) in pieces {
            // Tokens that are taken back leave no trace, though they made keys far.
            let at = cache.len();
            if taken_back > 0 {
                let other = noise([2, taken_back, WIDTH], 9, &device());
                layer.forward(other, &packed(&longer, at..at + taken_back), Some(&mut cache));
                cache.truncate(at);
            }
            let layout = packed(&rows, at..at + len);
            outs.push(layer.forward(x.clone().narrow(1, at, len), &layout, Some(&mut cache)));
        }
        assert_close(&values(Tensor::cat(outs, 1)), &expected, 3e-5, "cached");
    }

    #[test]
    fn distances_follow_the_rule(length in 2..5000_usize, query in 0..100_000_usize, share in 0.0..1.0) {
        let rule = SelfExtend::for_length(length);
        let key = (query as f64 * share) as usize;
        let (expected, _) = Reference::new(&config(Some(rule))).place(query, key);
        prop_assert_eq!(rule.distance(query, key), expected);
        prop_assert!(expected < length);
    }
}

#[test]
fn inside_the_trained_length_every_bit_is_the_same() {
    let rule = SelfExtend::for_length(70);
    let layout = TokenLayout::default();
    let x = noise([1, 150, WIDTH], 0, &device());
    let [plain, extended] = [None, Some(rule)].map(|rule| {
        let layer = layer(&config(rule), &device());
        [70, 150].map(|seq| values(layer.forward(x.clone().narrow(1, 0, seq), &layout, None)))
    });
    assert_eq!(plain[0], extended[0]);
    let inside = 70 * WIDTH;
    assert_eq!(plain[1][..inside], extended[1][..inside]);
    assert_ne!(plain[1][inside..][..WIDTH], extended[1][inside..][..WIDTH]);
}

#[test]
fn the_usual_rule_saturates_only_past_four_times_the_length() {
    let rule = SelfExtend::for_length(16);
    let x = noise([1, 128, WIDTH], 0, &device());
    let [saturating, plain] = [rule, rule.with_saturation_group(None)].map(|rule| {
        let layer = layer(&config(Some(rule)), &device());
        values(layer.forward(x.clone(), &TokenLayout::default(), None))
    });
    assert_eq!(saturating[..64 * WIDTH], plain[..64 * WIDTH]);
    assert_ne!(saturating[127 * WIDTH..], plain[127 * WIDTH..]);
}

#[test]
fn far_keys_are_scored_as_keys_at_their_remapped_distance_under_any_rope() {
    let rope = RotaryEncodingConfig::new(16);
    let ropes = [
        rope.clone().with_pairing(Pairing::Interleaved),
        rope.clone().with_rotary_dim(Some(6)),
        rope.with_scaling(RopeScaling::Yarn(Yarn::new(2.0, 5))),
    ];
    let rule = rule().with_damping(0.0).with_sharpness(1.0);
    let x = noise([1, 30, WIDTH], 0, &device());
    let positions = (0..30).map(|key| 10 - rule.distance(29, key)).collect();
    let remapped = TokenLayout::default().with_positions(Positions::per_token(vec![positions]));
    for rope in ropes {
        let config = config(None).with_head_dim(Some(16)).with_rope(Some(rope));
        let expected = layer(&config, &device()).forward(x.clone(), &remapped, None);
        let layer = layer(&config.with_self_extend(Some(rule)), &device());
        let mut cache = KvCache::default();
        let layout = TokenLayout::default();
        layer.forward(x.clone().narrow(1, 0, 29), &layout, Some(&mut cache));
        let last = layer.forward(x.clone().narrow(1, 29, 1), &layout, Some(&mut cache));
        let expected = values(expected.narrow(1, 29, 1));
        assert_close(&values(last), &expected, 1e-4, "the last token");
    }
}

#[test]
fn a_layer_without_the_rule_can_take_over_the_cache() {
    let layout = TokenLayout::default();
    let x = noise([1, 30, WIDTH], 0, &device());
    let plain = layer(&config(None), &device());
    let mut cache = KvCache::default();
    let extended = layer(&config(Some(rule())), &device());
    extended.forward(x.clone().narrow(1, 0, 29), &layout, Some(&mut cache));
    let last = plain.forward(x.clone().narrow(1, 29, 1), &layout, Some(&mut cache));
    let expected = plain.forward(x, &layout, None).narrow(1, 29, 1);
    assert_close(&values(last), &values(expected), 3e-5, "the last token");
}

#[test]
fn a_bias_joins_the_one_softmax() {
    let layer = layer(&config(Some(rule())), &device());
    let x = noise([1, 20, WIDTH], 0, &device());
    let bias = Vec::from_iter((0..20).map(|key| if key == 6 { 1.5_f32 } else { 0.0 }));
    let bias = Tensor::from_data(TensorData::new(bias, [1, 1, 1, 20]), &device());
    let layouts = [
        TokenLayout::default(),
        TokenLayout::default().with_bias(bias),
    ];
    let [plain, biased] = layouts.map(|layout| {
        let (_, weights) = layer.forward_with_weights(x.clone(), &layout, None);
        let last = values(weights.narrow(1, 0, 1).narrow(2, 19, 1));
        (last[6] / last[19]).ln()
    });
    assert_close(&[biased - plain], &[1.5], 1e-4, "a far key's log-odds");
}

#[test]
fn settings_that_cannot_work_are_refused() {
    let dynamic = RotaryEncodingConfig::new(DIM).with_scaling(RopeScaling::DynamicNtk {
        factor: 2.0,
        original_length: 10,
    });
    let good = config(Some(rule()));
    for (config, word) in [
        (config(Some(SelfExtend::new(10, 0, 8))), "window"),
        (config(Some(SelfExtend::new(10, 10, 10))), "window"),
        (config(Some(SelfExtend::new(10, 8, 8))), "distance limit"),
        (config(Some(SelfExtend::new(10, 3, 11))), "distance limit"),
        (config(Some(rule().with_damping(f64::NAN))), "damping"),
        (config(Some(rule().with_sharpness(0.5))), "sharpness"),
        (
            config(Some(rule().with_saturation_group(Some(0)))),
            "saturation",
        ),
        (good.clone().with_causal(false), "causal"),
        (good.clone().with_rotary(false), "RoPE"),
        (good.with_rope(Some(dynamic)), "dynamic"),
    ] {
        assert_refused(config.init(&device()), &["self-extend", word]);
    }
}
