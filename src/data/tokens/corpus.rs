//! A data set as tokens in a mapped file, so that its size is not bounded by memory.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use memmap2::Mmap;

use super::counts::Counts;
use crate::data::{AnswerSurvey, Prompt};
use crate::error::Diagnostic;
use crate::model::RecordSet;

/// The most tokens of any example.
pub(crate) const MAX_SEQ_LEN: usize = 1 << 24;

/// How data is divided into examples.
pub(crate) struct CorpusConfig {
    /// The tokens in each window of a text.
    pub(crate) seq_len: usize,
    /// The most tokens of a pair or a chat, which is never split into windows.
    pub(crate) record_len: usize,
    pub(crate) too_long: TooLong,
    /// For training, a window of a text also holds the next window's first token, so every token is
    /// a target once.
    pub(crate) training: bool,
    /// Reading stops after this many examples.
    pub(crate) limit: usize,
    pub(crate) wanted: Wanted,
}

/// What is taken from each record.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wanted {
    /// Its text, or its turns with their answers.
    Answers,
    /// Two examples, the chosen one first.
    Preferences,
    /// Its prompt, as an example with no targets. Any answer is only what is expected.
    Prompts,
    /// Its prompt if it has no answer, and otherwise as [`Wanted::Answers`].
    AnswersOrPrompts,
}

/// What becomes of a pair or a chat that is longer than [`CorpusConfig::record_len`].
pub(crate) enum TooLong {
    /// This suits scoring. In training it teaches answers that never end, so only a run that began
    /// that way goes on with it.
    Truncate,
    Skip,
    Refuse {
        /// What set the limit.
        limit: &'static str,
        way_out: Diagnostic,
    },
}

/// One example: a run of tokens that attends only to itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub(super) start: usize,
    pub(crate) len: u32,
    /// The record that it comes from, counted from 1, or the first copy of that record. It is 0 for
    /// a window of a plain text file.
    pub(super) record: u32,
}

/// What is noted about the records while they are tokenized.
#[derive(Default)]
pub(super) struct Index {
    pub(super) counts: Counts,
    /// From a hash of a record's tokens to the first record that has them.
    pub(super) originals: HashMap<u64, u32>,
    /// By where a record's first example starts.
    pub(super) questions: HashMap<usize, String>,
    /// The examples that are prompts alone, by where they start.
    pub(super) prompts: BTreeMap<usize, Prompt>,
    /// The tokens of each plain text file, without an end token that was added.
    pub(super) texts: Vec<Range<usize>>,
    /// Each answer's [record](Span::record), and the hash of the conversation that ends with it.
    pub(super) answers: Vec<(u32, u64)>,
    /// One for each record that has an answer, copies included.
    pub(super) rows: Vec<AnsweredRow>,
    pub(super) survey: AnswerSurvey,
}

/// Where a record with an answer is, and what it has in common with others.
pub(super) struct AnsweredRow {
    /// See [`Span::record`].
    pub(super) record: u32,
    /// The index of its file, and its line or row in that.
    pub(super) place: Option<(usize, u64)>,
    /// Hashes of the turns before the last answer and of that answer, whatever their case and spaces.
    pub(super) prompt: u64,
    pub(super) answer: u64,
}

pub(crate) struct Corpus {
    pub(super) map: Mmap,
    pub(crate) spans: Vec<Span>,
    /// A hash of the tokens and their marks.
    pub(crate) fingerprint: String,
    pub(super) index: Index,
    /// The tokens of a text's window, or of the longest pair or chat if that has more.
    pub(crate) seq_len: usize,
}

impl Corpus {
    /// An example's tokens, with their [`TARGET`](super::TARGET) marks. The first token's mark means nothing.
    pub(crate) fn tokens(&self, span: Span) -> &[u32] {
        &self.all_tokens()[span.start..][..span.len as usize]
    }

    fn all_tokens(&self) -> &[u32] {
        bytemuck::cast_slice(&self.map)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.map.len()
    }

    pub(crate) fn has_records(&self) -> bool {
        self.index.counts.records > 0
    }

    /// Whether the data has prompts and answers, and not only texts.
    pub(crate) fn has_answers(&self) -> bool {
        self.index.counts.with_answers > 0
    }

    /// The tokens of the longest pair or chat.
    pub(crate) fn longest_record(&self) -> usize {
        self.index.counts.longest
    }

    /// The examples of the first record, or the first window of a text.
    pub(crate) fn first_examples(&self) -> &[Span] {
        &self.spans[..self.index.counts.first_examples.max(1)]
    }

    /// The end of the question that this example answers, if it is an early record's first.
    pub(crate) fn question(&self, span: Span) -> Option<&str> {
        self.index.questions.get(&span.start).map(String::as_str)
    }

    /// What an example asks, if it is a prompt alone.
    pub(crate) fn prompt(&self, span: Span) -> Option<&Prompt> {
        self.index.prompts.get(&span.start)
    }

    pub(crate) fn prompts(&self) -> impl ExactSizeIterator<Item = &Prompt> {
        self.index.prompts.values()
    }

    /// The examples of those records and text files that are not in `other` too.
    pub(crate) fn spans_not_in(&self, other: &Self) -> Vec<Span> {
        let mut shared_records = HashSet::new();
        for (hash, &record) in &self.index.originals {
            if other.index.originals.contains_key(hash) {
                shared_records.insert(record);
            }
        }
        let other_texts = other.index.texts.iter();
        let other_texts: HashSet<&[u32]> = other_texts
            .map(|text| &other.all_tokens()[text.clone()])
            .collect();
        let mut shared_texts = self.index.texts.clone();
        shared_texts.retain(|text| other_texts.contains(&self.all_tokens()[text.clone()]));

        let is_shared = |span: &Span| {
            shared_records.contains(&span.record)
                || shared_texts.iter().any(|text| text.contains(&span.start))
        };
        let spans = self.spans.iter().copied();
        spans.filter(|span| !is_shared(span)).collect()
    }

    /// The records that some of its examples come from.
    pub(crate) fn records_of<'a>(&self, spans: impl Iterator<Item = &'a Span>) -> RecordSet {
        let records: HashSet<u32> = spans.map(|span| span.record).collect();
        let hash = |&(record, hash)| records.contains(&record).then_some(hash);
        RecordSet::new(self.index.answers.iter().filter_map(hash).collect())
    }

    /// The [numbers](Span::record) of its records that have an answer in `set`.
    pub(crate) fn numbers_in(&self, set: &RecordSet) -> HashSet<u32> {
        let number = |&(record, hash)| set.contains(hash).then_some(record);
        self.index.answers.iter().filter_map(number).collect()
    }

    pub(crate) fn answer_survey(&self) -> &AnswerSurvey {
        &self.index.survey
    }

    /// The file and the line or row of each record with an answer that these examples come from.
    pub(crate) fn places_of<'a>(&self, spans: impl Iterator<Item = &'a Span>) -> Vec<(usize, u64)> {
        let records: HashSet<u32> = spans.map(|span| span.record).collect();
        let rows = self
            .index
            .rows
            .iter()
            .filter(|row| records.contains(&row.record));
        rows.filter_map(|row| row.place).collect()
    }

    /// What was read, in words.
    pub(crate) fn summary(&self) -> String {
        self.index.counts.summary(self.map.len() / 4)
    }
}
