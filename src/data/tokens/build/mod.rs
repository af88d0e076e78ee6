//! Reading and tokenizing a data set into a [`Corpus`].

mod prompts;
mod rows;

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, BufWriter, Write};
use std::ops::Range;
use std::path::Path;

use memmap2::Mmap;
use sha2::{Digest, Sha256};

use super::corpus::{AnsweredRow, Corpus, CorpusConfig, Index, Span, TooLong, Wanted};
use super::example::{Encoder, TARGET, has_target, id, marked};
use super::legacy;
use crate::data::find::file_kind::Format;
use crate::data::label_key;
use crate::data::options::Rules;
use crate::data::read::{DataFile, Dataset, Row, stop_if};
use crate::data::records::keys::Answer;
use crate::data::records::{Columns, Record};
use crate::error::{At, Error, Result, Setting, diagnostic, ensure, excerpt, invalid};
use crate::pretrained::Pretrained;
use crate::text::{Message, Transcripts};
use crate::watcher::{Task, Watcher};

/// The records whose questions are kept to be shown, and the most characters of each.
const QUESTIONS: (u32, usize) = (10_000, 300);

struct Builder<'a> {
    model: &'a Pretrained,
    encoder: Encoder<'a>,
    specials: Vec<&'a str>,
    config: &'a CorpusConfig,
    columns: &'a Columns,
    rules: Rules,
    /// The choices that the user gave for training, which every answer must be among.
    choices: &'a [String],
    file: BufWriter<File>,
    folder: &'a Path,
    hasher: Sha256,
    written: usize,
    spans: Vec<Span>,
    index: Index,
}

impl Corpus {
    /// Tokenizes `dataset` into a nameless file in `folder`, which goes away with the process
    /// however that ends.
    pub(crate) fn build(
        model: &Pretrained,
        dataset: Dataset,
        config: &CorpusConfig,
        folder: &Path,
        watcher: &dyn Watcher,
    ) -> Result<Self> {
        let mut columns = Columns::new(dataset.options, &model.record_format)?;
        columns.is_scored = !config.training;
        if config.wanted == Wanted::Preferences {
            columns.forget_completion();
        }
        let mut builder = Builder {
            model,
            encoder: Encoder::new(model, config.record_len),
            specials: model.tokenizer.special_spellings(),
            config,
            columns: &columns,
            rules: dataset.options.rules,
            choices: if config.training {
                dataset.options.format.choice_list()
            } else {
                &[]
            },
            file: BufWriter::new(tempfile::tempfile_in(folder).at(folder)?),
            folder,
            hasher: Sha256::new(),
            written: 0,
            spans: Vec::new(),
            index: Index::default(),
        };
        builder.index.counts.record_len = config.record_len;
        builder.add_files(dataset, watcher)?;
        builder.add_records(dataset.records, watcher)?;
        builder.spans.truncate(config.limit);
        let file = builder.file.into_inner();
        let file = file.map_err(|error| error.into_error()).at(folder)?;
        // SAFETY: the file has no name, and nothing writes to it from here on.
        let map = unsafe { Mmap::map(&file) }.at(folder)?;
        let corpus = Self {
            map,
            spans: builder.spans,
            fingerprint: format!("{:x}", builder.hasher.finalize())[..16].to_owned(),
            seq_len: config.seq_len.max(builder.index.counts.longest),
            index: builder.index,
        };
        if corpus.spans.is_empty() {
            let mut message =
                diagnostic!("the data is empty or has no targets: {}", corpus.summary());
            if corpus.index.counts.truncated + corpus.index.counts.too_long > 0 {
                message = message.and("; raise ").and(Setting::SeqLen);
            }
            return Err(match dataset.files.first() {
                Some(file) => Error::file(file, message),
                None => Error::Invalid(message),
            });
        }
        Ok(corpus)
    }
}

