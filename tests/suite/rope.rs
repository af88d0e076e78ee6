//! `RotaryEncoding` against the maths, in f64.

use burn::tensor::{Tensor, TensorData};
use proptest::prelude::*;
use rotary_lm::{
    Axes, Llama3, LongRope, Pairing, Positions, RopeScaling, RotaryEncoding, RotaryEncodingConfig,
    Yarn,
};

use crate::support::*;

const PAIRINGS: [Pairing; 2] = [Pairing::Interleaved, Pairing::HalfSplit];

fn turn(rope: &RotaryEncoding, x: &[f32], position: usize) -> Vec<f32> {
    let x = Tensor::from_data(TensorData::new(x.to_vec(), [1, 1, 1, x.len()]), &device());
    values(rope.forward(x, position, Axes::HeadsFirst))
}

fn scaled(dim: usize, base: f64, scaling: RopeScaling) -> RotaryEncoding {
    RotaryEncodingConfig::new(dim)
        .with_base(base)
        .with_scaling(scaling)
        .init()
        .unwrap()
}

/// Each pair's two indices and its angle.
fn pairs(
    dim: usize,
    base: f64,
    position: usize,
    pairing: Pairing,
) -> impl Iterator<Item = (usize, usize, f64)> {
    (0..dim / 2).map(move |i| {
        let (a, b) = if pairing == Pairing::Interleaved {
            (2 * i, 2 * i + 1)
        } else {
            (i, i + dim / 2)
        };
        (
            a,
            b,
            position as f64 * base.powf(-2.0 * i as f64 / dim as f64),
        )
    })
}

/// The rotation as a matrix product, elementwise, and as a product of complex numbers in polar
/// form.
fn three_statements(x: &[f32], base: f64, position: usize, pairing: Pairing) -> [Vec<f32>; 3] {
    let dim = x.len();
    let x = Vec::from_iter(x.iter().map(|&value| f64::from(value)));
    let mut matrix = vec![vec![0.0; dim]; dim];
    let [mut swapped, mut angles, mut complex] = [(); 3].map(|()| vec![0.0; dim]);
    for (a, b, angle) in pairs(dim, base, position, pairing) {
        let (sin, cos) = angle.sin_cos();
        matrix[a][a] = cos;
        matrix[a][b] = -sin;
        matrix[b][a] = sin;
        matrix[b][b] = cos;
        swapped[a] = -x[b];
        swapped[b] = x[a];
        angles[a] = angle;
        angles[b] = angle;
        let modulus = x[a].hypot(x[b]);
        let argument = x[b].atan2(x[a]) + angle;
        complex[a] = modulus * argument.cos();
        complex[b] = modulus * argument.sin();
    }
    let product = matrix
        .iter()
        .map(|row| row.iter().zip(&x).map(|(m, x)| m * x).sum())
        .collect();
    let elementwise = (0..dim)
        .map(|i| x[i] * angles[i].cos() + swapped[i] * angles[i].sin())
        .collect();
    [product, elementwise, complex]
        .map(|all: Vec<f64>| all.into_iter().map(|value| value as f32).collect())
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn it_is_all_three_statements(half in 1..40_usize, base in 10.0..1e6, position in 0..200_000_usize, kind in 0..2_usize) {
        let x = values(noise([2 * half], position, &device()));
        let rope = RotaryEncodingConfig::new(2 * half).with_base(base).with_pairing(PAIRINGS[kind]).init().unwrap();
        for expected in three_statements(&x, base, position, PAIRINGS[kind]) {
            assert_close(&turn(&rope, &x, position), &expected, 1e-6, "rotation");
        }
    }

    #[test]
    fn length_is_kept_and_scores_depend_on_distance_alone(at in [0..9000_usize, 0..9000, 0..99_000], kind in 0..2_usize) {
        let [m, n, shift] = at;
        let rope = RotaryEncodingConfig::new(16).with_pairing(PAIRINGS[kind]).init().unwrap();
        let [q, k] = [m, n + 1].map(|seed| values(noise([16], seed, &device())));
        prop_assert!((dot(&turn(&rope, &q, m), &turn(&rope, &q, m)) - dot(&q, &q)).abs() < 1e-5);
        let score = |shift| dot(&turn(&rope, &q, m + shift), &turn(&rope, &k, n + shift));
        prop_assert!((score(0) - score(shift)).abs() < 1e-5);
    }
}

#[test]
fn known_values_near_and_far() {
    let expected = [
        [-1.1426, 1.9221, 2.9599, 4.0298],
        [-1.9841, 1.9599, 2.4624, 4.0198],
    ];
    for (pairing, expected) in PAIRINGS.into_iter().zip(expected) {
        let rope = |dim| {
            RotaryEncodingConfig::new(dim)
                .with_pairing(pairing)
                .init()
                .unwrap()
        };
        assert_close(
            &turn(&rope(4), &[1.0, 2.0, 3.0, 4.0], 1),
            &expected,
            1e-4,
            "position 1",
        );
        let x = values(noise([128], 0, &device()));
        assert_close(
            &turn(&rope(128), &x, 131_071),
            &three_statements(&x, 1e4, 131_071, pairing)[0],
            1e-6,
            "far",
        );
        // bf16 cannot tell these two positions apart.
        assert_close(
            &[256, 257].map(|at| rope(8).cos_sin(at, 300).0[0]),
            &[-0.0398, 0.8193],
            1e-4,
            "cos",
        );
    }
}

