//! Attention and its gradients against plain sums in f64, for both kinds of word.

use std::ops::Range;

use half::bf16;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::kernels::cpu::gemm::{Rounded, Word};
use crate::kernels::cpu::simd::Level;

/// The result, and the gradients of the queries, keys and values. The keys must be in f32.
fn reference(attention: &Attention, grad: &[f32]) -> [Vec<f64>; 4] {
    let [_, seq, heads, dim] = attention.shape;
    let wide = |values: &[f32]| Vec::from_iter(values.iter().copied().map(f64::from));
    let [queries, keys, values, grad] =
        [attention.queries, attention.keys, attention.values, grad].map(wide);
    let dot = |a: &[f64], b: &[f64]| (0..dim).map(|i| a[i] * b[i]).sum::<f64>();
    let scale = (dim as f64).sqrt().recip();
    let [mut out, mut grad_queries, mut grad_keys, mut grad_values] =
        [&queries, &queries, &keys, &values].map(|like| vec![0.0; like.len()]);
    for row in 0..queries.len() / dim {
        let q = row * dim;
        let head = row / (seq * heads) * attention.key_heads + row % heads / attention.group();
        let seen = attention.visible[row / heads].clone();
        let seen = Vec::from_iter(seen.map(|key| attention.offset(head, key)));
        let power = |k: usize| (scale * dot(&queries[q..], &keys[k..])).exp();
        let total: f64 = seen.iter().map(|&k| power(k)).sum();
        for &k in &seen {
            let weight = power(k) / total;
            (0..dim).for_each(|i| out[q + i] += weight * values[k + i]);
        }
        for &k in &seen {
            let weight = power(k) / total;
            let slope = weight * (dot(&grad[q..], &values[k..]) - dot(&grad[q..], &out[q..]));
            for i in 0..dim {
                grad_queries[q + i] += scale * slope * keys[k + i];
                grad_keys[k + i] += scale * slope * queries[q + i];
                grad_values[k + i] += weight * grad[q + i];
            }
        }
    }
    [out, grad_queries, grad_keys, grad_values]
}

/// Causal attention within a window, after `cached` keys in a cache that has room to spare.
fn check([batch, seq, key_heads, group, dim]: [usize; 5], cached: usize, window: usize) {
    let mut generator = ChaCha8Rng::seed_from_u64(3);
    let mut random = |len: usize| {
        let values = (0..len).map(|_| bf16::from_f32(generator.random_range(-1.5..1.5)).to_f32());
        Vec::from_iter(values)
    };
    let capacity = cached + seq + 3;
    let [queries, grad] = [batch * seq * key_heads * group * dim; 2].map(&mut random);
    let [keys, values] = [batch * key_heads * capacity * dim; 2].map(&mut random);
    let ends = (0..batch).flat_map(|_| cached + 1..=cached + seq);
    let visible: Vec<Range<usize>> = ends.map(|end| end.saturating_sub(window)..end).collect();
    let plain = Attention {
        queries: &queries,
        keys: &keys,
        values: &values,
        format: KvFormat::F32,
        word: Word::F32,
        shape: [batch, seq, key_heads * group, dim],
        key_heads,
        key_strides: [key_heads * capacity * dim, capacity * dim, dim],
        visible: &visible,
    };
    let [keys, values] = [&keys, &values].map(|all| Rounded::new(all, dim).into_words());
    let paired = Attention {
        keys: &keys,
        values: &values,
        format: KvFormat::Bf16,
        word: Word::Bf16Pair,
        ..plain
    };
    let expected = reference(&plain, &grad);
    Level::each(|level| {
        for (attention, tolerance) in [(plain, 1e-5), (paired, 1e-2)] {
            let (out, log_sums) = attention.forward();
            let outcome = Outcome {
                out: &out,
                log_sums: &log_sums,
                grad: &grad,
                grad_log_sums: None,
            };
            let grads = attention.backward(outcome);
            for (part, found) in [&out].into_iter().chain(&grads).enumerate() {
                let expected = &expected[part];
                let largest = expected.iter().fold(0.0, |top, value| value.abs().max(top));
                assert_eq!(found.len(), expected.len());
                for (i, (&a, b)) in found.iter().zip(expected).enumerate() {
                    assert!(
                        (f64::from(a) - b).abs() <= tolerance * largest,
                        "{level:?}, {:?}, result {part}, [{i}]: {a} is not {b}",
                        attention.word
                    );
                }
            }
        }
    });
}

#[test]
fn tiles_at_odd_starts_and_ends() {
    check([1, 101, 1, 1, 16], 0, 999);
    check([2, 23, 2, 3, 6], 9, 4);
    check([1, 7, 1, 3, 70], 104, 100);
}

#[test]
fn decoding_across_chunks() {
    check([2, 1, 2, 3, 16], 300, 290);
    check([1, 2, 1, 2, 80], 40, 999);
    check([1, 1, 1, 5, 32], 21, 999);
}

#[test]
fn an_outlier_channel_costs_the_others_little_in_q8() {
    let mut generator = ChaCha8Rng::seed_from_u64(5);
    let mut rows = Vec::from_iter((0..8 * 64).map(|_| generator.random_range(-1.0..1.0_f32)));
    rows.iter_mut().step_by(64).for_each(|value| *value = 50.0);
    rows[..64].fill(0.0);
    rows[64] = f32::NAN;
    Level::each(|_| {
        let found = KvFormat::Q8.unpack(&KvFormat::Q8.pack(&rows, 64), 64);
        assert_eq!(found[..64], [0.0; 64]);
        assert!(found[64..128].iter().all(|value| value.is_nan()));
        // Without the rotation, a step would be 50 / 127, and an error up to 0.2.
        for (a, b) in found.iter().zip(&rows).skip(128) {
            assert!((a - b).abs() < 0.07, "{a} is not {b}");
        }
    });
}
