//! The needle-in-a-haystack test: five-digit keys are hidden in a long text, and asked for at its
//! end. `passkey` hides one in filler and checks the model's answer. A comparison of scalings hides
//! three in the user's own text, and measures the loss of the right answers.

use std::ops::Range;

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::error::Result;
use crate::pretrained::Pretrained;
use crate::text::{Message, Role, Tokenizer};

const KEYS: Range<u32> = 10_000..100_000;
const OPENING: &str = "This text holds a secret number. Keep it in mind.";
const FILLER: [&str; 4] = [
    " The river runs to the sea.",
    " The mill wheel turns.",
    " Clouds pass over the hill.",
    " The day goes on.",
];
const QUESTION: &str = "\nWhat is the pass key?";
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

/// Whether `key` is one of the numbers in `answer`.
pub(super) fn holds_key(answer: &str, key: &str) -> bool {
    let mut numbers = answer.split(|c: char| !c.is_ascii_digit());
    numbers.any(|number| number == key)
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
    /// `name` is what the key is called, such as "pass key".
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

    /// A prompt that hides the needle among this many sentences of filler, and asks for the key.
    pub(super) fn in_filler(
        &self,
        model: &Pretrained,
        sentences: usize,
        chat: bool,
    ) -> Result<Vec<u32>> {
        let needle = self.sentence();
        let mut haystack = Vec::from_iter(FILLER.into_iter().cycle().take(sentences));
        haystack.insert((sentences as f64 * self.depth).round() as usize, &needle);
        let text = format!("{OPENING}{}{QUESTION}", haystack.concat());
        if chat {
            model.encode_turns(vec![Message::new(Role::User, text)])
        } else {
            model.tokenizer.encode(&(text + &self.cue))
        }
    }

    /// [`Needle::in_filler`] with the most filler that fits in `limit` tokens.
    pub(super) fn in_most_filler(
        &self,
        model: &Pretrained,
        limit: usize,
        chat: bool,
    ) -> Result<Vec<u32>> {
        let prompt = |sentences| self.in_filler(model, sentences, chat);
        let bare = prompt(0)?.len();
        let per_round = prompt(FILLER.len())?.len().saturating_sub(bare).max(1);
        let mut sentences = (limit.saturating_sub(bare) / per_round + 1) * FILLER.len();
        loop {
            let tokens = prompt(sentences)?;
            if tokens.len() <= limit || sentences == 0 {
                return Ok(tokens);
            }
            sentences -= 1;
        }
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
