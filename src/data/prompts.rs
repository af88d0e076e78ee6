//! Prompts from a file, with or without the answers that they should get.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::find::file_kind::Format;
use super::find::{DataFiles, Purpose};
use super::options::DataOptions;
use super::read::DataFile;
use super::records::keys::Answer;
use super::records::{Columns, Content, Record};
use super::tokens::counts::{add_once, unused_warning};
use super::tokens::example::{Encoder, check_variables};
use crate::error::{Error, Result, Setting, diagnostic, ensure, invalid};
use crate::json;
use crate::model::RecordSet;
use crate::pretrained::Pretrained;
use crate::text::Role;
use crate::watcher::Watcher;

/// One prompt of a file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Prompt {
    /// Its last turn.
    pub text: String,
    /// What the model is given. A row whose prompt is blank has none, and needs no answer.
    pub tokens: Vec<u32>,
    /// Every field of its record, under the file's own names. An integer of over 64 bits is a
    /// string of its digits.
    pub fields: Map<String, Value>,
    /// The record's own answer, where that was asked for.
    pub(crate) expected: String,
    /// The tokens of that answer and of its reasoning.
    pub(crate) expected_tokens: usize,
    /// The record's number in the data, from 1.
    pub(crate) number: usize,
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
        self.prompts_in(&files, Reading::Prompts { raw }, options, watcher)
    }

    pub(crate) fn prompts_in(
        &self,
        files: &[PathBuf],
        reading: Reading,
        options: &DataOptions,
        watcher: &dyn Watcher,
    ) -> Result<Vec<Prompt>> {
        let (answer, raw, limit, trained) = match reading {
            Reading::Prompts { raw } => (Answer::Optional, raw, usize::MAX, RecordSet::default()),
            Reading::Questions { limit, trained } => (Answer::Required, false, limit, trained),
        };
        let mut columns = Columns::new(options, &self.record_format)?;
        columns.is_scored = true;
        if raw {
            columns.forget_defaults();
        }
        let mut prompts = Vec::new();
        let mut unused = Vec::new();
        let mut left_out = 0;
        let system = options.format.over(&self.record_format).system;
        for path in files {
            let file = DataFile::open(path, options, &columns)?;
            let is_lines = file.format == Format::Text;
            if is_lines && answer == Answer::Required {
                let message = "plain text has no answers; expected CSV, JSON or Parquet records";
                return Err(Error::file(path, message));
            }
            file.read_rows(answer, &mut |row, _| {
                if prompts.len() == limit {
                    return Ok(ControlFlow::Break(()));
                }
                let record = if is_lines {
                    columns.record_of_line(&row.fields)?
                } else {
                    columns.record(&row.fields, answer)?
                };
                if !trained.is_empty()
                    && let Some(&(_, hash)) = record.turn_hashes(system.as_deref()).last()
                    && trained.contains(hash)
                {
                    left_out += 1;
                    return Ok(ControlFlow::Continue(()));
                }
                columns.check_formatted(&record)?;
                for key in &record.unused {
                    add_once(&mut unused, key);
                }
                let (expected, expected_tokens) = match answer {
                    Answer::Required => self.answer_of(&record)?,
                    Answer::Optional => (String::new(), 0),
                };
                let (text, tokens) = self.prompt_of(record, answer, raw)?;
                let mut fields = row.as_written;
                for value in fields.values_mut() {
                    json::replace_long_integers(value, |digits| digits.into());
                }
                prompts.push(Prompt {
                    text,
                    tokens,
                    fields,
                    expected,
                    expected_tokens,
                    number: left_out + prompts.len() + 1,
                });
                watcher.check()?;
                Ok(ControlFlow::Continue(()))
            })?;
        }
        if left_out > 0 {
            if prompts.is_empty() {
                return Err(all_trained_on(&files[0]));
            }
            watcher.note(&format!(
                "leaving out {left_out} records that the model was trained on"
            ));
        }
        if prompts.iter().all(|prompt| prompt.tokens.is_empty()) {
            return Err(Error::file(&files[0], "there are no prompts in it"));
        }
        // Without answers, a record's other fields go on with its prompt.
        if answer == Answer::Required && !unused.is_empty() {
            watcher.note(&unused_warning(&unused));
        }
        Ok(prompts)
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

    fn prompt_of(&self, record: Record, answer: Answer, raw: bool) -> Result<(String, Vec<u32>)> {
        if answer == Answer::Optional && record.has_blank_prompt() {
            return Ok(Default::default());
        }
        let (Content::Pair(mut conversation) | Content::Chat(mut conversation)) = record.content
        else {
            unreachable!("a text has become a prompt, or has been refused for having no answer");
        };
        let messages = &mut conversation.messages;
        messages.pop_if(|last| last.role == Role::Assistant);
        let last = messages.last().filter(|last| last.role != Role::System);
        let text = last.map(|last| last.content.clone()).unwrap_or_default();
        // Training takes an empty turn too, so it can be scored.
        let may_be_empty =
            answer == Answer::Required && last.is_some() && self.tokenizer.template().is_some();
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
            check_variables(&self.tokenizer, &conversation)?;
            self.tokenizer.check_nothing_is_omitted(&conversation)?;
            self.tokenizer.encode_conversation(&conversation)?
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

pub(crate) enum Reading {
    /// Every prompt. `raw` skips the chat template.
    Prompts { raw: bool },
    /// The first `limit` prompts, with their answers. The records among `trained` are left out.
    Questions { limit: usize, trained: RecordSet },
}
