//! Each instruction against its portable model.

use std::array::from_fn;

use half::{bf16, f16};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::portable::Portable;
use super::*;

/// The result of every operation, by its name.
#[inline(always)]
fn every_operation<S: Simd>(s: S, seed: u64) -> Vec<(&'static str, [f32; LANES])> {
    let mut generator = ChaCha8Rng::seed_from_u64(seed);
    // Products of these are exact, so a fused multiply-add rounds as a plain one does.
    let mut random = || from_fn(|_| f32::from(generator.random::<i8>()) / 8.0);
    let rows: [[f32; LANES]; LANES] = from_fn(|_| random());
    let [mut a, mut b, c, ..] = rows;
    a[3] = f32::NAN;
    b[12] = f32::NAN;
    let narrow = [
        s.load_bf16(&c.map(bf16::from_f32)),
        s.load_f16(&c.map(f16::from_f32)),
        s.load_i8(&c.map(|value| (8.0 * value) as i8)),
    ];
    let [a, b, c] = [s.load(&a), s.load(&b), s.load(&c)];
    let bits = s.load(&from_fn(|_| f32::from_bits(generator.random())));
    let table = from_fn(|_| generator.random::<u8>() % 127);
    let mut results = vec![
        ("load_bf16", narrow[0]),
        ("load_f16", narrow[1]),
        ("load_i8", narrow[2]),
        ("add", s.add(a, b)),
        ("sub", s.sub(a, b)),
        ("mul", s.mul(a, b)),
        ("div", s.div(a, b)),
        ("max", s.max(a, b)),
        ("min", s.min(a, b)),
        ("sqrt", s.sqrt(a)),
        ("fma", s.fma(a, b, c)),
        ("if_less", s.if_less(a, b, c, a)),
        ("into_exponent", s.into_exponent(bits)),
        ("abs", s.abs(c)),
        ("max_integers", s.max_integers(bits, a)),
        (
            "join_bytes",
            s.join_bytes([bits, s.swap_lanes(bits, 1), s.swap_lanes(bits, 2), c]),
        ),
        ("to_float", s.to_float(bits)),
        ("look_up", s.look_up(bits, false, &table)),
        ("look_up", s.look_up(bits, true, &table)),
        ("sum", s.splat(s.sum(c))),
    ];
    for byte in 0..4 {
        results.push(("signed_byte", s.signed_byte(s.flip_bias(bits), byte)));
        results.push(("swap_lanes", s.swap_lanes(c, 1 << byte)));
    }
    let mut block = rows.map(|row| s.load(&row));
    s.transpose(&mut block);
    results.extend(block.map(|row| ("transpose", row)));
    Vec::from_iter(
        results
            .into_iter()
            .map(|(name, value)| (name, s.lanes(value))),
    )
}

#[test]
fn every_level_equals_the_portable_one() {
    Level::each(|level| {
        for seed in 0..20 {
            let found = simd!(s => every_operation(s, seed));
            for ((name, found), (_, model)) in found.iter().zip(every_operation(Portable, seed)) {
                for (a, b) in found.iter().zip(model) {
                    let same = *a == b || (a.is_nan() && b.is_nan());
                    assert!(same, "{level:?}, {name}: {found:?} is not {model:?}");
                }
            }
        }
    });
}

#[test]
fn both_exponentials_are_as_close_as_they_say() {
    Level::each(|level| {
        let both = |x: f32| simd!(s => [s.lanes(s.exp(s.splat(x)))[0], s.lanes(s.rough_exp(s.splat(x)))[0]]);
        for x in (0..3000).map(|step| step as f32 * -0.0199) {
            for (found, tolerance) in both(x).into_iter().zip([5e-7, 2e-4]) {
                let error = f64::from(found) / f64::from(x).exp() - 1.0;
                assert!(error.abs() < tolerance, "{level:?}: e^{x} is not {found}");
            }
        }
        assert_eq!(both(f32::NEG_INFINITY), [0.0; 2]);
        assert!(both(f32::NAN).iter().all(|value| value.is_nan()));
    });
}

#[test]
fn every_dot_product_that_the_processor_has_equals_its_model() {
    for seed in 0..500 {
        for set in Int8Set::detected() {
            assert!(set.equals_model(seed), "{set:?}, seed {seed}");
        }
        if let Some(set) = Bf16Set::detected() {
            assert!(set.equals_model(seed), "{set:?}, seed {seed}");
        }
    }
}

/// A run under an emulator must not pass by testing nothing.
#[cfg(target_arch = "aarch64")]
#[test]
fn arm_uses_neon_and_its_dot_product() {
    let has_dot = std::arch::is_aarch64_feature_detected!("dotprod");
    let has_i8mm = std::arch::is_aarch64_feature_detected!("i8mm");
    let best = if has_i8mm { "i8mm" } else { "neon" };
    assert_eq!(Level::available()[0].name(), best);
    Level::each(|level| {
        assert_eq!(Int8Set::beats_f32(), has_dot && level.name() != "portable");
    });
}
