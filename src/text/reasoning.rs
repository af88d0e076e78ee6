//! Telling a model's reasoning from its answer. The reasoning comes first, between `<think>` tags,
//! and the chat template may write the opening tag at the end of the prompt.

use serde::Serialize;

use super::tokenizer::Tokenizer;
use crate::error::Result;

pub(crate) const THINK: &str = "<think>";
pub(crate) const END_THINK: &str = "</think>";
/// Enough of a prompt's last tokens to spell a tag byte by byte, and the line ends after it.
pub(crate) const TAG_TOKENS: usize = 16;

/// The reasoning and the answer of a finished turn, if its text closes a block of reasoning.
pub(crate) fn split_reasoning(text: &str) -> Option<(&str, &str)> {
    let (reasoning, answer) = text.split_once(END_THINK)?;
    let reasoning = reasoning.trim_start().trim_start_matches(THINK);
    Some((reasoning.trim(), answer.trim_start()))
}

/// Sorts the text that a model writes into reasoning and content, as it comes. The tags, and the
/// white space next to them, belong to neither.
///
/// ```
/// use rotary_lm::{ReasoningParser, Tokenizer};
///
/// let tokenizer = Tokenizer::bytes()?;
/// let mut parser = ReasoningParser::new(&tokenizer, &tokenizer.encode("2+2?")?)?;
/// assert_eq!(parser.push("<think>\nTwo and two.\n</th").reasoning, "Two and two.");
/// assert_eq!(parser.push("ink>\n\n4").content, "4");
/// # Ok::<(), rotary_lm::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ReasoningParser {
    is_opened_by_prompt: bool,
    stage: Stage,
    /// Text that may yet turn out to be a tag, or white space before one.
    held: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Stage {
    #[default]
    Start,
    AfterOpening,
    Reasoning,
    AfterClosing,
    Content,
}

/// Text that a [`ReasoningParser`] has sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ParsedText {
    /// What the model thought.
    #[serde(rename = "reasoning_content")]
    pub reasoning: String,
    /// What it answered.
    pub content: String,
}

impl ReasoningParser {
    /// A parser for the text that follows the tokens of `prompt`.
    pub fn new(tokenizer: &Tokenizer, prompt: &[u32]) -> Result<Self> {
        let ending = tokenizer.decode_all(&prompt[prompt.len().saturating_sub(TAG_TOKENS)..])?;
        Ok(Self {
            is_opened_by_prompt: ending.trim_end().ends_with(THINK),
            ..Self::default()
        })
    }

    /// Adds text, and returns what has become certain.
    pub fn push(&mut self, piece: &str) -> ParsedText {
        self.held.push_str(piece);
        self.sort(false)
    }

    /// Adds the last of the text, and returns all that is left. Reasoning that was never closed
    /// stays reasoning.
    pub fn finish(mut self, piece: &str) -> ParsedText {
        self.held.push_str(piece);
        self.sort(true)
    }

    fn sort(&mut self, is_last: bool) -> ParsedText {
        let mut parsed = ParsedText::default();
        let mut rest = self.held.as_str();
        if self.stage == Stage::Start {
            if let Some(after) = rest.trim_start().strip_prefix(THINK) {
                (self.stage, rest) = (Stage::AfterOpening, after);
            } else if THINK.starts_with(rest.trim_start()) && !is_last {
                return parsed;
            } else if self.is_opened_by_prompt {
                self.stage = Stage::AfterOpening;
            } else {
                self.stage = Stage::Content;
            }
        }
        if self.stage == Stage::AfterOpening && !rest.trim_start().is_empty() {
            (self.stage, rest) = (Stage::Reasoning, rest.trim_start());
        }
        if self.stage == Stage::Reasoning {
            let end = if is_last {
                rest.find(END_THINK).unwrap_or(rest.len())
            } else {
                before_tag(rest, END_THINK)
            };
            parsed.reasoning = rest[..end].trim_end().to_owned();
            if let Some(after) = rest[end..].strip_prefix(END_THINK) {
                (self.stage, rest) = (Stage::AfterClosing, after);
            } else {
                rest = &rest[parsed.reasoning.len()..];
            }
        }
        if self.stage == Stage::AfterClosing && !rest.trim_start().is_empty() {
            (self.stage, rest) = (Stage::Content, rest.trim_start());
        }
        if self.stage == Stage::Content {
            (parsed.content, rest) = (rest.to_owned(), "");
        }
        self.held = rest.to_owned();
        parsed
    }
}

/// The length of `text` up to where `tag` stands, or where more text could complete it.
pub(crate) fn before_tag(text: &str, tag: &str) -> usize {
    let may_start = |&at: &usize| text[at..].starts_with(tag) || tag.starts_with(&text[at..]);
    let mut places = text.char_indices().map(|(at, _)| at);
    places.find(may_start).unwrap_or(text.len())
}

#[cfg(feature = "schema")]
impl Tokenizer {
    /// Whether the vocabulary or the chat template knows the tags of reasoning.
    pub(crate) fn knows_reasoning(&self) -> bool {
        let source = self.template().map_or("", |template| template.source());
        source.contains(THINK) || source.contains(END_THINK) || !self.markers_in(THINK).is_empty()
    }
}
