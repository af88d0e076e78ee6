//! A few held-out prompts, answered before and after a run.

use std::fmt;

use serde::Serialize;

use super::source::RunData;
use crate::data::{TARGET, id};
use crate::error::Result;
use crate::generate::{FinishReason, GenerateConfig};
use crate::pretrained::Pretrained;
use crate::watcher::Watcher;

/// A longer prompt would take a while, and could not be shown.
const LONGEST_PROMPT: usize = 1024;
/// The most tokens of an answer that are shown.
const LONGEST_ANSWER: usize = 64;

/// A held-out prompt with its answers. A text that is truncated starts or ends with `...`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SampleAnswer {
    /// The user's turn.
    pub prompt: String,
    /// The data's answer. It is empty if the record is a prompt alone.
    pub expected: String,
    /// That of the starting model.
    pub before: String,
    /// That of the result.
    pub after: String,
}

#[derive(Clone, Copy)]
enum Expected<'a> {
    Text(&'a str),
    /// The marked tokens of an example, from its first target on.
    Targets(&'a [u32]),
}

#[derive(Default)]
pub(super) struct Samples {
    prompts: Vec<Vec<u32>>,
    answers: Vec<SampleAnswer>,
}

impl Samples {
    /// Has the starting model answer up to `count` prompts from all over the validation data.
    pub(super) fn before(
        model: &Pretrained,
        data: &RunData,
        count: usize,
        watcher: &dyn Watcher,
    ) -> Result<Self> {
        let corpus = data.validation_corpus();
        let mut usable = Vec::new();
        for &span in data.valid.iter().flatten() {
            let tokens = corpus.tokens(span);
            if let Some(prompt) = corpus
                .prompt(span)
                .filter(|_| tokens.len() <= LONGEST_PROMPT)
            {
                usable.push((
                    &*prompt.text,
                    tokens,
                    Expected::Text(prompt.expected.as_deref().unwrap_or_default()),
                ));
            }
            let start = (1..tokens.len()).find(|&at| tokens[at] & TARGET != 0);
            let start = start.filter(|&start| start <= LONGEST_PROMPT);
            if let Some((question, start)) = corpus.question(span).zip(start) {
                usable.push((
                    question,
                    &tokens[..start],
                    Expected::Targets(&tokens[start..]),
                ));
            }
        }
        let count = count.min(usable.len());
        let chosen = (0..count).map(|index| usable[index * usable.len() / count]);
        let ids = |tokens: &[u32]| Vec::from_iter(tokens.iter().copied().map(id));
        let prompts = Vec::from_iter(chosen.clone().map(|(_, prompt, _)| ids(prompt)));
        let mut answers = Vec::new();
        for ((question, _, expected), before) in chosen.zip(answer(model, &prompts, watcher)?) {
            let expected = match expected {
                Expected::Text(text) => text.to_owned(),
                Expected::Targets(rest) => {
                    let length = rest.iter().take_while(|&token| token & TARGET != 0).count();
                    let shown = ids(&rest[..length.min(LONGEST_ANSWER)]);
                    with_ellipsis(model.tokenizer.decode(&shown)?, shown.len() < length)
                }
            };
            answers.push(SampleAnswer {
                prompt: question.to_owned(),
                expected,
                before,
                after: String::new(),
            });
        }
        Ok(Self { prompts, answers })
    }

    pub(super) fn after(
        mut self,
        model: &Pretrained,
        watcher: &dyn Watcher,
    ) -> Result<Vec<SampleAnswer>> {
        let texts = answer(model, &self.prompts, watcher)?;
        for (sample, text) in self.answers.iter_mut().zip(texts) {
            sample.after = text;
        }
        Ok(self.answers)
    }
}

fn answer(model: &Pretrained, prompts: &[Vec<u32>], watcher: &dyn Watcher) -> Result<Vec<String>> {
    if prompts.is_empty() {
        return Ok(Vec::new());
    }
    let mut model = model.clone();
    model.decoder = model.decoder.for_inference().into_owned();
    model.generation.make_plain();
    let greedy = GenerateConfig::new().with_max_tokens(LONGEST_ANSWER);
    let completions = model.generate(prompts, &greedy, &mut |_, _| {}, watcher)?;
    let texts = completions.into_iter().map(|completion| {
        let is_truncated = completion.finish_reason != FinishReason::Stop;
        with_ellipsis(completion.text, is_truncated)
    });
    Ok(texts.collect())
}

fn with_ellipsis(text: String, is_truncated: bool) -> String {
    if is_truncated { text + "..." } else { text }
}

impl fmt::Display for SampleAnswer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (label, text) in [
            ("prompt", &self.prompt),
            ("expected", &self.expected),
            ("before", &self.before),
            ("after", &self.after),
        ] {
            if label == "expected" && text.is_empty() {
                continue;
            }
            let indented = text.trim().replace('\n', "\n          ");
            writeln!(f, "{label:<10}{indented}")?;
        }
        Ok(())
    }
}
