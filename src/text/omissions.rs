//! Finding the parts of a conversation that a chat template leaves out. Each part is replaced by a
//! number, which is then looked for in the rendered text.

use super::message::{Conversation, Role};
use super::render::Renderer;
use super::tokenizer::Tokenizer;
use crate::error::{Result, Setting, ensure, invalid};

/// What [`mark_parts`] calls the text of a turn.
const TURNS: &str = "turns";

impl Tokenizer {
    /// Refuses a prompt of which the template would show only a part.
    pub(crate) fn check_nothing_is_omitted(&self, conversation: &Conversation) -> Result<()> {
        let mut conversation = conversation.clone();
        // Llama's template writes a call without the words before it, which were the model's own.
        for turn in &mut conversation.messages {
            if !turn.tool_calls.is_empty() {
                turn.content.clear();
            }
        }
        ensure!(
            !self.omits_turns(&conversation, conversation.messages.len())?,
            "the chat template leaves out the text of a turn, such as the system turn; move that text into a turn \
             that it writes, or use another template, such as {} chatml or plain"; Setting::ChatTemplate
        );
        Ok(())
    }

    /// Whether the template leaves out the text of one of the first `count` turns. Leaving out a
    /// tool, a call or a result is an error, since what remains would teach something else.
    pub(super) fn omits_turns(&self, conversation: &Conversation, count: usize) -> Result<bool> {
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
        if let Some((_, name)) = missing.iter().find(|(_, name)| *name != TURNS) {
            return Err(invalid!(
                "the chat template leaves out this conversation's {name}; use one that writes them, \
                 such as {} chatml or plain"; Setting::ChatTemplate
            ));
        }
        Ok(true)
    }
}

/// Replaces each part with a mark of its own, and lists each mark with the name of its kind.
fn mark_parts(conversation: &mut Conversation) -> Vec<(String, &'static str)> {
    let mut marks = Vec::new();
    let mut next = |kind| {
        // Digits survive a change of case and any escaping.
        let text = format!("5081739{:07}", marks.len());
        marks.push((text.clone(), kind));
        text
    };
    for tool in &mut conversation.tools {
        if let Some(name) = tool.pointer_mut("/function/name") {
            *name = next("tools").into();
        }
    }
    for message in &mut conversation.messages {
        for call in &mut message.tool_calls {
            call.name = next("tool calls");
        }
        if message.role == Role::Tool {
            message.content = next("tool results");
        } else if !message.content.is_empty() {
            message.content = next(TURNS);
        }
    }
    marks
}
