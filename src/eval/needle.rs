//! The needle-in-a-haystack test of a comparison of scalings: five-digit keys are hidden in the user's text
//! and stated again at its end, where their loss is measured.

use std::ops::Range;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::error::Result;
use crate::text::Tokenizer;

const KEYS: Range<u32> = 10_000..100_000;
/// In a user's text, a needle waits for the end of a sentence for at most this many tokens.
const WAIT: usize = 64;

/// The keys that `seed` chooses, without end.
pub(super) fn keys(seed: u64) -> impl Iterator<Item = String> {
    let mut generator = ChaCha8Rng::seed_from_u64(seed);
    std::iter::repeat_with(move || generator.random_range(KEYS).to_string())
}

/// The loss of a blind guess at a key, in nats.
pub(super) fn blind_guess() -> f64 {
    (KEYS.len() as f64).ln()
}

/// A sentence that states a key.
pub(super) struct Needle {
    /// The words before the key. They come again at the end, for the model to complete.
    cue: String,
    key: String,
    /// Where it goes, from 0 at the start of the haystack to 1 at its end.
    depth: f64,
}

impl Needle {
    /// `name` is what the key is called, such as "red key".
    pub(super) fn new(name: &str, key: &str, depth: f64) -> Self {
        Self {
            // Without the `#`, a base model goes on to say what a pass key is, and not which.
            cue: format!(" The {name} is #"),
            key: key.to_owned(),
            depth,
        }
    }

    fn sentence(&self) -> String {
        format!("{}{}.", self.cue, self.key)
    }

    /// The sentence's tokens, and which of them spell the key.
    fn encode(&self, tokenizer: &Tokenizer) -> Result<(Vec<u32>, Range<usize>)> {
        let digits = self.cue.len()..self.cue.len() + self.key.len();
        let (tokens, offsets) = tokenizer.encode_with_offsets(&self.sentence())?;
        let first = offsets.partition_point(|&(_, end)| end <= digits.start);
        let after = offsets.partition_point(|&(start, _)| start < digits.end);
        Ok((tokens, first..after))
    }
}

/// A text with needles in it, followed by the same needles again.
pub(super) struct Quiz {
    pub(super) tokens: Vec<u32>,
    /// The tokens of each key, where it comes for the second time.
    pub(super) answers: Vec<Range<usize>>,
}

impl Quiz {
    /// A quiz as long as `window`, whose end is dropped to make room. There is none if the needles
    /// would take more than half of it. They must be in order of depth.
    pub(super) fn new(
        tokenizer: &Tokenizer,
        window: &[u32],
        needles: &[Needle],
    ) -> Result<Option<Self>> {
        let encoded = needles.iter().map(|needle| needle.encode(tokenizer));
        let encoded = encoded.collect::<Result<Vec<_>>>()?;
        let line_break = tokenizer.encode_plain("\n")?;
        let stated: usize = encoded.iter().map(|(sentence, _)| sentence.len()).sum();
        let added = 2 * stated + line_break.len();
        if 2 * added > window.len() {
            return Ok(None);
        }

        let haystack = &window[..window.len() - added];
        let mut tokens = haystack.to_vec();
        for (needle, (sentence, _)) in needles.iter().zip(&encoded).rev() {
            let wanted = (haystack.len() as f64 * needle.depth) as usize;
            let place = sentence_start(tokenizer, haystack, wanted)?;
            tokens.splice(place..place, sentence.iter().copied());
        }
        tokens.extend(line_break);
        let mut answers = Vec::new();
        for (sentence, key) in encoded {
            answers.push(tokens.len() + key.start..tokens.len() + key.end);
            tokens.extend(sentence);
        }
        Ok(Some(Self { tokens, answers }))
    }
}

/// The first place from `wanted` on that follows a full stop, if one is near, and else `wanted`.
fn sentence_start(tokenizer: &Tokenizer, text: &[u32], wanted: usize) -> Result<usize> {
    for place in wanted..text.len().min(wanted + WAIT.min(text.len() / 20)) {
        if tokenizer.decode(&text[place..=place])?.ends_with('.') {
            return Ok(place + 1);
        }
    }
    Ok(wanted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_answer_is_a_key_that_was_stated_at_its_depth() {
        let tokenizer = Tokenizer::bytes().unwrap();
        let window = tokenizer.encode_plain(&"Some words. ".repeat(900)).unwrap();
        let places = [("red key", 0.05), ("iron key", 0.3), ("old key", 0.55)];
        let needle = |((name, depth), key): (_, String)| Needle::new(name, &key, depth);
        let needles = Vec::from_iter(places.into_iter().zip(keys(0)).map(needle));
        let quiz = Quiz::new(&tokenizer, &window, &needles).unwrap().unwrap();
        assert_eq!(quiz.tokens.len(), window.len());
        let text = tokenizer.decode(&quiz.tokens).unwrap();
        for (answer, (name, depth)) in quiz.answers.into_iter().zip(places) {
            let key: u32 = text[answer].parse().unwrap();
            assert!(KEYS.contains(&key));
            let statement = format!("words. The {name} is #{key}. Some");
            let share = text.find(&statement).unwrap() as f64 / text.len() as f64;
            assert!((share - depth).abs() < 0.01, "{share} is not {depth}");
        }
        let too_short = Quiz::new(&tokenizer, &window[..250], &needles);
        assert!(too_short.unwrap().is_none());
    }
}
