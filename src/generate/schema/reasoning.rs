//! The tokens that may come before a constrained answer: a block of free reasoning, and a few line
//! ends after it. A tag may be one token or be spelled by several, so the rules work on bytes.

use llguidance::toktrie::{SimpleVob, TokEnv, TokTrie};

use crate::text::{ReasoningTags, TAG_TOKENS};

/// The most white space between the reasoning and the answer.
const GAP_BYTES: usize = 4;

/// How far a constrained answer has come.
pub(super) enum Stage {
    /// It is these first bytes of the opening tag, which may be none.
    Opening(Vec<u8>),
    /// The model reasons. These are its last few bytes.
    Reasoning(Vec<u8>),
    /// The model would have stopped without an answer, and has been made to write this much of
    /// the closing tag.
    Closing(Vec<u8>),
    /// So many bytes of white space have followed the reasoning.
    Gap(usize),
    Answer,
}

/// The rules of reasoning, for one vocabulary.
pub(super) struct Reasoning {
    tokens: TokEnv,
    end_tokens: Vec<u32>,
    tags: ReasoningTags,
    /// Only a token with the closing tag's last byte in it can complete that tag.
    with_bracket: Vec<u32>,
    blank: Vec<u32>,
}

impl Reasoning {
    pub(super) fn new(tokens: TokEnv, end_tokens: Vec<u32>, tags: ReasoningTags) -> Self {
        let mut rules = Self {
            tokens,
            end_tokens,
            tags,
            with_bracket: Vec::new(),
            blank: Vec::new(),
        };
        let bracket = tags.close.as_bytes()[tags.close.len() - 1];
        rules.with_bracket = rules.select(|bytes| bytes.contains(&bracket));
        rules.blank = rules.select(|bytes| !bytes.is_empty() && is_blank(bytes));
        rules
    }

    /// A prompt may open the reasoning, or close it to switch it off.
    pub(super) fn first_stage(&self, prompt: &[u32]) -> Stage {
        let last_tokens = &prompt[prompt.len().saturating_sub(TAG_TOKENS)..];
        let ending = Vec::from_iter(last_tokens.iter().flat_map(|&id| self.bytes(id)).copied());
        match ending.trim_ascii_end() {
            ending if ending.ends_with(self.tags.open.as_bytes()) => Stage::Reasoning(Vec::new()),
            ending if ending.ends_with(self.tags.close.as_bytes()) => Stage::Answer,
            _ => Stage::Opening(Vec::new()),
        }
    }

    /// Moves `stage` past `token`.
    pub(super) fn advance(&self, stage: &mut Stage, token: u32) {
        let bytes = self.bytes(token);
        match stage {
            Stage::Opening(written) if continues(self.tags.open, written, bytes) => {
                written.extend(bytes.trim_ascii_start());
                if written.len() >= self.tags.open.len() {
                    *stage = Stage::Reasoning(Vec::new());
                }
            }
            Stage::Reasoning(written) | Stage::Closing(written) => {
                written.extend(bytes);
                if after_tag(self.tags.close, written).is_some() {
                    *stage = Stage::Gap(0);
                } else {
                    written.drain(..written.len().saturating_sub(self.tags.close.len()));
                }
            }
            Stage::Gap(length) if is_blank(bytes) && *length + bytes.len() <= GAP_BYTES => {
                *length += bytes.len();
            }
            _ => *stage = Stage::Answer,
        }
    }

    /// Adds the tokens that `stage` allows to those that the schema does.
    pub(super) fn allow(&self, stage: &mut Stage, logits: &[f32], allowed: &mut SimpleVob) {
        if matches!(stage, Stage::Reasoning(_)) && self.end_tokens.contains(&likeliest(logits)) {
            *stage = Stage::Closing(Vec::new());
        }
        let more = match stage {
            Stage::Opening(written) if allowed.is_zero() => {
                self.select(|bytes| continues(self.tags.open, written, bytes))
            }
            // The model reasons only if it would with no schema. Otherwise `<think>` could win just
            // by being less unlikely than `{`.
            Stage::Opening(written) => {
                let wanted = Some(likeliest(logits));
                Vec::from_iter(
                    wanted.filter(|&id| continues(self.tags.open, written, self.bytes(id))),
                )
            }
            Stage::Reasoning(written) => return self.allow_reasoning(written, allowed),
            Stage::Closing(written) => {
                self.select(|bytes| continues(self.tags.close, written, bytes))
            }
            Stage::Gap(length) => {
                let fits = |&id: &u32| *length + self.bytes(id).len() <= GAP_BYTES;
                self.blank.iter().copied().filter(fits).collect()
            }
            Stage::Answer => return,
        };
        for id in more {
            allowed.allow_token(id);
        }
    }

    /// Any token but an end token, or one that would close the reasoning and begin the answer too.
    fn allow_reasoning(&self, written: &[u8], allowed: &mut SimpleVob) {
        allowed.set_all(true);
        for &id in &self.end_tokens {
            allowed.disallow_token(id);
        }
        for &id in &self.with_bracket {
            let text = [written, self.bytes(id)].concat();
            if after_tag(self.tags.close, &text).is_some_and(|answer| !is_blank(answer)) {
                allowed.disallow_token(id);
            }
        }
    }

    fn select(&self, is_wanted: impl Fn(&[u8]) -> bool) -> Vec<u32> {
        let ids = 0..self.tokens.tok_trie().vocab_size() as u32;
        ids.filter(|&id| is_wanted(self.bytes(id))).collect()
    }

    /// A special token counts as its spelling, since the tags may be special.
    fn bytes(&self, id: u32) -> &[u8] {
        match self.tokens.tok_trie().token(id) {
            [TokTrie::SPECIAL_TOKEN_MARKER, spelling @ ..] if !spelling.is_empty() => spelling,
            bytes => bytes,
        }
    }
}

fn likeliest(logits: &[f32]) -> u32 {
    let best = logits.iter().zip(0..).max_by(|a, b| a.0.total_cmp(b.0));
    best.map_or(0, |(_, id)| id)
}

fn is_blank(bytes: &[u8]) -> bool {
    bytes.trim_ascii().is_empty()
}

/// Whether `bytes` go on spelling `tag` after `written`, with only white space around it.
fn continues(tag: &str, written: &[u8], bytes: &[u8]) -> bool {
    let text = [written, bytes].concat();
    let is_whole = text.trim_ascii() == tag.as_bytes();
    let is_start = tag.as_bytes().starts_with(&text);
    !bytes.is_empty() && (is_whole || is_start)
}

/// What follows `tag` in `text`.
fn after_tag<'a>(tag: &str, text: &'a [u8]) -> Option<&'a [u8]> {
    let tag = tag.as_bytes();
    let at = text.windows(tag.len()).position(|window| window == tag)?;
    Some(&text[at + tag.len()..])
}