#[test]
fn partial_rotary_leaves_the_rest_untouched() {
    let rope = RotaryEncodingConfig::new(8).with_rotary_dim(Some(4));
    let x = values(noise([8], 1, &device()));
    let expected = [
        &three_statements(&x[..4], 1e4, 5, Pairing::HalfSplit)[0],
        &x[4..],
    ]
    .concat();
    assert_close(
        &turn(&rope.init().unwrap(), &x, 5),
        &expected,
        1e-6,
        "partial",
    );
}

#[test]
fn per_token_positions_in_both_layouts() {
    let rope = RotaryEncodingConfig::new(6).init().unwrap();
    let positions = vec![vec![7, 0, 3], vec![1, 1, 900]];
    let queries = noise([2, 4, 3, 6], 0, &device());
    let keys = noise([2, 2, 3, 6], 1, &device());
    let at = || Positions::per_token(positions.clone());
    let first = rope.forward_qk(queries.clone(), keys.clone(), at(), Axes::HeadsFirst);
    let second = rope.forward_qk(
        queries.clone().swap_dims(1, 2),
        keys.clone().swap_dims(1, 2),
        at(),
        Axes::SeqFirst,
    );
    for (x, first, second) in [(queries, first.0, second.0), (keys, first.1, second.1)] {
        let per_row = x.dims()[1] * 3;
        let x = values(x);
        let turned = |(i, head): (usize, _)| {
            three_statements(head, 1e4, positions[i / per_row][i % 3], Pairing::HalfSplit)[0]
                .clone()
        };
        let expected: Vec<f32> = x.chunks(6).enumerate().flat_map(turned).collect();
        assert_close(&values(first), &expected, 1e-6, "heads first");
        assert_close(
            &values(second.swap_dims(1, 2)),
            &expected,
            1e-6,
            "sequence first",
        );
    }
}

#[test]
fn the_gradient_is_the_opposite_rotation() {
    let rope = RotaryEncodingConfig::new(8).init().unwrap();
    let device = device().autodiff();
    let x = noise([1, 2, 3, 8], 0, &device).require_grad();
    let upstream = noise([1, 2, 3, 8], 1, &device);
    let grads = (rope.forward(x.clone(), 40, Axes::HeadsFirst) * upstream.clone())
        .sum()
        .backward();
    let turned_back = rope.forward(x.grad(&grads).unwrap(), 40, Axes::HeadsFirst);
    assert_close(&values(turned_back), &values(upstream), 1e-6, "gradient");
}

#[test]
fn scalings_give_their_published_numbers() {
    let llama3 = scaled(64, 5e5, RopeScaling::Llama3(Llama3::new(32.0, 8192))).frequencies(1);
    assert!((llama3[31] / 9.418e-8 - 1.0).abs() < 1e-3 && llama3[0] == 1.0);
    let yarn = scaled(8, 1e4, RopeScaling::Yarn(Yarn::new(4.0, 32_768)));
    assert_close(
        &turn(&yarn, &[1.0; 8], 0),
        &[1.13863; 8],
        1e-5,
        "YaRN's magnitude, once",
    );
    let ntk = scaled(8, 1e4, RopeScaling::Ntk { factor: 4.0 }).frequencies(1);
    assert!(ntk[0] == 1.0 && (ntk[3] - 1e-3 / 4.0).abs() < 1e-15);

    let dynamic = scaled(
        8,
        1e4,
        RopeScaling::DynamicNtk {
            factor: 2.0,
            original_length: 16,
        },
    );
    for (length, base) in [(32, 43_267.49_f64), (8, 1e4)] {
        assert!((dynamic.frequencies(length)[1].powi(-4) - base).abs() < 0.01);
        assert!(
            (f64::from(dynamic.cos_sin(5, length).1[1]) - (5.0 * base.powf(-0.25)).sin()).abs()
                < 1e-6
        );
    }
    let long = scaled(
        2,
        1e4,
        RopeScaling::LongRope(LongRope::new(4.0, 16, vec![2.0], vec![8.0])),
    );
    assert_eq!(
        [long.frequencies(16), long.frequencies(17)],
        [[0.5], [0.125]]
    );
    assert!((long.cos_sin(0, 1).0[0] - 1.5_f32.sqrt()).abs() < 1e-6);
}

#[test]
fn bad_settings_are_named() {
    assert_refused(RotaryEncodingConfig::new(7).init(), &["even", "7"]);
    assert_refused(
        RotaryEncodingConfig::new(8).with_base(f64::NAN).init(),
        &["base", "NaN"],
    );
    assert_refused(
        RotaryEncodingConfig::new(8)
            .with_scaling(RopeScaling::Linear { factor: 0.0 })
            .init(),
        &["factor"],
    );
}
