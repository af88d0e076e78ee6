//! Conversations as tokens, and which of those tokens the assistant wrote.

use std::ops::Range;

use super::message::{Message, Role};
use super::tokenizer::{Tokenizer, failed};
use crate::error::{Result, ensure, invalid, size};

/// Stands in for a turn's content, to find where the template puts it. It is a private-use
/// character.
const PROBE: &str = "\u{F8FE}";

/// The most text in one conversation: a million tokens or so, which the tokenizer takes in one
/// piece.
const CHAT_LIMIT: u64 = 4 << 20;

impl Tokenizer {
    /// The conversation through the chat template. With `prompt_reply` it ends where the
    /// assistant's answer starts.
    pub fn render_chat(&self, messages: &[Message], prompt_reply: bool) -> Result<String> {
        let template = self.template.as_ref().ok_or_else(|| {
            let hint = "use its instruct version, or give one with --chat-template plain, chatml or FILE.jinja";
            invalid!("this model has no chat template; {hint}")
        })?;
        let bytes = messages
            .iter()
            .map(|message| message.content.len() as u64)
            .sum();
        ensure!(
            bytes <= CHAT_LIMIT,
            "a conversation of {} is over the limit of {}; split it",
            size(bytes),
            size(CHAT_LIMIT)
        );
        template.render(messages, prompt_reply, self.special_tokens())
    }

    /// The ids of a conversation that awaits the assistant's answer. Only the template adds special
    /// tokens.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode_plain(&self.render_chat(messages, true)?)
    }

    /// The ids of a finished conversation, and the range of each assistant turn with its end token.
    pub(crate) fn encode_turns(
        &self,
        messages: &[Message],
    ) -> Result<(Vec<u32>, Vec<Range<usize>>)> {
        let text = self.render_chat(messages, false)?;
        let encoding = self.inner.encode(text.as_str(), false).map_err(failed)?;
        let mut ids = encoding.get_ids().to_vec();
        let offsets = encoding.get_offsets();
        let mut turns = Vec::new();
        let mut probed = messages.to_vec();
        for (index, message) in messages
            .iter()
            .enumerate()
            .filter(|(_, message)| message.role == Role::Assistant)
        {
            probed[index].content = PROBE.to_owned();
            let other = self.render_chat(&probed, false)?;
            probed[index].content.clone_from(&message.content);
            let Some(span) = difference(text.as_bytes(), other.as_bytes()) else {
                continue;
            };
            let first = offsets
                .iter()
                .position(|&(_, end)| end > span.start)
                .unwrap_or(offsets.len());
            let after = first
                + offsets[first..]
                    .iter()
                    .take_while(|&&(start, _)| start < span.end)
                    .count();
            let blank = |i: &usize| {
                text.get(offsets[*i].0..offsets[*i].1)
                    .is_some_and(|piece| piece.trim().is_empty())
            };
            match (after..offsets.len()).find(|i| !blank(i)) {
                Some(end) if self.is_marker(ids[end]) => turns.push(first..end + 1),
                // The template ends its last turn with plain text or nothing, so the model must
                // learn to stop itself.
                _ if index + 1 == messages.len() => {
                    ids.extend(self.special_id("eos_token"));
                    turns.push(first..ids.len());
                }
                _ => turns.push(first..after),
            }
        }
        Ok((ids, turns))
    }

    /// The token that the template ends an assistant turn with.
    pub(crate) fn end_of_turn(&self) -> Result<Option<u32>> {
        let (ids, turns) = self.encode_turns(&[
            Message::new(Role::User, "a"),
            Message::new(Role::Assistant, "b"),
        ])?;
        Ok(turns
            .first()
            .and_then(|turn| ids[turn.clone()].last().copied())
            .filter(|&id| self.is_marker(id)))
    }

    fn is_marker(&self, id: u32) -> bool {
        self.inner
            .get_added_vocabulary()
            .get_added_tokens_decoder()
            .contains_key(&id)
            || self.special_id("eos_token") == Some(id)
    }
}

/// The part of `text` between what it shares with `other` at its start and at its end.
fn difference(text: &[u8], other: &[u8]) -> Option<Range<usize>> {
    let start = text.iter().zip(other).take_while(|(a, b)| a == b).count();
    let shared_end = text[start..]
        .iter()
        .rev()
        .zip(other[start..].iter().rev())
        .take_while(|(a, b)| a == b)
        .count();
    (text != other).then_some(start..text.len() - shared_end)
}
