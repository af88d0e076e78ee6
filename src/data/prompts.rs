//! Prompts from a file of records.

use std::ops::ControlFlow;
use std::path::Path;

use super::discover::Format;
use super::read::{open, read_records};
use super::record::{Answer, Content, Record};
use crate::error::{Error, Result, invalid};
use crate::pretrained::Pretrained;
use crate::text::{Message, Role};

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
        let (reader, format) = open(path)?;
        if format == Format::Text {
            return Err(Error::file(
                path,
                "expected JSON Lines, such as {\"prompt\": \"...\"} on each line, or CSV",
            ));
        }
        let mut prompts = Vec::new();
        read_records(reader, format, path, &mut |fields, _| {
            let mut messages = match Record::parse(&fields, Answer::Optional)?.content {
                Content::Text(text) => vec![Message::new(Role::User, text)],
                Content::Pair(messages) | Content::Chat(messages) => messages,
            };
            messages.pop_if(|last| last.role == Role::Assistant);
            let text = messages
                .last()
                .map(|last| last.content.clone())
                .filter(|text| !text.is_empty());
            let text = text.ok_or_else(|| invalid!("the prompt is empty"))?;
            if let Some(system) = system.filter(|_| messages[0].role != Role::System) {
                messages.insert(0, Message::new(Role::System, system));
            }
            let tokens = match (raw, messages.len()) {
                (true, 1) => self.tokenizer.encode(&text)?,
                (true, _) => {
                    return Err(invalid!(
                        "a conversation needs the chat template; leave out --raw"
                    ));
                }
                (false, 1) => self.prompt(&text, None)?,
                (false, _) => self.tokenizer.encode_chat(&messages)?,
            };
            prompts.push((text, tokens));
            Ok(ControlFlow::Continue(()))
        })?;
        if prompts.is_empty() {
            Err(Error::file(path, "there are no prompts in it"))
        } else {
            Ok(prompts)
        }
    }
}
