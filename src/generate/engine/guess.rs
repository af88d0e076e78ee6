//! Guessing a sequence's next tokens, so that one pass over the weights can check several.
//!
//! A guess only says which tokens to feed. Each token is still sampled from the model's own logits,
//! and a guess counts if it was that token. So guesses change the speed, and never the answer.

use crate::error::Result;
use crate::generate::sampler::Sampler;
use crate::model::{Decoder, DecoderCache, Piece};

/// The context is quoted only after its last tokens have matched an earlier place this far.
const SHORTEST_MATCH: usize = 2;
/// A match this long shows that the answer is quoting, and beats a draft model.
const SURE_MATCH: usize = 6;
/// A draft model stops at a token that it gives less than this probability.
const DRAFT_CONFIDENCE: f32 = 0.4;

// Guesses are paid for in credit, which is counted in passes. A right one earns a pass, and there
// is no guessing in debt. So where guesses fail, they waste no more than the allowance that
// each token brings.
const FIRST_CREDIT: f32 = 0.7;
const MOST_CREDIT: f32 = 6.0;
const ALLOWANCE: f32 = 0.01;
const DRAFT_ALLOWANCE: f32 = 0.04;
/// Of one more token in a pass. It is less on most processors.
const TOKEN_COST: f32 = 0.2;

/// A small model with the same tokens.
#[derive(Clone, Copy)]
pub(super) struct Draft<'a> {
    pub(super) decoder: &'a Decoder,
    /// Of one of its passes, in passes of the sequence's own model.
    pub(super) cost: f32,
    /// How many logits that model has.
    pub(super) vocab_size: usize,
    /// The most tokens that it reads in one step.
    pub(super) chunk_tokens: usize,
}

/// The guessing for one sequence.
pub(super) struct Guesser {
    credit: f32,
    pub(super) draft_cache: DecoderCache,
    pub(super) guessed: usize,
    pub(super) accepted: usize,
}

impl Guesser {
    pub(super) fn new() -> Self {
        Self {
            credit: FIRST_CREDIT,
            draft_cache: DecoderCache::default(),
            guessed: 0,
            accepted: 0,
        }
    }

    /// Up to `most` tokens that may follow `tokens`, when `sampler` chooses them.
    pub(super) fn guess(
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
        let guesses = match draft {
            Some(draft) if !is_sure => {
                let asked = self.ask(draft, tokens, most, sampler.fork());
                // A draft that fails costs its help, and not the answer.
                asked.unwrap_or_else(|_| {
                    self.credit = f32::NEG_INFINITY;
                    Vec::new()
                })
            }
            _ if found.len >= SHORTEST_MATCH => quote(tokens, found.end, most.min(found.len)),
            _ => Vec::new(),
        };
        self.credit -= TOKEN_COST * guesses.len() as f32;
        self.guessed += guesses.len();
        guesses
    }

    /// Learns that `accepted` guesses were right, and that the sequence's first `checked` tokens
    /// are as they were fed.
    pub(super) fn settle(&mut self, accepted: usize, checked: usize) {
        self.accepted += accepted;
        self.credit = MOST_CREDIT.min(self.credit + accepted as f32);
        self.draft_cache.truncate(checked);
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
        let unread = &tokens[self.draft_cache.len()..];
        let mut feed = unread[..unread.len().min(draft.chunk_tokens)].to_vec();
        let is_behind = feed.len() < unread.len();
        let mut guesses = Vec::new();
        // Either model may have spare ids that the other lacks.
        while guesses.len() < most && feed.iter().all(|&id| (id as usize) < own.vocab_size) {
            let mut logits = draft.decoder.run_pieces(vec![Piece {
                tokens: &feed,
                wanted: 1,
                rope_length: 0,
                cache: &mut self.draft_cache,
            }])?;
            if is_behind {
                break;
            }
            self.credit -= draft.cost;
            logits.resize(draft.vocab_size, f32::NEG_INFINITY);
            let sample = sampler.sample(&logits)?;
            guesses.push(sample.token);
            if sample.log_prob.exp() < DRAFT_CONFIDENCE {
                break;
            }
            feed = vec![sample.token];
        }
        Ok(guesses)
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

/// `count` tokens from `start`. A quotation that reaches the end goes on into itself.
fn quote(tokens: &[u32], start: usize, count: usize) -> Vec<u32> {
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

    fn guess(guesser: &mut Guesser, tokens: &[u32]) -> Vec<u32> {
        let sampler = Sampler::new(&GenerateConfig::new(), &[]).unwrap();
        guesser.guess(tokens, 7, None, &sampler)
    }

    #[test]
    fn the_longest_match_is_quoted_as_far_as_it_is_long() {
        let fresh = |tokens: &[u32]| guess(&mut Guesser::new(), tokens);
        assert_eq!(fresh(&[1, 2, 3, 4, 5, 6, 2, 3, 9, 1, 2, 3]), [4, 5, 6]);
        assert_eq!(fresh(&[1, 2, 1, 2, 1, 2]), [1, 2, 1, 2]);
        assert!(fresh(&[1, 2, 3, 1]).is_empty());
    }

    #[test]
    fn wrong_guesses_die_down_and_a_quotation_revives_them() {
        let mut guesser = Guesser::new();
        for _ in 0..1000 {
            guess(&mut guesser, &[1, 2, 3, 4, 1, 2]);
            guesser.settle(0, 6);
        }
        assert!((50..60).contains(&guesser.guessed), "{}", guesser.guessed);
        let quoting = [1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 4, 5, 6];
        assert!((0..3).any(|_| guess(&mut guesser, &quoting).len() == 6));
    }
}
