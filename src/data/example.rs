//! A record as tokens, each marked as a target or not.

use super::record::{Content, Record};
use crate::error::{Result, invalid};
use crate::text::{Role, Tokenizer};

/// Set on a token that the model is trained to predict. Targets go by position, never by id.
pub(crate) const TARGET: u32 = 1 << 31;

pub(crate) fn id(token: u32) -> u32 {
    token & !TARGET
}

pub(super) struct Example {
    pub(super) tokens: Vec<u32>,
    pub(super) cut: bool,
}

pub(super) struct Encoder<'a> {
    tokenizer: &'a Tokenizer,
    /// What the tokenizer puts before any text.
    start: Vec<u32>,
    pub(super) end: Option<u32>,
    /// The most tokens of a pair or a chat.
    limit: usize,
}

impl<'a> Encoder<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer, limit: usize) -> Result<Self> {
        Ok(Self {
            tokenizer,
            start: tokenizer.wrapping()?.0,
            end: tokenizer.special_id("eos_token"),
            limit,
        })
    }

    /// A text is returned whole, to be cut into windows. Anything else is cut to the limit.
    pub(super) fn encode(&self, record: &Record) -> Result<Example> {
        let ended = |text: &str| -> Result<Vec<u32>> {
            let end = self.end.ok_or_else(|| {
                invalid!("records need an end token; set eos_token in tokenizer_config.json")
            })?;
            Ok(self
                .tokenizer
                .encode_long(text)?
                .into_iter()
                .chain([end])
                .map(|id| id | TARGET)
                .collect())
        };
        let mut tokens = match &record.content {
            Content::Text(text) if text.is_empty() => Vec::new(),
            Content::Text(text) => {
                let start = self.start.iter().map(|id| id | TARGET);
                return Ok(Example {
                    tokens: start.chain(ended(text)?).collect(),
                    cut: false,
                });
            }
            Content::Pair(turns) if self.tokenizer.template().is_none() && turns.len() == 2 => [
                self.start.clone(),
                self.tokenizer.encode_long(&turns[0].content)?,
                ended(&turns[1].content)?,
            ]
            .concat(),
            Content::Pair(turns) | Content::Chat(turns)
                if turns.iter().any(|turn| turn.role == Role::Assistant) =>
            {
                let (mut ids, answers) = self.tokenizer.encode_turns(turns)?;
                answers
                    .iter()
                    .flat_map(Clone::clone)
                    .for_each(|at| ids[at] |= TARGET);
                // Nothing after the last answer is learnt from. If that does not fit, an earlier
                // answer is the last.
                let ends = || answers.iter().map(|answer| answer.end);
                let whole = ends().max().unwrap_or(0);
                ids.truncate(
                    ends()
                        .filter(|&end| end <= self.limit)
                        .max()
                        .unwrap_or(whole.min(self.limit)),
                );
                return Ok(Example {
                    cut: ids.len() < whole,
                    tokens: ids,
                });
            }
            Content::Pair(_) | Content::Chat(_) => Vec::new(),
        };
        let cut = tokens.len() > self.limit;
        tokens.truncate(self.limit);
        Ok(Example { tokens, cut })
    }
}
