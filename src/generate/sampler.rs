//! From logits to one token.

use std::collections::BTreeSet;

use burn::tensor::Tensor;
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use super::GenerateConfig;
use crate::error::{Error, Result, ensure};
use crate::kernels::cpu::softmax::{exponentiate, largest};
use crate::ops::Host;

/// Chooses the tokens of one sequence from logits of your own, as generation does.
///
/// ```
/// use rotary_lm::{GenerateConfig, Sampler};
///
/// let config = GenerateConfig::new().with_temperature(0.8).with_top_k(2).with_seed(1);
/// let mut sampler = Sampler::new(&config, &[])?;
/// let sample = sampler.sample(&[0.1, 3.0, -1.0, 2.5])?;
/// assert!(sample.token == 1 || sample.token == 3);
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Debug)]
pub struct Sampler {
    config: GenerateConfig,
    generator: ChaCha8Rng,
    seen: BTreeSet<u32>,
    weights: Vec<f32>,
}

/// One token that a [`Sampler`] chose.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// Its id.
    pub token: u32,
    /// Its log-probability under the logits as they were given, before the penalty and the
    /// temperature.
    pub log_prob: f32,
}

impl Sampler {
    /// A sampler for the sequence that starts with `prompt`, whose tokens count for the repeat
    /// penalty. When to stop is the caller's business: `max_tokens`, `stop` and `ignore_eos` are
    /// not read.
    pub fn new(config: &GenerateConfig, prompt: &[u32]) -> Result<Self> {
        config.check()?;
        Ok(Self {
            config: config.clone(),
            generator: ChaCha8Rng::seed_from_u64(config.seed),
            seen: prompt.iter().copied().collect(),
            weights: Vec::new(),
        })
    }

    /// [`Sampler::sample`] from a tensor of one position's logits, such as `[vocab]` or
    /// `[1, vocab]`.
    pub fn sample_tensor<const D: usize>(&mut self, logits: Tensor<D>) -> Result<Sample> {
        let shape = logits.dims();
        let one_row = shape[..D - 1].iter().all(|&len| len == 1);
        ensure!(
            one_row,
            "a sampler takes the logits of one position, not {shape:?}"
        );
        self.sample(&Host::take(logits))
    }

    /// The next token, from one logit for each id. A logit of minus infinity rules its token out.
    pub fn sample(&mut self, logits: &[f32]) -> Result<Sample> {
        let count = logits.len();
        ensure!(count > 0, "there are no logits to sample from");
        let last = self.seen.last().copied().unwrap_or(0);
        ensure!(
            (last as usize) < count,
            "the sequence holds token id {last}, but there are only {count} logits"
        );
        let normalizer = log_sum_exp(self.reset(logits));
        if !normalizer.is_finite() {
            return Err(Error::NonFinite(
                "the logits are not finite: they rule out every token, or the model's weights are damaged, or it computes in f16 and its values are too large for that".into(),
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
            let likeliest = self.weights.iter().position(|&logit| logit == top);
            likeliest.unwrap_or(0) as u32
        };
        self.seen.insert(id);
        Ok(Sample {
            token: id,
            log_prob: logits[id as usize] - normalizer,
        })
    }

    /// A sampler that will draw the same random numbers as this one.
    #[cfg(feature = "text")]
    pub(super) fn fork(&self) -> Self {
        Self {
            config: self.config.clone(),
            generator: ChaCha8Rng::deserialize_state(&self.generator.serialize_state()),
            seen: self.seen.clone(),
            weights: Vec::new(),
        }
    }

    fn reset(&mut self, logits: &[f32]) -> &mut [f32] {
        self.weights.clear();
        self.weights.extend_from_slice(logits);
        &mut self.weights
    }

    fn draw(&mut self, total: f32) -> u32 {
        let GenerateConfig {
            top_k,
            top_p,
            min_p,
            ..
        } = self.config;
        if top_k == 0 && top_p == 1.0 && min_p == 0.0 {
            return token_at(
                &self.weights,
                self.generator.random::<f64>() * f64::from(total),
            );
        }
        let mut kept = candidates(&self.weights, f64::from(total), &self.config);
        let mut left = self.generator.random::<f64>() * mass(&kept);
        if top_k > 0 || top_p < 1.0 {
            let count = likeliest_first(&mut kept, left);
            return kept[..count].last().map_or(0, |&(_, id)| id);
        }
        let found = kept.iter().find(|(weight, _)| {
            left -= f64::from(*weight);
            left < 0.0
        });
        found.or(kept.last()).map_or(0, |&(_, id)| id)
    }
}

/// What turns logits into log-probabilities. It leaves nothing of use in `logits`.
pub(super) fn log_sum_exp(logits: &mut [f32]) -> f32 {
    let top = largest(logits);
    top + exponentiate(logits, top, 1.0).ln()
}

/// The token at which the running sum of `weights` passes `left`. Whole blocks are summed in vectors.
fn token_at(weights: &[f32], mut left: f64) -> u32 {
    const LANES: usize = 16;
    let mut first = 0;
    for block in weights.chunks_exact(16 * LANES) {
        let mut sums = [0.0; LANES];
        for part in block.chunks_exact(LANES) {
            sums = std::array::from_fn(|lane| sums[lane] + part[lane]);
        }
        let sum = f64::from(sums.iter().sum::<f32>());
        if sum > left {
            break;
        }
        left -= sum;
        first += block.len();
    }
    let found = (first..weights.len()).find(|&id| {
        left -= f64::from(weights[id]);
        left < 0.0 && weights[id] >= f32::MIN_POSITIVE
    });
    // Rounding may leave a little over.
    let last = || {
        weights
            .iter()
            .rposition(|&weight| weight >= f32::MIN_POSITIVE)
    };
    found.or_else(last).unwrap_or(0) as u32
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
            let has_any = block
                .iter()
                .fold(false, |any, &weight| any | (weight >= floor));
            if has_any {
                let tokens = block.iter().copied().zip(first..);
                found.extend(tokens.filter(|&(weight, _)| weight >= floor));
            }
        }
        found
    };
    let top_k = config.top_k;
    let min_p = (config.min_p as f32).max(f32::MIN_POSITIVE);
    if top_k == 0 && config.top_p == 1.0 {
        return above(min_p);
    }
    // Most of a vocabulary is very unlikely, so the floor is lowered only until enough are found.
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
    if (1..kept.len()).contains(&top_k) {
        kept.select_nth_unstable_by_key(top_k, rank);
        kept.truncate(top_k);
    }
    let needed = config.top_p * if top_k > 0 { mass(&kept) } else { total };
    let count = likeliest_first(&mut kept, needed);
    kept.truncate(count);
    kept.retain(|&(weight, _)| weight >= min_p);
    kept
}

