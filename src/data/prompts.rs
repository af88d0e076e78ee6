//! Prompts from a file, with or without the answers that they should get.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::find::file_kind::Format;
use super::find::{DataFiles, Purpose};
use super::options::DataOptions;
use super::read::{DataFile, Row, TypedCell};
use super::records::keys::Answer;
use super::records::own_choices::{OwnChoices, resolve_answers};
use super::records::{Columns, Content, Record};
use super::tokens::counts::{add_once, unused_warning};
use super::tokens::example::{Encoder, check_variables};
use crate::error::{Error, Result, Setting, diagnostic, ensure, invalid};
use crate::json;
use crate::model::RecordSet;
use crate::pretrained::Pretrained;
use crate::text::{Conversation, Role, check_choices};
use crate::watcher::Watcher;

/// One prompt of a file.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Prompt {
    /// Its last turn.
    pub text: String,
    /// What the model is given. A row whose prompt is blank has none, and needs no answer.
    pub tokens: Vec<u32>,
    /// Every field of its record, under the file's own names. An integer of over 64 bits is a
    /// string of its digits.
    pub fields: Map<String, Value>,
    /// The record's own choices, if it is a multiple-choice question.
    pub choices: Vec<String>,
    /// The turns that `tokens` stand for.
    pub(crate) conversation: Conversation,
    /// The cells of a workbook that are not text, by their keys in `fields`.
    pub(crate) typed: BTreeMap<String, TypedCell>,
    /// The record's own answer, where that was asked for.
    pub(crate) expected: Option<String>,
    /// The tokens of that answer and of its reasoning.
    pub(crate) expected_tokens: usize,
    own_choices: Option<OwnChoices>,
    /// The record's number in the data, from 1.
    pub(crate) number: usize,
}

/// Which records of a file to read, and how.
#[derive(Clone, Default)]
pub(crate) struct Reading {
    pub(crate) answers: Answers,
    /// Skips the chat template.
    pub(crate) raw: bool,
    pub(crate) limit: Option<usize>,
    /// These records are left out.
    pub(crate) trained: RecordSet,
    /// All others are left out.
    pub(crate) only: Option<RecordSet>,
}

/// What becomes of a record's own answer.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Answers {
    #[default]
    Ignored,
    IfPresent,
    Required,
}

impl Pretrained {
    /// The prompts of a file, each with its tokens and its record's other fields.
    ///
    /// Any file of training records will do: the answers are left out. A plain text file has one
    /// prompt on each line. Of a folder or of `hf:OWNER/NAME`, the test split is read. `raw` skips
    /// the chat template.
    pub fn read_prompts(
        &self,
        path: &Path,
        raw: bool,
        options: &DataOptions,
        watcher: &dyn Watcher,
    ) -> Result<Vec<Prompt>> {
        let files = DataFiles::find_split(path, Purpose::Test, options, watcher)?;
        let reading = Reading {
            raw,
            ..Reading::default()
        };
        self.prompts_in(&files, &reading, options, watcher)
    }

    /// The expected answer of a multiple-choice record is the text of its choice.
    pub(crate) fn prompts_in(
        &self,
        files: &[PathBuf],
        reading: &Reading,
        options: &DataOptions,
        watcher: &dyn Watcher,
    ) -> Result<Vec<Prompt>> {
        let mut prompts = Vec::new();
        self.each_prompt(files, reading, options, watcher, &mut |prompt| {
            prompts.push(prompt);
            Ok(())
        })?;
        let mut questions = Vec::new();
        for prompt in &mut prompts {
            if let (Some(choices), Some(answer)) = (&prompt.own_choices, &mut prompt.expected) {
                questions.push((prompt.number, choices, answer));
            }
        }
        resolve_answers(&mut questions).map_err(|error| error.in_file(&files[0]))?;
        Ok(prompts)
    }

    /// Hands `visit` one prompt at a time. Its errors get the file and the place.
    pub(crate) fn each_prompt(
        &self,
        files: &[PathBuf],
        reading: &Reading,
        options: &DataOptions,
        watcher: &dyn Watcher,
        visit: &mut dyn FnMut(Prompt) -> Result<()>,
    ) -> Result<()> {
        let mut columns = Columns::new(options, &self.record_format)?;
        columns.is_scored = true;
        if reading.raw {
            columns.forget_defaults();
        }
        let system = options.format.over(&self.record_format).system;
        let answer = match reading.answers {
            Answers::Required => Answer::Required,
            _ => Answer::Optional,
        };
        let mut unused = Vec::new();
        let (mut number, mut taken, mut left_out) = (0, 0, 0);
        let mut has_prompts = false;
        for path in files {
            let file = DataFile::open(path, options, &columns)?;
            let is_lines = file.format == Format::Text;
            if is_lines && answer == Answer::Required {
                let message = "plain text has no answers; expected a table or JSON records";
                return Err(Error::file(path, message));
            }
            file.read_rows(answer, &mut |mut row, _| {
                watcher.check()?;
                if Some(taken) == reading.limit {
                    return Ok(ControlFlow::Break(()));
                }
                number += 1;
                let own_choices = columns.take_choices(&mut row.fields)?;
                let record = match reading.answers {
                    _ if is_lines => columns.record_of_line(&row.fields)?,
                    Answers::IfPresent => columns.record_with_any_answer(&row.fields)?,
                    _ => columns.record(&row.fields, answer)?,
                };
                if reading.only.is_some() || !reading.trained.is_empty() {
                    let is_in = |record: &Record, set: &RecordSet| {
                        let hashes = record.turn_hashes(system.as_deref());
                        hashes.last().is_some_and(|&(_, hash)| set.contains(hash))
                    };
                    if reading
                        .only
                        .as_ref()
                        .is_some_and(|only| !is_in(&record, only))
                    {
                        return Ok(ControlFlow::Continue(()));
                    }
                    // A prompt that was trained on is not new because its label has changed since.
                    let labels = self.record_format.choice_list().iter();
                    let mut relabelled = labels.map(|label| record.with_answer(label));
                    if is_in(&record, &reading.trained)
                        || relabelled.any(|own| is_in(&own, &reading.trained))
                    {
                        left_out += 1;
                        return Ok(ControlFlow::Continue(()));
                    }
                }
                columns.check_formatted(&record)?;
                for key in &record.unused {
                    add_once(&mut unused, key);
                }
                let prompt = self.prompt_of(record, row, own_choices, reading)?;
                taken += 1;
                has_prompts |= !prompt.tokens.is_empty();
                visit(Prompt { number, ..prompt })?;
                Ok(ControlFlow::Continue(()))
            })?;
        }
        if left_out > 0 {
            if taken == 0 {
                return Err(all_trained_on(&files[0]));
            }
            watcher.note(&format!(
                "leaving out {left_out} records that the model was trained on"
            ));
        }
        if !has_prompts && reading.only.is_none() {
            return Err(Error::file(&files[0], "there are no prompts in it"));
        }
        // Without answers, a record's other fields go on with its prompt.
        if answer == Answer::Required && reading.only.is_none() && !unused.is_empty() {
            watcher.note(&unused_warning(&unused));
        }
        Ok(())
    }

