//! The kinds of trial, after those of RULER (Hsieh and others, 2024), and the prompt of one.

use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use rand::rngs::ChaCha8Rng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, invalid};
use crate::eval::needle;
use crate::pretrained::Pretrained;
use crate::text::{Message, Role};

const OPENING: &str = "This text holds a secret number. Keep it in mind.";
const NAMES: [&str; 8] = [
    "red", "iron", "old", "glass", "north", "silver", "wooden", "tiny",
];

/// What a trial hides, and what it asks for. Every key has five digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum PasskeyTask {
    /// One key.
    #[default]
    Single,
    /// Four keys with different names, of which one is asked for.
    MultiKey,
    /// Three keys with the same name, which are all asked for.
    MultiValue,
    /// Two keys with different names. Each is passed on to a second name and from there to a third, and
    /// one of the third names is asked for.
    Chain,
}

impl PasskeyTask {
    /// Trial number `index` of those that `seed` chooses. The first needle that the answer needs is at
    /// `depth`, and any others come after it. Its key is equally likely to be the first, the last or any other.
    pub(super) fn trial(self, seed: u64, index: usize, depth: f64) -> Trial {
        let [wanted, others] = self.key_counts();
        let drawn = needle::keys(seed).skip(index * (wanted + others));
        let mut keys = Vec::from_iter(drawn.unique().take(wanted + others));
        let distractors = keys.split_off(wanted);
        let mut generator = ChaCha8Rng::seed_from_u64(seed);
        generator.set_stream(1 + index as u64);
        let mut names = NAMES;
        names.shuffle(&mut generator);

        // Without the `#`, a base model goes on to say what a key is, and not which.
        let states = |name: &str, key: &str| format!(" The {name} key is #{key}.");
        let passes = |from: &str, to: &str| format!(" The {to} key is the same as the {from} key.");
        let chain = |names: &[&str], key: &str| {
            vec![
                states(names[0], key),
                passes(names[0], names[1]),
                passes(names[1], names[2]),
            ]
        };
        let asks = |name: &str| {
            [
                format!("What is the {name} key?"),
                format!(" The {name} key is #"),
            ]
        };
        let (needed, distracting, [question, cue]) = match self {
            Self::Single => (vec![states("pass", &keys[0])], Vec::new(), asks("pass")),
            Self::MultiKey => {
                let others = names[1..].iter().zip(&distractors);
                let others = others.map(|(name, key)| vec![states(name, key)]).collect();
                (vec![states(names[0], &keys[0])], others, asks(names[0]))
            }
            Self::MultiValue => {
                let all = keys
                    .iter()
                    .map(|key| format!(" One of the pass keys is #{key}."));
                let ask = [
                    "What are the three pass keys?",
                    " The three pass keys are #",
                ];
                (all.collect(), Vec::new(), ask.map(str::to_owned))
            }
            Self::Chain => (
                chain(&names, &keys[0]),
                vec![chain(&names[3..], &distractors[0])],
                asks(names[2]),
            ),
        };

        let earlier = generator.random_range(0..=distracting.len());
        let mut groups = Vec::new();
        for (index, sentences) in distracting.into_iter().enumerate() {
            let [from, to] = if index < earlier {
                [0.0, depth]
            } else {
                [depth, 1.0]
            };
            groups.push((from + (to - from) * generator.random::<f64>(), sentences));
        }
        groups.insert(earlier, (depth, needed));
        let mut needles = Vec::new();
        for (first, sentences) in groups {
            let step = (1.0 - first) / sentences.len() as f64;
            needles.extend((0..).map(|at| first + step * f64::from(at)).zip(sentences));
        }
        needles.sort_by(|a, b| a.0.total_cmp(&b.0));
        Trial {
            needles,
            question,
            cue,
            keys,
            distractors,
        }
    }

    /// Whether a chat model gets to the point. It comments on each of several keys until its tokens run out,
    /// and answers a chain with a name. It does better when it has to finish our sentence.
    pub(super) fn suits_chat(self) -> bool {
        matches!(self, Self::Single | Self::MultiKey)
    }

    /// The tokens that an answer may take. A chat model answers in a sentence, and a base model only
    /// finishes ours.
    pub(super) fn answer_tokens(self, chat: bool) -> usize {
        let [wanted, _] = self.key_counts();
        10 * (wanted - 1) + if chat { 32 } else { 8 }
    }

    /// How many keys are asked for, and how many only distract.
    fn key_counts(self) -> [usize; 2] {
        match self {
            Self::Single => [1, 0],
            Self::MultiKey => [1, 3],
            Self::MultiValue => [3, 0],
            Self::Chain => [1, 1],
        }
    }
}

impl fmt::Display for PasskeyTask {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Single => "single",
            Self::MultiKey => "multi-key",
            Self::MultiValue => "multi-value",
            Self::Chain => "chain",
        })
    }
}

impl FromStr for PasskeyTask {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut all = [Self::Single, Self::MultiKey, Self::MultiValue, Self::Chain].into_iter();
        let found = all.find(|own| own.to_string() == text);
        found.ok_or_else(|| {
            invalid!("unknown task {text:?}; choose single, multi-key, multi-value or chain")
        })
    }
}

