//! How a user's own columns become prompts and answers, and the file in which a model remembers it.

use std::collections::BTreeMap;
use std::path::Path;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::message::{Message, Role};
use super::placeholders::TextFormat;
use crate::error::{Result, Setting, ensure, excerpt, invalid};
use crate::files;
use crate::formats::{ModelFiles, RECORD_FORMAT_FILE};
use crate::json::{self, Fields};

/// Version 2 adds `choices`.
const VERSION: u32 = 2;
const MOST_CHOICES: usize = 1000;
const MOST_CHOICE_BYTES: usize = 4096;
/// The parts of a record that a column can be.
const KEYS: [&str; 9] = [
    "prompt",
    "completion",
    "system",
    "chosen",
    "rejected",
    "text",
    "messages",
    "tools",
    "choices",
];

/// How rows with columns of your own become records. The result of a training run remembers it, so
/// that it is prompted as it was trained.
///
/// ```
/// use rotary_lm::RecordFormat;
///
/// let format = RecordFormat::default()
///     .with_system("Answer in JSON.")
///     .with_column("prompt", "Message")
///     .with_completion(r#"{"item": "{Item}", "quantity": {Quantity}}"#);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RecordFormat {
    /// The column for each of `prompt`, `completion`, `system`, `chosen`, `rejected`, `text`,
    /// `messages`, `tools` and `choices`, where it has another name.
    pub columns: BTreeMap<String, String>,
    /// Builds the prompt from the columns that it names in braces, as in `{Table}: {Request}`.
    pub prompt: Option<String>,
    /// Builds the completion in the same way. Values inside JSON are written so that it stays valid.
    pub completion: Option<String>,
    /// The system turn of conversations that have none.
    pub system: Option<String>,
    /// The only answers that there are. A run finds them by itself if its answers are a small set of
    /// labels. An empty list means that any answer is possible.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub choices: Option<Vec<String>>,
}

/// The setting that holds the format of `key`, which is `prompt` or `completion`.
fn format_setting(key: &str) -> Setting {
    match key {
        "prompt" => Setting::PromptFormat,
        _ => Setting::CompletionFormat,
    }
}

/// Refuses a list with a blank choice, a very long one, or the same one twice.
pub(crate) fn check_choices(choices: &[String]) -> Result<()> {
    ensure!(
        choices.len() <= MOST_CHOICES,
        "there are {} choices, and the limit is {MOST_CHOICES}",
        choices.len()
    );
    ensure!(
        choices.iter().all(|choice| !choice.trim().is_empty()),
        "a choice is empty"
    );
    ensure!(
        choices
            .iter()
            .all(|choice| choice.len() <= MOST_CHOICE_BYTES),
        "a choice is over {MOST_CHOICE_BYTES} bytes"
    );
    match choices.iter().duplicates().next() {
        Some(choice) => Err(invalid!("the choice {:?} is there twice", excerpt(choice))),
        None => Ok(()),
    }
}

impl RecordFormat {
    /// The key under which a GGUF file holds the content of [`RECORD_FORMAT_FILE`].
    pub(crate) const GGUF_KEY: &str = "rotary.record_format";

    /// Reads `key`, such as `prompt`, from `column`.
    pub fn with_column(mut self, key: impl Into<String>, column: impl Into<String>) -> Self {
        self.columns.insert(key.into(), column.into());
        self
    }

    /// Sets the prompt's format.
    pub fn with_prompt(mut self, format: impl Into<String>) -> Self {
        self.prompt = Some(format.into());
        self
    }

    /// Sets the completion's format.
    pub fn with_completion(mut self, format: impl Into<String>) -> Self {
        self.completion = Some(format.into());
        self
    }

    /// Sets the system turn.
    pub fn with_system(mut self, text: impl Into<String>) -> Self {
        self.system = Some(text.into());
        self
    }

    /// Restricts answers to these.
    pub fn with_choices(mut self, choices: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.choices = Some(choices.into_iter().map(Into::into).collect());
        self
    }

    /// Allows any answer, whatever labels a model remembers or a run finds.
    pub fn without_choices(mut self) -> Self {
        self.choices = Some(Vec::new());
        self
    }

    /// The choices, which are none if any answer is possible.
    pub(crate) fn choice_list(&self) -> &[String] {
        self.choices.as_deref().unwrap_or_default()
    }

    /// The parsed format of each key that has one.
    pub(crate) fn text_formats(&self) -> Result<Vec<(&'static str, TextFormat)>> {
        let mut parsed = Vec::new();
        for (key, format) in [("prompt", &self.prompt), ("completion", &self.completion)] {
            if let Some(format) = format {
                let format = TextFormat::parse(format);
                let format =
                    format.map_err(|error| invalid!("{}: {error}"; format_setting(key)))?;
                parsed.push((key, format));
            }
        }
        Ok(parsed)
    }

