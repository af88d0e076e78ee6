//! From logits to one token.

use std::collections::BTreeSet;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::GenerateConfig;
use crate::error::{Error, Result};
use crate::kernels::cpu::softmax::{exponentiate, largest};

pub(super) struct Sampler<'a> {
    config: &'a GenerateConfig,
    generator: ChaCha8Rng,
    seen: BTreeSet<u32>,
    weights: Vec<f32>,
}

impl<'a> Sampler<'a> {
    pub(super) fn new(config: &'a GenerateConfig, prompt: &[u32]) -> Self {
        let seen = prompt.iter().copied().collect();
        Self {
            config,
            generator: ChaCha8Rng::seed_from_u64(config.seed),
            seen,
            weights: Vec::new(),
        }
    }

    /// The next token and the model's own log-probability of it.
    pub(super) fn pick(&mut self, logits: &[f32]) -> Result<(u32, f32)> {
        let top = largest(logits);
        let normalizer = top + exponentiate(self.reset(logits), top, 1.0).ln();
        if !normalizer.is_finite() {
            return Err(Error::NonFinite(
                "the model's logits are not finite: its weights may be damaged".into(),
            ));
        }
        self.reset(logits);
        let penalty = self.config.repeat_penalty as f32;
        for &id in self.seen.iter().filter(|_| penalty != 1.0) {
            let logit = &mut self.weights[id as usize];
            *logit = if *logit > 0.0 {
                *logit / penalty
            } else {
                *logit * penalty
            };
        }
        let top = largest(&self.weights);
        let sharpness = self.config.temperature.recip() as f32;
        let id = if sharpness.is_finite() {
            let total = exponentiate(&mut self.weights, top, sharpness.max(f32::MIN_POSITIVE));
            self.draw(total)
        } else {
            self.weights
                .iter()
                .position(|&logit| logit == top)
                .unwrap_or(0) as u32
        };
        self.seen.insert(id);
        Ok((id, logits[id as usize] - normalizer))
    }

    fn reset(&mut self, logits: &[f32]) -> &mut [f32] {
        self.weights.clear();
        self.weights.extend_from_slice(logits);
        &mut self.weights
    }

    fn draw(&mut self, total: f32) -> u32 {
        let kept = candidates(&self.weights, f64::from(total), self.config);
        let mut left = self.generator.random::<f64>() * mass(&kept);
        let found = kept.iter().find(|(weight, _)| {
            left -= f64::from(*weight);
            left < 0.0
        });
        found.or(kept.last()).map_or(0, |&(_, id)| id)
    }
}

fn mass(tokens: &[(f32, u32)]) -> f64 {
    tokens.iter().map(|(weight, _)| f64::from(*weight)).sum()
}

/// What top-k, top-p and min-p leave of `weights`, whose largest is 1 and whose sum is `total`.
fn candidates(weights: &[f32], total: f64, config: &GenerateConfig) -> Vec<(f32, u32)> {
    let above = |floor: f32| -> Vec<(f32, u32)> {
        let mut found = Vec::new();
        for (block, first) in weights.chunks(32).zip((0..).step_by(32)) {
            // The first test has no branch and so runs on whole vectors. Most blocks end there.
            if block
                .iter()
                .fold(false, |any, &weight| any | (weight >= floor))
            {
                found.extend(
                    block
                        .iter()
                        .copied()
                        .zip(first..)
                        .filter(|&(weight, _)| weight >= floor),
                );
            }
        }
        found
    };
    let top_k = config.top_k;
    let min_p = (config.min_p as f32).max(f32::MIN_POSITIVE);
    if top_k == 0 && config.top_p == 1.0 {
        return above(min_p);
    }
    // Sorting a whole vocabulary would cost as much as a layer, so the floor is lowered only until enough are found.
    let mut kept = Vec::new();
    for floor in [1e-2, 1e-3, 1e-4, 1e-5, 1e-7, f32::MIN_POSITIVE] {
        kept = above(floor);
        let enough = if top_k > 0 {
            kept.len() >= top_k
        } else {
            mass(&kept) >= config.top_p * total
        };
        if enough {
            break;
        }
    }
    kept.sort_unstable_by_key(|&(weight, id)| (u64::from(!weight.to_bits()) << 32) | u64::from(id));
    if top_k > 0 {
        kept.truncate(top_k);
    }
    let mut needed = config.top_p * if top_k > 0 { mass(&kept) } else { total };
    kept.retain(|&(weight, _)| {
        let keep = needed > 0.0 && weight >= min_p;
        needed -= f64::from(weight);
        keep
    });
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    fn frequencies(config: GenerateConfig) -> Vec<f32> {
        let mut sampler = Sampler::new(&config, &[]);
        let mut counts = vec![0.0; 5];
        for _ in 0..8000 {
            let (id, log_prob) = sampler.pick(&PROBABILITIES.map(|p| p.ln() + 3.0)).unwrap();
            assert!((log_prob - PROBABILITIES[id as usize].ln()).abs() < 1e-5);
            counts[id as usize] += 1.0 / 8000.0;
        }
        counts
    }

    #[test]
    fn each_sampler_draws_from_its_distribution() {
        let warm = || GenerateConfig::new().with_temperature(1.0);
        let cases = [
            (GenerateConfig::new(), [0.0, 1.0, 0.0, 0.0, 0.0]),
            (warm(), PROBABILITIES),
            (warm().with_temperature(0.5), PROBABILITIES.map(|p| p * p)),
            (warm().with_top_k(2), [0.0, 0.4, 0.0, 0.3, 0.0]),
            (warm().with_top_p(0.8), [0.0, 0.4, 0.0, 0.3, 0.15]),
            (
                warm().with_top_k(3).with_top_p(0.8),
                [0.0, 0.4, 0.0, 0.3, 0.0],
            ),
            (warm().with_min_p(0.2), [0.1, 0.4, 0.0, 0.3, 0.15]),
        ];
        for (config, weights) in cases {
            for (found, weight) in frequencies(config.clone()).into_iter().zip(weights) {
                let expected = weight / weights.iter().sum::<f32>();
                assert!(
                    (found - expected).abs() < 0.02 && (found == 0.0) == (weight == 0.0),
                    "{config}"
                );
            }
        }
    }

    #[test]
    fn the_penalty_divides_positive_logits_and_multiplies_negative_ones() {
        let config = GenerateConfig::new().with_repeat_penalty(2.0);
        assert_eq!(Sampler::new(&config, &[0]).pick(&[3.0, 2.0]).unwrap().0, 1);
        assert_eq!(
            Sampler::new(&config, &[0]).pick(&[-2.0, -3.0]).unwrap().0,
            1
        );
        assert_eq!(
            Sampler::new(&config, &[0, 0]).pick(&[3.0, 1.0]).unwrap().0,
            0
        );
    }

    #[test]
    fn logits_that_are_not_finite_are_an_error() {
        let config = GenerateConfig::new();
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(matches!(
                Sampler::new(&config, &[]).pick(&[0.0, bad, 1.0]),
                Err(Error::NonFinite(_))
            ));
        }
    }
}
