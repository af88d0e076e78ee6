//! SentencePiece has a score for each token where `tokenizer.json` has a list of merges. It joins
//! any two neighbours that make a token, the highest score first.

use super::vocabulary::{SCORES, TokenType, Vocabulary};
use crate::error::{Result, ensure};
use crate::json::{Fields, required};

/// What stands for a space.
pub(super) const SPACE: &str = "▁";

/// Every way to join two tokens into a third, in the order that they apply.
pub(super) fn merges<'a>(
    metadata: &Fields,
    vocabulary: &Vocabulary<'a>,
) -> Result<Vec<[&'a str; 2]>> {
    let scores = required(SCORES, |key| metadata.numbers(key))?;
    let (token_count, score_count) = (vocabulary.tokens.len(), scores.len());
    ensure!(
        score_count >= token_count,
        "there are {token_count} tokens, but {SCORES:?} has {score_count} entries"
    );
    let mut scored = Vec::new();
    for (&(text, kind), score) in vocabulary.tokens.iter().zip(scores) {
        // Ollama's converter leaves the marks in added runs of spaces, which no text spells so.
        if kind == TokenType::Normal || (kind == TokenType::Added && text.contains(SPACE)) {
            scored.extend(vocabulary.halves(text).map(|pair| (score, pair)));
        }
    }
    // SentencePiece breaks a tie to the left, and so a longer left part has been made earlier.
    scored.sort_by(|(score, pair), (other_score, other)| {
        let by_length = other.map(str::len).cmp(&pair.map(str::len));
        other_score.total_cmp(score).then(by_length)
    });
    Ok(scored.into_iter().map(|(_, pair)| pair).collect())
}

/// Scores that put tokens in the order of the first merge that makes each. `made` has the id that
/// each merge makes.
pub(super) fn scores(made: impl Iterator<Item = u32>, vocab_size: usize) -> Vec<f32> {
    const NEVER: f32 = -1e9;
    let mut scores = vec![NEVER; vocab_size];
    for (rank, id) in made.enumerate() {
        if let Some(score) = scores.get_mut(id as usize) {
            *score = score.max(-(rank as f32));
        }
    }
    scores
}

/// Whether `text` is a byte's token, such as `<0x0A>`.
pub(super) fn is_byte(text: &str) -> bool {
    let digits = text
        .strip_prefix("<0x")
        .and_then(|rest| rest.strip_suffix('>'));
    digits.is_some_and(|digits| digits.len() == 2 && u8::from_str_radix(digits, 16).is_ok())
}