impl Builder<'_> {
    fn add_files(&mut self, dataset: Dataset, watcher: &dyn Watcher) -> Result<()> {
        let Dataset { files, options, .. } = dataset;
        let size = |path: &Path| path.metadata().map_or(0, |found| found.len());
        let sizes = Vec::from_iter(files.iter().map(|path| size(path)));
        let total = sizes.iter().sum();
        let mut before = 0;
        for (index, (path, size)) in files.iter().zip(sizes).enumerate() {
            let progress = |read: u64| {
                watcher.advance(Task::Tokenize, before + read.min(size), total, "");
                watcher.check()
            };
            let file = DataFile::open(path, options, self.columns)?;
            if self.may_hold_prompts(&file) {
                self.add_rows_with_prompts(file, index, &progress)?;
            } else if file.format == Format::Text {
                let usable = self.columns.check_plain_text().and(self.check_kind(false));
                usable.map_err(|error| error.in_file(path))?;
                self.index.survey.rule_out_labels();
                self.add_text(file, files.len() > 1, &progress)?;
            } else {
                self.add_rows(file, index, files.len() > 1, &progress)?;
            }
            before += size;
            if self.spans.len() >= self.config.limit {
                break;
            }
        }
        Ok(())
    }

    /// For training, each of several texts gets an end token. One that spells its own start or end
    /// token gets no second.
    fn add_text(
        &mut self,
        mut file: DataFile,
        one_of_many: bool,
        progress: &dyn Fn(u64) -> Result<()>,
    ) -> Result<()> {
        let tokenizer = &self.model.tokenizer;
        let training = self.config.training;
        let adds_once = training && self.rules != Rules::Version1;
        let first_bytes = file.reader.fill_buf().at(file.path)?;
        let start_token = tokenizer.special_id("bos_token");
        let spelling = start_token.and_then(|id| tokenizer.marker(id));
        let has_start =
            adds_once && spelling.is_some_and(|text| first_bytes.starts_with(text.as_bytes()));

        let start = self.written;
        let mut last = Vec::new();
        tokenizer.encode_stream(file.reader, file.path, !has_start, &mut |ids, read| {
            self.write(&Vec::from_iter(ids.iter().map(|id| id | TARGET)))?;
            if !ids.is_empty() {
                // A line break may follow the end token.
                last = ids[ids.len().saturating_sub(2)..].to_vec();
            }
            progress(read)?;
            let windows = (self.written - start) / (self.config.seq_len + 1);
            Ok(stop_if(self.spans.len() + windows >= self.config.limit))
        })?;
        self.index.texts.push(start..self.written);
        if let Some(end) = tokenizer.special_id("eos_token")
            && training
            && one_of_many
            && self.written > start
            && !(adds_once && last.contains(&end))
        {
            self.write(&[end | TARGET])?;
        }
        self.index.counts.texts += 1;
        self.add_windows(start..self.written, 0, training);
        Ok(())
    }

    fn add_records(&mut self, records: &[Record], watcher: &dyn Watcher) -> Result<()> {
        for (index, record) in records.iter().enumerate() {
            watcher.check()?;
            let mut record = record.clone();
            let is_prompt = self.is_prompt(&record);
            let answer = if is_prompt {
                Answer::Optional
            } else {
                Answer::Required
            };
            let finished = self.columns.finish(&mut record, false, answer);
            finished
                .and_then(|()| {
                    if is_prompt {
                        return self.add_prompt(record, Row::default(), None);
                    }
                    self.survey(&record, &|| format!("index {index}"))?;
                    self.add_record(&record, None)
                })
                .map_err(|error| match error {
                    Error::Invalid(message) => invalid!("the record at index {index}: {}"; message),
                    other => other,
                })?;
        }
        Ok(())
    }

    fn check_kind(&self, is_preference: bool) -> Result<()> {
        let wants_preferences = self.config.wanted == Wanted::Preferences;
        ensure!(
            is_preference || !wants_preferences,
            "this is no preference; expected a prompt with \"chosen\" and \"rejected\", or name them with {}";
            Setting::Columns
        );
        ensure!(
            !is_preference || wants_preferences,
            "this is preference data, with \"chosen\" and \"rejected\"; train on it with {} dpo, or take \
             the chosen answers alone with completion=chosen in {}"; Setting::Objective, Setting::Columns
        );
        Ok(())
    }

    /// `place` names the record in a message.
    fn survey(&mut self, record: &Record, place: &dyn Fn() -> String) -> Result<()> {
        if record.messages().is_empty() {
            self.index.survey.rule_out_labels();
        }
        for answer in record.messages().iter().filter(|turn| turn.is_answer()) {
            ensure!(
                self.choices.is_empty() || self.choices.contains(&answer.content),
                "the answer {} is not among {}"; format!("{:?}", excerpt(&answer.content)), Setting::Choices
            );
            self.index.survey.add_turn(answer, place);
        }
        Ok(())
    }

    /// `place` is that of an [`AnsweredRow`].
    fn add_record(&mut self, record: &Record, place: Option<(usize, u64)>) -> Result<()> {
        self.add_encoded(record, self.encode(record)?, place)
    }

    fn encode(&self, record: &Record) -> Result<Transcripts> {
        self.check_kind(record.rejected.is_some())?;
        self.columns.check_formatted(record)?;
        match (self.rules, &record.rejected) {
            (Rules::Version1, _) => legacy::encode(&self.encoder, record),
            (_, None) => self.encoder.encode(&record.content),
            (_, Some(rejected)) => self.encoder.encode_both(&record.content, rejected),
        }
    }

    fn add_encoded(
        &mut self,
        record: &Record,
        encoded: Transcripts,
        place: Option<(usize, u64)>,
    ) -> Result<()> {
        self.index
            .counts
            .add(record, &encoded, &self.model.tokenizer, &self.specials);
        if !self.keeps(record, &encoded)? {
            return Ok(());
        }
        let mut examples = Vec::from_iter(encoded.all.iter().map(marked));
        examples.retain(|tokens| has_target(tokens));
        if examples.is_empty() {
            self.index.counts.without_target += 1;
            return Ok(());
        }
        if self.spans.is_empty() {
            self.index.counts.first_examples = examples.len();
        }

        let own_number = self.index.counts.records as u32;
        let number = self.number_of(&examples);
        for (turn, hash) in record.turn_hashes(self.model.record_format.system.as_deref()) {
            if turn.is_answer() {
                self.index.answers.push((number, hash));
            }
        }
        if let [earlier @ .., last] = record.messages() {
            self.index.rows.push(AnsweredRow {
                record: number,
                place,
                prompt: loose_hash(earlier),
                answer: loose_hash(std::slice::from_ref(last)),
            });
        }
        let (most_records, most_chars) = QUESTIONS;
        if let Some(question) = record.question().filter(|_| own_number <= most_records) {
            let shown = match question.char_indices().nth_back(most_chars) {
                Some((start, _)) => format!("...{}", &question[start..]),
                None => question.to_owned(),
            };
            self.index.questions.insert(self.written, shown);
        }
        for tokens in examples {
            let start = self.written;
            self.write(&tokens)?;
            if record.messages().is_empty() {
                self.add_windows(start..self.written, number, true);
            } else {
                self.add_whole(start..self.written, number);
            }
        }
        Ok(())
    }

    /// The [number](Span::record) of the latest record, which has these examples.
    fn number_of(&mut self, examples: &[Vec<u32>]) -> u32 {
        let own_number = self.index.counts.records as u32;
        if self.rules == Rules::Version1 {
            return own_number;
        }
        let mut hasher = DefaultHasher::new();
        examples.hash(&mut hasher);
        let number = *self
            .index
            .originals
            .entry(hasher.finish())
            .or_insert(own_number);
        self.index.counts.copies += usize::from(number != own_number);
        number
    }

    /// Whether to go on with a record. One that would teach something else than it says is refused.
    fn keeps(&mut self, record: &Record, encoded: &Transcripts) -> Result<bool> {
        if encoded.truncated {
            match &self.config.too_long {
                TooLong::Truncate => self.index.counts.truncated += 1,
                TooLong::Skip => {
                    self.index.counts.too_long += 1;
                    return Ok(false);
                }
                TooLong::Refuse { limit, way_out } => {
                    let tokens = self.config.record_len;
                    return Err(invalid!(
                        "this record is longer than {limit} ({tokens} tokens), and an answer is not taught without its end; {}";
                        way_out.clone()
                    ));
                }
            }
        }
        if self.rules != Rules::Current {
            return Ok(true);
        }
        encoded.check_complete()?;
        let has_same_answers = record.rejected.is_some()
            && matches!(&encoded.all[..], [chosen, rejected] if chosen.ids == rejected.ids);
        self.index.counts.same_answers += usize::from(has_same_answers);
        Ok(!has_same_answers)
    }

    fn write(&mut self, tokens: &[u32]) -> Result<()> {
        self.model
            .check_tokens(&[tokens.iter().copied().map(id).max().unwrap_or(0)])?;
        self.hasher.update(bytemuck::cast_slice(tokens));
        self.written += tokens.len();
        self.file
            .write_all(bytemuck::cast_slice(tokens))
            .at(self.folder)
    }

    fn add_whole(&mut self, tokens: Range<usize>, record: u32) {
        self.hasher.update((tokens.end as u64).to_le_bytes());
        self.index.counts.longest = self.index.counts.longest.max(tokens.len());
        self.spans.push(Span {
            start: tokens.start,
            len: tokens.len() as u32,
            record,
        });
    }

    fn add_windows(&mut self, tokens: Range<usize>, record: u32, overlap: bool) {
        let seq_len = self.config.seq_len;
        self.hasher.update((tokens.end as u64).to_le_bytes());
        let window = |start: usize| Span {
            start,
            len: (tokens.end - start).min(seq_len + usize::from(overlap)) as u32,
            record,
        };
        let windows = tokens.clone().step_by(seq_len).map(window);
        self.spans.extend(windows.filter(|span| span.len > 1));
    }
}

/// A hash of some turns' texts, whatever their case and spaces.
fn loose_hash(turns: &[Message]) -> u64 {
    let mut hasher = DefaultHasher::new();
    for turn in turns {
        label_key(&turn.content).hash(&mut hasher);
    }
    hasher.finish()
}