    /// Refuses a format that a user gave, if it is broken or says a thing twice.
    pub(crate) fn check(&self) -> Result<()> {
        self.check_parts()?;
        for (key, _) in self.text_formats()? {
            ensure!(
                !self.columns.contains_key(key),
                "both {} and {} give the {key}; keep one"; Setting::Columns, format_setting(key)
            );
        }
        Ok(())
    }

    fn check_parts(&self) -> Result<()> {
        for key in self.columns.keys() {
            ensure!(
                KEYS.contains(&key.as_str()),
                "{} has the key {}; write KEY=COLUMN, where KEY is one of {}";
                Setting::Columns, format!("{:?}", excerpt(key)), KEYS.join(", ")
            );
        }
        check_choices(self.choice_list())?;
        self.text_formats().map(drop)
    }

    /// This format, with what it leaves open taken from `earlier`. A prompt's format stays when its
    /// column is named anew, as it is what the model knows.
    pub(crate) fn over(&self, earlier: &Self) -> Self {
        let mut merged = earlier.clone();
        if self.columns.contains_key("completion") {
            merged.completion = None;
        }
        if self.prompt.is_some() {
            merged.columns.remove("prompt");
        }
        if self.completion.is_some() {
            merged.columns.remove("completion");
        }
        merged.columns.extend(self.columns.clone());
        merged.prompt = self.prompt.clone().or(merged.prompt);
        merged.completion = self.completion.clone().or(merged.completion);
        merged.system = self.system.clone().or(merged.system);
        merged.choices = self.choices.clone().or(merged.choices);
        merged
    }

    /// What a user typed, in the prompt's format: a JSON object gives the columns, and any other
    /// text is the one column of a format that has just one. A text that has the format's fixed
    /// words already stays as it is. `None` if the text is none of these.
    pub fn format_prompt(&self, text: &str) -> Option<String> {
        let format = self.prompt.as_deref().map(TextFormat::parse);
        let Some(format) = format.transpose().ok()? else {
            return Some(text.to_owned());
        };
        let object = json::parse(text).ok().map(Fields::from_json);
        if let Some(Ok(fields)) = object
            && let Some(filled) = format.fill(|column| fields.column(column))
        {
            return Some(filled);
        }
        if format.matches(text) {
            return Some(text.to_owned());
        }
        let value = Value::from(text);
        format.fill(|_| (format.columns().len() == 1).then_some(&value))
    }

    /// Refuses a conversation whose first question cannot be put in the prompt's format. A later
    /// one may be a remark on an answer.
    pub(crate) fn check_first_question(&self, messages: &[Message]) -> Result<()> {
        let first = messages.iter().find(|turn| turn.role == Role::User);
        if let (Some(usual), Some(first)) = (&self.prompt, first) {
            ensure!(
                self.format_prompt(&first.content).is_some(),
                "the model was trained on prompts of the form {usual}; write yours so, give those columns as a JSON \
                 object, or load the model with {}"; Setting::ForgetFormat
            );
        }
        Ok(())
    }

    /// Puts the system turn and the prompt's format on turns that lack them.
    pub(crate) fn apply(&self, messages: &mut Vec<Message>) {
        for turn in messages.iter_mut().filter(|turn| turn.role == Role::User) {
            if let Some(formatted) = self.format_prompt(&turn.content) {
                turn.content = formatted;
            }
        }
        self.add_system_turn(messages);
    }

    pub(crate) fn add_system_turn(&self, messages: &mut Vec<Message>) {
        let has_own = messages.first().map(|turn| turn.role) == Some(Role::System);
        if let Some(system) = self.system.as_ref().filter(|_| !has_own) {
            messages.insert(0, Message::new(Role::System, system));
        }
    }

    /// What a model keeps, unless there is nothing to keep.
    pub(crate) fn to_saved(&self) -> Option<Value> {
        let mut saved = serde_json::to_value(self).expect("it is plain data");
        saved
            .as_object_mut()?
            .shift_insert(0, "version".into(), VERSION.into());
        (*self != Self::default()).then_some(saved)
    }

    /// The format that a model or an adapter was trained with.
    pub(crate) fn read(files: &ModelFiles) -> Result<Self> {
        let format: Self = files.versioned(RECORD_FORMAT_FILE, Self::GGUF_KEY, VERSION)?;
        let path = files.path_of(RECORD_FORMAT_FILE);
        format.check_parts().map_err(|error| error.in_file(&path))?;
        Ok(format)
    }

    pub(crate) fn write(&self, folder: &Path) -> Result<()> {
        match self.to_saved() {
            Some(saved) => files::write_json(&folder.join(RECORD_FORMAT_FILE), &saved),
            None => Ok(()),
        }
    }
}
