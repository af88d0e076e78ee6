//! From a row with columns of the user's own to the keys of a record.
//!
//! A column that the user names must be there. Those that the model remembers count where a row has
//! them, so that files with the usual keys still work.

use itertools::Itertools;

use super::column_rule::{Rule, column_names};
use super::keys::{self, ANSWERS, Answer, SIDES};
use super::own_choices::OwnChoices;
use super::record::{Content, Record};
use super::turns::{self, is_empty};
use super::{labels, legacy};
use crate::data::options::{DataOptions, Rules};
use crate::error::{Diagnostic, Result, Setting, diagnostic, ensure, excerpt, invalid};
use crate::json::Fields;
use crate::text::{Conversation, Message, RecordFormat, Role};

/// The keys that can start a record. Once the user gives one, no other column is read by its name.
const OPENINGS: [&str; 3] = ["prompt", "text", "messages"];
/// The usual names of a prompt.
const PROMPTS: [&str; 4] = ["prompt", "instruction", "question", "input"];

pub(crate) struct Columns {
    /// For each key, the first rule that a row has the columns for counts.
    rules: Vec<Rule>,
    /// What the user gave, over what the model remembers.
    format: RecordFormat,
    gives_system: bool,
    /// Whether a text is only scored, so that a label beside it cannot be what to learn.
    pub(crate) is_scored: bool,
    /// Whether rows are read as a run of an earlier format version read them.
    is_legacy: bool,
}

impl Columns {
    pub(crate) fn new(options: &DataOptions, remembered: &RecordFormat) -> Result<Self> {
        let given = &options.format;
        given.check()?;
        let mut rules = Rule::all_of(given, true)?;
        let gives_answer = rules.iter().any(Rule::is_answer);
        let mut fallbacks = Rule::all_of(remembered, false)?;
        fallbacks.retain(|rule| !(gives_answer && rule.is_answer()));
        rules.extend(fallbacks);
        rules.retain(|rule| rule.key != "choices");
        Ok(Self {
            rules,
            format: given.over(remembered),
            gives_system: given.system.is_some(),
            is_scored: false,
            is_legacy: options.rules != Rules::Current,
        })
    }

    /// Leaves prompts as their columns make them.
    pub(crate) fn forget_defaults(&mut self) {
        self.format.prompt = None;
        self.format.system.take_if(|_| !self.gives_system);
    }

    /// For preferences, whose answers take the place of a completion that the model remembers.
    pub(crate) fn forget_completion(&mut self) {
        self.rules
            .retain(|rule| rule.is_given || rule.key != "completion");
    }

    /// Refuses a record of which no user's turn could be put in the prompt's format.
    pub(crate) fn check_formatted(&self, record: &Record) -> Result<()> {
        let is_question =
            |turn: &&Message| turn.role == Role::User && !turn.content.trim().is_empty();
        let mut questions = record.messages().iter().filter(is_question).peekable();
        ensure!(
            self.is_legacy
                || questions.peek().is_none()
                || questions.any(|turn| self.format.format_prompt(&turn.content).is_some()),
            "the model's prompts have the format {}, and this record lacks columns of that; add them, give \
             another {}, or set {}";
            excerpt(self.format.prompt.as_deref().unwrap_or_default()), Setting::PromptFormat, Setting::ForgetFormat
        );
        Ok(())
    }

    /// Takes a record's own choices out of its row, if it has any and no format writes them into the prompt.
    pub(crate) fn take_choices(&self, row: &mut Fields) -> Result<Option<OwnChoices>> {
        let named = self
            .format
            .columns
            .get("choices")
            .map(|name| name.trim().to_lowercase());
        let column = named.as_deref().unwrap_or("choices");
        let is_shown = self.reads(column);
        let is_off = self.format.choices.as_ref().is_some_and(Vec::is_empty);
        if is_off || (is_shown && named.is_none()) {
            return Ok(None);
        }
        let choices = row.column(column).and_then(OwnChoices::of);
        ensure!(
            choices.is_some() || named.is_none(),
            "expected a list of choices in the column {column:?}, such as [\"yes\", \"no\"]"
        );
        if choices.is_some() && !is_shown {
            row.0.shift_remove(column);
        }
        Ok(choices)
    }

    /// Whether some rule reads this column, or a value inside it.
    pub(crate) fn reads(&self, column: &str) -> bool {
        self.rules.iter().any(|rule| rule.reads(column))
    }

    /// The key that this column is read as, if it is named as one.
    pub(crate) fn key_of(&self, column: &str) -> Option<&str> {
        let rule = self.rules.iter().find(|rule| rule.renames(column));
        rule.map(|rule| rule.key.as_str())
    }