/// Orders tokens from the likeliest down, and equally likely ones by their ids.
fn rank(&(weight, id): &(f32, u32)) -> u64 {
    (u64::from(!weight.to_bits()) << 32) | u64::from(id)
}

/// Moves the fewest of the likeliest tokens whose weights reach `needed` to the front, with the least likely of
/// them last, and returns their number. It bisects, since sorting a large vocabulary costs more than a layer.
fn likeliest_first(tokens: &mut [(f32, u32)], mut needed: f64) -> usize {
    let mut range = 0..tokens.len();
    while range.len() > 1 {
        let half = range.len() / 2;
        let part = &mut tokens[range.clone()];
        part.select_nth_unstable_by_key(half, rank);
        let likelier = mass(&part[..half]);
        if likelier >= needed {
            range.end = range.start + half;
        } else {
            needed -= likelier;
            range.start += half;
        }
    }
    range.end
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    fn frequencies(config: GenerateConfig) -> Vec<f32> {
        let mut sampler = Sampler::new(&config, &[]).unwrap();
        let mut counts = vec![0.0; 5];
        let logits = PROBABILITIES.map(|p| p.ln() + 3.0);
        for _ in 0..8000 {
            let Sample { token, log_prob } = sampler.sample(&logits).unwrap();
            assert!((log_prob - PROBABILITIES[token as usize].ln()).abs() < 1e-5);
            counts[token as usize] += 1.0 / 8000.0;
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
    fn summing_by_blocks_finds_what_a_running_sum_does() {
        let weights = Vec::from_iter((0..1000).map(|id| (id * id % 7) as f32));
        let mut before = 0.0;
        for (id, &weight) in (0..).zip(&weights).filter(|&(_, &weight)| weight > 0.0) {
            assert_eq!(token_at(&weights, before + 0.5), id);
            before += f64::from(weight);
        }
        assert_eq!(token_at(&weights, before + 0.5), 999);
    }

    #[test]
    fn bisection_finds_what_sorting_does() {
        let mut tokens = Vec::from_iter((0..300).map(|id| ((id * id % 41 + 1) as f32, id)));
        let mut sorted = tokens.clone();
        sorted.sort_by_key(rank);
        for count in [1, 2, 77, 299, 300] {
            let found = likeliest_first(&mut tokens, mass(&sorted[..count]) - 0.5);
            assert_eq!((found, tokens[count - 1]), (count, sorted[count - 1]));
            assert_eq!(mass(&tokens[..count]), mass(&sorted[..count]));
            tokens.reverse();
        }
    }

    #[test]
    fn the_penalty_divides_positive_logits_and_multiplies_negative_ones() {
        let config = GenerateConfig::new().with_repeat_penalty(2.0);
        let choose = |prompt: &[u32], logits: [f32; 2]| {
            let mut sampler = Sampler::new(&config, prompt).unwrap();
            sampler.sample(&logits).unwrap().token
        };
        assert_eq!(choose(&[0], [3.0, 2.0]), 1);
        assert_eq!(choose(&[0], [-2.0, -3.0]), 1);
        assert_eq!(choose(&[0, 0], [3.0, 1.0]), 0);
    }

    #[test]
    fn logits_that_are_not_finite_are_an_error() {
        let config = GenerateConfig::new();
        for bad in [f32::NAN, f32::INFINITY] {
            assert!(matches!(
                Sampler::new(&config, &[]).unwrap().sample(&[0.0, bad, 1.0]),
                Err(Error::NonFinite(_))
            ));
        }
    }
}
