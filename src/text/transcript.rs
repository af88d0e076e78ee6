//! Conversations as tokens to train on.
//!
//! An answer's targets are exactly what generation writes after the same prompt, up to and with
//! the token that stops it. Answers share a transcript as long as each prompt goes on from the
//! tokens before it. Where a template rewrites earlier turns, a new transcript starts.

use std::ops::Range;

use super::answer::answer;
use super::message::{Conversation, Message, Role};
use super::render::Renderer;
use super::tokenizer::Tokenizer;
use crate::error::{Result, Setting, diagnostic, ensure, invalid};

/// A run of tokens, and which of them the assistant writes.
#[derive(Clone, Default)]
pub(crate) struct Transcript {
    pub(crate) ids: Vec<u32>,
    pub(crate) answers: Vec<Range<usize>>,
}

/// A conversation's transcripts, and what they lack.
#[derive(Default)]
pub(crate) struct Transcripts {
    pub(crate) all: Vec<Transcript>,
    pub(crate) truncated: bool,
    pub(crate) lost_turn: bool,
    pub(crate) lost_reasoning: bool,
}

impl Transcripts {
    /// Refuses a conversation that has lost a part to the chat template.
    pub(crate) fn check_complete(&self) -> Result<()> {
        let other_template = diagnostic!("use one that writes it, such as {} chatml or plain"; Setting::ChatTemplate);
        ensure!(
            !self.lost_turn,
            "the chat template leaves out the text of a turn, such as the system turn; {}, or move that \
             text into a turn that this one writes"; other_template
        );
        ensure!(
            !self.lost_reasoning,
            "the chat template leaves out this answer's reasoning; {}, switch thinking on if \
             it is off, or remove the reasoning from the records"; other_template
        );
        Ok(())
    }
}

pub(crate) struct Transcriber<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens that stop generation and that a text can spell, with their spellings.
    stops: Vec<(u32, &'a str)>,
    /// What the template writes after an answer's content.
    ending: String,
}

/// The text of the latest transcript, while its tokens are those of that text.
struct Seam {
    text: String,
    /// Where its last token starts. That is a stop token, and the tokenizer splits a text at each
    /// of those first, so only the text from here on needs tokenizing again.
    last_token: usize,
}

impl<'a> Transcriber<'a> {
    pub(crate) fn new(tokenizer: &'a Tokenizer, end_tokens: &[u32]) -> Self {
        let spelt = |&id: &u32| Some((id, tokenizer.marker(id)?));
        Self {
            tokenizer,
            stops: end_tokens.iter().filter_map(spelt).collect(),
            ending: tokenizer.turn_ending(),
        }
    }

    /// The token that ends a text, or an answer that the template gives no stop token.
    pub(crate) fn end_token(&self) -> Result<u32> {
        self.tokenizer.special_id("eos_token").ok_or_else(|| {
            invalid!("records need an end token; set eos_token in tokenizer_config.json")
        })
    }

