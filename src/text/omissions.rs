//! Finding the parts of a conversation that a chat template leaves out. Each part is replaced by a
//! number, which is then looked for in the rendered text.

use super::message::{Conversation, Role};
use super::render::Renderer;
use super::tokenizer::Tokenizer;
use crate::error::{Result, invalid};

#[derive(Clone, Copy)]
enum Part {
    Turn,
    Tool,
    ToolCall,
    ToolResult,
}

/// Digits survive a change of case and any escaping.
fn mark(index: usize) -> String {
    format!("5081739{index:07}")
}

impl Tokenizer {
    /// Whether the template leaves out the text of one of the first `count` turns. Leaving out a
    /// tool, a call or a result is an error, since what remains would teach something else.
    pub(crate) fn omits_turns(&self, conversation: &Conversation, count: usize) -> Result<bool> {
        let mut marked = Conversation {
            messages: conversation.messages[..count].to_vec(),
            tools: conversation.tools.clone(),
            variables: conversation.variables.clone(),
        };
        let mut missing = mark_parts(&mut marked);
        let chat = Renderer::new(self, &marked)?;
        let answered = marked.messages[count - 1].role == Role::Assistant;
        let prompt_turns = count - usize::from(answered);
        for (turns, prompt_reply) in [(count, false), (prompt_turns, true)] {
            // A template may insist on contents of some form, which the numbers do not have.
            let Ok(text) = chat.whole(turns, prompt_reply) else {
                return Ok(false);
            };
            missing.retain(|(mark, _)| !text.contains(mark));
            if missing.is_empty() {
                return Ok(false);
            }
        }
        for (_, part) in missing {
            let name = match part {
                Part::Turn => continue,
                Part::Tool => "tools",
                Part::ToolCall => "tool calls",
                Part::ToolResult => "tool results",
            };
            return Err(invalid!(
                "the chat template leaves out this conversation's {name}; use one that writes them, \
                 such as --chat-template chatml or plain"
            ));
        }
        Ok(true)
    }
}

/// Replaces each part with a mark of its own, and lists them.
fn mark_parts(conversation: &mut Conversation) -> Vec<(String, Part)> {
    let mut marks = Vec::new();
    let mut next = |part: Part| {
        let text = mark(marks.len());
        marks.push((text.clone(), part));
        text
    };
    for tool in &mut conversation.tools {
        if let Some(name) = tool.pointer_mut("/function/name") {
            *name = next(Part::Tool).into();
        }
    }
    for message in &mut conversation.messages {
        for call in &mut message.tool_calls {
            call.name = next(Part::ToolCall);
        }
        if message.role == Role::Tool {
            message.content = next(Part::ToolResult);
        } else if !message.content.is_empty() {
            message.content = next(Part::Turn);
        }
    }
    marks
}
