//! Telling a model's reasoning from its answer. The reasoning comes first, between tags such as `<think>`
//! and `</think>`, and the chat template may write the opening tag at the end of the prompt.

use serde::Serialize;

use super::template::ChatTemplate;
use super::tokenizer::Tokenizer;
use crate::error::Result;

/// Enough of a prompt's last tokens to spell a tag byte by byte, and the line ends after it.
pub(crate) const TAG_TOKENS: usize = 24;

/// The tags around a model's reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ReasoningTags {
    pub(crate) open: &'static str,
    pub(crate) close: &'static str,
    /// What the model writes on either side of the reasoning, and what before its answer.
    gaps: [&'static str; 2],
}

impl Default for ReasoningTags {
    fn default() -> Self {
        Self::USUAL
    }
}

impl ReasoningTags {
    pub(super) const USUAL: Self = Self::new("<think>", "</think>", ["\n", "\n\n"]);
    pub(super) const MISTRAL: Self = Self::new("[THINK]", "[/THINK]", ["", ""]);
    pub(super) const GEMMA: Self = Self::new("<|channel>thought", "<channel|>", ["\n", ""]);
    pub(super) const ALL: [Self; 3] = [Self::USUAL, Self::MISTRAL, Self::GEMMA];

    const fn new(open: &'static str, close: &'static str, gaps: [&'static str; 2]) -> Self {
        Self { open, close, gaps }
    }

    pub(crate) fn of(template: Option<&ChatTemplate>) -> Self {
        let source = template.map_or("", ChatTemplate::source);
        let mut others = [Self::MISTRAL, Self::GEMMA].into_iter();
        others
            .find(|tags| source.contains(tags.close))
            .unwrap_or_default()
    }

    /// A turn as the model writes it.
    pub(super) fn around(self, reasoning: &str, reply: &str) -> String {
        format!(
            "{}{}{}",
            self.open,
            self.gaps[0],
            self.after_opening(reasoning, reply)
        )
    }

    /// The part of that which follows a prompt that has opened the reasoning.
    pub(super) fn after_opening(self, reasoning: &str, reply: &str) -> String {
        let [inside, after] = self.gaps;
        format!("{reasoning}{inside}{}{after}{reply}", self.close)
    }
}

/// The reasoning and the answer of a finished turn, if its text closes a block of reasoning in the tags of
/// any family.
pub(crate) fn split_reasoning(text: &str) -> Option<(&str, &str)> {
    ReasoningTags::ALL.into_iter().find_map(|tags| {
        let (reasoning, answer) = text.split_once(tags.close)?;
        let reasoning = reasoning.trim_start().trim_start_matches(tags.open);
        Some((reasoning.trim(), answer.trim_start()))
    })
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
    tags: ReasoningTags,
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
        let tags = ReasoningTags::of(tokenizer.template());
        Ok(Self {
            tags,
            is_opened_by_prompt: ending.trim_end().ends_with(tags.open),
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
        let ReasoningTags { open, close, .. } = self.tags;
        let mut parsed = ParsedText::default();
        let mut rest = self.held.as_str();
        if self.stage == Stage::Start {
            if let Some(after) = rest.trim_start().strip_prefix(open) {
                (self.stage, rest) = (Stage::AfterOpening, after);
            } else if open.starts_with(rest.trim_start()) && !is_last {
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
                rest.find(close).unwrap_or(rest.len())
            } else {
                before_tag(rest, close)
            };
            parsed.reasoning = rest[..end].trim_end().to_owned();
            if let Some(after) = rest[end..].strip_prefix(close) {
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
        let ReasoningTags { open, close, .. } = ReasoningTags::of(self.template());
        source.contains(open) || source.contains(close) || !self.markers_in(open).is_empty()
    }
}
