//! Attention and its gradients against plain sums in f64, for both kinds of word and for int8.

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
        allows_int8: false,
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
            let grads = attention.backward_on(1, outcome);
            assert!(grads == attention.backward_on(64, outcome), "{level:?}");
            if seq == 1 {
                let decoded = [1, 64].map(|threads| {
                    let mut results = [vec![0.0; out.len()], vec![0.0; log_sums.len()]];
                    let [out, log_sums] = &mut results;
                    attention.decode(threads, out, log_sums);
                    results
                });
                assert!(decoded[0] == decoded[1], "{level:?}");
            }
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

/// A cache of one row with two key heads, and three queries to each at its last `seq` positions.
struct LongCache {
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
    dim: usize,
}

impl LongCache {
    const KEYS: usize = int8::LONG + 110;

    /// It has what real ones have: a large constant channel in the keys, a first key that takes much of the
    /// attention, and values of very different sizes.
    fn new(seq: usize, dim: usize) -> Self {
        let mut generator = ChaCha8Rng::seed_from_u64(11);
        let mut random =
            |len| Vec::from_iter((0..len).map(|_| generator.random_range(-1.5..1.5_f32)));
        let mut queries = random(seq * 6 * dim);
        let [mut keys, mut values] = [2 * Self::KEYS * dim; 2].map(random);
        for query in queries.chunks_mut(dim) {
            query[1] = 2.0;
        }
        for (index, (key, value)) in keys.chunks_mut(dim).zip(values.chunks_mut(dim)).enumerate() {
            key[0] += 60.0;
            if index % Self::KEYS == 0 {
                key[1] = 3.5 * (dim as f32).sqrt();
                value.fill(0.0);
            }
            value
                .iter_mut()
                .for_each(|own| *own *= [1.0, 0.01, 3.0][index % 3]);
        }
        Self {
            queries,
            keys,
            values,
            dim,
        }
    }

    /// Attention for the last of the queries, with keys and values that are stored as `format`.
    fn attention<'a>(
        &'a self,
        (format, [keys, values]): &'a (KvFormat, [Vec<f32>; 2]),
        visible: &'a [Range<usize>],
    ) -> Attention<'a> {
        let row = format.words(self.dim) * format.values_per_word();
        Attention {
            queries: &self.queries[self.queries.len() - visible.len() * 6 * self.dim..],
            keys,
            values,
            format: *format,
            word: Word::F32,
            allows_int8: true,
            shape: [1, visible.len(), 6, self.dim],
            key_heads: 2,
            key_strides: [2 * Self::KEYS * row, Self::KEYS * row, row],
            visible,
        }
    }

    fn stored(&self, format: KvFormat) -> (KvFormat, [Vec<f32>; 2]) {
        (
            format,
            [&self.keys, &self.values].map(|all| format.pack(all, self.dim)),
        )
    }

    fn visible(seq: usize, window: usize) -> Vec<Range<usize>> {
        Vec::from_iter(
            (Self::KEYS + 1 - seq..=Self::KEYS).map(|end| end.saturating_sub(window)..end),
        )
    }
}

#[test]
fn int8_is_near_the_exact_sums_over_what_the_cache_holds() {
    for (format, dim, window) in [
        (KvFormat::F32, 16, 9999),
        (KvFormat::F16, 48, int8::LONG + 5),
        (KvFormat::Bf16, 32, 9999),
        (KvFormat::Q8, 64, 9999),
    ] {
        let (cache, visible) = (LongCache::new(13, dim), LongCache::visible(13, window));
        let stored = cache.stored(format);
        let held = (
            KvFormat::F32,
            stored.1.each_ref().map(|words| format.unpack(words, dim)),
        );
        let exact = cache.attention(&held, &visible);
        let [expected, ..] = reference(&exact, &cache.queries);
        let (_, expected_log_sums) = Attention {
            allows_int8: false,
            ..exact
        }
        .forward();
        let largest = expected.iter().fold(0.0, |top, value| value.abs().max(top));
        Level::each(|level| {
            let (out, log_sums) = cache.attention(&stored, &visible).forward();
            assert_ne!(log_sums, expected_log_sums, "int8 was not used");
            for (&a, b) in out.iter().zip(&expected) {
                assert!(
                    (f64::from(a) - b).abs() < 0.06 * largest,
                    "{level:?}, {format:?}: {a} is not {b}"
                );
            }
            for (a, b) in log_sums.iter().zip(&expected_log_sums) {
                assert!((a - b).abs() < 0.1, "{level:?}, {format:?}: {a} is not {b}");
            }
        });
    }
}

#[test]
fn int8_gives_the_same_bits_wherever_a_prompt_is_cut() {
    // The first ten queries stay in floats.
    let (cache, visible) = (LongCache::new(120, 16), LongCache::visible(120, 9999));
    let stored = cache.stored(KvFormat::F16);
    let row = 6 * cache.dim;
    Level::each(|level| {
        let all = cache.attention(&stored, &visible);
        let (whole, _) = all.forward();
        for chunk in [0..17, 17..43, 43..120] {
            let part = Attention {
                queries: &cache.queries[chunk.start * row..chunk.end * row],
                ..cache.attention(&stored, &visible[chunk.clone()])
            };
            assert!(
                part.forward().0 == whole[chunk.start * row..chunk.end * row],
                "{level:?}, {chunk:?}"
            );
        }
    });
}

#[test]
fn int8_hides_no_nan() {
    let visible = LongCache::visible(13, 9999);
    for part in 0..3 {
        let mut cache = LongCache::new(13, 16);
        let last = int8::LONG * 16;
        *[
            &mut cache.queries[0],
            &mut cache.keys[last],
            &mut cache.values[last],
        ][part] = f32::NAN;
        let (out, _) = cache
            .attention(&cache.stored(KvFormat::F32), &visible)
            .forward();
        assert!(
            out[0].is_nan() && out[out.len() - 1].is_finite(),
            "part {part}"
        );
    }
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
