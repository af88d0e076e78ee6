//! Recall: five-digit keys are hidden in a window of the text, and asked for at its end.

use std::ops::Range;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::error::Result;
use crate::eval::KEYS;
use crate::text::Tokenizer;

/// Where the keys go, as shares of the window.
pub(super) const DEPTHS: [f64; 3] = [0.05, 0.3, 0.55];
const NAMES: [&str; 3] = ["red door", "iron chest", "garden gate"];
/// A key waits for the end of a sentence for at most this many tokens.
const WAIT: usize = 64;

/// What a guess at a key costs, in nats.
pub(super) fn blind_guess() -> f64 {
    (KEYS.len() as f64).ln()
}

/// A window with its keys and the questions.
pub(super) struct Quiz {
    pub(super) tokens: Vec<u32>,
    /// Where the tokens of each answer are.
    pub(super) answers: Vec<Range<usize>>,
}

/// The tokens of a sentence that states a key.
struct Statement {
    tokens: Vec<u32>,
    key: Range<usize>,
}

impl Statement {
    fn new(tokenizer: &Tokenizer, name: &str, key: u32) -> Result<Self> {
        let cue = format!(" The pass key of the {name} is #");
        let text = format!("{cue}{key}.");
        let digits = cue.len()..text.len() - 1;
        let (tokens, offsets) = tokenizer.encode_with_offsets(&text)?;
        let first = offsets.partition_point(|&(_, end)| end <= digits.start);
        let after = offsets.partition_point(|&(start, _)| start < digits.end);
        Ok(Self {
            tokens,
            key: first..after,
        })
    }
}

impl Quiz {
    /// A quiz as long as `window`, whose end makes room. There is none if the keys and the
    /// questions would take more than half of it. `seed` chooses the keys.
    pub(super) fn new(tokenizer: &Tokenizer, window: &[u32], seed: u64) -> Result<Option<Self>> {
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        let mut statements = Vec::new();
        for name in NAMES {
            let key = generator.random_range(KEYS);
            statements.push(Statement::new(tokenizer, name, key)?);
        }
        let line_break = tokenizer.encode_plain("\n")?;
        let stated: usize = statements.iter().map(|one| one.tokens.len()).sum();
        let added = 2 * stated + line_break.len();
        if 2 * added > window.len() {
            return Ok(None);
        }

        let text = &window[..window.len() - added];
        let mut tokens = Vec::new();
        let mut copied = 0;
        for (statement, depth) in statements.iter().zip(DEPTHS) {
            let wanted = (text.len() as f64 * depth) as usize;
            let place = sentence_start(tokenizer, text, wanted)?;
            tokens.extend(&text[copied..place]);
            tokens.extend(&statement.tokens);
            copied = place;
        }
        tokens.extend(&text[copied..]);
        tokens.extend(line_break);
        let mut answers = Vec::new();
        for statement in statements {
            let start = tokens.len();
            answers.push(start + statement.key.start..start + statement.key.end);
            tokens.extend(statement.tokens);
        }
        Ok(Some(Self { tokens, answers }))
    }
}

/// The first place from `wanted` on that follows a full stop, if one is near, and else `wanted`.
fn sentence_start(tokenizer: &Tokenizer, text: &[u32], wanted: usize) -> Result<usize> {
    for place in wanted..wanted + WAIT.min(text.len() / 20) {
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
        let quiz = Quiz::new(&tokenizer, &window, 0).unwrap().unwrap();
        assert_eq!(quiz.tokens.len(), window.len());
        let text = tokenizer.decode(&quiz.tokens).unwrap();
        for ((answer, depth), name) in quiz.answers.into_iter().zip(DEPTHS).zip(NAMES) {
            let key: u32 = text[answer].parse().unwrap();
            assert!(KEYS.contains(&key));
            let statement = format!("words. The pass key of the {name} is #{key}. Some");
            let share = text.find(&statement).unwrap() as f64 / text.len() as f64;
            assert!((share - depth).abs() < 0.01, "{share} is not {depth}");
        }
        assert!(Quiz::new(&tokenizer, &window[..300], 0).unwrap().is_none());
    }
}
