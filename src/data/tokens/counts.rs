//! What reading a data set found, for the user to check before training.

use crate::data::records::{Content, Record};
use crate::error::excerpt;
use crate::text::{Tokenizer, Transcripts};

/// The most unused keys that are named.
const NAMED: usize = 50;

/// The fields count records, except where they say otherwise.
#[derive(Default)]
pub(super) struct Counts {
    /// Plain text files.
    pub(super) texts: usize,
    pub(super) records: usize,
    pub(super) with_answers: usize,
    /// The most tokens that a pair or a chat may have, and that one has.
    pub(super) record_len: usize,
    pub(super) longest: usize,
    pub(super) truncated: usize,
    /// Those that were left out for their length.
    pub(super) too_long: usize,
    pub(super) without_target: usize,
    pub(super) copies: usize,
    /// How many examples the data's first record became.
    pub(super) first_examples: usize,
    with_empty_turn: usize,
    pub(super) same_answers: usize,
    split: usize,
    with_special_token: usize,
    kinds: Vec<String>,
    unused: Vec<String>,
}

impl Counts {
    /// `specials` are the spellings of the tokenizer's special tokens.
    pub(super) fn add(
        &mut self,
        record: &Record,
        encoded: &Transcripts,
        tokenizer: &Tokenizer,
        specials: &[&str],
    ) {
        let spells_special = |text: &str| specials.iter().any(|special| text.contains(special));
        let turns = record.messages();
        self.records += 1;
        self.with_answers += usize::from(!turns.is_empty());
        self.with_empty_turn += usize::from(record.has_empty_turn());
        self.split += usize::from(encoded.all.len() > 1 && record.rejected.is_none());
        self.with_special_token +=
            usize::from(turns.iter().any(|turn| spells_special(&turn.content)));
        add_once(&mut self.kinds, &record.keys.join(" + "));

        for key in &record.unused {
            add_once(&mut self.unused, key);
        }
        let mut for_template = Vec::from_iter(turns.iter().flat_map(|turn| turn.extra.keys()));
        if let Content::Pair(conversation) | Content::Chat(conversation) = &record.content {
            for_template.extend(conversation.variables.keys());
        }
        let template = tokenizer.template();
        for key in for_template {
            if !self.unused.contains(key) && !template.is_some_and(|own| own.mentions(key)) {
                add_once(&mut self.unused, key);
            }
        }
    }

    /// One line, and one more for each thing that the user may not expect.
    pub(super) fn summary(&self, tokens: usize) -> String {
        let mut sources = Vec::new();
        match self.texts {
            0 => {}
            1 => sources.push("1 text file".to_owned()),
            count => sources.push(format!("{count} text files")),
        }
        if self.records > 0 || self.texts == 0 {
            let mut records = format!("{} records", self.records);
            if !self.kinds.is_empty() {
                records += &format!(" ({})", self.kinds.join("; "));
            }
            if self.with_empty_turn > 0 {
                records += &format!(", {} with an empty prompt or answer", self.with_empty_turn);
            }
            let limit = self.record_len;
            if self.truncated > 0 {
                records += &format!(", {} truncated at {limit} tokens", self.truncated);
            }
            if self.too_long > 0 {
                records += &format!(", {} skipped as longer than {limit} tokens", self.too_long);
            }
            if self.same_answers > 0 {
                records += &format!(", {} skipped with two equal answers", self.same_answers);
            }
            records += &format!(", {} skipped with no target", self.without_target);
            sources.push(records);
        }
        let mut summary = format!("read {}: {tokens} tokens", sources.join(" and "));

        if !self.unused.is_empty() {
            summary += &format!("\n  {}", unused_warning(&self.unused));
        }
        if self.with_special_token > 0 {
            summary += &format!(
                "\n  warning: in {} of the records a turn spells a special token, which becomes that control token",
                self.with_special_token
            );
        }
        if self.split > 0 {
            summary += &format!(
                "\n  {} of the records became several examples, as their prompts do not repeat earlier answers exactly",
                self.split
            );
        }
        if self.copies > 0 {
            summary += &format!(
                "\n  {} of the records are duplicates of earlier ones; copies are held out together or not at all",
                self.copies
            );
        }
        summary
    }
}

pub(crate) fn unused_warning(keys: &[String]) -> String {
    let quoted = Vec::from_iter(keys.iter().map(|key| format!("{:?}", excerpt(key))));
    format!("warning: these keys are not used: {}", quoted.join(", "))
}

pub(crate) fn add_once(list: &mut Vec<String>, name: &str) {
    if list.len() < NAMED && !list.iter().any(|other| other == name) {
        list.push(name.to_owned());
    }
}
