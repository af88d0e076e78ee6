//! `MultiHeadAttention` as a layer in someone else's model. Its numbers are checked in
//! `conformance`.

use burn::tensor::Tensor;
use proptest::prelude::*;
use rotary_lm::{
    AttentionMask, AttentionTensors, KvCache, MultiHeadAttention, MultiHeadAttentionConfig,
    Pairing, Positions, RotaryEncodingConfig, TokenLayout,
};

use crate::support::*;

fn config() -> MultiHeadAttentionConfig {
    MultiHeadAttentionConfig::new(20, 6)
        .with_key_heads(Some(2))
        .with_head_dim(Some(8))
}

fn matrices() -> [Tensor<2>; 4] {
    let mut seeds = 1..;
    [[48, 20], [16, 20], [16, 20], [20, 48]]
        .map(|shape| noise(shape, seeds.next().unwrap(), &device()) * 0.3)
}

fn layer(config: &MultiHeadAttentionConfig) -> MultiHeadAttention {
    let [q, k, v, o] = matrices();
    config.init_with(AttentionTensors::new(q, k, v, o)).unwrap()
}

fn plain(layer: &MultiHeadAttention, x: Tensor<3>) -> Vec<f32> {
    values(layer.forward(x, &TokenLayout::default(), None))
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn any_split_through_a_cache_equals_one_pass(
        pieces in proptest::collection::vec(1..20_usize, 1..6),
        window in proptest::option::of(1..9_usize),
    ) {
        let layer = layer(&config().with_window(window));
        let x = noise([2, pieces.iter().sum(), 20], 0, &device());
        let mut cache = KvCache::default();
        let layout = TokenLayout::default();
        let mut parts = Vec::new();
        for piece in pieces {
            // Tokens that are taken back leave no trace.
            let before = cache.len();
            layer.forward(noise([2, 3, 20], 9, &device()), &layout, Some(&mut cache));
            cache.truncate(before);
            parts.push(layer.forward(x.clone().narrow(1, before, piece), &layout, Some(&mut cache)));
        }
        assert_close(&values(Tensor::cat(parts, 1)), &plain(&layer, x), 1e-5, "cached");
    }
}

#[test]
fn a_window_of_four_at_position_nine_sees_six_to_nine() {
    let x = noise([1, 10, 20], 0, &device());
    let (_, weights) = layer(&config().with_window(Some(4))).forward_with_weights(
        x,
        &TokenLayout::default(),
        None,
    );
    for row in values(weights.narrow(2, 9, 1)).chunks(10) {
        assert_eq!(
            Vec::from_iter((0..10).filter(|&key| row[key] > 0.0)),
            [6, 7, 8, 9]
        );
    }
}

#[test]
fn packed_examples_are_computed_as_if_alone() {
    for causal in [true, false] {
        let layer = layer(&config().with_causal(causal));
        let [a, b] = [4, 5].map(|n| noise([1, n, 20], n, &device()));
        let layout = TokenLayout::default()
            .with_positions(Positions::per_token(vec![(0..4).chain(0..5).collect()]))
            .with_mask(AttentionMask::segments(vec![vec![4]]));
        let packed = layer.forward(Tensor::cat(vec![a.clone(), b.clone()], 1), &layout, None);
        assert_close(
            &values(packed),
            &[plain(&layer, a), plain(&layer, b)].concat(),
            1e-5,
            "packed",
        );
    }
}

#[test]
fn converted_weights_give_the_same_attention_under_the_other_pairing() {
    for turned in [8, 4] {
        let half_split = RotaryEncodingConfig::new(8).with_rotary_dim(Some(turned));
        let interleaved = half_split.clone().with_pairing(Pairing::Interleaved);
        let [q, k, v, o] = matrices();
        let x = noise([1, 7, 20], 0, &device());
        let [new_q, new_k] =
            [&q, &k].map(|weight| interleaved.convert_weight(weight.clone(), Pairing::HalfSplit));
        assert_eq!(
            values(half_split.convert_weight(new_q.clone(), Pairing::Interleaved)),
            values(q)
        );
        let meta = config().with_rope(Some(interleaved));
        let expected = plain(&layer(&config().with_rope(Some(half_split))), x.clone());
        assert_ne!(plain(&layer(&meta), x.clone()), expected);
        let converted = meta
            .init_with(AttentionTensors::new(new_q, new_k, v, o))
            .unwrap();
        assert_close(&plain(&converted, x), &expected, 1e-5, "converted");
    }
}

#[test]
fn normed_queries_forget_their_weights_size_and_take_the_gains() {
    let run = |size: f32, gains: [f32; 2]| {
        let [q, k, v, o] = matrices();
        let [on_q, on_k] = gains.map(|gain| Tensor::full([8], gain, &device()));
        let tensors = AttentionTensors::new(q * size, k, v, o).with_qk_norm(on_q, on_k);
        plain(
            &config()
                .with_qk_norm(Some(1e-9))
                .init_with(tensors)
                .unwrap(),
            noise([1, 7, 20], 0, &device()),
        )
    };
    assert_close(&run(5.0, [2.0, 1.0]), &run(1.0, [1.0, 2.0]), 1e-5, "normed");
    assert_ne!(run(1.0, [2.0, 1.0]), run(1.0, [1.0, 1.0]));
}

#[test]
fn settings_and_weights_that_do_not_fit_are_refused() {
    assert_refused(
        MultiHeadAttentionConfig::new(20, 6).init(&device()),
        &["20", "6 heads"],
    );
    assert_refused(
        config().with_key_heads(Some(4)).init(&device()),
        &["4 key heads"],
    );
    let [q, k, v, o] = matrices();
    assert_refused(
        config().init_with(AttentionTensors::new(k, q, v, o)),
        &["Query [48, 20]", "Key [16, 20]"],
    );
}
