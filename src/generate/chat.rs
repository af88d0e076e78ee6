//! A conversation that keeps its cache between turns.

use super::batch::{self, PrefixCache};
use super::{Completion, GenerateConfig};
use crate::error::{Result, ensure};
use crate::pretrained::Pretrained;
use crate::text::{Message, Role};
use crate::watcher::Watcher;

/// A conversation with a model. Each turn computes only the tokens that are new.
#[derive(Debug)]
pub struct Chat<'a> {
    model: &'a Pretrained,
    messages: Vec<Message>,
    prefix: PrefixCache,
}

impl<'a> Chat<'a> {
    /// Starts a conversation. Fails if the model has no chat template, or its template refuses
    /// `system`.
    pub fn new(model: &'a Pretrained, system: Option<&str>) -> Result<Self> {
        let messages = Vec::from_iter(system.map(|system| Message::new(Role::System, system)));
        model.tokenizer.render_chat(
            &[&messages[..], &[Message::new(Role::User, "Hello")]].concat(),
            true,
        )?;
        Ok(Self {
            model,
            messages,
            prefix: PrefixCache::default(),
        })
    }

    /// The turns that the model still sees.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// Says `text` and gets the answer. When the model's length runs short, the oldest turns are
    /// dropped with a note.
    pub fn send(
        &mut self,
        text: &str,
        config: &GenerateConfig,
        on_text: &mut dyn FnMut(&str),
        watcher: &dyn Watcher,
    ) -> Result<Completion> {
        ensure!(!text.is_empty(), "the message is empty");
        let mut messages = [&self.messages[..], &[Message::new(Role::User, text)]].concat();
        let first = usize::from(messages[0].role == Role::System);
        let reach = self.model.reach;
        let before = messages.len();
        let mut prompt = self.model.tokenizer.encode_chat(&messages)?;
        while prompt.len() + config.max_tokens.min(reach / 2) > reach && messages.len() > first + 2
        {
            messages.drain(first..first + 2);
            prompt = self.model.tokenizer.encode_chat(&messages)?;
        }
        if messages.len() < before {
            let dropped = before - messages.len();
            watcher.note(&format!(
                "dropped the {dropped} oldest turns to stay within the model's {reach} tokens"
            ));
        }
        let mut answers = batch::run(
            self.model,
            &[prompt],
            config,
            &mut self.prefix,
            &mut |_, piece| on_text(piece),
            watcher,
        )?;
        let answer = answers.remove(0);
        messages.push(Message::new(Role::Assistant, &answer.text));
        self.messages = messages;
        Ok(answer)
    }
}