pub(super) struct Trial {
    /// The sentences to hide, in order, each with its depth: from 0 at the start of the haystack to 1 at its end.
    needles: Vec<(f64, String)>,
    question: String,
    /// The start of the answer, for a base model to complete.
    cue: String,
    pub(super) keys: Vec<String>,
    distractors: Vec<String>,
}

impl Trial {
    /// Whether `answer` has every key that was asked for, and no distractor.
    pub(super) fn is_answered_by(&self, answer: &str) -> bool {
        let holds = |key: &String| {
            answer
                .split(|c: char| !c.is_ascii_digit())
                .contains(key.as_str())
        };
        self.keys.iter().all(holds) && !self.distractors.iter().any(holds)
    }

    /// The prompt with as many of the haystack's first sentences as fit in `limit` tokens.
    pub(super) fn prompt(
        &self,
        model: &Pretrained,
        haystack: &[&str],
        limit: usize,
        chat: bool,
    ) -> Result<Vec<u32>> {
        let encode = |sentences: usize| {
            let text = self.text(&haystack[..sentences]);
            if chat {
                model.encode_turns(vec![Message::new(Role::User, text)])
            } else {
                model.tokenizer.encode(&(text + &self.cue))
            }
        };
        let (mut fitting, mut too_many) = (0, haystack.len().min(limit) + 1);
        while fitting + 1 < too_many {
            let middle = fitting.midpoint(too_many);
            if encode(middle)?.len() <= limit {
                fitting = middle;
            } else {
                too_many = middle;
            }
        }
        encode(fitting)
    }

    fn text(&self, haystack: &[&str]) -> String {
        let mut sentences = haystack.to_vec();
        for (depth, needle) in self.needles.iter().rev() {
            sentences.insert((haystack.len() as f64 * depth).round() as usize, needle);
        }
        format!("{OPENING}{}\n{}", sentences.concat(), self.question)
    }
}

/// Cuts a text after each sentence. A long one is cut at a space if it can be, and by `longest` bytes in any case.
pub(super) fn sentences(text: &str, longest: usize) -> Vec<&str> {
    let mut all = Vec::new();
    let mut start = 0;
    for (at, next) in text.char_indices() {
        let own = &text[start..at];
        let at_space =
            next.is_whitespace() && (own.ends_with(['.', '!', '?']) || own.len() >= longest / 2);
        if at_space || own.ends_with(['。', '！', '？']) || own.len() >= longest {
            all.push(own);
            start = at;
        }
    }
    all.push(&text[start..]);
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Answers from the text alone, as a reader would.
    fn look_up(text: &str, name: &str) -> String {
        let (_, rest) = text.split_once(&format!("The {name} key is ")).unwrap();
        match rest.strip_prefix("the same as the ") {
            Some(rest) => {
                let earlier = &text[..text.len() - rest.len()];
                look_up(earlier, rest.split(' ').next().unwrap())
            }
            None => rest[..6].to_owned(),
        }
    }

    #[test]
    fn the_text_gives_the_answer_and_a_list_of_all_keys_is_not_one() {
        let filler = "Some words. ".repeat(50);
        for task in [
            PasskeyTask::Single,
            PasskeyTask::MultiKey,
            PasskeyTask::Chain,
        ] {
            for (index, depth) in (0..30).zip([0.0, 0.4, 1.0].into_iter().cycle()) {
                let trial = task.trial(3, index, depth);
                let text = trial.text(&sentences(&filler, 100));
                let name = trial.question.split(' ').nth(3).unwrap();
                assert!(trial.is_answered_by(&look_up(&text, name)), "{text}");
                assert_eq!(trial.is_answered_by(&text), task == PasskeyTask::Single);
            }
        }
    }

    #[test]
    fn repeating_the_last_key_does_no_better_than_a_guess() {
        for (task, keys) in [(PasskeyTask::MultiKey, 4), (PasskeyTask::Chain, 2)] {
            for depth in [0.0, 0.5, 0.9, 1.0] {
                let is_last = |&index: &usize| {
                    let trial = task.trial(3, index, depth);
                    let text = trial.text(&["Some words. "; 20]);
                    text.rsplit('#').next().unwrap().starts_with(&trial.keys[0])
                };
                let right = (0..400).filter(is_last).count();
                assert!(
                    right.abs_diff(400 / keys) < 35,
                    "{task} at {depth}: {right}"
                );
            }
        }
    }

    #[test]
    fn text_without_full_stops_is_cut_too() {
        let pieces = sentences("海。海海海海海 aa bb cc dd ee", 12);
        assert_eq!(pieces, ["海。", "海海海海", "海 aa", " bb cc", " dd ee"]);
    }

    #[test]
    fn several_values_start_at_their_depth_and_are_all_needed() {
        let trial = PasskeyTask::MultiValue.trial(3, 0, 0.4);
        let text = trial.text(&sentences(&"Some words. ".repeat(2000), 100));
        for (key, depth) in trial.keys.iter().zip([0.4, 0.6, 0.8]) {
            let share = text.find(key).unwrap() as f64 / text.len() as f64;
            assert!((share - depth).abs() < 0.01, "{share} is not {depth}");
        }
        assert!(trial.is_answered_by(&trial.keys.iter().rev().join(", #")));
        assert!(!trial.is_answered_by(&trial.keys[..2].join(", ")));
    }
}
