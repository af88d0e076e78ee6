//! Conversations through the chat template, as transformers renders them.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::ops::Range;

use minijinja::{Environment, ErrorKind, Value};
use serde_json::json;

use super::jinja;
use super::message::{Conversation, Message, Role, ToolCall};
use super::reasoning::ReasoningTags;
use super::template::ChatTemplate;
use super::tokenizer::Tokenizer;
use super::tool_calls::CallFormat;
use super::window::Window;
use crate::error::{Result, Setting, ensure, invalid, size};

/// The most text in one conversation: a million tokens or so, which the tokenizer takes in one
/// piece.
const CHAT_LIMIT: u64 = 4 << 20;
/// A template may run this many instructions, and as many again for every hundred messages.
const FUEL: u64 = 1_000_000;
/// A template may write this much.
const OUTPUT: usize = 8 << 20;

impl Tokenizer {
    /// The turns through the chat template. With `prompt_reply` the text ends where the assistant's
    /// answer starts.
    pub fn render_chat(&self, messages: &[Message], prompt_reply: bool) -> Result<String> {
        self.render_conversation(&Conversation::new(messages.to_vec()), prompt_reply)
    }

    /// [`Tokenizer::render_chat`] with tools and variables. Where a template offers tools but ignores
    /// a turn's calls, they are added to its content, as the model writes them.
    pub fn render_conversation(
        &self,
        conversation: &Conversation,
        prompt_reply: bool,
    ) -> Result<String> {
        Renderer::new(self, conversation)?.whole(conversation.messages.len(), prompt_reply)
    }

    /// The ids of turns that await the assistant's answer. Only the template adds special tokens.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_plain(&self.render_chat(messages, true)?)
    }

    /// [`Tokenizer::encode_chat`] with tools and variables.
    pub fn encode_conversation(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        self.encode_plain(&self.render_conversation(conversation, true)?)
    }
}

/// Renders one conversation as far as any of its turns.
pub(super) struct Renderer {
    pub(super) tags: ReasoningTags,
    environment: Environment<'static>,
    variables: BTreeMap<String, Value>,
    messages: Vec<Value>,
    /// Empty for a chat with tool calls, which a template may count, so that it gets no window.
    roles: Vec<Role>,
    window: Option<Window>,
    /// The number of turns from which a new window is tried.
    next_try: usize,
}

