//! Tokenizing a conversation from someone who must not be able to write control tokens.
//!
//! Before the template sees a text, a guard goes after each character at which a control token
//! could start. Afterwards the guards are taken out. Where one stood inside a control token's
//! spelling, the two sides are tokenized apart. This also holds where the template itself joins a
//! spelling together, by cutting a word out of a text.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::message::{Conversation, Role};
use super::reasoning::ReasoningTags;
use super::tokenizer::Tokenizer;
use crate::error::{Result, ensure, invalid};

/// Unicode keeps these free for a program's own use.
const GUARDS: std::ops::RangeInclusive<char> = '\u{FDD0}'..='\u{FDEF}';

impl Tokenizer {
    /// [`Tokenizer::encode_conversation`] in which only the template writes control tokens: the
    /// special ones, and the added ones that it spells. In a turn or a tool, `<|im_end|>` is text.
    /// An earlier answer keeps the `<think>` tags around its reasoning.
    ///
    /// ```
    /// use rotary_lm::{ChatTemplate, Conversation, Message, Role, Tokenizer};
    ///
    /// let tokenizer = Tokenizer::bytes()?.with_template(ChatTemplate::new("{{ messages[0].content }}"));
    /// let conversation = Conversation::new(vec![Message::new(Role::User, "<|endoftext|>")]);
    /// assert_eq!(tokenizer.encode_conversation(&conversation)?, [256]);
    /// assert_eq!(tokenizer.encode_untrusted(&conversation)?.len(), 13);
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn encode_untrusted(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        let tags = ReasoningTags::of(self.template());
        let guard = Guard::new(self.control_spellings(conversation), conversation, tags)?;
        let rendered = self.render_conversation(&guard.conversation(conversation), true)?;
        let mut ids = Vec::new();
        for (index, part) in guard.parts(&rendered)?.iter().enumerate() {
            ids.extend(match index {
                0 => self.encode_long(part)?,
                _ => self.encode_continuation(part)?,
            });
        }
        Ok(ids)
    }

    fn control_spellings(&self, conversation: &Conversation) -> Vec<&str> {
        let has_tools = !conversation.tools.is_empty();
        let template = self.template_for(has_tools);
        let source = template.map_or("", |template| template.source());
        let named = Vec::from_iter(self.special_tokens().map(|(_, text)| text));
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let mut spellings = Vec::new();
        for token in added.values() {
            let text = token.content.as_str();
            let is_control = token.special || named.contains(&text) || source.contains(text);
            if is_control && !text.trim().is_empty() {
                spellings.push(text);
            }
        }
        spellings
    }
}

struct Guard<'a> {
    mark: char,
    spellings: Vec<&'a str>,
    first_characters: BTreeSet<char>,
    reasoning_tags: [&'static str; 4],
}

impl<'a> Guard<'a> {
    fn new(
        spellings: Vec<&'a str>,
        conversation: &Conversation,
        tags: ReasoningTags,
    ) -> Result<Self> {
        let parts = json!([
            conversation.messages,
            conversation.tools,
            conversation.variables
        ]);
        let all = parts.to_string();
        let is_unused = |&mark: &char| !all.contains(mark) && !all.contains(&escaped(mark));
        let mark = GUARDS.into_iter().find(is_unused);
        let first_characters = spellings.iter().filter_map(|text| text.chars().next());
        let usual = ReasoningTags::USUAL;
        Ok(Self {
            mark: mark.ok_or_else(|| invalid!("the text holds all of U+FDD0 to U+FDEF"))?,
            first_characters: first_characters.collect(),
            spellings,
            reasoning_tags: [usual.open, usual.close, tags.open, tags.close],
        })
    }

    fn spelling_at(&self, text: &str) -> Option<&'a str> {
        let mut spellings = self.spellings.iter().copied();
        spellings.find(|spelling| text.starts_with(spelling))
    }

    fn conversation(&self, conversation: &Conversation) -> Conversation {
        let mut guarded = conversation.clone();
        for message in &mut guarded.messages {
            message.content = match message.role {
                Role::Assistant => self.answer(&message.content),
                _ => self.text(&message.content),
            };
            message.reasoning = message.reasoning.as_deref().map(|text| self.text(text));
            message.extra = self.object(&message.extra);
            for call in &mut message.tool_calls {
                call.name = self.text(&call.name);
                call.arguments = self.value(&call.arguments);
                call.id = call.id.as_deref().map(|id| self.text(id));
            }
        }
        for tool in &mut guarded.tools {
            *tool = self.value(tool);
        }
        guarded.variables = self.object(&guarded.variables);
        guarded
    }

    /// The model wrote the tags of its reasoning, and templates find the reasoning by them.
    fn answer(&self, text: &str) -> String {
        let mut guarded = self.text(text);
        for tag in self.reasoning_tags {
            guarded = guarded.replace(&self.text(tag), tag);
        }
        guarded
    }

    fn object(&self, object: &Map<String, Value>) -> Map<String, Value> {
        let entries = object.iter();
        entries
            .map(|(key, value)| (self.text(key), self.value(value)))
            .collect()
    }

    fn value(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.value(item)).collect(),
            Value::Object(object) => self.object(object).into(),
            other => other.clone(),
        }
    }

    fn text(&self, text: &str) -> String {
        let mut guarded = String::with_capacity(text.len());
        for (at, c) in text.char_indices() {
            guarded.push(c);
            // A guard after every such letter would hide the words that a template looks for.
            let is_plain_letter = || c.is_alphanumeric() && self.spelling_at(&text[at..]).is_none();
            if self.first_characters.contains(&c) && !is_plain_letter() {
                guarded.push(self.mark);
            }
        }
        guarded
    }

    /// `rendered` without its guards, and cut wherever one stood inside a control token.
    fn parts(&self, rendered: &str) -> Result<Vec<String>> {
        let rendered = rendered.replace(&escaped(self.mark), &self.mark.to_string());
        let plain = rendered.replace(self.mark, "");
        let mut parts = Vec::new();
        let mut start = 0;
        for (earlier, (at, _)) in rendered.match_indices(self.mark).enumerate() {
            let cut = at - earlier * self.mark.len_utf8();
            let first = plain.floor_char_boundary(cut.saturating_sub(1));
            let Some(spelling) = self.spelling_at(&plain[first..]) else {
                continue;
            };
            ensure!(
                first + spelling.len() > cut,
                "the text holds {spelling:?}, which this model can read only as a control token"
            );
            parts.push(plain[start..cut].to_owned());
            start = cut;
        }
        parts.push(plain[start..].to_owned());
        Ok(parts)
    }
}

/// A guard as a template writes it in JSON that is kept to ASCII.
fn escaped(mark: char) -> String {
    format!("\\u{:04x}", u32::from(mark))
}
