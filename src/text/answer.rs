//! The text that a model must write after a prompt, for one of a conversation's answers.
//!
//! Most templates render a finished turn as its prompt and then more, and the answer is that more.
//! The rest of this file is for those that do not.

use super::message::{Message, Role};
use super::reasoning::{ReasoningTags, split_reasoning};
use super::render::Renderer;
use super::tokenizer::Tokenizer;
use crate::error::Result;

/// Stands in for an answer's content, to find where the template puts it. It is a private-use
/// character.
const PROBE: &str = "\u{F8FE}";

/// What a model writes.
pub(super) struct Written {
    /// From the end of the prompt, through whatever the template ends the turn with.
    pub(super) text: String,
    /// Whether the turn has reasoning that cannot follow this prompt.
    pub(super) lost_reasoning: bool,
}

/// The answer `message`, which is turn `index` of `chat` and is asked for by `prompt`.
pub(super) fn answer(
    chat: &mut Renderer,
    index: usize,
    message: &Message,
    prompt: &str,
) -> Result<Written> {
    let finished = chat.first(index + 1, false)?;
    let goes_on = finished.starts_with(prompt.trim_end());
    let text = if goes_on {
        &finished[shared_start(prompt, &finished)..]
    } else {
        &finished[locate(chat, index, prompt, &finished)?..]
    };
    // A template that only makes prompts writes no answer.
    let text = if text.is_empty() {
        &message.content
    } else {
        text
    };
    Ok(with_reasoning(text, message, prompt, goes_on, chat.tags))
}

/// Where the answer starts in `finished`, which does not start with `prompt`.
fn locate(chat: &mut Renderer, index: usize, prompt: &str, finished: &str) -> Result<usize> {
    let probed = chat.first_and(index, &Message::new(Role::Assistant, PROBE))?;
    let Some((before, _)) = probed.split_once(PROBE) else {
        return Ok(finished.len());
    };
    let before = &before[..shared_start(before, finished)];

    // Between the prompt's last words and the content, the template may put an empty `<think>`
    // block, which the model must write too.
    let opening = &prompt[shared_start(prompt, &chat.first(index, false)?)..];
    if !opening.trim().is_empty()
        && let Some(at) = before.rfind(opening)
    {
        let end = at + opening.len();
        let between = before[end..]
            .replace(chat.tags.open, "")
            .replace(chat.tags.close, "");
        if between.trim().is_empty() {
            return Ok(end);
        }
    }
    Ok(before.len())
}

/// Templates take reasoning out of finished turns, and open or close it in prompts. This makes
/// `text` hold the reasoning that generation would write after `prompt`. `goes_on` says that the
/// template itself put `text` after this prompt.
fn with_reasoning(
    text: &str,
    message: &Message,
    prompt: &str,
    goes_on: bool,
    tags: ReasoningTags,
) -> Written {
    let opened = prompt.trim_end().ends_with(tags.open);
    let closed = prompt.trim_end().ends_with(tags.close);
    let inline = split_reasoning(&message.content);
    let reasoning = message
        .reasoning
        .as_deref()
        .or(inline.map(|(reasoning, _)| reasoning))
        .unwrap_or("")
        .trim();
    let own_reply = inline.map_or(&*message.content, |(_, after)| after);
    // The reply may repeat a short reasoning, so finding that in the text is not enough.
    let dropped = !reasoning.is_empty()
        && text.matches(reasoning).count() <= own_reply.matches(reasoning).count();
    let ends_thinking = text.contains(tags.close);
    let reply = text
        .split_once(tags.close)
        .map_or(text, |(_, after)| after)
        .trim_start();

    // Gemma 4 reasons only if the system turn tells it to.
    let may_open = match tags {
        ReasoningTags::GEMMA => prompt.contains("<|think|>"),
        _ => inline.is_some(),
    };

    let mut lost_reasoning = false;
    let text = if closed && ends_thinking {
        // Thinking is switched off, as by Qwen3's `enable_thinking`.
        lost_reasoning = !reasoning.is_empty();
        reply.to_owned()
    } else if opened && (dropped || !(ends_thinking || goes_on)) {
        // As DeepSeek-R1's: the prompt opens a block, and a finished turn has none.
        tags.after_opening(reasoning, reply)
    } else if dropped && may_open && !closed {
        // The model opens the block itself, and a finished turn has none.
        tags.around(reasoning, reply)
    } else if opened && let Some(rest) = text.trim_start().strip_prefix(tags.open) {
        // Both the prompt and the content open the block.
        rest.trim_start().to_owned()
    } else {
        lost_reasoning = dropped;
        text.to_owned()
    };
    Written {
        text,
        lost_reasoning,
    }
}

/// The length of the longest text that both start with.
fn shared_start(a: &str, b: &str) -> usize {
    let bytes = a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
    a.floor_char_boundary(bytes)
}

impl Tokenizer {
    /// What the template writes after an answer's content. A template that fails here says so when
    /// it is used.
    pub(super) fn turn_ending(&self) -> String {
        let turns = [
            Message::new(Role::System, "a"),
            Message::new(Role::User, "a"),
            Message::new(Role::Assistant, PROBE),
        ];
        // Some templates refuse a system turn, and a few need one.
        let rendered = self
            .render_chat(&turns[1..], false)
            .or_else(|_| self.render_chat(&turns, false))
            .unwrap_or_default();
        let (_, ending) = rendered.rsplit_once(PROBE).unwrap_or_default();
        ending.to_owned()
    }

    /// The token that the template ends an answer with, if it is not ordinary text.
    pub(crate) fn end_of_turn(&self) -> Option<u32> {
        self.markers_in(&self.turn_ending()).first().copied()
    }

    /// The last two tokens of the template's prompts.
    pub(crate) fn prompt_ending(&self) -> Option<Vec<u32>> {
        let ids = self.encode_chat(&[Message::new(Role::User, "a")]).ok()?;
        Some(ids.last_chunk::<2>()?.to_vec())
    }
}