    /// Whether some rule reads a value inside this column.
    pub(crate) fn reaches_into(&self, column: &str) -> bool {
        let mut readers = self.rules.iter().filter(|rule| rule.reads(column));
        readers.any(|rule| !rule.columns().contains(&column))
    }

    /// Whether some rule takes this column as a list or an object, and not as a text.
    pub(crate) fn wants_value(&self, column: &str) -> bool {
        self.reaches_into(column) || self.rules.iter().any(|rule| rule.writes_as_json(column))
    }

    pub(crate) fn has_given_rules(&self) -> bool {
        self.rules.iter().any(|rule| rule.is_given)
    }

    /// Whether the user has said where the answers are.
    pub(crate) fn names_answer(&self) -> bool {
        self.rules
            .iter()
            .any(|rule| rule.is_given && rule.is_answer())
    }

    /// Refuses what the user gave, where the data is plain text.
    pub(crate) fn check_plain_text(&self) -> Result<()> {
        ensure!(
            !self.has_given_rules() && !self.gives_system,
            "this is read as plain text, which has no columns and no system turn; a table's name \
             ends in .csv, .tsv, .xlsx, .jsonl or .parquet"
        );
        Ok(())
    }

    /// What a header or a record should have had, to end a message with.
    pub(crate) fn advice(&self) -> Diagnostic {
        let names = |is_given: bool| {
            let rules = self.rules.iter().filter(|rule| rule.is_given == is_given);
            format!("{:?}", rules.flat_map(Rule::columns).format(", "))
        };
        match (names(true), names(false)) {
            (given, _) if !given.is_empty() => diagnostic!("the columns asked for are {given}"),
            (_, own) if !own.is_empty() => {
                diagnostic!("or the columns {own}, which this model was trained on")
            }
            _ => diagnostic!("name other columns with {}"; Setting::Columns),
        }
    }

    pub(crate) fn record(&self, row: &Fields, answer: Answer) -> Result<Record> {
        let parse = |fields: &Fields| {
            if self.is_legacy {
                return legacy::record(fields, answer, &|| self.advice());
            }
            let record = Record::parse(fields, answer, &|| self.advice())?;
            if answer == Answer::Required && !self.is_scored {
                labels::refuse_unread(&record, fields)?;
            }
            Ok(record)
        };
        let rules = self.rules_for(row, answer);
        if answer == Answer::Optional
            && rules
                .iter()
                .any(|rule| rule.key == "prompt" && rule.is_blank_in(row))
        {
            return Ok(Record::pair("", ""));
        }
        let mut record = if rules.is_empty() {
            parse(row)?
        } else {
            let mut named = Fields::default();
            for rule in &rules {
                named.set(&rule.key, rule.value(row)?);
            }
            let mut others = row.clone();
            others
                .0
                .retain(|column, _| !rules.iter().any(|rule| rule.reads(column)));
            if !self.is_legacy {
                adopt_tools(&mut named, &mut others);
            }
            let (fields, unused) = complete(named, others);
            if answer == Answer::Required {
                self.check_pair(&fields, row)?;
            }
            let mut record = parse(&fields)?;
            record.unused.extend(unused);
            record
        };
        let is_formatted = rules.iter().any(|rule| rule.formats_prompt());
        self.finish(&mut record, is_formatted, answer)?;
        Ok(record)
    }

    /// The record with its answer if the row has one, and otherwise its prompt alone.
    pub(crate) fn record_with_any_answer(&self, row: &Fields) -> Result<Record> {
        match self.record(row, Answer::Required) {
            Ok(record) if record.ends_with_answer() => Ok(record),
            _ => self.record(row, Answer::Optional),
        }
    }

    /// The rules that count for a row: one for each key at most.
    fn rules_for(&self, row: &Fields, answer: Answer) -> Vec<&Rule> {
        let mut rules: Vec<&Rule> = Vec::new();
        if self.has_usual_keys(row, answer) {
            return rules;
        }
        for rule in &self.rules {
            let is_needed = rule.is_given && (answer == Answer::Required || !rule.is_answer());
            let is_settled = rules.iter().any(|other| other.key == rule.key);
            if !is_settled && (is_needed || rule.fits(row)) {
                rules.push(rule);
            }
        }
        // A model that was fine-tuned and then given preferences remembers both kinds of answer.
        if rules.iter().any(|rule| rule.key == "completion") {
            rules.retain(|rule| rule.is_given || !rule.is_preference());
        }
        rules
    }

