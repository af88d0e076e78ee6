//! A record as tokens, each marked as a target or not.

use crate::data::records::{Content, Record};
use crate::error::{Result, ensure};
use crate::pretrained::Pretrained;
use crate::text::{Conversation, Message, Tokenizer, Transcriber, Transcript, Transcripts};

/// Set on a token that the model is trained to predict. Targets go by position, never by id.
pub(crate) const TARGET: u32 = 1 << 31;

pub(crate) fn id(token: u32) -> u32 {
    token & !TARGET
}

/// A transcript's tokens with their marks.
pub(super) fn marked(transcript: &Transcript) -> Vec<u32> {
    let mut tokens = transcript.ids.clone();
    for answer in &transcript.answers {
        for token in &mut tokens[answer.clone()] {
            *token |= TARGET;
        }
    }
    tokens
}

/// The first token is never predicted.
pub(super) fn has_target(marked: &[u32]) -> bool {
    marked.iter().skip(1).any(|token| token & TARGET != 0)
}

/// One transcript whose targets are all from `start` on.
pub(super) fn one_answer(mut ids: Vec<u32>, start: usize, limit: usize) -> Transcripts {
    let truncated = ids.len() > limit;
    ids.truncate(limit);
    let answer = start.min(ids.len())..ids.len();
    Transcripts {
        all: vec![Transcript {
            ids,
            answers: vec![answer],
        }],
        truncated,
        ..Transcripts::default()
    }
}

pub(crate) struct Encoder<'a> {
    pub(super) tokenizer: &'a Tokenizer,
    pub(crate) transcriber: Transcriber<'a>,
    /// The most tokens of a pair or a chat.
    pub(super) limit: usize,
}

impl<'a> Encoder<'a> {
    pub(crate) fn new(model: &'a Pretrained, limit: usize) -> Self {
        Self {
            tokenizer: &model.tokenizer,
            transcriber: Transcriber::new(&model.tokenizer, &model.generation.end_tokens),
            limit,
        }
    }

    /// A text is returned whole, to be split into windows. Anything else is truncated at the limit.
    pub(crate) fn encode(&self, content: &Content) -> Result<Transcripts> {
        match content {
            Content::Text(text) if text.is_empty() => Ok(Transcripts::default()),
            Content::Text(text) => self.text(text),
            Content::Pair(pair) if self.tokenizer.template().is_none() && is_bare(pair) => {
                self.end_to_end(&pair.messages[0].content, &pair.messages[1])
            }
            Content::Pair(conversation) | Content::Chat(conversation) => {
                check_variables(self.tokenizer, conversation)?;
                self.transcriber.transcribe(conversation, self.limit)
            }
        }
    }

    /// What a model is taught to write as `answer` after its chat template's prompt, through the end token.
    pub(crate) fn answer_in_chat(&self, answer: &str) -> Result<Vec<u32>> {
        let encoded = self.encode(&Record::pair("a", answer).content)?;
        let written = encoded
            .all
            .last()
            .and_then(|transcript| transcript.ids.get(transcript.answers.last()?.clone()));
        Ok(written.unwrap_or_default().to_vec())
    }

    /// The same after any other prompt.
    pub(crate) fn answer_in_text(&self, answer: &str) -> Result<Vec<u32>> {
        let mut ids = self.tokenizer.encode_continuation(answer)?;
        ids.push(self.transcriber.end_token()?);
        Ok(ids)
    }

    /// The chosen and then the rejected answer of a preference, or neither.
    pub(super) fn encode_both(&self, chosen: &Content, rejected: &Content) -> Result<Transcripts> {
        let mut both = self.encode(chosen)?;
        let other = self.encode(rejected)?;
        ensure!(
            both.all.len() <= 1 && other.all.len() <= 1,
            "the chat template rewrites an answer's earlier turns, so it is not one sequence to compare"
        );
        both.truncated |= other.truncated;
        both.lost_turn |= other.lost_turn;
        both.lost_reasoning |= other.lost_reasoning;
        both.all.extend(other.all);
        if both.all.len() < 2 || !both.all.iter().all(|one| has_target(&marked(one))) {
            both.all.clear();
        }
        Ok(both)
    }

    fn text(&self, text: &str) -> Result<Transcripts> {
        let end = self.transcriber.end_token()?;
        let mut ids = self.tokenizer.encode_prompt(text)?;
        let spelling = self.tokenizer.marker(end);
        if !spelling.is_some_and(|spelling| text.trim_end().ends_with(spelling)) {
            ids.push(end);
        }
        Ok(one_answer(ids, 0, usize::MAX))
    }

    /// The prompt has the tokens that generation gives it. The completion goes on as the joined
    /// text does, unless a token of that spans both.
    fn end_to_end(&self, prompt: &str, answer: &Message) -> Result<Transcripts> {
        if !answer.is_answer() {
            return Ok(Transcripts::default());
        }
        let completion = self.transcriber.without_stop(&answer.content);
        let prompt_ids = self.tokenizer.encode_prompt(prompt)?;
        let start = prompt_ids.len();
        let mut ids = self
            .tokenizer
            .encode_prompt(&format!("{prompt}{completion}"))?;
        if !ids.starts_with(&prompt_ids) {
            ids = [prompt_ids, self.tokenizer.encode_continuation(completion)?].concat();
        }
        ids.push(self.transcriber.end_token()?);
        Ok(one_answer(ids, start, self.limit))
    }
}

/// Whether a pair has nothing that only a template could place.
fn is_bare(pair: &Conversation) -> bool {
    matches!(&pair.messages[..], [_, answer] if answer.reasoning.is_none())
        && pair.tools.is_empty()
        && pair.variables.is_empty()
}

/// Refuses documents that the template would not show to the model.
pub(crate) fn check_variables(tokenizer: &Tokenizer, conversation: &Conversation) -> Result<()> {
    let ignored = conversation.variables.contains_key("documents")
        && tokenizer
            .template()
            .is_some_and(|template| !template.mentions("documents"));
    ensure!(
        !ignored,
        "the chat template does not read \"documents\"; write them into a turn"
    );
    Ok(())
}