    /// `text` without the stop token that its author may have ended it with.
    pub(crate) fn without_stop<'t>(&self, text: &'t str) -> &'t str {
        let strip = |(_, stop): &(u32, &str)| text.trim_end().strip_suffix(stop);
        self.stops.iter().find_map(strip).unwrap_or(text)
    }

    /// Answers that end past `limit` tokens are left out, except that a first one is truncated there.
    pub(crate) fn transcribe(
        &self,
        conversation: &Conversation,
        limit: usize,
    ) -> Result<Transcripts> {
        let conversation = self.without_stops(conversation);
        let mut chat = Renderer::new(self.tokenizer, &conversation)?;
        let mut found = Transcripts::default();
        let mut seam: Option<Seam> = None;
        let mut turns_used = 0;
        let mut asked = false;
        for (index, message) in conversation.messages.iter().enumerate() {
            asked |= message.role == Role::User;
            if !message.is_answer() {
                continue;
            }
            let prompt = match chat.first(index, true) {
                // A greeting that opens a conversation may have no prompt.
                Err(_) if !asked => continue,
                prompt => prompt?,
            };

            // `kept` tokens of the latest transcript, and then those of `tail`, are the prompt.
            let goes_on = seam.as_ref().filter(|seam| prompt.starts_with(&seam.text));
            let (kept, tail) = match goes_on.zip(found.all.last()) {
                Some((seam, last)) => (last.ids.len() - 1, &prompt[seam.last_token..]),
                None => (0, prompt.as_str()),
            };
            let tail_ids = self.tokenizer.encode_plain(tail)?;
            let start = kept + tail_ids.len();
            if start >= limit {
                found.truncated = true;
                break;
            }

            let answer = answer(&mut chat, index, message, &prompt)?;
            let (body, stop) = self.split_at_stop(&answer.text, message)?;
            let stop_text = self.tokenizer.marker(stop).unwrap_or_default();
            let (mut ids, is_as_joined) = self.encode_answer(tail, &tail_ids, body, stop)?;
            let fits = start + ids.len() <= limit;
            found.truncated |= !fits;
            if !fits && !found.all.is_empty() {
                continue;
            }
            ids.truncate(limit - start);

            if kept == 0 {
                found.all.push(Transcript::default());
            }
            let transcript = found.all.last_mut().expect("one was kept or added");
            transcript.ids.truncate(kept);
            transcript.ids.extend(&tail_ids);
            transcript.ids.extend(ids);
            transcript.answers.push(start..transcript.ids.len());
            seam = (fits && is_as_joined).then(|| Seam {
                text: format!("{prompt}{body}{stop_text}"),
                last_token: prompt.len() + body.len(),
            });
            found.lost_reasoning |= answer.lost_reasoning;
            turns_used = index + 1;
        }
        if turns_used > 0 {
            found.lost_turn = self.tokenizer.omits_turns(&conversation, turns_used)?;
        }
        Ok(found)
    }

    fn without_stops(&self, conversation: &Conversation) -> Conversation {
        let mut conversation = conversation.clone();
        for message in &mut conversation.messages {
            if message.role == Role::Assistant {
                let len = self.without_stop(&message.content).len();
                message.content.truncate(len);
            }
        }
        conversation
    }

    /// The tokens of `body` and `stop` after `before`, whose own are `before_ids`, and whether they
    /// are those of the joined text. They are not where a token of that would span the prompt's
    /// end, as " yes" does after "A: ".
    fn encode_answer(
        &self,
        before: &str,
        before_ids: &[u32],
        body: &str,
        stop: u32,
    ) -> Result<(Vec<u32>, bool)> {
        if let Some(stop_text) = self.tokenizer.marker(stop) {
            let text = format!("{before}{body}{stop_text}");
            if let Some(ids) = self.tokenizer.encode_plain(&text)?.strip_prefix(before_ids)
                && ids.last() == Some(&stop)
            {
                return Ok((ids.to_vec(), true));
            }
        }
        let mut ids = self.tokenizer.encode_continuation(body)?;
        ids.push(stop);
        Ok((ids, false))
    }

    /// An answer's text up to the token that stops it, and that token.
    fn split_at_stop<'t>(&self, text: &'t str, message: &Message) -> Result<(&'t str, u32)> {
        let own_text = serde_json::json!(message).to_string();
        let mut quoted = 0;
        let mut places = Vec::new();
        for &(id, stop) in &self.stops {
            quoted += own_text.matches(stop).count();
            places.extend(text.match_indices(stop).map(|(at, _)| (at, id)));
        }
        places.sort_unstable();
        // The first stop after those that the turn itself quotes is the template's.
        if let Some(&(at, id)) = places.get(quoted) {
            return Ok((&text[..at], id));
        }
        let body = text.strip_suffix(&self.ending).unwrap_or(text);
        Ok((body, self.end_token()?))
    }
}