    /// Whether a row is a whole record by its usual keys, and has only some of the remembered
    /// columns. Alpaca's `text`, which holds the answer, is not the `text` of a classifier's data.
    fn has_usual_keys(&self, row: &Fields, answer: Answer) -> bool {
        let (answers, others): (Vec<_>, Vec<_>) =
            self.rules.iter().partition(|rule| rule.is_answer());
        let has_answer = answers.is_empty() || answers.iter().any(|rule| rule.fits(row));
        let has_all = has_answer && others.iter().all(|rule| rule.fits(row));
        if has_all || self.has_given_rules() {
            return false;
        }
        match keys::kind(row, Answer::Required) {
            Some(["text"]) => answer == Answer::Required,
            Some(keys) => !self.reads(keys[0]),
            None => false,
        }
    }

    /// Refuses a prompt without an answer, or the reverse, in the terms of the row's own columns.
    fn check_pair(&self, fields: &Fields, row: &Fields) -> Result<()> {
        let mut other_kinds = ["text", "messages", "conversations"].iter().chain(&SIDES);
        let is_pair = fields.has("prompt") || fields.has("completion");
        if !is_pair
            || other_kinds.any(|key| fields.has(key))
            || keys::kind(fields, Answer::Required).is_some()
        {
            return Ok(());
        }
        let key = if fields.get("prompt").is_some() {
            "completion"
        } else {
            "prompt"
        };
        ensure!(
            !fields.has(key),
            "the {key} is null; fill it in, or remove this record"
        );
        Err(match self.rules.iter().find(|rule| rule.key == key) {
            Some(rule) => rule.missing(row),
            None => invalid!(
                "no column is named as the {key}; the columns are {}; add {key}=COLUMN to {}";
                column_names(row.0.keys()), Setting::Columns
            ),
        })
    }

    /// A line of a plain text file, which has no columns to name.
    pub(crate) fn record_of_line(&self, row: &Fields) -> Result<Record> {
        let mut record = Record::parse(row, Answer::Optional, &Diagnostic::default)?;
        let line = &record.messages()[0].content;
        let is_given = |rule: &Rule| rule.is_given && rule.key == "prompt";
        let fits = self.format.prompt.is_some() && self.format.format_prompt(line).is_some();
        ensure!(
            fits || !self.rules.iter().any(is_given),
            "a plain text file has one prompt on each line, and no columns"
        );
        self.finish(&mut record, false, Answer::Optional)?;
        Ok(record)
    }

    /// Gives a record the system turn and, unless it `is_formatted`, the prompt's format.
    pub(crate) fn finish(
        &self,
        record: &mut Record,
        is_formatted: bool,
        answer: Answer,
    ) -> Result<()> {
        if answer == Answer::Optional {
            if let Content::Text(text) = &record.content {
                let prompt = Message::new(Role::User, text);
                record.content = Content::Pair(Conversation::new(vec![prompt]));
            }
            if record.has_blank_prompt() {
                return Ok(());
            }
        }
        ensure!(
            !self.gives_system || !record.messages().is_empty(),
            "a record of text has no place for {}"; Setting::System
        );
        for conversation in record.conversations_mut() {
            if is_formatted {
                self.format.add_system_turn(&mut conversation.messages);
            } else {
                self.format.apply(&mut conversation.messages);
            }
        }
        Ok(())
    }
}

/// A column `tools` that holds the schemas of tools can mean nothing else, whatever has been named.
fn adopt_tools(named: &mut Fields, others: &mut Fields) {
    let has_schema = |tool: &serde_json::Value| tool["function"].get("parameters").is_some();
    let has_tools = turns::tools(others, "tools").is_ok_and(|tools| tools.iter().any(has_schema));
    if has_tools && !named.has("tools") && !named.has("text") {
        named.set("tools", others.0.shift_remove("tools"));
    }
}

/// Adds to `named` what it needs of the row's other columns. Also returns the names of the rest.
fn complete(mut named: Fields, mut others: Fields) -> (Fields, Vec<String>) {
    let has_opening = OPENINGS.iter().any(|key| named.has(key));
    let has_completion = named.has("completion");
    let mut adopt = |key: &str, usual_names: &[&str]| {
        if !named.has(key)
            && let Some(name) = usual_names.iter().find(|name| others.has(name))
        {
            named.set(key, others.0.shift_remove(*name).unwrap_or_default());
        }
    };
    if has_completion && !has_opening {
        adopt("prompt", &PROMPTS);
    }
    if !has_completion && has_opening {
        adopt("completion", &ANSWERS);
        for key in SIDES {
            adopt(key, &[key]);
        }
    }

    let mut unused = Vec::new();
    for (column, value) in others.0 {
        let is_replaced =
            named.has(&column) || (has_completion && SIDES.contains(&column.as_str()));
        if !has_opening && !is_replaced {
            named.set(&column, value);
        } else if !is_empty(&value) {
            unused.push(column);
        }
    }
    (named, unused)
}
