//! A conversation that keeps its KV cache between turns.

use super::choices::Choices;
use super::completion::Completion;
use super::config::GenerateConfig;
use super::engine::{Engine, EngineConfig};
use super::request::Request;
#[cfg(feature = "schema")]
use super::schema::JsonSchema;
use crate::error::{Result, ensure};
use crate::pretrained::Pretrained;
use crate::text::{Conversation, Message, Role};
use crate::watcher::Watcher;

/// A conversation with a model. Each turn computes only the tokens that are new.
#[derive(Debug)]
pub struct Chat {
    engine: Engine,
    messages: Vec<Message>,
    #[cfg(feature = "schema")]
    schema: Option<JsonSchema>,
}

impl Chat {
    /// Starts a conversation. Fails if the model has no chat template, or its template refuses or
    /// omits `system`, which replaces that of its [`record_format`](Pretrained::record_format).
    pub fn new(model: &Pretrained, system: Option<&str>) -> Result<Self> {
        Self::on(Engine::new(model, EngineConfig::for_batches(1))?, system)
    }

    /// [`Chat::new`] with the first model of an idle engine of your own, such as one with a draft.
    pub fn on(engine: Engine, system: Option<&str>) -> Result<Self> {
        let mut messages = Vec::from_iter(system.map(|system| Message::new(Role::System, system)));
        engine.model().record_format.add_system_turn(&mut messages);
        let tokenizer = &engine.model().tokenizer;
        let greeting = [&messages[..], &[Message::new(Role::User, "Hello")]].concat();
        tokenizer.render_chat(&greeting, true)?;
        tokenizer.check_nothing_is_omitted(&Conversation::new(greeting))?;
        Ok(Self {
            engine,
            messages,
            #[cfg(feature = "schema")]
            schema: None,
        })
    }

    /// Makes every answer JSON that fits `schema`.
    #[cfg(feature = "schema")]
    pub fn with_schema(mut self, schema: JsonSchema) -> Self {
        self.schema = Some(schema);
        self
    }

    /// Forgets all but the system turn.
    pub fn reset(&mut self) {
        self.messages.retain(|turn| turn.role == Role::System);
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
        let model = self.engine.model();
        let formatted = model.record_format.format_prompt(text);
        let turn = Message::new(Role::User, formatted.as_deref().unwrap_or(text));
        let mut messages = [&self.messages[..], &[turn]].concat();
        if self.messages.iter().all(|turn| turn.role == Role::System) {
            model.record_format.check_first_question(&messages)?;
        }
        let first = usize::from(messages[0].role == Role::System);
        let reach = model.reach;
        let before = messages.len();
        let mut prompt = model.tokenizer.encode_chat(&messages)?;
        while prompt.len() + config.max_tokens.min(reach / 2) > reach && messages.len() > first + 2
        {
            messages.drain(first..first + 2);
            prompt = model.tokenizer.encode_chat(&messages)?;
        }
        if messages.len() < before {
            let dropped = before - messages.len();
            watcher.note(&format!(
                "dropped the {dropped} oldest turns to stay within the model's {reach} tokens"
            ));
        }
        let request = Request::new(prompt, config.clone()).with_choices(&Choices::of(model)?);
        #[cfg(feature = "schema")]
        let request = match &self.schema {
            Some(schema) => request.with_choices(None).with_schema(schema),
            None => request,
        };
        let on_text = &mut |_, piece: &str| on_text(piece);
        let mut answers = self.engine.complete(vec![request], on_text, watcher)?;
        let answer = answers.remove(0);
        messages.push(Message::new(Role::Assistant, &answer.text));
        self.messages = messages;
        Ok(answer)
    }
}
