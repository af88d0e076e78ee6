//! Speculative decoding: proposing draft tokens, so that one forward pass can verify several. They come
//! from a draft model, or by prompt lookup from an earlier place where the last tokens occur.
//!
//! Draft tokens only decide what is fed. Each token is still sampled from the model's own logits, and a
//! draft token is accepted if it is that token. So they change the speed, and never the answer.

use crate::error::Result;
use crate::generate::sampler::Sampler;
use crate::model::{Decoder, DecoderCache, SequenceInput};

/// Prompt lookup needs the last tokens to match an earlier place for at least this long.
const SHORTEST_MATCH: usize = 2;
/// A match this long shows that the answer is copying its context, and beats a draft model.
const SURE_MATCH: usize = 6;
/// A draft model stops at a token that it gives less than this probability.
const DRAFT_CONFIDENCE: f32 = 0.4;

// Speculation pays for itself from a credit, which is counted in forward passes. Each accepted token
// earns one pass, and nothing is proposed while the credit is negative. Where draft tokens keep being
// rejected, they therefore waste no more than the allowance that each token adds.
const FIRST_CREDIT: f32 = 0.7;
const MOST_CREDIT: f32 = 6.0;
const ALLOWANCE: f32 = 0.01;
const DRAFT_ALLOWANCE: f32 = 0.04;
/// The cost of one more token in a pass. It is less on most processors.
const TOKEN_COST: f32 = 0.2;

/// A small model with the same tokens.
#[derive(Clone, Copy)]
pub(super) struct Draft<'a> {
    pub(super) decoder: &'a Decoder,
    /// The cost of one of its passes, in passes of the sequence's own model.
    pub(super) cost: f32,
    /// How many logits that model has.
    pub(super) vocab_size: usize,
    /// The most tokens that it prefills in one step.
    pub(super) chunk_tokens: usize,
}

/// Proposes the draft tokens of one sequence.
pub(super) struct Speculator {
    credit: f32,
    pub(super) draft_cache: DecoderCache,
    pub(super) proposed: usize,
    pub(super) accepted: usize,
}

impl Speculator {
    pub(super) fn new() -> Self {
        Self {
            credit: FIRST_CREDIT,
            draft_cache: DecoderCache::default(),
            proposed: 0,
            accepted: 0,
        }
    }

    /// Up to `most` tokens that may follow `tokens`, when `sampler` chooses them.
    pub(super) fn propose(
        &mut self,
        tokens: &[u32],
        most: usize,
        draft: Option<Draft>,
        sampler: &Sampler,
    ) -> Vec<u32> {
        if most == 0 {
            return Vec::new();
        }
        let found = longest_match(tokens);
        let is_sure = found.len >= SURE_MATCH;
        self.credit += match draft {
            _ if is_sure => TOKEN_COST,
            Some(_) => DRAFT_ALLOWANCE,
            None => ALLOWANCE,
        };
        if self.credit <= 0.0 {
            return Vec::new();
        }
        let drafted = match draft {
            Some(draft) if !is_sure => {
                let asked = self.ask(draft, tokens, most, sampler.fork());
                // A draft that fails costs its help, and not the answer.
                asked.unwrap_or_else(|_| {
                    self.credit = f32::NEG_INFINITY;
                    Vec::new()
                })
            }
            _ if found.len >= SHORTEST_MATCH => copy_from(tokens, found.end, most.min(found.len)),
            _ => Vec::new(),
        };
        self.credit -= TOKEN_COST * drafted.len() as f32;
        self.proposed += drafted.len();
        drafted
    }

    /// Learns that `accepted` draft tokens were right, and that the sequence's first `checked` tokens
    /// are as they were fed.
    pub(super) fn settle(&mut self, accepted: usize, checked: usize) {
        self.accepted += accepted;
        self.credit = MOST_CREDIT.min(self.credit + accepted as f32);
        self.draft_cache.rewind(checked);
    }

    /// The draft's own next tokens. It draws the random numbers that the model will, so that the two
    /// agree more often.
    fn ask(
        &mut self,
        draft: Draft,
        tokens: &[u32],
        most: usize,
        mut sampler: Sampler,
    ) -> Result<Vec<u32>> {
        let own = draft.decoder.config();
        let uncached = &tokens[self.draft_cache.len()..];
        let mut feed = uncached[..uncached.len().min(draft.chunk_tokens)].to_vec();
        let is_behind = feed.len() < uncached.len();
        let mut drafted = Vec::new();
        // Either model may have spare ids that the other lacks.
        while drafted.len() < most && feed.iter().all(|&id| (id as usize) < own.vocab_size) {
            let mut logits = draft.decoder.sequence_logits(vec![SequenceInput {
                tokens: &feed,
                wanted: 1,
                rope_length: 0,
                cache: &mut self.draft_cache,
            }])?;
            if drafted.is_empty() {
                self.draft_cache.snapshot();
            }
            if is_behind {
                break;
            }
            self.credit -= draft.cost;
            logits.resize(draft.vocab_size, f32::NEG_INFINITY);
            let sample = sampler.sample(&logits)?;
            drafted.push(sample.token);
            if sample.log_prob.exp() < DRAFT_CONFIDENCE {
                break;
            }
            feed = vec![sample.token];
        }
        Ok(drafted)
    }
}

/// An earlier run of tokens that equals the last ones.
#[derive(Debug, Default, PartialEq)]
struct Match {
    end: usize,
    len: usize,
}

/// Of equally long matches, the latest. A limit on their length keeps the search linear.
fn longest_match(tokens: &[u32]) -> Match {
    const LONGEST: usize = 16;
    let mut best = Match::default();
    for end in (1..tokens.len()).rev() {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        let len = pairs.take(LONGEST).take_while(|(a, b)| a == b).count();
        if len > best.len {
            best = Match { end, len };
        }
        if len == LONGEST {
            break;
        }
    }
    best
}

/// `count` tokens from `start`. A copy that reaches the end continues with its own first tokens.
fn copy_from(tokens: &[u32], start: usize, count: usize) -> Vec<u32> {
    tokens[start..]
        .iter()
        .copied()
        .cycle()
        .take(count)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GenerateConfig;

    fn propose(speculator: &mut Speculator, tokens: &[u32]) -> Vec<u32> {
        let sampler = Sampler::new(&GenerateConfig::new(), &[]).unwrap();
        speculator.propose(tokens, 7, None, &sampler)
    }

    #[test]
    fn the_longest_match_is_copied_as_far_as_it_is_long() {
        let fresh = |tokens: &[u32]| propose(&mut Speculator::new(), tokens);
        assert_eq!(fresh(&[1, 2, 3, 4, 5, 6, 2, 3, 9, 1, 2, 3]), [4, 5, 6]);
        assert_eq!(fresh(&[1, 2, 1, 2, 1, 2]), [1, 2, 1, 2]);
        assert!(fresh(&[1, 2, 3, 1]).is_empty());
    }

    #[test]
    fn rejections_stop_speculation_and_a_long_match_revives_it() {
        let mut speculator = Speculator::new();
        for _ in 0..1000 {
            propose(&mut speculator, &[1, 2, 3, 4, 1, 2]);
            speculator.settle(0, 6);
        }
        assert!(
            (50..60).contains(&speculator.proposed),
            "{}",
            speculator.proposed
        );
        let copying = [1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 4, 5, 6];
        assert!((0..3).any(|_| propose(&mut speculator, &copying).len() == 6));
    }
}