    pub(super) fn prompt_of(
        &self,
        record: Record,
        row: Row,
        mut own_choices: Option<OwnChoices>,
        reading: &Reading,
    ) -> Result<Prompt> {
        let (expected, expected_tokens) = match reading.answers {
            Answers::Ignored => (None, 0),
            Answers::IfPresent if !record.ends_with_answer() => (None, 0),
            _ => self
                .answer_of(&record)
                .map(|(text, tokens)| (Some(text), tokens))?,
        };
        let choices = own_choices
            .as_ref()
            .map(OwnChoices::distinct)
            .unwrap_or_default();
        check_choices(&choices)?;
        let mut fields = row.as_written;
        if let Some(choices) = &mut own_choices {
            let mut numbers = fields.values().filter_map(Value::as_u64);
            choices.is_answered_by_number =
                numbers.any(|number| Some(number.to_string()) == expected);
        }
        for value in fields.values_mut() {
            json::replace_long_integers(value, |digits| digits.into());
        }
        let mut prompt = Prompt {
            fields,
            choices,
            typed: row.typed,
            expected,
            expected_tokens,
            own_choices,
            ..Prompt::default()
        };
        if reading.answers != Answers::Required && record.has_blank_prompt() {
            return Ok(prompt);
        }
        let (Content::Pair(mut conversation) | Content::Chat(mut conversation)) = record.content
        else {
            unreachable!("a text has become a prompt, or has been refused for having no answer");
        };
        conversation
            .messages
            .pop_if(|last| last.role == Role::Assistant);
        (prompt.text, prompt.tokens) = self.encode_question(&conversation, reading)?;
        prompt.conversation = conversation;
        Ok(prompt)
    }

    /// The last turn, as the model should write it, and how many tokens that takes with its reasoning.
    fn answer_of(&self, record: &Record) -> Result<(String, usize)> {
        let last = record.messages().last();
        let Some(turn) = last.filter(|turn| turn.role == Role::Assistant) else {
            return Err(invalid!(
                "this record does not end with an answer to compare with; name its columns with {}"; Setting::Columns
            ));
        };
        let encoder = Encoder::new(self, usize::MAX);
        if turn.tool_calls.is_empty() {
            let text = encoder.transcriber.without_stop(&turn.content);
            let reasoning = turn.reasoning.as_deref().unwrap_or_default();
            let tokens = self.tokenizer.encode(&format!("{reasoning}{text}"))?;
            return Ok((text.to_owned(), tokens.len()));
        }
        let encoded = encoder.encode(&record.content)?;
        let written = encoded.all.last().and_then(|transcript| {
            let answer = transcript.answers.last()?;
            transcript.ids.get(answer.start..answer.end - 1)
        });
        let written = written.unwrap_or_default();
        Ok((self.tokenizer.decode(written)?, written.len()))
    }

    /// The last turn's text, and the tokens of all.
    fn encode_question(
        &self,
        conversation: &Conversation,
        reading: &Reading,
    ) -> Result<(String, Vec<u32>)> {
        let (messages, raw) = (&conversation.messages, reading.raw);
        let last = messages.last().filter(|last| last.role != Role::System);
        let text = last.map(|last| last.content.clone()).unwrap_or_default();
        // Training takes an empty turn too, so it can be scored.
        let may_be_empty = reading.answers == Answers::Required
            && last.is_some()
            && self.tokenizer.template().is_some();
        ensure!(may_be_empty || !text.is_empty(), "the prompt is empty");

        let turns = messages.len();
        let is_bare = turns == 1 && conversation.tools.is_empty();
        ensure!(
            is_bare || !raw,
            "a conversation needs the chat template; leave out {}"; Setting::Raw
        );
        let tokens = if is_bare && (raw || !self.tokenizer.is_for_chat()) {
            self.tokenizer.encode_prompt(&text)?
        } else {
            check_variables(&self.tokenizer, conversation)?;
            self.tokenizer.check_nothing_is_omitted(conversation)?;
            self.tokenizer.encode_conversation(conversation)?
        };
        Ok((text, tokens))
    }
}

/// The refusal to score a model on its own training data.
pub(crate) fn all_trained_on(file: &Path) -> Error {
    let message = diagnostic!(
        "the model was trained on these records, so their score would say little about new ones; name other data, \
         or set {}"; Setting::IncludeTrained
    );
    Error::file(file, message)
}