impl Renderer {
    pub(super) fn new(tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Self> {
        let (messages, tools) = (&conversation.messages, &conversation.tools);
        let template = tokenizer.template_for(!tools.is_empty()).ok_or_else(|| {
            invalid!(
                "this model has no chat template; use its instruct version, or give one with {} plain, chatml or \
                 FILE.jinja"; Setting::ChatTemplate
            )
        })?;
        let bytes = messages.iter().map(|turn| turn.content.len() as u64).sum();
        ensure!(
            bytes <= CHAT_LIMIT,
            "a conversation of {} is over the limit of {}; split it",
            size(bytes),
            size(CHAT_LIMIT)
        );
        let mut environment = template.compiled()?.clone();
        environment.set_fuel(Some(FUEL * (1 + messages.len() as u64 / 100)));

        let mut variables = BTreeMap::new();
        for (name, text) in tokenizer.special_tokens() {
            variables.insert(name.to_owned(), text.into());
        }
        variables.insert("documents".to_owned(), ().into());
        variables.insert("tools".to_owned(), ().into());
        if !tools.is_empty() {
            // SmolLM3's first template knows the tools only by this other name.
            let only_xml =
                template.mentions("xml_tools") && !template.variables()?.contains("tools");
            let name = if only_xml { "xml_tools" } else { "tools" };
            variables.insert(name.to_owned(), jinja::value_of(tools));
        }
        for (name, value) in &conversation.variables {
            variables.insert(name.clone(), jinja::value_of(value));
        }

        let mut messages = messages.clone();
        let has_calls = messages.iter().any(|turn| !turn.tool_calls.is_empty());
        if has_calls && template.mentions("tool_call_id") {
            number_tool_calls(&mut messages);
        }
        let tags = ReasoningTags::of(Some(template));
        for message in &mut messages {
            if tags != ReasoningTags::USUAL && message.role == Role::Assistant {
                move_reasoning(message, tags, template);
            }
            // transformers gives the reasoning under this name too.
            if let Some(reasoning) = &message.reasoning {
                let thinking = reasoning.as_str().into();
                message.extra.insert("thinking".to_owned(), thinking);
            }
        }
        let mut renderer = Self {
            tags,
            environment,
            variables,
            roles: Vec::from_iter(messages.iter().filter(|_| !has_calls).map(|turn| turn.role)),
            window: None,
            next_try: 0,
            messages: messages.iter().map(jinja::value_of).collect(),
        };
        // SmolLM3's and Granite's templates offer tools, and expect calls in a turn's content.
        let offers_tools = template.mentions("tools") || template.mentions("xml_tools");
        if has_calls && offers_tools && renderer.drops_calls() {
            for message in &mut messages {
                CallFormat::of(Some(template)).write_into_content(message);
            }
            renderer.messages = messages.iter().map(jinja::value_of).collect();
        }
        Ok(renderer)
    }

    /// Whether the template writes a turn with a tool call just as one without.
    fn drops_calls(&self) -> bool {
        let with_answer = |answer: Message| {
            let turns = [Message::new(Role::User, "a"), answer];
            self.render(turns.iter().map(jinja::value_of).collect(), false)
        };
        let plain = Message::new(Role::Assistant, "");
        let calling = plain.clone().with_tool_call(ToolCall::new("a", json!({})));
        matches!((with_answer(plain), with_answer(calling)), (Ok(a), Ok(b)) if a == b)
    }

    /// The first `count` turns.
    pub(super) fn whole(&self, count: usize, prompt_reply: bool) -> Result<String> {
        self.without(count, &(0..0), prompt_reply)
    }

    /// [`Renderer::whole`] for a caller that goes through the turns in order, through a [`Window`].
    pub(super) fn first(&mut self, count: usize, prompt_reply: bool) -> Result<String> {
        if count >= self.next_try {
            let render = |count, left_out: &_| self.without(count, left_out, false).ok();
            self.window = Window::new(&self.roles, count, render);
            // A template that allows no window now is not asked again at every turn.
            self.next_try = self.window.as_ref().map_or(2 * count, |own| own.counts.end);
        }
        if let Some(window) = &self.window
            && window.counts.contains(&count)
            && let Some(text) =
                window.restore(&self.without(count, &window.middle, prompt_reply)?)
        {
            return Ok(text);
        }
        self.whole(count, prompt_reply)
    }

    /// The first `count` turns, less some.
    fn without(&self, count: usize, left_out: &Range<usize>, prompt_reply: bool) -> Result<String> {
        let turns = [
            &self.messages[..left_out.start],
            &self.messages[left_out.end..count],
        ];
        self.render(turns.concat(), prompt_reply)
    }

    /// The first `count` turns and then `last`.
    pub(super) fn first_and(&self, count: usize, last: &Message) -> Result<String> {
        let mut messages = self.messages[..count].to_vec();
        messages.push(jinja::value_of(last));
        self.render(messages, false)
    }

    fn render(&self, messages: Vec<Value>, prompt_reply: bool) -> Result<String> {
        let mut context = self.variables.clone();
        context.insert("messages".to_owned(), messages.into());
        context.insert("add_generation_prompt".to_owned(), prompt_reply.into());
        let mut out = Bounded(Vec::new());
        let template = self.environment.get_template(jinja::NAME);
        let template = template.expect("it was compiled under this name");
        let rendered = template.render_captured_to(Value::from(context), &mut out);
        rendered.map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel | ErrorKind::WriteFailure => {
                invalid!(
                    "the chat template does not finish; replace it with {}, or skip it with {}";
                    Setting::ChatTemplate, Setting::Raw
                )
            }
            _ => invalid!("the chat template failed: {error}"),
        })?;
        Ok(String::from_utf8_lossy(&out.0).into_owned())
    }
}

/// Puts an answer's reasoning where the template of a model with other tags than `<think>` takes it,
/// whichever tags the data has.
fn move_reasoning(message: &mut Message, tags: ReasoningTags, template: &ChatTemplate) {
    let start = message.content.trim_start();
    let inline = ReasoningTags::ALL
        .into_iter()
        .find_map(|own| start.strip_prefix(own.open)?.split_once(own.close));
    if let Some((reasoning, reply)) = inline
        && message.reasoning.as_ref().is_none_or(String::is_empty)
    {
        message.reasoning = Some(reasoning.trim().to_owned());
        message.content = reply.trim_start().to_owned();
    }
    // Ministral 3's template knows reasoning only as a part of the content.
    if tags == ReasoningTags::MISTRAL
        && !template.mentions("reasoning_content")
        && let Some(reasoning) = message.reasoning.take().filter(|own| !own.is_empty())
    {
        message.content = tags.around(&reasoning, &message.content);
    }
}

/// Gives an id to each call that has none, and to the result that follows it. Mistral's templates
/// insist on nine letters or digits.
fn number_tool_calls(messages: &mut [Message]) {
    let mut count = 0;
    let mut unanswered = VecDeque::new();
    for message in messages {
        if message.role == Role::Assistant {
            unanswered.clear();
        }
        for call in &mut message.tool_calls {
            count += 1;
            let id = call.id.get_or_insert_with(|| format!("call{count:05}"));
            unanswered.push_back(id.clone());
        }
        if message.role == Role::Tool
            && let Some(id) = unanswered.pop_front()
        {
            message.extra.entry("tool_call_id").or_insert(id.into());
        }
    }
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > OUTPUT {
            Err(io::ErrorKind::FileTooLarge.into())
        } else {
            self.0.write(bytes)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
