//! Prompts from a file of records.

use std::ops::ControlFlow;
use std::path::Path;

use super::discover::Format;
use super::example::check_variables;
use super::keys::Answer;
use super::options::{DataOptions, Rules};
use super::read::DataFile;
use super::record::{Content, Record};
use crate::error::{Error, Result, ensure};
use crate::pretrained::Pretrained;
use crate::text::{Conversation, Message, Role};

impl Pretrained {
    /// The prompts of a JSON Lines, JSON or CSV file, each as its last user text and its tokens.
    ///
    /// Any file of training records will do: the answers are left out. `raw` skips the chat
    /// template.
    pub fn read_prompts(
        &self,
        path: &Path,
        system: Option<&str>,
        raw: bool,
    ) -> Result<Vec<(String, Vec<u32>)>> {
        self.read_prompts_with(path, system, raw, &DataOptions::default())
    }

    /// [`Pretrained::read_prompts`] for a file in another encoding.
    pub fn read_prompts_with(
        &self,
        path: &Path,
        system: Option<&str>,
        raw: bool,
        options: &DataOptions,
    ) -> Result<Vec<(String, Vec<u32>)>> {
        let file = DataFile::open(path, options)?;
        if file.format == Format::Text {
            return Err(Error::file(
                path,
                "expected JSON Lines, such as {\"prompt\": \"...\"} on each line, or CSV",
            ));
        }
        let mut prompts = Vec::new();
        file.read_records(Answer::Optional, Rules::Current, &(), &mut |record, _| {
            prompts.push(self.prompt_of(record, system, raw)?);
            Ok(ControlFlow::Continue(()))
        })?;
        if prompts.is_empty() {
            return Err(Error::file(path, "there are no prompts in it"));
        }
        Ok(prompts)
    }

    fn prompt_of(
        &self,
        record: Record,
        system: Option<&str>,
        raw: bool,
    ) -> Result<(String, Vec<u32>)> {
        let mut conversation = match record.content {
            Content::Text(text) => Conversation::new(vec![Message::new(Role::User, text)]),
            Content::Pair(conversation) | Content::Chat(conversation) => conversation,
        };
        let messages = &mut conversation.messages;
        messages.pop_if(|last| last.role == Role::Assistant);
        let text = messages
            .last()
            .map(|last| last.content.clone())
            .unwrap_or_default();
        ensure!(!text.is_empty(), "the prompt is empty");
        if let Some(system) = system.filter(|_| messages[0].role != Role::System) {
            messages.insert(0, Message::new(Role::System, system));
        }

        let turns = messages.len();
        let is_bare = turns == 1 && conversation.tools.is_empty();
        ensure!(
            is_bare || !raw,
            "a conversation needs the chat template; leave out --raw"
        );
        let tokens = if is_bare && (raw || self.tokenizer.template().is_none()) {
            self.tokenizer.encode_prompt(&text)?
        } else {
            check_variables(&self.tokenizer, &conversation)?;
            self.tokenizer.omits_turns(&conversation, turns)?;
            self.tokenizer.encode_conversation(&conversation)?
        };
        Ok((text, tokens))
    }
}
