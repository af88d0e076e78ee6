//! How runs of format version 1 tokenized a record. Nothing here may change.

use std::ops::Range;

use super::example::{Encoder, one_answer};
use crate::data::records::{Content, Record};
use crate::error::Result;
use crate::text::{Message, Tokenizer, Transcript, Transcripts};

pub(super) fn encode(encoder: &Encoder, record: &Record) -> Result<Transcripts> {
    let tokenizer = encoder.tokenizer;
    let plain = |turn: &Message| Message::new(turn.role, &turn.content);
    let turns = Vec::from_iter(record.messages().iter().map(plain));
    let end_to_end = |prompt: &str, completion: &str| -> Result<(Vec<u32>, usize)> {
        let mut ids = [tokenizer.wrapping()?.0, tokenizer.encode_long(prompt)?].concat();
        let start = ids.len();
        ids.extend(tokenizer.encode_long(completion)?);
        ids.push(encoder.transcriber.end_token()?);
        Ok((ids, start))
    };
    match &record.content {
        Content::Text(text) if !text.is_empty() => {
            Ok(one_answer(end_to_end("", text)?.0, 0, usize::MAX))
        }
        Content::Pair(_) if tokenizer.template().is_none() && turns.len() == 2 => {
            let (ids, start) = end_to_end(&turns[0].content, &turns[1].content)?;
            Ok(one_answer(ids, start, encoder.limit))
        }
        _ if turns.iter().any(Message::is_answer) => chat(tokenizer, &turns, encoder.limit),
        _ => Ok(Transcripts::default()),
    }
}

/// The whole chat was rendered once. An answer was whatever changed when its content did.
fn chat(tokenizer: &Tokenizer, turns: &[Message], limit: usize) -> Result<Transcripts> {
    let text = tokenizer.render_chat(turns, false)?;
    let (mut ids, offsets) = tokenizer.encode_with_offsets(&text)?;
    let eos = tokenizer.special_id("eos_token");
    let is_blank = |at: usize| {
        let (start, end) = offsets[at];
        text.get(start..end)
            .is_some_and(|piece| piece.trim().is_empty())
    };
    let mut answers = Vec::new();
    for index in (0..turns.len()).filter(|&index| turns[index].is_answer()) {
        let mut probed = turns.to_vec();
        probed[index].content = "\u{F8FE}".to_owned();
        let other = tokenizer.render_chat(&probed, false)?;
        let Some(span) = difference(text.as_bytes(), other.as_bytes()) else {
            continue;
        };
        let before = offsets.iter().take_while(|&&(_, end)| end <= span.start);
        let first = before.count();
        let inside = offsets[first..]
            .iter()
            .take_while(|&&(start, _)| start < span.end);
        let after = first + inside.count();
        match (after..offsets.len()).find(|&at| !is_blank(at)) {
            Some(end) if tokenizer.marker(ids[end]).is_some() || eos == Some(ids[end]) => {
                answers.push(first..end + 1);
            }
            _ if index + 1 == turns.len() => {
                ids.extend(eos);
                answers.push(first..ids.len());
            }
            _ => answers.push(first..after),
        }
    }

    let ends = || answers.iter().map(|answer| answer.end);
    let whole = ends().max().unwrap_or(0);
    let last_that_fits = ends().filter(|&end| end <= limit).max();
    let len = last_that_fits.unwrap_or(whole.min(limit));
    ids.truncate(len);
    for answer in &mut answers {
        *answer = answer.start.min(len)..answer.end.min(len);
    }
    Ok(Transcripts {
        all: vec![Transcript { ids, answers }],
        truncated: len < whole,
        ..Transcripts::default()
    })
}

/// The part of `text` between what it shares with `other` at its start and at its end.
fn difference(text: &[u8], other: &[u8]) -> Option<Range<usize>> {
    let start = text.iter().zip(other).take_while(|(a, b)| a == b).count();
    let backwards = text[start..].iter().rev().zip(other[start..].iter().rev());
    let shared_end = backwards.take_while(|(a, b)| a == b).count();
    (text != other).then_some(start..text.len() - shared_end)
}
