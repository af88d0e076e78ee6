//! Records that the model in training answers itself. Each is an example with no targets.

use std::ops::ControlFlow;

use sha2::Digest;

use super::{Builder, loose_hash};
use crate::data::find::file_kind::Format;
use crate::data::prompts::{Answers, Reading};
use crate::data::read::{DataFile, Row};
use crate::data::records::Record;
use crate::data::records::keys::Answer;
use crate::data::tokens::corpus::{AnsweredRow, Wanted};
use crate::error::Result;
use crate::json::Fields;
use crate::text::Transcripts;

impl Builder<'_> {
    /// A plain text file has a prompt on each line only where texts are of no use.
    pub(super) fn may_hold_prompts(&self, file: &DataFile) -> bool {
        match self.config.wanted {
            Wanted::Prompts => true,
            Wanted::AnswersOrPrompts => file.format != Format::Text,
            Wanted::Answers | Wanted::Preferences => false,
        }
    }

    pub(super) fn is_prompt(&self, record: &Record) -> bool {
        match self.config.wanted {
            Wanted::Prompts => true,
            Wanted::AnswersOrPrompts => record.awaits_answer(),
            Wanted::Answers | Wanted::Preferences => false,
        }
    }

    /// `index` is that of the file among the data's.
    pub(super) fn add_rows_with_prompts(
        &mut self,
        file: DataFile,
        index: usize,
        progress: &dyn Fn(u64) -> Result<()>,
    ) -> Result<()> {
        let is_lines = file.format == Format::Text;
        let answer = if self.columns.names_answer() {
            Answer::Required
        } else {
            Answer::Optional
        };
        file.read_rows(answer, &mut |row, read| {
            let record = match answer {
                _ if is_lines => self.columns.record_of_line(&row.fields)?,
                Answer::Required => self.columns.record(&row.fields, answer)?,
                Answer::Optional => self.record_of(&row.fields)?,
            };
            let place = Some((index, row.place));
            if self.is_prompt(&record) {
                self.add_prompt(record, row, place)?;
            } else {
                self.add_record(&record, place)?;
            }
            progress(read).map(ControlFlow::Continue)
        })
    }

    /// Where answers are learnt, one that cannot be read is an error, and does not leave a prompt alone.
    fn record_of(&self, row: &Fields) -> Result<Record> {
        if self.config.wanted == Wanted::Prompts {
            return self.columns.record_with_any_answer(row);
        }
        self.columns.record(row, Answer::Required).or_else(|error| {
            let prompt = self.columns.record(row, Answer::Optional)?;
            let is_prompt = prompt.awaits_answer() && prompt.keys != ["text"];
            if is_prompt { Ok(prompt) } else { Err(error) }
        })
    }

    /// `place` is that of an [`AnsweredRow`].
    pub(super) fn add_prompt(
        &mut self,
        mut record: Record,
        row: Row,
        place: Option<(usize, u64)>,
    ) -> Result<()> {
        self.columns.check_formatted(&record)?;
        let reading = Reading {
            answers: Answers::IfPresent,
            ..Reading::default()
        };
        let mut prompt = self.model.prompt_of(record.clone(), row, None, &reading)?;
        let is_checked = self.config.wanted == Wanted::Prompts;
        if is_checked {
            // A check is given every field.
            record.unused.clear();
        } else {
            prompt.expected = None;
        }
        let encoded = Transcripts {
            truncated: prompt.tokens.len() >= self.config.record_len,
            ..Transcripts::default()
        };
        self.index
            .counts
            .add(&record, &encoded, &self.model.tokenizer, &self.specials);
        if !self.keeps(&record, &encoded)? {
            return Ok(());
        }
        if prompt.tokens.is_empty() {
            self.index.counts.without_target += 1;
            return Ok(());
        }

        let number = self.number_of(std::slice::from_ref(&prompt.tokens));
        let hashes = record.turn_hashes(self.model.record_format.system.as_deref());
        self.index
            .answers
            .extend(hashes.last().map(|&(_, hash)| (number, hash)));
        self.index.rows.push(AnsweredRow {
            record: number,
            place,
            prompt: loose_hash(&prompt.conversation.messages),
            answer: 0,
        });
        let start = self.written;
        self.write(&prompt.tokens)?;
        self.add_whole(start..self.written, number);
        if is_checked {
            self.hasher
                .update(serde_json::json!([prompt.expected, prompt.fields]).to_string());
        }
        prompt.number = self.index.counts.records;
        self.index.prompts.insert(start, prompt);
        Ok(())
    }
}
